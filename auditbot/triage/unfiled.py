"""The rules for a finding that has no issue of the bot's. The planner applies the caps."""

from msgspec.structs import replace

from auditbot.records.findings import Finding, member_ids
from auditbot.records.issues import Action, Change, Decision, Issue, Match, TrackerName
from auditbot.records.state import History, Row, RowStatus, Stamp
from auditbot.runs.order import moment, nightly_date, rank
from auditbot.triage import markers
from auditbot.triage.board import PlanStep, Situation
from auditbot.triage.causes import cause_after
from auditbot.triage.gist import gist_of
from auditbot.triage.history import after_sighting, first_state, is_timed_twice
from auditbot.triage.ownership import Claim
from auditbot.triage.score import why_held

_ACTIONS: dict[RowStatus, Action] = {"held": "hold", "linked": "link", "listed": "list", "withdrawn": "list"}
_MAX_LINKS = 3
_MAX_REASON_CHARACTERS = 300


def tracker_of(finding: Finding) -> TrackerName:
    return "torch-tracker" if finding.owner == "torch" else "tracker"


def when_unfiled(claim: Claim, now: Situation) -> PlanStep:
    finding, audit = claim.finding, now.audit
    tracker = now.board.tracker(tracker_of(finding))
    members = member_ids(finding)
    old = next((row for row in tracker.state.rows if (row.id, row.members) == (finding.id, members)), None)
    history = after_sighting(old.history if old else {}, finding, audit, now.filing.lane_days)
    match = now.matches[finding.id]
    if claim.doubt and match.kind != "duplicate":
        match = claim.doubt
    status, reason = _standing(finding, match, history, now)
    references = tuple(issue.reference for issue in match.issues)
    row = Row(
        id=finding.id,
        members=members,
        kind=finding.kind,
        title=now.title(finding),
        gist=gist_of(finding),
        rank=rank(finding),
        status=status or "held",
        reason=reason[:_MAX_REASON_CHARACTERS],
        accepted=finding.id in audit.accepted,
        issues=references[:_MAX_LINKS],
        history=history,
        searched=old.searched if old else None,
        cause=cause_after(old.cause if old else None, finding),
    )
    if finding.id in now.board.known.searched:
        finished = audit.stamp.started if now.board.known.searched[finding.id] else None
        row = replace(row, searched=max(moment(row.searched), moment(finished)))
    if old and old.history == history:  # Nothing is new, so another lane's figure stays.
        row = replace(row, title=old.title, gist=old.gist if old.gist.place else row.gist, rank=old.rank)
    if (
        old
        and not (old.accepted or row.accepted)
        and match.kind == "unchecked"
        and (old.status in ("linked", "withdrawn") or finding.owner == "torch")
    ):
        # A search that failed does not undo one that worked.
        status, reason, references = old.status, old.reason, old.issues
        row = replace(row, status=status, reason=reason, issues=references)

    ticked = markers.box_marker(finding.id, files=True) in tracker.ticks
    if status and not (status == "held" and ticked):
        return PlanStep(
            Decision(finding.id, match.kind, references, _ACTIONS[status], reason), row.rank, row=row
        )
    whole = replace(finding, subjects=history[audit.lane_of(finding)].subjects, cause=row.cause)
    state = first_state(whole, now.title(whole), history, audit)
    if ticked:
        state, reason = replace(state, filed_by=None), "a person ticked its box in the tracker"
    change = Change(action="create", issue=None, state=state, evidence=whole)
    return PlanStep(Decision(finding.id, match.kind, references, "create", reason), row.rank, change, row)


def _standing(
    finding: Finding, match: Match, history: History, now: Situation
) -> tuple[RowStatus | None, str]:
    """Return why the finding is not filed, or no status if nothing stands in the way."""
    unwanted = now.audit.why_unwanted(finding, now.filing)
    if finding.id in now.audit.accepted:
        return "listed", unwanted
    status, reason = _by_match(finding, match, now.audit.stamp)
    if status in ("linked", "withdrawn"):
        return status, reason
    doubt = f"; {reason}" if match.issues else ""
    if finding.owner == "torch":
        return "listed", reason if status else "no report of it was found"
    if finding.minor:
        return "listed", f"too weak for an issue of its own{doubt}"
    if unwanted:
        return "listed", unwanted + doubt
    if finding.predicted and not now.filing.predicted:
        return "listed", f"not filed, since `filing.predicted` is off{doubt}"
    # A findings file is taken as it is.
    if not status and finding.rests_on_timing and now.audit.sweep and not is_timed_twice(history):
        return "held", "it rests on timing, so it waits for a second sweep"
    if not status and (unpopular := why_held(finding.kind, now)):
        return "held", unpopular
    return status, reason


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
