"""What happens to one finding: with no issue yet, with one, and once a sweep no longer shows it.

docs/lifecycle.md has these rules as tables. The planner applies the limits afterwards.
"""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from auditbot.records.base import Record, error_gist
from auditbot.records.findings import Finding, member_ids
from auditbot.records.issues import Action, Change, Comment, Decision, Issue, Match, TrackerName
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import is_about_nan
from auditbot.records.state import History, IssueState, Rank, Row, RowStatus, Stamp
from auditbot.runs.order import (
    VIRTUAL,
    has_older_versions,
    is_superseded,
    library_age,
    moment,
    nightly_date,
    version,
)
from auditbot.triage import history
from auditbot.triage.board import Filed, Situation
from auditbot.triage.identity import Claim

_ACTIONS: dict[RowStatus, Action] = {"held": "hold", "linked": "link", "listed": "list", "withdrawn": "list"}
_MAX_LINKS = 3
_MAX_REASON_CHARACTERS = 300
_ON_A_VIRTUAL_GPU = "a virtual GPU shows it, whose crashes, values and times prove nothing"
_TICKED = "a person ticked its box in the tracker"


class PlanStep(Record):
    decision: Decision
    rank: Rank
    change: Change | None = None
    row: Row | None = None  # its line in a tracker, for as long as it has no issue or waits for a tick


def tracker_of(finding: Finding) -> TrackerName:
    return "torch-tracker" if finding.owner == "torch" else "tracker"


def when_unfiled(claim: Claim, now: Situation) -> PlanStep:
    """Return what happens to a finding that has no issue of the bot's."""
    finding, tracker = claim.finding, now.board.tracker(tracker_of(claim.finding))
    match = now.matches[finding.id]
    if claim.doubt and match.kind != "duplicate":
        match = claim.doubt
    old = tracker.row(finding.id)
    old = old if old and old.members == member_ids(finding) else None
    lanes = history.after_sighting(old.history if old else {}, finding, now.audit, now.filing.lane_days)
    status, reason = _standing(finding, match, lanes, now)
    references = tuple(issue.reference for issue in match.issues)
    # A search that failed does not undo one that worked.
    was_searched = old and (old.status in ("linked", "withdrawn") or finding.owner == "torch")
    is_unchecked = match.kind == "unchecked" and finding.id not in now.audit.accepted
    if old and was_searched and is_unchecked and not old.accepted:
        status, reason, references = old.status, old.reason, old.issues
    row = Row(
        **history.memo_of(finding, now.title(finding)).for_row(),
        status=status or "held",
        reason=reason[:_MAX_REASON_CHARACTERS],
        accepted=finding.id in now.audit.accepted,
        issues=references[:_MAX_LINKS],
        history=lanes,
        searched=old.searched if old else None,
        cause=history.best_bisection(old.cause if old else None, finding),
    )
    if finding.id in now.board.known.searched:
        finished = now.audit.stamp.started if now.board.known.searched[finding.id] else None
        row = replace(row, searched=max(moment(row.searched), moment(finished)))
    if old and old.history == lanes:  # Nothing is new, so another lane's figure stays.
        row = replace(row, title=old.title, gist=old.gist if old.gist.place else row.gist, rank=old.rank)

    decision = Decision(finding.id, match.kind, references, "create", reason)
    ticked = tracker.asks_to_file(finding.id)
    if status and not (status == "held" and ticked):
        return PlanStep(replace(decision, action=_ACTIONS[status]), row.rank, row=row)
    whole = replace(finding, subjects=lanes[now.audit.lane_of(finding)].subjects, cause=row.cause)
    if not KINDS[finding.kind].is_on_the_host:  # A virtual GPU's passes would prove nothing either.
        lanes = {name: lane for name, lane in lanes.items() if f"/{VIRTUAL}" not in name} or lanes
    state = history.first_state(whole, now.title(whole), lanes, now.audit)
    if ticked:
        state, decision = replace(state, filed_by=None), replace(decision, reason=_TICKED)
    return PlanStep(decision, row.rank, Change(action="create", issue=None, state=state, evidence=whole), row)


def _standing(finding: Finding, match: Match, lanes: History, now: Situation) -> tuple[RowStatus | None, str]:
    """Return why the finding is not filed, or no status if nothing stands in the way."""
    unwanted = now.audit.why_unwanted(finding, now.filing)
    if finding.id in now.audit.accepted:
        return "listed", unwanted
    status, reason = _by_match(finding, match, now.audit.stamp)
    if status in ("linked", "withdrawn"):
        return status, reason
    doubt = f"; {reason}" if match.issues else ""
    if now.audit.is_doubtful(finding):
        # Where a real GPU or the emulator has shown it too, a tick must go on working.
        is_wanted = now.wants_issue(finding) and any(f"/{VIRTUAL}" not in name for name in lanes)
        return "held" if is_wanted else "listed", _ON_A_VIRTUAL_GPU + doubt
    if finding.owner == "torch":
        return "listed", reason if status else "no report of it was found"
    failing = (name for name, lane in lanes.items() if not lane.passes)
    if why := "it is minor" if finding.minor else unwanted or _why_off(finding, failing, now):
        return "listed", why + doubt
    is_timed_once = len({sweep for lane in lanes.values() for sweep in lane.timed}) < 2
    # A findings file is taken as it is.
    if not status and finding.rests_on_timing and now.audit.sweep and is_timed_once:
        return "held", "it rests on timing, so it waits for a second sweep"
    if not status and (unpopular := why_held(finding.kind, now)):
        return "held", unpopular
    return status, reason


def _why_off(finding: Finding, lanes: Iterable[str], now: Situation) -> str:
    """Return why the config files nothing from the lanes that show a finding, or nothing if it does."""
    if finding.predicted and not now.filing.predicted:
        return "not filed, since `filing.predicted` is off"
    is_off = not now.filing.nightly and all(name.endswith("/nightly") for name in lanes)
    return "only a nightly of torch shows it, and `filing.nightly` is off" if is_off else ""


def _by_match(finding: Finding, match: Match, stamp: Stamp) -> tuple[RowStatus | None, str]:
    if match.kind == "new":
        return None, "new and confirmed"
    if match.kind == "unchecked":
        return "held", f"duplicates were not checked: {match.reason}"
    if match.kind == "possible":
        return "held", f"it may be a duplicate: {match.reason}"
    if any(issue.state == "open" for issue in match.issues):
        return "linked", f"already reported: {match.reason}"
    closed = next(filter(_settles_it, match.issues), None)
    if closed is None:
        return "held", f"reported before, but closed without a fix: {match.reason}"
    if closed.state_reason == "not_planned":
        return "withdrawn", f"closed as not planned: {match.reason}"
    built = nightly_date(stamp.torch_version) if finding.owner == "torch" else finding.audited
    if built and closed.closed_at and moment(closed.closed_at) > moment(built):
        return "linked", f"fixed after the audited version: {match.reason}"
    return "held", f"closed as fixed, so it may be a regression: {match.reason}"


def _settles_it(issue: Issue) -> bool:
    """Tell whether a closed issue or pull request was fixed, or refused by a person."""
    if issue.is_pull_request:
        return issue.merged
    went_stale = issue.state_reason == "not_planned" and issue.closed_by_a_bot
    return issue.state_reason != "duplicate" and not went_stale


def why_held(kind: Kind, now: Situation) -> str:
    """Return why new findings of a kind are held, or nothing if they are not."""
    of_kind = (filed for filed in now.board.filed if filed.state.kind == kind)
    recent = sorted(of_kind, key=lambda filed: -filed.issue.number)[: now.filing.recent_issues]
    withdrawn = sum(filed.status == "withdrawn" for filed in recent)
    # Most of the whole window, so that one early refusal does not stop a kind.
    if withdrawn <= now.filing.recent_issues / 2:
        return ""
    return f"people withdrew {withdrawn} of the last {len(recent)} {kind} issues"


def when_seen(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    """Return what happens to an issue whose finding this sweep shows."""
    lane = now.audit.lane_of(finding)
    if filed.status == "withdrawn":
        step = _leave(filed, "a person closed it as not planned or as a duplicate")
    elif finding.predicted and not now.filing.predicted:
        step = _leave(filed, "a prediction changes an issue only with `filing.predicted: true`")
    elif now.audit.is_doubtful(finding):
        step = _leave(filed, _ON_A_VIRTUAL_GPU)
    elif filed.status == "open":
        step = _still_there(filed, finding, now)
    elif not finding.merits_issue:
        step = _leave(filed, "it is closed, and what is left is minor")
    elif unwanted := now.audit.why_unwanted(finding, now.filing) or _why_off(finding, [lane], now):
        step = _leave(filed, f"it is closed, and {unwanted}")
    elif filed.status == "fixed":
        step = _came_back(filed, finding, now)
    elif filed.status == "stale":
        step = _went_stale(filed, finding, now)
    else:
        step = _outlived_its_fix(filed, finding, now)
    return replace(step, decision=replace(step.decision, finding=finding.id))


def when_absent(filed: Filed, now: Situation) -> PlanStep | None:
    """Return what happens to an issue whose finding this sweep does not show, if it is open."""
    if filed.status != "open":
        return None
    state, needed = _noting_a_reopen(filed, now), history.passes_needed(filed.state, now.filing)
    state = replace(state, history=history.after_absence(state.history, state.as_cause, now, needed))
    if not state.keep_open and (closing := history.why_closed(state.history, state.as_cause, now, needed)):
        reasons = {
            "removed": "its ops were all removed",
            "closed": f"it passed in {needed} sweeps in a row",
            "lapsed": f"it passes here, and was seen only in {_lanes(state)}, where sweeps have stopped",
        }
        closed = replace(state, closed=now.audit.stamp, reopened=False, lapsed=closing == "lapsed")
        # One closing comment for each time that it is open, even if an earlier try at closing failed.
        return _write(filed, "close", reasons[closing], closed, Comment(closing, f"closing-{state.returns}"))
    reason = _why_open(state, needed, now)
    return _leave(filed, reason) if state == filed.state else _write(filed, "update", reason, state)


def _why_open(state: IssueState, needed: int, now: Situation) -> str:
    lane = state.history.get(now.audit.lane or "")
    if state.keep_open:
        return "a person reopened it, so it stays open"
    if lane is None or now.audit.coverage is None:
        return f"only a sweep of {_lanes(state)} can show that it passes"
    if ops := now.audit.coverage.in_doubt(state.as_cause, lane):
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
    if _worth_a_write(state) != _worth_a_write(filed.state):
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
    predates_the_fix = all(has_older_versions(stamp, passed) for passed in (first_good, good))
    is_old = library_age(stamp) < library_age(closed) or is_superseded(stamp, good, now.filing.lane_days)
    if (predates_the_fix and not filed.state.lapsed) or is_old:
        return _leave(filed, "it was fixed, and this sweep is older than the one that passed")
    state, whole = _reopened(filed, finding, now)
    # What was bisected before explains the bug that was fixed, and not its return.
    state = replace(state, returns=state.returns + 1, cause=history.bisection_of(finding))
    reason = "it came back again, so it is flaky" if state.is_flaky else "it came back"
    return _write(filed, "reopen", reason, state, Comment("reopened", closed.id, good), shows=whole)


def _went_stale(filed: Filed, finding: Finding, now: Situation) -> PlanStep:
    """Wait for a person. Reopened unasked, the issue would only go stale again."""
    state, whole = _reopened(filed, finding, now)
    reason, references = "another bot closed its issue, and it still fails", (filed.issue.reference,)
    row = Row(**state.for_row(), status="held", reason=reason, issues=references, history=state.history)
    if not now.board.tracker("tracker").asks_to_file(finding.id):
        return PlanStep(Decision(finding.id, "own", references, "hold", reason), row.rank, row=row)
    return replace(_write(filed, "reopen", _TICKED, state, shows=whole), row=row)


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
    """Keep an issue open if a person reopened it. The bot records its own reopening in the state."""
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
    cause = history.best_bisection(state.cause, finding)
    state = replace(state, id=finding.id, former_ids=former, members=members, history=lanes, cause=cause)
    if is_about_nan(state.error):  # If it has wrong values now, finite ones are no longer enough.
        state = replace(state, error=error_gist(finding.error))
    return state, whole


def _has_better_evidence(state: IssueState, finding: Finding, now: Situation) -> bool:
    """Tell whether to rewrite the evidence. It stays with one lane while that fails, to save edits."""
    old, new = state.shown, history.shown(finding, now.audit)
    if old.lane == new.lane:
        pairs = [(figure, new.figures[name]) for name, figure in old.figures.items() if name in new.figures]
        return old.digest != new.digest or any(max(p) > now.filing.noise_ratio * min(p) for p in pairs)
    if old.predicted != new.predicted:
        return old.predicted
    lanes = history.counting_lanes(state.history, now)
    return old.lane not in lanes or bool(lanes[old.lane].passes)


def _showing(state: IssueState, finding: Finding, now: Situation) -> IssueState:
    """Return the state of an issue whose evidence is rewritten to show this finding."""
    memo = asdict(history.memo_of(finding, now.title(finding))) | {"members": state.members}
    stored = {sighting for lane in state.history.values() for sighting in lane.sightings}
    if is_about_nan(finding.error) and (len(state.history) > 1 or stored - set(finding.sightings)):
        memo["error"] = state.error  # What this sweep did not show may have wrong values.
    return replace(state, **memo, culprit=finding.culprit or "", shown=history.shown(finding, now.audit))


def _worth_a_write(state: IssueState) -> object:
    """Return the part of a state whose change is saved. One more sweep of the same versions is no change."""
    lanes: History = {
        name: replace(
            lane, timed=(), seen=Stamp("", lane.seen.library_version, None, lane.seen.torch_version)
        )
        for name, lane in state.history.items()
    }
    return {state.id, *state.former_ids}, state.keep_open, lanes


def _leave(filed: Filed, reason: str) -> PlanStep:
    decision = Decision(filed.state.id, "own", (filed.issue.reference,), "none", reason)
    return PlanStep(decision, filed.state.rank)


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
