"""The two scatter plots. In both, a point above the diagonal is the bad news."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from auditbot.records.cases import SMALLEST_SHAPES
from auditbot.render.report.ops import OpRow

_MAX_TICKS = 6
_LEADERS = 10


@dataclass(frozen=True)
class Point:
    op: str
    shape: str
    x: float
    y: float
    flagged: bool

    @property
    def ratio(self) -> float:
        return self.y / self.x


@dataclass(frozen=True)
class Scatter:
    """Both axes are logarithmic, from 10**low to 10**high, so the diagonal is x = y."""

    points: Sequence[Point]
    low: int
    high: int
    floor: float | None  # No device could match a CPU time below it.

    @classmethod
    def of(cls, points: Iterable[Point], floor: float | None = None) -> "Scatter | None":
        # The flagged points are drawn last, on top.
        in_order = sorted(points, key=lambda point: point.flagged)
        if not in_order:
            return None
        values = [value for point in in_order for value in (point.x, point.y)]
        powers = [math.log10(value) for value in filter(None, (floor, *values))]
        return cls(in_order, math.floor(min(powers)), math.floor(max(powers)) + 1, floor)

    def percent(self, value: float) -> float:
        return round(100 * (math.log10(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / _MAX_TICKS)
        return [10.0**power for power in range(self.low, self.high + 1, step)]

    @property
    def leaders(self) -> list[Point]:
        """Return the flagged points that lie furthest above the diagonal, one for each op."""
        by_op: dict[str, Point] = {}
        telling = (point for point in self.points if point.flagged and point.x >= (self.floor or 0))
        for point in sorted(telling, key=lambda p: -p.ratio):
            by_op.setdefault(point.op, point)
        return list(by_op.values())[:_LEADERS]


def time_chart(rows: Sequence[OpRow], launch_floor_s: float | None) -> Scatter | None:
    """The CPU's time against the device's. A point is flagged when the device lost beyond the noise."""
    points = (
        Point(row.name, at.shape, median(t.cpu), median(t.device), flagged=t.verdict == "slower")
        for row in rows
        for at in row.figures
        if (t := at.timing)
    )
    return Scatter.of(points, launch_floor_s)


def growth_chart(rows: Sequence[OpRow]) -> Scatter | None:
    """A call's launches and syncs at its smallest shape against those at each larger one."""
    return Scatter.of(point for row in rows for point in _growth(row))


def _growth(row: OpRow) -> Iterable[Point]:
    has_growth = any(finding.evidence and finding.evidence.growth for finding in row.findings)
    for _, of_call in groupby(row.figures, key=lambda at: at.call):
        counted = [at for at in of_call if at.events > 0]
        if small := next((at for at in counted if at.shape in SMALLEST_SHAPES), None):
            for at in (at for at in counted if at is not small):
                flagged = has_growth and at.events > small.events
                yield Point(row.name, at.shape, small.events, at.events, flagged)
