"""Counts the aten calls, launches and syncs of one invocation, and who issues them."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from auditbot.devices import apple_costs
from auditbot.protocol import aten_facts
from auditbot.protocol.library_source import LibrarySource, has_exact_type_test, name_in_source
from auditbot.records.base import MB, Frame
from auditbot.records.cases import Case
from auditbot.records.explanations import Suspect, Upload, Waste
from auditbot.records.measurements import Counts, FunctionCount, LineCount
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.aten import is_transfer, waits
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared, Refused
from auditbot.worker.literals import with_short_literals, wrapped
from auditbot.worker.tensors import flat_tensors, named_tensors, storage_of
from auditbot.worker.work import Work, stored_bytes

_TOP_KERNELS = 8
_TOP_FUNCTIONS = 24
_FULL_SIZE_BYTES = 256 * 256 * 4  # one float32 plane at the smallest shape
_TOP_LINES = 6
# A line that enters library functions this often, as `map` does, is a loop without the keyword.
_REPEATS = 8


def count(case: Case, bench: Bench, *, warm: bool = True) -> Counts:
    """Count one invocation on the device. A warm count leaves out the calls that only fill caches."""
    counts = _count(case, bench, warm)
    if warm and (upload := counts.upload):
        return replace(counts, upload=replace(upload, case=_readable(case, upload, bench)))
    return counts


def _readable(case: Case, upload: Upload, bench: Bench) -> Case:
    """Return the case without its long literals, if it then uploads the same."""
    shorter = with_short_literals(case)
    with suppress(*CASE_ERRORS):
        if shorter != case and _count(shorter, bench, True).upload == upload:
            case = shorter
    return replace(case, setup=wrapped(case.setup))


def _count(case: Case, bench: Bench, warm: bool) -> Counts:
    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        counts = _count_once(prepared, bench)
        limits = bench.config.launch_bound
        # A first call may fill caches. That matters only where the counts could make a finding.
        could_matter = counts.events >= limits.growth_min or counts.tiny >= limits.tiny_calls or counts.upload
        if warm and could_matter:
            counts = _count_once(prepared, bench)
    return counts


def _count_once(prepared: Prepared, bench: Bench) -> Counts:
    prepared.rewind()
    tally = _Tally(bench)
    with bench.device.watching_syncs(tally.add_sync), _HiddenReads(tally), _Calls(tally):
        result = prepared.invoke()
    if bench.device.predicted and tally.could_be_misled():
        raise Refused(
            "it asks whether a tensor is a subclass, so its counts may be of another path",
            Reason.NOT_EMULATED,
        )
    held = named_tensors(
        [result, {name: value for name, value in prepared.variables.items() if name[0] != "_"}], ""
    )
    needed_bytes = sum(stored_bytes(tensor) for _, tensor in held)
    waste = tally.largest_reduced
    if waste and waste.size_bytes >= bench.config.explain.waste_factor * needed_bytes:
        return replace(tally.counts(), waste=replace(waste, needed_bytes=needed_bytes))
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
    def __init__(self, bench: Bench) -> None:
        self._source = bench.source
        self.work = Work(bench.config.devices[bench.config.device].work_gb)
        self._sites: set[tuple[tuple[CodeType, int], ...]] = set()
        self._tiny_elements = bench.config.launch_bound.tiny_elements
        self._min_waste_bytes = bench.config.explain.min_waste_mb * MB
        self._infers_syncs = not bench.device.reports_syncs
        self.aten_calls = self.upload_syncs = 0
        self.largest_reduced: Waste | None = None
        self.upload: Upload | None = None  # the first
        self._computed_on_host: dict[int, Frame | None] = {}  # by storage, each large tensor's first line
        self._estimates = bench.device.type == "mps" and not bench.device.timed
        self._moved_bytes = 0
        self._in_slow_kernels: Counter[tuple[str, Frame]] = Counter()  # elements
        self._total = _Share(0)
        self._kernels: Counter[str] = Counter()
        self._lines = LineTally(bench.source)
        self._shares: dict[CodeType, _Share] = {}
        self._last_stack: list[FrameType] = []  # kept alive, so that a new frame is never the same object

    def add_launch(self, op: Any, tensors: list[Tensor], written_bytes: int) -> None:
        self._kernels[aten.kernel_name(op)] += 1
        if aten.short_name(op) in aten_facts.REDUCTIONS:
            self._note_reduced(op, tensors[0])
        if self._estimates:
            self._note_cost(aten.short_name(op), tensors)
        self._add(launches=1, tiny=self._is_tiny(tensors), written_bytes=written_bytes)

    def _note_cost(self, name: str, tensors: list[Tensor]) -> None:
        self._moved_bytes += sum(map(stored_bytes, tensors))
        slow = apple_costs.slow_kernel(name)
        if slow and (frame := self._source.innermost_culprit(self._source.stack())):
            counted = tensors[-1:] if slow.picks else tensors
            self._in_slow_kernels[name, frame] += max(tensor.numel() for tensor in counted)

    def _suspect(self) -> Suspect | None:
        suspects = (
            Suspect(frame, f"aten::{name}", elements, elements * slow.element_s, slow.source)
            for (name, frame), elements in self._in_slow_kernels.items()
            if (slow := apple_costs.slow_kernel(name))
        )
        return max(suspects, key=lambda suspect: suspect.seconds, default=None)

    def _note_reduced(self, op: Any, tensor: Tensor) -> None:
        size = min(
            stored_bytes(tensor), tensor.untyped_storage().nbytes()
        )  # Overlapping windows cost nothing.
        is_largest = size >= self._min_waste_bytes and size > (
            self.largest_reduced.size_bytes if self.largest_reduced else 0
        )
        if is_largest and (frame := self._source.innermost_culprit(self._source.stack())):
            self.largest_reduced = Waste(frame, aten.kernel_name(op), tuple(tensor.shape), size, 0)

    def note_transfers(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Follow the large tensors on the CPU, and note the first that goes to the device."""
        large = [tensor for tensor in inputs if tensor.is_cpu and stored_bytes(tensor) >= _FULL_SIZE_BYTES]
        made = [tensor for tensor in outputs if tensor.is_cpu and stored_bytes(tensor) >= _FULL_SIZE_BYTES]
        if self.upload or not (large or made):
            return
        origin = next(
            filter(None, (self._computed_on_host.get(storage_of(tensor)) for tensor in large)), None
        )
        frame = origin or self._source.innermost_culprit(self._source.stack_that_places())
        self._computed_on_host |= dict.fromkeys(map(storage_of, made), frame)
        if frame and large and not all(tensor.is_cpu for tensor in outputs):
            self.upload = Upload(frame, tuple(large[0].shape), stored_bytes(large[0]), is_kept=not origin)

    def add_host_call(self, tensors: list[Tensor]) -> None:
        if self._is_tiny(tensors):
            self._add(tiny=1)

    def _is_tiny(self, tensors: list[Tensor]) -> bool:
        return all(tensor.numel() <= self._tiny_elements for tensor in tensors)

    def add_sync(self, times: int = 1) -> None:
        self._add(syncs=times, tiny=times)

    def infer_syncs(self, times: int) -> None:
        if times and self._infers_syncs:
            self.add_sync(times)

    def _add(self, *, launches: int = 0, syncs: int = 0, tiny: int, written_bytes: int = 0) -> None:
        stack = [frame for frame in self._source.live_frames() if not frame.f_code.co_name.startswith("<")]
        kept = sum(now is before for now, before in zip(stack, self._last_stack, strict=False))
        self._lines.add(stack, kept, launches, syncs)
        events = launches + syncs
        if events:
            self._sites.add(tuple((frame.f_code, frame.f_lasti) for frame in stack))
        shares: dict[CodeType | None, _Share] = {None: self._total}  # A recursion counts once.
        for depth, frame in enumerate(stack):
            if frame.f_code not in self._shares:
                self._shares[frame.f_code] = _Share(depth, _is_inherited(frame))
            share = shares[frame.f_code] = self._shares[frame.f_code]
            share.entries += depth >= kept
        for share in shares.values():
            share.events += events
            share.tiny += tiny
            share.written_bytes += written_bytes
        self._last_stack = stack

    def could_be_misled(self) -> bool:
        return any(has_exact_type_test(code.co_filename) for code in self._shares)

    def counts(self) -> Counts:
        launches = self._kernels.total()
        syncs = self._total.events - launches
        return Counts(
            aten_calls=self.aten_calls,
            launches=launches,
            syncs=syncs,
            upload_syncs=min(self.upload_syncs, syncs),
            tiny=self._total.tiny,
            written_bytes=self._total.written_bytes,
            peak_bytes=self.work.peak_bytes,
            sites=len(self._sites),
            kernels=dict(self._kernels.most_common(_TOP_KERNELS)),
            lines=self._lines.busiest(),
            functions=self._functions(),
            upload=self.upload,
            estimate=apple_costs.estimate(launches, syncs, self._moved_bytes) if self._estimates else None,
            suspect=self._suspect(),
        )

    def _functions(self) -> tuple[FunctionCount, ...]:
        def weight(code: CodeType) -> float:
            share = self._shares[code]
            return max(
                share.events / (self._total.events or 1),
                share.written_bytes / (self._total.written_bytes or 1),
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
    owner = name_in_source(frame.f_code).rpartition(".")[0]
    return "self" in frame.f_locals and type(frame.f_locals["self"]).__qualname__ != owner


class _Calls(aten.Watcher):
    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._tally.aten_calls += 1
        if not aten.does_work(op) and aten.short_name(op) != "lift_fresh":
            return op(*args, **kwargs)
        result, written = self._tally.work.run(op, args, kwargs)
        outputs = flat_tensors(result)
        tensors = flat_tensors(args) + outputs
        self._tally.note_transfers(flat_tensors(args), outputs)
        if all(tensor.is_cpu for tensor in tensors):
            if aten.does_work(op):
                self._tally.add_host_call(tensors)
            return result
        does_wait = waits(op, args, kwargs, result)
        self._tally.infer_syncs(does_wait)
        if not is_transfer(op, args, result):
            self._tally.add_launch(op, tensors, written)
        elif does_wait and not all(tensor.is_cpu for tensor in outputs):
            self._tally.upload_syncs += 1
        return result


class _HiddenReads(TorchFunctionMode):
    """Sees the reads from the device that bypass the dispatcher."""

    def __init__(self, tally: _Tally) -> None:
        super().__init__()
        self._tally = tally

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            self._note_lists_in(args)
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
            self._note_lists_in(args[1])
        return function(*args, **(kwargs or {}))

    def _note_lists_in(self, values: tuple[Any, ...]) -> None:
        """A list of device scalars becomes a tensor by reading each of them."""
        listed = flat_tensors([value for value in values if isinstance(value, list | tuple)])
        self._tally.infer_syncs(sum(not tensor.is_cpu for tensor in listed))


@dataclass
class _Line:
    depth: int = 0
    launches: int = 0
    syncs: int = 0
    calls_made: int = 0

    @property
    def events(self) -> int:
        return self.launches + self.syncs


class LineTally:
    def __init__(self, source: LibrarySource) -> None:
        self._source = source
        self._own: dict[tuple[CodeType, int], _Line] = defaultdict(_Line)
        self._with_callees: dict[tuple[CodeType, int], _Line] = defaultdict(_Line)

    def add(self, stack: list[FrameType], kept: int, launches: int, syncs: int) -> None:
        """The first `kept` frames were on the stack of the last event too."""
        lines = [self._with_callees[frame.f_code, frame.f_lineno] for frame in stack]
        for depth, line in enumerate(lines):
            line.depth = depth
            line.calls_made += depth == kept - 1 and kept < len(stack)
        for line in [*lines, *(self._own[frame.f_code, frame.f_lineno] for frame in stack[-1:])]:
            line.launches += launches
            line.syncs += syncs

    def busiest(self) -> tuple[LineCount, ...]:
        """Return the loop that holds most events, with all that it issues; then the busiest lines."""
        own = sorted(self._own.items(), key=lambda item: -item[1].events)[:_TOP_LINES]
        lines = [
            LineCount(self._source.frame_of(*place), n.launches, n.syncs) for place, n in own if n.events
        ]
        return (*self._main_loop(), *lines)[:_TOP_LINES]

    def _main_loop(self) -> list[LineCount]:
        total = sum(line.events for line in self._own.values())
        launches: Counter[Frame] = Counter()
        syncs: Counter[Frame] = Counter()
        depths: dict[Frame, int] = {}
        for place, line in self._with_callees.items() if total > 2 * _REPEATS else ():
            frame = self._source.frame_of(*place)
            if loop := self._source.loop_around(frame) or (frame if line.calls_made >= _REPEATS else None):
                launches[loop] += line.launches
                syncs[loop] += line.syncs
                depths[loop] = line.depth
        holders = [loop for loop in depths if launches[loop] + syncs[loop] > total / 2]
        return [
            LineCount(loop, launches[loop], syncs[loop])
            for loop in sorted(holders, key=depths.__getitem__)[:1]
        ]
