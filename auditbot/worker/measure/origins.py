"""Finds where a crash or a wrong result begins: in one kernel, or else at one line of the library."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol import aten_facts
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge.shadow import BadKernel, shadowed
from auditbot.worker.judge.numbers import is_close
from auditbot.worker.literals import with_short_literals
from auditbot.worker.tensors import flat_tensors, named_tensors, storage_of, widened

_SAMPLED_VALUES = 256
_MAX_REPEATS = 16  # of one line in one call, and of one function


def located(fault: Fault, case: Case, bench: Bench) -> Fault:
    is_named = fault.kind == "missing-op" and fault.aten_op is not None
    fault = replace(fault, in_kernel=is_named)
    can_shadow = KINDS[fault.kind].may_be_a_kernels and not fault.fallback
    if not can_shadow or not bench.device.is_healthy():
        return fault
    kernel = shadowed(case, fault.seed, bench).kernel_showing(fault.kind)
    if fault.kind == "wrong-result":
        frames = kernel.frames if kernel else first_wrong_line(case, case, CPU, fault.seed, 0, bench)
        fault = replace(fault, frames=frames, culprit=bench.source.innermost_culprit(frames))
    if not kernel:
        return fault
    fault = replace(fault, aten_op=fault.aten_op or kernel.name, in_kernel=True)
    for alone in dict.fromkeys([with_short_literals(kernel.alone), kernel.alone] if kernel.alone else []):
        if again := _shown_alone(alone, kernel, fault, bench):
            return replace(fault, alone=alone, alone_difference=again.difference)
    return fault


def _shown_alone(alone: Case, kernel: BadKernel, fault: Fault, bench: Bench) -> BadKernel | None:
    """Return the same fault as a script of the kernel alone shows it, if it does."""
    if not bench.device.is_healthy():
        return None
    try:
        bench.run(alone, CPU, fault.seed)  # Random values may be invalid, and upset the device.
    except CASE_ERRORS:
        return None
    again = shadowed(alone, fault.seed, bench).kernel_showing(fault.kind)
    return again if again and (again.name, again.error) == (kernel.name, kernel.error) else None


_Values = dict[str, list[Tensor]]  # samples of the tensors in each variable


@dataclass
class _Invocation:
    """One call of a library function: its variables before each line that ran, and its result."""

    callers: tuple[Frame, ...]
    steps: dict[tuple[int, int], _Values] = field(default_factory=dict)  # by line, and which time it ran
    result: _Values = field(default_factory=dict)


def first_wrong_line(
    case: Case, reference: Case, reference_on: str, seed: int, tolerance: float, bench: Bench
) -> tuple[Frame, ...]:
    """Return the stack at the first function that gets the reference's values and returns others.

    Its line is the last that both runs reached with the same values. So where only the failing run
    takes a branch, it is the `if`.
    """
    limits = replace(bench.config.values, min_error=max(tolerance, bench.config.values.min_error))

    def agree(ours: _Values, theirs: _Values) -> bool:
        pairs = (
            pair
            for name in ours.keys() & theirs.keys()
            for pair in zip(ours[name], theirs[name], strict=False)
        )
        return all(is_close(*pair, limits) for pair in pairs)

    expected = _invocations(reference, reference_on, seed, bench)
    for (code, number), found in _invocations(case, bench.device.type, seed, bench).items():
        other = expected.get((code, number))
        if other and not agree(found.result, other.result):
            shared = (step for step in found.steps if step in other.steps)
            if alike := list(takewhile(lambda step: agree(found.steps[step], other.steps[step]), shared)):  # noqa: B023
                return (*found.callers, bench.source.frame_of(code, alike[-1][0]))
    return ()


def _invocations(
    case: Case, device_type: str, seed: int, bench: Bench
) -> dict[tuple[CodeType, int], _Invocation]:
    """Return the library's calls in the order in which they returned."""
    returned: dict[tuple[CodeType, int], _Invocation] = {}
    calls: Counter[CodeType] = Counter()

    def on_call(frame: FrameType, *_: Any) -> Any:
        if not bench.source.file_of(frame.f_code.co_filename) or calls[frame.f_code] >= _MAX_REPEATS:
            return None
        invocation, lines = _Invocation(bench.source.stack()[:-1]), Counter[int]()

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            if event == "line" and lines[frame.f_lineno] < _MAX_REPEATS:
                lines[frame.f_lineno] += 1
                variables = {name: _samples(value) for name, value in frame.f_locals.items()}
                invocation.steps[frame.f_lineno, lines[frame.f_lineno]] = variables
            elif event == "return":
                calls[frame.f_code] += 1
                invocation.result["result"] = _samples(value)
                returned[frame.f_code, calls[frame.f_code]] = invocation
            return on_event

        return on_event

    with suppress(*CASE_ERRORS), bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        sys.settrace(on_call)
        try:
            prepared.invoke()
        finally:
            sys.settrace(None)
    return returned


def _samples(values: Any) -> list[Tensor]:
    samples = (t.detach().flatten()[:: t.numel() // _SAMPLED_VALUES + 1] for t in flat_tensors(values))
    # Widened, since a helper may rightly pick its dtype by device.
    return [widened(sample.to(CPU, copy=True)) for sample in samples]


class _Origins(aten.Watcher):
    """A bad tensor inherits the origin of a bad input. With no such input, it begins here."""

    def __init__(self, is_bad: Callable[[Tensor], bool], bench: Bench) -> None:
        super().__init__()
        self._is_bad, self._source = is_bad, bench.source
        self.by_storage: dict[int, tuple[Frame, ...]] = {}

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not aten.does_work(op):
            return op(*args, **kwargs)
        inputs = [tensor for tensor in flat_tensors(args) if self._is_bad(tensor)]
        inherited = next(filter(None, (self.by_storage.get(storage_of(tensor)) for tensor in inputs)), None)
        result = op(*args, **kwargs)
        for output in filter(self._is_bad, flat_tensors(result)):
            stack = self._source.stack_that_places if output.is_cpu else self._source.stack
            self.by_storage[storage_of(output)] = inherited or stack()
        return result


def origin_of(case: Case, seed: int, is_bad: Callable[[Tensor], bool], bench: Bench) -> tuple[Frame, ...]:
    """Return the library's stack where the first bad tensor of the result began."""
    with suppress(*CASE_ERRORS), bench.on(bench.device.type):
        with _Origins(is_bad, bench) as origins:
            result = Prepared(case, bench.device.type, seed).invoke()
        bad = (tensor for _, tensor in named_tensors(result, "") if is_bad(tensor))
        return next(filter(None, (origins.by_storage.get(storage_of(tensor)) for tensor in bad)), ())
    return ()


def origin_in_backward(case: Case, bench: Bench) -> tuple[tuple[Frame, ...], bool]:
    """Return the forward line whose gradient raises or first has a NaN, and whether that decomposes a matrix.

    torch's anomaly mode warns of the line, and names its gradient's function, such as `LinalgSvdBackward0`.
    """
    recording = warnings.catch_warnings(record=True, action="always")
    with recording as said, suppress(*CASE_ERRORS), torch.autograd.set_detect_anomaly(True):
        bench.run(case, bench.device.type)
    for text in (str(warning.message) for warning in said or ()):
        if frames := bench.source.printed_frames(text):
            functions = (f"{name.title().replace('_', '')}Backward" for name in aten_facts.DECOMPOSITIONS)
            return frames, any(function in text for function in functions)
    return (), False


def calls_any(case: Case, names: set[str], bench: Bench) -> bool:
    """Tell whether a case calls one of these aten ops on the CPU."""
    called = set()

    class Listener(aten.Watcher):
        def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            called.add(aten.short_name(op))
            return op(*args, **kwargs)

    with suppress(*CASE_ERRORS), Listener():
        bench.run(case, CPU)
    return not called.isdisjoint(names)
