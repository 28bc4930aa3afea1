"""Writes a live value as source text, and makes the lines of a case short enough to read."""

import ast
import importlib
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.records.cases import Case

_MAX_LITERAL_VALUES = 48
_MAX_ITEMS = 32  # of a container
_WIDTH, _LONG_LITERAL = 106, 80  # characters


class Unwritable(Exception):
    """The value has no source that we know."""


def source_of(value: Any, of_object: Callable[[Any], str]) -> str:
    """Return source for a value. `of_object` writes tensors and unknown objects, or raises Unwritable."""
    if isinstance(value, Enum):
        return f"{dotted(type(value))}.{value.name}"
    if isinstance(value, torch.Size):
        return f"torch.Size({list(value)})"
    if isinstance(value, np.ndarray) and value.size <= _MAX_LITERAL_VALUES and value.dtype.kind in "fiub":
        return f"numpy.array({numbers_source(value.tolist())}, dtype='{value.dtype}')"
    if type(value) in (list, tuple, dict, set):
        return _container_source(value, of_object)
    if isinstance(value, float):
        return numbers_source(float(value))
    if value is None or isinstance(value, bool | int | str | torch.dtype):
        return repr(value).replace("torch.float64", "torch.float32")
    if isinstance(value, torch.device):
        return "torch.device(device)"
    return dotted(value) if inspect.isclass(value) or inspect.isfunction(value) else of_object(value)


def _container_source(value: Any, of_object: Callable[[Any], str]) -> str:
    if len(value) > _MAX_ITEMS:
        raise Unwritable(f"it has more than {_MAX_ITEMS} items")
    if isinstance(value, dict):
        pairs = (f"{source_of(key, of_object)}: {source_of(item, of_object)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, set):
        return f"set({source_of(sorted(value, key=repr), of_object)})"
    items = ", ".join(source_of(item, of_object) for item in value)
    return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"


def dotted(definition: Any) -> str:
    """Return the shortest public name of a class or a function."""
    parts, name = definition.__module__.split("."), definition.__name__
    if "<" in definition.__qualname__ or parts[0] == "__main__":
        raise Unwritable(f"{name} cannot be imported")
    for length in range(1, len(parts) + 1):
        module = importlib.import_module(".".join(parts[:length]))
        if vars(module).get(name) is definition:
            return ".".join([*parts[:length], name])
    raise Unwritable(f"{name} cannot be imported")


def tensor_source(tensor: Tensor) -> str:
    """Keep a small tensor's values. A large one gets random values in its range. float64 is narrowed."""
    tensor = tensor.detach()
    if tensor.numel() > _MAX_LITERAL_VALUES or not tensor.numel() or _looks_random(tensor):
        return random_like(tensor, [str(size) for size in tensor.shape])
    is_inferred = tensor.dtype in (torch.float32, torch.float64, torch.int64, torch.bool)
    dtype = "" if is_inferred else f", dtype={tensor.dtype}"
    return f"torch.tensor({numbers_source(tensor.tolist(), digits=7)}{dtype})"


def _looks_random(tensor: Tensor) -> bool:
    is_rand = tensor.is_floating_point() and bool(((tensor > 0) & (tensor < 1)).all())
    return is_rand and tensor.numel() > 4 and not torch.allclose(tensor, tensor.round(decimals=3))


def numbers_source(value: Any, digits: int | None = None) -> str:
    """Return the source of a number, or of nested lists of them. `digits` rounds the floats."""
    if isinstance(value, list):
        return f"[{', '.join(numbers_source(item, digits) for item in value)}]"
    if isinstance(value, complex) and not digits:  # Its repr would lose the sign of a zero.
        return f"complex({numbers_source(value.real)}, {numbers_source(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(float(f"{value:.{digits}g}") if digits and isinstance(value, float) else value)


def random_like(tensor: Tensor, shape: list[str]) -> str:
    if not tensor.numel():
        return f"torch.zeros({', '.join(shape)}, dtype={source_of(tensor.dtype, repr)})"
    return random_within(bounds_of(tensor), tensor.dtype, shape)


def bounds_of(tensor: Tensor) -> tuple[float, float]:
    """Return a tensor's least and greatest value, or -1 and 1 if it has none that could be written."""
    if not tensor.numel() or tensor.is_complex():
        return -1, 1
    low, high = (float(bound) for bound in tensor.detach().aminmax())
    return (low, high) if math.isfinite(low + high) else (-1, 1)


def random_within(bounds: tuple[float, float], dtype: torch.dtype, shape: list[str]) -> str:
    """Return the source of random values in about that range. Floating ones get the default dtype."""
    (low, high), sizes = bounds, ", ".join(shape)
    if dtype == torch.bool:
        return f"(torch.rand({sizes}) > 0.5)"
    if dtype.is_complex:
        return f"torch.randn({sizes}, dtype=torch.complex64)"
    if not dtype.is_floating_point:
        cast = "" if dtype == torch.int64 else f", dtype={dtype}"
        return f"torch.randint({int(low)}, {int(high) + 1}, ({sizes},){cast})"
    if low < 0:
        return f"torch.randn({sizes})"
    return f"torch.rand({sizes})" if high <= 1 else f"(torch.rand({sizes}) * {math.ceil(high)})"


def with_short_literals(case: Case) -> Case:
    """Return the case with random values for each long `torch.tensor([...])` of floats. It may be invalid."""
    setup = case.setup
    for node in ast.walk(ast.parse(case.setup)):
        match node:
            case ast.Call(func=function, args=[data]) if ast.unparse(function) == "torch.tensor":
                if {*map(ast.unparse, node.keywords)} - {"dtype=torch.float32"}:
                    continue
                text = ast.get_source_segment(case.setup, node) or ""
                with suppress(ValueError, TypeError):
                    tensor = torch.tensor(ast.literal_eval(data))
                    if len(text) > _LONG_LITERAL and tensor.is_floating_point():
                        setup = setup.replace(text, random_like(tensor, list(map(str, tensor.shape))))
    return replace(case, setup=setup)


def wrapped(source: str) -> str:
    """Give each argument of a call a line of its own, wherever a statement is too long for one."""
    return "\n".join(_wrapped(line, "") if len(line) > _WIDTH else line for line in source.split("\n"))


def _wrapped(text: str, indent: str) -> str:
    try:
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except SyntaxError:  # It is only a part of a statement.
        calls = []
    if len(indent + text) <= _WIDTH or not calls or not text.isascii():
        return indent + text

    def arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
        return [*call.args, *call.keywords]

    call = max(calls, key=lambda call: sum(len(ast.unparse(each)) for each in arguments(call)))
    if len(arguments(call)) < 2 and not any(node in calls for node in ast.walk(call) if node is not call):
        return indent + text  # One plain argument reads no better on a line of its own.
    lines = [f"{_wrapped(ast.unparse(each), indent + '    ')}," for each in arguments(call)]
    start, end = text[: call.func.end_col_offset], text[call.end_col_offset :]
    return "\n".join([f"{indent}{start}(", *lines, f"{indent}){end}"])
