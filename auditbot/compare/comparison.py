"""Puts the changes in findings and in times together."""

from dataclasses import dataclass

from auditbot.compare.findings import doubts_about_fixed, doubts_about_new
from auditbot.compare.times import Times, compare_times
from auditbot.errors import InputError
from auditbot.records.comparison import ComparisonFile
from auditbot.records.findings import Finding
from auditbot.records.folder import Sweep
from auditbot.records.runs import Run
from auditbot.triage.ranking import ranked


@dataclass(frozen=True)
class Unknown:
    finding: Finding
    seen_in: str  # "old" or "new"
    reason: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    old_run: Run
    new_run: Run
    new: tuple[Finding, ...]  # by rank
    fixed: tuple[Finding, ...]
    unknown: tuple[Unknown, ...]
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
        unknown=tuple(Unknown(f, side, doubts[f.id]) for side, only in sides for f in only if f.id in doubts),
        unchanged=len(new.findings) - len(appeared),
        times=times,
    )


def _only_in(sweep: Sweep, *, but_not: Sweep) -> list[Finding]:
    others = {finding.id for finding in but_not.findings}
    return ranked(finding for finding in sweep.findings if finding.id not in others)
