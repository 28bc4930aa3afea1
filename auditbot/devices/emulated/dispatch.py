"""Runs one aten call on CPU values, under MPS's rules for placement, kernels, dtypes and autocast."""

import functools
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from auditbot.devices.emulated import kernels
from auditbot.devices.emulated.tensor import (
    AUTOCAST,
    CARRIER,
    MPS,
    DeviceGenerator,
    DeviceTensor,
    is_on_device,
)
from auditbot.protocol.error_kinds import NotEmulated

__tracebackhide__ = True  # A traceback ends at the line that called torch, as on a Mac.

Kernel = Callable[[Any, list[Any], dict[str, Any]], Any]

_MIXED = "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!"
_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
_DOUBLES = (torch.float64, torch.complex128)
_CPU = torch.device("cpu")
_OTHER_NUMBERS = 0x4D5053  # Any bits will do.
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_REFUSES_SCALARS = re.compile("on the same device|too many CPU scalars")
_CPU_LACKS_IT = re.compile(r"not implemented for '(Half|BFloat16)'")


@dataclass(frozen=True, slots=True)
class _OpTraits:
    name: str
    missing_kernel: str | None
    composite_key: DispatchKey | None  # its body is to run on device tensors
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it mutates
    mixes_freely: bool
    takes_cpu_scalars: bool
    draws: bool  # random numbers


@functools.cache
def _traits(op: Any) -> _OpTraits:
    namespace, _, overload = op.name().partition("::")
    name = overload.partition(".")[0]
    support, blamed = kernels.support(overload) if namespace == "aten" else ("explicit", overload)
    keys: tuple[DispatchKey, ...] = ()
    if support == "implicit":  # It arrives whole under inference_mode, and inside another composite.
        keys = (DispatchKey.CompositeImplicitAutograd,)
    elif support == "explicit" and name in kernels.CALL_OTHER_KERNELS:
        keys = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)
    # Calling a key that has no kernel is a segfault.
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    arguments = enumerate(op._schema.arguments)
    return _OpTraits(
        name=name,
        missing_kernel=blamed if support == "missing" else None,
        composite_key=next(filter(has_kernel, keys), None),
        written=tuple((i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write),
        mixes_freely=op.is_view or name in kernels.CROSS_DEVICES,
        takes_cpu_scalars=torch.Tag.pointwise in op.tags or name in kernels.TAKE_CPU_SCALARS,
        draws=torch.Tag.nondeterministic_seeded in op.tags,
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
        if is_on_device(value):
            self.wrapper_by_values[id(value.values_on_cpu)] = value
            self.has_half |= value.values_on_cpu.dtype in (*_WIDER, torch.complex32)
            return value.values_on_cpu
        if isinstance(value, Tensor):
            self.on_host.append(value)
        return [self._unwrap(item) for item in value] if type(value) in (list, tuple) else value


class RandomStream:
    """The device's own random numbers. As on a Mac, a seed gives other ones than on the CPU."""

    def __init__(self) -> None:
        self.generator = torch._C.Generator()
        self.seed(secrets.randbits(32))

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(int(seed) ^ _OTHER_NUMBERS)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Few kernels take a generator, so the CPU's gets this one's state for a moment."""
        of_the_cpu = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(of_the_cpu)


class Dispatcher:
    def __init__(self) -> None:
        self.kernel: Kernel = lambda op, args, kwargs: op(*args, **kwargs)
        self.allows_float64 = False
        self.stream: RandomStream | None = None  # With none, the device draws the CPU's numbers.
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

    def _run(self, op: Any, traits: _OpTraits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.name == kernels.PACKS_SEQUENCES:
            return _pack_sequences(op, *args)
        operands = _Operands(args, kwargs)
        targets = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written]
        _check_placement(op, args, operands, targets)
        if kernels.falls_back(traits.name):
            warn_of_fallback(traits.name)
        elif traits.missing_kernel:
            _miss_kernel(traits.missing_kernel)
        kernels.check_arguments(traits.name, operands.args)
        destination = kwargs.get("device")
        if destination is not None:
            if destination.type not in ("mps", CARRIER.type):
                return self._for_the_host(op(*operands.args, **operands.kwargs), traits.name)
            operands.kwargs["device"] = _CPU
        kernel = functools.partial(_in_half, self.kernel, traits.name) if operands.has_half else self.kernel
        with self.stream.in_use() if self.stream and traits.draws else nullcontext():
            result = kernels.narrowed(traits.name, kernel(op, operands.args, operands.kwargs), operands.args)
        for target in targets:
            if is_on_device(target):
                DeviceTensor.follow_geometry(target)
            elif traits.name == "copy_":
                self._for_the_host(target, traits.name)
        if op.is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(args[0].is_inference()):  # A view is of its base's kind.
                return self._wrap(result, operands, targets)
        return self._wrap(result, operands, targets)

    def _for_the_host(self, result: Any, name: str) -> Any:
        is_copy = name in ("_to_copy", "copy_") and not self.allows_float64
        return kernels.copied_to_host(result) if is_copy else result

    def _wrap(self, result: Any, operands: _Operands, targets: list[Any]) -> Any:
        if type(result) in (list, tuple):
            return type(result)(self._wrap(item, operands, targets) for item in result)
        if not isinstance(result, Tensor) or any(result is target for target in targets):
            return result
        if targets and id(result) in operands.wrapper_by_values:
            return operands.wrapper_by_values[id(result)]
        if result.layout != torch.strided:
            raise NotEmulated(f"a tensor with the layout {result.layout}")
        if result.dtype in _DOUBLES and not self.allows_float64:
            raise TypeError(_FLOAT64)
        kernels.check_rank(result)
        return DeviceTensor(result)


def _pack_sequences(op: Any, padded: DeviceTensor, lengths: Tensor, batch_first: bool) -> Any:
    if not lengths.is_cpu:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got 1D mps:0 Long tensor")
    packed, batch_sizes = op(padded.values_on_cpu, lengths, batch_first)
    return DeviceTensor(packed), batch_sizes


def _check_placement(op: Any, args: Any, operands: _Operands, targets: list[Any]) -> None:
    traits, generator = _traits(op), operands.kwargs.get("generator")
    if "sparse" in traits.name or any(tensor.layout != torch.strided for tensor in operands.on_host):
        raise NotEmulated("a sparse tensor")
    if generator is not None and generator._cdata not in DeviceGenerator.known:
        raise RuntimeError("Expected a 'mps' device type for generator but found 'cpu'")
    if traits.mixes_freely or not (operands.on_host and operands.wrapper_by_values):
        return
    if traits.name in kernels.INDEXING:
        _check_indexing(*args[:3])
        return
    if traits.name == "cat" and all(tensor.shape == (0,) for tensor in operands.on_host):
        return  # It skips what `torch.empty(0)` gives.
    writes_to_host = any(isinstance(target, Tensor) and target.is_cpu for target in targets)
    if not traits.takes_cpu_scalars or writes_to_host or any(tensor.dim() for tensor in operands.on_host):
        raise RuntimeError(_MIXED)
    if _refuses_scalars(op, tuple(map(_kind_of, args))):
        raise RuntimeError(_MIXED)


def _kind_of(argument: Any) -> Any:
    """Reduce an argument to what decides whether torch takes it."""
    if isinstance(argument, Tensor):
        return MPS if is_on_device(argument) else _CPU
    return None if argument is None else 1


@functools.cache
def _refuses_scalars(op: Any, kinds: tuple[Any, ...]) -> bool:
    """Ask the check that all of torch's backends share. `clamp` takes no CPU scalar, and `lerp` only one."""
    key = DispatchKey.CompositeExplicitAutogradNonFunctional  # It runs that check, and then the kernel.
    with _disable_current_modes(), suppress(_Stopped):
        made = {_CPU: torch.ones((), device=_CPU), MPS: _StandIn(torch.Size([1]), torch.float32)}
        try:
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                op._op_dk(key, *(made.get(kind, kind) for kind in kinds))
        except RuntimeError as error:
            return bool(_REFUSES_SCALARS.search(str(error)))
    return False


def _check_indexing(indexed: Tensor, indices: list[Tensor | None], values: Tensor | None = None) -> None:
    if indexed.is_cpu and any(map(is_on_device, indices)):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    if values is not None and values.dim() and values.is_cpu != indexed.is_cpu:
        raise RuntimeError(_MIXED)


def _in_half(kernel: Any, name: str, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call that has half operands: in float32 and then rounded, where the CPU cannot stand for MPS."""
    if name not in kernels.SUM_IN_FLOAT32 or len(_inexact_dtypes(args, kwargs)) > 1:
        try:
            return kernel(op, args, kwargs)
        except RuntimeError as error:
            if re.search(
                r"\bMKL\b", str(error)
            ):  # The CPU's library refuses it, which says nothing about MPS.
                raise NotEmulated(f"{name} in half precision") from None
            if not _CPU_LACKS_IT.search(str(error)) or "linalg" in name or name in kernels.LINEAR_ALGEBRA:
                raise
    half = torch.bfloat16 if torch.bfloat16 in _inexact_dtypes(args, kwargs) else torch.float16
    result = kernel(op, *tree_map_only(Tensor, lambda t: t.to(_WIDER.get(t.dtype, t.dtype)), (args, kwargs)))
    if op._schema.is_mutable and isinstance(result, Tensor):
        return kwargs.get("out", args[0]).copy_(result)
    return tree_map_only(Tensor, lambda t: t.to(half) if t.dtype == torch.float32 else t, result)


def _inexact_dtypes(args: list[Any], kwargs: dict[str, Any]) -> set[torch.dtype]:
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
    return {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}


def install_autocast(library: torch.library.Library) -> None:
    """torch's own autocast casts only tensors that C++ sees on MPS, so each of its kernels gets a wrapper."""
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastMPS"):
        op = kernels.op_of(name.removeprefix("aten::"))
        original = torch.library.get_kernel(op, "AutocastMPS")
        library.impl(op, functools.partial(_autocast, op, original), "AutocastMPS")


def _autocast(op: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        with torch._C.DisableTorchFunction():
            stand_ins = [_StandIn(leaf.shape, leaf.dtype) if is_on_device(leaf) else leaf for leaf in leaves]
            _ask_torch(original, *tree_unflatten(stand_ins, structure))
        cast = [
            leaf.to(stand_in.cast_to) if isinstance(stand_in, _StandIn) else leaf
            for leaf, stand_in in zip(leaves, stand_ins, strict=True)
        ]
        args, kwargs = tree_unflatten(cast, structure)
        return op(*args, **kwargs)


def _ask_torch(original: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Let torch's kernel cast stand-ins that are on MPS, and stop it at the first op that is no cast."""
    # In inference mode a composite op arrives whole, so its own casts are not taken for autocast's.
    with _disable_current_modes(), torch.inference_mode(), suppress(_Stopped, RuntimeError):
        original.call_boxed(AUTOCAST, *args, **kwargs)


class _Stopped(Exception):
    """torch has gone on to compute with a stand-in, which has no values."""


class _StandIn(Tensor):
    cast_to: torch.dtype

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype) -> "_StandIn":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=MPS)
        self.cast_to = dtype
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.to.dtype:
            raise _Stopped
        args[0].cast_to = args[1]
        return _StandIn(args[0].shape, args[0].cast_to)
