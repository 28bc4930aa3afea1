"""Which findings are new or fixed between two runs, and which only seem so."""

from collections.abc import Sequence
from dataclasses import dataclass

from auditbot.errors import InputError
from auditbot.records.comparison import ComparisonFile, TimeChange
from auditbot.records.digests import error_gist
from auditbot.records.findings import Finding
from auditbot.records.runs import Run, Sweep
from auditbot.records.state import LaneHistory, Stamp
from auditbot.runs.coverage import Coverage
from auditbot.runs.ranking import ranked
from auditbot.runs.time_changes import Times, compare_times

_MOVED = "its culprit moved, and the other run shows the same problem in these ops"
_WITHIN_NOISE = "it rests on times, and they show no change beyond noise"


@dataclass(frozen=True)
class Undecided:
    finding: Finding
    seen_in: str  # "old" or "new"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    old_run: Run
    new_run: Run
    new: tuple[Finding, ...]  # by rank
    fixed: tuple[Finding, ...]
    unknown: tuple[Undecided, ...]
    unchanged: int  # findings in both runs
    times: Times

    @property
    def is_worse(self) -> bool:
        return bool(self.new or self.times.slower)

    def as_file(self) -> ComparisonFile:
        return ComparisonFile(
            new=tuple(finding.id for finding in self.new),
            fixed=tuple(finding.id for finding in self.fixed),
            unknown={row.finding.id: row.reason for row in self.unknown},
            slower=self.times.slower,
            faster=self.times.faster,
            timed_ops=self.times.ops,
            times_not_compared=self.times.not_compared,
        )


def compare_sweeps(old: Sweep, new: Sweep) -> Comparison:
    then, now = old.run.environment, new.run.environment
    if then.library != now.library:
        raise InputError(
            f"The old run audits {then.library} and the new one {now.library}. Give two runs of one library."
        )
    times = compare_times(old, new)
    gone, appeared = _only_in(old, but_not=new), _only_in(new, but_not=old)
    if then.device == now.device:
        doubts = doubts_about_fixed(gone, appeared, new, times.faster)
        doubts |= doubts_about_new(appeared, gone, old, times.slower)
    else:
        reason = f"the runs are on different devices, {then.device} and {now.device}"
        doubts = {finding.id: reason for finding in (*gone, *appeared)}
    sides = (("new", appeared), ("old", gone))
    return Comparison(
        old_run=old.run,
        new_run=new.run,
        new=tuple(finding for finding in appeared if finding.id not in doubts),
        fixed=tuple(finding for finding in gone if finding.id not in doubts),
        unknown=tuple(
            Undecided(f, side, doubts[f.id]) for side, only in sides for f in only if f.id in doubts
        ),
        unchanged=len(new.findings) - len(appeared),
        times=times,
    )


def _only_in(sweep: Sweep, *, but_not: Sweep) -> list[Finding]:
    others = {finding.id for finding in but_not.findings}
    return ranked(finding for finding in sweep.findings if finding.id not in others)


def doubts_about_fixed(
    gone: Sequence[Finding], appeared: Sequence[Finding], new: Sweep, faster: Sequence[TimeChange]
) -> dict[str, str]:
    """Return, by id, why a finding that the new run lacks cannot be called fixed."""
    coverage = Coverage(new)
    still_found = {(finding.kind, op) for finding in new.findings for op in finding.subjects}

    def doubt(finding: Finding) -> str | None:
        lane = LaneHistory(seen=Stamp(""), subjects=finding.subjects, sightings=finding.sightings)
        if _has_twin(finding, appeared):
            return _MOVED
        if coverage.passes(finding.kind, lane):
            return _WITHIN_NOISE if _may_be_noise(finding, faster) else None
        ops = coverage.in_doubt(finding.kind, lane)
        if not ops:
            return "its ops are no longer public"
        if left_out := next(filter(coverage.left_out, ops), None):
            return f"`{left_out}` did not run in the new run"
        if (finding.kind, ops[0]) in still_found:
            return f"`{ops[0]}` still has a finding of this kind"
        return f"`{ops[0]}` did not run clean in the case that showed it"

    return {finding.id: reason for finding in gone if (reason := doubt(finding))}


def doubts_about_new(
    appeared: Sequence[Finding], gone: Sequence[Finding], old: Sweep, slower: Sequence[TimeChange]
) -> dict[str, str]:
    """Return, by id, why a finding that the old run lacks may have been there all along."""
    coverage = Coverage(old)
    # A symptom whose confirmation was cut short never became a finding.
    unconfirmed = {(m.op, m.step) for m in old.measurements if m.confirms and m.outcome == "unknown"}

    def ran_before(finding: Finding) -> bool:
        lines = [m for sighting in finding.sightings for m in coverage.repeats_of(sighting)]
        if not finding.sightings:
            lines = [m for m in old.measurements if m.case and m.op in (*finding.subjects, *finding.aliases)]
        return any(m.outcome != "unknown" and (m.op, m.step) not in unconfirmed for m in lines)

    def doubt(finding: Finding) -> str | None:
        if _has_twin(finding, gone):
            return _MOVED
        if finding.subjects and all(map(coverage.is_removed, finding.subjects)):
            return None  # The old version did not have these ops.
        replayed = (coverage.ran_clean(finding.kind, s) for s in finding.sightings if s.step == "replay")
        if not ran_before(finding) and not any(replayed):
            return "the old run did not run the cases that show it"
        return _WITHIN_NOISE if _may_be_noise(finding, slower) else None

    return {finding.id: reason for finding in appeared if (reason := doubt(finding))}


def _has_twin(finding: Finding, others: Sequence[Finding]) -> bool:
    problem = (finding.kind, finding.owner, finding.family, error_gist(finding.error))
    names = {*finding.subjects, *finding.aliases}
    return any(
        (other.kind, other.owner, other.family, error_gist(other.error)) == problem
        and not names.isdisjoint((*other.subjects, *other.aliases))
        for other in others
    )


def _may_be_noise(finding: Finding, changes: Sequence[TimeChange]) -> bool:
    """An op near the threshold crosses it in one sweep and not in the next."""
    # Times only raise the rank of the other kinds; their counts make them findings.
    return finding.kind == "slow-path" and not any(change.op in finding.subjects for change in changes)
