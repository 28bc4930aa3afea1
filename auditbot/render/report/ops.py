"""One row for each op: how it fared, and its figures at each shape."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from auditbot.records.cases import FAMILIES, Placement, Setting
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Counts, Measurement, Timing
from auditbot.records.reasons import Reason
from auditbot.records.runs import Sweep

# Worst first. An op is `noted` when its findings are too weak for an issue.
Status = Literal["broken", "slow", "noted", "unknown", "passed", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)

_UNCONFIRMED = "it failed once, but no fresh process confirmed that"


@dataclass
class Figures:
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
    status: Status
    reason: str | None  # why it is skipped or unknown
    findings: Sequence[Finding]
    figures: Sequence[Figures]
    gaps: Sequence[str]  # what could not be measured, and why

    @property
    def worst(self) -> Figures | None:
        """Return the shape where the device does worst against the CPU, or else the busiest."""
        return max(
            self.figures, key=lambda at: (at.timing.ratio if at.timing else 0, at.events), default=None
        )


def op_rows(sweep: Sweep, findings: Sequence[Finding]) -> list[OpRow]:
    """Return the rows, worst first. `findings` are by rank."""
    measured: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in sweep.measurements:
        if not (measurement.case and measurement.case.placement == Placement.KERNEL):
            measured[measurement.op].append(measurement)
    found: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        for op in finding.subjects:
            found[op].append(finding)
    names = sweep.run.public_ops | found.keys() | measured.keys()
    rows = [_row(name, measured[name], found[name], sweep.run.skipped.get(name)) for name in names]
    return sorted(rows, key=lambda row: (STATUSES.index(row.status), row.name))


def _row(name: str, measured: list[Measurement], findings: list[Finding], skipped: str | None) -> OpRow:
    status, reason = _status(measured, findings, skipped)
    gaps = dict.fromkeys(
        f"{_shape(m)}: {m.reason}"
        for m in measured
        if m.step in ("probe", "count", "time", "replay")
        and m.reason not in (None, reason)
        and m.code not in (Reason.NEVER_ON_DEVICE, Reason.NOT_APPLICABLE)
    )
    return OpRow(name, status, reason, findings, _figures(measured), list(gaps))


def _status(
    measured: list[Measurement], findings: list[Finding], skipped: str | None
) -> tuple[Status, str | None]:
    strong = [finding for finding in findings if not finding.tracker_only]
    if strong:
        return "slow" if all(KINDS[finding.kind].is_speed for finding in strong) else "broken", None
    if findings:
        return "noted", None
    if skipped is not None:
        return "skipped", skipped
    if any(m.faults for m in measured):
        return "unknown", _UNCONFIRMED
    if unjudged := next(
        (m for m in measured if m.code == Reason.NOT_JUDGED and _shape(m) not in FAMILIES), None
    ):
        return "unknown", unjudged.reason
    on_device = [m for m in measured if m.step != "catalog"]
    if any(m.outcome == "pass" for m in on_device):
        return "passed", None
    return "unknown", next((m.reason for m in on_device if m.reason), "nothing of it is in the journal")


def _figures(measured: list[Measurement]) -> list[Figures]:
    by_place: dict[tuple[int, str], Figures] = {}
    for m in sorted(measured, key=lambda m: m.confirms):  # The fresh process has the last word.
        timing = m.timing if m.timing and m.timing.has_samples else None
        if m.counts or timing:
            # Replayed calls have no case that would tell which of them are the same.
            place = (m.case.call if m.case else len(by_place), _shape(m))
            at = by_place.setdefault(place, Figures(*place))
            at.counts, at.timing = m.counts or at.counts, timing or at.timing
    return sorted(by_place.values(), key=lambda at: at.call)


def _shape(measurement: Measurement) -> str:
    case = measurement.case
    return measurement.step if not case else case.shape if case.setting == Setting.PLAIN else case.setting
