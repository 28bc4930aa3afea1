"""The one function that decides. A dry run prints its plan; a real run sends the same plan.

What the trackers hold follows from the state of the issues, not from what one run did, so that a run
which finishes the work of an interrupted one writes the same tracker.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from auditbot.records.causes import Cause, short_name
from auditbot.records.findings import Finding, member_ids
from auditbot.records.issues import Decision, Plan, TrackerChange, TrackerName
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import is_ordinary
from auditbot.records.state import FiledRow, FiledStatus, IssueState, LaneSummary, Row, Score, TrackerState
from auditbot.runs.audit import broken_runner
from auditbot.runs.order import days_between, is_superseded, rank, settings_table
from auditbot.triage import history, markers
from auditbot.triage.board import TRACKER_NAMES, Filed, Situation
from auditbot.triage.identity import claim_issues, with_groups
from auditbot.triage.lifecycle import PlanStep, tracker_of, when_absent, when_seen, when_unfiled, why_held

_TOO_MANY_WRITES = "over the limit of writes a run, so it waits"
_STATUS_AFTER: dict[str, FiledStatus] = {"close": "fixed", "reopen": "open"}
_MAX_NOTES, _MAX_NOTE_CHARACTERS = 10, 300
_MAX_OPS = 10  # of one issue, which are enough to know it by


def plan(now: Situation) -> Plan:
    now = with_groups(now)
    broken = broken_runner(now.audit, now.filing)
    halted = broken or _halt(now)
    steps = sorted(_steps(now), key=lambda step: (step.rank, step.decision.finding))
    if halted:
        steps = [_put_off(step, halted, hold=False) for step in steps]
    sent = [] if halted else _trackers_to_send(steps, now)
    steps = _within_write_cap(_within_issue_caps(steps, now), now.filing.max_writes - len(sent))
    to_file = tuple(step.row for step in steps if step.row and step.change and not step.change.issue)
    return Plan(
        decisions=tuple(_decisions(steps, now)),
        findings=tuple(
            f for f in now.audit.findings if (f.owner == "torch" and not f.minor) or now.wants_issue(f)
        ),
        changes=tuple(step.change for step in steps if step.change),
        trackers=tuple(
            TrackerChange(
                name,
                now.board.tracker(name).issue,
                _tracker_state(name, steps, now),
                send=name in sent,
                to_file=to_file if name == "tracker" else (),
            )
            for name in TRACKER_NAMES
        ),
        halted=halted,
        broken=bool(broken),
        problems=tuple(now.board.problems),
    )


def _decisions(steps: list[PlanStep], now: Situation) -> Iterator[Decision]:
    """Each other member of a group gets a decision that points to the group's."""
    members = {finding.id: member_ids(finding) for finding in now.audit.findings}
    for decision in (step.decision for step in steps):
        yield decision
        reason = f"it shares one issue with finding {decision.finding}"
        for other in members.get(decision.finding, ()):
            if other != decision.finding:
                yield replace(decision, finding=other, action="none", reason=reason)


def _halt(now: Situation) -> str | None:
    """Return why this run may change nothing at all."""
    audit, tracker = now.audit, now.board.tracker("tracker")
    if tracker.issue and tracker.is_closed:
        return f"The bot is paused: its tracker, issue {tracker.issue.number}, is closed. Reopen it to go on."
    if audit.predicted and not now.filing.predicted:
        return "The findings are predicted, and are filed only with `filing.predicted: true`."
    newest = now.swept[audit.lane].stamp if audit.lane and audit.lane in now.swept else None
    if newest and is_superseded(audit.stamp, newest, now.filing.lane_days):
        return (
            f"A newer sweep has been applied ({audit.library} {newest.library_version}, "
            f"torch {newest.torch_version}), and an older one never overrides it."
        )
    return None


def _steps(now: Situation) -> Iterator[PlanStep]:
    claims = claim_issues(now)
    for claim in claims:
        finding = claim.finding
        if issue := now.board.unreadable_issue(finding.id):
            reason = "the marker of its issue cannot be read, so it is left alone"
            yield PlanStep(Decision(finding.id, "own", (issue.reference,), "none", reason), rank(finding))
        elif claim.filed:
            yield when_seen(claim.filed, finding, now)
        else:
            yield when_unfiled(claim, now)
    claimed = {claim.filed.issue.reference for claim in claims if claim.filed}
    for filed in now.board.filed:
        if filed.issue.reference not in claimed and (step := when_absent(filed, now)):
            yield step


def _trackers_to_send(steps: list[PlanStep], now: Situation) -> list[str]:
    names = ["tracker"] if now.board.tracker("tracker").readable else []
    torch = now.board.tracker("torch-tracker")
    if torch.readable and not torch.is_closed:
        state = _tracker_state("torch-tracker", steps, now)
        # A write is set aside for it before the searches, so that their results displace no other write.
        if state.rows or (torch.issue and state != torch.state):
            names.append("torch-tracker")
    return names[: now.filing.max_writes]


def _within_issue_caps(steps: list[PlanStep], now: Situation) -> list[PlanStep]:
    """Hold what is over max_new or max_open. A tick overrides both."""
    filing, changes = now.filing, [step.change for step in steps if step.change]
    # What an earlier run of the same sweep created counts, or each retry would file more.
    new = sum(filed.state.filed_by == now.audit.stamp.id for filed in now.board.filed)
    # An issue that no sweep looks at any more cannot close, and would keep its place for ever.
    written = {change.issue.number: change.state for change in changes if change.issue}
    closing = {change.issue.number for change in changes if change.issue and change.action == "close"}
    open_issues = (
        sum(
            not history.is_abandoned(written.get(filed.issue.number, filed.state).history, now)
            for filed in now.board.filed
            if filed.status == "open" and filed.issue.number not in closing
        )
        + sum(key not in TRACKER_NAMES and i.state == "open" for key, i in now.board.unreadable.items())
        + sum(change.action == "reopen" or not (change.issue or change.state.filed_by) for change in changes)
    )
    kept = []
    for step in steps:
        if not (step.change and step.change.action == "create" and step.change.state.filed_by):
            kept.append(step)
        elif new >= filing.max_new:
            kept.append(_put_off(step, f"over the limit of {filing.max_new} new issues a run"))
        elif open_issues >= filing.max_open:
            kept.append(_put_off(step, f"over the limit of {filing.max_open} open issues"))
        else:
            kept.append(step)
            new, open_issues = new + 1, open_issues + 1
    return kept


def _within_write_cap(steps: list[PlanStep], writes_left: int) -> list[PlanStep]:
    kept = []
    for step in steps:
        if step.change:
            writes_left -= 2 if step.change.comment else 1
        kept.append(step if writes_left >= 0 else _put_off(step, _TOO_MANY_WRITES))
    return kept


def _put_off(step: PlanStep, reason: str, *, hold: bool = True) -> PlanStep:
    if step.change is None:
        return step
    decision = replace(step.decision, action="hold" if step.row and hold else "none", reason=reason)
    return PlanStep(decision, step.rank, row=step.row and replace(step.row, status="held", reason=reason))


def _tracker_state(name: TrackerName, steps: Sequence[PlanStep], now: Situation) -> TrackerState:
    state = TrackerState(lanes=_lanes(name, now), rows=_rows(name, steps, now))
    if name == "torch-tracker":
        return state
    tracker, filed = now.board.tracker(name), _filed(steps, now)
    return replace(
        state,
        filed=filed,
        problems=tuple(now.board.problems[:_MAX_NOTES]),
        scores=_scores(filed, now),
        since=tracker.state.since if tracker.issue else now.audit.stamp.started,
    )


def _scores(rows: Sequence[FiledRow], now: Situation) -> dict[Kind, Score]:
    by_kind = {kind: [row for row in rows if row.kind == kind and row.status != "gone"] for kind in KINDS}
    return {
        kind: Score(
            fixed=sum(row.is_fixed for row in of_kind),
            withdrawn=sum(row.status == "withdrawn" for row in of_kind),
            open=sum(row.status == "open" for row in of_kind),
            held=why_held(kind, now),
        )
        for kind, of_kind in by_kind.items()
        if of_kind
    }


def _lanes(name: TrackerName, now: Situation) -> dict[str, LaneSummary]:
    audit, run = now.audit, now.audit.run
    lanes = now.board.tracker(name).state.lanes
    if run is None or audit.lane is None:
        return lanes
    old = lanes.get(audit.lane)
    if old and old.stamp.id == run.id and old.ops.exercised >= run.ops.exercised:
        return lanes  # The same sweep again, or one shard of it.
    if old and run.replay:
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
    rows = [step.row for step in steps if step.row and not step.change]
    rows = [row for row in rows if tracker_of(now.findings[row.id]) == name]
    has_issue = {filed.state.id for filed in now.board.filed if filed.status not in ("withdrawn", "stale")}
    shown = {key for finding in now.audit.findings for key in (finding.id, *member_ids(finding))}
    needed = now.filing.close_after
    for row in tracker.state.rows:
        if shown.intersection((row.id, *row.members)) or row.id in has_issue:
            continue
        if is_ordinary(row.kind, row.as_cause.family, row.gist.minor):
            continue  # Earlier releases listed these, and they never pass.
        lanes = history.after_absence(row.history, row.as_cause, now, needed)
        if _has_moved(row, name, now):
            lanes = {lane: seen for lane, seen in lanes.items() if lane != now.audit.lane}
        if lanes and not history.why_closed(lanes, row.as_cause, now, needed):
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
    # Kernels are not renamed, and noise alone can change the culprit of a finding that rests on timing.
    if name == "torch-tracker" or not lane or not lane.sightings or lane.timed or is_ticked:
        return False
    known = {other.id for other in tracker.state.rows} | {other.id for other in tracker.state.filed}
    cause = Cause(row.kind, "library", "", lane.sightings[0].family)
    new = (f for f in now.audit.findings if f.id not in known and cause.likeness(Cause.of_finding(f)))
    return {s.any_call for finding in new for s in finding.sightings} >= {s.any_call for s in lane.sightings}


def _filed(steps: Sequence[PlanStep], now: Situation) -> tuple[FiledRow, ...]:
    board = now.board
    by_issue = {step.decision.issues[0]: step for step in steps if step.decision.match == "own"}
    rows = [_row(step.change.state, None, "open") for step in steps if step.change and not step.change.issue]
    for filed in board.filed:
        step = by_issue.get(filed.issue.reference)
        change, seen = (step.change, now.findings.get(step.decision.finding)) if step else (None, None)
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
        for row in board.tracker("tracker").state.filed
        if row.id not in ids and row.number not in numbers
    ]
    if board.has_lost_an_issue:  # Any held finding may be the lost issue's, so each waits for a tick.
        for held in (step.row for step in steps if step.row and step.row.id not in ids):
            if (finding := now.findings[held.id]).merits_issue:
                rows.append(_row(history.first_state(finding, "", held.history, now.audit), None, "gone"))
    return tuple(sorted(rows, key=lambda row: (row.rank, row.id, row.status)))


def _row(state: IssueState, number: int | None, status: FiledStatus) -> FiledRow:
    ops = tuple(sorted(set(map(short_name, state.subjects)))[:_MAX_OPS])
    return FiledRow(**state.for_row(), number=number, ops=ops, status=status, unproven=state.lapsed)


def _since_closing(row: FiledRow, filed: Filed, seen: Finding | None, now: Situation) -> FiledRow:
    """Add what the sweeps have shown of a closed issue, this one included."""
    audit, state, before = now.audit, filed.state, now.board.row_of(filed) or row
    failing, last_good, days = before.failing, before.last_good, now.filing.lane_days
    if seen:
        failing = failing if audit.is_doubtful(seen) else history.after_sighting(failing, seen, audit, days)
    elif history.subjects_are_removed(failing, audit):
        failing = {}
    elif audit.lane and history.is_pass(state.history | failing, state.as_cause, now):
        failing = {name: lane for name, lane in failing.items() if name != audit.lane}
        newest = last_good.get(audit.lane) or state.closed
        if not newest or (audit.stamp.id != newest.id and not is_superseded(audit.stamp, newest, days)):
            last_good = last_good | {audit.lane: audit.stamp}
    failing = history.counting_lanes(failing, now)
    unproven = (state.lapsed or filed.status == "stale") and bool(failing or not last_good)
    return replace(row, failing=failing, last_good=last_good, unproven=unproven)
