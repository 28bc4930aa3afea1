"""Reads from one run in float32 where half precision would overflow, vanish, or swallow a small term."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol import aten_facts
from auditbot.records.base import Frame
from auditbot.records.cases import Case, Setting
from auditbot.records.explanations import Loss, Trouble
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge.results import reachable_tensors
from auditbot.worker.tensors import values_of
from auditbot.worker.trace import Lineage, LiveCall, Trace, Work

_LEAST_STEPS = 8  # Under this many times the dtype's smallest number, a value keeps one digit at most.


@dataclass(frozen=True)
class Step:
    """One kernel call that gave floating values."""

    frames: tuple[Frame, ...]
    kernel: str
    largest: float
    how: Loss | None  # the dtype would fail there
    value: float  # the one that it would fail on

    def as_trouble(self) -> Trouble:
        return Trouble(self.how or "rounds", self.frames[-1], self.kernel, self.value)


@dataclass(frozen=True)
class Ranges:
    steps: Sequence[Step]
    work_bytes: int
    selects_by_value: bool  # so its loops may run far longer on other values

    @property
    def largest(self) -> float:
        return max((step.largest for step in self.steps), default=0)


def ranges_of(case: Case, dtype: torch.dtype, bench: Bench) -> Ranges:
    return _ranges_of(replace(case, setting=Setting.PLAIN), dtype, bench)


@functools.lru_cache(maxsize=2)  # The settings of a call ask in a row.
def _ranges_of(case: Case, dtype: torch.dtype, bench: Bench) -> Ranges:
    steps, work, limits = [], Work(bench.config.catalog.work_gb), torch.finfo(dtype)
    selections: list[str] = []

    def listen(call: LiveCall) -> None:
        if not call.does_work and not call.is_from_data:
            return
        if torch.Tag.dynamic_output_shape in call.op.tags:
            selections.append(call.name)
        terms = [_sizes(term) for term in call.args[:2]] if call.name in aten_facts.SUMS else []
        work.run(call)
        for output in [t for t in call.outputs if t.is_floating_point() and t.numel()][:1]:
            if frames := bench.source.stack_that_casts():
                sizes = _sizes(output)
                steps.append(Step(frames, call.kernel, float(sizes.max()), *_failure(sizes, terms, limits)))

    with suppress(*CASE_ERRORS), bench.on(CPU):
        prepared = Prepared(case, CPU, 0)
        with Trace(listen):
            prepared.invoke()
    return Ranges(steps, work.total_bytes, bool(selections))


def _sizes(values: Tensor | float) -> Tensor:
    """Return magnitudes, as a copy. An infinity that float32 has too is meant, as in a mask."""
    return torch.as_tensor(values).detach().to_dense().add(0.0).abs().nan_to_num(nan=0, posinf=0)


def _failure(sizes: Tensor, terms: list[Tensor], limits: torch.finfo) -> tuple[Loss | None, float]:
    if (largest := float(sizes.max())) > limits.max:
        return "overflows", largest
    if (lost := sizes[(sizes > 0) & (sizes < _LEAST_STEPS * limits.tiny * limits.eps)]).numel():
        return "vanishes", float(lost.max())
    if terms:  # The small one may also be the difference of two large ones.
        all_three = torch.stack(torch.broadcast_tensors(sizes, *terms))
        least = all_three.amin(0)
        if (
            lost := least[(least > 0) & (least < limits.eps * all_three.amax(0))]
        ).numel() > least.numel() / 4:
            return "swallows", float(lost.max())
    return None, largest


def steps_in_half(
    case: Case, reference: Case, dtype: torch.dtype, bench: Bench
) -> tuple[list[Step], list[Step]]:
    """Return the reference's steps on the lines where a case really computes in half precision.

    The second list has the casts that round what the case was given in float32, or computed from that.
    """
    in_half, narrowing, lineage = set[Frame](), list[Step](), Lineage[bool]()

    def listen(call: LiveCall) -> None:
        source = call.inputs[-1] if call.name in aten_facts.COPIES else None
        is_given = source is not None and source.dtype == torch.float32 and lineage.first_mark([source])
        lineage.follow(call, lambda _: None)
        is_half = any(tensor.dtype == dtype for tensor in call.outputs)
        if (
            not is_half
            or not (call.does_work or call.is_from_data)
            or not (frames := bench.source.stack_that_casts())
        ):
            return
        in_half.add(frames[-1])
        values = values_of(source) if source is not None and is_given else None
        if values is not None and (rounded := values[values != values.to(dtype)]).numel():
            largest = float(_sizes(rounded).max())
            narrowing.append(Step(frames, call.kernel, largest, "rounds", largest))

    with suppress(*CASE_ERRORS), bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        for tensor in reachable_tensors(prepared, None).values():
            lineage.node(tensor).mark = tensor.dtype == torch.float32
        with Trace(listen):
            prepared.invoke()
    steps = ranges_of(reference, dtype, bench).steps
    return [step for step in steps if step.frames[-1] in in_half], narrowing
