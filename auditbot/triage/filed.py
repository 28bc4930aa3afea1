"""The rules for a finding that has an issue of the bot's."""

from msgspec.structs import replace

from auditbot.records.base import error_gist
from auditbot.records.findings import Finding, member_ids
from auditbot.records.issues import Action, Change, Comment, Decision
from auditbot.records.state import History, IssueState, Row, Stamp
from auditbot.runs.order import has_older_versions, is_superseded, library_age, moment, rank, version
from auditbot.triage import history, markers
from auditbot.triage.board import Filed, PlanStep, Situation
from auditbot.triage.causes import cause_after, cause_of
from auditbot.triage.gist import gist_of


def when_seen(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    if filed.status == "withdrawn":
        step = _leave(filed, "a person closed it as not planned or as a duplicate")
    elif finding.predicted and not now.filing.predicted:
        step = _leave(filed, "a prediction changes an issue only with `filing.predicted: true`")
    elif filed.status == "open":
        step = _still_there(filed, finding, now)
    elif not finding.merits_issue:
        step = _leave(filed, "it is closed, and what is left is too weak for an issue")
    elif unwanted := now.audit.why_unwanted(finding, now.filing):
        step = _leave(filed, f"it is closed, and {unwanted}")
    elif filed.status == "fixed":
        step = _came_back(filed, finding, now)
    elif filed.status == "stale":
        step = _went_stale(filed, finding, now)
    else:
        step = _outlived_its_fix(filed, finding, now)
    return PlanStep(replace(step.decision, finding=finding.id), step.rank, step.change, step.row)


def when_absent(filed: Filed, now: Situation) -> PlanStep | None:
    """Return what happens to an issue whose finding this sweep does not show, if it is open."""
    if filed.status != "open":
        return None
    state, needed = _noting_a_reopen(filed, now), history.passes_needed(filed.state, now.filing)
    state = replace(state, history=history.after_absence(state.history, state.kind, now, needed))
    if not state.keep_open:
        closed = replace(state, closed=now.audit.stamp, reopened=False)
        # One closing comment for each time that it is open, even if an earlier try at closing failed.
        occasion = f"closing-{state.returns}"
        if history.subjects_are_removed(state.history, now.audit):
            return _write(filed, "close", "its ops were all removed", closed, Comment("removed", occasion))
        if history.has_passed(state.history, now, needed):
            reason = f"it passed in {needed} sweeps in a row"
            return _write(filed, "close", reason, closed, Comment("closed", occasion))
        if history.has_lapsed(state.history, state.kind, now):
            reason = f"it passes here, and was seen only in {_lanes(state)}, where sweeps have stopped"
            return _write(filed, "close", reason, replace(closed, lapsed=True), Comment("lapsed", occasion))
    reason = _why_open(state, needed, now)
    return _leave(filed, reason) if state == filed.state else _write(filed, "update", reason, state)


def _why_open(state: IssueState, needed: int, now: Situation) -> str:
    lane = state.history.get(now.audit.lane or "")
    if state.keep_open:
        return "a person reopened it, so it stays open"
    if lane is None or now.audit.coverage is None:
        return f"only a sweep of {_lanes(state)} can show that it passes"
    if ops := now.audit.coverage.in_doubt(state.kind, lane):
        others = f" and {len(ops) - 1} more" if len(ops) > 1 else ""
        return f"no pass, since {ops[0]}{others} did not run clean where it was seen"
    if len(lane.passes) >= needed:
        return "it passes here, but was last seen on another device or with another torch"
    flaky = "it is flaky, and" if state.is_flaky else "it"
    return f"{flaky} has passed {len(lane.passes)} of {needed} sweeps of {now.audit.lane}"


def _lanes(state: IssueState) -> str:
    return " and ".join(sorted(state.history))


def _still_there(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    lane = filed.state.history.get(now.audit.lane_of(finding))
    if lane and is_superseded(now.audit.stamp, lane.latest, now.filing.lane_days):
        return _leave(filed, "a newer sweep has already reported on it")
    state, whole = _with_sighting(_noting_a_reopen(filed, now), finding, now)
    if _has_better_evidence(state, whole, now):
        adopted = finding.id != filed.state.id
        reason = "its culprit was renamed or moved" if adopted else "still there, with new evidence"
        return _write(filed, "update", reason, _showing(state, whole, now), shows=whole)
    if state.cause != filed.state.cause and (state.shown.predicted or not finding.predicted):
        return _write(filed, "update", "its cause was found", _showing(state, whole, now), shows=whole)
    if _gist(state) != _gist(filed.state):
        return _write(filed, "update", "still there; its history changed", state)
    return _leave(filed, "still there, with the same evidence")


def _came_back(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    stamp, closed, lane = now.audit.stamp, filed.state.closed, now.audit.lane_of(finding)
    assert closed is not None
    if stamp.library_version is None:
        return _leave(filed, "it was fixed, and a findings file does not say which versions fail")
    row, seen = now.board.row_of(filed), filed.state.history.get(lane)
    first_good = (seen and seen.passed) or closed
    good = row.last_good.get(lane, first_good) if row else first_good
    # A lapsed issue passed only with the other channel of torch, whose version says nothing here.
    predates_the_fix = not filed.state.lapsed and all(
        has_older_versions(stamp, s) for s in (first_good, good)
    )
    is_old = library_age(stamp) < library_age(closed) or is_superseded(stamp, good, now.filing.lane_days)
    if predates_the_fix or is_old:
        return _leave(filed, "it was fixed, and this sweep is older than the one that passed")
    state, whole = _reopened(filed, finding, now)
    state = replace(state, returns=state.returns + 1, cause=cause_of(finding))  # The old cause was mended.
    reason = "it came back again, so it is flaky" if state.is_flaky else "it came back"
    return _write(filed, "reopen", reason, state, Comment("reopened", closed.id, good), shows=whole)


def _went_stale(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    """Wait for a person. Reopened unasked, the issue would only go stale again."""
    state, whole = _reopened(filed, finding, now)
    reason, references = "another bot closed its issue, and it still fails", (filed.issue.reference,)
    row = Row(
        id=state.id,
        kind=state.kind,
        title=state.title,
        gist=state.gist,
        rank=state.rank,
        status="held",
        reason=reason,
        issues=references,
        history=state.history,
    )
    if markers.box_marker(finding.id, files=True) not in now.board.tracker("tracker").ticks:
        return PlanStep(Decision(finding.id, "own", references, "hold", reason), row.rank, row=row)
    step = _write(filed, "reopen", "a person ticked its box in the tracker", state, shows=whole)
    return PlanStep(step.decision, step.rank, step.change, row)


def _reopened(filed: Filed, finding: Finding, now: Situation) -> tuple[IssueState, Finding]:
    state, whole = _with_sighting(filed.state, finding, now)
    return replace(_showing(state, whole, now), closed=None, lapsed=False, reopened=True), whole


def _outlived_its_fix(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    if filed.state.told:
        return _leave(filed, "a person closed it as fixed, and has been told that it still fails")
    if not _should_have_the_fix(filed, finding, now.audit.stamp):
        return _leave(filed, "a person closed it as fixed; the fix may be newer than this version")
    if filed.issue.locked:
        return _leave(filed, "it still fails in a later version, but the issue is locked")
    reason = "a person closed it as fixed, but a later version still fails"
    return _write(filed, "update", reason, replace(filed.state, told=True), Comment("still-failing", "once"))


def _should_have_the_fix(filed: Filed, finding: Finding, stamp: Stamp) -> bool:
    failed = [lane.seen for lane in filed.state.history.values()]
    if finding.audited and filed.issue.closed_at:
        is_later = all(library_age(stamp) > library_age(seen) for seen in failed)
        return is_later and moment(finding.audited) > moment(filed.issue.closed_at)
    return all(
        seen.library_version and version(stamp.library_version) > version(seen.library_version)
        for seen in failed
    )


def _noting_a_reopen(filed: Filed, now: Situation) -> IssueState:
    """The bot closes and reopens in the write that saves its state, so any other reopening is a person's."""
    state = filed.state
    unexplained = state.closed or (filed.issue.state_reason == "reopened" and not state.reopened)
    if unexplained or filed.issue.reference in now.board.known.reopened_by_people:
        return replace(state, closed=None, lapsed=False, keep_open=True)
    return state


def _with_sighting(state: IssueState, finding: Finding, now: Situation) -> tuple[IssueState, Finding]:
    """Return the new state, and the finding with the subjects that a partial sweep left out."""
    lanes = history.after_sighting(state.history, finding, now.audit, now.filing.lane_days)
    former = tuple(sorted({*state.former_ids, state.id} - {finding.id}))
    whole = replace(finding, subjects=lanes[now.audit.lane_of(finding)].subjects)
    members = tuple(sorted({*state.members, *member_ids(finding)}))
    cause = cause_after(state.cause, finding)
    return replace(
        state, id=finding.id, former_ids=former, members=members, history=lanes, cause=cause
    ), whole


def _has_better_evidence(state: IssueState, finding: Finding, now: Situation) -> bool:
    """An issue shows one lane for as long as that lane fails, so that lanes do not take turns."""
    old, new = state.shown, history.shown(finding, now.audit)
    if old.lane == new.lane:
        return history.differs(old, new, now.filing.noise_ratio)
    if old.predicted != new.predicted:
        return old.predicted
    lanes = history.counting_lanes(state.history, now)
    return old.lane not in lanes or bool(lanes[old.lane].passes)


def _showing(state: IssueState, finding: Finding, now: Situation) -> IssueState:
    return replace(
        state,
        error=error_gist(finding.error),
        title=now.title(finding),
        gist=gist_of(finding),
        rank=rank(finding),
        shown=history.shown(finding, now.audit),
    )


def _gist(state: IssueState) -> object:
    """Return what is worth a write. One more sweep that saw the same in the same versions is not."""
    lanes: History = {
        name: replace(
            lane, timed=(), seen=Stamp("", lane.seen.library_version, None, lane.seen.torch_version)
        )
        for name, lane in state.history.items()
    }
    return {state.id, *state.former_ids}, state.keep_open, lanes


def _leave(filed: Filed, reason: str) -> PlanStep:
    return PlanStep(
        Decision(filed.state.id, "own", (filed.issue.reference,), "none", reason), filed.state.rank
    )


def _write(
    filed: Filed,
    action: Action,
    reason: str,
    state: IssueState,
    comment: Comment | None = None,
    *,
    shows: Finding | None = None,
) -> PlanStep:
    comment = None if filed.issue.locked else comment
    change = Change(action=action, issue=filed.issue, state=state, evidence=shows, comment=comment)
    return PlanStep(Decision(state.id, "own", (filed.issue.reference,), action, reason), state.rank, change)
