"""The symptoms that counts and times amount to: launch-bound code, and slow paths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from auditbot.catalog.cases import shapes
from auditbot.config import Config
from auditbot.records.base import Kind
from auditbot.records.cases import Case, Op
from auditbot.records.findings import Evidence, Growth, ShapeFigures, Sighting
from auditbot.records.measurements import Counts, FunctionCount, Measurement, Step, Timing
from auditbot.records.runs import LaunchCost
from auditbot.sweep.causes import Symptom

# A function is the culprit of a slow path if it writes this share of the call's data.
_MOST_OF_THE_WORK = 0.5


@dataclass(frozen=True)
class _Shape:
    case: Case
    counts: Counts
    recounted: bool
    timings: tuple[Timing, ...]  # the sweep's, then the fresh process's


def speed_symptoms(
    op: Op, measurements: Sequence[Measurement], cost: LaunchCost | None, config: Config, *, confirmed: bool
) -> Iterator[Symptom]:
    """Yield what one op's first runs showed, or only what a fresh process showed again."""
    calls = next((m.calls for m in measurements if m.calls), ())
    for index, call in enumerate(calls):
        of_call = [
            m for m in measurements if m.case and m.case.call == index and (confirmed or not m.confirms)
        ]
        measured = [shape for label in shapes(call) if (shape := _shape(label, of_call))]
        if measured:
            judge = _Judge(op, measured, config, timings_needed=2 if confirmed else 1)
            if not confirmed or all(shape.recounted for shape in measured):
                yield from judge.launch_bound()
            if cost:
                yield from judge.slow_path(cost)


def _shape(label: str, measurements: list[Measurement]) -> _Shape | None:
    here = sorted((m for m in measurements if m.case and m.case.shape == label), key=lambda m: m.confirms)
    timings = tuple(m.timing for m in here if m.timing)
    counted = (_Shape(m.case, m.counts, m.confirms, timings) for m in reversed(here) if m.case and m.counts)
    return next(counted, None)


@dataclass(frozen=True)
class _Judge:
    op: Op
    measured: list[_Shape]  # smallest first
    config: Config
    timings_needed: int

    def launch_bound(self) -> Iterator[Symptom]:
        limits = self.config.launch_bound
        small = self.measured[0]
        grown = [(growth, large) for large in self.measured[1:] for growth in self._growths(small, large)]
        if grown:
            growth, large = max(grown, key=lambda pair: pair[0].large - pair[0].small)
            culprit = _holder_of_the_loop(small.counts, large.counts)
            yield self._symptom("launch-bound", culprit, large, "count", growth=growth)
            return
        busiest = max(self.measured, key=lambda shape: shape.counts.tiny)
        if busiest.counts.tiny >= limits.tiny_calls:
            culprit = self._deepest(
                busiest, lambda function: function.tiny / function.entries >= limits.tiny_calls
            )
            always = all(self._loses(shape) for shape in self.measured)
            loses = always or any(self._loses(shape, limits.decisive_ratio) for shape in self.measured)
            yield self._symptom(
                "launch-bound", culprit, busiest, "count", by_timing=loses, tracker_only=not loses
            )

    def slow_path(self, cost: LaunchCost) -> Iterator[Symptom]:
        limits = self.config.timing

        def kernels_hold_the_time(shape: _Shape) -> bool:
            overhead = limits.kernel_factor * shape.counts.launches * cost.in_chain
            overhead += 2 * shape.counts.syncs * cost.with_sync
            return median(shape.timings[-1].device) > max(overhead, limits.min_slow_ms / 1000)

        large = [
            shape
            for shape in self.measured[1:]
            if not shape.case.shape.startswith("batch") or self._has_size()
        ]
        if slow := [shape for shape in large if self._loses(shape) and kernels_hold_the_time(shape)]:
            # The first, not the worst: noise must not choose the shape, since that chooses the culprit.
            written = slow[0].counts.written_bytes
            culprit = self._deepest(
                slow[0], lambda function: function.written_bytes > _MOST_OF_THE_WORK * written
            )
            yield self._symptom("slow-path", culprit, slow[0], "time", by_timing=True)

    def _has_size(self) -> bool:
        """A batch of eight small matrices is no large shape."""
        return not self.measured[0].case.shape.startswith("batch")

    def _loses(self, shape: _Shape, ratio: float = 0) -> bool:
        verdicts = [timing.verdict == "slower" and timing.ratio >= ratio for timing in shape.timings]
        return len(verdicts) >= self.timings_needed and all(verdicts)

    def _growths(self, small: _Shape, large: _Shape) -> Iterator[Growth]:
        limits = self.config.launch_bound
        if large.counts.sites >= 2 * small.counts.sites:
            return  # Other code ran, as when the small shape returns early. That is no loop.
        for what in ("launches", "syncs"):
            before, after = getattr(small.counts, what), getattr(large.counts, what)
            if after >= limits.growth_factor * before and after - before >= limits.growth_min:
                yield Growth(what, small.case.shape, before, large.case.shape, after)

    def _deepest(self, shape: _Shape, holds_it: Callable[[FunctionCount], bool]) -> FunctionCount | None:
        """Return the innermost function that shows the symptom alone, unless it is a shared base's."""
        holders = [
            function for function in shape.counts.functions if holds_it(function) and not function.inherited
        ]
        return max(holders, key=lambda function: function.depth, default=None)

    def _symptom(
        self,
        kind: Kind,
        culprit: FunctionCount | None,
        shown: _Shape,
        step: Step,
        *,
        growth: Growth | None = None,
        by_timing: bool = False,
        tracker_only: bool = False,
    ) -> Symptom:
        case = shown.case
        figures = tuple(map(_figures, self.measured))
        shown_by = [self.measured[0], shown] if growth else [shown]
        return Symptom(
            kind=kind,
            culprit=culprit.function if culprit else self.op.definition,
            location=f"{culprit.file}:{culprit.function.partition(':')[2]}" if culprit else self.op.location,
            case=case,
            evidence=Evidence(
                op=case.op, placement=case.placement, shape=case.shape, figures=figures, growth=growth
            ),
            sightings=tuple(Sighting(case.op, step, case.placement, shape.case.shape) for shape in shown_by),
            tracker_only=tracker_only,
            rests_on_timing=by_timing,
        )


def _holder_of_the_loop(small: Counts, large: Counts) -> FunctionCount | None:
    """Return the innermost function that holds most of the growth without being called more often."""
    growth = large.launches + large.syncs - small.launches - small.syncs
    before = {function.function: function for function in small.functions}
    holders = [
        function
        for function in large.functions
        if (earlier := before.get(function.function))
        and function.entries < 2 * earlier.entries
        and function.events - earlier.events > growth / 2
    ]
    return max(holders, key=lambda function: function.depth, default=None)


def _figures(shape: _Shape) -> ShapeFigures:
    counts = replace(shape.counts, functions=())
    first, latest = (shape.timings[0], shape.timings[-1]) if shape.timings else (None, None)
    return ShapeFigures(shape.case.shape, counts, latest, first if len(shape.timings) > 1 else None)
