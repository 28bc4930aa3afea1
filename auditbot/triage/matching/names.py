"""The names by which people know a finding."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import PurePosixPath

from auditbot.records.findings import Finding
from auditbot.triage.matching.kernels import kernel_families, kernel_spellings
from auditbot.triage.matching.messages import read_message

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_CLASS_AFFIX = re.compile(r"^Random(?=[A-Z])|(?<=\w)(?:Loss|Generator|Descriptor|Detector)$")
_ERROR_KERNEL = re.compile(r"aten::\w{1,80}")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def key_of(name: str) -> str:
    """Return what `max_pool2d`, `MaxPool2d` and "max pool 2d" have in common."""
    return "".join(words_in(name))


class Spellings:
    """Some names, found in a text in any letter case and with any separator between their words."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(dict.fromkeys(name for name in names if key_of(name)))
        self.keys = {key_of(name) for name in self.names}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.names, key=len, reverse=True)
        choices = "|".join("[ _.-]?".join(words_in(name)) for name in longest_first) or "(?!)"
        return re.compile(rf"(?<!\w)_{{0,2}}({choices})(?:_out)?(?:_mps|_cuda)?_{{0,2}}(?!\w)", re.IGNORECASE)


class Target:
    """A finding, prepared for comparing with many issues."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding
        self.message = read_message(finding.error) if finding.error else None
        path, _, qualified = (finding.location or "").replace("\\", "/").partition(":")
        self.path = PurePosixPath(path)
        *self.classes, self.function = qualified.replace("<locals>.", "").split(".")
        self.subjects = Spellings(map(_public_name, finding.subjects))
        public = [*self.subjects.names, *map(_public_name, finding.aliases)]
        # Many classes have a `forward`, so such a name says nothing without its class or file.
        self.is_method = bool(self.classes) or all(name[0].isupper() for name in self.subjects.names)
        self.culprit = Spellings([self.function])
        self.callers = Spellings(public)
        in_error = _ERROR_KERNEL.search(finding.error or "")
        self.aten_op = finding.aten_op or (in_error[0] if in_error else "")
        self.kernel = Spellings(kernel_spellings(self.aten_op))
        self.is_kernel = finding.owner == "torch" and bool(self.kernel.names)
        if self.is_kernel:
            self.names = self.kernel
            self.hints = Spellings(kernel_families(self.aten_op))
        else:
            self.names = Spellings([*public, *self.classes[:1]])
            self.hints = Spellings([*(_CLASS_AFFIX.sub("", name) for name in public), self.path.stem])

    def is_file(self, path: str) -> bool:
        """Whether a path, however much of it is given, is the culprit's file."""
        ends = zip(reversed(PurePosixPath(path).parts), reversed(self.path.parts), strict=False)
        return bool(self.path.name) and all(theirs == ours for theirs, ours in ends)


def _public_name(dotted: str) -> str:
    """Return the last part of a name, or the class if that part is a method."""
    parts = dotted.split(".")
    return next((part for part in parts if part[:1].isupper()), parts[-1])
