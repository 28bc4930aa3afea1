"""Which of the bot's issues a finding belongs to.

A finding whose culprit was renamed has a new id. It adopts an issue whose own id is gone, if the kind,
the family and the error agree and their ops overlap. In any doubt it is held, since a second issue or
a bug hidden in an old one is worse than a wait.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from auditbot.records.base import error_gist
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.records.state import FiledRow
from auditbot.runs.audit import Audit
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Board, Filed
from auditbot.triage.siblings import share_a_stray_attribute


@dataclass(frozen=True)
class Claim:
    finding: Finding  # without the subjects that were withdrawn, unless all of them were
    filed: Filed | None = None
    doubt: Match | None = None  # why it may belong to one of the bot's issues after all


def claim_issues(audit: Audit, board: Board) -> list[Claim]:
    present = {finding.id for finding in audit.findings}
    # An orphan is an issue whose own fingerprint is not in this audit. Each can be adopted once.
    orphans = [filed for filed in board.filed if filed.state.id not in present]
    claims = []
    for finding in audit.findings:
        issues = [filed for filed in board.filed if filed.state.id == finding.id]
        issues += [filed for filed in orphans if finding.id in filed.state.former_ids]
        claim = _claim(finding, issues) if issues else _adopt(finding, orphans, audit, board)
        if claim.filed and claim.filed.status != "withdrawn":
            orphans = [filed for filed in orphans if filed is not claim.filed]
        claims.append(claim)
    with_issue = [claim for claim in claims if claim.filed]
    return [_held_if_same_cause(claim, with_issue) for claim in claims]


def short_names(ops: Iterable[str]) -> set[str]:
    return {op.rpartition(".")[2] for op in ops}


def _held_if_same_cause(claim: Claim, with_issue: list[Claim]) -> Claim:
    """Hold a new finding that the fix of a filed one would mend too."""
    issues = tuple(
        other.filed.issue
        for other in with_issue
        if other.filed and share_a_stray_attribute(claim.finding, other.finding)
    )
    if claim.filed or claim.doubt or not issues:
        return claim
    return Claim(claim.finding, None, Match("possible", issues, "that issue is about the same attribute"))


def _adopt(finding: Finding, orphans: list[Filed], audit: Audit, board: Board) -> Claim:
    """Look for the issue that a finding had before its culprit was renamed or moved."""
    row = next((row for row in board.tracker("tracker").state.rows if row.id == finding.id), None)
    alike = [
        filed
        for filed in orphans
        if _is_alike(filed, finding) and not (_outgrows(finding, filed) and _was_seen_fixed(filed, board))
    ]
    issues = [
        filed
        for filed in alike
        if _has_same_error(filed, finding) and not _outgrows(finding, filed)
        # A finding that the tracker already lists was seen beside the issue, so it is another one.
        if row is None or filed.issue.reference in row.issues or filed.status == "withdrawn"
    ]
    if not issues:
        return Claim(finding, None, _doubt(finding, alike, audit, board))
    claim = _claim(finding, issues)
    filed, coverage = claim.filed, audit.coverage
    if filed and filed.status == "open" and coverage and any(map(coverage.left_out, filed.state.subjects)):
        reason = "its culprit may have been renamed, but not all ops of that issue ran"
        return Claim(claim.finding, None, Match("possible", (filed.issue,), reason))
    return claim


def _outgrows(finding: Finding, filed: Filed) -> bool:
    """Tell whether a person closed the issue as fixed, and the finding has ops that it never listed."""
    return filed.status == "closed" and not short_names(finding.subjects) <= short_names(filed.state.subjects)


def _was_seen_fixed(filed: Filed, board: Board) -> bool:
    row = board.row_of(filed)
    return row is not None and row.is_fixed and bool(row.last_good)


def _doubt(finding: Finding, alike: list[Filed], audit: Audit, board: Board) -> Match | None:
    """Return why a finding that adopts no issue may have had one all the same."""
    candidates = {
        "that issue was closed as fixed, for fewer ops": [f.issue for f in alike if _outgrows(finding, f)],
        "that issue gives another error": [f.issue for f in alike if _may_be_reworded(f, finding, audit)],
        "the marker of that issue cannot be read": _unreadable_about(finding, audit, board),
    }
    for reason, issues in candidates.items():
        if issues:
            return Match("possible", tuple(issues), f"its culprit may have been renamed, but {reason}")
    if finding.owner == "torch":
        return None
    row = _gone_about(finding, audit, board)
    if row and row.number:
        filed_as = "it was filed as" if row.id == finding.id else "its ops were in"
        return Match("possible", (), f"{filed_as} issue {row.number}, which was deleted or moved")
    if row or board.has_forgotten_for(audit):
        return Match("possible", (), "an issue was deleted or moved, and the tracker's record of it is lost")
    return None


def _may_be_reworded(filed: Filed, finding: Finding, audit: Audit) -> bool:
    """Each device and each torch words an error in its own way, and an issue keeps only one wording."""
    state, lane = filed.state, audit.lane_of(finding)
    in_other_words = filed.status == "withdrawn" or (lane in state.history and lane != state.shown.lane)
    return in_other_words and not _has_same_error(filed, finding)


def _gone_about(finding: Finding, audit: Audit, board: Board) -> FiledRow | None:
    """Return the row of a deleted or transferred issue that had this finding, under any culprit."""
    present, names = {other.id for other in audit.findings}, short_names(finding.subjects + finding.aliases)
    for row in board.gone:
        ops = row.ops or re.findall(r"\w+", row.title)  # The first release stored only the title.
        is_alike = (row.kind, row.family) == (finding.kind, finding.family) and names.intersection(ops)
        if row.id == finding.id or (is_alike and row.id not in present):
            return row
    return None


def _unreadable_about(finding: Finding, audit: Audit, board: Board) -> list[Issue]:
    """Return the issues with no state and no finding of their own, whose title names one of its ops."""
    taken = {*TRACKER_NAMES, *(markers.finding_key(other.id) for other in audit.findings)}
    names = short_names(finding.subjects + finding.aliases)
    return [
        issue
        for key, issue in board.unreadable.items()
        if finding.owner == "library"
        and key not in taken
        and names.intersection(re.findall(r"\w+", issue.title))
    ]


def _is_alike(filed: Filed, finding: Finding) -> bool:
    overlap = filed.state.subjects & {*finding.subjects, *finding.aliases}
    # `crash` is the kind of any error that no rule knows, so a later release may give it a better one.
    is_known_now = filed.state.kind == "crash" and _has_same_error(filed, finding)
    same_sort = (filed.state.kind == finding.kind or is_known_now) and filed.state.family == finding.family
    return finding.owner == "library" and same_sort and bool(overlap)


def _has_same_error(filed: Filed, finding: Finding) -> bool:
    """Compare the errors. Older issues and runs say `DeviceTensor`, the emulator's class, for `Tensor`."""
    stored, found = filed.state.error, error_gist(finding.error)
    return stored.replace("DeviceTensor", "Tensor") == found.replace("DeviceTensor", "Tensor")


def _claim(finding: Finding, issues: list[Filed]) -> Claim:
    withdrawn = [filed for filed in issues if filed.status == "withdrawn"]
    live = next((filed for filed in issues if filed.status != "withdrawn"), None)
    if not withdrawn:
        return Claim(finding, live)
    covered = {op for filed in withdrawn for op in filed.state.subjects}
    # An op that moved keeps its old name as an alias.
    moved = short_names(covered.intersection(finding.aliases))
    left = tuple(op for op in finding.subjects if op not in covered and op.rpartition(".")[2] not in moved)
    # An issue that is open beside its withdrawn twin is the one that people kept.
    if live and live.status == "open" and live.state.subjects & covered:
        return Claim(finding, live)
    if not left:
        return Claim(finding, withdrawn[0])
    sightings = tuple(sighting for sighting in finding.sightings if sighting.op in left)
    doubt = Match("possible", tuple(filed.issue for filed in withdrawn), "it was withdrawn for other ops")
    return Claim(replace(finding, subjects=left, sightings=sightings), live, doubt)
