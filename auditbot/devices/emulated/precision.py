"""Half precision on the emulated device: the kernels that the CPU lacks, and autocast."""

import functools
import re
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from auditbot.devices.emulated import facts, kernels
from auditbot.devices.emulated.tensor import AUTOCAST, MPS, DeviceTensor

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_CPU_LACKS_IT = re.compile(r"not implemented for '(Half|BFloat16)'")


def in_half(kernel: Any, name: str, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call that has half operands: in float32 and then rounded, where the CPU cannot stand for MPS."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if name not in facts.SUM_IN_FLOAT32 or len(dtypes) > 1:
        try:
            return kernel(op, args, kwargs)
        except RuntimeError as error:
            if not _CPU_LACKS_IT.search(str(error)) or "linalg" in name or name in facts.LINEAR_ALGEBRA:
                raise
    half = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16
    result = kernel(op, *tree_map_only(Tensor, lambda t: t.to(_WIDER.get(t.dtype, t.dtype)), (args, kwargs)))
    if op._schema.is_mutable and isinstance(result, Tensor):
        return kwargs.get("out", args[0]).copy_(result)
    return tree_map_only(Tensor, lambda t: t.to(half) if t.dtype == torch.float32 else t, result)


def is_half(values: Tensor) -> bool:
    return values.dtype in _WIDER


def install_autocast(library: torch.library.Library) -> None:
    """torch's own autocast casts only tensors that C++ sees on MPS, so each of its kernels gets a wrapper."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastMPS"):
            op = kernels.op_of(name.removeprefix("aten::"))
            original = torch.library.get_kernel(op, "AutocastMPS")
            library.impl(op, functools.partial(_autocast, op, original), "AutocastMPS")


def _autocast(op: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        with torch._C.DisableTorchFunction():
            probes = [
                _Probe(leaf.shape, leaf.dtype) if isinstance(leaf, DeviceTensor) else leaf for leaf in leaves
            ]
            _ask_torch(original, *tree_unflatten(probes, structure))
        cast = [
            leaf.to(probe.cast_to) if isinstance(probe, _Probe) else leaf
            for leaf, probe in zip(leaves, probes, strict=True)
        ]
        args, kwargs = tree_unflatten(cast, structure)
        return op(*args, **kwargs)


def _ask_torch(original: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Let torch's kernel cast stand-ins that are on MPS, and stop it at the first op that is no cast."""
    # In inference mode a composite op arrives whole, so its own casts are not taken for autocast's.
    with _disable_current_modes(), torch.inference_mode(), suppress(_CastsAreDone, RuntimeError):
        original.call_boxed(AUTOCAST, *args, **kwargs)


class _CastsAreDone(Exception):
    pass


class _Probe(Tensor):
    cast_to: torch.dtype

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype) -> "_Probe":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=MPS)
        self.cast_to = dtype
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.to.dtype:
            raise _CastsAreDone
        args[0].cast_to = args[1]
        return _Probe(args[0].shape, args[0].cast_to)
