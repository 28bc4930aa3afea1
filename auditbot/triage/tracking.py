"""What the trackers hold after a plan.

It follows from the state of the issues, not from what one run did, so that a run which
finishes the work of an interrupted one writes the same tracker.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from auditbot.records.plan import TrackerName
from auditbot.records.state import FiledRow, FiledStatus, IssueState, LaneSummary, Row, Stamp, TrackerState
from auditbot.runs.ordering import days_between, is_older
from auditbot.triage import history, markers
from auditbot.triage.board import Filed, PlanStep, Situation
from auditbot.triage.unfiled import tracker_of

_STATUS_AFTER: dict[str, FiledStatus] = {"close": "fixed", "reopen": "open"}
_MAX_NOTES, _MAX_NOTE_CHARACTERS = 10, 300


def tracker_state(name: TrackerName, steps: Sequence[PlanStep], now: Situation) -> TrackerState:
    state = TrackerState(lanes=_lanes(name, now), rows=_rows(name, steps, now))
    if name == "torch-tracker":
        return state
    return replace(state, filed=_filed(steps, now), problems=tuple(now.board.problems[:_MAX_NOTES]))


def _lanes(name: TrackerName, now: Situation) -> dict[str, LaneSummary]:
    audit, run = now.audit, now.audit.run
    lanes = now.board.tracker(name).state.lanes
    if run is None or audit.lane is None:
        return lanes
    old = lanes.get(audit.lane)
    if old and old.stamp.id == run.id and old.ops.exercised >= run.ops.exercised:
        return lanes  # The same sweep again, or one shard of it.
    if old and not run.ops.public:
        return lanes  # A replay alone says nothing about the ops.
    on = run.environment
    summary = LaneSummary(
        stamp=audit.stamp,
        library=on.library,
        device=on.device_type,
        predicted=on.predicted,
        chip=on.chip,
        platform=on.platform,
        python_version=on.python_version,
        ops=run.ops,
        launch_cost=run.launch_cost,
        notes=tuple(note[:_MAX_NOTE_CHARACTERS] for note in run.notes[:_MAX_NOTES]),
    )
    live = {k: v for k, v in lanes.items() if days_between(v.stamp, audit.stamp) < now.filing.lane_days}
    return dict(sorted((live | {audit.lane: summary}).items()))


def _rows(name: TrackerName, steps: Sequence[PlanStep], now: Situation) -> tuple[Row, ...]:
    tracker = now.board.tracker(name)
    present = {finding.id: tracker_of(finding) for finding in now.audit.findings}
    rows = [step.row for step in steps if step.row and not step.change and present[step.row.id] == name]
    has_issue = {filed.state.id for filed in now.board.filed if filed.status != "withdrawn"}
    for row in tracker.state.rows:
        if row.id in present or row.id in has_issue:
            continue
        lanes = history.after_absence(row.history, row.kind, now.audit, now.filing)
        if _has_moved(row, name, now):
            lanes = {lane: seen for lane, seen in lanes.items() if lane != now.audit.lane}
        passed = not lanes or history.has_passed(lanes, now.audit, now.swept, now.filing)
        if not passed and not history.subjects_are_removed(lanes, now.audit):
            rows.append(replace(row, history=lanes))
    rows.sort(key=lambda row: (row.rank, row.id))
    return tuple(
        row
        for place, row in enumerate(rows)
        if place < now.filing.tracker_rows
        or markers.box_marker(row.id, files=row.status == "held") in tracker.ticks
    )


def _has_moved(row: Row, name: TrackerName, now: Situation) -> bool:
    """Tell whether a row's cases now show new findings of the same kind, as after a culprit is renamed.

    Those cases still fail, so the old row would never pass and would stay in the tracker for ever.
    """
    tracker, lane = now.board.tracker(name), row.history.get(now.audit.lane or "")
    is_ticked = any(markers.box_marker(row.id, files=files) in tracker.ticks for files in (True, False))
    # A kernel does not move, and noise can change the culprit of a loss in time.
    if name == "torch-tracker" or not lane or not lane.sightings or lane.timed or is_ticked:
        return False
    known = {other.id for other in tracker.state.rows} | {other.id for other in tracker.state.filed}
    new = (f for f in now.audit.findings if f.kind == row.kind and f.owner == "library" and f.id not in known)
    return {s.any_call for finding in new for s in finding.sightings} >= {s.any_call for s in lane.sightings}


def _filed(steps: Sequence[PlanStep], now: Situation) -> tuple[FiledRow, ...]:
    changes = [step.change for step in steps if step.change]
    by_number = {change.issue.number: change for change in changes if change.issue}
    old = {row.number: row for row in now.board.tracker("tracker").state.filed}
    rows = [_row(change.state, None, "open") for change in changes if change.issue is None]
    for filed in now.board.filed:
        number, before = filed.issue.number, old.pop(filed.issue.number, None)
        change = by_number.get(number)
        status = _STATUS_AFTER.get(change.action, filed.status) if change else filed.status
        row = _row(change.state if change else filed.state, number, status)
        if status == filed.status == "fixed":
            row = replace(row, last_good=_last_good(filed, before.last_good if before else {}, now))
        rows.append(row)
    unreadable = {issue.number for issue in now.board.unreadable.values()}
    ids = {row.id for row in rows}
    rows += [
        replace(row, status="unreadable" if row.number in unreadable else "gone")
        for row in old.values()
        if row.id not in ids
    ]
    return tuple(sorted(rows, key=lambda row: (row.rank, row.id, row.status)))


def _row(state: IssueState, number: int | None, status: FiledStatus) -> FiledRow:
    return FiledRow(
        id=state.id, number=number, kind=state.kind, title=state.title, rank=state.rank, status=status
    )


def _last_good(filed: Filed, known: dict[str, Stamp], now: Situation) -> dict[str, Stamp]:
    audit, state = now.audit, filed.state
    if audit.coverage is None or audit.lane is None or audit.lane not in state.history:
        return known
    lane = state.history[audit.lane]
    newest = known.get(audit.lane, lane.latest)
    if audit.stamp.id in (newest.id, state.closed and state.closed.id) or is_older(audit.stamp, newest):
        return known
    return known | {audit.lane: audit.stamp} if audit.coverage.passes(state.kind, lane) else known
