"""Times a case on the CPU and on the device, and says which kernels and lines hold that time."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import accumulate, count, islice
from statistics import median, quantiles
from typing import Literal

import torch

from auditbot.config.schema import TimingConfig
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.records.measurements import Timing
from auditbot.records.runs import LaunchCost
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.kernel_cases import kernel_case
from auditbot.worker.trace import LiveCall, Trace, all_on_cpu, stored_bytes

_CHAIN = 100  # tiny kernels in a row, to measure what one launch costs
_FAR_APART = 5  # When one time is so many times the other, few samples settle the verdict.
_MAX_WARM_UPS = 500
_COPIED_BYTES = 2**24
_LAUNCH_SAMPLES = 31
_SLEEP_S = 2  # A larger gap between the two clocks means that the machine slept.
_TOP_KERNELS = 6
_ROUNDS = 2  # Each aten call counts with its faster time, so the first round can be a cold one.
_DEFAULT_THREADS = torch.get_num_threads()

_Site = tuple[str, Frame | None]  # a kernel, and the library's line that calls it


def time_case(case: Case, bench: Bench) -> Timing:
    """Sample the CPU and the device in turns, until the verdict is clear. The emulator is not sampled."""
    limits, device = bench.config.timing, bench.device
    with timing_conditions(limits):
        if not device.timed:
            sample = sampler(case, CPU, bench)
            return Timing(tuple(sample() for _ in range(limits.min_samples + 1))[1:], (), 0, "unclear")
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
    always_loses = min(device_s) > limits.slow_ratio * max(cpu_s)
    is_clear = always_loses or max(device_s) < limits.fast_ratio * min(cpu_s)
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
    # Set it only if it differs: after any `set_num_threads`, MKL hangs in a batch of large solves.
    if torch.get_num_threads() != cpu_threads(limits):
        torch.set_num_threads(cpu_threads(limits))
    offset = time.time() - time.perf_counter()
    yield
    # On macOS only the wall clock goes on during sleep.
    if abs(time.time() - time.perf_counter() - offset) > _SLEEP_S:
        raise Refused("the machine slept, or its clock was set, while this was timed")


def cpu_threads(limits: TimingConfig) -> int:
    return limits.cpu_threads or _DEFAULT_THREADS


def launch_cost(bench: Bench) -> LaunchCost:
    on_device, on_cpu = (_cost_in_chain(side, _CHAIN, bench) for side in (bench.device.type, CPU))
    return LaunchCost(sync_floor(bench), on_device, on_cpu)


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


@dataclass(frozen=True)
class _TimedCall:
    site: _Site
    seconds: float
    moved_bytes: int
    waits: bool  # inside the call, before the sync that ends its timing


def attribute(case: Case, bench: Bench) -> Attribution:
    """Time each aten call of a case where it stands, and return the costliest sites."""
    with timing_conditions(bench.config.timing):
        started = time.monotonic()
        on_device = _timed_calls(case, bench.device.type, sync_floor(bench), bench)
        has_time = time.monotonic() - started < bench.config.sweep.timeout_s / 4
        cpu_s = _seconds_by_site(_timed_calls(case, CPU, 0, bench))
    device_s = _seconds_by_site(on_device)
    top = [site for site in nlargest(_TOP_KERNELS, device_s, key=device_s.__getitem__) if device_s[site] > 0]
    calls = {site: [call for call in on_device if call.site == site] for site in top}
    costliest = {on_device.index(max(calls[site], key=lambda call: call.seconds)): site for site in top}
    alone = _kernel_cases(case, costliest, bench) if has_time else {}
    kernels = tuple(
        KernelTime(
            kernel=site[0],
            frame=site[1],
            order=list(device_s).index(site),
            calls=len(calls[site]),
            device_s=device_s[site],
            cpu_s=cpu_s.get(site),
            copy_s=copy_cost(bench) * sum(call.moved_bytes for call in calls[site]),
            alone=alone.get(site),
        )
        for site in top
    )
    return Attribution(kernels, sum(seconds for site, seconds in device_s.items() if site not in top))


def _seconds_by_site(calls: list[_TimedCall]) -> dict[_Site, float]:
    seconds: dict[_Site, float] = defaultdict(float)
    for call in calls:
        seconds[call.site] += call.seconds
    return seconds


def _timed_calls(case: Case, device_type: str, floor_s: float, bench: Bench) -> list[_TimedCall]:
    rounds: list[list[_TimedCall]] = []

    def time_one(call: LiveCall) -> None:
        if _is_timed(call, device_type):
            seconds = _seconds(call.run, device_type, bench)  # Its sync leaves the queue empty for the next.
            site = (call.kernel, bench.source.innermost_culprit(bench.source.stack()))
            rounds[-1].append(_TimedCall(site, seconds, stored_bytes(*call.tensors), call.waits))

    # A long call on the CPU needs no second round, since its cold start is a small part of it.
    # A device's first call can be nearly all compiling, so it is left alone only near the timeout.
    long_s = bench.config.timing.max_s if device_type == CPU else bench.config.sweep.timeout_s / 6
    with bench.on(device_type):
        prepared = Prepared(case, device_type, 0)
        for _ in range(_ROUNDS):
            rounds.append([])
            prepared.rewind()
            with Trace(time_one):
                prepared.invoke()
            if sum(call.seconds for call in rounds[0]) > long_s:
                break
    sites = [call.site for call in rounds[-1]]
    alike = [calls for calls in rounds if [call.site for call in calls] == sites]
    fastest = (min(call.seconds for call in tries) for tries in zip(*alike, strict=True))
    return [
        replace(call, seconds=max(seconds - floor_s * (1 + call.waits), 0))
        for call, seconds in zip(rounds[-1], fastest, strict=True)
    ]


def _is_timed(call: LiveCall, device_type: str) -> bool:
    return call.does_work and (device_type == CPU or "device" in call.kwargs or not all_on_cpu(call.inputs))


def _kernel_cases(case: Case, site_by_index: dict[int, _Site], bench: Bench) -> dict[_Site, Case | None]:
    """Run a case again, and write the timed calls at these places as cases of their own."""
    cases: dict[_Site, Case | None] = {}

    def write(indices: Iterator[int], call: LiveCall) -> None:
        site = site_by_index.get(next(indices)) if _is_timed(call, bench.device.type) else None
        if site and site[0] == call.kernel:
            cases[site] = kernel_case(case, call.op, call.arguments)
            if len(cases) == len(site_by_index):
                raise Refused  # The rest of the call has nothing to add.

    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        for _ in range(_ROUNDS):  # The last round is the one that was timed, with the library's caches full.
            prepared.rewind()
            with suppress(Refused), Trace(functools.partial(write, count())):
                prepared.invoke()
            if len(cases) == len(site_by_index):
                break
    return cases
