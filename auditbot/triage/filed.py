"""The rules for a finding that has an issue of the bot's."""

from msgspec.structs import replace

from auditbot.records.digests import digest, error_gist
from auditbot.records.findings import Finding
from auditbot.records.plan import Action, Change, Comment, Decision
from auditbot.records.state import History, IssueState, Stamp
from auditbot.runs.ordering import has_older_versions, is_older, library_age, moment, version
from auditbot.runs.ranking import rank
from auditbot.triage import history
from auditbot.triage.board import Filed, PlanStep, Situation


def when_seen(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    if filed.status == "withdrawn":
        step = _leave(filed, "a person closed it as not planned or as a duplicate")
    elif finding.predicted and not now.filing.predicted:
        step = _leave(filed, "a prediction changes an issue only with `filing.predicted: true`")
    elif filed.status == "open":
        step = _still_there(filed, finding, now)
    elif not finding.merits_issue:
        step = _leave(filed, "it is closed, and what is left is too weak for an issue")
    elif filed.status == "fixed":
        step = _came_back(filed, finding, now)
    else:
        step = _outlived_its_fix(filed, now)
    return PlanStep(replace(step.decision, finding=finding.id), step.rank, step.change)


def when_absent(filed: Filed, now: Situation) -> PlanStep | None:
    """Return what happens to an issue whose finding this sweep does not show, if it is open."""
    if filed.status != "open":
        return None
    audit, needed = now.audit, now.filing.close_after
    state = _noting_a_reopen(filed, now)
    state = replace(state, history=history.after_absence(state.history, state.kind, audit, now.filing))
    if not state.keep_open:
        occasion = digest(sorted(lane.seen.id for lane in state.history.values()))
        closed = replace(state, closed=audit.stamp, reopened=False)
        if history.subjects_are_removed(state.history, audit):
            return _write(filed, "close", "its ops were all removed", closed, Comment("removed", occasion))
        if _has_passed(state, now):
            reason = f"it passed in {needed} sweeps in a row"
            return _write(filed, "close", reason, closed, Comment("closed", occasion))
    reason = _why_open(state, now)
    return _leave(filed, reason) if state == filed.state else _write(filed, "update", reason, state)


def _has_passed(state: IssueState, now: Situation) -> bool:
    # A lane that keeps failing in the same way does not edit the issue. Only the tracker records that
    # such a lane is still swept, so without the tracker no lane may be taken for abandoned.
    if not now.board.tracker("tracker").readable and any(
        len(lane.passes) < now.filing.close_after for lane in state.history.values()
    ):
        return False
    return history.has_passed(state.history, now.audit, now.swept, now.filing)


def _why_open(state: IssueState, now: Situation) -> str:
    lane = state.history.get(now.audit.lane or "")
    if state.keep_open:
        return "a person reopened it, so it stays open"
    if lane is None or now.audit.coverage is None:
        return "only a sweep in a lane that saw it can show that it passes"
    if ops := now.audit.coverage.in_doubt(state.kind, lane):
        others = f" and {len(ops) - 1} more" if len(ops) > 1 else ""
        return f"no pass, since {ops[0]}{others} did not run clean where it was seen"
    return f"it has passed {len(lane.passes)} of {now.filing.close_after} sweeps in this lane"


def _still_there(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    lane = filed.state.history.get(now.audit.lane_of(finding))
    if lane and is_older(now.audit.stamp, lane.latest):
        return _leave(filed, "a newer sweep has already reported on it")
    state, whole = _with_sighting(_noting_a_reopen(filed, now), finding, now)
    if _has_better_evidence(state, whole, now):
        adopted = finding.id != filed.state.id
        reason = "its culprit was renamed or moved" if adopted else "still there, with new evidence"
        return _write(filed, "update", reason, _showing(state, whole, now), shows=whole)
    if _gist(state) != _gist(filed.state):
        return _write(filed, "update", "still there; its history changed", state)
    return _leave(filed, "still there, with the same evidence")


def _came_back(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    stamp, closed = now.audit.stamp, filed.state.closed
    assert closed is not None
    good = _last_good(filed, now.audit.lane_of(finding), now) or closed
    if stamp.library_version is None:
        return _leave(filed, "it was fixed, and a findings file does not say which versions fail")
    if has_older_versions(stamp, good) or is_older(stamp, good) or library_age(stamp) < library_age(closed):
        return _leave(filed, "it was fixed, and this sweep is older than the one that passed")
    state, whole = _with_sighting(filed.state, finding, now)
    state = replace(_showing(state, whole, now), closed=None, reopened=True)
    return _write(filed, "reopen", "it came back", state, Comment("reopened", closed.id, good), shows=whole)


def _outlived_its_fix(filed: Filed, now: Situation) -> PlanStep:
    if filed.state.told:
        return _leave(filed, "a person closed it as fixed, and has been told that it still fails")
    if not _should_have_the_fix(filed, now.audit.stamp):
        return _leave(filed, "a person closed it as fixed; the fix may be newer than this version")
    if filed.issue.locked:
        return _leave(filed, "it still fails in a later version, but the issue is locked")
    reason = "a person closed it as fixed, but a later version still fails"
    return _write(filed, "update", reason, replace(filed.state, told=True), Comment("still-failing", "once"))


def _should_have_the_fix(filed: Filed, stamp: Stamp) -> bool:
    failed = [lane.seen for lane in filed.state.history.values()]
    if stamp.commit_date and filed.issue.closed_at:
        is_later = all(library_age(stamp) > library_age(seen) for seen in failed)
        return is_later and moment(stamp.commit_date) > moment(filed.issue.closed_at)
    return all(
        seen.library_version and version(stamp.library_version) > version(seen.library_version)
        for seen in failed
    )


def _last_good(filed: Filed, lane: str, now: Situation) -> Stamp | None:
    for row in now.board.tracker("tracker").state.filed:
        if row.number == filed.issue.number and lane in row.last_good:
            return row.last_good[lane]
    return filed.state.history[lane].passed if lane in filed.state.history else None


def _noting_a_reopen(filed: Filed, now: Situation) -> IssueState:
    """The bot closes and reopens in the write that saves its state, so any other reopening is a person's."""
    state = filed.state
    unexplained = state.closed or (filed.issue.state_reason == "reopened" and not state.reopened)
    if unexplained or filed.issue.reference in now.board.reopened_by_people:
        return replace(state, closed=None, keep_open=True)
    return state


def _with_sighting(state: IssueState, finding: Finding, now: Situation) -> tuple[IssueState, Finding]:
    """Return the new state, and the finding with the subjects that a partial sweep left out."""
    lanes = history.after_sighting(state.history, finding, now.audit)
    former = tuple(sorted({*state.former_ids, state.id} - {finding.id}))
    whole = replace(finding, subjects=lanes[now.audit.lane_of(finding)].subjects)
    return replace(state, id=finding.id, former_ids=former, history=lanes), whole


def _has_better_evidence(state: IssueState, finding: Finding, now: Situation) -> bool:
    """An issue shows one lane for as long as that lane fails, so that lanes do not take turns."""
    old, new = state.shown, history.shown(finding, now.audit)
    if old.lane == new.lane:
        return history.differs(old, new, now.filing.noise_ratio)
    if old.predicted != new.predicted:
        return old.predicted
    lanes = history.counting_lanes(state.history, now.audit, now.swept, now.filing)
    return old.lane not in lanes or bool(lanes[old.lane].passes)


def _showing(state: IssueState, finding: Finding, now: Situation) -> IssueState:
    return replace(
        state,
        error=error_gist(finding.error),
        title=now.title(finding),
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
