"""What the trackers hold after a plan.

It follows from the state of the issues, not from what one run did, so that a run which
finishes the work of an interrupted one writes the same tracker.
"""

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from auditbot.records.findings import Finding, member_ids
from auditbot.records.issues import TrackerName
from auditbot.records.state import FiledRow, FiledStatus, IssueState, LaneSummary, Row, TrackerState
from auditbot.runs.order import days_between, is_superseded, moment, settings_table
from auditbot.triage import history, markers
from auditbot.triage.board import Filed, PlanStep, Situation
from auditbot.triage.ownership import short_names
from auditbot.triage.score import scores
from auditbot.triage.unfiled import tracker_of

_STATUS_AFTER: dict[str, FiledStatus] = {"close": "fixed", "reopen": "open"}
_MAX_NOTES, _MAX_NOTE_CHARACTERS = 10, 300
_MAX_OPS = 10  # of one issue, which are enough to know it by


def tracker_state(name: TrackerName, steps: Sequence[PlanStep], now: Situation) -> TrackerState:
    state = TrackerState(lanes=_lanes(name, now), rows=_rows(name, steps, now))
    if name == "torch-tracker":
        return state
    tracker, filed = now.board.tracker(name), _filed(steps, now)
    return replace(
        state,
        filed=filed,
        problems=tuple(now.board.problems[:_MAX_NOTES]),
        scores=scores(filed, now),
        since=tracker.state.since if tracker.issue else now.audit.stamp.started,
        forgot=_forgot(now),
    )


def _forgot(now: Situation) -> datetime | None:
    """Return when the bot lost its record of an issue, or None once that is `lane_days` ago."""
    today, forgot = now.audit.stamp.started, now.board.tracker("tracker").state.forgot
    if now.board.has_forgotten:
        return today
    return forgot if forgot and (moment(today) - moment(forgot)).days < now.filing.lane_days else None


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
        notes=tuple(note[:_MAX_NOTE_CHARACTERS] for note in (*audit.notes, *run.notes)[:_MAX_NOTES]),
        url=audit.url,
        settings=settings_table(audit.sweep) if audit.sweep and name != "torch-tracker" else {},
    )
    live = {k: v for k, v in lanes.items() if days_between(v.stamp, audit.stamp) < now.filing.lane_days}
    return dict(sorted((live | {audit.lane: summary}).items()))


def _rows(name: TrackerName, steps: Sequence[PlanStep], now: Situation) -> tuple[Row, ...]:
    tracker = now.board.tracker(name)
    present = {finding.id: tracker_of(finding) for finding in now.audit.findings}
    rows = [step.row for step in steps if step.row and not step.change and present[step.row.id] == name]
    has_issue = {filed.state.id for filed in now.board.filed if filed.status not in ("withdrawn", "stale")}
    shown = {key for finding in now.audit.findings for key in (finding.id, *member_ids(finding))}
    needed = now.filing.close_after
    for row in tracker.state.rows:
        if shown.intersection((row.id, *row.members)) or row.id in has_issue:
            continue
        lanes = history.after_absence(row.history, row.kind, now, needed)
        if _has_moved(row, name, now):
            lanes = {lane: seen for lane, seen in lanes.items() if lane != now.audit.lane}
        passed = (
            not lanes or history.has_passed(lanes, now, needed) or history.has_lapsed(lanes, row.kind, now)
        )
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
    board, findings = now.board, {finding.id: finding for finding in now.audit.findings}
    by_issue = {step.decision.issues[0]: step for step in steps if step.decision.match == "own"}
    rows = [_row(step.change.state, None, "open") for step in steps if step.change and not step.change.issue]
    for filed in board.filed:
        step = by_issue.get(filed.issue.reference)
        change, seen = (step.change, findings.get(step.decision.finding)) if step else (None, None)
        status = "closed" if filed.status == "stale" else filed.status
        if change and change.action in _STATUS_AFTER:
            rows.append(_row(change.state, filed.issue.number, _STATUS_AFTER[change.action]))
            continue
        row = _row(change.state if change else filed.state, filed.issue.number, status)
        before = board.row_of(filed) or row
        accepted = now.audit.accepted.get(seen.id, "") if seen else before.accepted
        row = replace(row, accepted=accepted[:_MAX_NOTE_CHARACTERS])
        rows.append(_since_closing(row, filed, seen, now) if status in ("fixed", "closed") else row)

    unreadable = {issue.number for issue in board.unreadable.values()}
    ids, numbers = {row.id for row in rows}, {filed.issue.number for filed in board.filed}
    rows += [
        replace(row, status="unreadable" if row.number in unreadable else "gone", last_good={}, failing={})
        for row in board.remembered
        if row.id not in ids and row.number not in numbers
    ]
    ids = {row.id for row in rows}
    if board.has_forgotten_for(now.audit):  # Any finding with no issue may be the one whose issue is gone.
        rows += [
            _row(history.first_state(finding, "", step.row.history, now.audit), None, "gone")
            for step in steps
            if step.row and step.row.id not in ids and (finding := findings[step.row.id]).merits_issue
        ]
    return tuple(sorted(rows, key=lambda row: (row.rank, row.id, row.status)))


def _row(state: IssueState, number: int | None, status: FiledStatus) -> FiledRow:
    return FiledRow(
        id=state.id,
        members=state.members,
        number=number,
        kind=state.kind,
        family=state.family,
        ops=tuple(sorted(short_names(state.subjects))[:_MAX_OPS]),
        title=state.title,
        gist=state.gist,
        rank=state.rank,
        status=status,
        unproven=state.lapsed,
    )


def _since_closing(row: FiledRow, filed: Filed, seen: Finding | None, now: Situation) -> FiledRow:
    """Add what the sweeps have shown of a closed issue, this one included."""
    audit, state, before = now.audit, filed.state, now.board.row_of(filed) or row
    failing, last_good, days = before.failing, before.last_good, now.filing.lane_days
    if seen:
        failing = history.after_sighting(failing, seen, audit, days)
    elif history.subjects_are_removed(failing, audit):
        failing = {}
    elif audit.lane and history.is_pass(state.history | failing, state.kind, now):
        failing = {name: lane for name, lane in failing.items() if name != audit.lane}
        newest = last_good.get(audit.lane) or state.closed
        if not newest or (audit.stamp.id != newest.id and not is_superseded(audit.stamp, newest, days)):
            last_good = last_good | {audit.lane: audit.stamp}
    failing = history.counting_lanes(failing, now)
    unproven = (state.lapsed or filed.status == "stale") and bool(failing or not last_good)
    return replace(row, failing=failing, last_good=last_good, unproven=unproven)
