"""The symptoms that errors and wrong values amount to."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from auditbot.engine.findings import Symptom
from auditbot.records.cases import Case, Op
from auditbot.records.findings import Evidence, Sighting
from auditbot.records.measurements import Fault, Measurement


def fault_symptoms(op: Op, measurements: Sequence[Measurement], *, confirmed: bool) -> Iterator[Symptom]:
    """Yield what one op's first runs showed, or only what a fresh process showed again."""
    faults = [(m.confirms, m.case, fault) for m in measurements if m.case for fault in m.faults]
    first_seen = [(case, fault) for confirms, case, fault in faults if not confirms]
    named_holders: dict[tuple[str, ...], str] = {}
    for confirms, case, fault in sorted(faults, key=lambda entry: str(_cause(entry[2]))):
        showed_it = [seen_in for seen_in, earlier in first_seen if _cause(earlier) == _cause(fault)]
        if confirms != confirmed or case not in showed_it:
            continue
        # A tensor that a module leaves behind fails each of its methods, and is still one cause.
        holder = _holder(fault)
        if (
            holder
            and fault.culprit
            and named_holders.setdefault(holder, fault.culprit.function) != fault.culprit.function
        ):
            continue
        yield from _symptoms(op, case, fault, showed_it)


def _holder(fault: Fault) -> tuple[str, ...]:
    """Return the culprit's class and the CPU tensors that it holds, if it holds any."""
    held = sorted(
        name for name, device in fault.tensors.items() if name.startswith("self.") and device == "cpu"
    )
    return (fault.culprit.function.rpartition(".")[0], *held) if held and fault.culprit else ()


def _cause(fault: Fault) -> tuple[str, str | None]:
    # A hang is caught wherever it happens to be, and a death is located only when it is confirmed.
    return fault.kind, fault.culprit.function if fault.culprit and not fault.fatal else None


def _symptoms(op: Op, case: Case, fault: Fault, showed_it: list[Case]) -> Iterator[Symptom]:
    evidence = Evidence(op=op.name, placement=case.placement, shape=case.shape, fault=fault)
    # Issues store the sightings, so each placement and shape keeps only its first call.
    seen = (Sighting.of(case, "probe") for case in sorted(showed_it, key=lambda case: -case.call))
    sightings = tuple({sighting.any_call: sighting for sighting in seen}.values())
    in_library = Symptom(
        kind=fault.kind,
        culprit=fault.culprit.function if fault.culprit else op.definition,
        location=fault.culprit.location if fault.culprit else op.location,
        aten_op=fault.aten_op,
        case=case,
        evidence=evidence,
        sightings=sightings,
    )
    kernel = fault.aten_op if fault.in_kernel else None
    if kernel:
        # Without its overload, which differs between callers and between releases.
        yield replace(in_library, owner="torch", culprit=kernel.partition(".")[0])
    # A library can work around a missing kernel, but it is not to blame for a broken one.
    if not kernel or fault.kind == "missing-op":
        yield in_library
