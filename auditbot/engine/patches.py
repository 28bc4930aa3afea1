"""The stages that give an issue its failing test and its verified patches."""

import dataclasses
import queue
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.faults import lacks_the_whole_kernel
from auditbot.engine.findings import Symptom
from auditbot.engine.pool import Ask, Pool
from auditbot.engine.process import Worker, run_job
from auditbot.engine.sides import Side
from auditbot.engine.verification import Rejected, RunJob, Verifier
from auditbot.errors import AuditError
from auditbot.protocol.cases import setting_job
from auditbot.protocol.messages import Propose, RunTest, WriteTest
from auditbot.records.base import digest
from auditbot.records.cases import FAMILIES
from auditbot.records.causes import Cause
from auditbot.records.explanations import Patch, VerifiedPatch, edited
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Measurement, calls_of
from auditbot.records.runs import Environment
from auditbot.records.verdicts import Reason, Unknown


class PatchedCopy:
    """A side for one patch at a time. The library itself is only read."""

    def __init__(self, original: Worker, stack: ExitStack) -> None:
        """The copy is made for the first patch, and `stack` removes it."""
        self.original, self._stack = original, stack
        self._side: Side | None = None

    @contextmanager
    def with_patch(self, patch: Patch, *, for_timing: bool) -> Iterator[Worker]:
        """Yield a fresh worker that imports the patched source."""
        side = self._side = self._side or self._open()
        file = side.library_root.parent / patch.file
        source = file.read_bytes()
        side.worker.stop()
        side.worker.use_for_timing(for_timing)
        try:
            _overwrite(file, edited(source.decode(), patch.edits).encode())
            yield side.worker
        finally:
            side.worker.stop()
            _overwrite(file, source)

    def _open(self) -> Side:
        root = Path(self.original.start().library_root)
        folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="auditbot-")))
        if root.is_dir():
            hidden = shutil.ignore_patterns(".*")
            shutil.copytree(root, folder / root.name, ignore=hidden, ignore_dangling_symlinks=True)
        else:
            shutil.copy(root, folder)
        source = dataclasses.replace(self.original.source, library=folder, is_edited=True)
        return self._stack.enter_context(Side(self.original.config, source))


def _overwrite(file: Path, content: bytes) -> None:
    """Replace a copied file and drop its bytecode. The original may have been read-only."""
    for path in (file, *file.parent.glob(f"__pycache__/{file.stem}.*")):
        path.parent.chmod(0o700)
        path.unlink()
    file.write_bytes(content)


class PatchStages:
    """A finding is the list of its symptoms here. The stages add to the first, which its issue shows."""

    def __init__(self, measured: Mapping[str, list[Measurement]], pool: Pool, on: Environment) -> None:
        self._measured, self._pool, self._environment = measured, pool, on
        self._config = pool.workers[0].config
        self._known = {Cause.of_fault(f) for each in measured.values() for m in each for f in m.faults}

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
        """Try every rewrite, to offer the best. Of the repairs, the first that works is enough."""
        shown, verified = symptoms[0], list[VerifiedPatch]()
        proposed = self._on(copy.original)(Propose(shown.case, shown.culprit, shown.evidence.fault))
        _add(symptoms, stray=proposed.stray)
        for patch in proposed.patches:
            if not verified or KINDS[shown.kind].has_rewrites:
                verified += filter(None, [self._verified(symptoms, patch, copy).fix])
        symptoms[0] = _with_patches(symptoms[0], verified, self._config)

    def _verified(self, symptoms: list[Symptom], patch: Patch, copy: PatchedCopy) -> Measurement:
        """The journal gets one line for a patch. What a patched copy measures is not the sweep's."""
        case, is_timed = symptoms[0].case, not symptoms[0].evidence.fault
        key = digest((case, symptoms[0].cause.id(self._config.library), patch))
        if earlier := self._pool.journal.get(key):
            return earlier
        line = Measurement(op=case.op, step="verify", outcome="pass", key=key, case=case)
        verifier = Verifier(symptoms, self._measured, self._known, self._config, self._environment)
        try:
            with copy.with_patch(patch, for_timing=is_timed) as worker:
                line = replace(line, fix=verifier.verify(patch, self._on(copy.original), self._on(worker)))
        except Rejected as rejection:
            line = line.as_unknown(Unknown(rejection.code, str(rejection)))
        except (AuditError, OSError) as error:
            line = line.as_unknown(Unknown(Reason.OTHER, f"the patched copy does not start: {error}"))
        self._pool.journal.add(line)
        return line

    def _on(self, worker: Worker) -> RunJob:
        return lambda job: run_job(worker, job, self._config.sweep.timeout_s, self._pool.deadline)


def _gets_a_test(symptom: Symptom) -> bool:
    """A fallback is no error, and a test that hangs would stop a suite."""
    fault, merits_issue = symptom.evidence.fault, symptom.owner == "library" and not symptom.minor
    return merits_issue and fault is not None and not fault.fallback and not fault.hung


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
    if symptom.owner != "library" or (fault and fault.fatal):
        return False
    if not KINDS[kind].has_rewrites:
        family = FAMILIES.get(symptom.case.setting)
        is_in_setting = (kind, family) in (("unsupported-dtype", "precision"), ("crash", "layout"))
        return _gets_a_test(symptom) and (kind == "device-placement" or is_in_setting)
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
