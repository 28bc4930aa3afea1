"""Finds the tensors inside Python values."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# What Python and torch keep on an object for themselves, such as the tables of hooks.
_BOOKKEEPING = {"__dict__", "__weakref__", *vars(nn.Module())} - {"training"}


def named_tensors(value: Any, name: str, depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in containers and attributes, with an expression such as `result[0].data`."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth:
        with suppress(Exception):  # A container may load its items when asked, and fail to.
            for step, part in members(value):
                yield from named_tensors(part, name + step, depth - 1)


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a container or an object holds, each with the step that leads to it, such as `[0]`."""
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    # A subclass of a container may have attributes beside its items.
    if type(value) not in (dict, list, tuple) and not isinstance(value, type | ModuleType | FunctionType):
        for name, item in _attributes(value).items():
            # The layers of a Sequential are called "0", "1" and so on.
            yield (f".{name}" if str(name).isidentifier() else f".__getattr__({name!r})"), item


def _attributes(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, Tensor):  # The private ones are torch's, and `values_on_cpu` is the emulator's.
        own = {name: item for name, item in attributes.items() if name[0] != "_" and name != "values_on_cpu"}
        return own | ({"grad": value.grad} if value.is_leaf and value.grad is not None else {})
    for cls in (vars(cls) for cls in type(value).__mro__ if "__slots__" in vars(cls)):
        for slot in (name for name, member in cls.items() if isinstance(member, MemberDescriptorType)):
            with suppress(AttributeError):
                attributes[slot] = object.__getattribute__(value, slot)
    if isinstance(value, nn.Module):
        for registry in ("_parameters", "_buffers", "_modules"):
            attributes |= attributes.get(registry, {}).items()
    return {name: item for name, item in attributes.items() if name not in _BOOKKEEPING}


def map_tensors(value: Any, change: Any) -> Any:
    """Return a value with `change` applied to it, or to the tensors in its lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return change(value)
    # torch's named results, as that of `eigh`, are tuples with `n_fields`.
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "n_fields")):
        return type(value)([map_tensors(item, change) for item in value])
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


def flat_tensors(values: Any) -> list[Tensor]:
    """Return the tensors in nested lists and tuples, as aten calls hold them."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for item in values for tensor in flat_tensors(item)]
    return []


def values_of(tensor: Tensor) -> Tensor | None:
    """Return a dense copy on the CPU that torch can compute with, or None if there is none to be had."""
    if tensor.is_meta or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return None
    # An emulated tensor keeps its values on the CPU, and reading them there is quicker.
    source: Tensor = vars(tensor).get("values_on_cpu", tensor)
    # Copy first, cast later: in torch 2.14 a copy from MPS into float64 gives zeros.
    copy = source.detach().to("cpu", copy=True)
    copy = (copy.dequantize() if copy.is_quantized else copy.to_dense()).as_subclass(Tensor)
    if copy.dtype == torch.complex32:
        return copy.to(torch.complex64)
    return copy.float() if copy.is_floating_point() and copy.element_size() == 1 else copy


def widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor
