"""Which library lines issue a call's launches and syncs, and which loop repeats them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from types import CodeType, FrameType

from auditbot.measure.source import LibrarySource
from auditbot.records.frames import Frame
from auditbot.records.measurements import LineCount

_TOP_LINES = 6
# A line that enters library functions this often, as `map` does, is a loop without the keyword.
_REPEATS = 8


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
