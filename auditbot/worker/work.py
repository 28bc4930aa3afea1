"""Estimates the work of aten calls from their sizes, so that what is too big is the same in every run."""

import itertools
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from auditbot.protocol import aten_facts
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import GB
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.bench import Refused
from auditbot.worker.tensors import flat_tensors

# A CPU does about this many multiplications of a convolution in the time that it writes one byte.
_MULTIPLICATIONS_A_BYTE = 16


class Work:
    """Adds up work, in bytes written, and stops the case that passes a limit."""

    def __init__(self, limit_gb: float) -> None:
        self._limit_gb = limit_gb
        self.total_bytes = 0
        self.peak_bytes = 0  # in use at one time, roughly
        self._kept_for_backward = 0

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
        """Return an aten call's result, and its work."""
        arithmetic = _multiplications(op, args) // _MULTIPLICATIONS_A_BYTE
        self.add(arithmetic)  # Before the call, which could take minutes.
        inputs = flat_tensors(args)
        if aten.is_pointwise(op) and (size := _broadcast_bytes(inputs)) > self._limit_gb * GB:
            self.add(size)
        result = op(*args, **kwargs)
        outputs = flat_tensors(result)
        # An in-place write by index touches few of its target's elements.
        is_update = len(inputs) > 1 and any(output is inputs[0] for output in outputs)
        written = 0 if is_update else sum(map(stored_bytes, outputs))
        self.add(written)
        self.peak_bytes = max(
            self.peak_bytes, self._kept_for_backward + written + sum(map(stored_bytes, inputs))
        )
        if any(tensor.requires_grad for tensor in inputs):
            self._kept_for_backward += written
        return result, arithmetic + written

    def add(self, work: int) -> None:
        self.total_bytes += work
        if self.total_bytes > self._limit_gb * GB:
            raise Refused(f"more than {self._limit_gb:g} GB of work", Reason.OVER_BUDGET)


class WorkLimit(aten.Watcher):
    def __init__(self, limit_gb: float) -> None:
        super().__init__()
        self.work = Work(limit_gb)

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.work.run(op, args, kwargs)[0] if aten.does_work(op) else op(*args, **kwargs)


class Reach(WorkLimit):
    """Also notes which aten ops each line of the library calls."""

    def __init__(self, limit_gb: float, source: LibrarySource) -> None:
        super().__init__(limit_gb)
        self._source = source
        self.steps: Counter[tuple[tuple[str, int], Any]] = Counter()

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if line := self._source.running_line():
            self.steps[line, op] += 1
        return super().on_call(op, args, kwargs)


def stored_bytes(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        return 0
    stored = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(stored) * tensor.element_size()


def _broadcast_bytes(tensors: list[Tensor]) -> int:
    dims = itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    return math.prod(map(max, dims)) * tensors[0].element_size() if tensors else 0


def _multiplications(op: Any, args: Any) -> int:
    name = aten.short_name(op)
    if name == "convolution":
        image, weight, _, strides = args[:4]
        positions = image.numel() // max(image.shape[1], 1) // max(strides[0], 1) ** (image.dim() - 2)
        return int(positions * weight.numel())
    if name in aten_facts.PRODUCTS:
        left, right = flat_tensors(args)[-2:]
        return left.numel() * right.shape[-1]
    return 0
