"""The symptoms that errors and wrong values amount to, and which of them are minor."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from auditbot.engine.findings import Symptom
from auditbot.protocol.aten_facts import release_with
from auditbot.records.cases import FAMILIES, Call, Case, Op, Setting, family_of
from auditbot.records.causes import Cause
from auditbot.records.findings import Evidence, Sighting
from auditbot.records.measurements import NO_SIBLING, UNSUPPORTED, Fault, Measurement, calls_of, is_ordinary
from auditbot.records.runs import Environment
from auditbot.records.verdicts import ABOUT_VALUES

# The name that siblings share and a side argument, with an op that takes that argument.
Accepted = dict[tuple[str, str], str]


def accepted_arguments(measurements: Iterable[Measurement]) -> Accepted:
    """Return each side argument that a call takes without a fault.

    Methods of one name are siblings, in any class. So are an op's calls with other options.
    """
    return {
        (m.case.form.module_method or m.op, inputs): m.op
        for m in measurements
        if m.case
        for inputs, doubt in m.by_input.items()
        if doubt in (None, *ABOUT_VALUES) and all(fault.inputs != inputs for fault in m.faults)
    }


def fault_symptoms(
    op: Op,
    measurements: Sequence[Measurement],
    accepted: Accepted,
    on: Environment,
    *,
    confirmed: bool,
    supports: Collection[str] = tuple(FAMILIES),
) -> Iterator[Symptom]:
    """Yield what one op's first runs showed, or only what a fresh process showed again."""
    calls = calls_of(measurements)
    options = {index for index, call in enumerate(calls) if call.origin == "option"}
    faults = [
        (m.confirms, m.case, _weighed(fault, m.case, op, accepted, is_option=m.case.call in options))
        for m in measurements
        if m.case
        for fault in m.faults
    ]
    first_seen = [(case, _cause(case, fault)) for confirms, case, fault in faults if not confirms]
    named_holders: dict[tuple[str, ...], str] = {}
    for confirms, case, fault in sorted(
        faults, key=lambda entry: (bool(entry[2].behind), _cause(*entry[1:]))
    ):
        cause = _cause(case, fault)
        showed_it = {seen_in: earlier for seen_in, earlier in first_seen if earlier == cause}
        if (
            confirms != confirmed
            or case not in showed_it
            or (is_ordinary(fault.kind, cause.family, fault.minor) and not fault.fatal)
        ):
            continue
        if cause.family and any(earlier == Cause.of_fault(fault) for _, earlier in first_seen):
            continue  # The plain call shows it too.
        if case.setting not in supports and any(other.setting in supports for other in showed_it):
            continue  # Its issue is to show a setting that the library promises.
        # A tensor that a module leaves behind fails each of its methods, and is still one cause.
        holder = () if cause.family else _holder(fault)
        if (
            holder
            and fault.culprit
            and named_holders.setdefault(holder, fault.culprit.function) != fault.culprit.function
        ):
            continue
        for symptom in _symptoms(op, case, fault, showed_it):
            why = _why_minor(fault, op, on, is_option=case.call in options)
            why = why or _why_unwanted(fault, showed_it, calls, supports)
            why = why if symptom.owner == "library" else _why_outdated(fault, on)
            if not fault.minor and why:
                # Make it a tracker line but keep its id, so that an issue filed for it still matches.
                evidence = replace(symptom.evidence, fault=replace(fault, minor=why))
                symptom = replace(symptom, evidence=evidence, minor=True)
            yield symptom


def _weighed(fault: Fault, case: Case, op: Op, accepted: Accepted, *, is_option: bool) -> Fault:
    """Return a fault as minor or not, by what is known of the op and its siblings."""
    if is_option and case.setting == Setting.PLAIN and _refuses_the_device(fault):
        return replace(fault, minor="the library says that this option is not for this device")
    if case.setting != Setting.PLAIN and not op.exported:
        return replace(fault, minor=fault.minor or "no package of the library exports the op")
    sibling = accepted.get((case.form.module_method or case.op, fault.inputs or ""))
    if fault.minor == NO_SIBLING and sibling:
        if case.form.module_method:
            return replace(fault, minor=None, sibling=sibling)
        if case.setting in FAMILIES and not _is_own_check(fault):
            return replace(fault, minor="only some of its options take such an argument")
    return fault


def _is_own_check(fault: Fault) -> bool:
    return bool(fault.frames) and fault.frames[-1].source.startswith("raise")


def _refuses_the_device(fault: Fault) -> bool:
    names_it = re.search(r"(?i)\b(device|mps|cuda)\b", fault.error)
    return fault.kind == "crash" and _is_own_check(fault) and bool(names_it)


def _holder(fault: Fault) -> tuple[str, ...]:
    """Return the culprit's class and the CPU tensors that it holds, if it holds any."""
    held = sorted(
        name for name, device in fault.tensors.items() if name.startswith("self.") and device == "cpu"
    )
    return (fault.culprit.function.rpartition(".")[0], *held) if held and fault.culprit else ()


def _cause(case: Case, fault: Fault) -> Cause:
    return Cause.of_fault(fault, family_of(case.setting, is_minor=bool(fault.minor)))


def _sighting(case: Case, cause: Cause) -> Sighting:
    inputs = cause.fault.input_name if cause.fault and case.setting != Setting.PLAIN else ""
    return Sighting.of(case, "probe", cause.family, inputs)


def _symptoms(op: Op, case: Case, fault: Fault, showed_it: dict[Case, Cause]) -> Iterator[Symptom]:
    evidence = Evidence(op=op.name, placement=case.placement, shape=case.shape, fault=fault)
    # Issues store the sightings, so each placement and shape keeps only its first call.
    seen = (_sighting(case, showed_it[case]) for case in sorted(showed_it, key=lambda case: -case.call))
    sightings = tuple({sighting.any_call: sighting for sighting in seen}.values())
    in_library = Symptom(
        kind=fault.kind,
        culprit=fault.culprit.function if fault.culprit else op.definition,
        location=fault.culprit.location if fault.culprit else op.location,
        aten_op=fault.aten_op,
        case=case,
        evidence=evidence,
        sightings=sightings,
        minor=fault.minor is not None,
    )
    kernel = fault.kernel if fault.in_kernel else None
    if kernel:
        yield replace(in_library, owner="torch", culprit=kernel)
    # A library can work around a missing kernel, but it is not to blame for a broken one.
    if not kernel or fault.kind == "missing-op":
        yield in_library


_LACKS = re.compile(r"\b(no|not|none|needs?|lacks?|missing|unsupported|requires?)\b", re.IGNORECASE)


def lacks_the_whole_kernel(fault: Fault) -> bool:
    """Otherwise the kernel is there, and refuses only some arguments."""
    return "is not currently implemented" in fault.error


def _why_minor(fault: Fault, op: Op, on: Environment, *, is_option: bool) -> str | None:
    if fault.kind != "missing-op":
        return None
    if fault.fallback:
        return "the call works, through the CPU"
    if on.device_type != "mps":
        return None
    kernel = fault.kernel.removeprefix("aten::")
    is_absent = lacks_the_whole_kernel(fault)
    if is_option and not is_absent:
        return "torch refuses only this value of an option"
    if why := _why_outdated(fault, on):
        return why
    if any(_states_it(paragraph, kernel, is_absent=is_absent) for paragraph in op.about_mps):
        return "the op's documentation says so"
    return None


def _why_unwanted(
    fault: Fault, cases: Iterable[Case], calls: Sequence[Call], supports: Collection[str]
) -> str | None:
    """A fault that the CPU has too counts only in a promised setting, on an input that people have."""
    if not fault.on_cpu_too or not (in_settings := [case for case in cases if case.setting in FAMILIES]):
        return None
    if not (promised := [case for case in in_settings if case.setting in supports]):
        return f"{UNSUPPORTED}{in_settings[0].setting}"
    is_wild = all(case.call < len(calls) and calls[case.call].wild for case in promised)
    return "only a guessed input shows it, which no example or test resembles" if is_wild else None


def _why_outdated(fault: Fault, on: Environment) -> str | None:
    """Say so if the newest torch has a kernel that this one lacks, or serves through the CPU."""
    is_lacking = fault.kind == "missing-op" and (fault.fallback or lacks_the_whole_kernel(fault))
    release = release_with(fault.kernel, on.torch_version) if is_lacking and on.device_type == "mps" else None
    return release and f"torch {release} has the kernel"


def _states_it(paragraph: str, kernel: str, *, is_absent: bool) -> bool:
    """It says that the kernel is lacking, or gives torch's switch for kernels that are."""
    name = kernel.strip("_").removeprefix("linalg_")
    names_it = bool(name) and re.search(rf"(?<![a-z]){re.escape(name)}\b", paragraph, re.IGNORECASE)
    return bool(names_it and _LACKS.search(paragraph)) or (is_absent and "ENABLE_MPS_FALLBACK" in paragraph)
