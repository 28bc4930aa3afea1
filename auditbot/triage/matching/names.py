"""What is a finding's op called, and where does an issue name it?"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import PurePosixPath

from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS, Complaint
from auditbot.triage.matching.reports import CODE_SHAPED, TORCH_MODULE, Passage, Report, last_part
from auditbot.triage.matching.symptoms import FAILS, SETTING_FAMILIES, Error, any_of, cues_in

MAX_MENTIONS = 40  # of one finding in one issue

# The functions that torch 2.13 documents as "Alias for" another, less `fix`, which is a common word.
TORCH_ALIASES = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh",
    "atan": "arctan", "atan2": "arctan2", "atanh": "arctanh", "cat": "concat concatenate", "clamp": "clip",
    "digamma": "psi", "div": "divide true_divide", "ge": "greater_equal", "gt": "greater",
    "householder_product": "orgqr", "igamma": "gammainc", "igammac": "gammaincc", "inv": "inverse",
    "le": "less_equal", "lt": "less", "movedim": "moveaxis", "mul": "multiply", "mvlgamma": "multigammaln",
    "ne": "not_equal", "neg": "negative", "outer": "ger", "pinv": "pinverse", "sigmoid": "expit",
    "sub": "subtract", "transpose": "swapaxes swapdims", "trapezoid": "trapz", "vstack": "row_stack",
}  # fmt: skip
# Kernels whose Python function has another name altogether.
_PYTHON_NAMES = {
    r"convolution": "conv2d conv1d conv3d conv_transpose2d conv_transpose1d conv_transpose3d",
    r"batch_norm": "batch_norm2d batch_norm1d batch_norm3d",
    r"b?mm|addb?mm|baddbmm": "matmul",
    r"[rc]2[rc]": "fft rfft irfft fft2 rfft2 fftn",
    r"grid_sampler": "grid_sample",
    r"unique\w+": "unique",
    r"im2col": "unfold",
    r"col2im": "fold",
}
# Functions that pick their kernel by a mode. The group is how that argument begins.
_BY_MODE = {r"upsample_([a-z]{1,7})": "interpolate upsample", r"([a-z]{1,7})[a-z]*_pad": "pad padding"}
# The parts of a kernel's name that its Python function lacks, in the order that they are dropped.
_INTERNAL_PARTS = (
    r"_backward\w*$",
    r"_(?:forward|generator|ex|with_indices|stable|impl|helper|legit\w*)$",
    r"^(?:native|slow|cudnn|mps)_",
    r"^(?:linalg|special|fft)_",
    r"_?[123]d$",
)
_AFFIX = re.compile(r"^Random(?=[A-Z])|(?<=\w)2[dD]$")  # what people leave out of a name
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def words_in(text: str) -> list[str]:
    return " ".join(_WORD.findall(text)).lower().split()


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    """Return what `max_pool2d`, `MaxPool2d` and "max pool 2d" have in common."""
    return "".join(words_in(name))


class Names:
    """Whole names, found in any letter case and with any separator between their words."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = tuple(dict.fromkeys(name for name in names if key_of(name)))
        self.keys = {key_of(name) for name in self.all}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.all, key=len, reverse=True)
        choices = "|".join("[ _.-]?".join(words_in(name)) for name in longest_first) or "(?!)"
        return re.compile(rf"(?<!\w)_{{0,2}}(?:{choices})(?:_out)?(?:_mps|_cuda)?_{{0,2}}(?!\w)", re.I)


def kernel_names(kernel: str) -> list[str]:
    """Return the names that mean a kernel, its own first."""
    names = [kernel]
    for part in _INTERNAL_PARTS:
        names.append(re.sub(part, "", names[-1]))
    others = [others for pattern, others in _PYTHON_NAMES.items() if re.fullmatch(pattern, names[-1])]
    return names + " ".join([*others, TORCH_ALIASES.get(names[-1], "")]).split()


class Target:
    """A finding, prepared for comparing with many issues."""

    def __init__(self, finding: Finding, helper_names: Mapping[str, str]) -> None:
        self.finding = finding
        self.error = Error.of(finding.error) if finding.error else None
        path, _, qualified = (finding.location or "").replace("\\", "/").partition(":")
        self.path = PurePosixPath(path)
        *self.classes, self.function = qualified.replace("<locals>.", "").split(".")
        self.subjects = Names(map(last_part, finding.subjects))
        public = [*self.subjects.all, *map(last_part, finding.aliases)]

        in_error = re.search(r"aten::\w{1,80}", finding.error or "")
        aten_op = finding.aten_op or (in_error[0] if in_error else "")
        self.aten_name = re.sub(r"^(?:torch\.ops\.)?aten(?:::|\.)", "", aten_op).partition(".")[0].strip("_")
        self.kernel = Names(kernel_names(self.aten_name))
        self.is_kernel = finding.owner == "torch" and bool(self.kernel.all)
        modes = ((re.match(pattern, self.aten_name), names) for pattern, names in _BY_MODE.items())
        self.mode, family = next(((found[1], names) for found, names in modes if found), ("", ""))

        if self.is_kernel:
            self.names, self.culprit = Names([self.aten_name, *family.split(), *self.kernel.all]), Names([])
        else:
            self.names = Names([*public, *self.classes[:1], *_helpers(public, helper_names)])
            self.culprit = Names([self.function] if key_of(self.function) not in self.names.keys else [])
        # Many classes have a `forward`. A file of findings may give such a method without its class.
        is_function = bool(finding.culprit) or any(key_of(self.function) in key for key in self.subjects.keys)
        is_of_classes = all(name[0].isupper() for name in self.subjects.all)
        self.is_private = self.function.startswith("_") and not self.function.endswith("__")
        self.is_method = bool(self.classes) or (is_of_classes and not is_function)
        # "Box blur" is `RandomBoxBlur`. One such word would fit too many ops.
        short = (_AFFIX.sub("", name) for name in public if not self.is_kernel)
        self.short_names = Names(name for name in short if len(words_in(name)) > 1)
        self.keys = self.names.keys | self.culprit.keys | self.short_names.keys

        self.settings = {
            SETTING_FAMILIES.get(name, str(name)) for name in finding.settings if name != "plain"
        }
        if self.is_kernel and "_backward" in self.aten_name:
            self.settings.add("backward")

    @cached_property
    def symptoms(self) -> tuple[Complaint, ...]:
        """What a report of it would complain of."""
        crashes: tuple[Complaint, ...] = ("abort", "hang", "exception")
        if self.finding.kind != "crash":
            return (KINDS[self.finding.kind].complaint,)
        if self.error is None:
            return crashes
        return (self.error.symptom if self.error.symptom in crashes else "exception",)

    def is_own(self, name: str) -> bool:
        """Whether an op holds the culprit, and does not only call it."""
        own = (
            self.kernel.keys
            if self.is_kernel
            else map(key_of, (self.function, *self.classes, self.path.stem))
        )
        return any(part and part in key_of(name) for part in own)

    def is_file(self, path: str) -> bool:
        """Whether a path, however much of it is given, is the culprit's file."""
        ends = zip(reversed(PurePosixPath(path).parts), reversed(self.path.parts), strict=False)
        return bool(self.path.name) and all(theirs == ours for theirs, ours in ends)

    def fits(self, wildcard: str) -> bool:
        """Whether `raw_to_*` or `morphology.*` covers the op."""
        start, _, end = wildcard.partition("*")
        module, _, start = start.rpartition(".")
        if not start + end:
            return not self.is_kernel and module.rpartition(".")[2] == self.path.stem
        is_telling = len(start + end) > 3 and start + end != "Random"
        return is_telling and any(name.startswith(start) and name.endswith(end) for name in self.names.all)


def _helpers(names: list[str], helper_names: Mapping[str, str]) -> Iterator[str]:
    """Yield the class that does each op's work, by the longest pattern that fits the op."""
    for name in names:
        for pattern, helper in sorted(helper_names.items(), key=lambda pair: -len(pair[0])):
            before, _, after = pattern.partition("*")
            if found := re.fullmatch(f"{re.escape(before)}([A-Z].*){re.escape(after)}", name):
                yield helper.replace("*", found[1])
                break


_WILDCARD = re.compile(r"(?<![\w.*])(?:[\w.]{2,80}\*\w{0,40}|\*\w{4,40})(?![\w*])")
_QUALIFIER = re.compile(r"(?:[\w.]{1,60}(?:\.|::))?$")
_OTHER_LIBRARY = re.compile(r"(?:np|numpy|scipy|cv2|PIL|torchvision|tf|jax|jnp)\.")
# A word of a longer name, an argument, or a file.
_NO_NAME_BEFORE = re.compile(r"\b(?:adaptive|fractional|inverse|transposed|random)[ -]$", re.I)
_NO_NAME_AFTER = re.compile(r"=(?!=)|(?:/\w{1,60}){0,6}\.py\b|-[a-z]{3}")
_NAME_BEFORE = re.compile(
    r"(?:^|[:\]/,] ?|\b(?:in|for|of|from|and|support|implement|add|fix|make|native|slow|up|mps"
    r"|\w{1,9}(?:[sz]e|ate)d?) )$",
    re.I,
)
_NAME_AFTER = re.compile(r"[/,]|$| (?:is|are|on|op\w{0,6}|does\w{0,3}|transform|[a-z]{3,9}s)\b", re.I)
# In "works here but fails there", the clause goes on: its subject is the same.
_CLAUSE_END = re.compile(
    r";|\b(?:while|whereas|although|though|yet|however)\b|, (?:so|this|and (?:the|it))\b"
    r"|\bbut\b(?! (?:it|not|then|on|with|for|(?!this|others)[a-z]{2,12}s)\b)",
    re.I,
)
_HEALTHY = any_of(
    r"fine|ok|okay|happily|works?|worked|correct(?:ly)?|properly|as expected|unaffected|not affected|agrees?",
    r"(?:no|without) (?:problem|trouble|issue|error)s?|pass(?:es|ed)|succeeds?|healthy|baseline|workaround",
    r"(?:is|are) (?:\S{1,12} )?(?:fast(?:er)?|quick(?:er)?)",
)
_SET_ASIDE = any_of(
    r"alone|untouched|unchanged|unrelated|out of scope|left for later|might|could(?! not)|perhaps|maybe",
    r"similar to|same (?:sort|family|kind)|see also|related to|(?:not|didn't) (?:check|test|measure)\w{0,2}",
)
_COMPARED = re.compile(
    r"\b(?:(?:slower|longer|worse)\b.{0,50}\bthan|unlike|where(?:as)?|while|compared (?:to|with)"
    r"|as (?:in|with|for)|switch(?:ing)? to|replac\w{1,3} .{0,40}\b(?:with|by)|swapped for"
    r"|(?<!to )(?<!t )(?<!i )(?<!we )use) `?$",
    re.I,
)
CITATION = re.compile(r"#(\d{1,9})\b")
_REMEDY = re.compile(r"[`()]{0,3} (?:would|does[.,]|instead\b(?! of))")


@dataclass(frozen=True)
class Mention:
    written: str
    passage: Passage
    before: str  # the rest of its passage, without the module that leads to the name
    after: str
    is_word: bool = False  # nothing marks it as a name, so it may be everyday English

    @cached_property
    def clause(self) -> str:
        return _CLAUSE_END.split(self.before)[-1] + self.written + _CLAUSE_END.split(self.after)[0]

    @property
    def reads_as_name(self) -> bool:
        """Whether a word of a title stands where only a name can."""
        return " " in self.written or bool(_NAME_BEFORE.search(self.before) or _NAME_AFTER.match(self.after))

    @property
    def cites_another(self) -> bool:
        """Whether its clause is about another issue. Beside a file, a number is the change that broke it."""
        return bool(CITATION.search(self.clause)) and ".py" not in self.clause

    @property
    def is_blameless(self) -> bool:
        """Whether the op is there as a healthy control, a remedy or a guess."""
        if self.passage.is_code:
            return _is_healthy(self.after.partition("#")[2])
        if _COMPARED.search(self.before[-80:]) or _REMEDY.match(self.after):
            return True
        if self.passage.is_title:
            # Alone in a title, "X works on CUDA" tells of a fix.
            return self.clause != self.passage.text and _is_healthy(self.clause)
        return _is_healthy(self.clause) or bool(_SET_ASIDE.search(self.clause))


def _is_healthy(clause: str) -> bool:
    # "Works on the CPU" is the first half of a complaint.
    if not _HEALTHY.search(clause) or "cpu" in clause.lower():
        return False
    rest = _HEALTHY.sub("", clause)
    return not (
        FAILS.search(rest) or re.search(r"\b(?:not|never)\b|n't\b", rest) or set(cues_in(rest)) - {"speed"}
    )


def mentions(report: Report, target: Target, names: Names) -> list[Mention]:
    """Return the places where an issue may blame one of some names."""
    if not names.all:
        return []
    found = list(islice(_occurrences(report, target, names), MAX_MENTIONS))
    kept = [mention for mention in found if not mention.is_blameless]
    # What the title holds up as a control stays one in the body.
    was_in_title, is_in_title = (any(mention.passage.is_title for mention in each) for each in (found, kept))
    return [] if was_in_title and not is_in_title else kept


def _occurrences(report: Report, target: Target, names: Names) -> Iterator[Mention]:
    for passage in report.passages:
        text = passage.text
        has_wildcard = "*" in text and names is target.names and not passage.is_code
        for found in _WILDCARD.finditer(text) if has_wildcard else ():
            if target.fits(found[0]):
                yield Mention(found[0], passage, text[: found.start()], text[found.end() :])
        for found in names.pattern.finditer(text):
            written, start, after = found[0], found.start(), text[found.end() :]
            reach = _QUALIFIER.search(text, max(0, start - 62), start)
            qualifier = reach[0] if reach else ""
            before = text[: start - len(qualifier)]
            is_foreign = _OTHER_LIBRARY.match(qualifier) or (
                not target.is_kernel and TORCH_MODULE.match(qualifier)
            )
            is_volume = not target.is_kernel and re.match(r"[ -]3-?d\b", after, re.I)
            if is_foreign or is_volume or _NO_NAME_BEFORE.search(before[-20:]) or _NO_NAME_AFTER.match(after):
                continue
            is_path = f"{report.package}/" in before.rpartition(" ")[2]
            is_called = after.startswith(("(", "`")) and " " not in written
            is_marked = qualifier or is_path or is_called or before.endswith(("`", "| "))
            # A short word in lower case may be an argument, or the function beside a class of that name.
            is_argument = f"{written}=" in report.text and not (qualifier or after.startswith("("))
            is_namesake = written.islower() and written not in names.all and written.capitalize() in names.all
            is_name = CODE_SHAPED.search(written) or (is_marked and not is_argument and not is_namesake)
            yield Mention(written, passage, before, after, is_word=not is_name)
