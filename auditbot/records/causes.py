"""Is this the same bug, and is it gone? Every command asks here.

`Cause.likeness` recognises a bug, also after a rename. `verdict_on` says whether it passed.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from auditbot.records.base import Owner, error_gist, short_hash
from auditbot.records.cases import MINOR_FAMILIES
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement, is_about_nan
from auditbot.records.verdicts import (
    ABOUT_VALUES,
    FAIL,
    KNOWN_FINITE,
    PASS,
    Reason,
    Verdict,
    undecided,
    worst,
)


class Likeness(IntEnum):
    OTHER = 0
    POSSIBLE = 1  # the same kind and family, in an op that both have
    ALIKE = 2  # and the same error
    SAME = 3  # the same function under any module, the same line, or the same misplaced tensor


@dataclass(frozen=True, order=True)
class Cause:
    """What one edit would mend. Two causes are equal if they have the same finding id."""

    kind: Kind
    owner: Owner
    culprit: str  # "module:Class.method", or for torch the kernel. Empty if it is not known.
    # Empty for the plain call. It keeps apart what needs different fixes in one function, such as
    # "precision" and "layout".
    family: str = ""

    # What is left to recognise it by when its culprit is renamed. Each may be empty.
    ops: frozenset[str] = field(default=frozenset(), compare=False)  # with their aliases
    error: str = field(default="", compare=False)  # as `error_gist` gives it
    fault: Fault | None = field(default=None, compare=False)

    @classmethod
    def of_finding(cls, finding: Finding) -> "Cause":
        ops, error = frozenset((*finding.subjects, *finding.aliases)), error_gist(finding.error)
        culprit = finding.culprit or ""
        return cls(finding.kind, finding.owner, culprit, finding.family, ops, error, finding.fault)

    @classmethod
    def of_fault(cls, fault: Fault, family: str = "", owner: Owner = "library") -> "Cause":
        # A hang is caught wherever it happens to be, and a death is located only when it is confirmed.
        function = fault.culprit.function if fault.culprit and not fault.fatal else ""
        culprit = fault.kernel if owner == "torch" else function
        return cls(fault.kind, owner, culprit, family, error=error_gist(fault.error), fault=fault)

    def id(self, library: str) -> str:
        """Return its finding's id: one alphanumeric token, so that a search does not split it.

        Filed issues store the id. Change what goes in, and every one of them is filed again.
        """
        parts = (library.partition(".")[0], self.kind, self.owner, self.culprit, self.family)
        return short_hash("\n".join(filter(None, parts)))

    @property
    def is_minor(self) -> bool:
        return self.family in MINOR_FAMILIES.values()

    def likeness(self, other: "Cause") -> Likeness:
        """Tell how surely two causes are one. Code is renamed and moved, and torch rewords its errors."""
        has_same_error = _error_of(self) == _error_of(other)
        # `crash` is the kind of any error that no rule knows, so a later release may give it a better one.
        is_known_now = "crash" in (self.kind, other.kind) and has_same_error and self.error != ""
        is_one_kind = self.kind == other.kind or is_known_now
        if not is_one_kind or (self.owner, self.family) != (other.owner, other.family):
            return Likeness.OTHER
        if self.owner == "torch" and self.culprit and other.culprit:  # Kernels keep their names.
            return Likeness.SAME if self.culprit == other.culprit else Likeness.OTHER
        is_in_place = self.culprit == other.culprit != ""
        if self.ops and other.ops and self.ops.isdisjoint(other.ops) and not is_in_place:
            return Likeness.OTHER
        if _is_same_place(self, other):
            return Likeness.SAME
        return Likeness.ALIKE if has_same_error else Likeness.POSSIBLE


def _error_of(cause: Cause) -> str:
    """Issues and runs of the first release say `DeviceTensor`, the emulator's class, for `Tensor`."""
    return cause.error.replace("DeviceTensor", "Tensor")


def _is_same_place(one: Cause, other: Cause) -> bool:
    has_same_name = short_name(one.culprit, ":") == short_name(other.culprit, ":") != ""
    if one.culprit.endswith(":<module>"):  # The top level of every module has this name.
        has_same_name = one.culprit == other.culprit
    ours, theirs = one.fault, other.fault
    if not ours or not theirs:
        return has_same_name
    if ours.fatal or theirs.fatal:
        return (ours.fatal, ours.error) == (theirs.fatal, theirs.error)
    if ours.kind == "missing-op" and ours.kernel:
        return ours.kernel == theirs.kernel
    if ours.kind == "crash" and ours.exception != theirs.exception:
        return False
    lines = [fault.culprit.source if fault.culprit else "" for fault in (ours, theirs)]
    # A misplaced tensor fails whichever function meets it first, so its name tells more than the place.
    names = {name for line in lines for name in re.findall(r"[\w.]+", line)}
    names |= {name.rpartition(".")[0] for name in names}  # A method of it may be called.
    is_same_tensor = any(ours.tensors.get(name) == theirs.tensors.get(name) == "cpu" for name in names)
    is_unlocated = not ours.culprit and not theirs.culprit
    return has_same_name or lines[0] == lines[1] != "" or is_same_tensor or is_unlocated


def short_name(name: str, separator: str = ".") -> str:
    return name.rpartition(separator)[2]


def name_now(op: str, public: Mapping[str, Collection[str]]) -> str | None:
    """Follow an op that has moved to another module. `public` has each op's aliases.

    Of several ops with its short name, none is chosen.
    """
    if op in public:
        return op
    found = [name for name, aliases in public.items() if op in aliases] or namesakes(op, public)
    return found[0] if len(found) == 1 else None


def why_not_removed(op: str, public: Iterable[str], broken_modules: Mapping[str, str]) -> str:
    """Return why an op that `name_now` does not find may still be in the library, or nothing."""
    if namesakes(op, public):
        return f"{op} is not there, and several ops have its short name"
    for module, error in broken_modules.items():
        if op.startswith(".".join(module.split(".")[:2])):  # Any op of its subpackage may be missing.
            return f"{module} does not import: {_first_line(error)}"
    return ""


def namesakes(op: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if short_name(name) == short_name(op)]


def verdict_on(
    cause: Cause,
    measurements: Sequence[Measurement],
    *,
    inputs: str = "",
    shown: Iterable[Cause] = (),
    beside: Collection[Cause] = (),
) -> Verdict:
    """Say whether a bug is there, from measurements that ran its case again.

    It fails if it shows. It passes only if the case got as far as the bug needs: an error is gone
    when the call runs to its end, a NaN when all is finite, and a wrong value when the whole
    result was compared.

    `inputs` names the input that showed it in a setting, as its sighting does. `shown` holds the
    causes that the measurements amount to beyond their faults, as those about speed do. `beside`
    holds causes that were seen together with this one, and so are not this one under a new name.
    """
    verdicts = [_against(cause, other, beside) for other in (*_causes_in(measurements, cause), *shown)]
    verdicts += [_reach_of(measurement, cause, inputs) for measurement in measurements]
    return worst(verdicts if measurements else [*verdicts, undecided(Reason.OTHER, "its case did not run")])


def _causes_in(measurements: Iterable[Measurement], like: Cause) -> Iterator[Cause]:
    """A bug is gone when only a minor fault is left of it. Another op can make NO_SIBLING count again."""
    for fault in (fault for measurement in measurements for fault in measurement.faults):
        if like.is_minor or fault.minor in (None, NO_SIBLING) or (like.fault and like.fault.minor):
            yield Cause.of_fault(fault, like.family, like.owner)


def _against(cause: Cause, other: Cause, beside: Collection[Cause]) -> Verdict:
    likeness = cause.likeness(other)
    if likeness == Likeness.SAME:
        return FAIL
    if likeness == Likeness.OTHER or any(other.likeness(known) == Likeness.SAME for known in beside):
        return PASS
    return undecided(Reason.HIDDEN, _in_words(other.fault) if other.fault else f"in {other.culprit}")


def _reach_of(measurement: Measurement, cause: Cause, inputs: str) -> Verdict:
    """Pass a measurement that got far enough to show this bug."""
    kind = cause.kind
    if KINDS[kind].is_speed and measurement.timing and measurement.timing.verdict == "unclear":
        return undecided(Reason.OTHER, "its times are not clearly on either side of the limit")
    if ended_by := next((fault for fault in measurement.faults if fault.ended_the_call), None):
        return undecided(Reason.HIDDEN, _in_words(ended_by))
    if kind == "wrong-result" and measurement.counts:
        return undecided(Reason.OTHER, "it was only counted")
    code = measurement.code
    if inputs and measurement.by_input:
        if inputs not in measurement.by_input:
            return undecided(Reason.OTHER, f"it was not tried with {inputs}")
        code = measurement.by_input[inputs]
    is_finite_now = is_about_nan(cause.error) and code in KNOWN_FINITE
    if code is None or is_finite_now or (code in ABOUT_VALUES and kind != "wrong-result"):
        return PASS
    return undecided(code, measurement.detail if code == measurement.code else f"with {inputs}")


def _in_words(fault: Fault) -> str:
    return _first_line(fault.error) + (f" (in {fault.culprit.location})" if fault.culprit else "")


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:200]
