"""Gathers all that was measured of one call at one shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from auditbot.records.cases import Case
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.records.findings import ShapeFigures
from auditbot.records.measurements import Counts, Measurement, Timing


@dataclass(frozen=True)
class Shape:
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


def kernel_alone(attribution: Attribution | None, like: KernelTime) -> Case | None:
    """Return the call of the same kernel from the same line, at the attribution's shape."""
    kernels = attribution.kernels if attribution else ()
    return next((k.alone for k in kernels if (k.kernel, k.frame) == (like.kernel, like.frame)), None)


def measured_shapes(labels: list[str], measurements: Sequence[Measurement]) -> list[Shape]:
    shapes = []
    for label in labels:
        here = sorted((m for m in measurements if m.case and m.case.shape == label), key=lambda m: m.confirms)
        shapes += [Shape(m.case, m.counts, m.confirms, here) for m in here if m.case and m.counts][-1:]
    return shapes


def figures_of(shape: Shape, *, timed: bool) -> ShapeFigures:
    attribution = shape.attribution
    if attribution:  # A finding shows one kernel's script at most.
        attribution = replace(attribution, kernels=tuple(replace(k, alone=None) for k in attribution.kernels))
    counts = replace(shape.counts, functions=(), waste=None)
    return with_timings(
        ShapeFigures(shape.case.shape, counts, attribution=attribution), shape.timings if timed else ()
    )


def with_timings(figures: ShapeFigures, timings: Sequence[Timing]) -> ShapeFigures:
    if not timings:
        return figures
    return replace(figures, timing=timings[-1], first_timing=timings[0] if len(timings) > 1 else None)
