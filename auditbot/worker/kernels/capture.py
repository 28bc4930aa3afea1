"""Turns a live aten call into plain data: an AtenCall."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.records.calls import AtenCall, Constant, Layout, Number, Operand, Stored
from auditbot.records.cases import Case
from auditbot.worker.core import aten
from auditbot.worker.core.literals import Unwritable, bounds_of
from auditbot.worker.kernels.script import script_of

_UNSUPPORTED = "an argument that is no dense tensor or plain value"
# In a sweep, a storage up to this size keeps its values. A larger one gets random ones in its range.
_KEPT_ELEMENTS = 128
_IDENTITY = ("op", "call", "call_id", "shape", "setting")  # what a kernel's case keeps of the op's case


def captured(op: Any, arguments: dict[str, Any], operand_of: Callable[[Tensor], Operand]) -> AtenCall:
    """Return a live call as data, or raise Unwritable. `operand_of` decides where values are kept."""

    def described(value: Any) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case float() | complex():
                return Number(repr(value), isinstance(value, complex))
            case list() | tuple() if not any(isinstance(item, list | tuple) for item in value):
                return tuple(map(described, value))
            case torch.Generator():
                return None
            case torch.device() if value.type != "meta":
                return Constant("device")
            case torch.dtype() | torch.memory_format() | torch.strided:
                return Constant(_torch_name(value))
            case Tensor() if _is_dense(value):
                return operand_of(value)
        raise Unwritable(_UNSUPPORTED)

    described_arguments = {name: described(value) for name, value in arguments.items()}
    return AtenCall(aten.short_name(op), aten.overload_name(op), described_arguments)


def stored_operand(tensor: Tensor, file: str, position: int) -> Operand:
    """Return a tensor as a view of a whole storage that is kept at that place."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    layout = Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), size)
    dtype = _torch_name(tensor.dtype)
    return Operand(dtype, layout, Stored(file, position, dtype, layout))


def kernel_case(within: Case, op: Any, arguments: dict[str, Any]) -> Case | None:
    """Return one of a case's aten calls as a case that needs only torch, if it can be written."""
    storages: dict[int, Tensor] = {}  # by address

    def operand_of(tensor: Tensor) -> Operand:
        address = tensor.untyped_storage().data_ptr()
        operand = replace(stored_operand(tensor, "memory", address), on_cpu=tensor.is_cpu)
        if (size := operand.layout.storage_size) > _KEPT_ELEMENTS:
            return replace(operand, stored=None, bounds=bounds_of(tensor.cpu()))
        storages[address] = tensor.detach().as_strided((size,), (1,), 0).cpu()
        return operand

    try:
        case = script_of([captured(op, arguments, operand_of)], lambda stored: storages[stored.position])
    except Unwritable:
        return None
    return replace(case, **{name: getattr(within, name) for name in _IDENTITY})


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor's values are just the bytes of its storage."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or is_lazy)
