"""`auditbot compare`: which findings are new or fixed, and which ops changed in speed.

The samples of one case are taken within a second, so their spread says little about the drift
between runs, and a test of significance would find changes everywhere. A change in time must
clear a fixed bar instead.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

from msgspec.structs import asdict, replace

from auditbot.config import Config
from auditbot.config.schema import Accepted
from auditbot.errors import InputError
from auditbot.records.base import FORMAT, Record
from auditbot.records.cases import NO_CALL, NO_FORM, Case
from auditbot.records.causes import Cause, Likeness, name_now
from auditbot.records.findings import Finding, Sighting
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Counts
from auditbot.records.runs import Environment, Run, Sweep
from auditbot.records.verdicts import PASS, Reason
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import accepted_reasons, read_merged
from auditbot.runs.coverage import Coverage
from auditbot.runs.order import ranked
from auditbot.terminal import say

_MIN_SAMPLES = 3
_MIN_CHANGE_S = 1e-3  # Shorter calls double and halve by themselves.
_BAR = 2.0  # the factor by which a time must grow, if two cases of the op show it
_BAR_ALONE = 5.0  # the factor for one case alone, since a stall can last for all its samples
# Counts do not drift, so a time that moves with them needs less of a margin.
_BAR_WITH_MORE_WORK = 1.3
_HARDWARE = ("model", "processor", "memory_bytes")


class TimeChange(Record, kw_only=True):
    """The case of one op whose time on the device changed most."""

    op: str
    placement: str
    shape: str
    old_s: float  # the median time; new_s likewise
    new_s: float
    old_launches: int  # launches and syncs; new_launches likewise
    new_launches: int

    @property
    def factor(self) -> float:
        return max(self.old_s, self.new_s) / min(self.old_s, self.new_s)


class TimeChanges(Record, kw_only=True):
    slower: tuple[TimeChange, ...] = ()  # the largest change first
    faster: tuple[TimeChange, ...] = ()
    timed_ops: int = 0  # how many ops have a case that both runs timed
    times_not_compared: str | None = None  # the reason, if no times were compared


class ComparisonFile(TimeChanges, kw_only=True):
    format: int = FORMAT
    new: tuple[str, ...]  # finding ids, by rank
    fixed: tuple[str, ...]
    unknown: dict[str, str]  # by id, why a finding that only one run has is neither new nor fixed


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    old_run: Run
    new_run: Run
    new: tuple[Finding, ...]  # by rank
    fixed: tuple[Finding, ...]
    # The other findings that only one run has, each with that run ("old" or "new") and the reason.
    unknown: tuple[tuple[Finding, str, str], ...]
    unchanged: int  # findings in both runs
    times: TimeChanges
    is_worse: bool  # a finding is new, or an op is slower, and the config does not accept it

    def as_file(self) -> ComparisonFile:
        return ComparisonFile(
            new=tuple(finding.id for finding in self.new),
            fixed=tuple(finding.id for finding in self.fixed),
            unknown={finding.id: reason for finding, _, reason in self.unknown},
            **asdict(self.times),
        )


def run_compare(old: Path, new: Path, config: Config, out: Path) -> RunComparison:
    templates = Templates(config.filing.templates)
    comparison = compare_folders([old], [new], out, config.accepted)
    say(templates.render_within("compare", comparison=comparison))
    return comparison


def compare_folders(
    old: Sequence[Path], new: Sequence[Path], out: Path, accepted: Sequence[Accepted] = ()
) -> RunComparison:
    """Each side is a run, or the shards of one. Write compare.json."""
    comparison = compare_sweeps(read_merged(old), read_merged(new), accepted)
    folder.prepare(out, [folder.COMPARISON])
    folder.write_json(out / folder.COMPARISON, comparison.as_file())
    return comparison


def compare_sweeps(old: Sweep, new: Sweep, accepted: Sequence[Accepted] = ()) -> RunComparison:
    then, now = old.run.environment, new.run.environment
    if then.library != now.library:
        raise InputError(
            f"The old run audits {then.library} and the new one {now.library}. Give two runs of one library."
        )
    times = _compare_times(old, new)
    gone, appeared = _Absences(old, new, times.faster), _Absences(new, old, times.slower)
    reasons = accepted_reasons(new.findings, accepted, now.torch_version)
    unknown = [(f, "new", why) for f in appeared.findings if (why := appeared.why_not_new(f, reasons))]
    unknown += [(f, "old", why) for f in gone.findings if (why := gone.why_not_fixed(f))]
    doubted = {finding.id for finding, _, _ in unknown}
    added = tuple(finding for finding in appeared.findings if finding.id not in doubted)
    slow = (f for f in new.findings if f.id in reasons and KINDS[f.kind].is_speed)
    accepted_as_slow = {op for finding in slow for op in finding.subjects}
    return RunComparison(
        old_run=old.run,
        new_run=new.run,
        new=added,
        fixed=tuple(finding for finding in gone.findings if finding.id not in doubted),
        unknown=tuple(unknown),
        unchanged=len(new.findings) - len(appeared.findings),
        times=times,
        is_worse=bool(added) or any(change.op not in accepted_as_slow for change in times.slower),
    )


class _Absences:
    """The findings of one run that the other run lacks, and what the other run says about their cases."""

    def __init__(self, one: Sweep, other: Sweep, changes: Sequence[TimeChange]) -> None:
        ours, theirs = ({finding.id for finding in sweep.findings} for sweep in (one, other))
        self.findings = ranked(finding for finding in one.findings if finding.id not in theirs)
        self._one, self._other, self._coverage = one, other, Coverage(other)
        self._other_causes = [Cause.of_finding(f) for f in other.findings if f.id not in ours]
        self._changed_ops = {change.op for change in changes}

    def why_not_fixed(self, finding: Finding) -> str | None:
        """Return why a finding of the old run cannot be called fixed, or None if it can."""
        if reason := self._why_not_comparable(finding):
            return reason
        present = [op for op in finding.subjects if not self._coverage.is_removed(op)]
        cause = Cause.of_finding(finding)
        for op in present:
            if (verdict := self._coverage.verdict_for(cause, op, finding.sightings)) != PASS:
                return f"`{op}` did not pass in the new run ({verdict.unknown or 'it still fails'})"
        return self._why_times_prove_nothing(finding) if present else "its ops are no longer public"

    def why_not_new(self, finding: Finding, accepted: Mapping[str, str]) -> str | None:
        """Return why a finding of the new run does not count as new, or None if it does."""
        if finding.id in accepted:
            return f"accepted: {accepted[finding.id]}"
        if reason := self._why_not_comparable(finding):
            return reason
        if finding.subjects and all(map(self._coverage.is_removed, finding.subjects)):
            return None  # The old version did not have these ops.
        cases = [(seen.op, [seen]) for seen in finding.sightings] or [(op, []) for op in finding.subjects]
        if not any(self._was_absent(finding, op, sightings) for op, sightings in cases):
            return "the old run could not tell whether it was there"
        return self._why_times_prove_nothing(finding)

    def _was_absent(self, finding: Finding, op: str, sightings: Sequence[Sighting]) -> bool:
        """A case that failed in another way counts too, unless that failure was never confirmed."""
        verdict = self._coverage.verdict_for(Cause.of_finding(finding), op, sightings)
        if verdict.unknown and verdict.unknown.code == Reason.HIDDEN:
            confirmations = (m for m in self._other.measurements if m.op == op and m.confirms)
            return all(m.outcome != "unknown" for m in confirmations)
        return verdict == PASS

    def _why_not_comparable(self, finding: Finding) -> str | None:
        devices = sorted({sweep.run.environment.device for sweep in (self._one, self._other)})
        if len(devices) > 1:
            return f"the runs are on different devices, {' and '.join(devices)}"
        public = dict.fromkeys(self._other.run.public_ops, ())
        names_there = tuple(name_now(op, public) or op for op in finding.subjects)
        cause = Cause.of_finding(replace(finding, subjects=names_there))
        if any(cause.likeness(other) >= Likeness.ALIKE for other in self._other_causes):
            return "its culprit moved, and the other run shows the same problem in these ops"
        return None

    def _why_times_prove_nothing(self, finding: Finding) -> str | None:
        if finding.rests_on_timing and not self._other.run.environment.timed:
            return "it rests on times, and the other run has none"
        # Near the threshold a slow path comes and goes by noise. Other slowness rests on counts.
        is_timed = finding.kind == "slow-path" and not (finding.evidence and finding.evidence.suspect)
        if is_timed and self._changed_ops.isdisjoint(finding.subjects):
            return "it rests on times, and they show no change beyond noise"
        return None


@dataclass
class _Timed:
    """One case in one run, with the samples of its confirmation too."""

    counts: Counts
    launch_cost: float | None
    cpu: list[float] = field(default_factory=list)
    device: list[float] = field(default_factory=list)


def _compare_times(old: Sweep, new: Sweep) -> TimeChanges:
    if reason := _why_times_cannot_be_compared(old.run.environment, new.run.environment):
        return TimeChanges(times_not_compared=reason)
    before, after = _timed_cases(old), _timed_cases(new)
    shared = [case for case in before if case in after]
    if not shared:
        return TimeChanges(times_not_compared="no case was timed in both runs")

    def largest_of_each_op(cases: list[Case]) -> tuple[TimeChange, ...]:
        changes = (_change(case, before[case], after[case]) for case in cases)
        by_op: dict[str, TimeChange] = {}
        for change in sorted(changes, key=lambda change: (-change.factor, change.op)):
            by_op.setdefault(change.op, change)
        return tuple(by_op.values())

    return TimeChanges(
        slower=largest_of_each_op(_slower_cases(shared, after, than=before)),
        faster=largest_of_each_op(_slower_cases(shared, before, than=after)),
        timed_ops=len({case.op for case in shared}),
    )


def _why_times_cannot_be_compared(old: Environment, new: Environment) -> str | None:
    if old.predicted or new.predicted:
        return "nothing is timed on an emulated device"
    if old.virtual or new.virtual:
        return "nothing is timed on a virtual GPU"
    then, now = _machine(old), _machine(new)
    differences = [f"{what} {then[what]} and {now[what]}" for what in then if then[what] != now[what]]
    return f"the runs are from different machines ({'; '.join(differences)})" if differences else None


def _machine(on: Environment) -> dict[str, object]:
    hardware = {name: on.machine.get(name, "unknown") for name in _HARDWARE}
    return {"device": on.device, "chip": on.chip, "system": on.platform, "threads": on.cpu_threads} | hardware


def _timed_cases(sweep: Sweep) -> dict[Case, _Timed]:
    cost = sweep.run.launch_cost.in_chain if sweep.run.launch_cost else None
    # Cases are matched by their source text. A call's number can change, and earlier releases had no form.
    measured = [
        (replace(m.case, call=0, call_id=NO_CALL, form=NO_FORM), m)
        for m in sweep.measurements
        if m.case and m.outcome == "pass"
    ]
    # A case that was timed but never counted is a single kernel of an op, and is left out.
    by_case = {case: _Timed(m.counts, cost) for case, m in measured if m.counts}
    for case, measurement in measured:
        if measurement.timing and measurement.timing.has_samples and case in by_case:
            by_case[case].cpu += measurement.timing.cpu
            by_case[case].device += measurement.timing.device
    return {case: timed for case, timed in by_case.items() if len(timed.device) >= _MIN_SAMPLES}


def _slower_cases(cases: list[Case], slow: dict[Case, _Timed], *, than: dict[Case, _Timed]) -> list[Case]:
    def clears(case: Case, bar: float, margin_s: float) -> bool:
        # Noise only adds time, so the slow side is judged by its best sample.
        usual = quantiles(than[case].device, method="inclusive")[2]
        return min(slow[case].device) > bar * usual + margin_s

    host = {case: _host_slowdown(slow[case], than[case]) for case in cases}
    agreeing = Counter(case.op for case in cases if clears(case, _BAR * host[case], 0))

    def bar(case: Case) -> float:
        if _does_more_work(slow[case].counts, than[case].counts):
            return _BAR_WITH_MORE_WORK
        return (_BAR if agreeing[case.op] > 1 else _BAR_ALONE) * host[case]

    return [case for case in cases if clears(case, bar(case), _MIN_CHANGE_S)]


def _does_more_work(slow: Counts, fast: Counts) -> bool:
    has_more_events = slow.events > _BAR_WITH_MORE_WORK * fast.events
    return has_more_events or slow.written_bytes > _BAR_WITH_MORE_WORK * fast.written_bytes


def _host_slowdown(slow: _Timed, fast: _Timed) -> float:
    """Return how much slower the machine itself was, from its launch cost and the case's CPU times."""
    launch = slow.launch_cost / fast.launch_cost if slow.launch_cost and fast.launch_cost else 1
    return max(1, launch, median(slow.cpu) / median(fast.cpu))


def _change(case: Case, old: _Timed, new: _Timed) -> TimeChange:
    return TimeChange(
        op=case.op,
        placement=case.placement,
        shape=case.shape,
        old_s=median(old.device),
        new_s=median(new.device),
        old_launches=old.counts.events,
        new_launches=new.counts.events,
    )
