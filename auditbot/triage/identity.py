"""Which of the bot's issues a finding belongs to, and which findings share one.

A finding whose culprit was renamed has a new id. It adopts an issue whose own id is no longer found,
if `Cause.likeness` calls the two alike. In any doubt it is held, since a second issue, or a bug hidden
in an old one, is worse than a wait.

Siblings are findings that one change mends. They keep their ids, and their issue remembers all of them.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from msgspec.structs import asdict, replace

from auditbot.records.base import error_gist
from auditbot.records.cases import Setting
from auditbot.records.causes import Cause, Likeness, namesakes
from auditbot.records.findings import Finding, Group, joined, member_ids
from auditbot.records.issues import Issue, Match
from auditbot.records.measurements import is_about_nan
from auditbot.records.state import IssueState
from auditbot.runs.order import ranked, real_device
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Filed, Situation

_DIMENSIONS = re.compile(r"_?[23]d", re.IGNORECASE)
# In characters. Shorter lines are alike by chance: in one file, and anywhere in the library.
_MIN_LINE, _MIN_COPIED_LINE = 20, 50
_MIN_SIMILARITY = 0.6  # difflib's own bar for a close match


@dataclass(frozen=True)
class Claim:
    """A finding with its issue, if it has one."""

    finding: Finding  # without the subjects that were withdrawn, unless all of them were
    filed: Filed | None = None
    doubt: Match | None = None  # why it may belong to one of the bot's issues after all


def claim_issues(now: Situation) -> list[Claim]:
    # An orphan is an issue whose own id is not in this audit. Each can be adopted once.
    orphans = [filed for filed in now.board.filed if filed.state.id not in now.findings]
    claims = []
    for finding in now.audit.findings:
        issues = [filed for filed in now.board.filed if filed.state.id == finding.id]
        issues += [filed for filed in orphans if finding.id in filed.state.former_ids]
        claim = _claim(finding, issues, now) if issues else _adopt(finding, orphans, now)
        if claim.filed and claim.filed.status != "withdrawn":
            orphans = [filed for filed in orphans if filed is not claim.filed]
        claims.append(claim)
    with_issue = [(claim.finding, claim.filed) for claim in claims if claim.filed]
    return [_held_if_same_attribute(claim, with_issue) for claim in claims]


def _claim(finding: Finding, issues: list[Filed], now: Situation) -> Claim:
    """Choose among a finding's issues. A person withdraws an issue only for the ops that it lists."""
    withdrawn = [filed for filed in issues if filed.status == "withdrawn"]
    live = next((filed for filed in issues if filed.status != "withdrawn"), None)
    covered = now.names_now(op for filed in withdrawn for op in filed.state.subjects)
    # If an open issue lists the same ops as a withdrawn one, people chose to keep the open one.
    if not withdrawn or (live and live.status == "open" and live.state.subjects & covered):
        return Claim(finding, live)
    if not (left := tuple(op for op in finding.subjects if op not in covered)):
        return Claim(finding, withdrawn[0])
    sightings = tuple(sighting for sighting in finding.sightings if sighting.op in left)
    doubt = Match("possible", tuple(filed.issue for filed in withdrawn), "it was withdrawn for other ops")
    return Claim(replace(finding, subjects=left, sightings=sightings), live, doubt)


def _held_if_same_attribute(claim: Claim, with_issue: list[tuple[Finding, Filed]]) -> Claim:
    """Hold a new finding that the fix of a filed one would mend too."""
    issues = tuple(filed.issue for other, filed in with_issue if _share_an_attribute(claim.finding, other))
    if claim.filed or claim.doubt or not issues:
        return claim
    return Claim(claim.finding, None, Match("possible", issues, "that issue is about the same attribute"))


def _likeness(state: IssueState, ops: set[str], finding: Finding) -> Likeness:
    """Compare a finding with what an issue stored about these ops. Without ops nothing connects them."""
    stored = dataclasses.replace(state.as_cause, culprit=state.culprit, ops=frozenset(ops))
    return stored.likeness(Cause.of_finding(finding)) if ops and finding.subjects else Likeness.OTHER


def _adopt(finding: Finding, orphans: list[Filed], now: Situation) -> Claim:
    """Look for the issue that a finding had before its culprit was renamed or moved."""
    row, lane = now.board.tracker("tracker").row(finding.id), now.audit.lane_of(finding)
    issues, doubts = [], {}
    for filed in orphans:
        state, ops = filed.state, now.names_now(filed.state.subjects)
        likeness, is_withdrawn = _likeness(state, ops, finding), filed.status == "withdrawn"
        if likeness and filed.status == "closed" and not ops.issuperset(finding.subjects):
            if not now.board.was_seen_fixed(filed):
                doubts[filed.issue] = "that issue was closed as fixed, for fewer ops"
        elif likeness == Likeness.POSSIBLE:
            # Each device and each torch words an error in its own way, and an issue keeps one wording.
            has_moved = filed.status == "open" and real_device(lane) == real_device(state.shown.lane)
            if is_withdrawn or ((has_moved or lane in state.history) and lane != state.shown.lane):
                doubts[filed.issue] = "that issue gives another error"
        # A finding that the tracker already lists was seen beside the issue, so it is another one.
        elif likeness and (row is None or filed.issue.reference in row.issues or is_withdrawn):
            issues.append(filed)
    if not issues:
        return Claim(finding, None, _doubt(finding, doubts, now))
    claim, coverage = _claim(finding, issues, now), now.audit.coverage
    own = claim.filed
    if own and own.status == "open" and coverage and any(map(coverage.left_out, own.state.subjects)):
        return Claim(claim.finding, None, _doubt(finding, {own.issue: "not all ops of that issue ran"}, now))
    return claim


def _doubt(finding: Finding, doubts: dict[Issue, str], now: Situation) -> Match | None:
    """Return why a finding that adopts no issue may have had one all the same."""
    taken = {*TRACKER_NAMES, *map(markers.finding_key, now.findings)}
    for key, issue in now.board.unreadable.items():
        if key not in taken and _names_an_op(issue.title, finding):
            doubts[issue] = "the marker of that issue cannot be read"
    if doubts:
        reason = f"its culprit may have been renamed, but {next(iter(doubts.values()))}"
        return Match("possible", tuple(doubts), reason)
    reason = _why_deleted(finding, now)
    return Match("possible", (), reason) if reason else None


def _why_deleted(finding: Finding, now: Situation) -> str:
    """Return why a deleted or transferred issue may have had this finding, or nothing."""
    unrecorded = "an issue was deleted or moved, and the tracker's record of it is lost"
    for row in now.board.deleted:
        is_alike = row.as_cause.likeness(Cause.of_finding(finding))
        ops = " ".join(row.ops) or row.title  # The first release stored only the title.
        if row.id == finding.id or (is_alike and row.id not in now.findings and _names_an_op(ops, finding)):
            filed_as = "it was filed as" if row.id == finding.id else "its ops were in"
            return f"{filed_as} issue {row.number}, which was deleted or moved" if row.number else unrecorded
    return unrecorded if now.board.has_lost_an_issue and finding.owner == "library" else ""


def _names_an_op(text: str, finding: Finding) -> bool:
    ops = (*finding.subjects, *finding.aliases)
    return finding.owner == "library" and any(namesakes(word, ops) for word in re.findall(r"\w+", text))


def with_groups(now: Situation) -> Situation:
    """Return the situation with each group of siblings in the place of its members."""
    now = _replacing(now, list(_filed_groups(now)))
    return _replacing(now, list(_new_groups(now))) if now.audit.sweep else now  # A file is taken as it is.


def _filed_groups(now: Situation) -> Iterator[Group]:
    """An issue keeps its id and its members, also after some are fixed, and after it is deleted."""
    board, tracker = now.board, now.board.tracker("tracker").state
    members = {row.id: row.members for row in tracker.filed if row.members}
    members |= {filed.state.id: filed.state.members for filed in board.filed if filed.state.members}
    has_issue = {filed.state.id for filed in board.filed}
    known = has_issue.union(*members.values(), (row.id for row in tracker.rows))
    left = list(now.audit.findings)
    for group_id, ids in members.items():
        found = [f for f in left if f.id == group_id or (f.id in ids and f.id not in has_issue)]
        for filed in board.filed:
            if filed.state.id == group_id and not board.was_seen_fixed(filed):
                # A new finding in an op that no member shows any more is a member that was renamed.
                ops = now.names_now(filed.state.subjects).difference(*(f.subjects for f in found))
                found += [f for f in left if f.id not in known and _likeness(filed.state, ops, f)]
        if found:
            left = [finding for finding in left if finding not in found]
            yield _group(group_id, found)


def _new_groups(now: Situation) -> Iterator[Group]:
    free = [claim.finding for claim in claim_issues(now) if _may_join_a_group(claim, now)]
    group_rows = {row.id for row in now.board.tracker("tracker").state.rows if row.members}
    for match in ("new", "unchecked"):
        for siblings in sets_of_siblings(f for f in free if now.matches[f.id].kind == match):
            if len(siblings) > 1:  # Its row keeps its id, and so a person's tick.
                yield _group(min(ranked(siblings), key=lambda f: f.id not in group_rows).id, siblings)


def _may_join_a_group(claim: Claim, now: Situation) -> bool:
    """Tell whether a finding would be filed, and has no issue, link or tick of its own."""
    finding, tracker = claim.finding, now.board.tracker("tracker")
    if claim.filed or claim.doubt or member_ids(finding) or now.board.unreadable_issue(finding.id):
        return False
    row = tracker.row(finding.id)
    if row and not row.members and (tracker.asks_to_file(row.id) or row.status in ("linked", "withdrawn")):
        return False
    return now.wants_issue(finding) and not finding.rests_on_timing


def _group(group_id: str, findings: Sequence[Finding]) -> Group:
    def fitness_to_show(finding: Finding) -> tuple[bool, ...]:
        return finding.minor, is_about_nan(finding.error), not (finding.evidence and finding.evidence.fixes)

    members = tuple(sorted(ranked(findings), key=fitness_to_show))
    return Group(**asdict(replace(joined(members), id=group_id)), members=members)


def _replacing(now: Situation, groups: Sequence[Group]) -> Situation:
    if not groups:
        return now
    members = {member_id for group in groups for member_id in member_ids(group)}
    findings = ranked([*groups, *(finding for finding in now.audit.findings if finding.id not in members)])
    accepted = {key: reason for key, reason in now.audit.accepted.items() if key not in members}
    for group in groups:
        if all(member.id in now.audit.accepted for member in group.members):
            accepted[group.id] = now.audit.accepted[group.members[0].id]
    return dataclasses.replace(
        now,
        audit=dataclasses.replace(now.audit, findings=tuple(findings), accepted=accepted),
        matches={**now.matches, **{group.id: now.matches[group.members[0].id] for group in groups}},
    )


def sets_of_siblings(findings: Iterable[Finding]) -> list[list[Finding]]:
    sets: list[list[Finding]] = []
    for finding in findings:
        near = [others for others in sets if any(_are_siblings(finding, other) for other in others)]
        sets = [others for others in sets if others not in near]
        sets.append([*(other for others in near for other in others), finding])
    return sets


def _share_an_attribute(a: Finding, b: Finding) -> bool:
    """Tell whether both come from one attribute that `.to()` leaves behind, wherever they then fail."""
    return bool(_stray_attribute(a)) and _stray_attribute(a) == _stray_attribute(b)


def _are_siblings(a: Finding, b: Finding) -> bool:
    if a.culprit == b.culprit and a.family == b.family == "precision":
        return {a.kind, b.kind} == {"crash", "unsupported-dtype"}  # Each dtype raises in its own words.
    if (a.kind, a.family) != (b.kind, b.family) or not (a.culprit and b.culprit) or a.culprit == b.culprit:
        return False
    if a.kind == "missing-op":
        return _kernel(a) == _kernel(b) != ""
    are_twins = _DIMENSIONS.sub("", a.culprit) == _DIMENSIONS.sub("", b.culprit)
    is_copied = len(_line(a)) >= _MIN_COPIED_LINE and _line(a) == _line(b)
    are_alike = _share_an_attribute(a, b) or _take_the_same_edit(a, b) or _lose_precision_alike(a, b)
    return are_twins or is_copied or are_alike


def _lose_precision_alike(a: Finding, b: Finding) -> bool:
    """Tell whether functions of one subpackage all need autocast off, or all fail in one way in half."""
    ours, theirs = (finding.fault.trouble if finding.fault else None for finding in (a, b))
    if not ours or not theirs or _parts(a)[0].split(".")[:2] != _parts(b)[0].split(".")[:2]:
        return False
    only_autocast = [finding.settings == (Setting.AUTOCAST,) for finding in (a, b)]
    return all(only_autocast) or (not any(only_autocast) and ours.how == theirs.how)


def _take_the_same_edit(a: Finding, b: Finding) -> bool:
    """Tell whether they go wrong alike, in one method of two classes of a file, or in two of one class."""
    (module, owner, method), (other_module, other_owner, other_method) = _parts(a), _parts(b)
    if module != other_module or not (owner and other_owner):
        return False
    if owner != other_owner and method != other_method:
        return False
    if a.kind == "device-placement" and _keeps_a_cpu_tensor(a) and _keeps_a_cpu_tensor(b):
        return True
    are_alike = bool(_line(a)) and SequenceMatcher(None, _line(a), _line(b)).ratio() >= _MIN_SIMILARITY
    return are_alike and error_gist(a.error) == error_gist(b.error)


def _parts(finding: Finding) -> tuple[str, str, str]:
    module, _, function = (finding.culprit or "").partition(":")
    owner, _, method = function.rpartition(".")
    return module, owner, method


def _kernel(finding: Finding) -> str:
    return (finding.aten_op or "").partition(".")[0]


def _line(finding: Finding) -> str:
    fault = finding.fault
    line = fault.culprit.source.strip() if fault and fault.culprit else ""
    return line if len(line) >= _MIN_LINE else ""


def _stray_attribute(finding: Finding) -> tuple[str, str, str | None] | None:
    stray = finding.evidence.stray if finding.evidence else None
    return (finding.kind, stray.frame.function, stray.name) if stray and stray.how == "kept" else None


def _keeps_a_cpu_tensor(finding: Finding) -> bool:
    tensors = finding.fault.tensors if finding.fault else {}
    return any(name.startswith("self.") and device == "cpu" for name, device in tensors.items())
