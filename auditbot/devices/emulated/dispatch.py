"""Runs one aten call on CPU values, under MPS's rules for placement, kernels and dtypes."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from auditbot.devices.emulated import facts, kernels, limits
from auditbot.devices.emulated.precision import in_half, is_half
from auditbot.devices.emulated.tensor import CARRIER, DeviceGenerator, DeviceTensor

__tracebackhide__ = True  # A traceback ends at the line that called torch, as on a Mac.

Kernel = Callable[[Any, list[Any], dict[str, Any]], Any]

_MIXED = "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!"
_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
_DOUBLES = (torch.float64, torch.complex128)
_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class _Traits:
    name: str
    missing_kernel: str | None
    composite_key: DispatchKey | None  # its body is to run on device tensors
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it mutates
    mixes_freely: bool
    takes_cpu_scalars: bool


@functools.cache
def _traits(op: Any) -> _Traits:
    namespace, _, overload = op.name().partition("::")
    name = overload.partition(".")[0]
    support, blamed = kernels.support(overload) if namespace == "aten" else ("explicit", overload)
    keys: tuple[DispatchKey, ...] = ()
    if support == "implicit":  # It arrives whole under inference_mode, and inside another composite.
        keys = (DispatchKey.CompositeImplicitAutograd,)
    elif support == "explicit" and name in facts.CALL_OTHER_KERNELS:
        keys = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)
    # Calling a key that has no kernel is a segfault.
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    arguments = enumerate(op._schema.arguments)
    return _Traits(
        name=name,
        missing_kernel=blamed if support == "missing" else None,
        composite_key=next(filter(has_kernel, keys), None),
        written=tuple((i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write),
        mixes_freely=op.is_view or name in facts.CROSS_DEVICES,
        takes_cpu_scalars=torch.Tag.pointwise in op.tags or name in facts.TAKE_CPU_SCALARS,
    )


def warn_of_fallback(name: str) -> None:
    warnings.warn(
        f"The operator 'aten::{name}' is not currently supported on the MPS backend and will fall back "
        "to run on the CPU. This may have performance implications.",
        stacklevel=1,
    )


def _miss_kernel(name: str) -> None:
    if os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") == "0":
        raise NotImplementedError(
            f"The operator 'aten::{name}' is not currently implemented for the MPS device."
        )
    warn_of_fallback(name)


class _Operands:
    """The arguments of one call, with device tensors replaced by their values."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.wrapper_by_values: dict[int, DeviceTensor] = {}
        self.on_host: list[Tensor] = []
        self.has_half = False
        self.args = self._unwrap(args)
        self.kwargs = {name: self._unwrap(value) for name, value in kwargs.items()}

    def _unwrap(self, value: Any) -> Any:
        if isinstance(value, DeviceTensor):
            self.wrapper_by_values[id(value.values_on_cpu)] = value
            self.has_half |= is_half(value.values_on_cpu)
            return value.values_on_cpu
        if isinstance(value, Tensor):
            self.on_host.append(value)
        return [self._unwrap(item) for item in value] if type(value) in (list, tuple) else value


class Dispatcher:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.allows_float64 = False
        # Composites whose C++ takes another path on the real device.
        self.replacements: dict[Any, Callable[..., Any]] = {}

    def __call__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            traits = _traits(op)
            if op in self.replacements:
                return self.replacements[op](*args, **kwargs)
            if traits.composite_key is not None:
                return op._op_dk(traits.composite_key, *args, **kwargs)
            return self._run(op, traits, args, kwargs)

    def _run(self, op: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.name == facts.PACKS_SEQUENCES:
            return _pack_sequences(op, *args)
        operands = _Operands(args, kwargs)
        targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written]
        _check_placement(traits, args, operands, targets)
        if kernels.falls_back(traits.name):
            warn_of_fallback(traits.name)
        elif traits.missing_kernel:
            _miss_kernel(traits.missing_kernel)
        limits.check_arguments(traits.name, operands.args)
        destination = kwargs.get("device")
        if destination is not None:
            if destination.type not in ("mps", CARRIER.type):
                return self._for_the_host(op(*operands.args, **operands.kwargs), traits.name)
            operands.kwargs["device"] = _CPU
        kernel = functools.partial(in_half, self.kernel, traits.name) if operands.has_half else self.kernel
        result = kernel(op, operands.args, operands.kwargs)
        for target in targets:
            if isinstance(target, DeviceTensor):
                target.follow_geometry()
            elif traits.name == "copy_":
                self._for_the_host(target, traits.name)
        if op.is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(args[0].is_inference()):  # A view is of its base's kind.
                return self._wrap(result, operands, targets)
        return self._wrap(result, operands, targets)

    def _for_the_host(self, result: Any, name: str) -> Any:
        is_copy = name in ("_to_copy", "copy_") and not self.allows_float64
        return limits.copied_to_host(result) if is_copy else result

    def _wrap(self, result: Any, operands: _Operands, targets: list[Any]) -> Any:
        if type(result) in (list, tuple):
            return type(result)(self._wrap(item, operands, targets) for item in result)
        if not isinstance(result, Tensor) or any(result is target for target in targets):
            return result
        if targets and id(result) in operands.wrapper_by_values:
            return operands.wrapper_by_values[id(result)]
        if result.dtype in _DOUBLES and not self.allows_float64:
            raise TypeError(_FLOAT64)
        limits.check_rank(result)
        return DeviceTensor(result)


def _pack_sequences(op: Any, padded: DeviceTensor, lengths: Tensor, batch_first: bool) -> Any:
    if not lengths.is_cpu:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D mps:0 Long tensor")
    packed, batch_sizes = op(padded.values_on_cpu, lengths, batch_first)
    return DeviceTensor(packed), batch_sizes


def _check_placement(traits: _Traits, args: Any, operands: _Operands, targets: list[Any]) -> None:
    generator = operands.kwargs.get("generator")
    if generator is not None and generator._cdata not in DeviceGenerator.known:
        raise RuntimeError("Expected a 'mps' device type for generator but found 'cpu'")
    if traits.mixes_freely or not (operands.on_host and operands.wrapper_by_values):
        return
    if traits.name in facts.INDEXING:
        _check_indexing(*args[:3])
        return
    writes_to_host = any(isinstance(target, Tensor) and target.is_cpu for target in targets)
    if not traits.takes_cpu_scalars or writes_to_host or any(tensor.dim() for tensor in operands.on_host):
        raise RuntimeError(_MIXED)


def _check_indexing(indexed: Tensor, indices: list[Tensor | None], values: Tensor | None = None) -> None:
    if indexed.is_cpu and any(isinstance(index, DeviceTensor) for index in indices):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    if values is not None and values.dim() and values.is_cpu != indexed.is_cpu:
        raise RuntimeError(_MIXED)
