"""The symptoms that counts and times amount to: launch-bound code, slow paths and waste."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.findings import Symptom
from auditbot.records.base import Frame, Step
from auditbot.records.cases import Case, Op, Shape
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.records.findings import Evidence, Growth, ShapeFigures, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Counts, FunctionCount, Measurement, Timing, calls_of
from auditbot.records.reasons import Reason

# Kernels within this share of the costliest one's time are a tie, which noise must not decide.
_TIE = 0.7
# A function is blamed if it makes this share of an op's tiny calls, even when its own count is just
# under the limit. Several wrappers of it then share one finding.
_NEARLY_ALL = 0.9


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

    def alone(self, like: KernelTime) -> Case | None:
        return kernel_alone(self.attribution, like)


def speed_symptoms(
    op: Op, measurements: Sequence[Measurement], config: Config, *, confirmed: bool
) -> Iterator[Symptom]:
    """Yield what one op's first runs showed, or only what a fresh process showed again."""
    for index, call in enumerate(calls_of(measurements)):
        of_call = [
            m for m in measurements if m.case and m.case.call == index and (confirmed or not m.confirms)
        ]
        if measured := measured_shapes(call.shapes, of_call):
            rules = _SpeedRules(op, measured, config, timings_needed=2 if confirmed else 1)
            recounted = {shape.case.shape for shape in measured if shape.recounted}
            for symptom in (*rules.launch_bound(), *rules.waste(), *rules.upload()):
                if not confirmed or all(sighting.shape in recounted for sighting in symptom.sightings):
                    yield symptom
            yield from rules.slow_path(
                is_heavy=any(m.step == "count" and m.code == Reason.OVER_BUDGET for m in of_call)
            )


@dataclass(frozen=True)
class _SpeedRules:
    op: Op
    measured: list[AtShape]  # smallest first
    config: Config
    timings_needed: int

    def launch_bound(self) -> Iterator[Symptom]:
        limits = self.config.launch_bound
        small = self.measured[0]
        grown = [(growth, large) for large in self.measured[1:] for growth in self._growths(small, large)]
        if grown:
            growth, large = max(grown, key=lambda pair: pair[0].large - pair[0].small)
            culprit = _holder_of_the_loop(small.counts, large.counts)
            symptom = self._symptom("launch-bound", culprit, [large, small], "count", growth=growth)
            yield symptom if growth.large - growth.small >= limits.growth_min else self._if_it_loses(symptom)
        elif busy := next((shape for shape in self.measured if self._is_busy(shape.counts)), None):
            # A base class's method runs for many ops, and is the cause of none of them.
            enough = min(limits.tiny_calls, _NEARLY_ALL * busy.counts.tiny)
            holders = [f for f in busy.counts.functions if f.tiny / f.entries >= enough and not f.inherited]
            yield self._if_it_loses(self._symptom("launch-bound", _deepest(holders), [busy], "count"))

    def _if_it_loses(self, symptom: Symptom) -> Symptom:
        """Make it a tracker line unless the device is measured to lose, since its counts are low."""
        losses = [s.timings for s in self.measured if self._loses(s.timings) and not self._slow_kernel(s)]
        is_decisive = any(self._loses(timings, self.config.launch_bound.decisive_ratio) for timings in losses)
        loses = is_decisive or len(losses) == len(self.measured)
        return replace(symptom, tracker_only=not loses, rests_on_timing=loses)

    def _is_busy(self, counts: Counts) -> bool:
        """Tiny calls on the host count too, but an op that mostly stays there is not bound by launches."""
        limit = self.config.launch_bound.tiny_calls
        return counts.tiny >= limit and counts.events >= limit / 2

    def waste(self) -> Iterator[Symptom]:
        """Yield needless work, as a tracker line. It merits an issue once a rewrite proves the gain."""
        shape = next((shape for shape in self.measured if shape.counts.waste), None)
        if shape and (waste := shape.counts.waste):
            symptom = self._symptom("inefficient", waste.frame, [shape], "count", waste=waste)
            yield replace(symptom, aten_op=waste.kernel, tracker_only=True)

    def upload(self) -> Iterator[Symptom]:
        """Yield full-size work on the CPU. For random numbers that is often deliberate, to repeat a seed."""
        shape = self.measured[0]
        if upload := shape.counts.upload:
            symptom = self._symptom("device-placement", upload.frame, [shape], "count", upload=upload)
            sightings = (Sighting.of(shape.case, "count", "upload"),)
            yield replace(symptom, sightings=sightings, tracker_only=upload.is_kept or shape.case.random)

    def slow_path(self, *, is_heavy: bool) -> Iterator[Symptom]:
        """Yield a loss at a large shape. If a larger one was too heavy to run, the smallest counts."""
        # A batch of eight small matrices is no large shape.
        if self.measured[0].case.shape == Shape.ONE_SAMPLE:
            return
        # The first, not the worst: noise must not choose the shape, since that chooses the culprit.
        for shape in [*self.measured[1:], *(self.measured[:1] if is_heavy else ())]:
            if self._loses(shape.timings) and (kernel := self._slow_kernel(shape)):
                symptom = self._symptom("slow-path", kernel.frame, [shape], "time", kernel=kernel)
                symptom = replace(symptom, aten_op=kernel.kernel, rests_on_timing=True)
                yield symptom
                yield from self._kernel_alone(symptom, kernel, shape)
                return

    def _kernel_alone(self, in_library: Symptom, kernel: KernelTime, shown: AtShape) -> Iterator[Symptom]:
        if kernel.alone and self._loses(shown.timings_of(kernel.alone)):
            figures = tuple(
                with_timings(ShapeFigures(shape.case.shape, inputs=alone.setup), timings)
                for shape in self.measured
                if (alone := shape.alone(kernel)) and (timings := shape.timings_of(alone))
            )
            evidence = Evidence(
                op=self.op.name,
                placement=kernel.alone.placement,
                shape=shown.case.shape,
                figures=figures,
                kernel=kernel,
            )
            yield replace(
                in_library, owner="torch", culprit=kernel.kernel, case=kernel.alone, evidence=evidence
            )

    def _slow_kernel(self, shape: AtShape) -> KernelTime | None:
        """Return the costliest kernel, if a few of them hold the call's time."""
        limits = self.config.explain
        kernels = shape.attribution.kernels[: limits.top_kernels] if shape.attribution else ()
        top = [kernel for kernel in kernels if kernel.device_s >= kernel.calls * limits.min_kernel_ms / 1000]
        total_s = median(shape.timings[0].device)
        if not top or total_s < self.config.timing.min_slow_ms / 1000:
            return None
        if sum(kernel.device_s for kernel in top) < limits.kernel_share * total_s:
            return None
        return min((k for k in top if k.device_s >= _TIE * top[0].device_s), key=lambda kernel: kernel.order)

    def _loses(self, timings: Sequence[Timing], ratio: float = 0) -> bool:
        verdicts = [timing.verdict == "slower" and timing.ratio >= ratio for timing in timings]
        return len(verdicts) >= self.timings_needed and all(verdicts)

    def _growths(self, small: AtShape, large: AtShape) -> Iterator[Growth]:
        limits = self.config.launch_bound
        if large.counts.sites >= 2 * small.counts.sites:
            return  # Other code ran, as when the small shape returns early. That is no loop.
        for what in ("launches", "syncs"):
            before, after = getattr(small.counts, what), getattr(large.counts, what)
            if after >= limits.growth_factor * before and after - before >= min(
                limits.growth_min, limits.growth_listed
            ):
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
        figures = tuple(
            # A loss that a slow kernel explains is not to be read as the price of launches.
            figures_of(
                shape, timed=kind != "launch-bound" or not (shape.timings and self._slow_kernel(shape))
            )
            for shape in self.measured
        )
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


def _deepest(functions: list[FunctionCount]) -> FunctionCount | None:
    return max(functions, key=lambda function: function.depth, default=None)


def _holder_of_the_loop(small: Counts, large: Counts) -> FunctionCount | None:
    """Return the innermost function that holds most of the growth without being called more often."""
    growth = large.events - small.events
    before = {function.function: function for function in small.functions}
    return _deepest(
        [
            function
            for function in large.functions
            if (earlier := before.get(function.function))
            and function.entries < 2 * earlier.entries
            and function.events - earlier.events > growth / 2
        ]
    )


def kernel_alone(attribution: Attribution | None, like: KernelTime) -> Case | None:
    """Return the call of the same kernel from the same line, at the attribution's shape."""
    kernels = attribution.kernels if attribution else ()
    return next((k.alone for k in kernels if (k.kernel, k.frame) == (like.kernel, like.frame)), None)


def measured_shapes(wanted: Iterable[Shape], measurements: Sequence[Measurement]) -> list[AtShape]:
    shapes = []
    for shape in wanted:
        here = sorted((m for m in measurements if m.case and m.case.shape == shape), key=lambda m: m.confirms)
        shapes += [AtShape(m.case, m.counts, m.confirms, here) for m in here if m.case and m.counts][-1:]
    return shapes


def figures_of(shape: AtShape, *, timed: bool) -> ShapeFigures:
    attribution = shape.attribution
    if attribution:  # A finding shows one kernel's script at most.
        attribution = replace(attribution, kernels=tuple(replace(k, alone=None) for k in attribution.kernels))
    counts = replace(shape.counts, functions=(), waste=None, upload=None)
    return with_timings(
        ShapeFigures(shape.case.shape, counts, attribution=attribution), shape.timings if timed else ()
    )


def with_timings(figures: ShapeFigures, timings: Sequence[Timing]) -> ShapeFigures:
    if not timings:
        return figures
    return replace(figures, timing=timings[-1], first_timing=timings[0] if len(timings) > 1 else None)
