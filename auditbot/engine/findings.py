"""Builds findings, for a sweep and a replay alike: one for each cause, with a reproducer."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable

from auditbot.protocol.cases import SCENE
from auditbot.records.base import Owner, Record, error_gist
from auditbot.records.cases import FAMILIES, Case, Op, Placement, Setting
from auditbot.records.causes import Cause
from auditbot.records.findings import Evidence, Finding, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Fault, is_about_nan
from auditbot.records.runs import Environment

_TIMING_SCRIPT = """\
import time
{imports}

device = "{device}"


def milliseconds(device):
{setup}
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        {invocation}
        getattr(torch, device).synchronize()
        samples.append(time.perf_counter() - start)
    return 1000 * sorted(samples[1:])[2]


for side in ("cpu", device):
    print(f"{{side}}: {{milliseconds(side):.3f}} ms")
"""
_COMPARING_SCRIPT = """\
{imports}

device = "{device}"


def run(device):
{setup}
    result = {invocation}
    return {output}


{assertion}
"""


class Symptom(Record, kw_only=True):
    """A cause, as one op shows it."""

    kind: Kind
    owner: Owner = "library"
    culprit: str
    location: str | None
    aten_op: str | None = None
    case: Case  # the one that a reproducer would show
    evidence: Evidence
    sightings: tuple[Sighting, ...]
    minor: bool = False
    rests_on_timing: bool = False

    @property
    def family(self) -> str:
        return self.sightings[0].family

    @property
    def is_about_float64(self) -> bool:
        """Tell whether the plain call makes a dtype that the device lacks."""
        return self.kind == "unsupported-dtype" and self.case.setting == Setting.PLAIN

    @property
    def cause(self) -> Cause:
        fault, ops = self.evidence.fault, frozenset([self.evidence.op])
        error = error_gist(fault.error if fault else None)
        return Cause(self.kind, self.owner, self.culprit, self.family, ops, error, fault)


def by_cause(symptoms: Iterable[Symptom]) -> list[list[Symptom]]:
    """Group symptoms by cause, with one for each op and the best one to show first."""
    groups: dict[Cause, dict[str, Symptom]] = defaultdict(dict)
    for symptom in sorted(symptoms, key=_fitness_to_show):
        groups[symptom.cause].setdefault(symptom.evidence.op, symptom)
    return [list(groups[cause].values()) for cause in sorted(groups)]


def _fitness_to_show(symptom: Symptom) -> tuple[bool | int | str, ...]:
    case, fault = symptom.case, symptom.evidence.fault
    is_culprit_itself = symptom.culprit.partition(":")[2].partition(".")[0] == case.op.rpartition(".")[2]
    return (
        symptom.minor,
        symptom.rests_on_timing,
        bool(fault and fault.behind),  # Its reproducer meets another error first.
        # An issue about NaN closes once all is finite, so wrong values in any op must come first.
        is_about_nan(fault.error if fault else None),
        bool(fault and fault.inputs),  # The call's own input is the more convincing.
        case.placement not in (Placement.FUNCTION, Placement.TO, Placement.INPUTS),
        case.op.count("."),  # A name near the top is the one that users know.
        not is_culprit_itself,
        len(case.setup) + len(case.invocation),
        case.op,
        case.setup + case.invocation,
    )


def as_findings(causes: Iterable[list[Symptom]], ops: Iterable[Op], on: Environment) -> list[Finding]:
    """The first symptom of each cause gives the evidence and the reproducer."""
    aliases = {op.name: op.aliases for op in ops}

    def finding(symptoms: list[Symptom]) -> Finding:
        shown = symptoms[0]
        subjects = sorted(symptom.evidence.op for symptom in symptoms)
        sightings = sorted({sighting for symptom in symptoms for sighting in symptom.sightings})
        return Finding(
            id=shown.cause.id(on.library),
            kind=shown.kind,
            owner=shown.owner,
            device=on.device_type,
            subjects=tuple(subjects),
            aten_op=shown.aten_op,
            location=shown.location,
            error=shown.evidence.fault.error if shown.evidence.fault else None,
            predicted=on.predicted,
            repro=_reproducer(shown, on.device_type),
            culprit=shown.culprit,
            aliases=tuple(alias for subject in subjects for alias in aliases.get(subject, ())),
            minor=shown.minor,
            rests_on_timing=shown.rests_on_timing,
            sightings=tuple(sightings),
            settings=tuple(name for name in FAMILIES if any(seen.setting == name for seen in sightings)),
            audited=on.commit_date,
            evidence=shown.evidence,
        )

    return list(map(finding, causes))


def _reproducer(symptom: Symptom, device: str) -> str:
    case, fault = symptom.case, symptom.evidence.fault
    seed, wrong = (fault.seed, fault.difference) if fault else (0, None)
    if shown_by := symptom.evidence.test or symptom.evidence.upload or fault:
        case = shown_by.case or case
    if fault and (fault.assertion or (fault.case and not wrong)):
        return _script_of(case, fault, device)
    if fault and fault.alone and symptom.owner == "torch":
        case, wrong = fault.alone, fault.alone_difference
    setup = textwrap.indent(f"torch.manual_seed({seed})\n{case.setup}".strip(), "    ")
    parts = {"imports": case.imports, "device": device, "setup": setup, "invocation": case.invocation}
    if wrong:
        output = f"({wrong.output}).detach().cpu()" if wrong.is_tensor else wrong.output
        assertion = wrong.assertion("run(device)", 'run("cpu")')
        return _COMPARING_SCRIPT.format(**parts, output=output, assertion=assertion)
    if any(figures.timing for figures in symptom.evidence.figures):
        return _TIMING_SCRIPT.format(**parts)
    # A kernel may raise only when the device is next waited for.
    wait = "getattr(torch, device).synchronize()\n" if symptom.owner == "torch" else ""
    return f"{case.prelude(device, seed)}\n{case.statement()}\n{wait}"


def _script_of(case: Case, fault: Fault, device: str) -> str:
    """Return the lines of a setting, or of a fault that raises nothing, with the assertion that fails."""
    lines = [case.prelude(device, fault.seed), case.statement()]
    if plain := fault.reference:
        setup = (line for line in case.setup.splitlines() if not line.startswith(SCENE))
        again = ["", f"torch.manual_seed({fault.seed})", *setup, case.statement()]
        lines = [plain.prelude(device, fault.seed), plain.statement("expected")]
        if fault.difference and not fault.difference.in_the_reference:
            lines.append(f"expected = {fault.difference.output}")
        lines += again
    return "\n".join([*lines, fault.assertion or ""]).rstrip() + "\n"
