"""The one case that runs at every step of a bisection, and what it shows there."""

import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from auditbot.commands.bisect.lines import Line
from auditbot.config import Config
from auditbot.engine.process import ImportFailed, Source, Worker, run_job
from auditbot.engine.sides import Side
from auditbot.engine.speed import speed_symptoms
from auditbot.errors import AuditError, InputError
from auditbot.protocol.cases import job_for
from auditbot.protocol.messages import Attribute, BrokenImport, Count, Probe, Surveyed, Time, TrySetting
from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record, digest, error_gist
from auditbot.records.cases import Call, Case, Op, Placement, Setting
from auditbot.records.changes import BisectStep, StepState
from auditbot.records.findings import Finding, Sighting
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import NO_SIBLING, Fault, Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import Reason
from auditbot.runs.folder import BISECT_PROGRESS, is_sealed, write_json
from auditbot.runs.order import version

FixedJob = Probe | TrySetting | Count | Time | Attribute


class OutOfTime(Exception):
    """The deadline came before a step had an outcome."""


class FixedCase(Record, kw_only=True):
    finding: Finding
    op: str
    jobs: tuple[FixedJob, ...] = ()  # none if the finding is that the library does not import
    fault: Fault | None = None  # as this case showed it; None for a finding about speed
    other_faults: tuple[Fault, ...] = ()  # that it showed as well, and so do not hide this one
    call: Call | None = None
    too_heavy: tuple[Measurement, ...] = ()  # shapes that the sweep left out; a smaller one then counts


def fixed_case_of(finding: Finding, measurements: Sequence[Measurement], config: Config) -> FixedCase:
    evidence = finding.evidence
    if evidence and evidence.imported:
        return FixedCase(finding=finding, op=evidence.op, fault=evidence.fault)
    own = [m for m in measurements if evidence and m.op == evidence.op]
    seen = {replace(sighting, family="") for sighting in finding.sightings}
    showing = [(m, m.case) for m in own if m.case and Sighting.of(m.case, m.step) in seen]
    if evidence and evidence.fault:
        showing = [(m, case) for m, case in showing if _like(evidence.fault, m.faults)]
    if not evidence or not showing:
        raise InputError(f"The finding {finding.id} comes from no case of a sweep, so it cannot be bisected.")
    # The one that the issue shows. Only its confirmation has located a death.
    measured, case = max(
        showing,
        key=lambda p: (p[1].placement == evidence.placement, p[1].shape == evidence.shape, p[0].confirms),
    )
    call = calls_of(own)[case.call]
    fixed = FixedCase(finding=finding, op=evidence.op, call=call)
    if evidence.fault and (fault := _like(evidence.fault, measured.faults)):
        others = tuple(other for other in measured.faults if other != fault)
        probes = _jobs_for(fault, case, call, config)
        return replace(fixed, jobs=probes, fault=fault, other_faults=others)
    counted = {m.case.shape: m.case for m in own if m.case and m.counts and m.case.call == case.call}
    cases = [replace(each, call=0) for each in counted.values() if each.placement != Placement.KERNEL]
    jobs: list[FixedJob] = [Count(each, warm=not evidence.suspect) for each in cases]
    if measured.step == "time":
        timed = replace(case, call=0)
        jobs += [Time(timed), Attribute(timed), Time(timed)]  # Both timings must agree.
    too_heavy = tuple(
        replace(m, case=replace(m.case, call=0))
        for m in own
        if m.case and m.case.call == case.call and m.code == Reason.OVER_BUDGET
    )
    return replace(fixed, jobs=tuple(jobs), too_heavy=too_heavy)


def _like(shown: Fault, faults: Sequence[Fault]) -> Fault | None:
    def cause(fault: Fault) -> tuple[object, ...]:
        return fault.kind, None if fault.fatal else fault.culprit and fault.culprit.function

    return next((fault for fault in faults if cause(fault) == cause(shown)), None)


def _jobs_for(fault: Fault, case: Case, call: Call, config: Config) -> tuple[FixedJob, ...]:
    job = job_for(case, call, config.sweep.seeds if case.random else 1, fault)
    if not (fault.inputs and fault.case):
        return (job,)
    # That job passes over a special input that the plain call refuses, so those very lines run too.
    return job, Probe(replace(fault.case, setting=Setting.PLAIN), seeds=1)


def op_now(name: str, ops: Sequence[Op]) -> Op | None:
    """Follow an op that has moved to another module. Of several namesakes, none is chosen."""
    if op := next((op for op in ops if name in (op.name, *op.aliases)), None):
        return op
    found = namesakes(name, ops)
    return found[0] if len(found) == 1 else None


def namesakes(name: str, ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if op.name.rpartition(".")[2] == name.rpartition(".")[2]]


def with_names_now(job: FixedJob, ops: Sequence[Op]) -> FixedJob:
    """Return the job with each of the library's names spelled as at this step. Nothing else changes."""
    job = replace(job, case=_renamed(job.case, ops))
    return replace(job, wide=_renamed(job.wide, ops)) if isinstance(job, TrySetting) and job.wide else job


def _renamed(case: Case, ops: Sequence[Op]) -> Case:
    known = {name for op in ops for name in (op.name, *op.aliases)}
    moved: dict[str, str] = {}

    def follow(found: re.Match[str]) -> str:
        parts = found[0].split(".")
        names = [".".join(parts[:length]) for length in range(len(parts), 1, -1)]  # It may end in a method.
        for name in () if known.intersection(names) else names:
            if op := op_now(name, ops):
                moved[name] = op.name
                return op.name + found[0].removeprefix(name)
        return found[0]

    dotted = rf"(?<![\w.]){re.escape(case.op.partition('.')[0])}(?:\.\w+)+"
    op, setup, invocation = (re.sub(dotted, follow, text) for text in (case.op, case.setup, case.invocation))
    left = {f"import {name.rpartition('.')[0]}" for name in moved}
    imports = [line for line in case.imports.splitlines() if line not in left]
    imports += [f"import {name.rpartition('.')[0]}" for name in moved.values()]
    return replace(case, op=op, imports="\n".join(dict.fromkeys(imports)), setup=setup, invocation=invocation)


Judgement = tuple[StepState, str]  # with the reason for a skip

PRESENT: Judgement = ("present", "")
ABSENT: Judgement = ("absent", "")


def judge_import(fixed: FixedCase, fault: Fault) -> Judgement:
    """When torch drops a name, the first line to use it differs from commit to commit."""
    assert fixed.fault
    is_same = error_gist(fault.error) == error_gist(fixed.fault.error)
    is_same = is_same or (_same_line(fault, fixed.fault) and _error_type(fault) == _error_type(fixed.fault))
    return PRESENT if is_same else _another_way(fault)


def judge_fault(fixed: FixedCase, measurements: Sequence[Measurement]) -> Judgement:
    wanted, (measured, *on_its_input) = fixed.fault, measurements
    assert wanted
    # As in a sweep, a finding is gone when only a minor fault is left of it.
    faults = [fault for fault in measured.faults if wanted.minor or fault.minor in (None, NO_SIBLING)]
    if any(_same_cause(fault, wanted, in_torch=fixed.finding.owner == "torch") for fault in faults):
        return PRESENT
    for fault in faults:
        is_old = any(_same_cause(fault, other) for other in fixed.other_faults)
        is_beside = is_old or fault.fallback or fault.inputs != wanted.inputs
        if fault.ended_the_call or not is_beside:
            return _another_way(fault)
    is_refused = any(fault.minor and fault.inputs == wanted.inputs for fault in measured.faults)
    if not is_refused and not all(each.ran_to_its_end for each in on_its_input):
        return "skipped", f"It fails in another way with {wanted.inputs}"
    # Values that cannot be compared do not matter to an error, unless only some draws raise it.
    is_chance = measured.code == Reason.NOT_JUDGED and KINDS[wanted.kind].may_be_chance
    is_chance = is_chance and fixed.jobs[0].case.random
    needs_values = wanted.kind == "wrong-result" and measured.code
    if not measured.ran_to_its_end or is_chance or needs_values:
        return "skipped", f"Its outcome is unknown: {measured.reason or 'its values were not compared'}"
    return ABSENT


def judge_speed(fixed: FixedCase, op: Op, measured: Sequence[Measurement], config: Config) -> Judgement:
    finding = fixed.finding
    assert fixed.call
    if unknown := next((m for m in measured if m.outcome != "pass"), None):
        return "skipped", f"Its outcome is unknown: {unknown.reason}"
    catalog = Measurement(op=op.name, step="catalog", outcome="pass", calls=(fixed.call,))
    symptoms = speed_symptoms(op, [catalog, *measured, *fixed.too_heavy], config, confirmed=False)
    alike = [symptom for symptom in symptoms if symptom.kind == finding.kind]
    for symptom in alike:
        same_kernel = finding.aten_op and _kernel(symptom.aten_op) == _kernel(finding.aten_op)
        if same_kernel or _function(symptom.culprit) == _function(finding.culprit or ""):
            return PRESENT
    if alike:
        return "skipped", f"It is {finding.kind} in another place, {alike[0].location}"
    timings, least_s = (m.timing for m in measured if m.timing), config.timing.min_slow_ms / 1000
    if any(timing.verdict != "not slower" and timing.lost >= least_s for timing in timings):
        return "skipped", "Its times are not clearly on either side of the limit"
    return ABSENT


def _same_cause(fault: Fault, wanted: Fault, *, in_torch: bool = False) -> bool:
    """A function may move or be renamed, and an error's wording changes with torch."""
    if (fault.kind, fault.fatal) != (wanted.kind, wanted.fatal):
        return False
    if in_torch or (wanted.kind == "missing-op" and wanted.aten_op):
        return _kernel(fault.aten_op) == _kernel(wanted.aten_op)
    if wanted.fatal:  # A hang is caught wherever it happens to be.
        return fault.error == wanted.error
    if wanted.kind == "crash" and _error_type(fault) != _error_type(wanted):
        return False
    functions = {each.culprit and _function(each.culprit.function) for each in (fault, wanted)}
    is_same_tensor = _meets_a_tensor_of(fault, wanted) or _meets_a_tensor_of(wanted, fault)
    return len(functions) == 1 or _same_line(fault, wanted) or is_same_tensor


def _meets_a_tensor_of(fault: Fault, other: Fault) -> bool:
    """A misplaced tensor fails whichever function meets it first, so its name tells more than the place."""
    on_the_line = set(re.findall(r"[\w.]+", fault.culprit.source if fault.culprit else ""))
    on_the_line |= {name.rpartition(".")[0] for name in on_the_line}  # A method of it may be called.
    return any(fault.tensors.get(name) == other.tensors.get(name) == "cpu" for name in on_the_line)


def _same_line(one: Fault, other: Fault) -> bool:
    return bool(one.culprit and other.culprit and one.culprit.source == other.culprit.source != "")


def _function(culprit: str) -> str:
    return culprit.rpartition(":")[2]


def _kernel(aten_op: str | None) -> str:
    return (aten_op or "").partition(".")[0]


def _error_type(fault: Fault) -> str:
    return fault.error.partition(":")[0]


def _another_way(fault: Fault) -> Judgement:
    place = f" in {fault.culprit.location}" if fault.culprit else ""
    return "skipped", f"It fails in another way{place}: {fault.error.splitlines()[0]:.200}"


_ASK = """\
import importlib.metadata as m, importlib.util as u, json, sys
spec = u.find_spec(sys.argv[1])
places = [*(spec.submodule_search_locations or [spec.origin])] if spec else []
found = [(d.metadata["Name"], d.version) for d in m.distributions()]
print(json.dumps({"versions": {n.lower(): v for n, v in found[::-1] if n and v}, "library": places}))
"""


class Installed(Record):
    """What the workers' Python has."""

    versions: dict[str, str]  # by package
    library: list[str]  # its folder or its only file, if it is there


def installed_in(python: Path, library: str) -> Installed:
    try:
        command = [str(python), "-P", "-c", _ASK, library.partition(".")[0]]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return msgspec.json.decode(done.stdout.splitlines()[-1], type=Installed)
    except (OSError, subprocess.CalledProcessError, IndexError, msgspec.DecodeError):
        raise InputError(f"{python} cannot list its packages. Check that it runs.") from None


class Remembered(Record, kw_only=True):
    format: int = FORMAT
    key: str  # a digest of all that stays the same from step to step
    device: str | None = None  # the one that `auto` chose
    cases: dict[str, tuple[FixedCase, ...]] = {}  # by the op's name as typed, and the end that was swept
    steps: dict[str, BisectStep] = {}  # by fixed case and step. A skipped one is tried again.


class Memory:
    def __init__(self, out: Path | None, key: str) -> None:
        """With no folder, nothing is kept. What was found under another key is of no use."""
        self._path, self.known = out and out / BISECT_PROGRESS, Remembered(key=key)
        if self._path and self._path.exists() and is_sealed(self._path):  # It holds cases to run.
            with suppress(InputError):  # A damaged file costs only time.
                earlier = read_json(self._path, Remembered, remedy="")
                self.known = earlier if earlier.key == key else self.known

    def save(self) -> None:
        if self._path:
            write_json(self._path, self.known)


@dataclass(frozen=True)
class Visit:
    worker: Worker
    found: Surveyed | BrokenImport

    @property
    def environment(self) -> Environment:
        return self.found.environment


class Stepper:
    def __init__(self, line: Line, config: Config, python: Path, memory: Memory, deadline: float) -> None:
        self.line, self.memory, self._python, self._deadline = line, memory, python, deadline
        # A pool's other workers would not be at the step.
        self.config = replace(config, workers=replace(config.workers, count=1))
        self.config = replace(self.config, device=memory.known.device or config.device)
        self._visits: dict[str, Visit] = {}
        self._open = ExitStack()

    def visit(self, step: str) -> Visit:
        """Return a worker at a step. It stays until `close`, since an end is asked several things."""
        if step not in self._visits:
            first_on_path = self._open.enter_context(self.line.opened(step))
            limit_s = min(self.config.workers.start_timeout_s, max(self._deadline - time.monotonic(), 1))
            config = replace(self.config, workers=replace(self.config.workers, start_timeout_s=limit_s))
            library, torch = (None, first_on_path) if self.line.over == "torch" else (first_on_path, None)
            try:
                side = self._open.enter_context(Side(config, Source(library, torch, self._python)))
                visit = Visit(side.worker, side.survey)
            except ImportFailed as failure:
                visit = Visit(Worker(config), failure.how)
            on = visit.environment
            if self.line.over == "torch" and version(on.torch_version) != version(step):
                raise AuditError(f"The worker got torch {on.torch_version} in its place.")
            # Or `auto` would pass over a GPU that one torch cannot use.
            self.config = replace(self.config, device=on.device)
            self.memory.known = replace(self.memory.known, device=on.device)
            self._visits[step] = visit
        return self._visits[step]

    def visit_end(self, end: str) -> Visit:
        self._mind_the_time()
        try:
            return self.visit(end)
        except AuditError as error:
            self._mind_the_time()
            error_type = InputError if isinstance(error, InputError) else AuditError
            raise error_type(f"The end {self.line.label(end)} cannot be used. {error}") from None

    def close(self) -> None:
        self._visits.clear()
        self._open.close()

    def remembers(self, fixed: FixedCase, step: str) -> bool:
        return _key(fixed, step) in self.memory.known.steps

    def outcome(self, fixed: FixedCase, step: str) -> BisectStep:
        if known := self.memory.known.steps.get(_key(fixed, step)):
            return known
        self._mind_the_time()
        try:
            visit = self.visit(step)
            outcome = BisectStep(step, *self._judged(fixed, visit), visit.environment.torch_git_version)
        except AuditError as error:
            outcome = BisectStep(step, "skipped", str(error))
        if outcome.state == "skipped":
            self._mind_the_time()
        else:
            self.memory.known.steps[_key(fixed, step)] = outcome
            self.memory.save()
        return outcome

    def _mind_the_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def _judged(self, fixed: FixedCase, visit: Visit) -> Judgement:
        found, worker = visit.found, visit.worker
        if isinstance(found, BrokenImport):
            if fixed.jobs:
                return "skipped", f"The library does not import: {found.fault.error.splitlines()[0]:.200}"
            return judge_import(fixed, found.fault)
        if not fixed.jobs:
            return ABSENT
        if not (op := op_now(fixed.op, found.ops)):
            return _without_the_op(fixed.op, found)
        worker.stop()  # A fresh process, as for a confirmation.
        worker.use_for_timing(any(isinstance(job, Time) for job in fixed.jobs))
        jobs = (with_names_now(job, found.ops) for job in fixed.jobs)
        measured = [run_job(worker, job, self.config.sweep.timeout_s, self._deadline) for job in jobs]
        if fixed.fault:
            return judge_fault(fixed, measured)
        return judge_speed(fixed, op, measured, self.config)


def _without_the_op(op: str, survey: Surveyed) -> Judgement:
    if namesakes(op, survey.ops):
        return "skipped", f"{op} is not there, and several ops have its short name"
    for module, error in survey.broken_modules.items():
        if module.split(".")[:2] == op.split(".")[:2]:
            return "skipped", f"{module} does not import: {error.splitlines()[0]:.200}"
    return "no-op", ""


def _key(fixed: FixedCase, step: str) -> str:
    return f"{digest((fixed.finding.id, fixed.jobs))} {step}"
