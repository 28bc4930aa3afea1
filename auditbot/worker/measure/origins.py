"""Finds the line at which a result first became what it should not be: not finite, or on the CPU."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from auditbot.protocol import aten_facts
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.worker.core import aten
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.core.tensors import flat_tensors, named_tensors, storage_of


class _Origins(aten.Watcher):
    """A bad tensor inherits the origin of a bad input. With no such input, it begins here."""

    def __init__(self, is_bad: Callable[[Tensor], bool], bench: Bench) -> None:
        super().__init__()
        self._is_bad, self._source = is_bad, bench.source
        self.by_storage: dict[int, tuple[Frame, ...]] = {}

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not aten.does_work(op):
            return op(*args, **kwargs)
        inputs = [tensor for tensor in flat_tensors(args) if self._is_bad(tensor)]
        inherited = next(filter(None, (self.by_storage.get(storage_of(tensor)) for tensor in inputs)), None)
        result = op(*args, **kwargs)
        for output in filter(self._is_bad, flat_tensors(result)):
            stack = self._source.stack_that_places if output.is_cpu else self._source.stack
            self.by_storage[storage_of(output)] = inherited or stack()
        return result


def origin_of(case: Case, seed: int, is_bad: Callable[[Tensor], bool], bench: Bench) -> tuple[Frame, ...]:
    """Return the library's stack where the first bad tensor of the result began."""
    with suppress(*CASE_ERRORS), bench.on(bench.device.type):
        with _Origins(is_bad, bench) as origins:
            result = Prepared(case, bench.device.type, seed).invoke()
        bad = (tensor for _, tensor in named_tensors(result, "") if is_bad(tensor))
        return next(filter(None, (origins.by_storage.get(storage_of(tensor)) for tensor in bad)), ())
    return ()


def origin_in_backward(case: Case, bench: Bench) -> tuple[tuple[Frame, ...], bool]:
    """Return the forward line whose gradient raises or first has a NaN, and whether that decomposes a matrix.

    torch's anomaly mode warns of the line, and names its gradient's function, such as `LinalgSvdBackward0`.
    """
    recording = warnings.catch_warnings(record=True, action="always")
    with recording as said, suppress(*CASE_ERRORS), torch.autograd.set_detect_anomaly(True):
        bench.run(case, bench.device.type)
    for text in (str(warning.message) for warning in said or ()):
        if frames := bench.source.printed_frames(text):
            functions = (f"{name.title().replace('_', '')}Backward" for name in aten_facts.DECOMPOSITIONS)
            return frames, any(function in text for function in functions)
    return (), False


def calls_any(case: Case, names: set[str], bench: Bench) -> bool:
    """Tell whether a case calls one of these aten ops on the CPU."""
    called = set()

    class Listener(aten.Watcher):
        def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            called.add(aten.short_name(op))
            return op(*args, **kwargs)

    with suppress(*CASE_ERRORS), Listener():
        bench.run(case, CPU)
    return not called.isdisjoint(names)
