"""Watching aten calls, and reading their schemas. Both need torch's private API."""

import functools
import sys
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from auditbot.protocol import aten_facts
from auditbot.records.replays import AtenCall

_count_modes = torch._C._len_torch_dispatch_stack


def _modes_as_the_caller_should_see() -> int:
    """torch needs the true number of dispatch modes. For anyone else, ours do not count."""
    modes = [torch._C._get_dispatch_stack_at(index) for index in range(_count_modes())]
    is_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
    return sum(is_torch or not isinstance(mode, Watcher) for mode in modes)


class Watcher(TorchDispatchMode):
    """A context in which every aten call goes through `on_call`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports dynamo, which takes seconds.

    def __enter__(self) -> Self:
        # A library may ask whether a mode is on, and take a path that an ordinary call never takes.
        torch._C._len_torch_dispatch_stack = _modes_as_the_caller_should_see
        return super().__enter__()  # type: ignore[no-any-return, no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.on_call(op, args, kwargs or {})

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@functools.cache
def kernel_name(op: Any) -> str:
    """Return "aten::sum" for any overload of it."""
    return str(op._schema.name)


@functools.cache
def short_name(op: Any) -> str:
    return kernel_name(op).partition("::")[2]


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


@functools.cache
def does_work(op: Any) -> bool:
    return not (op.is_view or torch.Tag.inplace_view in op.tags or short_name(op) in aten_facts.NO_WORK)


@functools.cache
def may_wait(op: Any) -> bool:
    """Tell whether the host may wait for the device in this call."""
    known = aten_facts.READS | aten_facts.COPIES | aten_facts.TAKE_MASKS
    return short_name(op) in known or torch.Tag.dynamic_output_shape in op.tags


def writes(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def output_names(op: Any) -> list[str]:
    return [output.name for output in op._schema.returns]


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def resolve(call: AtenCall) -> Any:
    return getattr(getattr(torch.ops.aten, call.name), call.overload)


def is_random(op: Any, arguments: dict[str, Any]) -> bool:
    """Tell whether a call draws random numbers. Attention and RNNs do only with a dropout rate above 0."""
    if rates := [name for name in argument_names(op) if name in ("dropout", "dropout_p")]:
        return any(map(arguments.get, rates))
    return torch.Tag.nondeterministic_seeded in op.tags


def script(function: Any) -> None:
    """Compile a function with TorchScript, though that is switched off. Raise if it does not compile."""
    torch.jit._state.enable()
    try:
        torch.jit.script(function)
    finally:
        torch.jit._state.disable()
