"""Writes a recorded call as source that needs only torch, with the layout and values that it has."""

import base64
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from auditbot.records.calls import Argument, AtenCall, Constant, Number, Operand
from auditbot.records.cases import Case
from auditbot.records.explanations import KERNEL_ALONE
from auditbot.worker.core import aten
from auditbot.worker.kernels import operands, ops

_MAX_LITERAL_VALUES = 128


def as_case(call: AtenCall, before: Sequence[AtenCall], folder: Path) -> Case:
    """The operands are named x0, x1 and so on."""
    lines = []
    for earlier in before:
        lines += [*_setup(earlier, folder), f"{_invocation(earlier)}  # an earlier call", ""]
    setup = "\n".join([*lines, *_setup(call, folder)])
    return Case(
        op=call.kernel,
        placement=KERNEL_ALONE,
        shape=call.shapes,
        imports="import base64, zlib\nimport torch" if "zlib." in setup else "import torch",
        setup=setup,
        invocation=_invocation(call),
    )


def _setup(call: AtenCall, folder: Path) -> list[str]:
    lines: list[str] = []
    storages: dict[object, str] = {}
    identities = [operands.storage_identity(operand, index) for index, operand in enumerate(call.operands)]
    for index, (operand, identity) in enumerate(zip(call.operands, identities, strict=True)):
        layout, move = operand.layout, "" if operand.on_cpu else ".to(device)"
        if layout.is_plain and identities.count(identity) == 1:
            lines.append(f"x{index} = {_values(operand, index, folder)}{move}")
            continue
        as_view = f".as_strided({layout.shape}, {layout.strides}, {layout.offset})"
        if identity not in storages:
            name = storages[identity] = f"storage{index}"
            if operand.stored and not operand.rebuilt:
                whole = operands.read_storage(operand.stored, folder).to(operands.constant(operand.dtype))
                lines.append(f"{name} = {_literal(whole)}{move}")
            else:
                size, filler = layout.storage_size, operands.filler(operand)
                lines += [
                    f"{name} = torch.full(({size},), {filler}, dtype={operands.constant(operand.dtype)})",
                    f"{name}[torch.arange({size}){as_view}] = {_values(operand, index, folder)}",
                    *([f"{name} = {name}{move}"] if move else []),
                ]
        lines.append(f"x{index} = {storages[identity]}{as_view}")
    return lines


def _values(operand: Operand, index: int, folder: Path) -> str:
    shape, dtype = operand.layout.shape, operands.constant(operand.dtype)
    if not operand.stored:
        cast = "" if dtype == torch.float32 else f".to({dtype})"
        return f"torch.rand({shape}, generator=torch.Generator().manual_seed({index})){cast}"
    tile, repeats = operands.tile_of(operand, operand.stored, folder)
    if tile.shape == shape:
        return _literal(tile)
    return f"{_literal(tile)}.repeat({repeats})[{', '.join(f':{size}' for size in shape)}].contiguous()"


def _literal(tensor: Tensor) -> str:
    if not tensor.numel():
        return f"torch.empty({tuple(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() <= _MAX_LITERAL_VALUES:
        return f"torch.tensor({_python(tensor.tolist())}, dtype={tensor.dtype})"
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    packed = base64.b64encode(zlib.compress(flat.view(torch.uint8).numpy().tobytes())).decode()
    data = f'bytearray(zlib.decompress(base64.b64decode("{packed}")))'
    return f"torch.frombuffer({data}, dtype={tensor.dtype}).reshape({tuple(tensor.shape)})"


def _python(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    if isinstance(value, complex):
        return f"complex({_python(value.real)}, {_python(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _invocation(call: AtenCall) -> str:
    numbers = iter(range(len(call.operands)))

    def source(value: Argument) -> str:
        match value:
            case tuple():
                return f"[{', '.join(map(source, value))}]"
            case Operand():
                return f"x{next(numbers)}"
            case Number():
                return _python(operands.number(value))
            case Constant():
                return "device" if value.name == "device" else str(operands.constant(value.name))
        return repr(value)

    first = aten.argument_names(ops.resolve(call))[:1]
    arguments = [
        source(value) if index == 0 and name in first else f"{name}={source(value)}"
        for index, (name, value) in enumerate(call.arguments.items())
    ]
    return f"torch.ops.aten.{call.name}.{call.overload}({', '.join(arguments)})"
