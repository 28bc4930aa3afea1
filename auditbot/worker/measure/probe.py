"""Runs a case on the CPU and on the device, and says what went wrong on the device alone."""

import dataclasses
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from auditbot.protocol import error_kinds
from auditbot.records.base import Frame
from auditbot.records.cases import Case, Placement, Shape
from auditbot.records.causes import Cause
from auditbot.records.kinds import KINDS, Kind
from auditbot.records.measurements import NO_TENSOR, Fault, Measurement
from auditbot.records.verdicts import ABOUT_VALUES, Reason, Unknown
from auditbot.worker import documented
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.judge.numbers import explain
from auditbot.worker.judge.outputs import Comparison, judge_on_device
from auditbot.worker.judge.results import Result, result_of
from auditbot.worker.judge.shadow import shadowed
from auditbot.worker.measure.mending import Mending, mendable_kind
from auditbot.worker.measure.origins import (
    blame_placement,
    insists_on_cuda,
    is_misplacement,
    kernel_that_falls_back,
    kind_by_arguments,
    located,
    origin_of,
)

_MAX_MENDS = 8  # in one call


@dataclass
class _Attempt:
    """What the device did with one seed that passed on the CPU."""

    faults: list[Fault] = field(default_factory=list)
    doubt: Unknown | None = None
    used_device: bool = True


# The CPU's result for the call that was probed last. Its other placements should give the same.
_on_cpu: dict[tuple[object, ...], Result] = {}


def probe(case: Case, bench: Bench, seeds: int, *, watch_kernels: bool = False) -> Measurement:
    """With `watch_kernels`, a death of this process tells the parent which kernel was running."""
    if not bench.sides_used and not watch_kernels:
        # A fresh process starts as the reproducer does, without whatever a run on the CPU would cache.
        with suppress(*CASE_ERRORS):
            bench.run(case, bench.device.type)
    attempts, never_ran = [], Unknown(Reason.NEVER_ON_DEVICE)
    for seed in range(seeds):
        key = (case.op, case.call_id, case.shape, case.setting, seed)
        if key in _on_cpu and not watch_kernels and (attempt := _agreeing(case, seed, _on_cpu[key], bench)):
            attempts.append(attempt)
            continue
        try:
            cpu = result_of(case, CPU, seed, bench)
        except CASE_ERRORS as error:
            never_ran = cpu_failure(error)
            attempts += _on_a_device_without_cuda(case, seed, bench) if insists_on_cuda(error, bench) else []
            continue
        if watch_kernels:
            shadowed(case, seed, bench)
        attempts.append(_attempt(case, seed, cpu, bench))
        if case.call_id.source and case.shape == Shape.BASE and attempts[-1] == _Attempt():
            _remember(key, cpu)
        if not bench.device.is_healthy():
            seeds = seed + 1
            break
    faults, doubts = _steady_faults(attempts, seeds)
    doubts += [attempt.doubt for attempt in attempts if attempt.doubt]
    on_device = any(attempt.used_device or attempt.faults for attempt in attempts)
    if not on_device:
        doubts = [Unknown(Reason.NEVER_ON_DEVICE) if attempts else never_ran]
    # An error that was left unexplained says more than values that could not be compared.
    doubts.sort(key=lambda doubt: (doubt.code == Reason.RANDOM_VALUES, doubt.code in ABOUT_VALUES))
    return Measurement(
        op=case.op,
        step="probe",
        outcome="pass",
        case=case,
        on_device=on_device,
    ).with_faults([located(fault, case, bench) for fault in faults], next(iter(doubts), None))


def _on_a_device_without_cuda(case: Case, seed: int, bench: Bench) -> list[_Attempt]:
    """The CPU gives no result to compare with, but a hard-coded CUDA is a fault on any other device."""
    try:
        bench.run(case, bench.device.type, seed)
    except CASE_ERRORS as error:
        if insists_on_cuda(error, bench):
            frames = tuple(frame for _, frame in bench.source.raised_through(error))
            text = error_kinds.describe(error)
            fault = Fault(kind="device-placement", error=text, frames=frames, culprit=frames[-1], seed=seed)
            return [_Attempt([replace(fault, on_cpu_too=True)])]
    return []


def _remember(key: tuple[object, ...], cpu: Result) -> None:
    if any(other[:-1] != key[:-1] for other in _on_cpu):
        _on_cpu.clear()
    _on_cpu[key] = cpu


def _agreeing(case: Case, seed: int, cpu: Result, bench: Bench) -> _Attempt | None:
    """Spare a run on the CPU. Anything but a clean result is left to the full comparison."""
    with suppress(*CASE_ERRORS), bench.catching_fallbacks() as fallbacks:
        device = result_of(case, bench.device.type, seed, bench)
        if (
            device.used_device
            and not fallbacks
            and not device.on_cpu
            and not Comparison(device, cpu, bench.config.values).differing
        ):
            return _Attempt()
    return None


def cpu_failure(error: BaseException) -> Unknown:
    """Tell a call that the library rejects from one that this machine could not finish."""
    if isinstance(error, Refused):
        return error.why
    code = error_kinds.classify_error(error)
    is_machines = code in (Reason.MACHINE, Reason.OUT_OF_MEMORY)
    return Unknown(Reason(code) if is_machines else Reason.FAILS_ON_CPU, error_kinds.describe(error))


def _attempt(case: Case, seed: int, cpu: Result, bench: Bench) -> _Attempt:
    attempt, device = _Attempt(), None
    with bench.catching_fallbacks() as fallbacks:
        try:
            device = result_of(case, bench.device.type, seed, bench)
        except CASE_ERRORS as error:
            found = _fault_of(error, case, seed, bench)
            attempt = _Attempt(doubt=found) if isinstance(found, Unknown) else _Attempt([found])
    if attempt.faults and KINDS[attempt.faults[0].kind].is_on_the_host:
        attempt.faults += _faults_behind(attempt.faults[0], case, bench)
    attempt.faults += [_fallback(case, frames, warning, seed, bench) for frames, warning in fallbacks.items()]
    if device:
        verdict = judge_on_device(case, seed, cpu, device, bench)
        attempt.used_device, attempt.doubt = device.used_device, verdict.unknown
        if device.on_cpu and not documented.gives_host_data(case):
            attempt.faults.append(_left_on_cpu(device, case, seed, bench))
        if wrong := verdict.wrong:
            attempt.faults.append(
                Fault(kind="wrong-result", error=explain(wrong), difference=wrong, seed=seed)
            )
    return attempt


def _faults_behind(first: Fault, case: Case, bench: Bench) -> Iterator[Fault]:
    """Mend each error in turn, and blame the next as if it were the first. So a fix keeps its id."""
    mended: set[tuple[Kind, str]] = set()

    def place_of(kind: Kind, frames: tuple[Frame, ...]) -> tuple[Kind, str]:
        return kind, frames[-1].place if frames else ""

    def mending() -> Mending:
        return Mending(
            bench.device.type, bench.source, lambda kind: place_of(kind, bench.source.stack()) in mended
        )

    fault, past = first, dataclasses.replace(bench, on_the_device=mending)
    # Under a default device, the stray tensor is often the one that is on the device.
    while (
        case.placement != Placement.DEFAULT_DEVICE and len(mended) < _MAX_MENDS and bench.device.is_healthy()
    ):
        mended.add(place_of(fault.kind, fault.frames))
        try:
            past.run(case, bench.device.type, first.seed)
            return
        except CASE_ERRORS as error:
            found = _fault_of(error, case, first.seed, past) if mendable_kind(error) else None
        if not isinstance(found, Fault) or place_of(found.kind, found.frames) in mended:
            return
        yield (fault := replace(found, behind=first.error))


def _left_on_cpu(device: Result, case: Case, seed: int, bench: Bench) -> Fault:
    name = device.on_cpu[0]
    # If nothing at all was moved, the class is to blame, and not each of its methods.
    was_left = device.keeps_cpu_tensors
    frames = () if was_left else origin_of(case, seed, lambda tensor: tensor.is_cpu, bench)
    # With no tensor to follow, an op may be meant to draw or build on the CPU.
    form = case.form
    reads_its_state = case.placement == Placement.ARGUMENTS and device.used_device and not form.arguments
    has_a_lead = was_left or form.inputs or reads_its_state or "device" in form.arguments
    # The arguments of a factory of sample data only say how large the sample is.
    has_a_lead = has_a_lead and not (documented.makes_samples(case) and "device" not in form.arguments)
    return Fault(
        kind="device-placement",
        error=f"{name} comes back on the CPU",
        assertion=f"assert {name}.device.type == device",
        minor=None if has_a_lead else NO_TENSOR,
        frames=frames,
        culprit=bench.source.innermost_culprit(frames),
        seed=seed,
    )


def _fault_of(error: BaseException, case: Case, seed: int, bench: Bench) -> Fault | Unknown:
    text = error_kinds.describe(error)
    kind = "device-placement" if is_misplacement(error, bench) else error_kinds.classify_error(error)
    if kind in ("crash", "missing-op", "unsupported-dtype") and bench.device.is_healthy():
        kind = kind_by_arguments(case, seed, bench) or kind
    fault = fault_of(error, kind, case, bench)
    if isinstance(fault, Unknown):
        return fault
    steps = traceback.extract_tb(error.__traceback__)
    # Under `Module._apply`, it is a weight or a buffer that the module made.
    if kind == "unsupported-dtype" and not fault.frames and not any(step.name == "_apply" for step in steps):
        return Unknown(Reason.OTHER, f"the case's own inputs have a dtype that the device lacks: {text}")
    if kind != "device-placement":
        return replace(fault, seed=seed)
    if blamed := blame_placement(case, seed, bench):
        return replace(fault, culprit=blamed[0], tensors=blamed[1], seed=seed)
    return Unknown(Reason.CASE_MISPLACED, text)


def fault_of(
    error: BaseException, kind: Kind | Reason, case: Case, bench: Bench, *, on_cpu_too: bool = False
) -> Fault | Unknown:
    """Return the fault that an error of this kind shows, or why it shows none."""
    text = error_kinds.describe(error)
    frames = tuple(frame for _, frame in bench.source.raised_through(error))
    if isinstance(error, Refused):
        return error.why
    if isinstance(kind, Reason):
        return Unknown(kind, text)
    steps = traceback.extract_tb(error.__traceback__)
    is_librarys_own = bench.source.file_of(steps[-1].filename) and (steps[-1].line or "").startswith("raise")
    if kind == "missing-op" and is_librarys_own and not error_kinds.named_kernel(text):
        kind = "crash"  # The library refuses the device. No kernel is at stake.
    minds_subclasses = _arose_in_torchs_python(steps[-1].filename) or any(
        map(bench.source.tests_exact_type, frames)
    )
    if kind == "crash" and bench.device.predicted and minds_subclasses and not on_cpu_too:
        return Unknown(Reason.NOT_EMULATED, f"its tensors are a subclass, which may be the cause: {text}")
    if kind == "crash" and not case.trusted:
        return Unknown(Reason.UNTRUSTED_GUESS, text)
    named = error_kinds.named_kernel(text) if kind == "missing-op" else None
    return Fault(
        kind=kind, error=text, aten_op=named, frames=frames, culprit=bench.source.innermost_culprit(frames)
    )


def _arose_in_torchs_python(path: str) -> bool:
    """Such code may check a tensor's exact type. Kernels raise through the two files left out."""
    file = Path(path)
    return file.is_relative_to(Path(torch.__file__).parent) and file.name not in ("_ops.py", "graph.py")


def _fallback(case: Case, frames: tuple[Frame, ...], warning: str, seed: int, bench: Bench) -> Fault:
    return Fault(
        kind="missing-op",
        error=warning,
        aten_op=error_kinds.named_kernel(warning) or kernel_that_falls_back(case, seed, warning, bench),
        fallback=True,
        frames=frames,
        culprit=bench.source.innermost_culprit(frames),
        seed=seed,
    )


def _steady_faults(attempts: list[_Attempt], seeds: int) -> tuple[list[Fault], list[Unknown]]:
    """Return one fault for each cause, and doubts about those that chance can explain."""
    by_cause: dict[tuple[Cause, str | None], dict[int, Fault]] = {}
    for attempt in attempts:
        for fault in attempt.faults:
            by_cause.setdefault((Cause.of_fault(fault), fault.aten_op), {}).setdefault(fault.seed, fault)
    faults, doubts = [], []
    for by_seed in by_cause.values():
        fault = by_seed[min(by_seed)]
        # Each device draws other numbers from one seed, and an unlucky draw fails on any device.
        if KINDS[fault.kind].may_be_chance and len(by_seed) < seeds:
            code = Reason.NOT_JUDGED if fault.difference else Reason.OTHER
            doubts.append(Unknown(code, f"only {len(by_seed)} of {seeds} seeds show it: {fault.error}"))
        else:
            faults.append(replace(fault, failures=len(by_seed), runs=len(attempts)))
    return faults, doubts
