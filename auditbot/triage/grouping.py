"""Gives siblings one issue. Their findings keep their ids, and the issue remembers all of them."""

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from auditbot.records.findings import Finding, Group, member_ids
from auditbot.runs.order import ranked
from auditbot.triage import markers
from auditbot.triage.board import Filed, Situation
from auditbot.triage.ownership import Claim, claim_issues
from auditbot.triage.siblings import sets_of_siblings


def with_groups(now: Situation) -> Situation:
    """Return the situation with each group in the place of its members."""
    now = _replacing(now, list(_filed_groups(now)))
    return _replacing(now, list(_new_groups(now))) if now.audit.sweep else now  # A file is taken as it is.


def _filed_groups(now: Situation) -> Iterator[Group]:
    """An issue keeps its id and its members, also after some are fixed, and after it is deleted."""
    board = now.board
    members = {row.id: row.members for row in board.remembered if row.members}
    members |= {filed.state.id: filed.state.members for filed in board.filed if filed.state.members}
    has_issue = {filed.state.id for filed in board.filed}
    known = has_issue.union(*members.values(), (row.id for row in board.tracker("tracker").state.rows))
    left = list(now.audit.findings)
    for group_id, ids in members.items():
        found = [f for f in left if f.id == group_id or (f.id in ids and f.id not in has_issue)]
        for filed in (filed for filed in board.filed if filed.state.id == group_id):
            found += _renamed(filed, found, [f for f in left if f.id not in known and f not in found], now)
        if found:
            left = [finding for finding in left if finding not in found]
            yield _group(group_id, found)


def _renamed(filed: Filed, found: list[Finding], strangers: list[Finding], now: Situation) -> list[Finding]:
    """Return the new findings in ops that the issue lists, and that none of its members shows any more."""
    row, state = now.board.row_of(filed), filed.state
    if row and row.is_fixed and row.last_good:
        return []
    ops = state.subjects.difference(*(finding.subjects for finding in found))
    alike = (f for f in strangers if (f.owner, f.kind, f.family) == ("library", state.kind, state.family))
    return [finding for finding in alike if ops.intersection((*finding.subjects, *finding.aliases))]


def _new_groups(now: Situation) -> Iterator[Group]:
    free = [claim.finding for claim in claim_issues(now.audit, now.board) if _is_free(claim, now)]
    group_rows = {row.id for row in now.board.tracker("tracker").state.rows if row.members}
    for match in ("new", "unchecked"):
        for siblings in sets_of_siblings(f for f in free if now.matches[f.id].kind == match):
            if len(siblings) > 1:  # Its row keeps its id, and so a person's tick.
                yield _group(min(ranked(siblings), key=lambda f: f.id not in group_rows).id, siblings)


def _is_free(claim: Claim, now: Situation) -> bool:
    """Tell whether a finding would be filed by itself, and has no story of its own yet."""
    finding, tracker = claim.finding, now.board.tracker("tracker")
    if claim.filed or claim.doubt or member_ids(finding):
        return False
    if markers.finding_key(finding.id) in now.board.unreadable:
        return False
    row = next((row for row in tracker.state.rows if row.id == finding.id and not row.members), None)
    is_ticked = markers.box_marker(finding.id, files=True) in tracker.ticks
    if row and (is_ticked or row.status in ("linked", "withdrawn")):
        return False
    is_wanted = finding.merits_issue and not now.audit.why_unwanted(finding, now.filing)
    return is_wanted and not finding.rests_on_timing


def _group(group_id: str, findings: Sequence[Finding]) -> Group:
    members = sorted(ranked(findings), key=lambda f: (f.minor, not (f.evidence and f.evidence.fixes)))
    return replace(
        Group(**asdict(members[0]), members=tuple(members)),
        id=group_id,
        subjects=tuple(sorted({op for member in members for op in member.subjects})),
        aliases=tuple(sorted({alias for member in members for alias in member.aliases})),
        sightings=tuple(sorted({sighting for member in members for sighting in member.sightings})),
        settings=tuple(dict.fromkeys(setting for member in members for setting in member.settings)),
        cause=next((member.cause for member in members if member.cause), None),
    )


def _replacing(now: Situation, groups: Sequence[Group]) -> Situation:
    if not groups:
        return now
    gone = {member_id for group in groups for member_id in member_ids(group)}
    findings = ranked([*groups, *(finding for finding in now.audit.findings if finding.id not in gone)])
    accepted = {key: reason for key, reason in now.audit.accepted.items() if key not in gone}
    for group in groups:
        if all(member.id in now.audit.accepted for member in group.members):
            accepted[group.id] = now.audit.accepted[group.members[0].id]
    return dataclasses.replace(
        now,
        audit=dataclasses.replace(now.audit, findings=tuple(findings), accepted=accepted),
        matches={**now.matches, **{group.id: now.matches[group.members[0].id] for group in groups}},
    )
