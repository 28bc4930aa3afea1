"""Checks the device, the versions, the machine's state and its environment variables."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil
from packaging.requirements import Requirement

from auditbot.config import Config
from auditbot.engine.pool.process import Worker
from auditbot.engine.running import ask_for, survey_with, warnings_about_the_copy
from auditbot.engine.sweep.selection import unmatched_names
from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.isolation import worker_environment
from auditbot.records.runs import Environment
from auditbot.render.markdown import duration
from auditbot.runs.ordering import version


@dataclass(frozen=True)
class Check:
    # A problem stops a sweep or a filing, or makes it false. After a warning it still works.
    status: Literal["ok", "skipped", "warning", "problem"]
    subject: str
    text: str  # for a warning or a problem, it ends with the remedy
    exit_status: int = AuditError.exit_status  # used only for a problem


def problem(subject: str, error: AuditError) -> Check:
    return Check("problem", subject, str(error), error.exit_status)


_STATE = ("power_source", "thermal_pressure")


def check_machine(worker: Worker) -> Iterator[Check]:
    was_chosen = worker.config.device == "auto"
    try:
        survey = survey_with(worker)
        yield check_device(survey.environment, was_chosen=was_chosen)
        yield from check_versions(survey.environment)
        yield from _library(survey, worker)
        yield from _conditions(survey.environment, worker)
    except AuditError as error:
        yield problem("device" if error.exit_status == AuditError.exit_status else "setup", error)


def check_device(seen: Environment, *, was_chosen: bool) -> Check:
    text = f"{seen.device} ({seen.chip}) passed its test calculation"
    if seen.virtual:
        remedy = "It is virtual, so nothing is timed on it or filed from it. Sweep on real hardware."
    elif seen.predicted and was_chosen:
        remedy = "No GPU works here, so findings are only predicted. To see why, add --device mps or cuda."
    else:
        return Check("ok", "device", text + (". Its findings are predicted" if seen.predicted else ""))
    return Check("warning", "device", f"{text}. {remedy}")


def check_versions(seen: Environment) -> Iterator[Check]:
    installed = {"torch": seen.torch_version, seen.library: seen.library_version}
    listed = ", ".join(f"{name} {number}" for name, number in installed.items())
    yield Check("ok", "versions", f"{listed}, Python {seen.python_version}, {seen.platform}")
    for needed in map(Requirement, _requirements()):
        number = installed.get(needed.name)
        if number and not needed.specifier.contains(version(number), prereleases=True):
            text = f"{needed.name} {number} is not supported. Run: pip install '{needed}'"
            yield Check("problem", "versions", text)


def _requirements() -> list[str]:
    try:
        return metadata.requires("auditbot") or []
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return []


def _library(survey: messages.Surveyed, worker: Worker) -> Iterator[Check]:
    root = worker.start().library_root
    if survey.ops:
        yield Check("ok", "library", f"{len(survey.ops)} public ops in {root}")
    else:
        yield Check("problem", "library", f"{root} has no public ops. Check `library` in your config.")
    yield from (Check("warning", "library", doubt) for doubt in warnings_about_the_copy(worker))
    yield from (Check("warning", "config", text) for text in unmatched_names(worker.config, survey.ops))
    for module, error in survey.broken_modules.items():
        remedy = "Install what it needs, or its ops are left out."
        yield Check("warning", "library", f"{module} cannot be imported: {error}. {remedy}")


def _conditions(seen: Environment, worker: Worker) -> Iterator[Check]:
    if not seen.timed:
        yield Check("skipped", "timing", "nothing is timed on this device, so power and heat do not matter")
        return
    found = ask_for(messages.ConditionsFound, worker, messages.Conditions())
    yield from (Check("warning", "power", hazard) for hazard in found.hazards)
    if not found.hazards:
        yield check_power(seen)
    load, cores = psutil.getloadavg()[1], psutil.cpu_count() or 1
    if load > cores:
        yield Check("warning", "load", f"The load is {load:.1f} on {cores} cores. Stop other work first.")
    cost = found.launch_cost
    yield Check(
        "ok",
        "launch",
        f"one tiny kernel on {seen.device} takes {duration(cost.with_sync)} with a sync and "
        f"{duration(cost.in_chain)} in a chain; on the CPU, {duration(cost.cpu)}",
    )


def check_power(seen: Environment) -> Check:
    """Report a machine with no hazards as fine, unless it does not report its state at all."""
    if any(seen.machine.get(question, "unknown") == "unknown" for question in _STATE):
        return Check("skipped", "power", "this machine does not report its power and thermal state")
    return Check("ok", "power", "on mains power, with no Low Power Mode and no thermal pressure")


_SUBJECT = "variables"
_HIGH, _LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"
_TORCH_HIGH, _TORCH_LOW, _MAX_HIGH = "1.7", "1.4", 2

_EFFECTS = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "runs missing kernels on the CPU",
    "PYTORCH_MPS_FAST_MATH": "changes what kernels compute",
    "PYTORCH_MPS_PREFER_METAL": "swaps the matrix kernel, even when it is 0",
    "PYTORCH_MPS_LOG_PROFILE_INFO": "slows every launch with logging",
    "PYTORCH_MPS_TRACE_SIGNPOSTS": "changes when work is sent to the GPU",
    "PYTORCH_DEBUG_MPS_ALLOCATOR": "slows every allocation with logging",
    "CUDA_LAUNCH_BLOCKING": "waits after every launch",
}
_ON_EVEN_AT_ZERO = {"PYTORCH_MPS_PREFER_METAL"}
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def check_variables(config: Config) -> list[Check]:
    in_workers = worker_environment(config, Path())
    checks = [*_spoilers(in_workers), *_watermarks(in_workers), *_thread_limits(in_workers, config)]
    return checks or [Check("ok", _SUBJECT, "none would spoil a sweep")]


def _is_on(name: str, variables: Mapping[str, str]) -> bool:
    return name in variables and (variables[name] != "0" or name in _ON_EVEN_AT_ZERO)


def _spoilers(in_workers: Mapping[str, str]) -> Iterator[Check]:
    for name, effect in _EFFECTS.items():
        if _is_on(name, in_workers):
            remedy = "Take it out of workers.pass_variables and the device's variables in your config."
            yield _bad_setting(f"{name} reaches the workers, and {effect}. {remedy}")
        elif _is_on(name, os.environ):
            text = f"{name} {effect}. Workers do not get it, but a reproducer run from this shell would."
            yield Check("warning", _SUBJECT, f"{text} Run: unset {name}")


def _watermarks(in_workers: Mapping[str, str]) -> Iterator[Check]:
    high, low = in_workers.get(_HIGH, _TORCH_HIGH), in_workers.get(_LOW, _TORCH_LOW)
    try:
        is_sound = 0 <= float(low) <= float(high) <= _MAX_HIGH and float(high) > 0
    except ValueError:
        is_sound = False
    if not is_sound:
        yield _bad_setting(
            f"With {_HIGH}={high} and {_LOW}={low}, allocations fail or have no limit. "
            "Set them to 1.0 and 0.8 under devices.mps.variables."
        )


def _thread_limits(in_workers: Mapping[str, str], config: Config) -> Iterator[Check]:
    for name in _THREAD_LIMITS:
        if name in in_workers and not config.timing.cpu_threads:
            text = f"{name}={in_workers[name]} sets the threads of the CPU's side of each timing"
            yield Check("warning", _SUBJECT, f"{text}, which can hide a slow path. Run: unset {name}")


def _bad_setting(text: str) -> Check:
    return Check("problem", _SUBJECT, text, InputError.exit_status)
