"""Finds where a crash or a wrong result begins: in one kernel, or else in one library function."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from auditbot.measure import aten
from auditbot.measure.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.measure.compare import difference, is_close
from auditbot.measure.source import watching_calls
from auditbot.measure.tensors import flat_tensors, map_tensors
from auditbot.measure.values import widened
from auditbot.records.cases import Case
from auditbot.records.frames import Frame

_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class BadKernel:
    name: str
    frames: tuple[Frame, ...]


class Shadow(aten.Watcher):
    """Repeats each aten call of the device on the CPU, from the device's own inputs."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self.raised: BadKernel | None = None  # the last that raised where the CPU did not
        self.wrong: BadKernel | None = None  # the first

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device = self._bench.device
        if not aten.does_work(op) or all(
            tensor.is_cpu for tensor in flat_tensors([args, [*kwargs.values()]])
        ):
            return op(*args, **kwargs)
        on_cpu = map_tensors((args, kwargs), lambda tensor: tensor.detach().to(CPU, copy=True))
        expected = _on_cpu(op, on_cpu, Tensor.clone)
        if expected is None:
            return op(*args, **kwargs)
        self._bench.announce(device.type, aten.kernel_name(op))
        try:
            result = op(*args, **kwargs)
            device.synchronize()
        except Exception:
            self.raised = BadKernel(aten.kernel_name(op), self._bench.source.stack())
            raise
        finally:
            self._bench.announce(device.type, None)
        if not self.wrong and self._is_wrong(op, on_cpu, flat_tensors(result), expected):
            self.wrong = BadKernel(aten.kernel_name(op), self._bench.source.stack())
        return result

    def _is_wrong(self, op: Any, on_cpu: Any, results: list[Tensor], expected: list[Tensor]) -> bool:
        arguments = aten.named_arguments(op, *on_cpu)
        if aten.is_random(op) or aten.is_decomposition(op) or aten.writes_a_place_twice(op, arguments):
            return False
        limits = self._bench.config.values
        for index, (result, cpu) in enumerate(zip(results, expected, strict=False)):
            is_choice = aten.breaks_ties(op) and cpu.dtype == torch.int64
            # Devices fill a kernel's workspace outputs differently, or leave them empty.
            is_workspace = index > 0 and result.shape != cpu.shape
            if is_choice or is_workspace or is_close(result.cpu(), cpu, limits):
                continue
            reference = _on_cpu(op, on_cpu, lambda tensor: widened(tensor).clone()) or expected
            if difference("", result.cpu(), [cpu], reference[index], limits):
                return True
        return False


def _on_cpu(op: Any, arguments: Any, copy: Any) -> list[Tensor] | None:
    args, kwargs = map_tensors(arguments, copy)
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device(CPU)
    with suppress(Exception), torch.random.fork_rng(devices=[], enabled=aten.is_random(op), device_type=CPU):
        return flat_tensors(op(*args, **kwargs))
    return None


def shadowed(case: Case, seed: int, bench: Bench) -> Shadow:
    shadow = Shadow(bench)
    with suppress(*CASE_ERRORS), bench.on(bench.device.type), shadow:
        Prepared(case, bench.device.type, seed).invoke()
    return shadow


@dataclass(frozen=True)
class _Return:
    stack: tuple[Frame, ...]
    arguments: list[Tensor]  # samples of their values
    result: list[Tensor]


def first_wrong_return(case: Case, seed: int, bench: Bench) -> tuple[Frame, ...]:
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
