"""Whether a person has already reported a finding. The rules use no model, network or clock.

An issue is a candidate if it claims the finding's symptom of the finding's op, and nothing rules it
out. It is a `duplicate` only if the two also share an error, a traceback, a culprit or a kernel, or if
it says plainly that the op has that symptom on a GPU. Other words give `possible`, which a person decides.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from pathlib import PurePosixPath

from auditbot.config import Config
from auditbot.records.cases import FAMILIES, Setting
from auditbot.records.causes import short_name
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.records.kinds import KINDS
from auditbot.runs.order import moment
from auditbot.triage import reports, vocabulary
from auditbot.triage.reports import TORCH_MODULE, Mention, Names, Report, key_of, words_in
from auditbot.triage.vocabulary import (
    SETTINGS,
    Cues,
    ErrorText,
    any_of,
    cues_in,
    is_on_a_gpu,
    loop_in,
    named_in,
)

_MAX_ISSUES = 5  # in one match
_FEW_OPS, _FEW_CALLS = 4, 2
_MAX_QUOTE = 70  # characters
_MAX_SPELLINGS, _MAX_PHRASE_WORDS = 3, 8  # of one kernel and of its error, to search for
_MAX_TERM = 100  # characters; a whole query may have 256

_AFFIX = re.compile(r"^Random(?=[A-Z])|(?<=\w)2[dD]$")  # what people leave out of a name
_PLAIN_WORDS = re.compile(r"(?<!\S)[A-Za-z]+(?: [A-Za-z]+\b(?![:=/]))+")
_LIKEWISE = any_of(r"too|also|as well|likewise|affect(?:s|ed)|same (?:problem|error|bug|issue)")
_NOT_EAGER = any_of(r"compil\w{1,5}|dynamo|inductor|onnx|torchscript|jit|export\w{0,3}|dataparallel|ddp")
_NOT_A_FAULT = any_of(r"^\W{0,3}(?:docs?|tests?|ci)|docstrings?|documentation|release notes")
# The words for these name their cause, such as a loop or a tensor left on the CPU.
_TOLD_BY_CAUSE = ("device-placement", "unsupported-dtype", "launch-bound")
_OF_BAD_INPUT = re.compile(r"^(?:Value|Assertion)Error|cuda:\d and cuda:\d")  # a check, or two GPUs
_BLAMES = re.compile(r"\w\.py\b|`_\w|aten::|`(?:torch|F)\.\w")
_VARIANTS = (
    re.compile(r"(?<![a-z])(nearest|(?:bi|tri)?linear|bicubic|reflect|replicat|constant|circular)"),
    re.compile(r"(?<!\d)([123])-?d(?![a-z])"),
    re.compile(r"unique(?:_|\(.{0,20}?| (?:with|along) (?:a )?`?)?(2|dim|consecutive)"),
)


class Strength(IntEnum):
    """How well an issue fits a finding."""

    NONE = 0
    HINT = 1  # it has the op and the symptom in passing, or fails in the op without saying how
    WORDS = 2  # the op is its topic, and the symptom its complaint
    PROOF = 3  # it has the same error, traceback, culprit or kernel, or plainly the same symptom


class MatchTarget:
    """A finding, prepared for comparing with many issues."""

    def __init__(self, finding: Finding, helper_names: Mapping[str, str]) -> None:
        self.finding = finding
        self.error = ErrorText.of(finding.error) if finding.error else None
        path, _, self.qualified = (finding.location or "").replace("\\", "/").partition(":")
        self.path = PurePosixPath(path)
        *classes, self.function = self.qualified.replace("<locals>.", "").split(".")
        in_error = re.search(r"aten::\w{1,80}", finding.error or "")
        aten_op = finding.aten_op or (in_error[0] if in_error else "")
        self.aten_name = re.sub(r"^(?:torch\.ops\.)?aten(?:::|\.)", "", aten_op).partition(".")[0].strip("_")
        self.kernel = Names(vocabulary.kernel_names(self.aten_name))
        self.is_kernel = finding.owner == "torch" and bool(self.kernel.all)
        ops = [short_name(op) for op in (*finding.subjects, *finding.aliases)]
        # "Box blur" is `RandomBoxBlur`. What is left must be two words, or it would fit too many ops.
        short = [name for op in ops if len(words_in(name := _AFFIX.sub("", op))) > 1]
        names = Names([*ops, *classes[:1], *_helpers(ops, helper_names), *short])
        self.names = self.kernel if self.is_kernel else names
        # To name an op that is its own culprit says nothing about the cause.
        is_apart = not self.is_kernel and key_of(self.function) not in names.keys
        self.culprit = Names([self.function] if is_apart else [])
        # A file of findings may give a method without its class, so only a private name is taken as it is.
        is_function = finding.culprit or self.function.startswith("_")
        self.is_method = bool(classes) or (not is_function and all(op[:1].isupper() for op in ops))
        self.families = {FAMILIES.get(name, str(name)) for name in finding.settings if name != Setting.PLAIN}
        if self.is_kernel and "_backward" in self.aten_name:
            self.families.add("backward")
        # What a report of it would complain of. A crash's error tells an abort from a hang.
        self.symptom = KINDS[finding.kind].complaint
        if finding.fault and finding.fault.hung:
            self.symptom = "hang"
        elif finding.kind == "crash" and self.error and self.error.symptom in ("abort", "hang"):
            self.symptom = self.error.symptom


def _helpers(ops: list[str], helper_names: Mapping[str, str]) -> Iterator[str]:
    """Yield the class that does each op's work, by the longest pattern that fits the op."""
    for op in ops:
        for pattern, helper in sorted(helper_names.items(), key=lambda pair: -len(pair[0])):
            before, _, after = pattern.partition("*")
            if found := re.fullmatch(f"{re.escape(before)}([A-Z].*){re.escape(after)}", op):
                yield helper.replace("*", found[1])
                break


class Pair:
    """A finding beside one issue."""

    def __init__(self, target: MatchTarget, report: Report) -> None:
        self.target, self.report, self.kind = target, report, target.finding.kind
        self.mentions = report.mentions(target.names, of_torch=target.is_kernel)
        self.as_code = [each for each in self.mentions if each.is_name]
        self.has_file = bool(target.path.name) and "/".join(target.path.parts[-2:]) in report.text
        # Many classes have a `forward`, so a method needs its class or its file beside it.
        has_class = any(f"{name}.{target.function}" in report.text for name in target.names.all)
        is_placed = not target.is_method or self.has_file or has_class
        self.culprit = [m for m in report.mentions(target.culprit, of_torch=False) if m.is_name and is_placed]
        # Functions move between files, so only a method needs its file in a traceback.
        file, function = report.frames[-1] if report.frames else (None, None)
        is_in_file = file == target.path.name or not target.is_method
        self.has_traceback = function == target.function and is_in_file
        error = target.error
        self.has_error = error and error.is_specific and any(error.is_in(p.text) for p in report.passages)

    def weigh(self) -> tuple[Strength, str]:
        """Return how well the issue fits, and a reason that a maintainer can check."""
        topic = "" if self.report.is_tracker else self._topic()
        said = self._complaint()
        if topic and said:
            strength, reason, proof = Strength.WORDS, f"{topic}, and {said}", self._proof()
        elif passage := next(self._in_passing(), None):
            mention, said = passage
            strength, reason = Strength.HINT, f"names `{mention.written}` where it {said}"
            is_in_list = self.target.is_kernel and self.report.is_tracker and mention.is_name
            is_culprit = mention in self.culprit and self._blames_the_same_work()
            proof = "culprit" if is_culprit else "kernel" if is_in_list else ""
        elif self.culprit and said:
            strength, reason, proof = Strength.HINT, f"names `{self.target.function}` beside other ops", ""
        elif topic and self._fails_somehow():
            strength, reason, proof = Strength.HINT, f"{topic}, but its problem is unclear", ""
        else:
            return Strength.NONE, ""
        if self._is_other_backend() or (not self.has_error and self._is_other_problem()):
            return Strength.NONE, ""
        return (Strength.PROOF, f"has the same {proof}: it {reason}") if proof else (strength, reason)

    @cached_property
    def rivals(self) -> list[str]:
        """The other ops in the title. One of torch's there only tells how the library's op fails."""
        target = self.target
        ours = target.names.keys | target.culprit.keys | target.kernel.keys
        others = [op for op in self.report.title_ops if ours.isdisjoint(map(key_of, re.split(r"\.|::", op)))]
        return [op for op in others if target.is_kernel or not TORCH_MODULE.match(op)]

    @cached_property
    def in_title(self) -> Mention | None:
        """The op in the title. A plain word counts if the body has it as code, or it has no rival."""
        titled = (each for each in (*self.mentions, *self.culprit) if each.passage.is_title)
        return next((each for each in titled if each.is_name or self.as_code or not self.rivals), None)

    def _topic(self) -> str:
        """Return why the issue is about the finding's op, or nothing."""
        if self.in_title:
            return f"names `{self.in_title.written}` in its title"
        if self.has_traceback:
            return f"fails in `{self.target.function}`"
        if self.rivals:
            return ""
        # Every script calls many kernels, and a pull request lists all that it touched.
        is_one_of_many = self.target.is_kernel and len(self.report.called) > _FEW_CALLS
        in_prose = [each for each in self.as_code if not (is_one_of_many and each.passage.is_code)]
        is_focused = not self.report.issue.is_pull_request or self.report.headline
        is_unclear = not self.report.complaint and self.report.is_about_devices
        if named := self.culprit or (
            self.as_code if self.has_error or is_unclear else in_prose if is_focused else []
        ):
            return f"names `{named[0].written}`"
        # A kernel refuses an argument in its own words, while a driver's failure can strike any.
        return "names no other op" if self.has_error and self.kind == "missing-op" else ""

    def _said(self, cues: Cues) -> str:
        """Quote the words for the finding's symptom, less what would mention, link or mark up."""
        words = " ".join(re.sub(r"[^\w .,:'()-]", " ", cues.get(self.target.symptom, "")).split())
        short = words if len(words) <= _MAX_QUOTE else f"{words[:_MAX_QUOTE].rpartition(' ')[0]}..."
        return f'says "{short}"' if words else ""

    def _complaint(self) -> str:
        """Return how the issue as a whole complains of the finding's symptom, or nothing."""
        title = self.report.passages[0]
        if self.has_error:
            return "gives the same error"
        is_request = vocabulary.REQUEST.search(title.text) and named_in(vocabulary.BACKENDS, title.text)
        if self.kind == "missing-op" and is_request and not title.cues:
            return "asks for it on that backend"
        return self._said(self.report.complaint)

    def _in_passing(self) -> Iterator[tuple[Mention, str]]:
        """Yield the mentions whose own clause, or in a tracker whose heading, has the symptom."""
        report = self.report
        for mention in (*self.culprit, *(self.mentions if report.is_tracker else self.as_code)):
            passage = mention.passage
            cues = passage.cues if passage.error or passage.is_code else cues_in(mention.clause)
            if not cues and report.is_tracker:
                cues = passage.cues or cues_in(passage.lead) or report.headline
            elif not cues and not passage.is_code and _LIKEWISE.search(mention.clause):
                cues = report.complaint
            if said := self._said(cues):
                yield mention, said

    def _fails_somehow(self) -> bool:
        """Tell whether it has trouble on a GPU or in the finding's setting, in words that are not known."""
        report = self.report
        is_in_setting = self.in_title and self.target.families & named_in(SETTINGS, report.title)
        return bool(is_in_setting or report.is_about_devices) and not report.headline

    def _proof(self) -> str:
        """Return what an issue with the op as its topic shares with the finding beyond words, or nothing."""
        target, report = self.target, self.report
        # A body may call only its workaround slow, so slowness must be in the title or the labels.
        is_headline = target.symptom != "speed" or "speed" in report.headline
        is_refusal = _OF_BAD_INPUT.search(report.quoted.get(target.symptom, ""))
        if not self.has_error and (is_refusal or self._may_be_another_limit()):
            return ""
        if target.is_kernel:
            # An issue of the library's is mostly about a caller of the kernel, which is another finding.
            is_topic = self.in_title and not (self.rivals or report.issue.is_pull_request)
            if not (report.in_torch or is_topic):
                return ""
            is_named = (self.as_code or self._is_stated()) and target.finding.device in report.backends
            is_named = is_named and self._blames_the_same_work() and is_headline
            return "error" if self.has_error else "kernel" if is_named else ""
        if report.frames:  # A traceback that ends elsewhere may be of another bug.
            return "traceback" if self.has_traceback else ""
        is_own = any(key_of(each.written) in key_of(target.qualified) for each in self.mentions)
        if (self.culprit or (is_own and self.has_file)) and self._blames_the_same_work():
            return "culprit"
        # Any op can misplace a tensor or a dtype, so one of a culprit's many callers may have its own fault.
        is_its_own = is_own or len(target.finding.subjects) <= _FEW_OPS
        has_stock_error = target.symptom in ("placement", "dtype") and target.symptom in report.quoted
        if self.has_error or (has_stock_error and is_its_own):
            return "error"
        if not self._blames_the_same_work():
            return ""
        if is_headline and any(m.is_name for m in report.mentions(target.kernel, of_torch=True)):
            return "kernel"
        # A report that blames a file, a helper or a kernel had its chance to name the finding's.
        blames_another = _BLAMES.search(report.text) and not self.has_file
        return "symptom" if is_its_own and self._is_stated() and not blames_another else ""

    def _is_stated(self) -> bool:
        """Tell whether the report is about the op alone, and plainly puts its symptom on a GPU."""
        report, symptom = self.report, self.target.symptom
        if not self.in_title or self.rivals or named_in(SETTINGS, report.text) - self.target.families:
            return False
        said = report.passages[0].cues.get(symptom)
        if self.kind in _TOLD_BY_CAUSE and self.as_code:
            is_on_gpus = report.backends or (said and report.issue.is_pull_request)
            is_feature = not said and vocabulary.REQUEST.match(report.title)
            return bool(is_on_gpus) and not is_feature and symptom in report.complaint
        return bool(
            said and self.target.finding.device in report.backends and is_on_a_gpu(said, report.title)
        )

    def _may_be_another_limit(self) -> bool:
        """A kernel may be absent, or refuse some sizes or options, or abort for several reasons."""
        target = self.target
        is_specific = bool(target.error and target.error.is_specific)
        if self.kind == "missing-op":
            return is_specific or bool(vocabulary.LIMIT.search(self.report.title))
        return is_specific and target.is_kernel and target.symptom in self.report.quoted

    def _blames_the_same_work(self) -> bool:
        """One function can be slow for its many launches and for one kernel, and each needs its own fix."""
        has_loop = bool(loop_in(self.report.text))
        return has_loop if self.kind == "launch-bound" else not (has_loop and self.kind == "slow-path")

    def _is_other_backend(self) -> bool:
        finding, backends = self.target.finding, self.report.backends
        if finding.device in backends:
            return False
        if finding.owner == "torch":  # Each backend has kernels of its own.
            return bool(backends) or not self.has_error
        # The library's code is the same on every backend, and so are most of its faults.
        is_general = self.kind == "device-placement" or KINDS[self.kind].is_speed or self.target.families
        return not (is_general or self.has_error)

    def _is_other_problem(self) -> bool:
        """Tell whether it is about another setting, error or kernel, or about no eager call."""
        target, report = self.target, self.report
        is_feature = report.issue.is_pull_request and report.title.lower().startswith("feat")
        if (is_feature and self.kind != "missing-op") or _NOT_A_FAULT.search(report.title):
            return True
        # Findings come from eager calls, but a change for the compiler may still remove a loop.
        if _NOT_EAGER.search(report.title) and not (self.kind == "launch-bound" and loop_in(report.text)):
            return True
        theirs, ours = named_in(SETTINGS, report.title), target.families & SETTINGS.keys()
        if ours and not ours & (theirs or named_in(SETTINGS, report.text)):
            return True
        # A kernel is replayed in every layout and dtype, and its finding may not say in which it failed.
        if "backward" in theirs - ours or (theirs and not ours and not target.is_kernel):
            return True
        # A driver's last words before an abort change between releases.
        is_specific = target.error and target.error.is_specific and target.symptom in ("missing", "exception")
        if is_specific and target.symptom in report.quoted:
            return True
        kernels = re.findall(r"aten::(\w{1,80})", report.text)
        if self.kind == "missing-op" and target.kernel.all and kernels:
            return not any(map(target.kernel.pattern.search, kernels))
        # One Python function has a kernel for each mode and each number of dimensions.
        variants = ((set(v.findall(target.aten_name)), v.findall(report.title.lower())) for v in _VARIANTS)
        return target.is_kernel and any(own and named and own.isdisjoint(named) for own, named in variants)


class Matcher:
    """Tells whether any of some issues reports a finding. The order of the issues does not matter."""

    def __init__(self, issues: Iterable[Issue], config: Config, library: str) -> None:
        self._issues = {issue.reference.lower(): issue for issue in issues}
        self._torch_repository = config.github.torch_repository.lower()
        self._package = library.partition(".")[0]
        self._helper_names = config.for_library(library).helper_names
        self._reports: dict[str, Report] = {}
        self._by_word: dict[str, set[str]] = defaultdict(set)
        for reference, issue in self._issues.items():
            for word in set(
                words_in(f"{issue.title[: reports.MAX_TITLE]}\n{issue.body[: reports.MAX_BODY]}")
            ):
                self._by_word[word].add(reference)

    def match(self, finding: Finding) -> Match:
        target, candidates, naming = MatchTarget(finding, self._helper_names), [], 0
        for pair in self._pairs(target):
            (strength, reason), report, issue = pair.weigh(), pair.report, pair.report.issue
            naming += bool(pair.as_code or pair.in_title)
            # A hint is worth a person's time only while the matter may still be open.
            if strength > Strength.HINT or (strength and not _predates(issue, finding)):
                tier = -strength, report.is_tracker, report.in_torch != (finding.owner == "torch")
                is_abandoned = issue.is_pull_request and issue.state == "closed" and not issue.merged
                order = is_abandoned, issue.state == "closed", issue.is_pull_request, -issue.number
                candidates.append(((*tier, not pair.in_title), order, issue.repository, issue, reason))
        if not candidates:
            what = f"`{target.names.all[0]}`" if target.names.all else "it"
            aside = f"; it is named in {naming}, in passing or for another problem" if naming else ""
            return Match("new", (), f"no issue reports {what}{aside}")
        candidates.sort(key=lambda candidate: candidate[:3])
        best, *_, reason = candidates[0]
        # Doubtful issues are all shown to a person, but only the best are linked as duplicates.
        is_proven = -best[0] == Strength.PROOF
        issues = [issue for tier, _, _, issue, _ in candidates if tier == best or not is_proven]
        return Match("duplicate" if is_proven else "possible", tuple(issues[:_MAX_ISSUES]), reason)

    def _pairs(self, target: MatchTarget) -> Iterator[Pair]:
        for reference in self._worth_reading(target):
            issue = self._issues[reference]
            in_torch = issue.repository.lower() == self._torch_repository
            # An issue about a kernel asks for no change to its callers.
            if in_torch and target.finding.owner != "torch":
                continue
            # The audited code has this change, and still shows the finding. Torch's date is not known.
            if issue.merged and not in_torch and _predates(issue, target.finding):
                continue
            if reference not in self._reports:
                self._reports[reference] = Report(issue, self._package, in_torch=in_torch)
            yield Pair(target, self._reports[reference])

    def _worth_reading(self, target: MatchTarget) -> set[str]:
        """Return the issues that have all words of a name, or much of a kernel's error."""
        found: set[str] = set()
        for name in (*target.names.all, *target.culprit.all):
            if words := [word for word in words_in(name) if word.isalpha() and len(word) > 1]:
                needed = words[:2] if name.count("_") > 1 else words  # A wildcard may lack the others.
                found |= set.intersection(*(self._by_word[word] for word in needed))
                found |= self._by_word["".join(words)]
        if target.is_kernel and target.error and target.error.is_specific:
            counts = Counter(reference for word in target.error.words for reference in self._by_word[word])
            enough = min(4, vocabulary.SAME_SHARE * len(target.error.words))
            found.update(reference for reference, count in counts.items() if count >= enough)
        return found


def _predates(issue: Issue, finding: Finding) -> bool:
    """Tell whether an issue was closed by the date of the audited code."""
    is_dated = issue.state == "closed" and issue.closed_at and finding.audited
    return bool(is_dated) and moment(issue.closed_at) <= moment(finding.audited)


def search_terms(finding: Finding) -> tuple[str, ...]:
    """Return the spellings worth one quoted search each in torch's repository, best first."""
    if finding.owner != "torch":
        return ()
    target = MatchTarget(finding, {})
    # Some reports give only the error, so its longest run of plain words is a term too.
    runs = _PLAIN_WORDS.findall(target.error.text) if target.error and target.error.is_specific else []
    phrase = " ".join(max(runs, key=len, default="").split()[:_MAX_PHRASE_WORDS])
    terms = (re.sub(r"[^\w ]", "", term) for term in (*target.names.all[:_MAX_SPELLINGS], phrase))
    return tuple(dict.fromkeys(filter(None, (term[:_MAX_TERM].strip() for term in terms))))
