"""The one function that decides. A dry run prints its plan; a real run sends the same plan."""

from collections.abc import Iterator

from msgspec.structs import replace

from auditbot.records.findings import member_ids
from auditbot.records.issues import Decision, Plan, TrackerChange
from auditbot.runs.audit import broken_runner
from auditbot.runs.order import is_superseded, rank
from auditbot.triage.board import TRACKER_NAMES, Situation
from auditbot.triage.history import is_abandoned
from auditbot.triage.identity import claim_issues, with_groups
from auditbot.triage.lifecycle import PlanStep, when_absent, when_seen, when_unfiled
from auditbot.triage.trackers import tracker_state

_TOO_MANY_WRITES = "over the limit of writes a run, so it waits"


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
                tracker_state(name, steps, now),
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
        state = tracker_state("torch-tracker", steps, now)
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
            not is_abandoned(written.get(filed.issue.number, filed.state).history, now)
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
        writes_left -= step.change.writes if step.change else 0
        kept.append(step if writes_left >= 0 else _put_off(step, _TOO_MANY_WRITES))
    return kept


def _put_off(step: PlanStep, reason: str, *, hold: bool = True) -> PlanStep:
    if step.change is None:
        return step
    decision = replace(step.decision, action="hold" if step.row and hold else "none", reason=reason)
    return PlanStep(decision, step.rank, row=step.row and replace(step.row, status="held", reason=reason))
