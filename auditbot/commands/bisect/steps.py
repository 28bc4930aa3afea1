"""Does a step of a history have the finding? Each step is a `Side`, on which the finding's case runs."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from auditbot.commands.bisect.histories import History, TorchHistory
from auditbot.config import Config
from auditbot.engine.process import ImportFailed
from auditbot.engine.sides import Side
from auditbot.engine.speed import speed_symptoms
from auditbot.errors import AuditError, InputError
from auditbot.protocol.cases import job_for
from auditbot.protocol.messages import Attribute, BrokenImport, Count, Probe, Time, TrySetting
from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record, digest
from auditbot.records.cases import Case, Op, Placement
from auditbot.records.causes import Cause, Likeness, verdict_on, why_not_removed
from auditbot.records.changes import BisectStep, StepState
from auditbot.records.findings import Finding, Sighting
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.verdicts import PASS, Reason, Verdict, undecided
from auditbot.runs.folder import BISECT_PROGRESS, is_sealed, write_json
from auditbot.runs.order import version

StepJob = Probe | TrySetting | Count | Time | Attribute


class OutOfTime(Exception):
    """The deadline came before a step had an outcome."""


class Target(Record, kw_only=True):
    """The finding that is bisected, with the jobs that look for it at every step."""

    finding: Finding
    op: str
    jobs: tuple[StepJob, ...] = ()  # none if the finding is that the library does not import
    fault: Fault | None = None  # as these jobs showed it; None for a finding about speed
    other_faults: tuple[Fault, ...] = ()  # that they showed too, and so are not this one renamed
    # What the rules about speed need from the sweep: the op's calls, and the shapes that were too heavy.
    context: tuple[Measurement, ...] = ()

    def cause_of(self, fault: Fault) -> Cause:
        return Cause.of_fault(fault, self.finding.family, self.finding.owner)

    def key_at(self, step: str) -> str:
        return f"{digest((self.finding.id, self.jobs))} {step}"


def target_of(finding: Finding, measurements: Sequence[Measurement], config: Config) -> Target:
    """Find the case that showed a finding in a sweep, and make its jobs."""
    evidence, shown = finding.evidence, finding.fault
    if evidence and evidence.op == config.library:  # It does not import.
        return Target(finding=finding, op=evidence.op, fault=shown)
    own = [m for m in measurements if evidence and m.op == evidence.op]
    seen = {replace(sighting, family="", inputs="") for sighting in finding.sightings}

    def fault_in(measurement: Measurement) -> Fault | None:
        alike = (f for f in measurement.faults if shown and Cause.of_fault(f) == Cause.of_fault(shown))
        return max(alike, key=lambda fault: fault == shown, default=None)

    showing = [(m, m.case) for m in own if m.case and Sighting.of(m.case, m.step) in seen]
    if not evidence or not (showing := [(m, case) for m, case in showing if fault_in(m) or not shown]):
        raise InputError(f"The finding {finding.id} comes from no case of a sweep, so it cannot be bisected.")
    # Prefer the case that the issue shows, and its confirmation, since only that locates a death.
    measured, case = max(
        showing,
        key=lambda p: (p[1].placement == evidence.placement, p[1].shape == evidence.shape, p[0].confirms),
    )
    if fault := fault_in(measured):
        job = job_for(case, calls_of(own)[case.call], config.sweep.seeds, fault)
        others = tuple(other for other in measured.faults if other != fault)
        return Target(finding=finding, op=evidence.op, jobs=(job,), fault=fault, other_faults=others)
    of_the_call = [m for m in own if m.case and m.case.call == case.call]
    counted = {m.case: None for m in of_the_call if m.case and m.counts}
    jobs: list[StepJob] = [Count(c, not evidence.suspect) for c in counted if c.placement != Placement.KERNEL]
    if measured.step == "time":
        jobs += [Time(case), Attribute(case), Time(case)]  # Both timings must agree.
    context = (*(m for m in own if m.calls), *(m for m in of_the_call if m.code == Reason.OVER_BUDGET))
    return Target(finding=finding, op=evidence.op, jobs=tuple(jobs), context=context)


def state_at(side: Side | BrokenImport, target: Target, deadline: float) -> tuple[StepState, str]:
    """Say whether a step has the finding, or why it is skipped."""
    if isinstance(side, BrokenImport):
        # When torch drops a name, the first line to use it differs from commit to commit.
        was = target.cause_of(target.fault) if target.fault and not target.jobs else None
        if was and was.likeness(target.cause_of(side.fault)) >= Likeness.ALIKE:
            return "present", ""
        return "skipped", f"The library does not import: {side.fault.error.splitlines()[0]:.200}"
    if not target.jobs:
        return "absent", ""
    if op := side.op_now(target.op):
        verdict = _verdict(side, op, target, deadline)
        if verdict.unknown:
            return "skipped", f"Its outcome is unknown: {verdict.unknown}"
        return "absent" if verdict == PASS else "present", ""
    why = why_not_removed(target.op, side.ops, side.survey.broken_modules)
    return "skipped" if why else "no-op", why


def _verdict(side: Side, op: Op, target: Target, deadline: float) -> Verdict:
    side.worker.stop()  # The jobs get a fresh process, as a confirmation does.
    side.worker.use_for_timing(any(isinstance(job, Time) for job in target.jobs))
    measured = [side.run(_with_names_now(job, side), deadline) for job in target.jobs]
    if fault := target.fault:
        beside = [target.cause_of(other) for other in target.other_faults]
        return verdict_on(target.cause_of(fault), measured, inputs=fault.input_name, beside=beside)
    finding, shown = target.finding, []
    for each in speed_symptoms(op, [*measured, *target.context], side.config, confirmed=False):
        # A kernel is not timed alone here, so the library's symptom stands for torch's finding too.
        culprit = (each.aten_op or "") if finding.owner == "torch" else each.culprit
        shown.append(Cause(each.kind, finding.owner, culprit, each.family))
    cause = Cause(finding.kind, finding.owner, finding.culprit or "", finding.family)
    verdict = verdict_on(cause, measured, shown=shown)
    lost_s = [m.timing.lost for m in measured if m.timing and m.timing.verdict == "slower"]
    if verdict == PASS and max(lost_s, default=0) > side.config.timing.min_slow_ms / 1000:
        return undecided(Reason.OTHER, "a timing is still slow, but does not show the same cause")
    return verdict


def _with_names_now(job: StepJob, side: Side) -> StepJob:
    """Spell the names of the library's ops as a step has them, since ops move to other modules."""
    public = {name for op in side.ops.values() for name in (op.name, *op.aliases)}
    dotted = re.compile(rf"(?<![\w.]){re.escape(job.case.op.partition('.')[0])}(?:\.\w+)+")
    moved: dict[str, str] = {}  # the ops that moved, from the old name to the new

    def follow(found: re.Match[str]) -> str:
        parts = found[0].split(".")
        names = [".".join(parts[:length]) for length in range(len(parts), 1, -1)]  # It may end in a method.
        for name in () if public.intersection(names) else names:
            if op := side.op_now(name):
                moved[name] = op.name
                return op.name + found[0].removeprefix(name)
        return found[0]

    def renamed(case: Case) -> Case:
        op, setup, invocation = (dotted.sub(follow, text) for text in (case.op, case.setup, case.invocation))
        stale = {f"import {name.rpartition('.')[0]}" for name in moved}
        lines = [line for line in case.imports.splitlines() if line not in stale]
        lines += [f"import {name.rpartition('.')[0]}" for name in moved.values()]
        imports = "\n".join(dict.fromkeys(lines))
        return replace(case, op=op, imports=imports, setup=setup, invocation=invocation)

    job = replace(job, case=renamed(job.case))
    if isinstance(job, TrySetting):
        return replace(job, wide=job.wide and renamed(job.wide), large=job.large and renamed(job.large))
    return job


class ProgressFile(Record, kw_only=True):
    """What an interrupted bisection goes on from."""

    format: int = FORMAT
    key: str  # a digest of all that stays the same from step to step
    device: str | None = None  # the one that `auto` chose
    cases: dict[str, tuple[Target, ...]] = {}  # by the op's name as typed, and the end that was swept
    steps: dict[str, BisectStep] = {}  # by target and step. A skipped one is not kept, and so is tried again.


class Steps:
    """Opens the steps of a history as sides, and remembers their outcomes in `out`, if it is given."""

    def __init__(
        self, history: History, config: Config, deadline: float, out: Path | None = None, key: str = ""
    ) -> None:
        self.history, self._deadline = history, deadline
        self.ends = history.steps[0], history.steps[-1]
        self._path, self.known = out and out / BISECT_PROGRESS, ProgressFile(key=key)
        if self._path and self._path.exists() and is_sealed(self._path):  # It holds code to run.
            with suppress(InputError):  # A damaged file costs only time.
                earlier = read_json(self._path, ProgressFile, remedy="")
                self.known = earlier if earlier.key == key else self.known
        self.config = replace(config, device=self.known.device or config.device)
        self._sides: dict[str, Side | BrokenImport] = {}
        self._open = ExitStack()

    def save(self) -> None:
        if self._path:
            write_json(self._path, replace(self.known, device=self.config.device))

    def close(self) -> None:
        self._sides.clear()
        self._open.close()

    def side(self, step: str) -> Side | BrokenImport:
        """Open a step, or raise AuditError. It stays open until `close`, since an end is used often."""
        if step not in self._sides:
            source = self._open.enter_context(self.history.source(step))
            limit_s = min(self.config.workers.start_timeout_s, max(self._deadline - time.monotonic(), 1))
            config = replace(self.config, workers=replace(self.config.workers, start_timeout_s=limit_s))
            try:
                side: Side | BrokenImport = self._open.enter_context(Side(config, source))
            except ImportFailed as failure:
                side = failure.how
            on = side.environment
            if isinstance(self.history, TorchHistory) and version(on.torch_version) != version(step):
                raise AuditError(f"Python imports torch {on.torch_version} in its place.")
            # Keep the device, or `auto` would silently pass over a GPU that another torch cannot use.
            self._sides[step], self.config = side, replace(self.config, device=on.device)
        return self._sides[step]

    def side_at_end(self, end: str) -> Side | BrokenImport:
        self._check_deadline()
        try:
            return self.side(end)
        except AuditError as error:
            self._check_deadline()
            raise type(error)(f"The end {self.history.label(end)} cannot be used. {error}") from None

    def outcome(self, target: Target, step: str) -> BisectStep:
        if known := self.known.steps.get(target.key_at(step)):
            return known
        self._check_deadline()
        try:
            side = self.side(step)
            state, detail = state_at(side, target, self._deadline)
            outcome = BisectStep(step, state, detail, side.environment.torch_git_version)
        except AuditError as error:
            outcome = BisectStep(step, "skipped", str(error))
        if outcome.state == "skipped":
            self._check_deadline()
        else:
            self.known.steps[target.key_at(step)] = outcome
            self.save()
        return outcome

    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def _check_deadline(self) -> None:
        if self.is_late():
            raise OutOfTime
