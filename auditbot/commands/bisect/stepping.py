"""Starts a worker at a step, and runs the fixed case there; at an end, also a sweep of the op."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from auditbot.commands.bisect import judging
from auditbot.commands.bisect.fixed_case import FixedCase, namesakes, op_now, with_names_now
from auditbot.commands.bisect.line import Line
from auditbot.commands.bisect.memory import Memory
from auditbot.commands.bisect.search import OutOfTime
from auditbot.config import Config
from auditbot.engine.pool.process import ImportFailed, Worker
from auditbot.engine.pool.supervision import run_job
from auditbot.engine.running import survey_with
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import BrokenImport, Surveyed, Time
from auditbot.records.bisections import BisectStep
from auditbot.records.digests import digest
from auditbot.records.runs import Environment
from auditbot.runs.ordering import version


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
            worker = self._open.enter_context(closing(Worker(config, first_on_path, self._python)))
            try:
                visit = Visit(worker, survey_with(worker))
            except ImportFailed as failure:
                visit = Visit(worker, failure.how)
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

    def _judged(self, fixed: FixedCase, visit: Visit) -> judging.Judgement:
        found, worker = visit.found, visit.worker
        if isinstance(found, BrokenImport):
            if fixed.jobs:
                return "skipped", f"The library does not import: {found.fault.error.splitlines()[0]:.200}"
            return judging.judge_import(fixed, found.fault)
        if not fixed.jobs:
            return judging.ABSENT
        if not (op := op_now(fixed.op, found.ops)):
            return _without_the_op(fixed.op, found)
        worker.stop()  # A fresh process, as for a confirmation.
        worker.use_for_timing(any(isinstance(job, Time) for job in fixed.jobs))
        jobs = (with_names_now(job, found.ops) for job in fixed.jobs)
        measured = [run_job(worker, job, self.config.sweep.timeout_s, self._deadline) for job in jobs]
        if fixed.fault:
            return judging.judge_fault(fixed, measured)
        return judging.judge_speed(fixed, op, measured, self.config)


def _without_the_op(op: str, survey: Surveyed) -> judging.Judgement:
    if namesakes(op, survey.ops):
        return "skipped", f"{op} is not there, and several ops have its short name"
    for module, error in survey.broken_modules.items():
        if module.split(".")[:2] == op.split(".")[:2]:
            return "skipped", f"{module} does not import: {error.splitlines()[0]:.200}"
    return "no-op", ""


def _key(fixed: FixedCase, step: str) -> str:
    return f"{digest((fixed.finding.id, fixed.jobs))} {step}"
