"""Which of the bot's issues a finding belongs to."""

from dataclasses import dataclass

from msgspec.structs import replace

from auditbot.records.findings import Finding
from auditbot.records.issues import Match
from auditbot.triage.audit import Audit, error_gist
from auditbot.triage.board import Board, Filed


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
    claim = _claim(finding, issues)
    filed, journal = claim.filed, audit.journal
    if filed and filed.status == "open" and journal and any(map(journal.left_out, filed.state.subjects)):
        reason = "its culprit may have been renamed, but not all ops of that issue ran"
        return Claim(claim.finding, None, Match("possible", (filed.issue,), reason))
    return claim


def _is_renamed(filed: Filed, finding: Finding) -> bool:
    state = filed.state
    same_problem = (state.kind, state.error) == (finding.kind, error_gist(finding.error))
    overlap = state.subjects & {*finding.subjects, *finding.aliases}
    return finding.owner == "library" and same_problem and bool(overlap)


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
