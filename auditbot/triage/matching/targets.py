"""A finding, prepared for comparing with many issues."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import PurePosixPath

from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS, Complaint
from auditbot.triage.matching.kernels import kernel_families, kernel_spellings
from auditbot.triage.matching.messages import read_message
from auditbot.triage.matching.names import Spellings

_CRASHES: tuple[Complaint, ...] = ("abort", "hang", "exception")
# What people leave out of a name, in any library that follows torch's habits.
_AFFIX = re.compile(r"^Random(?=[A-Z])|(?<=\w)(?:Loss|Descriptor|Detector|2d)$")
_ERROR_KERNEL = re.compile(r"aten::\w{1,80}")


class Target:
    def __init__(self, finding: Finding, helper_names: Mapping[str, str]) -> None:
        self.finding = finding
        self.message = read_message(finding.error) if finding.error else None
        path, _, qualified = (finding.location or "").replace("\\", "/").partition(":")
        self.path = PurePosixPath(path)
        *self.classes, self.function = qualified.replace("<locals>.", "").split(".")
        self.subjects = Spellings(map(_public_name, finding.subjects))
        public = [*self.subjects.names, *map(_public_name, finding.aliases)]
        self.is_method = bool(self.classes) or all(name[0].isupper() for name in self.subjects.names)
        self.is_private = self.function.startswith("_") and not self.function.endswith("__")
        # Many classes have a `forward`, so such a name says nothing without its class or file.
        self.has_shared_name = self.is_method and not self.is_private
        self.culprit = Spellings([self.function])
        self.callers = Spellings(public)
        self.short_names = Spellings(_AFFIX.sub("", name) for name in public)
        in_error = _ERROR_KERNEL.search(finding.error or "")
        self.aten_op = finding.aten_op or (in_error[0] if in_error else "")
        self.kernel = Spellings(kernel_spellings(self.aten_op))
        self.is_kernel = finding.owner == "torch" and bool(self.kernel.names)
        # `names` mean this op; `hints` may mean it or one like it.
        if self.is_kernel:
            self.names = self.kernel
            self.hints = Spellings(kernel_families(self.aten_op))
        else:
            self.names = Spellings([*public, *self.classes[:1], *_helpers(public, helper_names)])
            self.hints = Spellings([*self.short_names.names, self.path.stem])

    @cached_property
    def keys(self) -> set[str]:
        return self.names.keys | self.culprit.keys | self.hints.keys

    @cached_property
    def symptoms(self) -> tuple[Complaint, ...]:
        """What a report of it would complain of."""
        if self.finding.kind != "crash":
            return (KINDS[self.finding.kind].complaint,)
        if self.message is None:
            return _CRASHES
        return (self.message.symptom if self.message.symptom in _CRASHES else "exception",)

    def is_file(self, path: str) -> bool:
        """Whether a path, however much of it is given, is the culprit's file."""
        ends = zip(reversed(PurePosixPath(path).parts), reversed(self.path.parts), strict=False)
        return bool(self.path.name) and all(theirs == ours for theirs, ours in ends)


def _public_name(dotted: str) -> str:
    """Return the last part of a name, or the class if that part is a method."""
    parts = dotted.split(".")
    return next((part for part in parts if part[:1].isupper()), parts[-1])


def _helpers(names: list[str], helper_names: Mapping[str, str]) -> Iterator[str]:
    """Yield the class that does each op's work, by the longest pattern that fits the op."""
    for name in names:
        for pattern, helper in sorted(helper_names.items(), key=lambda pair: -len(pair[0])):
            before, _, after = pattern.partition("*")
            if found := re.fullmatch(f"{re.escape(before)}([A-Z].*){re.escape(after)}", name):
                yield helper.replace("*", found[1])
                break
