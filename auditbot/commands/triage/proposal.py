"""A plan with all of its text, so that a broken template stops a run before its first write."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.records.issues import Match
from auditbot.records.plan import Plan, TrackerChange, TrackerName, Write
from auditbot.records.state import IssueState
from auditbot.render.drafts import render_drafts
from auditbot.render.issues import NoRoom, Renderer, is_unchanged
from auditbot.render.templates import Templates
from auditbot.render.wording import short_name
from auditbot.runs.audit import Audit
from auditbot.triage.board import TRACKER_NAMES, Known, Situation, match_findings, read_board
from auditbot.triage.matching import Matcher
from auditbot.triage.planner import plan


@dataclass
class Proposal:
    renderer: Renderer
    plan: Plan
    matches: dict[str, Match]
    drafts: dict[str, str]
    names: dict[str, str]  # finding id: a few words for the terminal
    warnings: list[str]
    writes: list[Write] = field(default_factory=list)
    trackers: dict[TrackerName, TrackerChange] = field(default_factory=dict)  # those to send
    tracker_writes: list[Write] = field(default_factory=list)  # their text, less the new issues' numbers


def propose(
    audit: Audit,
    known: Known,
    templates: Templates,
    config: Config,
    repository: str | None,
    settled: Mapping[str, Match] | None = None,
) -> Proposal:
    """`settled` has the matches that are given, by finding id. The other findings are matched here."""
    renderer = Renderer(templates, config.filing, audit, repository)
    board = read_board(
        known,
        repository=repository,
        logins=config.github.logins,
        tracker_titles={renderer.tracker_title(name): name for name in TRACKER_NAMES},
    )
    matches = dict(settled or {})
    unmatched = [finding for finding in audit.findings if finding.id not in matches]
    matches |= match_findings(unmatched, Matcher(board.others, config, audit.library), known)
    decided = plan(Situation(audit, board, matches, renderer.title, config.filing))

    names = {filed.state.id: _name(filed.state) for filed in board.filed}
    names |= {finding.id: f"{finding.kind} {short_name(finding)}" for finding in audit.findings}
    warnings = [*known.warnings, *decided.problems, *audit.notes]
    if audit.run and audit.run.options.shard:
        warnings += audit.run.notes
    drafts = render_drafts(renderer, decided, matches)
    proposal = Proposal(renderer, decided, matches, drafts, names, warnings)
    for change in decided.changes:
        try:
            proposal.writes.append(renderer.write(change, matches))
        except NoRoom as problem:
            _give_up(proposal, change.state.id, str(problem))
    for tracker in (tracker for tracker in decided.trackers if tracker.send):
        try:
            write = renderer.tracker(tracker.name, tracker.state, tracker.issue)
        except NoRoom as problem:
            warnings.append(str(problem))
        else:
            if not is_unchanged(write):
                proposal.trackers[tracker.name] = tracker
                proposal.tracker_writes.append(write)
    return proposal


def _give_up(proposal: Proposal, finding_id: str, reason: str) -> None:
    decisions = tuple(
        replace(decision, action="none", reason=reason) if decision.finding == finding_id else decision
        for decision in proposal.plan.decisions
    )
    proposal.plan = replace(proposal.plan, decisions=decisions)
    proposal.warnings.append(reason)


def _name(state: IssueState) -> str:
    op = min(sorted(state.subjects), key=len, default=state.id)
    return f"{state.kind} {op.rpartition('.')[2]}"
