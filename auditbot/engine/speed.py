"""The symptoms that counts and times amount to: launch-bound code, slow paths and waste."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom
from auditbot.records.base import Frame, Step
from auditbot.records.cases import SMALLEST_SHAPES, Case, Op, Placement, Shape
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.records.findings import Evidence, Growth, ShapeFigures, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Counts, FunctionCount, Measurement, Timing, calls_of
from auditbot.records.verdicts import Reason

# Kernels with this share of the costliest one's time are tied with it. The first to run is then blamed,
# so that noise does not choose the culprit.
_TIE = 0.7
# A function is blamed if it makes this share of an op's tiny calls, even when its own count is just
# under the limit. Several wrappers of it then share one finding.
_NEARLY_ALL = 0.9
_TOO_SLOW = (Reason.OVER_BUDGET, Reason.TIMED_OUT)


@dataclass(frozen=True)
class AtShape:
    """All that was measured of one call at one shape."""

    case: Case
    counts: Counts
    recounted: bool  # in a fresh process
    measurements: list[Measurement]  # the sweep's, then the fresh process's

    @property
    def timings(self) -> list[Timing]:
        return self.timings_of(self.case)

    @property
    def attribution(self) -> Attribution | None:
        return next((m.attribution for m in self.measurements if m.attribution), None)

    def timings_of(self, case: Case) -> list[Timing]:
        return [m.timing for m in self.measurements if m.timing and m.case == case]


def speed_symptoms(
    op: Op, measurements: Sequence[Measurement], config: Config, *, confirmed: bool
) -> Iterator[Symptom]:
    """Yield one op's symptoms. With `confirmed`, yield only those that a fresh process showed again."""
    for index, call in enumerate(calls_of(measurements)):
        of_call = [
            m for m in measurements if m.case and m.case.call == index and (confirmed or not m.confirms)
        ]
        if measured := _measured_shapes(call.shapes, of_call):
            too_slow = (m for m in of_call if m.step in ("count", "time") and m.code in _TOO_SLOW)
            rules = _SpeedRules(op, measured, config, 2 if confirmed else 1, is_heavy=any(too_slow))
            recounted = {shape.case.shape for shape in measured if shape.recounted}
            for symptom in (
                *(rules.launch_bound() if call.sizes else ()),
                *rules.repeated_syncs(),
                *rules.waste(),
                *rules.upload(),
                *rules.known_slow_kernel(),
            ):
                if not confirmed or all(sighting.shape in recounted for sighting in symptom.sightings):
                    yield symptom
            yield from rules.slow_path()


@dataclass(frozen=True)
class _SpeedRules:
    op: Op
    measured: list[AtShape]  # smallest first
    config: Config
    timings_needed: int
    is_heavy: bool  # a shape was too much work to count or to time

    @property
    def _large(self) -> list[AtShape]:
        """Return the shapes at which a loss matters. If a larger one was too heavy, the smallest does."""
        return [*self.measured[1:], *(self.measured[:1] if self.is_heavy else ())]

    @property
    def _min_lost_s(self) -> float:
        return self.config.timing.min_lost_ms / 1000

    def launch_bound(self) -> Iterator[Symptom]:
        """Yield a loop that grows with the input, or else a fixed but large number of tiny calls."""
        limits, small = self.config.launch_bound, self.measured[0]
        grown = [(growth, large) for large in self.measured[1:] for growth in self._growths(small, large)]
        if grown:
            growth, large = max(grown, key=lambda pair: pair[0].large - pair[0].small)
            culprit = _holder_of_the_loop(small.counts, large.counts)
            symptom = self._symptom("launch-bound", culprit, [large, small], "count", growth=growth)
            if growth.large - growth.small >= limits.growth_min and self._is_bound_by_overhead(large.counts):
                yield symptom
                return
            loses = any(map(self._loses_to_launches, self._large))
        elif busy := next((shape for shape in self.measured if self._is_busy(shape.counts)), None):
            enough = min(limits.tiny_calls, _NEARLY_ALL * busy.counts.tiny)
            # An inherited method is not blamed, since it runs for many ops that have nothing else in common.
            holders = [f for f in busy.counts.functions if f.tiny / f.entries >= enough and not f.inherited]
            symptom = self._symptom("launch-bound", _deepest(holders), [busy], "count")
            loses = any(map(self._loses_in_a_few_lines, self._large))
        else:
            return
        yield replace(symptom, minor=not loses, rests_on_timing=loses)

    def _is_bound_by_overhead(self, counts: Counts) -> bool:
        estimate = counts.estimate
        return estimate is not None and estimate.overhead_s >= max(self._min_lost_s, estimate.data_s)

    def _loses_to_launches(self, shape: AtShape) -> bool:
        return self._loses_much(shape) and not self._slow_kernel(shape)

    def _loses_in_a_few_lines(self, shape: AtShape) -> bool:
        """Without a loop that grows, only a clear loss with one place to mend is worth an issue."""
        limits, counts = self.config.explain, shape.counts
        events = [line.launches + line.syncs for line in counts.lines[: limits.top_kernels]]
        is_decisive = self._loses(shape.timings, self.config.launch_bound.decisive_ratio)
        is_clear = is_decisive or all(self._loses(each.timings) for each in self.measured)
        is_in_few_lines = sum(events) >= limits.kernel_share * counts.events
        return is_clear and is_in_few_lines and self._loses_to_launches(shape)

    def _is_busy(self, counts: Counts) -> bool:
        """Tiny calls on the host count too, but an op that mostly stays there is not bound by launches."""
        limit = self.config.launch_bound.tiny_calls
        could_lose = counts.estimate is None or self._is_bound_by_overhead(self.measured[-1].counts)
        return counts.tiny >= limit and counts.events >= limit / 2 and could_lose

    def repeated_syncs(self) -> Iterator[Symptom]:
        """Yield syncs that could be one, unless a loop has an issue. It is minor if they cost little."""
        shape = max(self.measured, key=lambda at: at.counts.repeats.spare if at.counts.repeats else 0)
        repeats = shape.counts.repeats
        if not repeats or repeats.spare < self.config.launch_bound.spare_syncs:
            return
        symptom = self._symptom("launch-bound", repeats.lines[0].frame, [shape], "count", repeats=repeats)
        if all(other.minor for other in self.launch_bound()):
            share = repeats.spare / max(shape.counts.events, 1)
            loses = self._loses(shape.timings) and shape.timings[0].lost * share >= self._min_lost_s
            # With random weights, a model's loops are not as long as in real use.
            minor = shape.case.random_weights or (not loses and repeats.seconds < self._min_lost_s)
            sightings = (Sighting.of(shape.case, "count", "syncs"),)
            yield replace(symptom, sightings=sightings, minor=minor, rests_on_timing=loses and not minor)

    def known_slow_kernel(self) -> Iterator[Symptom]:
        """Yield a kernel that is known to be slow on MPS. It is minor, since its time is an estimate."""
        for shape in self._large:
            if (suspect := shape.counts.suspect) and suspect.seconds >= self._min_lost_s:
                symptom = self._symptom("slow-path", suspect.frame, [shape], "count", suspect=suspect)
                yield replace(symptom, aten_op=suspect.kernel, minor=True)
                return

    def waste(self) -> Iterator[Symptom]:
        """Yield a large tensor that is only reduced. It is minor until a rewrite proves the gain."""
        shape = next((shape for shape in self.measured if shape.counts.waste), None)
        if shape and (waste := shape.counts.waste):
            symptom = self._symptom("inefficient", waste.frame, [shape], "count", waste=waste)
            yield replace(symptom, aten_op=waste.kernel, minor=True)

    def upload(self) -> Iterator[Symptom]:
        """Yield full-size work on the CPU. For random numbers that is often deliberate, to repeat a seed."""
        shape = self.measured[0]
        if upload := shape.counts.upload:
            symptom = self._symptom("device-placement", upload.frame, [shape], "count", upload=upload)
            sightings = (Sighting.of(shape.case, "count", "upload"),)
            yield replace(symptom, sightings=sightings, minor=upload.is_kept or shape.case.random)

    def slow_path(self) -> Iterator[Symptom]:
        """Yield a loss at a large shape. It merits an issue if it is large, and a few lines hold it."""
        # A batch of eight small matrices is no large shape.
        shapes = [] if self.measured[0].case.shape == Shape.ONE_SAMPLE else self._large
        # Take the first shape that loses, not the worst, or noise could change the shape and its culprit.
        for shape in sorted(shapes, key=lambda shape: not self._loses_much(shape)):
            if self._loses(shape.timings) and (kernel := self._slow_kernel(shape)):
                symptom = self._symptom("slow-path", kernel.frame, [shape], "time", kernel=kernel)
                symptom = replace(symptom, aten_op=kernel.kernel, rests_on_timing=True)
                yield replace(symptom, minor=not self._loses_much(shape))
                yield from self._kernel_alone(symptom, kernel, shape)
                return
        losing = next(filter(self._loses_much, self._large), None)
        if losing and not any(self.launch_bound()):
            symptom = self._symptom("slow-path", None, [losing], "time")
            yield replace(symptom, minor=True, rests_on_timing=True)

    def _kernel_alone(self, symptom: Symptom, kernel: KernelTime, shown: AtShape) -> Iterator[Symptom]:
        """Yield a finding for torch too, if the kernel loses by itself."""
        alone_s = shown.timings_of(kernel.alone) if kernel.alone else []
        # On shared memory even a copy can lose to the CPU, and no change to a kernel would mend that.
        is_slow = kernel.device_s >= self.config.explain.copy_factor * kernel.copy_s
        is_long = all(timing.lost >= self.config.timing.min_slow_ms / 1000 for timing in alone_s)
        if kernel.alone and self._loses(alone_s) and is_slow and is_long:
            figures = tuple(
                _with_timings(ShapeFigures(shape.case.shape, inputs=alone.setup), timings)
                for shape in self.measured
                if (alone := kernel_alone(shape.attribution, kernel)) and (timings := shape.timings_of(alone))
            )
            evidence = replace(symptom.evidence, placement=kernel.alone.placement, figures=figures)
            yield replace(symptom, owner="torch", culprit=kernel.kernel, case=kernel.alone, evidence=evidence)

    def _slow_kernel(self, shape: AtShape) -> KernelTime | None:
        """Return the costliest kernel, if a few of them hold the call's time."""
        limits = self.config.explain
        kernels = shape.attribution.kernels[: limits.top_kernels] if shape.attribution else ()
        top = [kernel for kernel in kernels if kernel.device_s >= kernel.calls * limits.min_kernel_ms / 1000]
        total_s = median(shape.timings[0].device)
        net_s = total_s - shape.timings[0].floor * (1 + shape.counts.syncs)
        if not top or net_s < self.config.timing.min_slow_ms / 1000:
            return None
        if sum(kernel.device_s for kernel in top) < limits.kernel_share * total_s:
            return None
        return min((k for k in top if k.device_s >= _TIE * top[0].device_s), key=lambda kernel: kernel.order)

    def _loses(self, timings: Sequence[Timing], ratio: float = 0) -> bool:
        verdicts = [timing.verdict == "slower" and timing.ratio >= ratio for timing in timings]
        return len(verdicts) >= self.timings_needed and all(verdicts)

    def _loses_much(self, shape: AtShape) -> bool:
        return self._loses(shape.timings) and all(timing.lost >= self._min_lost_s for timing in shape.timings)

    def _growths(self, small: AtShape, large: AtShape) -> Iterator[Growth]:
        limits = self.config.launch_bound
        if large.counts.sites >= 2 * small.counts.sites:
            return  # Other code ran, as when the small shape returns early. That is no loop.
        least = min(limits.growth_min, limits.growth_listed)
        for what in ("launches", "syncs"):
            before, after = getattr(small.counts, what), getattr(large.counts, what)
            if after >= limits.growth_factor * before and after - before >= least:
                yield Growth(what, small.case.shape, before, large.case.shape, after)

    def _symptom(
        self,
        kind: Kind,
        culprit: FunctionCount | Frame | None,
        shown_by: list[AtShape],
        step: Step,
        **evidence: Any,
    ) -> Symptom:
        case = shown_by[0].case
        figures = tuple(self._figures(shape, kind) for shape in self.measured)
        return Symptom(
            kind=kind,
            culprit=culprit.function if culprit else self.op.definition,
            location=f"{culprit.file}:{culprit.function.partition(':')[2]}" if culprit else self.op.location,
            case=case,
            evidence=Evidence(
                op=case.op, placement=case.placement, shape=case.shape, figures=figures, **evidence
            ),
            sightings=tuple(Sighting.of(shape.case, step) for shape in shown_by),
        )

    def _figures(self, shape: AtShape, kind: Kind) -> ShapeFigures:
        """Return what a finding shows of one shape."""
        counts = replace(shape.counts, functions=(), waste=None, upload=None, suspect=None, repeats=None)
        if attribution := shape.attribution:  # The kernels' scripts are long, and a finding needs one.
            kernels = tuple(replace(kernel, alone=None) for kernel in attribution.kernels)
            attribution = replace(attribution, kernels=kernels)
        figures = ShapeFigures(shape.case.shape, counts, attribution=attribution)
        # Beside many launches, a loss that a slow kernel explains would be misread as their price.
        if not shape.timings or (kind == "launch-bound" and self._slow_kernel(shape)):
            return figures
        return _with_timings(figures, shape.timings)


def _deepest(functions: list[FunctionCount]) -> FunctionCount | None:
    return max(functions, key=lambda function: function.depth, default=None)


def _holder_of_the_loop(small: Counts, large: Counts) -> FunctionCount | None:
    """Return the innermost function that holds most of the growth without being called more often."""
    growth = large.events - small.events
    before = {function.function: function for function in small.functions}
    holders = [
        function
        for function in large.functions
        if (earlier := before.get(function.function))
        and function.entries < 2 * earlier.entries
        and function.events - earlier.events > growth / 2
    ]
    return _deepest(holders)


def kernel_alone(attribution: Attribution | None, like: KernelTime) -> Case | None:
    """Return the call of the same kernel from the same line, at the attribution's shape."""
    kernels = attribution.kernels if attribution else ()
    return next((k.alone for k in kernels if (k.kernel, k.frame) == (like.kernel, like.frame)), None)


def _measured_shapes(wanted: Iterable[Shape], measurements: Sequence[Measurement]) -> list[AtShape]:
    shapes = []
    for shape in wanted:
        here = sorted((m for m in measurements if m.case and m.case.shape == shape), key=lambda m: m.confirms)
        shapes += [AtShape(m.case, m.counts, m.confirms, here) for m in here if m.case and m.counts][-1:]
    return shapes


def _with_timings(figures: ShapeFigures, timings: Sequence[Timing]) -> ShapeFigures:
    return replace(figures, timing=timings[-1], first_timing=timings[0] if len(timings) > 1 else None)


def worth_attributing(measurements: Iterable[Measurement], config: Config) -> tuple[list[Case], list[Case]]:
    """Return the cases that may be slow paths; then the other losses, and the costliest at each shape."""
    timed = [
        (m.case, m.timing)
        for m in measurements
        if m.case and m.timing and not m.confirms and m.case.placement != Placement.KERNEL
    ]
    by_shape: dict[Shape, list[tuple[float, Case]]] = defaultdict(list)
    for case, timing in timed:
        by_shape[case.shape].append((median(timing.device), case))
    least_s = config.timing.min_slow_ms / 1000
    losses = [c for c, t in timed if t.verdict == "slower" and median(t.device) - t.floor >= least_s]
    # A kernel's table needs every shape, but only a loss at a large one can be a slow path.
    large_losses = {(case.op, case.call) for case in losses if case.shape not in SMALLEST_SHAPES}
    suspects = [case for case, _ in timed if (case.op, case.call) in large_losses]
    for pairs in by_shape.values():
        losses += [case for _, case in sorted(pairs, key=lambda pair: -pair[0])[: config.explain.costliest]]
    return suspects, [case for case in dict.fromkeys(losses) if case not in suspects]
