"""Writes one aten call as a case that needs only torch, with the exact shapes and strides."""

from typing import Any

import torch
from torch import Tensor

from auditbot.records.cases import Case
from auditbot.records.explanations import KERNEL_ALONE
from auditbot.worker.core import aten
from auditbot.worker.core.literals import Unwritable, random_like, source_of
from auditbot.worker.core.tensors import map_tensors


class _Variable(str):
    __slots__ = ()


def kernel_case(within: Case, op: Any, args: Any, kwargs: dict[str, Any]) -> Case | None:
    """Return the call alone, on random values in the range of the real ones, if it can be written."""
    lines: list[str] = []

    def variable(tensor: Tensor) -> _Variable:
        name = f"x{len(lines)}"
        lines.append(f"{name} = {_tensor_source(tensor)}")
        return _Variable(name)

    try:
        invocation = call_source(op, *map_tensors((args, kwargs), variable))
    except Unwritable:
        return None
    return Case(
        op=within.op,
        call=within.call,
        placement=KERNEL_ALONE,
        shape=within.shape,
        imports="import torch",
        setup="\n".join(lines),
        invocation=invocation,
    )


def call_source(op: Any, args: Any, kwargs: dict[str, Any]) -> str:
    arguments = [*map(_argument, args), *(f"{name}={_argument(value)}" for name, value in kwargs.items())]
    return f"torch.ops.{aten.overload_path(op)}({', '.join(arguments)})"


def _argument(value: Any) -> str:
    if isinstance(value, _Variable):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_argument, value))}]"
    if isinstance(value, torch.layout | torch.memory_format):
        return str(value)
    return source_of(value, _unwritable)


def _unwritable(value: Any) -> str:
    raise Unwritable


def _tensor_source(tensor: Tensor) -> str:
    values = tensor.detach().cpu()
    is_plain = tensor.is_contiguous() and not tensor.storage_offset()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    shape = tensor.shape if is_plain else [tensor.storage_offset() + last + 1]
    source = random_like(values, [str(size) for size in shape] or ["()"])
    if values.is_floating_point() and values.dtype != torch.float32:
        source += f".to({values.dtype})"
    source += "" if tensor.is_cpu else ".to(device)"
    view = f".as_strided({tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
    return source if is_plain else source + view
