"""`report.html`: the findings, a row for each op, and charts of times and of growth."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import get_args

from auditbot.records.cases import FAMILIES, SMALLEST_SHAPES, Placement, Setting
from auditbot.records.explanations import Traced
from auditbot.records.findings import Finding
from auditbot.records.issues import Action, Plan
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Counts, Measurement, Timing
from auditbot.records.runs import Sweep
from auditbot.records.verdicts import ABOUT_VALUES, Reason
from auditbot.render import wording
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.runs.order import settings_table

# An op's result, worst first. It is `minor` when all of its findings are.
_STATUSES = ("broken", "slow", "minor", "unknown", "passed", "skipped")
_MAX_TICKS = 6
_LEADERS = 10  # how many ops are named beside a chart


@dataclass
class CallFigures:
    """One call of an op at one shape."""

    call: int
    shape: str
    counts: Counts | None = None
    timing: Timing | None = None

    @property
    def events(self) -> int:
        return self.counts.events if self.counts else 0


@dataclass(frozen=True)
class OpRow:
    name: str
    status: str
    reason: str | None  # why it is skipped or unknown
    findings: Sequence[Finding]
    figures: Sequence[CallFigures]
    gaps: Sequence[str]  # what could not be measured, and why

    @property
    def worst(self) -> CallFigures | None:
        """Return the shape where the device does worst against the CPU, or else the busiest."""
        return max(
            self.figures, key=lambda at: (at.timing.ratio if at.timing else 0, at.events), default=None
        )


@dataclass(frozen=True)
class Point:
    op: str
    shape: str
    x: float
    y: float
    flagged: bool
    excess: float  # what ranks it: the seconds lost to the CPU, or the factor of growth


class Scatter:
    """Both axes are logarithmic, from 10**low to 10**high, so the diagonal is x = y."""

    def __init__(self, points: Sequence[Point], floor: float | None = None) -> None:
        self.points = sorted(points, key=lambda point: point.flagged)  # The flagged ones are drawn on top.
        self.floor = floor  # No device could match a CPU time below it.
        values = [value for point in points for value in (point.x, point.y)]
        powers = [math.floor(math.log10(value)) for value in filter(None, (floor, *values))]
        self.low, self.high = min(powers), max(powers) + 1

    def percent(self, value: float) -> float:
        return round(100 * (math.log10(value) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / _MAX_TICKS)
        return [10.0**power for power in range(self.low, self.high + 1, step)]

    @property
    def leaders(self) -> list[Point]:
        """Return the flagged points with the greatest excess, one for each op."""
        by_op: dict[str, Point] = {}
        telling = (point for point in self.points if point.flagged and point.excess > 0)
        for point in sorted(telling, key=lambda point: -point.excess):
            by_op.setdefault(point.op, point)
        return list(by_op.values())[:_LEADERS]


def time_chart(rows: Sequence[OpRow], launch_floor_s: float | None) -> Scatter | None:
    """The CPU's time against the device's. A point is flagged when the device lost beyond the noise."""
    points = [
        Point(
            row.name, at.shape, median(t.cpu), median(t.device), flagged=t.verdict == "slower", excess=t.lost
        )
        for row in rows
        for at in row.figures
        if (t := at.timing)
    ]
    return Scatter(points, launch_floor_s) if points else None


def growth_chart(rows: Sequence[OpRow]) -> Scatter | None:
    """A call's launches and syncs at its smallest shape against those at each larger one."""
    points = []
    for row in rows:
        has_growth = any(finding.evidence and finding.evidence.growth for finding in row.findings)
        for _, of_call in groupby(row.figures, key=lambda at: at.call):
            events = {at.shape: at.events for at in of_call if at.events > 0}
            if small := next((events.pop(shape) for shape in SMALLEST_SHAPES if shape in events), None):
                points += [
                    Point(row.name, at, small, n, has_growth and n > small, n / small)
                    for at, n in events.items()
                ]
    return Scatter(points) if points else None


def op_rows(sweep: Sweep, findings: Sequence[Finding]) -> list[OpRow]:
    """Return the rows, worst first. `findings` are by rank."""
    measurements: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in sweep.measurements:
        if not (measurement.case and measurement.case.placement == Placement.KERNEL):
            measurements[measurement.op].append(measurement)
    found: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        for op in finding.subjects:
            found[op].append(finding)
    rows = []
    for op in sweep.run.public_ops | found.keys() | measurements.keys():
        measured = measurements[op]
        status, reason = _status(measured, found[op], sweep.run.skipped.get(op))
        gaps = dict.fromkeys(
            f"{_shape(m)}: {m.reason}"
            for m in measured
            if m.step in ("probe", "count", "time", "replay")
            and m.reason not in (None, reason)
            and m.code not in (Reason.NEVER_ON_DEVICE, Reason.NOT_APPLICABLE, Reason.SKIPPED)
        )
        rows.append(OpRow(op, status, reason, found[op], _figures(measured), list(gaps)))
    return sorted(rows, key=lambda row: (_STATUSES.index(row.status), row.name))


def _status(
    measured: list[Measurement], findings: list[Finding], skipped: str | None
) -> tuple[str, str | None]:
    """Return an op's result, with the reason if it is skipped or unknown."""
    if kinds := [KINDS[finding.kind] for finding in findings if not finding.minor]:
        return "slow" if all(kind.is_speed for kind in kinds) else "broken", None
    if findings:
        return "minor", None
    if skipped is not None:
        return "skipped", skipped
    if any(m.faults for m in measured):
        return "unknown", "it failed once, but no fresh process confirmed that"
    # Only these steps compare values, so a count or a timing alone is no pass.
    judged = [m for m in measured if m.step in ("probe", "replay")]
    doubts = [m for m in judged if m.code in ABOUT_VALUES and _shape(m) not in FAMILIES]
    if not doubts and any(m.outcome == "pass" for m in judged):
        return "passed", None
    reasons = (m.reason for m in (*doubts, *measured) if m.reason and m.step != "catalog")
    return "unknown", next(reasons, "its values were never compared")


def _figures(measured: list[Measurement]) -> list[CallFigures]:
    by_place: dict[tuple[int, str], CallFigures] = {}
    for m in sorted(measured, key=lambda m: m.confirms):  # The fresh process has the last word.
        timing = m.timing if m.timing and m.timing.has_samples else None
        if m.counts or timing:
            # Replayed calls have no case that would tell which of them are the same.
            place = (m.case.call if m.case else len(by_place), _shape(m))
            at = by_place.setdefault(place, CallFigures(*place))
            at.counts, at.timing = m.counts or at.counts, timing or at.timing
    return sorted(by_place.values(), key=lambda at: at.call)


def _shape(measurement: Measurement) -> str:
    case = measurement.case
    return measurement.step if not case else case.shape if case.setting == Setting.PLAIN else case.setting


@dataclass(frozen=True, kw_only=True)
class Triaged:
    """What triage adds to the report of a sweep."""

    plan: Plan
    dry_run: bool = True
    names: Mapping[str, str]  # of findings, by id; also of those that only an issue still holds
    warnings: Sequence[str] = ()
    repository_url: str | None = None  # of the one that is filed in

    @property
    def server(self) -> str:
        return self.repository_url.rsplit("/", 2)[0] if self.repository_url else "https://github.com"


def write_report(audit: Audit, templates: Templates, out: Path, triaged: Triaged | None = None) -> Path:
    folder.write_text(out / folder.REPORT, render_report(audit, templates, triaged))
    return out / folder.REPORT


def render_report(
    audit: Audit, templates: Templates, triaged: Triaged | None = None, lines: Sequence[Traced] | None = None
) -> str:
    """Only a trace has `lines`."""
    run = audit.run
    decisions = triaged.plan.decisions if triaged else ()
    counts = Counter(decision.action for decision in decisions)
    places = {finding.id: place for place, finding in enumerate(audit.findings, 1)}
    by_finding = {decision.finding: decision for decision in decisions}
    groups: dict[str, list[dict[str, object]]] = defaultdict(list)
    affected: dict[str, set[str]] = defaultdict(set)
    for finding in audit.findings:
        entry = wording.variables(finding, run.environment if run else None)
        groups[_group(finding)].append(
            entry | {"place": places[finding.id], "decision": by_finding.get(finding.id)}
        )
        affected[_group(finding)].update(finding.subjects)
    rows = op_rows(audit.sweep, audit.findings) if audit.sweep else []
    floor_s = run.launch_cost.with_sync if run and run.launch_cost and run.launch_cost.with_sync > 0 else None
    return templates.render_page(
        "report",
        library=audit.library,
        predicted=audit.predicted,
        run=run,
        triaged=triaged,
        lines=lines,
        about_traced=wording.about_traced,
        notes=list(
            dict.fromkeys([*(run.notes if run else audit.notes), *(triaged.warnings if triaged else ())])
        ),
        groups=groups,
        affected=affected,
        places=places,
        actions=[(action, counts[action]) for action in get_args(Action) if counts[action]],
        absent=[decision for decision in decisions if decision.finding not in places],
        rows=rows,
        settings=settings_table(audit.sweep) if audit.sweep else {},
        row_numbers={row.name: number for number, row in enumerate(rows, 1)},
        statuses=_STATUSES,
        floor_s=floor_s,
        times=time_chart(rows, floor_s),
        growth=growth_chart(rows),
    )


def _group(finding: Finding) -> str:
    if finding.minor:
        return "minor"
    if finding.owner == "torch":
        return "torch"
    if finding.settings:
        return "settings"
    return "slow" if KINDS[finding.kind].is_speed else "broken"
