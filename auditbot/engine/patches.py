"""The stages that give an issue its failing test and its verified patch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import median

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.faults import lacks_the_whole_kernel
from auditbot.engine.findings import Symptom
from auditbot.engine.pool import Ask, Pool
from auditbot.protocol.cases import make_case, other_small_case, setting_job
from auditbot.protocol.messages import (
    Probe,
    Propose,
    ProposeRepairs,
    Recheck,
    RunTest,
    TrySetting,
    Verify,
    VerifyPatch,
    WriteTest,
)
from auditbot.records.cases import FAMILIES, SMALLEST_SHAPES, Call, Case, Placement, Setting, Shape
from auditbot.records.explanations import Fix, Rewrite
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement, calls_of
from auditbot.records.verdicts import Reason


class Mending:
    """It changes the first symptom of each cause, which is the one that an issue shows."""

    def __init__(self, measured: Mapping[str, list[Measurement]], pool: Pool) -> None:
        self._measured, self._pool = measured, pool
        self._rounds = 0
        faults = (fault for each in measured.values() for m in each for fault in m.faults)
        self._known = sorted(set(map(_cause, faults)))

    def run(self, causes: Sequence[list[Symptom]]) -> None:
        causes = [cause for cause in causes if cause[0].owner == "library" and not cause[0].minor]
        candidates = {id(cause): [fix.rewrite for fix in cause[0].evidence.fixes] for cause in causes}

        def prepare(cause: list[Symptom], ask: Ask) -> None:
            candidates[id(cause)] += self._prepare(cause, ask)

        def verify(cause: list[Symptom], ask: Ask) -> None:
            self._verify(cause, candidates[id(cause)], ask)

        self._stage("Writing tests", [cause for cause in causes if _has_a_test(cause[0])], prepare)
        self._stage("Running tests", [c for c in causes if c[0].evidence.test], _run_test, fresh=True)
        while waiting := [cause for cause in causes if candidates[id(cause)]]:
            self._rounds += 1  # Each patch needs a fresh process, so a round tries one for each cause.
            self._stage(f"Verifying patches, round {self._rounds}", waiting, verify, fresh=True)

    def _stage(
        self,
        title: str,
        causes: list[list[Symptom]],
        task: Callable[[list[Symptom], Ask], None],
        *,
        fresh: bool = False,
    ) -> None:
        if causes:
            # Verifying imports much of torch, which each fresh process would do again.
            preloads = self._rounds > 0 and fresh and len(causes) > len(self._pool.workers) * 2
            self._pool.run(title, causes, task, confirms=fresh, preloads=preloads)

    def _prepare(self, cause: list[Symptom], ask: Ask) -> tuple[Rewrite, ...]:
        """Add the test and the stray tensor's place, and return the repairs to try."""
        case, fault = cause[0].case, cause[0].evidence.fault
        assert fault
        test = ask(WriteTest(case, fault, self._job_of(case) if fault.case else None)).test
        _add(cause, test=test)
        if not _may_have_a_repair(case, fault):
            return ()
        proposed = ask(ProposeRepairs(fault.case or case, fault))
        _add(cause, stray=proposed.stray)
        return proposed.rewrites

    def _job_of(self, case: Case) -> TrySetting:
        call = calls_of(self._measured[case.op])[case.call]
        return setting_job(case.op, call, case.placement, case.call, case.setting)

    def _verify(self, cause: list[Symptom], candidates: list[Rewrite], ask: Ask) -> None:
        rewrite, shown = candidates.pop(0), cause[0]
        fixes, test = shown.evidence.fixes, shown.evidence.test
        earlier = next((fix for fix in fixes if fix.rewrite == rewrite), None)
        if not earlier and not test:
            candidates.clear()  # Nothing would show that it mends anything.
            return
        fix = ask(self._patch_job(cause, rewrite, is_compared=earlier is not None)).fix
        if earlier:
            kept = (_joined(each, fix) if each is earlier else each for each in fixes)
            _add(cause, fixes=tuple(filter(None, kept)))
        elif fix:
            _add(cause, fixes=(fix,))
            candidates.clear()

    def _patch_job(self, cause: list[Symptom], rewrite: Rewrite, *, is_compared: bool) -> VerifyPatch:
        shown = cause[0]
        small = [] if is_compared else self._small_cases(shown.case)
        return VerifyPatch(
            shown.case,
            rewrite=rewrite,
            kind=shown.kind,
            cause=_cause(shown.evidence.fault) if shown.evidence.fault else "",
            test=shown.evidence.test.source if shown.evidence.test else None,
            small_cases=small,
            affected=[self._small_cases(symptom.case)[0] for symptom in cause],
            rechecks=[recheck for symptom in cause for recheck in self._rechecks(symptom, symptom is shown)],
            known=self._known,
        )

    def _small_cases(self, case: Case) -> list[Case]:
        call = calls_of(self._measured[case.op])[case.call]
        other = [other_small_case(case.op, call, case.placement, case.call)] if call.sizes else []
        return [make_case(case.op, call, case.placement, index=case.call), *other]

    def _rechecks(self, symptom: Symptom, is_shown: bool) -> Iterator[Recheck]:
        """Yield the op's probes that showed the fault, and its other plain ones of that call.

        The op that the issue shows also runs its other calls, and that call's settings.
        """
        own = _cause(symptom.evidence.fault) if symptom.evidence.fault else None
        for m in self._measured[symptom.case.op]:
            if not m.case or m.step != "probe" or m.confirms or not (m.faults or m.ran_to_its_end):
                continue
            had = [_cause(fault) for fault in m.faults]
            is_plain, is_same_call = m.case.setting == Setting.PLAIN, m.case.call == symptom.case.call
            is_near = (is_plain or is_same_call) if is_shown else (is_plain and is_same_call)
            is_wanted = own in had or (is_near and m.case.shape == Shape.BASE)
            if is_wanted and not any(fault.fatal and _cause(fault) != own for fault in m.faults):
                yield Recheck(Probe(m.case, seeds=1) if is_plain else self._job_of(m.case), had)


def _cause(fault: Fault) -> str:
    return f"{fault.kind} {fault.culprit.function if fault.culprit else ''}"


def _has_a_test(symptom: Symptom) -> bool:
    """A fallback is no error, and a test that hangs would stop a suite."""
    fault = symptom.evidence.fault
    return fault is not None and not fault.fallback and not fault.hung


def _may_have_a_repair(case: Case, fault: Fault) -> bool:
    family = FAMILIES.get(case.setting)
    is_fit = {"unsupported-dtype": family == "precision", "crash": family == "layout"}
    return not fault.fatal and is_fit.get(fault.kind, fault.kind == "device-placement")


def _run_test(cause: list[Symptom], ask: Ask) -> None:
    """Keep the test only if a fresh process sees it fail as the finding does."""
    test, fault = cause[0].evidence.test, cause[0].evidence.fault
    assert test
    assert fault
    ran = ask(RunTest(cause[0].case, test))
    failure = ran.test.failure if ran.test else ran.reason or ""
    is_of_values = fault.assertion or fault.difference
    expected = "AssertionError" if is_of_values else fault.exception
    fails_alike = ran.code == Reason.DIED if fault.fatal else expected in failure
    _add(cause, test=replace(test, failure=failure) if fails_alike else None)


def _joined(compared: Fix, on_a_copy: Fix | None) -> Fix | None:
    """Return a rewrite that was timed and compared, if its patch passed too."""
    if not on_a_copy:
        return None
    more = (text for text in on_a_copy.unchecked if text.startswith("`"))  # These name other ops.
    return replace(compared, on_a_copy=True, unchecked=(*more, *compared.unchecked))


def _add(cause: list[Symptom], **evidence: object) -> None:
    cause[0] = replace(cause[0], evidence=replace(cause[0].evidence, **evidence))


def worth_attributing(measurements: Iterable[Measurement], config: Config) -> tuple[list[Case], list[Case]]:
    """Return the cases that may be slow paths; then the other losses, and the costliest at each shape."""
    timed = [
        (m.case, m.timing)
        for m in measurements
        if m.case and m.timing and not m.confirms and m.case.placement != Placement.KERNEL
    ]
    by_shape: dict[Shape, list[tuple[float, Case]]] = defaultdict(list)
    for case, timing in timed:
        by_shape[case.shape].append((median(timing.device), case))
    least_s = config.timing.min_slow_ms / 1000
    losses = [c for c, t in timed if t.verdict == "slower" and median(t.device) - t.floor >= least_s]
    # A kernel's table needs every shape, but only a loss at a large one can be a slow path.
    large_losses = {(case.op, case.call) for case in losses if case.shape not in SMALLEST_SHAPES}
    suspects = [case for case, _ in timed if (case.op, case.call) in large_losses]
    for pairs in by_shape.values():
        losses += [case for _, case in sorted(pairs, key=lambda pair: -pair[0])[: config.explain.costliest]]
    return suspects, [case for case in dict.fromkeys(losses) if case not in suspects]


def may_have_a_fix(symptom: Symptom) -> bool:
    fault = symptom.evidence.fault
    # A detour through the CPU would also slow down every call that the kernel does take.
    needs_a_detour = fault is not None and lacks_the_whole_kernel(fault) and not fault.case
    is_fixable = KINDS[symptom.kind].has_rewrites and (not fault or needs_a_detour)
    is_fixable = is_fixable and (symptom.kind != "slow-path" or symptom.evidence.kernel is not None)
    return is_fixable and symptom.owner == "library" and symptom.culprit.partition(":")[2] != ""


def find_fixes(symptom: Symptom, calls: Sequence[Call], ask: Ask) -> list[Fix]:
    """Try each rewrite as a job of its own, so that one that crashes or hangs costs only itself."""
    case, call = symptom.case, calls[symptom.case.call]
    small = [make_case(case.op, call, case.placement, index=case.call)]
    small += [other_small_case(case.op, call, case.placement, case.call)] if call.sizes else []
    timed = None if symptom.evidence.fault else case
    proposed = ask(Propose(case, symptom.culprit)).rewrites
    return [fix for rewrite in proposed if (fix := ask(Verify(case, rewrite, small, timed)).fix)]


def with_fixes(symptom: Symptom, fixes: Sequence[Fix], config: Config) -> Symptom:
    def gain(fix: Fix) -> float:
        return fix.gains[0].sure_factor if fix.gains else 0

    def gains_much(fix: Fix) -> bool:
        saved = (min(each.before) - median(each.after) for each in fix.gains[:1])
        return gain(fix) >= config.explain.issue_gain and sum(saved) >= config.timing.min_lost_ms / 1000

    if symptom.kind == "inefficient":  # The first gain decides, and waste is judged on the CPU.
        fixes = [replace(fix, gains=fix.gains[::-1]) for fix in fixes]
    best_first = tuple(sorted(fixes, key=gain, reverse=True))
    symptom = replace(symptom, evidence=replace(symptom.evidence, fixes=best_first))
    if symptom.minor and KINDS[symptom.kind].is_speed and any(map(gains_much, fixes)):
        return replace(symptom, minor=False, rests_on_timing=True)
    return symptom
