"""The symptoms that errors and wrong values amount to."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from auditbot.engine.findings import Symptom
from auditbot.engine.sweep.missing_kernels import why_only_listed
from auditbot.records.cases import FAMILIES, Case, Op, Setting
from auditbot.records.findings import Evidence, Sighting
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement, calls_of
from auditbot.records.runs import Environment


def accepted_arguments(measurements: Iterable[Measurement]) -> set[tuple[str, str]]:
    """Return each side argument that a call takes without a fault, with the name of what was called."""
    return {(_called(m.case), inputs) for m in measurements if m.case for inputs in m.accepted}


def _called(case: Case) -> str:
    """Siblings are methods of the same name, in any class. A function or a module's call has none."""
    return "".join(re.findall(r"^module\.(\w+)\(", case.invocation))


def fault_symptoms(
    op: Op,
    measurements: Sequence[Measurement],
    accepted: set[tuple[str, str]],
    on: Environment,
    *,
    confirmed: bool,
) -> Iterator[Symptom]:
    """Yield what one op's first runs showed, or only what a fresh process showed again."""

    options = {index for index, call in enumerate(calls_of(measurements)) if call.origin == "option"}

    def weighed(case: Case, fault: Fault) -> Fault:
        if case.call in options and case.setting == Setting.PLAIN and _refuses_the_device(fault):
            return replace(fault, minor="the library says that this option is not for this device")
        if case.setting != Setting.PLAIN and not op.exported:
            return replace(fault, minor=fault.minor or "no package of the library exports the op")
        has_sibling = _called(case) and (_called(case), fault.inputs) in accepted
        return replace(fault, minor=None) if fault.minor == NO_SIBLING and has_sibling else fault

    faults = [
        (m.confirms, m.case, weighed(m.case, fault)) for m in measurements if m.case for fault in m.faults
    ]
    first_seen = [(case, _cause(case, fault)) for confirms, case, fault in faults if not confirms]
    named_holders: dict[tuple[str, ...], str] = {}
    for confirms, case, fault in sorted(faults, key=lambda entry: str(_cause(*entry[1:]))):
        cause = _cause(case, fault)
        showed_it = [seen_in for seen_in, earlier in first_seen if earlier == cause]
        if confirms != confirmed or case not in showed_it:
            continue
        if cause[-1] and any(earlier == (*cause[:-1], "") for _, earlier in first_seen):
            continue  # The plain call shows it too.
        # A tensor that a module leaves behind fails each of its methods, and is still one cause.
        holder = () if cause[-1] else _holder(fault)
        if (
            holder
            and fault.culprit
            and named_holders.setdefault(holder, fault.culprit.function) != fault.culprit.function
        ):
            continue
        for symptom in _symptoms(op, case, fault, showed_it):
            why = why_only_listed(fault, op, on, is_option=case.call in options)
            if symptom.owner == "library" and not fault.minor and why:
                # Make it a tracker line but keep its id, so that an issue filed for it still matches.
                evidence = replace(symptom.evidence, fault=replace(fault, minor=why))
                symptom = replace(symptom, evidence=evidence, tracker_only=True)
            yield symptom


def _refuses_the_device(fault: Fault) -> bool:
    is_librarys_own = bool(fault.frames) and fault.frames[-1].source.startswith("raise")
    return (
        fault.kind == "crash"
        and is_librarys_own
        and bool(re.search(r"(?i)\b(device|mps|cuda)\b", fault.error))
    )


def _holder(fault: Fault) -> tuple[str, ...]:
    """Return the culprit's class and the CPU tensors that it holds, if it holds any."""
    held = sorted(
        name for name, device in fault.tensors.items() if name.startswith("self.") and device == "cpu"
    )
    return (fault.culprit.function.rpartition(".")[0], *held) if held and fault.culprit else ()


def _cause(case: Case, fault: Fault) -> tuple[str, str | None, str]:
    # A hang is caught wherever it happens to be, and a death is located only when it is confirmed.
    culprit = fault.culprit.function if fault.culprit and not fault.fatal else None
    return fault.kind, culprit, _family(case, fault)


def _family(case: Case, fault: Fault) -> str:
    """A minor fault is a finding of its own, so that an issue closes when only such a one is left."""
    family = "" if case.setting == Setting.PLAIN else FAMILIES.get(case.setting, case.setting)
    return f"{family} minor".strip() if fault.minor else family


def _symptoms(op: Op, case: Case, fault: Fault, showed_it: list[Case]) -> Iterator[Symptom]:
    evidence = Evidence(op=op.name, placement=case.placement, shape=case.shape, fault=fault)
    # Issues store the sightings, so each placement and shape keeps only its first call.
    seen = (
        Sighting.of(case, "probe", _family(case, fault))
        for case in sorted(showed_it, key=lambda case: -case.call)
    )
    sightings = tuple({sighting.any_call: sighting for sighting in seen}.values())
    in_library = Symptom(
        kind=fault.kind,
        culprit=fault.culprit.function if fault.culprit else op.definition,
        location=fault.culprit.location if fault.culprit else op.location,
        aten_op=fault.aten_op,
        case=case,
        evidence=evidence,
        sightings=sightings,
        tracker_only=fault.minor is not None,
    )
    kernel = fault.aten_op if fault.in_kernel else None
    if kernel:
        # Without its overload, which differs between callers and between releases.
        yield replace(in_library, owner="torch", culprit=kernel.partition(".")[0])
    # A library can work around a missing kernel, but it is not to blame for a broken one.
    if not kernel or fault.kind == "missing-op":
        yield in_library
