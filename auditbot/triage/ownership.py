"""Which of the bot's issues a finding belongs to."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from auditbot.records.findings import Finding
from auditbot.triage.audit import Audit, error_gist
from auditbot.triage.board import Board, Filed


@dataclass
class Claim:
    finding: Finding  # without the subjects that were withdrawn, unless all of them were
    filed: Filed | None = None
    withdrawn_in: list[Filed] = field(default_factory=list)


def claim_issues(audit: Audit, board: Board) -> list[Claim]:
    present = {finding.id for finding in audit.findings}
    # Those whose own fingerprint is gone. Each can be adopted once.
    orphans = [filed for filed in board.filed if filed.state.id not in present]
    # A finding that the tracker lists was seen beside them, so it is none of them under a new name.
    listed = {row.id for row in board.tracker("tracker").state.rows}
    claims = []
    for finding in audit.findings:
        issues = [filed for filed in board.filed if filed.state.id == finding.id]
        issues += [filed for filed in orphans if finding.id in filed.state.former_ids]
        if not issues:
            issues = [
                filed
                for filed in orphans
                if _is_renamed(filed, finding) and (finding.id not in listed or filed.status == "withdrawn")
            ]
        claim = _claim(finding, issues)
        if claim.filed and claim.filed.status != "withdrawn":
            orphans = [filed for filed in orphans if filed is not claim.filed]
        claims.append(claim)
    return claims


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
    return Claim(replace(finding, subjects=left, sightings=sightings), live, withdrawn)
