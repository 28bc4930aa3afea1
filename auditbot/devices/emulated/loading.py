"""`torch.load` with a `map_location`, which moves storage. A device tensor has none of its own."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from auditbot.devices.emulated.tensor import CARRIER, to_carrier

_load = torch.load


@functools.wraps(_load)
def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(map_location, str | torch.device):
        return _load(f, map_location, *args, **kwargs)
    device = torch.device(to_carrier(map_location))
    if device.type not in ("cpu", CARRIER.type):
        return _load(f, map_location, *args, **kwargs)
    return _moved(_load(f, "cpu", *args, **kwargs), device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, nn.Module):
        return value.to(device)
    if isinstance(value, Tensor) and (value.is_mps if device.type == "cpu" else value.is_cpu):
        moved = value.detach().to(device).requires_grad_(value.requires_grad)
        return nn.Parameter(moved, value.requires_grad) if isinstance(value, nn.Parameter) else moved
    if isinstance(value, dict):  # In place, since a state dict has attributes.
        for key, item in value.items():
            value[key] = _moved(item, device)
    return type(value)(_moved(item, device) for item in value) if type(value) in (list, tuple) else value
