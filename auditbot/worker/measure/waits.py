"""Which aten calls make the host wait for the device."""

from typing import Any

import torch

from auditbot.protocol import aten_facts
from auditbot.worker.core import aten
from auditbot.worker.core.tensors import flat_tensors


def is_transfer(op: Any, args: Any, result: Any) -> bool:
    """Tell whether a call only reads from the device, or uploads to it. It launches no kernel."""
    name, inputs, outputs = aten.short_name(op), flat_tensors(args), flat_tensors(result)
    if all(tensor.is_cpu for tensor in (*inputs, *outputs)):
        return False
    is_upload = name in aten_facts.COPIES and inputs[-1].is_cpu and (inputs[-1].dim() or len(inputs) == 1)
    # `torch.tensor(..., device=...)` uploads out of sight, and shows only this call.
    return bool(is_upload) or name == "lift_fresh" or all(tensor.is_cpu for tensor in outputs)


def waits(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """A transfer waits, and so does a call whose size the host must first learn from the device."""
    name = aten.short_name(op)
    if is_transfer(op, args, result):
        return name != "_assert_async" and not aten.named_arguments(op, args, kwargs).get("non_blocking")
    if name in aten_facts.TAKE_MASKS:
        return any(mask.dtype == torch.bool and not mask.is_cpu for mask in flat_tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
