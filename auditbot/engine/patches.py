"""The stages that give an issue its failing test and its verified patches."""

import dataclasses
import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.faults import lacks_the_whole_kernel
from auditbot.engine.findings import Symptom
from auditbot.engine.patched_source import PatchedSource
from auditbot.engine.pool import Ask
from auditbot.engine.process import Worker, run_job
from auditbot.engine.sides import Side
from auditbot.engine.verification import Rejected, RunJob, Verifier
from auditbot.errors import AuditError
from auditbot.protocol.cases import setting_job
from auditbot.protocol.library_source import LibrarySource
from auditbot.protocol.messages import Propose, RunTest, WriteTest
from auditbot.records.base import digest
from auditbot.records.cases import FAMILIES
from auditbot.records.causes import Cause
from auditbot.records.explanations import VerifiedPatch
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.verdicts import Reason, Unknown


class PatchedCopy:
    """A side for one patch at a time. The library itself is only read."""

    def __init__(self, original: Worker, stack: ExitStack) -> None:
        """The side is opened for the first patch, and `stack` closes it."""
        self.original, self._stack = original, stack
        self._side: Side | None = None

    @property
    def unpatched(self) -> PatchedSource:
        ready = self.original.start()
        return PatchedSource(LibrarySource(ready.library_root, (), ready.prefix))

    @contextmanager
    def running(self, patched: PatchedSource, *, for_timing: bool) -> Iterator[Worker]:
        """Yield a fresh worker that imports the patched source."""
        texts = tuple((patched.source.path_of(file), text) for file, text in patched.texts.items())
        source = dataclasses.replace(self.original.source, edited=texts)
        side = self._side = self._side or self._stack.enter_context(Side(self.original.config, source))
        side.worker.source = source
        side.worker.stop()
        side.worker.use_for_timing(for_timing)
        try:
            yield side.worker
        finally:
            side.worker.stop()


class PatchStages:
    """A finding is the list of its symptoms here. The stages add to the first, which its issue shows."""

    def __init__(self, measured: Mapping[str, list[Measurement]], side: Side) -> None:
        self._measured, self._pool = measured, side.pool
        self._environment, self._config = side.environment, side.config
        whole = {op for op in measured if all(m.code != Reason.OUT_OF_TIME for m in measured[op])}
        left_out = (op for op in side.ops.values() if op.name not in whole)
        self._is_partial = any(side.config.audited.why_skipped(op) is None for op in left_out)
        faults = (fault for each in measured.values() for m in each for fault in m.faults)
        self._known = {Cause.of_fault(fault) for fault in faults if not fault.behind}

    def run(self, findings: Sequence[list[Symptom]]) -> None:
        pool = self._pool
        pool.run("Writing tests", [each for each in findings if _gets_a_test(each[0])], self._write_test)
        tested = [each for each in findings if each[0].evidence.test]
        pool.run("Running tests", tested, _run_test, confirms=True)
        patched = [each for each in findings if may_have_a_patch(each[0])]
        idle: queue.LifoQueue[PatchedCopy] = queue.LifoQueue()

        def patch(symptoms: list[Symptom], _: Ask) -> None:
            copy = idle.get()
            try:
                self._patch(symptoms, copy)
            finally:
                idle.put(copy)

        with ExitStack() as stack:
            # Two processes on Apple's GPU can fail each other's work.
            workers = pool.workers[: self._config.devices[self._config.device].max_workers or None]
            for worker in reversed(workers):  # The first has started already, and is taken first.
                idle.put(PatchedCopy(worker, stack))
            pool.run("Verifying patches", [each for each in patched if each[0].evidence.fault], patch)
            pool.run_alone("Timing patches", [each for each in patched if not each[0].evidence.fault], patch)

    def _write_test(self, symptoms: list[Symptom], ask: Ask) -> None:
        case, fault = symptoms[0].case, symptoms[0].evidence.fault
        assert fault
        call = calls_of(self._measured[case.op])[case.call]
        setting = setting_job(case.op, call, case.placement, case.call, case.setting) if fault.case else None
        _add(symptoms, test=ask(WriteTest(case, fault, setting)).test)

    def _patch(self, symptoms: list[Symptom], copy: PatchedCopy) -> None:
        """Try every rewrite, to offer the best. Of the repairs, the first that works is enough.

        Where a patch gets a call further, and the call then fails in the same way, it grows by a step.
        """
        shown, verified = symptoms[0], list[VerifiedPatch]()
        proposed = self._on(copy.original)(Propose(shown.case, shown.culprit, shown.evidence.fault))
        _add(symptoms, stray=proposed.stray)
        waiting = [(copy.unpatched, step, shown.evidence.fault) for step in proposed.patches]
        for _ in range(self._config.explain.patch_tries):
            if not waiting or (verified and not KINDS[shown.kind].has_rewrites):
                break
            earlier, step, fault = waiting.pop(0)
            try:
                patched = earlier.with_step(step)
            except (OSError, ValueError):
                continue
            tried = self._tried(symptoms, patched, copy)
            verified += filter(None, [tried.fix])
            further = [(patched, each, tried.faults[0]) for each in tried.patches]
            has_moved_on = further and fault and tried.faults[0].frames != fault.frames
            waiting = further + waiting if has_moved_on else waiting + further
        symptoms[0] = _with_patches(symptoms[0], verified, self._config)

    def _tried(self, symptoms: list[Symptom], patched: PatchedSource, copy: PatchedCopy) -> Measurement:
        """The journal gets one line for a patch. What a patched copy measures is not the sweep's."""
        case, is_timed, patch = symptoms[0].case, not symptoms[0].evidence.fault, patched.patch
        key = digest((case, symptoms[0].cause.id(self._config.library), patch))
        if (earlier := self._pool.journal.get(key)) and not earlier.patches:
            return earlier
        line = Measurement(op=case.op, step="verify", outcome="pass", key=key, case=case)
        verifier = Verifier(
            symptoms, self._measured, self._known, self._config, self._environment, self._is_partial
        )
        remaining: tuple[Fault, ...] = ()
        try:
            with copy.running(patched, for_timing=is_timed) as worker:
                try:
                    fix = verifier.verify(patch, self._on(copy.original), self._on(worker))
                    line = replace(line, fix=fix)
                except Rejected as rejection:
                    line = line.as_unknown(Unknown(rejection.code, str(rejection)))
                    if (job := rejection.next_step) and job.fault:
                        line, remaining = replace(line, patches=self._on(worker)(job).patches), (job.fault,)
        except (AuditError, OSError) as error:
            line = line.as_unknown(Unknown(Reason.OTHER, f"the patched copy does not start: {error}"))
        self._pool.journal.add(line)
        return replace(line, faults=remaining)

    def _on(self, worker: Worker) -> RunJob:
        return lambda job: run_job(worker, job, self._config.sweep.timeout_s, self._pool.deadline)


def _gets_a_test(symptom: Symptom) -> bool:
    """A fallback is no error, a test that hangs would stop a suite, and one may meet another error first."""
    fault, merits_issue = symptom.evidence.fault, symptom.owner == "library" and not symptom.minor
    return merits_issue and fault is not None and not (fault.fallback or fault.hung or fault.behind)


def _run_test(symptoms: list[Symptom], ask: Ask) -> None:
    """Keep the test only if a fresh process sees it fail as the finding does."""
    test, fault = symptoms[0].evidence.test, symptoms[0].evidence.fault
    assert test
    assert fault
    ran = ask(RunTest(symptoms[0].case, test))
    failure = ran.test.failure if ran.test else ran.detail
    exception = "AssertionError" if fault.assertion or fault.difference else fault.exception
    fails_alike = ran.code == Reason.DIED if fault.fatal else failure.startswith(exception)
    _add(symptoms, test=replace(test, failure=failure) if fails_alike else None)


def may_have_a_patch(symptom: Symptom) -> bool:
    fault, kind = symptom.evidence.fault, symptom.kind
    if symptom.owner != "library" or (fault and (fault.fatal or fault.behind)):
        return False
    if not KINDS[kind].has_rewrites:
        family = FAMILIES.get(symptom.case.setting)
        is_in_setting = (kind, family) in (("unsupported-dtype", "precision"), ("crash", "layout"))
        has_a_repair = kind == "device-placement" or symptom.is_about_float64 or is_in_setting
        return _gets_a_test(symptom) and has_a_repair
    if fault:  # A detour through the CPU would also slow down every call that the kernel does take.
        return lacks_the_whole_kernel(fault) and not fault.case
    return kind != "slow-path" or symptom.evidence.kernel is not None


def _with_patches(symptom: Symptom, patches: Sequence[VerifiedPatch], config: Config) -> Symptom:
    """Put the fastest first. One that gains much makes a minor loss worth an issue."""

    def gain(patch: VerifiedPatch) -> float:
        return patch.gains[0].sure_factor if patch.gains else 0

    def gains_much(patch: VerifiedPatch) -> bool:
        saved_s = sum(min(each.before) - median(each.after) for each in patch.gains[:1])
        return gain(patch) >= config.explain.issue_gain and saved_s >= config.timing.min_lost_ms / 1000

    if symptom.kind == "inefficient":  # The first gain decides, and waste is judged on the CPU.
        patches = [replace(patch, gains=patch.gains[::-1]) for patch in patches]
    best_first = tuple(sorted(patches, key=gain, reverse=True))
    symptom = replace(symptom, evidence=replace(symptom.evidence, fixes=best_first))
    if symptom.minor and any(map(gains_much, patches)):
        return replace(symptom, minor=False, rests_on_timing=True)
    return symptom


def _add(symptoms: list[Symptom], **evidence: object) -> None:
    symptoms[0] = replace(symptoms[0], evidence=replace(symptoms[0].evidence, **evidence))
