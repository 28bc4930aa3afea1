"""Finds where a crash or a wrong result begins: in one kernel, or else in one library function."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol.library_source import watching_calls
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.core.tensors import flat_tensors, widened
from auditbot.worker.judge.shadow import BadKernel, shadowed
from auditbot.worker.judge.verdicts import is_close

_SAMPLED_VALUES = 256


def located(fault: Fault, case: Case, bench: Bench) -> Fault:
    is_named = fault.kind == "missing-op" and fault.aten_op is not None
    fault = replace(fault, in_kernel=is_named)
    can_shadow = KINDS[fault.kind].may_be_a_kernels and not fault.fallback
    if not can_shadow or not bench.device.is_healthy():
        return fault
    kernel = shadowed(case, fault.seed, bench).kernel_showing(fault.kind)
    if fault.kind == "wrong-result":
        frames = kernel.frames if kernel else _first_wrong_return(case, fault.seed, bench)
        fault = replace(fault, frames=frames, culprit=bench.source.innermost_culprit(frames))
    if not kernel:
        return fault
    fault = replace(fault, aten_op=fault.aten_op or kernel.name, in_kernel=True)
    if again := _shown_alone(kernel, fault, bench):
        return replace(fault, alone=kernel.alone, alone_difference=again.difference)
    return fault


def _shown_alone(kernel: BadKernel, fault: Fault, bench: Bench) -> BadKernel | None:
    """Return the same fault as the kernel's own script shows it, if it does."""
    if not kernel.alone or not bench.device.is_healthy():
        return None
    try:
        bench.run(kernel.alone, CPU, fault.seed)  # Random values may be invalid, and upset the device.
    except CASE_ERRORS:
        return None
    again = shadowed(kernel.alone, fault.seed, bench).kernel_showing(fault.kind)
    return again if again and (again.name, again.error) == (kernel.name, kernel.error) else None


@dataclass(frozen=True)
class _Return:
    stack: tuple[Frame, ...]
    arguments: list[Tensor]  # samples of their values
    result: list[Tensor]


def _first_wrong_return(case: Case, seed: int, bench: Bench) -> tuple[Frame, ...]:
    """Return the library's stack where a function first gets the CPU's values and returns others."""

    def agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
        return all(is_close(*pair, bench.config.values) for pair in zip(ours, theirs, strict=False))

    expected = _returns(case, CPU, seed, bench)
    for call, found in _returns(case, bench.device.type, seed, bench).items():
        on_cpu = expected.get(call)
        if on_cpu and agree(found.arguments, on_cpu.arguments) and not agree(found.result, on_cpu.result):
            return found.stack
    return ()


def _returns(case: Case, device_type: str, seed: int, bench: Bench) -> dict[tuple[Any, int], _Return]:
    returns: dict[tuple[Any, int], _Return] = {}
    calls: Counter[Any] = Counter()
    arguments: dict[FrameType, list[Tensor]] = {}

    def on_event(frame: FrameType, event: str, value: Any) -> None:
        if event == "call" and bench.source.file_of(frame.f_code.co_filename):
            arguments[frame] = _samples(list(frame.f_locals.values()))
        elif event == "return" and frame in arguments:
            calls[frame.f_code] += 1
            found = _Return(bench.source.stack(), arguments.pop(frame), _samples(value))
            returns[frame.f_code, calls[frame.f_code]] = found

    with suppress(*CASE_ERRORS), bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        with watching_calls(on_event):
            prepared.invoke()
    return returns


def _samples(values: Any) -> list[Tensor]:
    samples = (t.detach().flatten()[:: t.numel() // _SAMPLED_VALUES + 1] for t in flat_tensors(values))
    # Widened, since a helper may rightly pick its dtype by device.
    return [widened(sample.to(CPU, copy=True)) for sample in samples]
