"""The stages that explain a finding: where its time goes, and which rewrite fixes it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace as with_fields
from statistics import median

from msgspec.structs import replace

from auditbot.catalog.cases import make_case, other_small_case
from auditbot.config import Config
from auditbot.records.cases import Call, Case
from auditbot.records.explanations import KERNEL_ALONE, Fix
from auditbot.records.measurements import Measurement
from auditbot.sweep.causes import Symptom
from auditbot.workers.messages import Propose, Verify
from auditbot.workers.pool import Ask


def worth_attributing(measurements: Iterable[Measurement], config: Config) -> list[Case]:
    """Return every shape of the calls that lose at a large one, then the costliest of the others."""
    timed = [
        (m.case, m.timing)
        for m in measurements
        if m.case and m.timing and not m.confirms and m.case.placement != KERNEL_ALONE
    ]
    by_shape: dict[str, list[tuple[float, Case]]] = defaultdict(list)
    for case, timing in timed:
        by_shape[case.shape].append((median(timing.device), case))
    losing = {(case.op, case.call) for case, timing in timed if timing.verdict == "slower"}
    slowest = sorted(timed, key=lambda pair: -median(pair[1].device))
    cases = [case for case, _ in slowest if (case.op, case.call) in losing]
    for pairs in by_shape.values():
        costliest = sorted(pairs, key=lambda pair: -pair[0])[: config.explain.costliest]
        cases += [case for _, case in costliest if (case.op, case.call) not in losing]
    return cases


def may_have_a_fix(symptom: Symptom) -> bool:
    fault = symptom.evidence.fault
    is_fixable = symptom.kind in ("slow-path", "inefficient") or (
        symptom.kind == "missing-op" and fault is not None and not fault.fallback
    )
    return is_fixable and symptom.owner == "library" and symptom.culprit.partition(":")[2] != ""


def find_fixes(symptom: Symptom, calls: Sequence[Call], ask: Ask) -> list[Fix]:
    """Try each rewrite as a job of its own, so that one that crashes or hangs costs only itself."""
    case, call = symptom.case, calls[symptom.case.call]
    small = [make_case(case.op, call, case.placement, index=case.call)]
    small += [other_small_case(case.op, call, case.placement, case.call)] if call.sizes else []
    timed = None if symptom.evidence.fault else case
    proposed = ask(Propose(case, symptom.culprit)).rewrites
    return [fix for rewrite in proposed if (fix := ask(Verify(case, rewrite, small, timed)).fix)]


def with_fixes(symptom: Symptom, fixes: Sequence[Fix], config: Config) -> Symptom:
    def gain(fix: Fix) -> float:
        """The first is the audited device's, or the CPU's where that is not timed."""
        return fix.gains[0].factor if fix.gains else 0

    best_first = tuple(sorted(fixes, key=gain, reverse=True))
    symptom = with_fields(symptom, evidence=replace(symptom.evidence, fixes=best_first))
    if symptom.kind == "inefficient" and any(gain(fix) >= config.explain.issue_gain for fix in fixes):
        return with_fields(symptom, tracker_only=False, rests_on_timing=True)
    return symptom
