"""Judges one aten call: which of its outputs must agree between devices, and when none has to."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from auditbot.config.schema import ValuesConfig
from auditbot.protocol import aten_facts
from auditbot.records.verdicts import PASS, Reason, Verdict, undecided, worst
from auditbot.worker import aten
from auditbot.worker.judge.numbers import (
    NOISY_RUNS,
    NotComparable,
    is_close,
    judge,
    judge_exactly,
    tolerance,
    with_noise,
)
from auditbot.worker.tensors import flat_tensors, map_tensors, widened

_MAX_CONDITION = 1e4
_FLUSHED = 1e-30  # GPUs may take a smaller number for zero.


@dataclass(frozen=True)
class KernelRun:
    """What one run of an aten call left, copied to the CPU."""

    result: Any
    operands: Sequence[Tensor] = ()  # to check that the kernel did not damage them


def run_on_cpu(op: Any, arguments: dict[str, Any], copy: Callable[[Tensor], Tensor]) -> KernelRun:
    copies = map_tensors(arguments, copy)
    return KernelRun(op(**copies), flat_tensors([*copies.values()]))


def judge_kernel(
    op: Any, arguments: dict[str, Any], cpu: KernelRun, device: KernelRun, limits: ValuesConfig
) -> Verdict:
    """`arguments` are on the CPU, as they were before the call."""
    if aten.is_random(op, arguments):
        return _judge_draw(cpu.result, device.result, limits)
    given = flat_tensors([*arguments.values()])

    def value_of(expression: str, run: KernelRun) -> Tensor:
        variables = {f"x{index}": tensor for index, tensor in enumerate(run.operands or given)}
        value: Tensor = eval(expression, {"torch": torch, "result": run.result, **variables})
        return value

    other_runs = functools.cache(lambda: _other_runs(op, arguments, cpu, limits))

    def judge_one(expression: str, is_exact: bool) -> Verdict:
        try:
            expected = value_of(expression, cpu)
        except (RuntimeError, IndexError):
            return PASS  # The call did not ask for this factor, so it is empty.
        try:
            found = value_of(expression, device)
        except (RuntimeError, IndexError, TypeError, AttributeError):
            found = torch.empty(0)  # A place out of range, or a factor of another shape.
        # Both devices got the same inputs, so rounding has no say in integers.
        if is_exact or not (expected.is_floating_point() or expected.is_complex()):
            verdict = judge_exactly(expression, found, expected)
        else:
            verdict = judge(
                expression,
                found,
                expected,
                limits,
                lambda: [value_of(expression, run) for run in other_runs()],
                _beyond_rounding(op, arguments, given, found, expected, limits),
            )
        why = _why_unspecified(op, arguments, expected) if verdict != PASS else None
        return undecided(Reason.OPEN_CHOICE, why) if why else verdict

    expressions = _unique_parts(op, arguments, cpu.result, device.result)
    expressions |= {f"x{index}": False for index in range(len(device.operands))}
    return worst(itertools.starmap(judge_one, expressions.items()))


def _judge_draw(expected: Any, found: Any, limits: ValuesConfig) -> Verdict:
    """Random values can be wrong only in their shape and dtype."""
    pairs = list(zip(flat_tensors(found), flat_tensors(expected), strict=False))[:1]
    if all(is_close(*pair, limits) for pair in pairs):
        return PASS
    name = "result" if isinstance(expected, Tensor) else "result[0]"
    form = judge_exactly(name, *map(torch.zeros_like, pairs[0]))
    return form if form.wrong else undecided(Reason.RANDOM_VALUES)


def _unique_parts(op: Any, arguments: dict[str, Any], cpu: Any, device: Any) -> dict[str, bool]:
    """Return the expressions of a result that torch specifies, and whether each must be exact."""
    name = aten.short_name(op)
    if name in aten_facts.DECOMPOSITIONS:
        return dict.fromkeys(aten_facts.DECOMPOSITIONS[name], False)
    if not isinstance(cpu, Tensor | list | tuple):
        return {} if cpu is None else {"torch.tensor(result)": False}
    names = ["result"] if isinstance(cpu, Tensor) else _wanted_outputs(op, arguments, cpu, device)
    if arguments.get("sorted") is False:
        picked = [_values_at(names[-1], 0, arguments)] if name in aten_facts.RETURN_PLACES else []
        return {f"{part}.flatten().sort().values": False for part in (names[0], *picked)}
    parts = dict.fromkeys(names, False)
    has_places = name in aten_facts.RETURN_PLACES and (len(names) == 2 or name in ("argmax", "argmin"))
    if has_places and not arguments.get("stable"):
        # Any of several equal values may be named, so the values at those places are compared.
        places, _ = parts.popitem()
        parts[_values_at(places, aten_facts.RETURN_PLACES[name], arguments)] = True
        if name in aten_facts.ORDERING and arguments["self"].dim():  # No place may be named twice.
            dim = arguments.get("dim", -1)
            parts[f"{places}.sort({dim}).values.diff(dim={dim}) == 0"] = True
    return parts


def _wanted_outputs(
    op: Any, arguments: dict[str, Any], cpu: Sequence[Any], device: Sequence[Any]
) -> list[str]:
    """Leave out workspaces, which devices fill differently, size differently or leave empty."""
    wanted = arguments.get("output_mask") or [
        name not in aten_facts.WORKSPACE_OUTPUTS for name in aten.output_names(op)
    ]
    has_workspaces = len(wanted) > 1 and aten.short_name(op) not in aten_facts.RETURN_PLACES
    return [
        f"result[{index}]"
        for index, (ours, theirs) in enumerate(zip(cpu, device, strict=False))
        if isinstance(ours, Tensor) and (index >= len(wanted) or wanted[index])
        if not (index and has_workspaces and getattr(theirs, "shape", None) != ours.shape)
    ]


def _values_at(places: str, trailing_dims: int, arguments: dict[str, Any]) -> str:
    if trailing_dims:
        return f"x0.flatten(-{trailing_dims}).gather(-1, {places}.flatten(-{trailing_dims}))"
    shape, dim = list(arguments["self"].shape), arguments.get("dim", None if places == "result" else -1)
    if dim is None or not shape:
        return f"x0.flatten()[{places}]"
    shape[dim] = -1  # With or without `keepdim`.
    return f"x0.gather({dim}, {places}.reshape({shape}))"


def _beyond_rounding(
    op: Any,
    arguments: dict[str, Any],
    given: list[Tensor],
    found: Tensor,
    expected: Tensor,
    limits: ValuesConfig,
) -> Tensor | None:
    """Mark the elements that no rounding explains, however small they are beside the largest."""
    if found.shape != expected.shape or found.dtype != expected.dtype or not expected.is_floating_point():
        return None
    wrong, allowed = torch.zeros(expected.shape, dtype=torch.bool), tolerance(expected.dtype, limits)
    if aten.is_pointwise(op):  # A scalar argument that is passed through arrives as it was.
        for scalar in (value for value in arguments.values() if type(value) in (int, float)):
            is_off = (found - expected).abs() > allowed * abs(scalar) + _FLUSHED
            wrong |= (expected == scalar) & is_off
    elif len(given) == 1 and given[0].is_floating_point() and (given[0] >= 0).all() and (expected >= 0).all():
        wrong |= (expected == 0) & (found < -allowed)  # Nothing negative went in.
    return wrong


def _other_runs(op: Any, arguments: dict[str, Any], cpu: KernelRun, limits: ValuesConfig) -> list[KernelRun]:
    """Return a run in float64, runs whose inputs have noise, and one whose inputs are contiguous.

    The last widens the CPU's own error where it is the CPU's kernel that misreads a layout.
    """
    generator, reference = torch.Generator().manual_seed(0), cpu
    with suppress(RuntimeError):  # Some arguments tie a call to its dtype.
        reference = run_on_cpu(op, arguments, lambda tensor: widened(tensor).clone())
    try:
        noisy = functools.partial(with_noise, limits=limits, generator=generator)
        runs = [reference, *(run_on_cpu(op, arguments, noisy) for _ in range(NOISY_RUNS))]
    except RuntimeError:
        raise NotComparable("with noise on its inputs, the call fails on the CPU") from None
    with suppress(RuntimeError):
        runs.append(run_on_cpu(op, arguments, lambda t: t.clone(memory_format=torch.contiguous_format)))
    return runs


def _why_unspecified(op: Any, arguments: dict[str, Any], output: Tensor) -> str | None:
    """Return why torch promises no particular result for these inputs."""
    name, tensors = aten.short_name(op), flat_tensors([*arguments.values()])
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    gives_integers = not (output.is_floating_point() or output.is_complex() or output.dtype == torch.bool)
    if not all(tensor.isfinite().all() for tensor in floats) and (
        gives_integers or not aten.is_pointwise(op)
    ):
        return "an input is not finite"
    if gives_integers and not all(_fits(tensor, output.dtype) for tensor in floats):
        return "a value is out of the integer type's range"
    if gives_integers and name in aten_facts.INTERPOLATING:
        return "integers may be rounded either way"
    if gives_integers and name in aten_facts.POWERS and any((tensor < 0).any() for tensor in tensors[1:]):
        return "an integer has a negative power"
    if _writes_a_place_twice(name, arguments):
        return "an index is written twice"
    if name in aten_facts.SOLVERS and floats and _is_near_singular(floats[0]):
        return "the matrix is singular, or nearly"
    return None


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    real, limits = tensor.real.double(), torch.iinfo(dtype)
    return bool(((real >= limits.min) & (real <= float(limits.max))).all())


def _is_near_singular(matrix: Tensor) -> bool:
    if matrix.dim() < 2 or not matrix.numel():
        return False
    return not bool((torch.linalg.cond(widened(matrix)) < _MAX_CONDITION).all())


def _writes_a_place_twice(name: str, arguments: dict[str, Any]) -> bool:
    """Tell whether a write by index has duplicate indices. Which value stays is then left open."""
    if arguments.get("accumulate") or arguments.get("reduce"):
        return False
    if name in aten_facts.INDEX_WRITES and arguments["values"].numel() > 1:
        hits = torch.ops.aten.index_put(
            torch.zeros(arguments["self"].shape), arguments["indices"], torch.ones(()), True
        )
    elif name in ("scatter", "scatter_") and "src" in arguments:
        index = arguments["index"].long()
        hits = torch.zeros(arguments["self"].shape).scatter_add(
            arguments["dim"], index, torch.ones(index.shape)
        )
    elif name in ("index_copy", "index_copy_", "put", "put_"):  # `put` counts from the end too.
        hits = (arguments["index"] % max(arguments["self"].numel(), 1)).unique(return_counts=True)[1]
    elif name == "as_strided_scatter":
        size, stride = arguments["size"], arguments["stride"]
        places = torch.arange(sum(map(operator.mul, size, stride)) + 1)
        hits = places.as_strided(size, stride).unique(return_counts=True)[1]
    elif name in ("max_unpool2d", "max_unpool3d"):
        planes = arguments["indices"].flatten(-len(arguments["output_size"]))
        return bool((planes.sort().values.diff() == 0).any())
    else:
        return False
    return bool((hits > 1).any())
