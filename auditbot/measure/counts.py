"""Counts the aten calls, launches and syncs of one invocation, and who issues them."""

from collections import Counter
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from auditbot.measure import aten
from auditbot.measure.bench import Bench, Prepared, Refused
from auditbot.measure.tensors import flat_tensors
from auditbot.records.cases import Case
from auditbot.records.measurements import Counts, FunctionCount, LineCount

_TOP_KERNELS = 8
_TOP_LINES = 6
_TOP_FUNCTIONS = 24


def count(case: Case, bench: Bench, max_bytes: float) -> Counts:
    """Count one invocation on the device. One that writes more than `max_bytes` is stopped."""
    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        counts = _count_once(prepared, bench, max_bytes)
        limits = bench.config.launch_bound
        # A first call may fill caches. That matters only where the counts could make a finding.
        if counts.launches + counts.syncs >= min(limits.growth_min, limits.tiny_calls):
            counts = _count_once(prepared, bench, max_bytes)
    return counts


def _count_once(prepared: Prepared, bench: Bench, max_bytes: float) -> Counts:
    prepared.rewind()
    tally = _Tally(bench, max_bytes)
    with bench.device.watching_syncs(tally.add_sync), _HiddenReads(tally), _Calls(tally):
        prepared.invoke()
    return tally.counts()


@dataclass
class _Share:
    """What one function has issued so far."""

    depth: int
    inherited: bool = False
    entries: int = 0
    events: int = 0
    tiny: int = 0
    written_bytes: int = 0


class _Tally:
    def __init__(self, bench: Bench, max_bytes: float) -> None:
        self._source = bench.source
        self._max_bytes = max_bytes
        self._tiny_elements = bench.config.launch_bound.tiny_elements
        self._infers_syncs = not bench.device.reports_syncs
        self.aten_calls = 0
        self._total = _Share(0)
        self._kernels: Counter[str] = Counter()
        self._launches_by_line: Counter[tuple[CodeType, int]] = Counter()
        self._syncs_by_line: Counter[tuple[CodeType, int]] = Counter()
        self._shares: dict[CodeType, _Share] = {}
        self._last_stack: list[FrameType] = []  # kept alive, so that a new frame is never the same object

    def add_launch(self, op: Any, tensors: list[Tensor], written_bytes: int) -> None:
        self._kernels[aten.kernel_name(op)] += 1
        is_tiny = all(tensor.numel() <= self._tiny_elements for tensor in tensors)
        self._add(self._launches_by_line, 1, int(is_tiny), written_bytes)
        if self._total.written_bytes > self._max_bytes:
            raise Refused(f"over budget: one call writes more than {self._max_bytes / 2**30:g} GB")

    def add_sync(self, times: int = 1) -> None:
        self._add(self._syncs_by_line, times, times, 0)

    def infer_syncs(self, times: int) -> None:
        if times and self._infers_syncs:
            self.add_sync(times)

    def _add(
        self, by_line: Counter[tuple[CodeType, int]], events: int, tiny: int, written_bytes: int
    ) -> None:
        stack = [frame for frame in self._source.live_frames() if not frame.f_code.co_name.startswith("<")]
        if stack:
            by_line[stack[-1].f_code, stack[-1].f_lineno] += events
        shares: dict[CodeType | None, _Share] = {None: self._total}  # A recursion counts once.
        for depth, frame in enumerate(stack):
            if frame.f_code not in self._shares:
                self._shares[frame.f_code] = _Share(depth, _is_inherited(frame))
            share = shares[frame.f_code] = self._shares[frame.f_code]
            share.entries += depth >= len(self._last_stack) or self._last_stack[depth] is not frame
        for share in shares.values():
            share.events += events
            share.tiny += tiny
            share.written_bytes += written_bytes
        self._last_stack = stack

    def counts(self) -> Counts:
        launches = self._kernels.total()
        busiest = (self._launches_by_line + self._syncs_by_line).most_common(_TOP_LINES)
        return Counts(
            aten_calls=self.aten_calls,
            launches=launches,
            syncs=self._total.events - launches,
            tiny=self._total.tiny,
            written_bytes=self._total.written_bytes,
            kernels=dict(self._kernels.most_common(_TOP_KERNELS)),
            lines=tuple(
                LineCount(
                    self._source.frame_of(*line), self._launches_by_line[line], self._syncs_by_line[line]
                )
                for line, _ in busiest
            ),
            functions=self._functions(),
        )

    def _functions(self) -> tuple[FunctionCount, ...]:
        def weight(code: CodeType) -> float:
            share = self._shares[code]
            return max(
                share.events / self._total.events, share.written_bytes / (self._total.written_bytes or 1)
            )

        functions = []
        for code in sorted(self._shares, key=weight, reverse=True):
            frame, share = self._source.frame_of(code, code.co_firstlineno), self._shares[code]
            # A closure's work is in the counts of the function that calls it.
            if "<locals>" not in code.co_qualname and not self._source.is_check(frame.function):
                figures = (share.depth, share.entries, share.events, share.tiny, share.written_bytes)
                functions.append(FunctionCount(frame.function, frame.file, *figures, share.inherited))
        return tuple(functions[:_TOP_FUNCTIONS])


def _is_inherited(frame: FrameType) -> bool:
    owner = frame.f_code.co_qualname.rpartition(".")[0]
    return "self" in frame.f_locals and type(frame.f_locals["self"]).__qualname__ != owner


class _Calls(aten.Watcher):
    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._tally.aten_calls += 1
        result = op(*args, **kwargs)
        if not aten.does_work(op):
            return result
        outputs = flat_tensors(result)
        tensors = flat_tensors(args) + outputs
        if all(tensor.is_cpu for tensor in tensors):
            return result
        if all(tensor.is_cpu for tensor in outputs):  # A value or a copy for the host.
            self._tally.infer_syncs(not aten.short_name(op).startswith("_assert_async"))
            return result
        self._tally.infer_syncs(_waits_for_a_size(op, args, kwargs))
        # An in-place write by index touches few of its target's elements.
        written = 0 if outputs[0] is tensors[0] and len(tensors) > 1 else sum(t.nbytes for t in outputs)
        self._tally.add_launch(op, tensors, written)
        return result


def _waits_for_a_size(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether the host must learn a size from the device before the call can go on."""
    if aten.short_name(op).startswith("index") and isinstance(args[1], list | tuple):
        return any(mask.dtype == torch.bool and not mask.is_cpu for mask in flat_tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


class _HiddenReads(TorchFunctionMode):
    """Sees the reads from the device that bypass the dispatcher."""

    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            listed = flat_tensors([data for data in args if isinstance(data, list | tuple)])
            self._tally.infer_syncs(sum(not tensor.is_cpu for tensor in listed))
        return function(*args, **(kwargs or {}))
