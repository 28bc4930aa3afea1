"""Adds up the launches and syncs of a whole program by source line, and finds the loops that they bind."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.devices import apple_costs
from auditbot.devices.base import Device
from auditbot.protocol.library_source import ProgramSource
from auditbot.records.base import Frame
from auditbot.records.explanations import Traced
from auditbot.worker import aten
from auditbot.worker.trace import LiveCall, all_on_cpu

_LONGEST_LAUNCH_S = 1e-3  # One that takes longer compiles or loads its kernel, and is not timed.
_MAX_LINES = 30
_Stack = tuple[tuple[CodeType, int], ...]


@dataclass
class _AtStack:
    """What was issued while one stack of lines was running."""

    frames: tuple[Frame, ...]  # outermost first
    loops: dict[Frame, int]  # around those lines, outermost first, each with the depth of its frame
    launches: int = 0
    syncs: int = 0
    uploads: int = 0  # among the syncs
    small: int = 0  # syncs, and launches on tiny tensors
    seconds: float = 0
    is_a_step: bool = False  # It loads a batch, or runs a backward pass.


class Costs:
    """It keeps one entry for each stack, so it does not grow with the number of steps."""

    def __init__(self, device: Device, source: ProgramSource, config: Config) -> None:
        self._device, self._source, self._config = device, source, config
        self._by_stack: dict[_Stack, _AtStack] = {}
        self._entries = Counter[Frame]()  # how often each loop was entered
        self._last = _AtStack((), {})
        self.has_waited = False  # Set it when the device reports a sync.

    def count(self, call: LiveCall, run: Callable[[LiveCall], object]) -> None:
        if not self._device.predicted and aten.may_wait(call.op) and not all_on_cpu(call.inputs):
            self._device.synchronize()  # The wait for earlier work is no cost of this line.
        self.has_waited, started = False, time.perf_counter()
        run(call)
        seconds = time.perf_counter() - started
        if (not call.does_work and not call.is_from_data) or all_on_cpu(call.tensors):
            return
        here, waits, launches = self._here(), call.waits or self.has_waited, not call.is_transfer
        is_tiny = all(tensor.numel() <= self._config.launch_bound.tiny_elements for tensor in call.tensors)
        here.launches += launches
        here.syncs += waits
        here.uploads += waits and not launches and not all_on_cpu(call.outputs)
        here.small += waits + (launches and is_tiny)
        here.seconds += seconds if waits or seconds < _LONGEST_LAUNCH_S else 0
        here.is_a_step |= aten.is_in_backward()

    def add_reads(self, times: int) -> None:
        here = self._here()
        here.syncs += times
        here.small += times

    def add_batch(self) -> None:
        self._here().is_a_step = True

    def _here(self) -> _AtStack:
        stack = tuple((frame.f_code, frame.f_lineno) for frame in self._source.live_frames())
        if stack not in self._by_stack:
            frames = tuple(self._source.frame_of(*place) for place in stack)
            loops = {loop: n for n, frame in enumerate(frames) for loop in self._source.loops_around(frame)}
            self._by_stack[stack] = _AtStack(frames, loops)
        if (here := self._by_stack[stack]) is not self._last:
            self._entries.update(loop for loop in here.loops if loop not in self._last.loops)
            self._last = here
        return here

    def total(self) -> Traced | None:
        """Return None if nothing ran on the device."""
        used = [each for each in self._by_stack.values() if each.launches or each.syncs]
        return self._sum(Frame("", "", 0, ""), used) if used else None

    def lines(self) -> list[Traced]:
        """Return the costliest lines. A slow loop stands for all that runs inside it."""
        loops, groups = self._slow_loops(), defaultdict(list)
        for each in (
            each for each in self._by_stack.values() if each.frames and (each.launches or each.syncs)
        ):
            groups[next(filter(loops.__contains__, each.loops), each.frames[-1])].append(each)
        found = (replace(self._sum(f, stacks), times=loops.get(f, 0)) for f, stacks in groups.items())
        return sorted(found, key=lambda line: -line.seconds)[:_MAX_LINES]

    def _slow_loops(self) -> dict[Frame, int]:
        """Return the loops that mostly issue syncs and tiny launches, each with how often it ran."""
        inside: dict[Frame, list[_AtStack]] = defaultdict(list)
        for each in self._by_stack.values():
            for loop in each.loops:
                inside[loop].append(each)
        small = {loop: sum(each.small for each in stacks) for loop, stacks in inside.items()}
        slow = {loop for loop, stacks in inside.items() if self._is_slow(loop, stacks, small[loop])}

        def in_slow_callees(loop: Frame) -> Iterator[int]:
            for each in inside[loop]:
                if any(other in slow and depth > each.loops[loop] for other, depth in each.loops.items()):
                    yield each.small

        # A loop over batches is not to blame for the slow loop in a function that it calls.
        return {loop: self._entries[loop] for loop in slow if sum(in_slow_callees(loop)) <= small[loop] / 2}

    def _is_slow(self, loop: Frame, stacks: Sequence[_AtStack], small: int) -> bool:
        total, runs = self._sum(loop, stacks), self._entries[loop]
        return (
            small >= max(self._config.launch_bound.tiny_calls * runs, (total.launches + total.syncs) / 2)
            and total.seconds >= runs * self._config.timing.min_lost_ms / 1000
            and not any(each.is_a_step for each in stacks)  # A loop over batches cannot be batched.
        )

    def _sum(self, frame: Frame, stacks: Sequence[_AtStack]) -> Traced:
        def seconds(each: _AtStack) -> float:
            estimate = apple_costs.estimate(each.launches, each.syncs, 0).overhead_s
            return estimate if self._device.predicted else each.seconds

        costliest = max(stacks, key=seconds).frames
        return Traced(
            frame=frame,
            own_line=self._source.own_line_behind(frame, costliest),
            launches=sum(each.launches for each in stacks),
            syncs=sum(each.syncs for each in stacks),
            uploads=sum(each.uploads for each in stacks),
            seconds=sum(map(seconds, stacks)),
            busiest=next((line for line in costliest[-1:] if line != frame), None),
        )
