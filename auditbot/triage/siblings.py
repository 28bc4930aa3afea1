"""Which findings one change mends."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from auditbot.records.base import error_gist
from auditbot.records.findings import Finding

_DIMENSIONS = re.compile(r"_?[23]d", re.IGNORECASE)
# In characters. Shorter lines are alike by chance: in one file, and anywhere in the library.
_MIN_LINE, _MIN_COPIED_LINE = 20, 50
_MIN_LIKENESS = 0.6  # difflib's own bar for a close match


def sets_of_siblings(findings: Iterable[Finding]) -> list[list[Finding]]:
    sets: list[list[Finding]] = []
    for finding in findings:
        near = [others for others in sets if any(_are_siblings(finding, other) for other in others)]
        sets = [others for others in sets if others not in near]
        sets.append([*(other for others in near for other in others), finding])
    return sets


def share_a_stray_attribute(a: Finding, b: Finding) -> bool:
    """Tell whether both come from one attribute that `.to()` leaves behind, wherever they then fail."""
    return bool(_stray_attribute(a)) and _stray_attribute(a) == _stray_attribute(b)


def _are_siblings(a: Finding, b: Finding) -> bool:
    if (a.kind, a.family) != (b.kind, b.family) or not (a.culprit and b.culprit) or a.culprit == b.culprit:
        return False
    if a.kind == "missing-op":
        return bool(a.aten_op) and _kernel(a) == _kernel(b)
    are_twins = _DIMENSIONS.sub("", a.culprit) == _DIMENSIONS.sub("", b.culprit)
    is_copied = len(_line(a)) >= _MIN_COPIED_LINE and _line(a) == _line(b)
    return are_twins or is_copied or share_a_stray_attribute(a, b) or _take_the_same_edit(a, b)


def _take_the_same_edit(a: Finding, b: Finding) -> bool:
    """Tell whether they go wrong alike, in one method of two classes of a file, or in two of one class."""
    (module, owner, method), (other_module, other_owner, other_method) = _parts(a), _parts(b)
    if module != other_module or not (owner and other_owner):
        return False
    if owner != other_owner and method != other_method:
        return False
    if a.kind == "device-placement" and _keeps_a_cpu_tensor(a) and _keeps_a_cpu_tensor(b):
        return True
    are_alike = bool(_line(a)) and SequenceMatcher(None, _line(a), _line(b)).ratio() >= _MIN_LIKENESS
    return are_alike and error_gist(a.error) == error_gist(b.error)


def _parts(finding: Finding) -> tuple[str, str, str]:
    module, _, function = (finding.culprit or "").partition(":")
    owner, _, method = function.rpartition(".")
    return module, owner, method


def _kernel(finding: Finding) -> str:
    return (finding.aten_op or "").partition(".")[0]


def _line(finding: Finding) -> str:
    fault = finding.evidence.fault if finding.evidence else None
    line = fault.culprit.source.strip() if fault and fault.culprit else ""
    return line if len(line) >= _MIN_LINE else ""


def _stray_attribute(finding: Finding) -> tuple[str, str, str | None] | None:
    stray = finding.evidence.stray if finding.evidence else None
    return (finding.kind, stray.frame.function, stray.name) if stray and stray.how == "kept" else None


def _keeps_a_cpu_tensor(finding: Finding) -> bool:
    fault = finding.evidence.fault if finding.evidence else None
    tensors = fault.tensors if fault else {}
    return any(name.startswith("self.") and device == "cpu" for name, device in tensors.items())
