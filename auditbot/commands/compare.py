"""`auditbot compare`: which findings are new or fixed, and which ops changed in speed.

The samples of one case are taken within a second, so their spread says little about the drift
between runs, and a test of significance would find changes everywhere. A change in time must
clear a fixed bar instead.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.schema import Accepted
from auditbot.errors import InputError
from auditbot.records.base import FORMAT, Record
from auditbot.records.cases import NO_CALL, Case
from auditbot.records.causes import Cause, Likeness
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Counts
from auditbot.records.runs import Environment, Run, Sweep
from auditbot.records.state import LaneHistory, Stamp
from auditbot.records.verdicts import PASS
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

_MOVED = "its culprit moved, and the other run shows the same problem in these ops"
_WITHIN_NOISE = "it rests on times, and they show no change beyond noise"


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


class ComparisonFile(Record, kw_only=True):
    format: int = FORMAT
    new: tuple[str, ...]  # finding ids, by rank
    fixed: tuple[str, ...]
    unknown: dict[str, str]  # by id, why a finding that only one run has is neither new nor fixed
    slower: tuple[TimeChange, ...]
    faster: tuple[TimeChange, ...]
    timed_ops: int  # how many ops have a case that both runs timed
    times_not_compared: str | None  # the reason, if no times were compared


@dataclass(frozen=True)
class Times:
    slower: tuple[TimeChange, ...] = ()  # the largest change first
    faster: tuple[TimeChange, ...] = ()
    ops: int = 0  # how many ops were compared
    not_compared: str | None = None  # the reason, if no times were compared


@dataclass
class _Timed:
    """One case in one run, with the samples of its confirmation too."""

    counts: Counts
    launch_cost: float | None
    cpu: list[float] = field(default_factory=list)
    device: list[float] = field(default_factory=list)


def compare_times(old: Sweep, new: Sweep) -> Times:
    if obstacle := _obstacle(old.run.environment, new.run.environment):
        return Times(not_compared=obstacle)
    before, after = _timed_cases(old), _timed_cases(new)
    shared = [case for case in before if case in after]
    if not shared:
        return Times(not_compared="no case was timed in both runs")
    slower, faster = _slower_cases(shared, after, than=before), _slower_cases(shared, before, than=after)
    return Times(
        slower=_largest_of_each_op([_change(case, before[case], after[case]) for case in slower]),
        faster=_largest_of_each_op([_change(case, before[case], after[case]) for case in faster]),
        ops=len({case.op for case in shared}),
    )


def _obstacle(old: Environment, new: Environment) -> str | None:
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
    # Cases are matched by their source text, since a call's number changes when its op gains an example.
    measured = [
        (replace(m.case, call=0, call_id=NO_CALL), m)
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
        if _does_more_work(slow[case], than[case]):
            return _BAR_WITH_MORE_WORK
        return (_BAR if agreeing[case.op] > 1 else _BAR_ALONE) * host[case]

    return [case for case in cases if clears(case, bar(case), _MIN_CHANGE_S)]


def _does_more_work(slow: _Timed, fast: _Timed) -> bool:
    amounts = (
        (slow.counts.events, fast.counts.events),
        (slow.counts.written_bytes, fast.counts.written_bytes),
    )
    return any(more > _BAR_WITH_MORE_WORK * less for more, less in amounts)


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


def _largest_of_each_op(changes: list[TimeChange]) -> tuple[TimeChange, ...]:
    by_op: dict[str, TimeChange] = {}
    for change in sorted(changes, key=lambda change: (-change.factor, change.op)):
        by_op.setdefault(change.op, change)
    return tuple(by_op.values())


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
    accepted_as_slow: frozenset[str] = frozenset()  # ops

    @property
    def is_worse(self) -> bool:
        return bool(self.new) or any(change.op not in self.accepted_as_slow for change in self.times.slower)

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


def compare_sweeps(old: Sweep, new: Sweep, accepted: Sequence[Accepted] = ()) -> Comparison:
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
    reasons = accepted_reasons(new.findings, accepted, now.torch_version)
    doubts |= {f.id: f"accepted: {reasons[f.id]}" for f in appeared if f.id in reasons}
    slow = (f for f in new.findings if f.id in reasons and KINDS[f.kind].is_speed)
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
        accepted_as_slow=frozenset(op for finding in slow for op in finding.subjects),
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
        if _was_renamed(finding, appeared):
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
        why = coverage.verdict_for(finding.kind, ops[0], finding.sightings).unknown
        return f"`{ops[0]}` did not pass in the case that showed it{f' ({why})' if why else ''}"

    return {finding.id: reason for finding in gone if (reason := doubt(finding))}


def doubts_about_new(
    appeared: Sequence[Finding], gone: Sequence[Finding], old: Sweep, slower: Sequence[TimeChange]
) -> dict[str, str]:
    """Return, by id, why a finding that the old run lacks may have been there all along."""
    coverage = Coverage(old)
    # A symptom whose confirmation was cut short never became a finding.
    unconfirmed = {(m.op, m.step) for m in old.measurements if m.confirms and m.outcome == "unknown"}

    def ran_before(finding: Finding) -> bool:
        if finding.evidence and finding.evidence.imported:
            return bool(old.run.ops.public)
        lines = [m for sighting in finding.sightings for m in coverage.repeats_of(sighting)]
        if not finding.sightings:
            lines = [m for m in old.measurements if m.case and m.op in (*finding.subjects, *finding.aliases)]
        return any(m.outcome != "unknown" and (m.op, m.step) not in unconfirmed for m in lines)

    def doubt(finding: Finding) -> str | None:
        if _was_renamed(finding, gone):
            return _MOVED
        if finding.subjects and all(map(coverage.is_removed, finding.subjects)):
            return None  # The old version did not have these ops.
        replayed = (coverage.verdict_at(finding.kind, s) for s in finding.sightings if s.step == "replay")
        if not ran_before(finding) and PASS not in replayed:
            return "the old run did not run the cases that show it"
        return _WITHIN_NOISE if _may_be_noise(finding, slower) else None

    return {finding.id: reason for finding in appeared if (reason := doubt(finding))}


def _was_renamed(finding: Finding, others: Sequence[Finding]) -> bool:
    cause = Cause.of_finding(finding)
    return any(cause.likeness(Cause.of_finding(other)) >= Likeness.ALIKE for other in others)


def _may_be_noise(finding: Finding, changes: Sequence[TimeChange]) -> bool:
    """Tell whether a slow path came or went with no change in its times, as near the threshold it can."""
    # The other kinds of slowness rest on counts, which have no noise.
    is_timed = finding.kind == "slow-path" and not (finding.evidence and finding.evidence.suspect)
    return is_timed and not any(change.op in finding.subjects for change in changes)


def run_compare(old: Path, new: Path, config: Config, out: Path) -> Comparison:
    templates = Templates(config.filing.templates)
    comparison = compare_folders([old], [new], out, config.accepted)
    say(templates.render_within("compare", comparison=comparison))
    return comparison


def compare_folders(
    old: Sequence[Path], new: Sequence[Path], out: Path, accepted: Sequence[Accepted] = ()
) -> Comparison:
    """Each side is a run, or the shards of one. Write compare.json."""
    comparison = compare_sweeps(read_merged(old), read_merged(new), accepted)
    folder.prepare(out)
    folder.write_json(out / folder.COMPARISON, comparison.as_file())
    return comparison
