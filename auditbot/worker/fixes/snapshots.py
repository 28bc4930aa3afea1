"""What one checkout of the library does with a case, for a comparison with another checkout."""

from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from auditbot.protocol.error_kinds import describe
from auditbot.protocol.messages import Compared, Snapshot, SnapshotTaken
from auditbot.records.cases import Case
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench
from auditbot.worker.fixes.trials import Scenario, results_of
from auditbot.worker.judge.outputs import judge_edit
from auditbot.worker.judge.verdicts import SAME
from auditbot.worker.measure.counts import count
from auditbot.worker.measure.timing import sampler, time_case, timing_conditions


def snapshot(request: Snapshot, bench: Bench) -> SnapshotTaken:
    case = request.case
    try:
        counts, seconds = count(case, bench), _seconds(case, bench)
    except CASE_ERRORS as error:
        return SnapshotTaken(error=describe(error))
    values = gradients = None
    if request.save_to or request.compare_with:
        with suppress(*CASE_ERRORS):  # Some ops refuse inputs that need gradients.
            results = results_of(Scenario("", case), bench.device.type, bench)
            if request.save_to:
                torch.save((results.values, results.gradients), request.save_to)
            if request.compare_with and Path(request.compare_with).exists():
                other_values, other_gradients = torch.load(request.compare_with, weights_only=True)
                values = _compared(results.values, other_values)
                gradients = _compared(results.gradients, other_gradients)
    return SnapshotTaken(seconds=seconds, counts=counts, values=values, gradients=gradients)


def _seconds(case: Case, bench: Bench) -> dict[str, float]:
    if bench.device.timed:
        timing = time_case(case, bench)
        return {CPU: median(timing.cpu), bench.device.type: median(timing.device)}
    with timing_conditions(bench.config.timing):
        sample = sampler(case, CPU, bench)
        sample()
        return {CPU: median(sample() for _ in range(bench.config.timing.min_samples))}


def _compared(ours: dict[str, Tensor] | None, theirs: dict[str, Tensor] | None) -> Compared | None:
    if not ours and not theirs:
        return None
    verdict, largest = judge_edit(theirs or {}, ours)
    return Compared(verdict == SAME, None if largest == torch.inf else largest)
