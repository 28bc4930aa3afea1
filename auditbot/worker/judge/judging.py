"""Decides whether a kernel's values on the device are wrong."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.config.schema import ValuesConfig
from auditbot.records.measurements import Difference
from auditbot.worker.core.bench import CPU
from auditbot.worker.judge import exemptions
from auditbot.worker.judge.compare import difference, is_close, largest_difference, scale_of
from auditbot.worker.judge.values import NOISY_RUNS, NotComparable, widened
from auditbot.worker.kernels import ops
from auditbot.worker.kernels.operands import Operands

_ROUNDINGS = 8  # of a half-precision type, which one kernel may be off by
_FLUSHED = 1e-30  # GPUs may take less for zero

KernelRun = tuple[Any, list[Tensor]]  # the result, and the operands as the call left them


def run_on_cpu(inputs: Operands, change: Callable[[Tensor], Tensor] | None = None) -> KernelRun:
    tensors = inputs.tensors(CPU, change)
    return ops.resolve(inputs.call)(**inputs.arguments(tensors, CPU)), tensors


def wrong_output(
    inputs: Operands, cpu: KernelRun, device: KernelRun, limits: ValuesConfig
) -> Difference | None:
    """Return how the device is wrong, if it is. Raise NotComparable if a difference proves nothing."""
    op, given = ops.resolve(inputs.call), inputs.tensors(CPU)
    arguments = inputs.arguments(given, CPU)

    def outputs(run: KernelRun) -> dict[str, Tensor]:
        named = exemptions.comparable(op, arguments, run[0])
        return named | {f"x{index}": tensor for index, tensor in enumerate(run[1])}

    if exemptions.is_random(op, arguments):
        return _other_metadata(cpu[0], device[0])
    expected, found = outputs(cpu), outputs(device)
    differing = [name for name in expected if name in found and _differs(name, found[name], expected[name])]
    references: list[dict[str, Tensor]] = []
    for name in differing:
        tolerances = _for_dtype(limits, expected[name].dtype)
        sure = _surely_wrong(op, arguments, given, found[name], expected[name], tolerances)
        if not sure.any() and is_close(found[name], expected[name], tolerances):
            continue
        if reason := exemptions.why_unspecified(op, arguments, expected):
            raise NotComparable(reason)
        references = references or [outputs(run) for run in _reference_runs(inputs, cpu, tolerances)]
        if any(name not in run for run in references):
            raise NotComparable("its outputs hang on rounding")
        reference, *noisy = (run[name] for run in references)
        runs = [expected[name], *noisy]
        if wrong := difference(name, found[name], runs, reference, tolerances) or _where_all_agree(
            name, sure, found[name], runs, reference
        ):
            return wrong
    return None


def _other_metadata(expected: Any, found: Any) -> Difference | None:
    if isinstance(expected, Tensor) and (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return Difference("result", None, 0, 0, 1)
    return None


def _differs(name: str, found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) == (expected.shape, expected.dtype):
        return not torch.equal(found, expected)
    # Devices size their later outputs differently, or leave them empty, when these are only workspace.
    return not name.startswith("result[") or name.startswith("result[0]")


def _for_dtype(limits: ValuesConfig, dtype: torch.dtype) -> ValuesConfig:
    if not dtype.is_floating_point:
        return limits
    return replace(limits, min_error=max(limits.min_error, _ROUNDINGS * torch.finfo(dtype).eps))


def _surely_wrong(
    op: Any,
    arguments: dict[str, Any],
    given: list[Tensor],
    found: Tensor,
    expected: Tensor,
    limits: ValuesConfig,
) -> Tensor:
    """Mark the elements that no rounding explains, however small they are beside the largest."""
    wrong = torch.zeros(expected.shape, dtype=torch.bool)
    if found.shape != expected.shape or found.dtype != expected.dtype or not expected.is_floating_point():
        return wrong
    if ops.is_pointwise(op):  # A scalar argument that is passed through arrives as it was.
        for scalar in (value for value in arguments.values() if type(value) in (int, float)):
            wrong |= (expected == scalar) & (
                (found - scalar).abs() > limits.min_error * abs(scalar) + _FLUSHED
            )
    elif len(given) == 1 and given[0].is_floating_point() and (given[0] >= 0).all() and (expected >= 0).all():
        wrong |= (expected == 0) & (found < -limits.min_error)  # Nothing negative went in.
    return wrong


def _where_all_agree(
    name: str, marked: Tensor, found: Tensor, cpu: list[Tensor], reference: Tensor
) -> Difference | None:
    """Return the difference in those marked elements that neither noise nor float64 moves."""
    if not marked.any() or any(run.shape != marked.shape for run in (reference, *cpu)):
        return None
    for run in cpu:
        marked = marked & (run == reference.to(run.dtype))
    if not marked.any():
        return None
    error, cpu_error = (largest_difference(run[marked], reference[marked]) for run in (found, cpu[0]))
    share = float(marked.sum()) / marked.numel()
    return Difference(name, None if error == float("inf") else error, cpu_error, scale_of(reference), share)


def _reference_runs(inputs: Operands, cpu: KernelRun, limits: ValuesConfig) -> list[KernelRun]:
    """Return a run in float64, runs whose inputs have noise, and one whose inputs are contiguous.

    The last widens the CPU's own error where it is the CPU's kernel that misreads a layout.
    """
    noise = torch.Generator().manual_seed(0)

    def shaken(storage: Tensor) -> Tensor:
        if not (storage.is_floating_point() or storage.is_complex()):
            return storage
        size = max(limits.input_noise, torch.finfo(storage.dtype).eps)
        return (storage * (1 + size * torch.randn(storage.shape, generator=noise))).to(storage.dtype)

    reference = cpu
    with suppress(RuntimeError):  # Some arguments tie a call to its dtype.
        reference = run_on_cpu(inputs, widened)
    try:
        runs = [reference, *(run_on_cpu(inputs, shaken) for _ in range(NOISY_RUNS))]
    except RuntimeError:
        raise NotComparable("with noise on its inputs, it fails on the CPU") from None
    with suppress(RuntimeError):
        dense = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs.tensors(CPU)]
        runs.append((ops.resolve(inputs.call)(**inputs.arguments(dense, CPU)), dense))
    return runs
