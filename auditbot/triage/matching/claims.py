"""Does an issue claim a finding's symptom of the finding's op: as its topic, or in one passage?

- As its topic: the op is in the title, last in the traceback, or first in the body if the title names
  no other. The symptom is in the title and the quoted errors, else the labels, else the first complaint.
- In one passage: the op and the symptom share a clause, or for the culprit a paragraph.
- In a tracker: the op is an item of a list, and the symptom is the nearest of its item, line and heading.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from auditbot.triage.matching import symptoms
from auditbot.triage.matching.names import CITATION, Mention, Target, key_of, mentions
from auditbot.triage.matching.reports import TORCH_MODULE, Passage, Report, last_part
from auditbot.triage.matching.symptoms import FAILS, SETTINGS, Cues, any_of, cues_in, loop_in, named_in

MAX_QUOTE = 70  # characters

_LIKEWISE = any_of(
    r"too|also|as well|likewise|alike|affect(?:s|ed)|siblings?",
    r"same (?:problem|error|way|thing|bug|issue|for|goes|happens|pattern|loop)",
)
_FAMILY = any_of(
    r"siblings|neighbou?rs|(?:all|every|each|other) (?:\w{1,12} ){0,2}(?:others|modules?|classes|functions?)"
)


class Level(IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2


@dataclass(frozen=True, slots=True)
class Judgment:
    level: Level
    evidence: str = ""  # a phrase for the reason

    def __and__(self, other: "Judgment") -> "Judgment":
        return Judgment(min(self.level, other.level), f"{self.evidence}, and {other.evidence}")


NO = Judgment(Level.NO)


def yes(evidence: str) -> Judgment:
    return Judgment(Level.YES, evidence)


def maybe(evidence: str) -> Judgment:
    return Judgment(Level.MAYBE, evidence)


def _says(words: str) -> str:
    """Quote a few words, without the characters that would mention, link or mark up."""
    plain = " ".join(re.sub(r"[^\w .,:'()×-]", " ", words).split())
    return f'says "{plain if len(plain) <= MAX_QUOTE else plain[:MAX_QUOTE].rpartition(" ")[0] + "..."}"'


class Pair:
    """A finding beside one issue."""

    def __init__(self, target: Target, report: Report) -> None:
        self.target, self.report = target, report
        self.kind, self.is_speed = target.finding.kind, "speed" in target.symptoms
        self.mentions = mentions(report, target, target.names)
        self.in_body = [each for each in self.mentions if not each.passage.is_title and not each.is_word]
        self.has_file = not target.is_kernel and any(map(target.is_file, report.files))

    def claim(self) -> Judgment:
        claims = [*self._in_passages()]
        if not self.report.is_tracker and (topic := self._topic()).level:
            claims.insert(0, topic & self.complaint())
        return max(claims, key=lambda claim: claim.level, default=NO)

    # What the two have in common.

    def is_ours(self, name: str) -> bool:
        return any(key_of(part) in self.target.keys for part in re.split(r"\.|::", name))

    @cached_property
    def rivals(self) -> list[str]:
        """The other ops in the title. One of torch's there tells how the library's op fails."""
        others = [op for op in self.report.title_ops if not self.is_ours(op)]
        kernel = self.target.kernel.keys
        is_means = (TORCH_MODULE.match(op) or key_of(op) in kernel for op in others)
        return others if self.target.is_kernel or not all(is_means) else []

    @cached_property
    def other_ops(self) -> list[str]:
        return [op for op in self.report.ops if not self.is_ours(op)]

    @cached_property
    def in_title(self) -> Mention | None:
        """The op's name in the title. An everyday word counts if the body backs it, or has no other op."""
        target, report = self.target, self.report
        titled = [each for each in self.mentions if each.passage.is_title]
        if names := [each for each in titled if not each.is_word]:
            return names[0]
        if self.culprit:
            titled += [each for each in mentions(report, target, target.culprit) if each.passage.is_title]
        titled += [each for each in mentions(report, target, target.short_names) if each.passage.is_title]
        # Torch's names are everyday words, and its scripts call many ops.
        is_alone = not self.rivals and (report.in_torch or not self.other_ops)
        for word in titled:
            if self.in_body or self.culprit or (word.reads_as_name and (is_alone or self.has_file)):
                return word
        # "Clipping is wrong", over a script that calls `clip`.
        forms = re.findall(r"\b(\w{3,30}?)(?:(?<=(\w))\2)?(?:ing|ed|s)\b", self.report.title.lower())
        stems = {stem + end for stem, _ in forms for end in ("", "e")}
        return next((each for each in self.in_body if each.written in stems and not self.rivals), None)

    @cached_property
    def culprit(self) -> list[Mention]:
        """Where it names the culprit function. A method needs its class or its file beside it."""
        target = self.target
        found = [each for each in mentions(self.report, target, target.culprit) if not each.is_word]
        if target.is_private:
            return [each for each in found if each.written.startswith("_")]
        owners = [f"{target.path.parent.name}/{target.path.name}", *(f"{name}." for name in target.names.all)]
        return [each for each in found if not target.is_method or any(map(each.passage.text.count, owners))]

    @cached_property
    def has_error(self) -> bool:
        """Whether the issue gives the finding's error, where that is a telling one."""
        error = self.target.error
        if error is None or not error.is_telling:
            return False
        return any(error.is_told_by(each.text) for each in self.report.passages)

    @cached_property
    def blames_loop(self) -> str:
        """The words that put the time down to launches or syncs."""
        return next(
            filter(None, (loop_in(each.text) for each in self.report.passages if not each.is_code)), ""
        )

    def said(self, cues: Cues) -> str:
        return next((_says(cues[symptom]) for symptom in self.target.symptoms if symptom in cues), "")

    # The op is the issue's topic, and the issue's complaint is the finding's.

    def _topic(self) -> Judgment:
        target, report = self.target, self.report
        if self.in_title:
            return yes(f"names `{self.in_title.written}` in its title")
        # Files move between folders, so in a traceback the file's own name is enough.
        if report.frames[-1:] == [(target.path.name, target.function)]:
            return yes(f"fails in `{target.function}`")
        if self.has_error and (self.in_body or self.culprit):
            return yes(f"names `{(self.in_body or self.culprit)[0].written}`")
        if self.rivals and self.culprit and not self.is_speed:
            return maybe(f"names `{target.function}` beside `{self.rivals[0]}`")
        if self.rivals:
            return self._family()
        if self.culprit:
            return yes(f"names the culprit `{target.function}`")
        if self.has_error and not self.other_ops:
            # One kernel rejects an argument in its own words; a driver's failure strikes any of them.
            return (yes if self.kind == "missing-op" else maybe)("names no op in its title")
        if self.in_body:
            return self._topic_in_body()
        # Without backticks a name looks like any word, so it counts only in a complaint.
        words = [each for each in self.mentions if FAILS.search(each.clause) and not each.passage.is_code]
        if words and not (target.is_kernel or self.other_ops or report.issue.is_pull_request):
            return maybe(f'has "{words[0].written}" in its text')
        return self._family()

    def _topic_in_body(self) -> Judgment:
        """Judge an issue whose title names no op."""
        report, named = self.report, f"names `{self.in_body[0].written}`"
        in_prose = [each for each in self.in_body if not (each.passage.is_code or each.cites_another)]
        # A speed-up lists the ops that it timed, and every script calls many kernels.
        if (self.is_speed and report.issue.is_pull_request) or (self.target.is_kernel and not in_prose):
            return NO
        if self.has_file or any(self.is_ours(name) for _, name in report.frames):
            return yes(named)
        # With no headline, a pull request is a list of changes that may have nothing in common.
        if (report.issue.is_pull_request or self.is_speed) and not report.headline:
            return NO
        if all(each.cites_another for each in self.in_body):
            return maybe(f"{named} beside another issue")
        if not self.other_ops or (in_prose and self.is_ours(report.ops[0]) and not self.target.is_kernel):
            return yes(named)
        is_elsewhere = report.frames or report.issue.is_pull_request or self.target.is_kernel
        return NO if is_elsewhere else maybe(f"{named} among other ops")

    def _family(self) -> Judgment:
        """Judge an issue that does not name the op, but may mean all of its file or folder."""
        target, report = self.target, self.report
        stem, folder = key_of(target.path.stem), key_of(target.path.parent.name).removesuffix("s")
        if not stem or target.is_kernel:
            return NO
        # "Losses ignore the device", with one loss as the example and "the same for all other losses".
        if folder and re.search(rf"\b(?:all|every|other) {folder}e?s?\b", report.prose, re.I):
            is_topic = f"{folder}s" in report.title.lower() and not (self.rivals or report.files)
            return (yes if is_topic else maybe)(f"speaks of all ops in {target.path.parent.name}")
        is_kin = self.has_file or any(key_of(last_part(op)).startswith(stem) for op in self.other_ops)
        is_meant = is_kin and _FAMILY.search(report.prose)
        return maybe(f"speaks of the ops in {target.path.name}") if is_meant else NO

    def complaint(self) -> Judgment:
        """Whether the issue as a whole complains of the finding's symptom, of whichever op."""
        report = self.report
        if self.has_error:
            return yes("gives the same error")
        if self.is_speed and report.is_feature:
            return NO
        if self.kind == "launch-bound" and self.blames_loop and "speed" in (report.headline or ["speed"]):
            return yes(_says(self.blames_loop))
        if said := self.said(report.symptoms):
            is_passing = self.is_speed and not report.headline and not symptoms.TIMING.search(report.prose)
            return (maybe if is_passing else yes)(said)
        if self._is_asked_for():
            return yes("asks for it in its title")
        if self.target.settings & named_in(SETTINGS, report.title) and "speed" not in report.symptoms:
            return NO if self.is_speed else (maybe if report.symptoms else yes)("has its setting")
        return NO if report.symptoms else self._unexplained()

    def _is_asked_for(self) -> bool:
        report, error = self.report, self.target.error
        is_request = symptoms.REQUEST.search(report.title) and not report.passages[0].cues
        # CUDA has every kernel, so to ask for an op there is to say that it mixes devices.
        if self.kind == "device-placement":
            return bool(is_request and re.search(r"\b(?:on|for) (?:cuda|gpu)", report.title, re.I))
        is_argument = error and error.is_refused_in(report.title) and report.headline.keys() <= {"missing"}
        return self.kind == "missing-op" and bool(is_argument or (is_request and report.headline_backends))

    def _unexplained(self) -> Judgment:
        """Judge an issue in which no symptom was recognised."""
        report, is_pull_request = self.report, self.report.issue.is_pull_request
        is_complaint = report.headline_backends and ("fix" in report.title.lower() or not is_pull_request)
        unclear = maybe("its problem is unclear") if is_complaint and self.in_title else NO
        if self.is_speed:
            has_times = self.in_title and not report.failure and symptoms.TIMING.search(report.prose)
            return yes("gives times") if has_times else NO
        if self.kind == "wrong-result":
            # Wrong values are described in endless ways, but nearly always beside the CPU's.
            if is_complaint and not report.failure and re.search(r"\bcpu\b", report.prose, re.I):
                return yes("sets the device's result against the CPU's")
            return NO if FAILS.search(report.title) else unclear
        # A pull request has "error" in its text for many reasons, so only "fix" in its title counts.
        failure = ("fix" if unclear.level else "") if is_pull_request else report.failure
        if not (failure and report.backends):
            return unclear
        # CUDA has every kernel and dtype, so what fails only there has mixed its devices.
        is_placement = self.kind == "device-placement" and "mps" not in report.backends
        is_abort = "abort" in self.target.symptoms and "crash" in failure.lower()
        return (yes if is_placement or is_abort else maybe)(f"{_says(failure)} on the GPU")

    # One passage has both the op and the symptom.

    def _in_passages(self) -> Iterator[Judgment]:
        if self.report.is_tracker:
            for entry, said in self.entries:
                # A list that has a whole module may be older than the op.
                yield (maybe if entry.written.endswith(".*") else yes)(f"lists `{entry.written}`, and {said}")
            return
        if self.report.is_feature and self.report.issue.is_pull_request:
            return
        for mention in (*self.culprit, *self.in_body):
            passage, clause, named = mention.passage, mention.clause, f"names `{mention.written}`"
            is_culprit = mention in self.culprit
            is_short = mention.written.isalpha() and mention.written.islower()
            is_sure = bool(is_culprit or self.in_title) or not (self.rivals or (is_short and self.other_ops))
            # The culprit is a rare name, so it may stand anywhere in the symptom's paragraph.
            said = self.said(self._cues_of_line(passage) if is_culprit else cues_in(clause))
            if passage.error and mention.before.endswith(("operator '", "not run '")):
                yield yes(f"{named} in an error") if self.said(passage.cues) else NO
            elif passage.is_code or passage.is_title or (mention.cites_another and not is_culprit):
                continue
            elif said and (not self.is_speed or self.said(self.report.headline) or self.blames_loop):
                # The op that holds the faulty code outranks the title too.
                is_own = not is_short and self.target.is_own(mention.written)
                is_sure = is_sure or (is_own and (not self.is_speed or bool(loop_in(clause))))
                yield (yes if is_sure else maybe)(f"{named} where it {said}")
            elif _LIKEWISE.search(clause) or (FAILS.search(clause) and not self.is_speed):
                yield (yes if is_sure else maybe)(named) & self.complaint()

    def _cues_of_line(self, passage: Passage) -> Cues:
        sentences = (other for other in self.report.passages if other.line == passage.line)
        return next((other.cues for other in (passage, *sentences) if other.cues), {})

    @cached_property
    def entries(self) -> list[tuple[Mention, str]]:
        """The places where a tracker lists the op under the finding's symptom, with the words for that."""
        listed = [
            each
            for each in (*self.mentions, *self.culprit)
            if (not each.is_word or not each.before or each.before.endswith((", ", ": ", "; ", "] ")))
            and (not each.passage.is_code or each.passage.error)
        ]
        return [(each, said) for each in listed if (said := self.said(self._cues_around(each)))]

    def _cues_around(self, mention: Mention) -> Cues:
        """Return the nearest symptoms: of its item, sentence, line or lead, else the tracker's only one."""
        passage, report = mention.passage, self.report
        item = mention.before.rpartition(",")[2] + mention.written + mention.after.partition(",")[0]
        if passage.is_title:
            return cues_in(item)
        nearest = [{} if passage.error else cues_in(item), self._cues_of_line(passage), cues_in(passage.lead)]
        return next(filter(None, nearest), report.symptoms if len(report.symptoms) == 1 else {})

    @property
    def cited(self) -> set[int]:
        """The issues to which a tracker hands the op on."""
        found = (CITATION.search(each.after.partition(";")[0]) for each, _ in self.entries)
        return {int(citation[1]) for citation in found if citation}
