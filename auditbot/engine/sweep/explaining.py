"""The stages that explain a finding: where its time goes, and which rewrite fixes it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom
from auditbot.engine.pool.pool import Ask
from auditbot.engine.sweep.missing_kernels import lacks_the_whole_kernel
from auditbot.protocol.cases import make_case, other_small_case
from auditbot.protocol.messages import Propose, Verify
from auditbot.records.cases import SMALLEST_SHAPES, Call, Case, Placement, Shape
from auditbot.records.explanations import Fix
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Measurement


def worth_attributing(measurements: Iterable[Measurement], config: Config) -> tuple[list[Case], list[Case]]:
    """Return the cases that may be slow paths; then the other losses, and the costliest at each shape."""
    timed = [
        (m.case, m.timing)
        for m in measurements
        if m.case and m.timing and not m.confirms and m.case.placement != Placement.KERNEL
    ]
    by_shape: dict[Shape, list[tuple[float, Case]]] = defaultdict(list)
    for case, timing in timed:
        by_shape[case.shape].append((median(timing.device), case))
    least_s = config.timing.min_slow_ms / 1000
    losses = [c for c, t in timed if t.verdict == "slower" and median(t.device) - t.floor >= least_s]
    # A kernel's table needs every shape, but only a loss at a large one can be a slow path.
    large_losses = {(case.op, case.call) for case in losses if case.shape not in SMALLEST_SHAPES}
    suspects = [case for case, _ in timed if (case.op, case.call) in large_losses]
    for pairs in by_shape.values():
        losses += [case for _, case in sorted(pairs, key=lambda pair: -pair[0])[: config.explain.costliest]]
    return suspects, [case for case in dict.fromkeys(losses) if case not in suspects]


def may_have_a_fix(symptom: Symptom) -> bool:
    fault = symptom.evidence.fault
    # A detour through the CPU would also slow down every call that the kernel does take.
    needs_a_detour = fault is not None and lacks_the_whole_kernel(fault) and not fault.case
    is_fixable = KINDS[symptom.kind].has_rewrites and (not fault or needs_a_detour)
    is_fixable = is_fixable and (symptom.kind != "slow-path" or symptom.evidence.kernel is not None)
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
        return fix.gains[0].sure_factor if fix.gains else 0

    def gains_much(fix: Fix) -> bool:
        saved = (min(each.before) - median(each.after) for each in fix.gains[:1])
        return gain(fix) >= config.explain.issue_gain and sum(saved) >= config.timing.min_lost_ms / 1000

    if symptom.kind == "inefficient":  # The first gain decides, and waste is judged on the CPU.
        fixes = [replace(fix, gains=fix.gains[::-1]) for fix in fixes]
    best_first = tuple(sorted(fixes, key=gain, reverse=True))
    symptom = replace(symptom, evidence=replace(symptom.evidence, fixes=best_first))
    if symptom.tracker_only and KINDS[symptom.kind].is_speed and any(map(gains_much, fixes)):
        return replace(symptom, tracker_only=False, rests_on_timing=True)
    return symptom
