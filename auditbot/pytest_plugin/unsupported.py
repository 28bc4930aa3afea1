"""Skips the tests that need what the emulator cannot do, and no others."""

import ast
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import pytest
import torch
import torch.utils.dlpack

from auditbot.devices.emulated.tensor import DeviceTensor, is_on_device
from auditbot.protocol.error_kinds import classify_error, first_line
from auditbot.protocol.library_source import statements_around
from auditbot.records.verdicts import Reason

_TOOLS = {"torch", "numpy", "auditbot", "pytest", "_pytest", "pluggy", *sys.stdlib_module_names}
_Phase = Literal["collection", "test"]

_COMPILERS = (
    ("TorchScript", torch.jit, ("script", "trace", "trace_module", "load")),
    ("torch.compile", torch, ("compile",)),
    ("torch.export", torch.export, ("export",)),
)
_DLPACK = (
    (torch, "to_dlpack"),
    (torch.utils.dlpack, "to_dlpack"),
    (DeviceTensor, "__dlpack__"),
    (DeviceTensor, "__dlpack_device__"),
)
# There are other ways into these, which show only in a traceback.
_TRACERS = {
    "torch.jit.": "TorchScript",
    "torch._dynamo.convert_frame": "torch.compile",
    "torch.export.": "torch.export",
    "torch.onnx.": "ONNX export",
}
# torch's words when a call gets past the emulator: a question for Metal, or a move in another thread.
_NEEDS_METAL = re.compile(r"without MPS backend|not linked with support for mps")


def is_test_code(frame: FrameType, test_files: Collection[Path]) -> bool:
    path = Path(frame.f_code.co_filename)
    return path in test_files or path.name == "conftest.py"


def is_project_code(frame: FrameType) -> bool:
    """Tell whether it belongs to the tests, or to a library that they call."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _TOOLS and Path(frame.f_code.co_filename).is_file()


def _hinges_on_the_exact_type(frame: FrameType, line: int) -> bool:
    """Tell whether a check would have gone the other way if `type(x)` were `Tensor`, as on a Mac."""

    def type_on_a_mac(value: object) -> type:
        return torch.Tensor if type(value) is DeviceTensor else type(value)

    names = frame.f_globals | dict(frame.f_locals)
    for test in filter(lambda text: "type(" in text, map(ast.unparse, _deciding_tests(frame, line))):
        with suppress(Exception):
            if bool(eval(test, names)) != bool(eval(test, names | {"type": type_on_a_mac})):
                return True
    return False


def _deciding_tests(frame: FrameType, line: int) -> list[ast.expr]:
    """Return what led to an `assert`, a `raise` or the call of a check. Any other failure is a real one."""
    match list(statements_around(frame.f_code.co_filename, line))[::-1]:
        case [ast.Assert(test=test), *_] | [ast.Raise(), ast.If(test=test), *_]:
            return [test]
        case [ast.Raise(), ast.FunctionDef(body=body), *_]:  # All that it accepts has returned.
            earlier = (each for each in body if isinstance(each, ast.If) and each.lineno < line)
            return [each.test for each in earlier if isinstance(each.body[-1], ast.Return)]
        case [ast.Expr(value=ast.Call(args=arguments)), *_]:
            return [each for each in arguments if isinstance(each, ast.Compare)]
    return []


def _reason(feature: str) -> str:
    return f"the emulated MPS device cannot do {feature}"


class Unsupported:
    """A test that is skipped neither passes nor fails."""

    def __init__(self, test_files: Collection[Path]) -> None:
        self._test_files = test_files
        self._phase: _Phase | None = None

    @contextmanager
    def during(self, phase: _Phase) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = None

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            for feature, owner, names in _COMPILERS:
                for name in filter(functools.partial(hasattr, owner), names):
                    patch.setattr(owner, name, self._compiler(feature, getattr(owner, name)))
            for holder, name in _DLPACK:
                patch.setattr(holder, name, self._exporter(getattr(holder, name)), raising=False)
            yield

    def reason_for(self, error: BaseException) -> str | None:
        """Return why an error is the emulator's own, if it is."""
        steps = list(traceback.walk_tb(error.__traceback__))
        kind = classify_error(error)
        if kind == Reason.NOT_EMULATED or _NEEDS_METAL.search(first_line(error)):
            return _reason(f"this: {first_line(error)}")
        # A tracer runs the project's code, and passes its mistakes on.
        is_own = bool(steps) and is_project_code(steps[-1][0]) and not isinstance(error, RuntimeError)
        # The wrapper of `script_if_tracing` only passes the call on.
        frames = (frame for frame, _ in steps if frame.f_code.co_name != "wrapper")
        for frame in frames if kind == "crash" and not is_own else ():
            for prefix, feature in _TRACERS.items():
                if str(frame.f_globals.get("__name__")).startswith(prefix):
                    return _reason(feature)
        is_check = not isinstance(error, NameError | AttributeError)
        if is_check and any(
            _hinges_on_the_exact_type(*step) for step in steps[-2:] if is_project_code(step[0])
        ):
            return _reason("`type(x) is Tensor`: its tensors are a subclass")
        return None

    def _skip(self, feature: str) -> None:
        __tracebackhide__ = True  # The skip is reported at the caller's line.
        if self._phase:  # pytest can skip nothing while it loads a conftest.py or starts the session.
            pytest.skip(_reason(feature), allow_module_level=True)

    def _compiler(self, feature: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            importing = self._importing()
            if importing == "library" and feature == "TorchScript":
                return original(*args, **kwargs)  # Scripting is off, so its helpers run as Python.
            if self._phase == "test" and not importing:
                self._skip(feature)
            if not args:  # A decorator with options.
                return compile_ if original.__name__ == "compile" else original(**kwargs)
            if inspect.isclass(args[0]) or not callable(args[0]):
                return original(*args, **kwargs)
            return self._skipping_when_called(feature, args[0])

        return compile_

    def _skipping_when_called(self, feature: str, target: Callable[..., Any]) -> Callable[..., Any]:
        """What is compiled outside a test costs only the tests that use it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._importing() != "library":
                self._skip(feature)
            return target(*args, **kwargs)

        if isinstance(target, torch.nn.Module):
            return _Compiled(target, call)
        return functools.wraps(target)(call)

    def _exporter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def export(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_on_device(tensor):
                self._skip("DLPack")
            return original(tensor, *args, **kwargs)

        return export

    def _importing(self) -> Literal["library", "tests"] | None:
        """Return whose file is being imported, if one is."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            if code.co_name == "pytest_cmdline_main":  # What called pytest is no part of the run.
                break
            if code.co_name == "<module>" and not code.co_filename.startswith("<"):  # as a doctest's does
                return "tests" if is_test_code(frame, self._test_files) else "library"
        return None


class _Compiled(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.forward = module, forward
