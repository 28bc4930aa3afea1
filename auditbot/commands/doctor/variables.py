"""Environment variables that would spoil a sweep, or a reproducer that is run by hand."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from auditbot.commands.doctor.checks import Check
from auditbot.config import Config
from auditbot.errors import InputError
from auditbot.protocol.isolation import worker_environment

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
