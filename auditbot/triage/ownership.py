"""Which of the bot's issues a finding belongs to."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from auditbot.records.digests import error_gist
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.runs.audit import Audit
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Board, Filed


@dataclass(frozen=True)
class Claim:
    finding: Finding  # without the subjects that were withdrawn, unless all of them were
    filed: Filed | None = None
    doubt: Match | None = None  # why it may belong to one of the bot's issues after all


def claim_issues(audit: Audit, board: Board) -> list[Claim]:
    present = {finding.id for finding in audit.findings}
    # Those whose own fingerprint is not in this audit. Each can be adopted once.
    orphans = [filed for filed in board.filed if filed.state.id not in present]
    claims = []
    for finding in audit.findings:
        issues = [filed for filed in board.filed if filed.state.id == finding.id]
        issues += [filed for filed in orphans if finding.id in filed.state.former_ids]
        claim = _claim(finding, issues) if issues else _adopt(finding, orphans, audit, board)
        if claim.filed and claim.filed.status != "withdrawn":
            orphans = [filed for filed in orphans if filed is not claim.filed]
        claims.append(claim)
    return claims


def _adopt(finding: Finding, orphans: list[Filed], audit: Audit, board: Board) -> Claim:
    row = next((row for row in board.tracker("tracker").state.rows if row.id == finding.id), None)
    issues = [
        filed
        for filed in orphans
        if _is_renamed(filed, finding)
        # A finding that the tracker already lists was seen beside the issue, so it is another one.
        and (row is None or filed.issue.reference in row.issues or filed.status == "withdrawn")
    ]
    if not issues and (alike := [filed.issue for filed in orphans if _may_be_renamed(filed, finding, audit)]):
        reason = "its culprit may have been renamed, but that issue gives another error"
        return Claim(finding, None, Match("possible", tuple(alike), reason))
    if not issues and (unreadable := _unreadable_about(finding, audit, board)):
        reason = "its culprit may have been renamed, but the marker of that issue cannot be read"
        return Claim(finding, None, Match("possible", unreadable, reason))
    claim = _claim(finding, issues)
    filed, coverage = claim.filed, audit.coverage
    if filed and filed.status == "open" and coverage and any(map(coverage.left_out, filed.state.subjects)):
        reason = "its culprit may have been renamed, but not all ops of that issue ran"
        return Claim(claim.finding, None, Match("possible", (filed.issue,), reason))
    return claim


def _is_renamed(filed: Filed, finding: Finding) -> bool:
    return _is_alike(filed, finding) and filed.state.error == error_gist(finding.error)


def _may_be_renamed(filed: Filed, finding: Finding, audit: Audit) -> bool:
    """Each device and each torch words an error in its own way, and an issue keeps only one wording."""
    state, lane = filed.state, audit.lane_of(finding)
    if not _is_alike(filed, finding) or _is_renamed(filed, finding):
        return False
    return filed.status == "withdrawn" or (lane in state.history and lane != state.shown.lane)


def _unreadable_about(finding: Finding, audit: Audit, board: Board) -> tuple[Issue, ...]:
    """Return the issues with no state and no finding of their own, whose title names one of its ops."""
    taken = {*TRACKER_NAMES, *(markers.finding_key(other.id) for other in audit.findings)}
    names = {op.rpartition(".")[2] for op in (*finding.subjects, *finding.aliases)}
    return tuple(
        issue
        for key, issue in board.unreadable.items()
        if finding.owner == "library"
        and key not in taken
        and names.intersection(re.findall(r"\w+", issue.title))
    )


def _is_alike(filed: Filed, finding: Finding) -> bool:
    overlap = filed.state.subjects & {*finding.subjects, *finding.aliases}
    return finding.owner == "library" and filed.state.kind == finding.kind and bool(overlap)


def _claim(finding: Finding, issues: list[Filed]) -> Claim:
    withdrawn = [filed for filed in issues if filed.status == "withdrawn"]
    live = next((filed for filed in issues if filed.status != "withdrawn"), None)
    if not withdrawn:
        return Claim(finding, live)
    covered = {op for filed in withdrawn for op in filed.state.subjects}
    # An op that moved keeps its old name as an alias.
    moved = {alias.rpartition(".")[2] for alias in covered.intersection(finding.aliases)}
    left = tuple(op for op in finding.subjects if op not in covered and op.rpartition(".")[2] not in moved)
    # An issue that is open beside its withdrawn twin is the one that people kept.
    if live and live.status == "open" and live.state.subjects & covered:
        return Claim(finding, live)
    if not left:
        return Claim(finding, withdrawn[0])
    sightings = tuple(sighting for sighting in finding.sightings if sighting.op in left)
    doubt = Match("possible", tuple(filed.issue for filed in withdrawn), "it was withdrawn for other ops")
    return Claim(replace(finding, subjects=left, sightings=sightings), live, doubt)
