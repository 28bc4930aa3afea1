"""One case's figures, values and gradients, to compare two checkouts of the library."""

from contextlib import suppress
from statistics import median

import torch
from torch import Tensor

from auditbot.protocol.error_kinds import classify_error, describe
from auditbot.protocol.messages import Compared, Snapshot, SnapshotTaken
from auditbot.records.cases import Case
from auditbot.records.verdicts import PASS, Reason
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.fixes.verifying import Scenario, judge_tensors, results_of
from auditbot.worker.measure.counts import count
from auditbot.worker.measure.timing import sampler, time_case, timing_conditions
from auditbot.worker.tensors import named_tensors

Tensors = dict[str, Tensor]
Results = tuple[Tensors, Tensors | None]  # the values, and the gradients unless the backward pass failed

_MACHINES = (Reason.OUT_OF_MEMORY, Reason.MACHINE)


def snapshot(request: Snapshot, bench: Bench) -> SnapshotTaken:
    case = request.case
    try:
        if not request.save_to and not request.compare_with:
            return SnapshotTaken(counts=count(case, bench), seconds=_seconds(case, bench))
        ours = {CPU: _results(case, CPU, bench)}
    except CASE_ERRORS as error:
        return SnapshotTaken(error=describe(error), is_unknown=classify_error(error) in _MACHINES)
    if not case.random:  # A fix may draw on another device than before.
        with suppress(*CASE_ERRORS):  # The sweep reports what fails on the device.
            ours[bench.device.type] = _results(case, bench.device.type, bench)
    if request.save_to:
        torch.save(ours, request.save_to)
        return SnapshotTaken()
    theirs = torch.load(str(request.compare_with), weights_only=True)
    values, gradients = (
        _compared({side: ours[side][part] for side in ours}, {side: theirs[side][part] for side in theirs})
        for part in (0, 1)
    )
    return SnapshotTaken(values=values, gradients=gradients)


def _results(case: Case, device_type: str, bench: Bench) -> Results:
    with suppress(*CASE_ERRORS):  # Some ops refuse inputs that need gradients.
        results = results_of(Scenario("", case), device_type, bench)
        return results.values, results.gradients
    with bench.on(device_type):
        outputs = named_tensors(Prepared(case, device_type, 0).invoke(), "result")
        return {name: tensor.detach().to(CPU, copy=True) for name, tensor in outputs}, None


def _compared(ours: dict[str, Tensors | None], theirs: dict[str, Tensors | None]) -> Compared | None:
    """Compare on the CPU, and on the device too if the other checkout was right there."""
    reference = theirs[CPU]
    if reference is None or not (reference or ours[CPU]):
        return None
    found = []
    for side, new in ours.items():
        old = theirs.get(side)
        if old is not None and (side == CPU or judge_tensors(reference, old)[0] == PASS):
            verdict, largest = judge_tensors(_with_nan_mended(old, new or {}), new)
            found.append(Compared(verdict == PASS, None if largest == torch.inf else largest))
    return max(found, key=lambda compared: (not compared.is_same, compared.largest or 0))


def _with_nan_mended(old: Tensors, new: Tensors) -> Tensors:
    """A NaN that became a number is no change for the worse."""
    return old | {
        name: torch.where(tensor.isnan(), new[name], tensor)
        for name, tensor in old.items()
        if name in new and (tensor.shape, tensor.dtype) == (new[name].shape, new[name].dtype)
    }


def _seconds(case: Case, bench: Bench) -> dict[str, float]:
    if bench.device.timed:
        timing = time_case(case, bench)
        return {CPU: median(timing.cpu), bench.device.type: median(timing.device)}
    with timing_conditions(bench.config.timing):
        sample = sampler(case, CPU, bench)
        sample()
        return {CPU: median(sample() for _ in range(bench.config.timing.min_samples))}
