"""Turns docstring examples into calls, by recording the arguments while they run."""

import doctest
import inspect
import sys
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from auditbot.protocol.library_source import tracing
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.catalog.drafts import Arguments, CallDraft, entry_point
from auditbot.worker.catalog.recorder import CallRecorder, Seen
from auditbot.worker.catalog.signatures import package_of, public_methods
from auditbot.worker.literals import tensor_source
from auditbot.worker.tensors import flat_tensors
from auditbot.worker.trace import WorkLimit

_EXAMPLE = "<example>"
_MAX_ELEMENTS, _ELEMENTS_A_CALL, _LARGE_WEIGHT = 2**22, 2**10, 2**14


def example_drafts(target: Any, bench: Bench) -> tuple[list[CallDraft], list[Arguments]]:
    """Return the calls that an op's examples make, and the arguments that they construct it with."""
    recorder, entry = _ExampleRecorder(target), entry_point(target)
    methods = [entry, "__init__", *public_methods(target)] if entry else []
    for documented in (target, *(getattr(target, name, None) for name in methods)):
        if statements := statements_in(getattr(documented, "__doc__", None) or ""):
            _run(statements, target, recorder, bench)
    return recorder.drafts, recorder.constructors


def statements_in(docstring: str) -> list[str]:
    try:
        examples = doctest.DocTestParser().get_examples(docstring)
    except ValueError:  # Its indentation, or a directive, is wrong.
        return []
    return [example.source for example in examples if not example.options.get(doctest.SKIP)]


def _run(statements: list[str], target: Any, recorder: "_ExampleRecorder", bench: Bench) -> None:
    library = package_of(target)
    usual = {"torch": torch, "nn": torch.nn, "np": np, library: sys.modules[library]}
    variables = usual | vars(sys.modules[target.__module__]) | {"__name__": "__main__"}
    torch.manual_seed(0)
    np.random.seed(0)
    with bench.on(CPU), _Shortcuts(recorder, bench.config.catalog.work_gb), tracing(recorder.on_event):
        for statement in statements:
            with suppress(*CASE_ERRORS):
                exec(compile(statement, _EXAMPLE, "exec"), variables)


class _Shortcuts(WorkLimit):
    """Only an example's arguments matter: long calls are cut off, and large weights stay empty."""

    def __init__(self, recorder: "_ExampleRecorder", limit_gb: float) -> None:
        super().__init__(limit_gb)
        self._recorder = recorder

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sizes = [tensor.numel() for tensor in flat_tensors(args)]
        if self._recorder.recording:
            self._recorder.elements += _ELEMENTS_A_CALL + sum(sizes)
            if self._recorder.elements > _MAX_ELEMENTS:
                raise Refused
        elif sum(sizes) > _LARGE_WEIGHT and aten.short_name(op) in ("uniform_", "normal_"):
            self.work.add(args[0].nbytes)
            return args[0]
        return super().on_call(op, args, kwargs)


class _ExampleRecorder(CallRecorder):
    """It keeps a call as soon as it starts, since a long one is cut off."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target
        self._method_by_code: dict[CodeType, str | None] = {}
        names = [*public_methods(target), entry_point(target)] if inspect.isclass(target) else [None]
        for name in names:
            function = inspect.unwrap(getattr(target, name) if name else target, stop=_is_copy)
            if hasattr(function, "__code__"):
                self._method_by_code[function.__code__] = None if name == entry_point(target) else name
        self.elements = 0  # that the call which is being recorded has read
        self.drafts: list[CallDraft] = []
        self.constructors: list[Arguments] = []

    @property
    def recording(self) -> bool:
        return any(frame.f_code.co_name != "__init__" for frame in self.running)

    def op_in(self, frame: FrameType) -> tuple[Any, str | None] | None:
        if frame.f_code not in self._method_by_code or self.recording:
            return None
        method = self._method_by_code[frame.f_code]
        caller = frame.f_back
        while caller and caller.f_code.co_filename != _EXAMPLE and _only_wraps(caller):
            caller = caller.f_back
        is_shown = not method or (caller and caller.f_code.co_filename == _EXAMPLE)
        return (self._target, method) if is_shown else None

    def on_built(self, instance: Any, values: dict[str, Any]) -> None:
        if type(instance) is self._target:
            self.constructors.append(self._written(values, tensor_source))

    def on_start(self, seen: Seen) -> None:
        self.elements = 0
        self.drafts += self.drafts_of(seen, "example")


def _only_wraps(frame: FrameType) -> bool:
    """A decorator's function is defined inside another."""
    return "<locals>" in frame.f_code.co_qualname


def _is_copy(function: Any) -> bool:
    """Tell whether a function is a copy of the one that it claims to wrap, and so never calls it."""
    codes = [getattr(each, "__code__", None) for each in (function, function.__wrapped__)]
    return len({code and (code.co_filename, code.co_firstlineno) for code in codes}) == 1 and all(codes)
