"""Whether a finding that only one of two runs shows is really new, or really fixed."""

from collections.abc import Sequence

from auditbot.records.comparison import TimeChange
from auditbot.records.digests import error_gist
from auditbot.records.findings import Finding
from auditbot.records.folder import Sweep
from auditbot.records.state import LaneHistory, Stamp
from auditbot.triage.passing import Journal

_MOVED = "its culprit moved, and the other run shows the same problem in these ops"
_WITHIN_NOISE = "it rests on times, and they show no change beyond noise"


def doubts_about_fixed(
    gone: Sequence[Finding], appeared: Sequence[Finding], new: Sweep, faster: Sequence[TimeChange]
) -> dict[str, str]:
    """Return, by id, why a finding that the new run lacks cannot be called fixed."""
    journal = Journal(new)
    still_found = {(finding.kind, op) for finding in new.findings for op in finding.subjects}

    def doubt(finding: Finding) -> str | None:
        lane = LaneHistory(seen=Stamp(""), subjects=finding.subjects, sightings=finding.sightings)
        if _has_twin(finding, appeared):
            return _MOVED
        if journal.passes(finding.kind, lane):
            return _WITHIN_NOISE if _may_be_noise(finding, faster) else None
        ops = journal.in_doubt(finding.kind, lane)
        if not ops:
            return "its ops are no longer public"
        if left_out := next(filter(journal.left_out, ops), None):
            return f"`{left_out}` did not run in the new run"
        if (finding.kind, ops[0]) in still_found:
            return f"`{ops[0]}` still has a finding of this kind"
        return f"`{ops[0]}` did not run clean in the case that showed it"

    return {finding.id: reason for finding in gone if (reason := doubt(finding))}


def doubts_about_new(
    appeared: Sequence[Finding], gone: Sequence[Finding], old: Sweep, slower: Sequence[TimeChange]
) -> dict[str, str]:
    """Return, by id, why a finding that the old run lacks may have been there all along."""
    journal = Journal(old)
    # A symptom whose confirmation was cut short never became a finding.
    unconfirmed = {(m.op, m.step) for m in old.measurements if m.confirms and m.outcome == "unknown"}
    ran: set[tuple[str, ...]] = {
        (m.op, m.step, m.case.placement, m.case.shape)
        for m in old.measurements
        if m.case and m.outcome != "unknown" and (m.op, m.step) not in unconfirmed
    }

    def doubt(finding: Finding) -> str | None:
        if _has_twin(finding, gone):
            return _MOVED
        if finding.subjects and all(map(journal.is_removed, finding.subjects)):
            return None  # The old version did not have these ops.
        replayed = (journal.ran_clean(finding.kind, s) for s in finding.sightings if s.step == "replay")
        if not _ran_before(finding, ran) and not any(replayed):
            return "the old run did not run the cases that show it"
        return _WITHIN_NOISE if _may_be_noise(finding, slower) else None

    return {finding.id: reason for finding in appeared if (reason := doubt(finding))}


def _ran_before(finding: Finding, ran: set[tuple[str, ...]]) -> bool:
    names = {*finding.subjects, *finding.aliases}
    wanted = {(s.step, s.placement, s.shape) for s in finding.sightings}
    return any(case[0] in names and (not wanted or case[1:] in wanted) for case in ran)


def _has_twin(finding: Finding, others: Sequence[Finding]) -> bool:
    problem = (finding.kind, finding.owner, error_gist(finding.error))
    names = {*finding.subjects, *finding.aliases}
    return any(
        (other.kind, other.owner, error_gist(other.error)) == problem
        and not names.isdisjoint((*other.subjects, *other.aliases))
        for other in others
    )


def _may_be_noise(finding: Finding, changes: Sequence[TimeChange]) -> bool:
    """An op near the threshold crosses it in one sweep and not in the next."""
    # Times only raise the rank of the other kinds; their counts make them findings.
    return finding.kind == "slow-path" and not any(change.op in finding.subjects for change in changes)
