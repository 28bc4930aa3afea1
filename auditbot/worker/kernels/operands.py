"""Builds a recorded call's arguments on the CPU or on a device, with their exact layout."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from auditbot.protocol.recording import VALUES
from auditbot.records.calls import Argument, AtenCall, Constant, Layout, Number, Operand, Stored
from auditbot.worker.core.bench import Refused

# Between and around the values of a rebuilt view, so that a kernel that reads there goes wrong.
# Among integers it is 0, which is a valid index.
FLOAT_FILLER = 7


def constant(name: str) -> Any:
    value = getattr(torch, name, None)
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise Refused(f"this torch has no {name}")
    return value


def number(value: Number) -> float | complex:
    return complex(value.text) if value.is_complex else float(value.text)


def filler(operand: Operand) -> int:
    return FLOAT_FILLER if constant(operand.dtype).is_floating_point else 0


def storage_identity(operand: Operand, index: int) -> object:
    """Return what is equal for the operands that share a storage."""
    return (operand.stored.position, operand.dtype) if operand.stored and not operand.rebuilt else index


def view(storage: Tensor, layout: Layout) -> Tensor:
    return storage.as_strided(layout.shape, layout.strides, layout.offset)


def read_storage(stored: Stored, folder: Path) -> Tensor:
    dtype = constant(stored.dtype)
    size = stored.layout.storage_size * dtype.itemsize
    with (folder / f"{stored.file}{VALUES}").open("rb") as file:
        file.seek(stored.position)
        data = bytearray(file.read(size))
    if len(data) < size:
        raise Refused("its recorded values are cut short")
    return torch.frombuffer(data, dtype=dtype).clone() if size else torch.empty(0, dtype=dtype)


def tile_of(operand: Operand, stored: Stored, folder: Path) -> tuple[Tensor, list[int]]:
    """Return as much of the recorded view as fits in the operand, and how often each dim repeats."""
    shape = operand.layout.shape
    tile = view(read_storage(stored, folder), stored.layout)[tuple(map(slice, shape))]
    repeats = [math.ceil(size / max(have, 1)) for size, have in zip(shape, tile.shape, strict=True)]
    return tile.to(constant(operand.dtype)), repeats


def _storage(operand: Operand, index: int, folder: Path) -> Tensor:
    layout, dtype = operand.layout, constant(operand.dtype)
    if operand.stored and not operand.rebuilt:
        return read_storage(operand.stored, folder).to(dtype)
    if operand.stored:
        tile, repeats = tile_of(operand, operand.stored, folder)
        values = tile.repeat(repeats)[tuple(map(slice, layout.shape))]
    else:
        values = torch.rand(layout.shape, generator=torch.Generator().manual_seed(index)).to(dtype)
    if layout.is_plain:
        return values.flatten().clone()
    storage = torch.full((layout.storage_size,), filler(operand), dtype=dtype)
    storage[view(torch.arange(layout.storage_size), layout)] = values  # The view may overlap itself.
    return storage


class Operands:
    """A call's storages, read once, from which each run gets copies."""

    def __init__(self, call: AtenCall, folder: Path) -> None:
        self.call = call
        self._storages: dict[object, Tensor] = {}
        self._views: list[tuple[object, Operand]] = []
        for index, operand in enumerate(call.operands):
            identity = storage_identity(operand, index)
            # An empty storage has the position of the next one.
            identity = identity if operand.layout.storage_size else index
            if identity not in self._storages:
                self._storages[identity] = _storage(operand, index, folder)
            self._views.append((identity, operand))

    def tensors(self, device_type: str, change: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
        """Move whole storages and view them there: moving a view would close its gaps and lose its offset."""
        copies: dict[object, Tensor] = {}
        tensors = []
        for identity, operand in self._views:
            if identity not in copies:
                storage = change(self._storages[identity]) if change else self._storages[identity]
                copies[identity] = storage.to("cpu" if operand.on_cpu else device_type, copy=True)
            tensor, layout = view(copies[identity], operand.layout), operand.layout
            if (tensor.stride(), tensor.storage_offset()) != (layout.strides, layout.offset):
                raise Refused("the device did not keep the layout of a view")
            tensors.append(tensor)
        return tensors

    def arguments(self, tensors: list[Tensor], device_type: str) -> dict[str, Any]:
        remaining = iter(tensors)

        def built(value: Argument) -> Any:
            match value:
                case tuple():
                    return [built(item) for item in value]
                case Operand():
                    return next(remaining)
                case Number():
                    return number(value)
                case Constant():
                    return torch.device(device_type) if value.name == "device" else constant(value.name)
            return value

        return {name: built(value) for name, value in self.call.arguments.items()}
