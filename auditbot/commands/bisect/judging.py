"""Whether a step shows the finding. It is absent only where the case ran clean; all else is skipped."""

import re
from collections.abc import Sequence

from auditbot.commands.bisect.fixed_case import FixedCase
from auditbot.config import Config
from auditbot.engine.sweep.speed import speed_symptoms
from auditbot.records.bisections import StepState
from auditbot.records.cases import Op
from auditbot.records.digests import error_gist
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement
from auditbot.records.reasons import Reason

Judgement = tuple[StepState, str]  # with the reason for a skip

PRESENT: Judgement = ("present", "")
ABSENT: Judgement = ("absent", "")


def judge_import(fixed: FixedCase, fault: Fault) -> Judgement:
    """When torch drops a name, the first line to use it differs from commit to commit."""
    assert fixed.fault
    is_same = error_gist(fault.error) == error_gist(fixed.fault.error)
    is_same = is_same or (_same_line(fault, fixed.fault) and _error_type(fault) == _error_type(fixed.fault))
    return PRESENT if is_same else _another_way(fault)


def judge_fault(fixed: FixedCase, measurements: Sequence[Measurement]) -> Judgement:
    wanted, (measured, *on_its_input) = fixed.fault, measurements
    assert wanted
    # As in a sweep, a finding is gone when only a minor fault is left of it.
    faults = [fault for fault in measured.faults if wanted.minor or fault.minor in (None, NO_SIBLING)]
    if any(_same_cause(fault, wanted, in_torch=fixed.finding.owner == "torch") for fault in faults):
        return PRESENT
    for fault in faults:
        is_old = any(_same_cause(fault, other) for other in fixed.other_faults)
        is_beside = is_old or fault.fallback or fault.inputs != wanted.inputs
        if fault.ended_the_call or not is_beside:
            return _another_way(fault)
    is_refused = any(fault.minor and fault.inputs == wanted.inputs for fault in measured.faults)
    if not is_refused and not all(each.ran_to_its_end for each in on_its_input):
        return "skipped", f"It fails in another way with {wanted.inputs}"
    # Values that cannot be compared do not matter to an error, unless only some draws raise it.
    is_chance = measured.code == Reason.NOT_JUDGED and KINDS[wanted.kind].may_be_chance
    is_chance = is_chance and fixed.jobs[0].case.random
    needs_values = wanted.kind == "wrong-result" and (measured.code or not measured.values_checked)
    if not measured.ran_to_its_end or is_chance or needs_values:
        return "skipped", f"Its outcome is unknown: {measured.reason or 'its values were not compared'}"
    return ABSENT


def judge_speed(fixed: FixedCase, op: Op, measured: Sequence[Measurement], config: Config) -> Judgement:
    finding = fixed.finding
    assert fixed.call
    if unknown := next((m for m in measured if m.outcome != "pass"), None):
        return "skipped", f"Its outcome is unknown: {unknown.reason}"
    catalog = Measurement(op=op.name, step="catalog", outcome="pass", calls=(fixed.call,))
    symptoms = speed_symptoms(op, [catalog, *measured, *fixed.too_heavy], config, confirmed=False)
    alike = [symptom for symptom in symptoms if symptom.kind == finding.kind]
    for symptom in alike:
        same_kernel = finding.aten_op and _kernel(symptom.aten_op) == _kernel(finding.aten_op)
        if same_kernel or _function(symptom.culprit) == _function(finding.culprit or ""):
            return PRESENT
    if alike:
        return "skipped", f"It is {finding.kind} in another place, {alike[0].location}"
    timings, least_s = (m.timing for m in measured if m.timing), config.timing.min_slow_ms / 1000
    if any(timing.verdict != "not slower" and timing.lost >= least_s for timing in timings):
        return "skipped", "Its times are not clearly on either side of the limit"
    return ABSENT


def _same_cause(fault: Fault, wanted: Fault, *, in_torch: bool = False) -> bool:
    """A function may move or be renamed, and an error's wording changes with torch."""
    if (fault.kind, fault.fatal) != (wanted.kind, wanted.fatal):
        return False
    if in_torch or (wanted.kind == "missing-op" and wanted.aten_op):
        return _kernel(fault.aten_op) == _kernel(wanted.aten_op)
    if wanted.fatal:  # A hang is caught wherever it happens to be.
        return fault.error == wanted.error
    if wanted.kind == "crash" and _error_type(fault) != _error_type(wanted):
        return False
    functions = {each.culprit and _function(each.culprit.function) for each in (fault, wanted)}
    is_same_tensor = _meets_a_tensor_of(fault, wanted) or _meets_a_tensor_of(wanted, fault)
    return len(functions) == 1 or _same_line(fault, wanted) or is_same_tensor


def _meets_a_tensor_of(fault: Fault, other: Fault) -> bool:
    """A misplaced tensor fails whichever function meets it first, so its name tells more than the place."""
    on_the_line = set(re.findall(r"[\w.]+", fault.culprit.source if fault.culprit else ""))
    on_the_line |= {name.rpartition(".")[0] for name in on_the_line}  # A method of it may be called.
    return any(fault.tensors.get(name) == other.tensors.get(name) == "cpu" for name in on_the_line)


def _same_line(one: Fault, other: Fault) -> bool:
    return bool(one.culprit and other.culprit and one.culprit.source == other.culprit.source != "")


def _function(culprit: str) -> str:
    return culprit.rpartition(":")[2]


def _kernel(aten_op: str | None) -> str:
    return (aten_op or "").partition(".")[0]


def _error_type(fault: Fault) -> str:
    return fault.error.partition(":")[0]


def _another_way(fault: Fault) -> Judgement:
    place = f" in {fault.culprit.location}" if fault.culprit else ""
    return "skipped", f"It fails in another way{place}: {fault.error.splitlines()[0]:.200}"
