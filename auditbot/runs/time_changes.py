"""Which ops got slower or faster by more than two sweeps of one version differ.

The samples of one case are taken within a second, so their spread says little about the drift
between runs, and a test of significance would find changes everywhere. A change must clear a
fixed bar instead.
"""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median, quantiles

from msgspec.structs import replace

from auditbot.records.cases import NO_CALL, Case
from auditbot.records.comparison import TimeChange
from auditbot.records.measurements import Counts
from auditbot.records.runs import Environment, Sweep

_MIN_SAMPLES = 3
_MIN_CHANGE_S = 1e-3  # Shorter calls double and halve by themselves.
_BAR = 2.0  # the factor by which a time must grow, if two cases of the op show it
_BAR_ALONE = 5.0  # the factor for one case alone, since a stall can last for all its samples
# Counts do not drift, so a time that moves with them needs less of a margin.
_BAR_WITH_MORE_WORK = 1.3
_HARDWARE = ("model", "processor", "memory_bytes")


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
