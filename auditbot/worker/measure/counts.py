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
from auditbot.records.cases import Case, Placement
from auditbot.records.explanations import Suspect, Upload, Waste
from auditbot.records.measurements import Counts, FunctionCount, LineCount
from auditbot.records.verdicts import Reason
from auditbot.worker import documented
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared, Refused
from auditbot.worker.literals import with_short_literals, wrapped
from auditbot.worker.measure.repeats import RepeatedSyncs
from auditbot.worker.tensors import flat_tensors, named_tensors
from auditbot.worker.trace import Lineage, LiveCall, Node, Trace, Work, all_on_cpu, stored_bytes

_TOP_KERNELS = 8
_TOP_FUNCTIONS = 24
_FULL_SIZE_BYTES = 256 * 256 * 4  # one float32 plane at the smallest shape
_TOP_LINES = 6
# A line that enters library functions this often, as `map` does, is a loop without the keyword.
_REPEATS = 8


def count(case: Case, bench: Bench, *, warm: bool = True) -> Counts:
    """Count one invocation on the device. A warm count leaves out the calls that only fill caches."""
    counts = _count(case, bench, warm)
    if counts.upload and documented.works_on_the_host(case, [counts.upload.frame], bench):
        return replace(counts, upload=None)
    if not warm or not counts.upload:
        return counts
    # An issue shows these lines, so they lose their long literals if they then upload the same.
    with suppress(*CASE_ERRORS):
        if (shorter := with_short_literals(case)) != case and _count(shorter, bench).upload == counts.upload:
            case = shorter
    return replace(counts, upload=replace(counts.upload, case=replace(case, setup=wrapped(case.setup))))


def _count(case: Case, bench: Bench, warm: bool = True) -> Counts:
    limits = bench.config.launch_bound
    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        counts = _Meter(case, bench).count(prepared)
        # A first call may fill caches. That matters only where the counts could make a finding.
        could_matter = counts.events >= limits.growth_min or counts.tiny >= limits.tiny_calls or counts.upload
        return _Meter(case, bench).count(prepared) if warm and could_matter else counts


class _Meter(TorchFunctionMode):
    """Counts one invocation. It is a function mode too, since some reads bypass the dispatcher."""

    def __init__(self, case: Case, bench: Bench) -> None:
        super().__init__()
        self._was_moved = case.placement == Placement.TO
        self._left_behind: set[Node[Frame]] = set()  # the module's tensors that are still on the CPU
        self._device, self._source, self._config = bench.device, bench.source, bench.config
        self._work = Work(bench.config.devices[bench.config.device].work_gb)
        self._shares = _Shares(bench.source)
        self._kernels: Counter[str] = Counter()
        self._aten_calls = self._moved_bytes = 0
        self._estimates = bench.device.type == "mps" and not bench.device.timed
        self._suspects: dict[tuple[str, Frame], Suspect] = {}
        self._largest_reduced: Waste | None = None
        self._first_upload: Upload | None = None
        self._host_lineage = Lineage[Frame](_is_large_on_cpu)
        self._repeats = RepeatedSyncs(bench.source, bench.config.launch_bound.tiny_elements)

    def count(self, prepared: Prepared) -> Counts:
        prepared.rewind()
        if self._was_moved:
            held = (tensor for _, tensor in named_tensors(prepared.variables.get("module"), ""))
            self._left_behind = {self._host_lineage.node(t) for t in held if t.is_cpu and t.numel() > 1}
        with self._device.watching_syncs(self._add_syncs), self, Trace(self._on_call):
            result = prepared.invoke()
        if self._device.predicted and any(has_exact_type_test(f.co_filename) for f in self._shares.functions):
            detail = "it asks whether a tensor is a subclass, so its counts may be of another path"
            raise Refused(detail, Reason.NOT_EMULATED)
        total = self._shares.total
        estimate = apple_costs.estimate(total.launches, total.syncs, self._moved_bytes)
        if (repeats := self._repeats.worst()) and self._estimates:
            repeats = replace(repeats, seconds=apple_costs.estimate(0, repeats.spare, 0).overhead_s)
        return Counts(
            aten_calls=self._aten_calls,
            launches=total.launches,
            syncs=total.syncs,
            upload_syncs=min(total.uploads, total.syncs),
            tiny=total.tiny,
            written_bytes=total.written_bytes,
            peak_bytes=self._work.peak_bytes,
            sites=len(self._shares.sites),
            kernels=dict(self._kernels.most_common(_TOP_KERNELS)),
            lines=self._shares.busiest_lines(),
            functions=self._shares.busiest_functions(),
            waste=self._waste([result, {n: value for n, value in prepared.variables.items() if n[0] != "_"}]),
            upload=self._first_upload,
            repeats=repeats,
            estimate=estimate if self._estimates else None,
            suspect=max(self._suspects.values(), key=lambda suspect: suspect.seconds, default=None),
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._infer_syncs(hidden_reads(function, args))
        return function(*args, **(kwargs or {}))

    def _on_call(self, call: LiveCall) -> None:
        self._aten_calls += 1
        if not call.does_work and not call.is_from_data:
            return
        written_bytes = self._work.run(call)
        if not self._first_upload and not self._device.is_falling_back:
            self._note_upload(call)
        is_tiny = all(tensor.numel() <= self._config.launch_bound.tiny_elements for tensor in call.tensors)
        if all_on_cpu(call.tensors):
            if call.does_work and is_tiny:
                self._shares.add(_Share(tiny=1))
            return
        self._infer_syncs(call.waits)
        self._repeats.note(call)
        if call.is_transfer:
            if call.waits and not all_on_cpu(call.outputs):
                self._shares.add(_Share(uploads=1))
            return
        self._kernels[call.kernel] += 1
        self._shares.add(_Share(launches=1, tiny=is_tiny, written_bytes=written_bytes))
        if call.name in aten_facts.REDUCTIONS:
            self._note_reduced(call.kernel, call.inputs[0])
        if self._estimates:
            self._note_cost(call)

    def _add_syncs(self, times: int = 1) -> None:
        self._shares.add(_Share(syncs=times, tiny=times))

    def _infer_syncs(self, times: int) -> None:
        if times and not self._device.reports_syncs:
            self._add_syncs(times)

    def _note_upload(self, call: LiveCall) -> None:
        """Note a tensor that goes to the device: a large one, or any that the module keeps on the CPU."""

        def here(_: object = None) -> Frame | None:
            return self._source.innermost_culprit(self._source.stack_that_places())

        self._host_lineage.follow(call, here)
        kept = [
            t for t in call.inputs if self._left_behind and self._host_lineage.node(t) in self._left_behind
        ]
        if (large := [*filter(_is_large_on_cpu, call.inputs), *kept]) and not all_on_cpu(call.outputs):
            origin = self._host_lineage.first_mark(large)
            if frame := origin or here():
                self._first_upload = Upload(frame, tuple(large[0].shape), stored_bytes(large[0]), not origin)

    def _note_cost(self, call: LiveCall) -> None:
        self._moved_bytes += stored_bytes(*call.tensors)
        slow = apple_costs.slow_kernel(call.name)
        if slow and (frame := self._source.innermost_culprit(self._source.stack())):
            site = (call.kernel, frame)
            elements = max(tensor.numel() for tensor in (call.outputs[-1:] if slow.picks else call.tensors))
            elements += self._suspects[site].elements if site in self._suspects else 0
            self._suspects[site] = Suspect(
                frame, call.kernel, elements, elements * slow.element_s, slow.source
            )

    def _note_reduced(self, kernel: str, tensor: Tensor) -> None:
        size = min(stored_bytes(tensor), tensor.untyped_storage().nbytes())  # Windows may overlap.
        is_largest = not self._largest_reduced or size > self._largest_reduced.size_bytes
        is_large = size >= self._config.explain.min_waste_mb * MB
        if is_largest and is_large and (frame := self._source.innermost_culprit(self._source.stack())):
            self._largest_reduced = Waste(frame, kernel, tuple(tensor.shape), size, 0)

    def _waste(self, inputs_and_result: object) -> Waste | None:
        """Return the largest tensor that was reduced, if it is far larger than what the op needs."""
        needed_bytes = stored_bytes(*(tensor for _, tensor in named_tensors(inputs_and_result, "")))
        largest = self._largest_reduced
        if largest and largest.size_bytes >= self._config.explain.waste_factor * needed_bytes:
            return replace(largest, needed_bytes=needed_bytes)
        return None


def hidden_reads(function: Any, args: Any) -> int:
    """A list of device scalars becomes a tensor, or an index, by reading each. No aten call shows that."""
    indexes = function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple)
    if not indexes and function not in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
        return 0
    lists = [value for value in (args[1] if indexes else args) if isinstance(value, list | tuple)]
    return sum(not tensor.is_cpu for tensor in flat_tensors(lists))


def _is_large_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and stored_bytes(tensor) >= _FULL_SIZE_BYTES


@dataclass
class _Share:
    """What a function, a line or the whole call has issued. The fields are those of `FunctionCount`."""

    launches: int = 0
    syncs: int = 0
    uploads: int = 0
    tiny: int = 0
    written_bytes: int = 0
    depth: int = 0
    entries: int = 0  # for a line, how often it entered a function of the library
    inherited: bool = False

    @property
    def events(self) -> int:
        return self.launches + self.syncs

    def add(self, other: "_Share") -> None:
        self.launches += other.launches
        self.syncs += other.syncs
        self.uploads += other.uploads
        self.tiny += other.tiny
        self.written_bytes += other.written_bytes


class _Shares:
    """Charges each launch, sync and tiny call to the library's functions and lines that are running."""

    def __init__(self, source: LibrarySource) -> None:
        self._source = source
        self.total = _Share()
        self.sites: set[tuple[tuple[CodeType, int], ...]] = set()
        self.functions: dict[CodeType, _Share] = {}
        self._lines: dict[tuple[CodeType, int], _Share] = defaultdict(_Share)  # with all that they call
        self._innermost_lines: dict[tuple[CodeType, int], _Share] = defaultdict(_Share)
        self._last_stack: list[FrameType] = []  # kept alive, so that a new frame is never the same object

    def add(self, issued: _Share) -> None:
        stack = [frame for frame in self._source.live_frames() if not frame.f_code.co_name.startswith("<")]
        # So many frames were already running at the last event. The others were entered since.
        kept = sum(now is before for now, before in zip(stack, self._last_stack, strict=False))
        self._last_stack = stack
        self.total.add(issued)
        if issued.events:
            self.sites.add(tuple((frame.f_code, frame.f_lasti) for frame in stack))
        for depth, frame in enumerate(stack):
            if frame.f_code not in self.functions:
                self.functions[frame.f_code] = _Share(depth=depth, inherited=_is_inherited(frame))
            self.functions[frame.f_code].entries += depth >= kept
            line = self._lines[frame.f_code, frame.f_lineno]
            line.depth = depth
            line.entries += depth == kept - 1 and kept < len(stack)
            line.add(issued)
        for code in {frame.f_code for frame in stack}:  # A recursion counts once.
            self.functions[code].add(issued)
        if stack:
            self._innermost_lines[stack[-1].f_code, stack[-1].f_lineno].add(issued)

    def busiest_functions(self) -> tuple[FunctionCount, ...]:
        def weight(code: CodeType) -> float:
            own, total = self.functions[code], self.total
            return max(own.events / (total.events or 1), own.written_bytes / (total.written_bytes or 1))

        functions = []
        for code in sorted(self.functions, key=weight, reverse=True):
            frame, share = self._source.frame_of(code, code.co_firstlineno), self.functions[code]
            # A closure's work is in the counts of the function that calls it.
            if "<locals>" not in code.co_qualname and not self._source.is_check(frame.function):
                figures = (share.depth, share.entries, share.events, share.tiny, share.written_bytes)
                functions.append(FunctionCount(frame.function, frame.file, *figures, share.inherited))
        return tuple(functions[:_TOP_FUNCTIONS])

    def busiest_lines(self) -> tuple[LineCount, ...]:
        """Return the loop that holds most events, with all that it issues; then the busiest lines."""
        busiest = sorted(self._innermost_lines.items(), key=lambda item: -item[1].events)[:_TOP_LINES]
        lines = [(self._source.frame_of(*place), share) for place, share in busiest if share.events]
        shown = [*self._main_loop(), *lines][:_TOP_LINES]
        return tuple(LineCount(frame, share.launches, share.syncs, share.uploads) for frame, share in shown)

    def _main_loop(self) -> list[tuple[Frame, _Share]]:
        """Return the outermost loop that holds more than half of the events, if there is one."""
        events = sum(line.events for line in self._innermost_lines.values())
        loops: dict[Frame, _Share] = defaultdict(_Share)
        for place, line in self._lines.items() if events > 2 * _REPEATS else ():
            frame = self._source.frame_of(*place)
            if loop := next(self._source.loops_around(frame), frame if line.entries >= _REPEATS else None):
                loops[loop].add(line)
                loops[loop].depth = line.depth
        holders = [(loop, share) for loop, share in loops.items() if share.events > events / 2]
        return sorted(holders, key=lambda pair: pair[1].depth)[:1]


def _is_inherited(frame: FrameType) -> bool:
    owner = name_in_source(frame.f_code).rpartition(".")[0]
    return "self" in frame.f_locals and type(frame.f_locals["self"]).__qualname__ != owner
