"""Finds the kernel that raises or goes wrong on the device, by repeating each one on the CPU."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from auditbot.protocol.error_kinds import describe
from auditbot.records.base import Frame, Kind
from auditbot.records.cases import Case
from auditbot.records.digests import error_gist
from auditbot.worker.core import aten
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.core.tensors import flat_tensors, map_tensors
from auditbot.worker.judge.compare import difference, is_close
from auditbot.worker.judge.values import widened
from auditbot.worker.kernels.kernel_source import kernel_case


@dataclass(frozen=True)
class BadKernel:
    name: str
    frames: tuple[Frame, ...]
    alone: Case | None
    error: str  # without its numbers; empty for wrong values


class Shadow(aten.Watcher):
    """Repeats each aten call of the device on the CPU, from the device's own inputs."""

    def __init__(self, case: Case, bench: Bench) -> None:
        super().__init__()
        self._case, self._bench = case, bench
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
        except Exception as error:
            self.raised = self._bad(op, args, kwargs, error_gist(describe(error)))
            raise
        finally:
            self._bench.announce(device.type, None)
        if not self.wrong and self._is_wrong(op, on_cpu, flat_tensors(result), expected):
            self.wrong = self._bad(op, args, kwargs, "")
        return result

    def kernel_showing(self, kind: Kind) -> BadKernel | None:
        return self.wrong if kind == "wrong-result" else self.raised

    def _bad(self, op: Any, args: Any, kwargs: dict[str, Any], error: str) -> BadKernel:
        alone = None
        with suppress(RuntimeError):  # After a fault, the device may not give its values back.
            alone = kernel_case(self._case, op, args, kwargs)
        return BadKernel(aten.kernel_name(op), self._bench.source.stack(), alone, error)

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
    shadow = Shadow(case, bench)
    with suppress(*CASE_ERRORS), bench.on(bench.device.type), shadow:
        Prepared(case, bench.device.type, seed).invoke()
    return shadow
