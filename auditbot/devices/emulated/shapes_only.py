"""Kernels that compute only shapes. Counting a large call needs no arithmetic, unless it reads a value."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from auditbot.devices.base import NeedsValues
from auditbot.devices.emulated.tensor import CARRIER, DeviceTensor, to_carrier

_META = torch.device("meta")
_LARGE_ELEMENTS = 2**15  # Below this, arithmetic is quicker than torch's rules for shapes.


class ShapesOnly(TorchFunctionMode):
    """Makes each large random tensor without values. What is computed from it has none either."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.rand, torch.randn) and not kwargs:
            shape = torch.empty(*args, device=_META)
            return shape if shape.numel() > _LARGE_ELEMENTS else function(*args)
        if function is Tensor.to and args[0].is_meta and to_carrier(args[-1]) is CARRIER:
            return DeviceTensor(args[0])
        return function(*args, **(kwargs or {}))


def _shape_of(values: Tensor) -> Tensor:
    if values.is_meta or not values.dim():
        return values
    return torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=_META)


def on_shapes(kernel: Any, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call in which some operands have no values. Its results have none either."""
    if op._schema.name.startswith("aten::new_"):  # It reads only the dtype.
        return kernel(op, args, kwargs | {"device": torch.device("cpu")})
    if op._schema.is_mutable and not all(value.is_meta for value in tree_leaves(kwargs.get("out", args[0]))):
        raise NeedsValues  # Its target, and every view of that, would keep stale values.
    args, kwargs = tree_map_only(Tensor, _shape_of, (args, kwargs))
    try:
        return kernel(op, args, kwargs | ({"device": _META} if "device" in kwargs else {}))
    except Exception:
        raise NeedsValues from None
