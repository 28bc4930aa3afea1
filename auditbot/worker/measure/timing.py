"""Times a case on the CPU and on the device, and says which kernels and lines hold that time."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from statistics import median, quantiles
from typing import Any, Literal

import torch

from auditbot.config.schema import TimingConfig
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.records.measurements import Timing
from auditbot.records.runs import LaunchCost
from auditbot.worker import aten
from auditbot.worker.aten import waits
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.kernel_cases import kernel_case
from auditbot.worker.tensors import flat_tensors
from auditbot.worker.work import stored_bytes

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


_TOP_KERNELS = 6
_ROUNDS = 2  # Each call counts with its faster time, so the first round can be a cold one.

_Site = tuple[str, Frame | None]


@dataclass(frozen=True)
class _Call:
    site: _Site
    seconds: float
    moved_bytes: int
    waits: bool  # inside the call, before the sync that ends its timing


def attribute(case: Case, bench: Bench) -> Attribution:
    with timing_conditions(bench.config.timing):
        started = time.monotonic()
        device_calls = _timed_calls(case, bench.device.type, sync_floor(bench), bench)
        has_time = time.monotonic() - started < bench.config.sweep.timeout_s / 4
        cpu_s = _by_site(_timed_calls(case, CPU, 0, bench))
    device_s = _by_site(device_calls)
    top = [site for site, seconds in device_s.most_common(_TOP_KERNELS) if seconds > 0]
    costliest = {
        max(
            (i for i, call in enumerate(device_calls) if call.site == site),
            key=lambda i: device_calls[i].seconds,
        ): site
        for site in top
    }
    alone = _kernel_cases(case, costliest, bench) if has_time else {}
    calls, order = Counter(call.site for call in device_calls), list(device_s)
    kernels = tuple(
        KernelTime(
            kernel=site[0],
            frame=site[1],
            order=order.index(site),
            calls=calls[site],
            device_s=device_s[site],
            cpu_s=cpu_s.get(site),
            copy_s=copy_cost(bench) * sum(call.moved_bytes for call in device_calls if call.site == site),
            alone=alone.get(site),
        )
        for site in top
    )
    return Attribution(kernels, sum(seconds for site, seconds in device_s.items() if site not in top))


def _by_site(calls: list[_Call]) -> Counter[_Site]:
    seconds: Any = Counter()
    for call in calls:
        seconds[call.site] += call.seconds
    return Counter(seconds)


def _timed_calls(case: Case, device_type: str, floor_s: float, bench: Bench) -> list[_Call]:
    rounds: list[list[_Call]] = []
    with bench.on(device_type):
        prepared = Prepared(case, device_type, 0)
        for _ in range(_ROUNDS):
            prepared.rewind()
            with _Stopwatch(device_type, bench) as stopwatch:
                prepared.invoke()
            rounds.append(stopwatch.calls)
            # A long call on the CPU needs no second round, since its cold start is a small part of it.
            # A device's first call can be nearly all compiling, so it is left alone only near the timeout.
            long_s = bench.config.timing.max_s if device_type == CPU else bench.config.sweep.timeout_s / 6
            if sum(call.seconds for call in rounds[0]) > long_s:
                break
    sites = [call.site for call in rounds[-1]]
    alike = [calls for calls in rounds if [call.site for call in calls] == sites]
    fastest = (min(call.seconds for call in tries) for tries in zip(*alike, strict=True))
    return [
        replace(call, seconds=max(seconds - floor_s * (1 + call.waits), 0))
        for call, seconds in zip(rounds[-1], fastest, strict=True)
    ]


def _is_timed(op: Any, args: Any, kwargs: dict[str, Any], device_type: str) -> bool:
    on_device = any(not tensor.is_cpu for tensor in flat_tensors(args)) or "device" in kwargs
    return aten.does_work(op) and (device_type == CPU or on_device)


class _Stopwatch(aten.Watcher):
    """Times each call where it stands. Waiting after each one leaves the queue empty for the next."""

    def __init__(self, device_type: str, bench: Bench) -> None:
        super().__init__()
        self._device_type, self._bench = device_type, bench
        self.calls: list[_Call] = []

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _is_timed(op, args, kwargs, self._device_type):
            return op(*args, **kwargs)
        device = self._bench.device
        start = device.clock()
        result = op(*args, **kwargs)
        if self._device_type != CPU:
            device.synchronize()
        seconds = device.clock() - start
        source = self._bench.source
        site = (aten.kernel_name(op), source.innermost_culprit(source.stack()))
        moved = sum(map(stored_bytes, flat_tensors([args, result])))
        self.calls.append(_Call(site, seconds, moved, waits(op, args, kwargs, result)))
        return result


def _kernel_cases(case: Case, site_by_index: dict[int, _Site], bench: Bench) -> dict[_Site, Case | None]:
    cases: dict[_Site, Case | None] = {}

    class Writer(aten.Watcher):
        index = -1

        def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if _is_timed(op, args, kwargs, bench.device.type):
                self.index += 1
                site = site_by_index.get(self.index)
                if site and site[0] == aten.kernel_name(op):
                    cases[site] = kernel_case(case, op, aten.named_arguments(op, args, kwargs))
                    if len(cases) == len(site_by_index):
                        raise Refused  # The rest of the call has nothing to add.
            return op(*args, **kwargs)

    with bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        for _ in range(2):  # The second call is the one that was timed, with the library's caches full.
            prepared.rewind()
            with suppress(Refused), Writer():
                prepared.invoke()
            if len(cases) == len(site_by_index):
                break
    return cases
