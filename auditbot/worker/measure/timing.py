"""Times a case on the CPU and on the device, in alternating blocks, only until the verdict is clear."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from statistics import median, quantiles
from typing import Literal

import torch

from auditbot.config.schema import TimingConfig
from auditbot.records.cases import Case
from auditbot.records.measurements import Timing
from auditbot.records.runs import LaunchCost
from auditbot.worker.bench import CPU, Bench, Prepared, Refused

_CHAIN = 100
_FAR_APART = 5
_MAX_WARM_UPS = 500
_COPIED_BYTES = 2**24
_LAUNCH_SAMPLES = 31
_SLEEP_S = 2


def time_case(case: Case, bench: Bench) -> Timing:
    limits, device = bench.config.timing, bench.device
    with timing_conditions(limits):
        on_cpu, on_device = sampler(case, CPU, bench), sampler(case, device.type, bench)
        first_cpu, cold = on_cpu(), on_device()
        # With so slow a call, more samples would run into the timeout, and could not change the verdict.
        is_near_timeout = cold > max(bench.config.sweep.timeout_s / 4, _FAR_APART * first_cpu)
        warm = cold if is_near_timeout else on_device()
        if warm > max(limits.max_s, _FAR_APART * first_cpu):
            cpu_s, device_s = [first_cpu if first_cpu > limits.max_s else on_cpu()], [warm]
        elif first_cpu > limits.max_s / 10 and warm < first_cpu / _FAR_APART:
            device_s = [on_device() for _ in range(limits.min_samples)]
            cpu_s = [first_cpu if first_cpu > limits.max_s else on_cpu()]
        else:
            cpu_s, device_s = _in_blocks(on_cpu, on_device, limits)
        floor = _first_floor(bench)
    return Timing(tuple(cpu_s), tuple(device_s), cold, verdict(cpu_s, device_s, limits), floor)


def _in_blocks(
    on_cpu: Callable[[], float], on_device: Callable[[], float], limits: TimingConfig
) -> tuple[list[float], list[float]]:
    """An idle GPU slows its clock, so each block of its samples follows some work."""
    cpu_s: list[float] = []
    device_s: list[float] = []
    while not _is_enough(cpu_s, device_s, limits):
        size = max(limits.min_samples, min(len(cpu_s), limits.max_samples - len(cpu_s)))
        for spent in islice(accumulate(iter(on_device, None)), _MAX_WARM_UPS if limits.warm_ms else 0):
            if spent >= limits.warm_ms / 1000:
                break
        device_s += [on_device() for _ in range(size)]
        cpu_s += [on_cpu() for _ in range(size)]
    return cpu_s, device_s


def sampler(case: Case, device_type: str, bench: Bench) -> Callable[[], float]:
    with bench.on(device_type):
        prepared = Prepared(case, device_type, 0)

    def sample() -> float:
        with bench.on(device_type):
            if case.random:
                prepared.rewind()
            return _seconds(prepared.invoke, device_type, bench)

    return sample


def _seconds(work: Callable[[], object], device_type: str, bench: Bench) -> float:
    start = bench.device.clock()
    work()
    if device_type != CPU:
        bench.device.synchronize()
    return bench.device.clock() - start


def _is_enough(cpu_s: list[float], device_s: list[float], limits: TimingConfig) -> bool:
    if len(cpu_s) < limits.min_samples:
        return False
    is_clear = min(device_s) > limits.slow_ratio * max(cpu_s) or max(device_s) < limits.fast_ratio * min(
        cpu_s
    )
    if len(cpu_s) >= 2 * limits.min_samples:  # By now one outlier need not keep it going.
        is_clear = verdict(cpu_s, device_s, limits) != "unclear"
    return is_clear or len(cpu_s) >= limits.max_samples or sum(cpu_s) + sum(device_s) > limits.max_s


def verdict(
    cpu_s: list[float], device_s: list[float], limits: TimingConfig
) -> Literal["slower", "not slower", "unclear"]:
    """Compare the middle halves of the samples; where they straddle the threshold, it is unclear."""
    # Doubled, because `quantiles` refuses a single sample.
    cpu_low, _, cpu_high = quantiles(cpu_s * 2, method="inclusive")
    device_low, _, device_high = quantiles(device_s * 2, method="inclusive")
    if device_low > limits.slow_ratio * cpu_high:
        return "slower"
    return "not slower" if device_high < limits.slow_ratio * cpu_low else "unclear"


@contextmanager
def timing_conditions(limits: TimingConfig) -> Iterator[None]:
    # Only if need be: once the number is set, even to what it was, MKL hangs in a batch of large solves.
    if torch.get_num_threads() != cpu_threads(limits):
        torch.set_num_threads(cpu_threads(limits))
    offset = time.time() - time.perf_counter()
    yield
    # On macOS only the wall clock goes on during sleep.
    if abs(time.time() - time.perf_counter() - offset) > _SLEEP_S:
        raise Refused("the machine slept, or its clock was set, while this was timed")


_DEFAULT_THREADS = torch.get_num_threads()


def cpu_threads(limits: TimingConfig) -> int:
    return limits.cpu_threads or _DEFAULT_THREADS


def launch_cost(bench: Bench) -> LaunchCost:
    return LaunchCost(
        sync_floor(bench),
        _cost_in_chain(bench.device.type, _CHAIN, bench),
        _cost_in_chain(CPU, _CHAIN, bench),
    )


def sync_floor(bench: Bench) -> float:
    """Return the seconds of one tiny kernel and a sync: the least that any timed call can take."""
    return _cost_in_chain(bench.device.type, 1, bench)


_first_floor = functools.cache(sync_floor)


@functools.cache
def copy_cost(bench: Bench) -> float:
    """Return the seconds for each byte that a plain copy on the device reads or writes."""
    with bench.on(bench.device.type):
        tensor = torch.ones(_COPIED_BYTES, dtype=torch.uint8).view(torch.float32).to(bench.device.type)
        seconds = min(_seconds(tensor.clone, bench.device.type, bench) for _ in range(5))
    return max(seconds - _first_floor(bench), 0) / (2 * _COPIED_BYTES)


def _cost_in_chain(device_type: str, launches: int, bench: Bench) -> float:
    with bench.on(device_type):
        tensor = torch.ones(4, dtype=torch.float32).to(device_type)

        def chain() -> None:
            for _ in range(launches):
                tensor.neg()

        return median(_seconds(chain, device_type, bench) for _ in range(_LAUNCH_SAMPLES)) / launches
