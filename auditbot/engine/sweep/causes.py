"""A cause as one op shows it, and how those of many ops become one finding."""

from collections.abc import Iterable, Mapping

from auditbot.records.base import Kind, Owner, Record
from auditbot.records.cases import Case, Op
from auditbot.records.findings import Evidence, Finding, Sighting, fingerprint
from auditbot.records.runs import Environment


class Symptom(Record, kw_only=True):
    kind: Kind
    owner: Owner = "library"
    culprit: str
    location: str | None
    aten_op: str | None = None
    case: Case  # the one that a reproducer would show
    evidence: Evidence
    sightings: tuple[Sighting, ...]
    tracker_only: bool = False
    rests_on_timing: bool = False


def by_cause(symptoms: Iterable[Symptom]) -> list[list[Symptom]]:
    """Group symptoms by cause, with one for each op and the best one to show first."""
    groups: dict[tuple[str, ...], dict[str, Symptom]] = {}
    for symptom in sorted(symptoms, key=_fitness_to_show):
        groups.setdefault((symptom.kind, symptom.owner, symptom.culprit), {}).setdefault(
            symptom.case.op, symptom
        )
    return [list(groups[cause].values()) for cause in sorted(groups)]


def _fitness_to_show(symptom: Symptom) -> tuple[bool | int | str, ...]:
    case = symptom.case
    is_culprit_itself = symptom.culprit.partition(":")[2].partition(".")[0] == case.op.rpartition(".")[2]
    return (
        symptom.tracker_only,
        symptom.rests_on_timing,
        case.placement not in ("function", "to", "inputs"),
        case.op.count("."),  # A name near the top is the one that users know.
        not is_culprit_itself,
        len(case.setup) + len(case.invocation),
        case.op,
        case.setup + case.invocation,
    )


def as_finding(symptoms: list[Symptom], ops: Mapping[str, Op], environment: Environment) -> Finding:
    shown = symptoms[0]
    fault = shown.evidence.fault
    subjects = sorted(symptom.case.op for symptom in symptoms)
    return Finding(
        id=fingerprint(environment.library.partition(".")[0], shown.kind, shown.owner, shown.culprit),
        kind=shown.kind,
        owner=shown.owner,
        device=environment.device_type,
        subjects=tuple(subjects),
        aten_op=shown.aten_op,
        location=shown.location,
        error=fault.error if fault else None,
        predicted=environment.predicted,
        repro=_reproducer(shown, environment.device_type),
        culprit=shown.culprit,
        aliases=tuple(alias for subject in subjects for alias in ops[subject].aliases),
        tracker_only=shown.tracker_only,
        rests_on_timing=shown.rests_on_timing,
        sightings=tuple(sorted({sighting for symptom in symptoms for sighting in symptom.sightings})),
        evidence=shown.evidence,
    )


def _reproducer(symptom: Symptom, device: str) -> str:
    if fault := symptom.evidence.fault:
        case = fault.alone if fault.alone and symptom.owner == "torch" else symptom.case
        return case.script(device, fault.seed)
    is_timed = any(figures.timing for figures in symptom.evidence.figures)
    return symptom.case.timing_script(device) if is_timed else symptom.case.script(device)
