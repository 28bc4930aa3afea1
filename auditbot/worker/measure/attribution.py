"""Says which kernels, and which library lines, hold the time of one invocation."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.explanations import Attribution, KernelTime
from auditbot.worker import aten
from auditbot.worker.aten import waits
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.kernels.script import kernel_case
from auditbot.worker.measure.timing import copy_cost, sync_floor, timing_conditions
from auditbot.worker.tensors import flat_tensors
from auditbot.worker.work import stored_bytes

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
