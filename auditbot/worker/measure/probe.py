"""Runs a case on the CPU and on the device, and says what went wrong on the device alone."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from auditbot.protocol import error_kinds
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.reasons import Reason
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.judge.compare import explain
from auditbot.worker.judge.shadow import shadowed
from auditbot.worker.judge.values import NotComparable, outputs_of, wrong_values
from auditbot.worker.measure.blame import blame_placement, is_misplacement
from auditbot.worker.measure.locating import located


@dataclass
class _Attempt:
    """One seed that passed on the CPU."""

    faults: list[Fault] = field(default_factory=list)
    doubt: str | None = None
    used_device: bool = True
    values_checked: bool = False


def probe(case: Case, bench: Bench, seeds: int, *, watch_kernels: bool = False) -> Measurement:
    """With `watch_kernels`, a death of this process tells the parent which kernel was running."""
    if not bench.sides_used and not watch_kernels:
        # A fresh process starts as the reproducer does, without whatever a run on the CPU would cache.
        with suppress(*CASE_ERRORS):
            bench.run(case, bench.device.type)
    attempts, cpu_error = [], None
    for seed in range(seeds):
        attempt = _attempt(case, seed, bench, watch_kernels)
        if isinstance(attempt, str):
            cpu_error = attempt
            continue
        attempts.append(attempt)
        if not bench.device.is_healthy():
            seeds = seed + 1
            break
    faults, doubts = _steady_faults(attempts, seeds)
    doubts += [attempt.doubt for attempt in attempts if attempt.doubt]
    on_device = any(attempt.used_device or attempt.faults for attempt in attempts)
    if not on_device:
        doubts.append(Reason.NEVER_ON_DEVICE if attempts else f"{Reason.FAILS_ON_CPU}: {cpu_error}")
    return Measurement(
        op=case.op,
        step="probe",
        outcome="fail" if faults else "unknown" if doubts else "pass",
        reason=doubts[0] if doubts and not faults else None,
        case=case,
        on_device=on_device,
        faults=tuple(located(fault, case, bench) for fault in faults),
        values_checked=any(attempt.values_checked for attempt in attempts),
    )


def _attempt(case: Case, seed: int, bench: Bench, watch_kernels: bool) -> _Attempt | str:
    """Return what the device did, or the CPU's error."""
    try:
        cpu = outputs_of(case, CPU, seed, bench)
    except CASE_ERRORS as error:
        return error_kinds.describe(error)
    if watch_kernels:
        shadowed(case, seed, bench)
    attempt, device = _Attempt(), None
    with bench.catching_fallbacks() as fallbacks:
        try:
            device = outputs_of(case, bench.device.type, seed, bench)
        except CASE_ERRORS as error:
            found = _fault_of(error, case, seed, bench)
            attempt = _Attempt(doubt=found) if isinstance(found, str) else _Attempt([found])
    attempt.faults += [_fallback(frames, warning, seed, bench) for frames, warning in fallbacks.items()]
    if device:
        attempt.used_device = device.used_device
        with suppress(NotComparable):
            if wrong := wrong_values(case, seed, cpu, device, bench):
                attempt.faults.append(
                    Fault(kind="wrong-result", error=explain(wrong), difference=wrong, seed=seed)
                )
            attempt.values_checked = True
    return attempt


def _fault_of(error: BaseException, case: Case, seed: int, bench: Bench) -> Fault | str:
    """Return the fault that an error shows, or why it shows none."""
    text = error_kinds.describe(error)
    kind = "device-placement" if is_misplacement(error, bench) else error_kinds.classify(text)
    frames = tuple(frame for _, frame in bench.source.raised_through(error))
    if kind == "out of memory" or kind == "a fault of this machine" or kind == "needs a tensor on the CPU":
        return f"{kind}: {text}"
    if isinstance(error, Refused):
        return text
    steps = traceback.extract_tb(error.__traceback__)
    is_librarys_own = bench.source.file_of(steps[-1].filename) and (steps[-1].line or "").startswith("raise")
    if kind == "missing-op" and is_librarys_own and not error_kinds.named_kernel(text):
        kind = "crash"  # The library refuses the device. No kernel is at stake.
    minds_subclasses = _arose_in_torchs_python(steps[-1].filename) or any(
        map(bench.source.tests_exact_type, frames)
    )
    if kind == "crash" and bench.device.predicted and minds_subclasses:
        return f"the emulator may be at fault, since its tensors are a subclass: {text}"
    if kind == "crash" and not case.trusted:
        return f"{Reason.UNTRUSTED_GUESS}: {text}"
    fault = Fault(
        kind=kind, error=text, frames=frames, culprit=bench.source.innermost_culprit(frames), seed=seed
    )
    if kind == "missing-op":
        return replace(fault, aten_op=error_kinds.named_kernel(text))
    # Under `Module._apply`, it is a weight or a buffer that the module made.
    if kind == "unsupported-dtype" and not frames and not any(step.name == "_apply" for step in steps):
        return f"the case's own inputs have a dtype that the device lacks: {text}"
    if kind != "device-placement":
        return fault
    if blamed := blame_placement(case, seed, bench):
        return replace(fault, culprit=blamed[0], tensors=blamed[1])
    return f"{Reason.CASE_MISPLACED}: {text}"


def _arose_in_torchs_python(path: str) -> bool:
    """Such code may check a tensor's exact type. Kernels raise through `_ops.py`."""
    return Path(path).is_relative_to(Path(torch.__file__).parent) and Path(path).name != "_ops.py"


def _fallback(frames: tuple[Frame, ...], warning: str, seed: int, bench: Bench) -> Fault:
    return Fault(
        kind="missing-op",
        error=warning,
        aten_op=error_kinds.named_kernel(warning),
        fallback=True,
        frames=frames,
        culprit=bench.source.innermost_culprit(frames),
        seed=seed,
    )


def _steady_faults(attempts: list[_Attempt], seeds: int) -> tuple[list[Fault], list[str]]:
    """Return one fault for each cause, and doubts about those that chance can explain."""
    by_cause: dict[tuple[str, ...], dict[int, Fault]] = {}
    for attempt in attempts:
        for fault in attempt.faults:
            cause = (fault.kind, fault.culprit.function if fault.culprit else "", fault.aten_op or "")
            by_cause.setdefault(cause, {}).setdefault(fault.seed, fault)
    faults, doubts = [], []
    for by_seed in by_cause.values():
        fault = by_seed[min(by_seed)]
        # Each device draws other numbers from one seed, and an unlucky draw fails on any device.
        if fault.kind in ("crash", "wrong-result") and len(by_seed) < seeds:
            doubts.append(f"only {len(by_seed)} of {seeds} seeds show it: {fault.error}")
        else:
            faults.append(replace(fault, failures=len(by_seed), runs=len(attempts)))
    return faults, doubts
