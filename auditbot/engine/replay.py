"""The stages of a replay: recorded calls, their variants, shrinking, confirmation, then times."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from msgspec.structs import replace

from auditbot.engine import variants
from auditbot.engine.findings import Symptom, as_findings
from auditbot.engine.pool import Ask
from auditbot.engine.sides import Side
from auditbot.protocol.messages import CallJob, Replay, TimeCall, WriteCall
from auditbot.records.base import Outcome, Record, error_gist
from auditbot.records.cases import Case, Op, Placement
from auditbot.records.causes import Cause
from auditbot.records.findings import Evidence, Finding, ShapeFigures, Sighting
from auditbot.records.measurements import Fault, Measurement, Timing
from auditbot.records.replays import (
    KERNEL_SUBJECT,
    AtenCall,
    RecordedCall,
    Replayed,
    ReplayEvidence,
    ReplayVariant,
)
from auditbot.records.runs import LaunchCost, Run
from auditbot.records.verdicts import Reason

_MAX_SUBJECTS = 20
# Limits on calls that kill their worker: each costs a new process, and a hang costs a whole timeout.
_MAX_DEATHS_IN_A_ROW = 10
_MAX_DEATHS_TO_SHRINK = 2
_MAX_SHRINKING_STEPS = 120
_EARLIER_CALLS = 3  # that a reproducer may make before the failing one
_TIMED_CALLS = 2  # of each overload
_TIMED_ELEMENTS = 2**18

_Job = TypeVar("_Job", bound=CallJob)


class Trial(Record):
    """A recorded call, or a variant of one."""

    recorded: RecordedCall
    variant: ReplayVariant
    call: AtenCall


class Candidate(Record):
    """A trial that failed or was slow once, and is not yet confirmed."""

    trial: Trial
    fault: Fault | None = None
    timing: Timing | None = None

    @property
    def cause(self) -> Cause:
        if self.fault:
            return Cause.of_fault(self.fault, owner="torch")
        return Cause("slow-path", "torch", self.trial.call.kernel)


class Reproducer(Record):
    """The call with which to confirm a candidate. Once a fresh process has, the last three fields say how."""

    candidate: Candidate
    call: AtenCall
    before: tuple[AtenCall, ...] = ()  # calls to make first
    neighbour: AtenCall | None = None  # a similar call that passes
    script: Case | None = None
    fault: Fault | None = None
    timing: Timing | None = None


class ReplayStages:
    def __init__(self, side: Side, calls: Sequence[RecordedCall], folder: Path) -> None:
        self._folder, self._pool, self._config, self._ops = folder, side.pool, side.config, side.survey.ops
        self._by_overload: dict[tuple[str, str], list[Trial]] = defaultdict(list)
        for recorded in calls:
            call = variants.narrowed(recorded.call)
            variant = ReplayVariant.AS_RECORDED if call == recorded.call else ReplayVariant.IN_FLOAT32
            self._by_overload[call.name, call.overload].append(Trial(recorded, variant, call))
        # Threads add to these two, which needs no lock.
        self._candidates: list[Candidate] = []
        self._confirmed: dict[Cause, Reproducer] = {}

    def run(self, run: Run) -> tuple[Run, list[Finding]]:
        """Return the run with its totals, and the confirmed findings."""
        # An overload's calls go to one worker in their order, since a kernel may remember earlier ones.
        overloads = sorted(self._by_overload.values(), key=len)[::-1]
        replayed = self._pool.run("Replaying overloads", overloads, self._replay)
        working = [
            [trial for trial, m in zip(*pair, strict=False) if m.ran_to_its_end and not m.faults]
            for pair in zip(overloads, replayed, strict=True)
        ]
        working = sorted(filter(None, working), key=lambda trials: trials[0].call.shapes)
        varied = self._pool.run("Varying", working, self._vary)
        with self._pool.using_the_reserve():
            self._confirm_faults()
        if run.launch_cost:
            self._time(working, run.launch_cost)
        outcomes = Counter(m.outcome for m in chain(*replayed))
        outcomes["unknown"] += sum(map(len, overloads)) - outcomes.total()  # those that were left out
        assert run.replay
        totals = replace(run.replay, outcomes=dict(sorted((+outcomes).items())), variants=sum(varied))
        groups = [group for group in _by_cause(self._candidates) if group[0].cause in self._confirmed]
        causes = [_symptoms(self._confirmed[group[0].cause], group, self._ops) for group in groups]
        return replace(run, replay=totals), as_findings(causes, self._ops, run.environment)

    def _job(self, job_type: type[_Job], trial: Trial, shrunk: AtenCall | None = None, **more: Any) -> _Job:
        call, variant = (shrunk, ReplayVariant.SHRINKING) if shrunk else (trial.call, trial.variant)
        label = Replayed(trial.recorded.signature, variant, call.shapes)
        return job_type(call, label, str(self._folder), **more)

    def _replay(self, trials: list[Trial], ask: Ask) -> list[Measurement]:
        """Run trials in their order, until too many in a row have killed the worker."""
        measured: list[Measurement] = []
        deaths = 0
        for trial in trials:
            if deaths >= _MAX_DEATHS_IN_A_ROW:
                why = f"the {deaths} calls before it all ended their process"
                self._pool.leave_out(self._job(Replay, trial), Reason.OTHER, why)
                continue
            measured.append(ask(self._job(Replay, trial)))
            self._candidates += [Candidate(trial, fault) for fault in _kernel_faults(measured[-1])]
            deaths = deaths + 1 if any(fault.fatal for fault in measured[-1].faults) else 0
        return measured

    def _vary(self, working: list[Trial], ask: Ask) -> int:
        """Replay variants of some of an overload's calls, and return how many ran on the device."""
        sample = variants.varied_sample([trial.call for trial in working], self._config.replay.varied_calls)
        trials = [
            Trial(working[index].recorded, name, call)
            for index in sample
            for name, call in variants.variants(working[index].call)
        ]
        return sum(measurement.on_device for measurement in self._replay(trials, ask))

    def _confirm_faults(self) -> None:
        """Try the smallest call, then the call as it was, then that after the calls that came before it."""
        best = [group[0] for group in _by_cause(self._candidates)]
        after_others = (Reproducer(each, each.trial.call, self._calls_before(each.trial)) for each in best)
        rounds = {
            "Confirming": self._pool.run("Shrinking", best, self._shrink),
            "Confirming unshrunk": [Reproducer(each, each.trial.call) for each in best],
            "Confirming in order": [each for each in after_others if each.before],
        }
        for title, reproducers in rounds.items():
            unconfirmed = [each for each in reproducers if each.candidate.cause not in self._confirmed]
            self._pool.run(title, unconfirmed, self._confirm, confirms=True)

    def _shrink(self, candidate: Candidate, ask: Ask) -> Reproducer:
        """Find the smallest call that fails alike, and one beside it that passes."""
        steps = deaths = 0

        def attempt(call: AtenCall) -> Outcome:
            nonlocal steps, deaths
            if steps >= _MAX_SHRINKING_STEPS or deaths >= _MAX_DEATHS_TO_SHRINK:
                return "unknown"
            measurement = ask(self._job(Replay, candidate.trial, call))
            steps += 1
            deaths += any(fault.fatal for fault in measurement.faults)
            # A smaller call can be invalid, and fail in the same kernel with another error.
            fault = _fault_with(candidate.cause, measurement)
            if fault and (fault.difference or error_gist(fault.error) == candidate.cause.error):
                return "fail"
            return "unknown" if measurement.faults else measurement.outcome

        smallest = variants.shrink(candidate.trial.call, attempt)
        steps = deaths = 0
        return Reproducer(candidate, smallest, neighbour=variants.passing_neighbour(smallest, attempt))

    def _calls_before(self, trial: Trial) -> tuple[AtenCall, ...]:
        """Return the first calls with its shapes, which may have filled a cache; or else the latest ones."""
        trials = self._by_overload[trial.call.name, trial.call.overload]
        place = next(index for index, other in enumerate(trials) if other.recorded is trial.recorded)
        earlier = trials[: place + (trials[place] is not trial)]  # A variant comes after its original.
        alike = [other.call for other in earlier if other.call.shapes == trial.call.shapes]
        return tuple(alike[:_EARLIER_CALLS] or [other.call for other in earlier[-_EARLIER_CALLS:]])

    def _confirm(self, reproducer: Reproducer, ask: Ask) -> None:
        trial, cause, call = reproducer.candidate.trial, reproducer.candidate.cause, reproducer.call
        script = ask(self._job(WriteCall, trial, call, before=reproducer.before)).case
        if script and (fault := _fault_with(cause, ask(self._job(Replay, trial, call, script=script)))):
            self._confirmed[cause] = replace(reproducer, script=script, fault=fault)

    def _time(self, working: list[list[Trial]], launch_cost: LaunchCost) -> None:
        slow: list[Candidate] = []

        def is_slow(timing: Timing | None) -> bool:
            if not timing or timing.verdict != "slower":
                return False
            net_s = median(timing.device) - launch_cost.with_sync
            least_s = self._config.timing.min_slow_ms / 1000
            return net_s >= max(self._config.replay.slow_ratio * median(timing.cpu), least_s)

        def time_largest(trials: list[Trial], ask: Ask) -> None:
            for trial in _largest(trials):
                # An enlarged call may be invalid, and the CPU must say so before the device sees it.
                is_valid = ask(self._job(Replay, trial)).ran_to_its_end
                if is_valid and is_slow(timing := ask(self._job(TimeCall, trial)).timing):
                    slow.append(Candidate(trial, timing=timing))

        def confirm(group: list[Candidate], ask: Ask) -> None:
            best, trial = group[0], group[0].trial
            for call in (variants.with_random_values(trial.call), trial.call):
                timing = ask(self._job(TimeCall, trial, call)).timing
                if is_slow(timing) and (script := ask(self._job(WriteCall, trial, call)).case):
                    self._confirmed[best.cause] = Reproducer(best, call, script=script, timing=timing)
                    return

        self._pool.run_alone("Timing overloads", working, time_largest)
        with self._pool.using_the_reserve():
            self._pool.run_alone("Confirming times", _by_cause(slow), confirm, confirms=True)
        self._candidates += slow


def _kernel_faults(replayed: Measurement) -> list[Fault]:
    """Return a replay's faults, each naming its kernel as a sweep would, so that both give one finding id."""
    return [replace(fault, aten_op=fault.kernel or replayed.op, in_kernel=True) for fault in replayed.faults]


def _fault_with(cause: Cause, replayed: Measurement) -> Fault | None:
    return next((f for f in _kernel_faults(replayed) if Cause.of_fault(f, owner="torch") == cause), None)


def _largest(trials: list[Trial]) -> list[Trial]:
    """Return an overload's largest calls, and one made large, since tests mostly use tiny tensors."""
    largest = sorted(trials, key=lambda trial: (-trial.call.elements, trial.call.shapes))[:_TIMED_CALLS]
    first = largest[0]
    enlarged = variants.with_batch_past(first.call, _TIMED_ELEMENTS)
    if enlarged != first.call:
        largest.append(Trial(first.recorded, ReplayVariant.ENLARGED_TO_TIME, enlarged))
    return largest


def _by_cause(candidates: list[Candidate]) -> list[list[Candidate]]:
    """Group candidates by cause, each group with the best one to show first."""

    def fitness_to_show(candidate: Candidate) -> tuple[bool, bool, float, str, str]:
        trial = candidate.trial
        weight = -candidate.timing.ratio if candidate.timing else trial.call.elements
        is_made_up = trial.variant != ReplayVariant.AS_RECORDED
        return is_made_up, not trial.recorded.frames, weight, trial.recorded.signature, trial.variant

    groups: dict[Cause, list[Candidate]] = defaultdict(list)
    for candidate in sorted(candidates, key=fitness_to_show):
        groups[candidate.cause].append(candidate)
    return [groups[cause] for cause in sorted(groups)]


def _symptoms(confirmed: Reproducer, candidates: Sequence[Candidate], ops: Sequence[Op]) -> list[Symptom]:
    """Return a confirmed cause as each op shows it. The first candidate is the one that was confirmed."""
    cause, trial, call = candidates[0].cause, candidates[0].trial, confirmed.call
    names = {op.definition: op.name for op in ops}
    frame = trial.recorded.frames[-1] if trial.recorded.frames else None
    figures = ShapeFigures(call.shapes, timing=confirmed.timing, first_timing=candidates[0].timing)
    evidence = Evidence(
        op=_subject(trial, names),
        placement=Placement.KERNEL,
        shape=call.shapes,
        fault=confirmed.fault,
        figures=(figures,) if confirmed.timing else (),
        replay=ReplayEvidence(
            variant=trial.variant,
            test=trial.recorded.test,
            frame=frame,
            backward=trial.recorded.backward,
            recorded=trial.recorded.call.describe(),
            smallest=call.describe(),
            neighbour=confirmed.neighbour.describe() if confirmed.neighbour else None,
            order_dependent=bool(confirmed.before),
            signatures=len({each.trial.recorded.signature for each in candidates}),
        ),
    )
    # One sighting for each op is enough to tell later that it passes. More would bloat the marker.
    shown_by: dict[str, Trial] = {}
    for candidate in candidates:
        shown_by.setdefault(_subject(candidate.trial, names), candidate.trial)
    assert confirmed.script
    return [
        Symptom(
            kind=cause.kind,
            owner="torch",
            culprit=cause.culprit,
            location=frame.location if frame else None,
            aten_op=cause.culprit,
            case=confirmed.script,
            evidence=replace(evidence, op=op),
            sightings=(Sighting(op, "replay", seen.variant, seen.call.shapes),),
            rests_on_timing=confirmed.timing is not None,
        )
        for op, seen in list(shown_by.items())[:_MAX_SUBJECTS]
    ]


def _subject(trial: Trial, names: dict[str, str]) -> str:
    """Return the public op that made a call. Failing that, the kernel is the public name."""
    for frame in trial.recorded.frames:
        module, _, qualified = frame.function.partition(":")
        if name := names.get(f"{module}:{qualified.partition('.')[0]}"):
            return name
    return KERNEL_SUBJECT + trial.call.name
