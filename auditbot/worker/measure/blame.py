"""Tells the kind of an error from the arguments of the kernel that raised, and who misplaced a tensor.

The function that raised is often healthy, and was handed the tensor. That is tried, not
guessed: it is called again with its CPU arguments on the device.
"""

import inspect
import warnings
from contextlib import suppress
from itertools import islice
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from auditbot.protocol import aten_facts, error_kinds
from auditbot.protocol.error_kinds import classify, describe
from auditbot.protocol.library_source import watching_calls
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.records.kinds import Kind
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, Bench, Prepared
from auditbot.worker.tensors import flat_tensors, map_tensors, named_tensors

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


_MAX_TENSORS_SHOWN = 16


def blame_placement(case: Case, seed: int, bench: Bench) -> tuple[Frame, dict[str, str]] | None:
    """Return the culprit and where its tensors are, or None if the case itself misplaced one."""
    entered_with: dict[FrameType, dict[str, Any]] = {}  # A traceback has only the last values.

    def note_arguments(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and bench.source.file_of(frame.f_code.co_filename):
            entered_with[frame] = dict(frame.f_locals)

    with bench.on(bench.device.type):
        try:
            with MarkingErrors(bench), watching_calls(note_arguments):
                Prepared(case, bench.device.type, seed).invoke()
        except CASE_ERRORS as error:
            steps = bench.source.raised_through(error)
            for live, frame in reversed(steps):
                # Whatever its name, the op itself answers for a tensor that it made.
                is_candidate = bench.source.can_be_blamed(frame) or live is steps[0][0]
                if is_candidate and not _was_handed_it(live, entered_with[live], bench):
                    return frame, _tensor_devices(live)
    return None


def _was_handed_it(frame: FrameType, entered_with: dict[str, Any], bench: Bench) -> bool:
    code = frame.f_code
    if code.co_name.startswith("<"):
        return True  # A comprehension or a lambda: the function around it decides.
    names = inspect.getargs(code)
    # A function that takes a dict of tensors, or keeps them in `self`, answers for where they are.
    given = {name: entered_with[name] for name in names.args if name != "self"}
    given |= entered_with.get(names.varkw or "", {}) | {"*": entered_with.get(names.varargs or "", ())}
    values = [value for value in given.values() if not isinstance(value, dict)]
    if any(tensor.is_cpu for tensor in flat_tensors(values)) and _passes_once_moved(
        frame, entered_with, bench
    ):
        return True
    holders = [value for value in values if not flat_tensors(value)]
    return any(tensor.is_cpu for _, tensor in named_tensors(holders, "", depth=2))


def _passes_once_moved(frame: FrameType, entered_with: dict[str, Any], bench: Bench) -> bool:
    def moved(value: Any) -> Any:
        return value if isinstance(value, dict) else map_tensors(value, lambda t: t.to(bench.device.type))

    code = frame.f_code
    names = inspect.getargs(code)
    cells = tuple(CellType(entered_with.get(name)) for name in code.co_freevars)
    function = FunctionType(code, frame.f_globals, closure=cells)
    positional = [entered_with[name] for name in names.args[: code.co_argcount]]
    positional += entered_with.get(names.varargs or "", ())
    named = {name: entered_with[name] for name in names.args[code.co_argcount :]}
    named |= entered_with.get(names.varkw or "", {})
    try:
        with MarkingErrors(bench):
            function(*map(moved, positional), **{name: moved(value) for name, value in named.items()})
    except CASE_ERRORS as error:
        return not is_misplacement(error, bench)
    return True


def is_misplacement(error: BaseException, bench: Bench) -> bool:
    kind = marked_kind(error) or classify(describe(error))
    if kind != "crash":
        return kind == "device-placement"
    # A library's own check need not say what it checked.
    return any(bench.source.compares_devices(frame) for _, frame in bench.source.raised_through(error)[-1:])


def _tensor_devices(frame: FrameType) -> dict[str, str]:
    """Return where the frame's tensors are: first those on the failing line, then those left behind."""
    line = "".join((inspect.getframeinfo(frame).code_context or [])[:1])
    tensors = [pair for name, value in frame.f_locals.items() for pair in named_tensors(value, name, depth=3)]
    tensors.sort(key=lambda pair: (pair[0] not in line, not (pair[0].startswith("self.") and pair[1].is_cpu)))
    return {name: tensor.device.type for name, tensor in islice(tensors, _MAX_TENSORS_SHOWN)}
