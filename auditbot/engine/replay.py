"""The stages of a replay: recorded calls, their variants, shrinking, confirmation, then times.

A call that is tried is a Trial. One that fails or is slow is a SuspectCall, and one that does so again
in a fresh process is a Proof.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine import variants
from auditbot.engine.findings import Symptom
from auditbot.engine.pool import Ask, Pool
from auditbot.protocol.messages import Replay, TimeCall, WriteCall
from auditbot.records.base import Record, error_gist
from auditbot.records.cases import Case, Op, Placement
from auditbot.records.findings import Evidence, ShapeFigures, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Fault, Measurement, Timing
from auditbot.records.replays import (
    KERNEL_SUBJECT,
    AtenCall,
    RecordedCall,
    Replayed,
    ReplayEvidence,
    ReplayTotals,
    Variant,
)
from auditbot.records.runs import LaunchCost
from auditbot.records.verdicts import Reason

_MAX_SUBJECTS = 20
# Limits on calls that kill their worker: each costs a new process, and a hang costs a whole timeout.
_MAX_DEATHS_IN_A_ROW = 10
_MAX_DEATHS_TO_SHRINK = 2
_MAX_SHRINKING_STEPS = 120
_EARLIER_CALLS = 3
_TIMED_CALLS = 2
_TIMED_ELEMENTS = 2**18


@dataclass(frozen=True, slots=True)
class Trial:
    """A recorded call, or a variant of one."""

    recorded: RecordedCall
    variant: Variant
    call: AtenCall

    def job_fields(self, folder: Path, call: AtenCall | None = None) -> tuple[AtenCall, Replayed, str]:
        """Return the fields of a job for this trial, or for `call`, a shrunk form that is labelled so."""
        variant = Variant.SHRINKING if call else self.variant
        call = call or self.call
        return call, Replayed(self.recorded.signature, variant, call.shapes), str(folder)


@dataclass(frozen=True)
class SuspectCall:
    """A trial that failed or was slow once, and is not yet confirmed."""

    trial: Trial
    fault: Fault | None = None
    timing: Timing | None = None

    @property
    def cause(self) -> tuple[Kind, str]:
        return cause_of(self.fault, self.trial.call) if self.fault else ("slow-path", self.trial.call.kernel)


class Proof(Record):
    """A suspect that failed again, or was slow again, when a fresh process ran its reproducer."""

    suspect: SuspectCall
    call: AtenCall
    script: Case
    fault: Fault | None = None
    timing: Timing | None = None
    neighbour: AtenCall | None = None
    order_dependent: bool = False


def cause_of(fault: Fault, call: AtenCall) -> tuple[Kind, str]:
    # The kernel is named without its overload, as in a sweep, so that both give the same finding id.
    return fault.kind, (fault.aten_op or call.kernel).partition(".")[0]


def by_kernel(suspects: list[SuspectCall]) -> list[list[SuspectCall]]:
    """Group suspects by kernel and kind, each group with the best one to show first."""
    groups: dict[tuple[Kind, str], list[SuspectCall]] = {}
    for suspect in sorted(suspects, key=_fitness_to_show):
        groups.setdefault(suspect.cause, []).append(suspect)
    return [groups[cause] for cause in sorted(groups)]


def _fitness_to_show(suspect: SuspectCall) -> tuple[bool, bool, float, str, str]:
    trial = suspect.trial
    weight = -suspect.timing.ratio if suspect.timing else trial.call.elements
    is_made_up = trial.variant != Variant.AS_RECORDED
    return is_made_up, not trial.recorded.frames, weight, trial.recorded.signature, trial.variant


def as_symptoms(proof: Proof, suspects: Sequence[SuspectCall], ops: Sequence[Op]) -> list[Symptom]:
    """Return a confirmed cause as each op shows it, with the proof first."""
    (kind, kernel), trial = proof.suspect.cause, proof.suspect.trial
    names = {op.definition: op.name for op in ops}
    frame = trial.recorded.frames[-1] if trial.recorded.frames else None
    figures = ShapeFigures(proof.call.shapes, timing=proof.timing, first_timing=proof.suspect.timing)
    evidence = Evidence(
        op=_subject(trial, names),
        placement=Placement.KERNEL,
        shape=proof.call.shapes,
        fault=replace(proof.fault, aten_op=kernel, in_kernel=True) if proof.fault else None,
        figures=(figures,) if proof.timing else (),
        replay=ReplayEvidence(
            variant=trial.variant,
            test=trial.recorded.test,
            frame=frame,
            backward=trial.recorded.backward,
            recorded=trial.recorded.call.describe(),
            smallest=proof.call.describe(),
            neighbour=proof.neighbour.describe() if proof.neighbour else None,
            order_dependent=proof.order_dependent,
            signatures=len({suspect.trial.recorded.signature for suspect in suspects}),
        ),
    )
    # One sighting for each op is enough to tell later that it passes. More would bloat the marker.
    shown_by: dict[str, Trial] = {}
    for suspect in (proof.suspect, *suspects):
        shown_by.setdefault(_subject(suspect.trial, names), suspect.trial)
    return [
        Symptom(
            kind=kind,
            owner="torch",
            culprit=kernel,
            location=frame.location if frame else None,
            aten_op=kernel,
            case=proof.script,
            evidence=replace(evidence, op=op),
            sightings=(Sighting(op, "replay", seen.variant, seen.call.shapes),),
            rests_on_timing=proof.timing is not None,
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


Attempt = tuple[
    SuspectCall, AtenCall, tuple[AtenCall, ...]
]  # a suspect, the call to confirm, and the calls before it


class ReplayStages:
    def __init__(self, calls: Sequence[RecordedCall], folder: Path, pool: Pool, config: Config) -> None:
        self._folder, self._pool, self._config = folder, pool, config
        self._by_overload: dict[tuple[str, str], list[Trial]] = {}
        for recorded in calls:
            call = variants.narrowed(recorded.call)
            variant = Variant.AS_RECORDED if call == recorded.call else Variant.IN_FLOAT32
            self._by_overload.setdefault((call.name, call.overload), []).append(
                Trial(recorded, variant, call)
            )
        self._passed: list[list[Trial]] = []  # by overload
        self._suspects: list[SuspectCall] = []
        self._proofs: dict[tuple[str, str], Proof] = {}
        self._outcomes: list[str] = []  # Threads add to these lists, which needs no lock.
        self._variants_run: list[int] = []

    def with_outcomes(self, totals: ReplayTotals) -> ReplayTotals:
        outcomes = dict(sorted(Counter(self._outcomes).items()))
        return replace(totals, outcomes=outcomes, variants=sum(self._variants_run))

    def run(self, launch_cost: LaunchCost | None) -> list[tuple[Proof, list[SuspectCall]]]:
        """Return each confirmed cause, with all that showed it. Without a launch cost nothing is timed."""
        # An overload's calls go to one worker in their order, since a kernel may remember earlier ones.
        self._pool.run("Replaying overloads", sorted(self._by_overload.values(), key=len)[::-1], self._replay)
        self._passed.sort(key=lambda trials: trials[0].call.shapes)
        self._pool.run("Varying", self._passed, self._vary)
        with self._pool.using_the_reserve():
            self._confirm_faults()
        if launch_cost:
            self._time(launch_cost)
        causes = by_kernel(self._suspects)
        return [(self._proofs[group[0].cause], group) for group in causes if group[0].cause in self._proofs]

    def _replay(self, trials: list[Trial], ask: Ask) -> None:
        measured = self._check_all(trials, ask)
        self._outcomes += [measurement.outcome for measurement in measured]
        self._outcomes += ["unknown"] * (len(trials) - len(measured))
        ran = zip(trials, measured, strict=False)
        if passed := [trial for trial, m in ran if m.ran_to_its_end and not m.faults]:
            self._passed.append(passed)

    def _vary(self, passed: list[Trial], ask: Ask) -> None:
        sample = variants.varied_sample([trial.call for trial in passed], self._config.replay.varied_calls)
        trials = [
            Trial(passed[index].recorded, name, call)
            for index in sample
            for name, call in variants.variants(passed[index].call)
        ]
        self._variants_run.append(sum(m.on_device for m in self._check_all(trials, ask)))

    def _check_all(self, trials: list[Trial], ask: Ask) -> list[Measurement]:
        measured: list[Measurement] = []
        deaths = 0
        for trial in trials:
            job = Replay(*trial.job_fields(self._folder))
            if deaths >= _MAX_DEATHS_IN_A_ROW:
                self._pool.leave_out(
                    job, Reason.OTHER, f"the {deaths} calls before it all ended their process"
                )
                continue
            measured.append(ask(job))
            self._suspects += [SuspectCall(trial, fault) for fault in measured[-1].faults]
            deaths = deaths + 1 if any(fault.fatal for fault in measured[-1].faults) else 0
        return measured

    def _confirm_faults(self) -> None:
        """Try the smallest call, then the call as it was, then that after the calls that came before it."""
        suspects = [group[0] for group in by_kernel(self._suspects)]
        shrunk: dict[tuple[str, str], tuple[AtenCall, AtenCall | None]] = {}
        self._pool.run("Shrinking", suspects, lambda s, ask: shrunk.update({s.cause: self._shrink(s, ask)}))
        self._confirm("Confirming", [(s, shrunk[s.cause][0], ()) for s in suspects])
        for cause, proof in self._proofs.items():
            self._proofs[cause] = replace(proof, neighbour=shrunk[cause][1])
        self._confirm("Confirming unshrunk", [(s, s.trial.call, ()) for s in suspects])
        in_order = [(s, s.trial.call, before) for s in suspects if (before := self._calls_before(s.trial))]
        self._confirm("Confirming in order", in_order)

    def _shrink(self, suspect: SuspectCall, ask: Ask) -> tuple[AtenCall, AtenCall | None]:
        """Return the smallest call that fails, and one beside it that passes."""
        fault, trial = suspect.fault, suspect.trial
        assert fault
        steps = deaths = 0

        def attempt(call: AtenCall) -> variants.Reproduction:
            nonlocal steps, deaths
            if steps >= _MAX_SHRINKING_STEPS or deaths >= _MAX_DEATHS_TO_SHRINK:
                return "other"
            measurement = ask(Replay(*trial.job_fields(self._folder, call)))
            steps += 1
            deaths += any(found.fatal for found in measurement.faults)
            for found in measurement.faults:
                has_same_words = found.difference or error_gist(found.error) == error_gist(fault.error)
                if cause_of(found, call) == suspect.cause and has_same_words:
                    return "same"
            return "pass" if measurement.outcome == "pass" else "other"

        smallest = variants.shrink(trial.call, attempt)
        steps = deaths = 0
        return smallest, variants.passing_neighbour(smallest, attempt)

    def _calls_before(self, trial: Trial) -> tuple[AtenCall, ...]:
        """Return the first calls with its shapes, which would have filled a cache, and the latest ones."""
        trials = self._by_overload[trial.call.name, trial.call.overload]
        place = next(index for index, other in enumerate(trials) if other.recorded is trial.recorded)
        earlier = trials[: place + (trials[place] is not trial)]
        alike = [other.call for other in earlier if other.call.shapes == trial.call.shapes]
        return tuple(alike[:_EARLIER_CALLS] or [other.call for other in earlier[-_EARLIER_CALLS:]])

    def _confirm(self, title: str, attempts: list[Attempt]) -> None:
        def confirm(attempt: Attempt, ask: Ask) -> None:
            suspect, call, before = attempt
            if not (script := self._script(suspect.trial, call, before, ask)):
                return
            for fault in ask(Replay(*suspect.trial.job_fields(self._folder, call), script)).faults:
                if cause_of(fault, call) == suspect.cause:
                    self._proofs[suspect.cause] = Proof(
                        suspect, call, script, fault, order_dependent=bool(before)
                    )

        unproven = [attempt for attempt in attempts if attempt[0].cause not in self._proofs]
        self._pool.run(title, unproven, confirm, confirms=True)

    def _script(self, trial: Trial, call: AtenCall, before: tuple[AtenCall, ...], ask: Ask) -> Case | None:
        return ask(WriteCall(*trial.job_fields(self._folder, call), before)).case

    def _time(self, launch_cost: LaunchCost) -> None:
        slow: list[SuspectCall] = []

        def is_slow(timing: Timing | None) -> bool:
            if not timing or timing.verdict != "slower":
                return False
            net_s = median(timing.device) - launch_cost.with_sync
            least_s = self._config.timing.min_slow_ms / 1000
            return net_s >= max(self._config.replay.slow_ratio * median(timing.cpu), least_s)

        def time_largest(passed: list[Trial], ask: Ask) -> None:
            for trial in _largest(passed):
                fields = trial.job_fields(self._folder)
                # An enlarged call may be invalid, and the CPU must say so before the device sees it.
                if ask(Replay(*fields)).ran_to_its_end and is_slow(timing := ask(TimeCall(*fields)).timing):
                    slow.append(SuspectCall(trial, timing=timing))

        def confirm(group: list[SuspectCall], ask: Ask) -> None:
            suspect, trial = group[0], group[0].trial
            for call in (variants.with_random_values(trial.call), trial.call):
                timing = ask(TimeCall(*trial.job_fields(self._folder, call))).timing
                if is_slow(timing) and (script := self._script(trial, call, (), ask)):
                    self._proofs[suspect.cause] = Proof(suspect, call, script, timing=timing)
                    return

        self._pool.run_alone("Timing overloads", self._passed, time_largest)
        with self._pool.using_the_reserve():
            self._pool.run_alone("Confirming times", by_kernel(slow), confirm, confirms=True)
        self._suspects += slow


def _largest(trials: list[Trial]) -> list[Trial]:
    """Return an overload's largest calls, and one made large, since tests mostly use tiny tensors."""
    largest = sorted(trials, key=lambda trial: (-trial.call.elements, trial.call.shapes))[:_TIMED_CALLS]
    first = largest[0]
    enlarged = variants.with_batch_past(first.call, _TIMED_ELEMENTS)
    if enlarged != first.call:
        largest.append(Trial(first.recorded, Variant.ENLARGED_TO_TIME, enlarged))
    return largest
