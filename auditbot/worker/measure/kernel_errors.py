"""Tells the kind of an error from the arguments of the kernel that raised, since each has its own words."""

import warnings
from contextlib import suppress
from typing import Any

import torch

from auditbot.protocol import aten_facts, error_kinds
from auditbot.records.cases import Case
from auditbot.records.kinds import Kind
from auditbot.worker.core import aten
from auditbot.worker.core.bench import CASE_ERRORS, Bench
from auditbot.worker.core.tensors import flat_tensors

_DOUBLES = (torch.float64, torch.complex128)
_MARK = "auditbot_kind"


class MarkingErrors(aten.Watcher):
    """Within it, a kernel's error carries what its arguments show. `marked_kind` reads that."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._lacks_float64 = bench.device.type == "mps"

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception as error:
            setattr(error, _MARK, self._kind(op, aten.named_arguments(op, args, kwargs)))
            raise

    def _kind(self, op: Any, arguments: dict[str, Any]) -> Kind | None:
        tensors = flat_tensors([v for name, v in arguments.items() if name not in aten_facts.MAY_BE_ON_CPU])
        if all(tensor.is_cpu for tensor in tensors):
            return None
        arrays = [
            tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu
        ]  # Scalars may be anywhere.
        if aten.short_name(op) not in aten_facts.COPIES and any(tensor.is_cpu for tensor in arrays):
            return "device-placement"
        has_double = any(dtype in _DOUBLES for dtype in (arguments.get("dtype"), *(t.dtype for t in arrays)))
        return "unsupported-dtype" if has_double and self._lacks_float64 else None


def marked_kind(error: BaseException) -> Kind | None:
    return getattr(error, _MARK, None)


def kind_by_arguments(case: Case, seed: int, bench: Bench) -> Kind | None:
    """Run a failing case again, and return what the failing kernel's arguments show."""
    try:
        with MarkingErrors(bench):
            bench.run(case, bench.device.type, seed)
    except CASE_ERRORS as error:
        return marked_kind(error)
    return None


def kernel_that_falls_back(case: Case, seed: int, warning: str, bench: Bench) -> str | None:
    """Return the aten op that gives a warning, for a kernel that falls back by itself and names none."""
    names: list[str] = []

    class Listener(aten.Watcher):
        def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            with warnings.catch_warnings(record=True, action="always") as said:
                result = op(*args, **kwargs)
            texts = (error_kinds.without_origin(str(each.message)) for each in said or ())
            names.extend(aten.kernel_name(op) for text in texts if text in warning)
            return result

    with suppress(*CASE_ERRORS), Listener():
        bench.run(case, bench.device.type, seed)
    return next(iter(names), None)
