"""Leads every way of asking for "mps" to the emulator."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.utils._device
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from auditbot.devices.emulated import kernels, limits, loading
from auditbot.devices.emulated.dispatch import Dispatcher, warn_of_fallback
from auditbot.devices.emulated.machine import answers_of_a_mac
from auditbot.devices.emulated.precision import install_autocast
from auditbot.devices.emulated.tensor import CARRIER, MPS, DeviceGenerator, DeviceTensor, rebuild, to_carrier

__tracebackhide__ = True  # A traceback ends at the line that called torch, as on a Mac.

aten = torch.ops.aten
_Generator = torch.Generator
_apply: Any = nn.Module._apply
# Their C++ makes float64 tolerances or ranks, unless the device is the real MPS.
_PICK_OWN_DTYPE = (
    *(torch.linalg.pinv, torch.linalg.matrix_rank, torch.pinverse, Tensor.pinverse),
    *(torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile),
)
_FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


@functools.cache
def install() -> tuple[Dispatcher, torch.library.Library]:
    """Register the emulator's kernels, once for a process. They last as long as the library object."""
    dispatcher = DeviceTensor.dispatch = Dispatcher(lambda op, args, kwargs: op(*args, **kwargs))
    library = torch.library.Library("aten", "IMPL")
    # A factory has no device tensor to dispatch on. A literal "mps" gets through during backward.
    for overload in filter(kernels.takes_device, kernels.entries()):
        if kernels.support(overload)[0] != "implicit":
            op = kernels.op_of(overload)
            for key in ("Lazy", "MPS"):
                library.impl(op, lambda *args, _op=op, **kwargs: dispatcher(_op, args, kwargs), key)
    # C++ reads the scalars in a list with Python's dispatch switched off.
    library.impl(aten._local_scalar_dense.default, lambda scalar: scalar.values_on_cpu.item(), "Lazy")
    dispatcher.replacements[aten.linalg_eigvals.default] = _eigvals
    if kernels.falls_back("linalg_svd"):
        dispatcher.replacements[aten.linalg_svd.default] = _svd_on_cpu
    for op, replacement in dispatcher.replacements.items():
        library.impl(op, replacement, "AutogradLazy")
    install_autocast(library)
    torch.serialization.add_safe_globals([rebuild])
    _spare_the_dtensor_import()
    return dispatcher, library


def _spare_the_dtensor_import() -> None:
    """At its first subclass, C++ imports DTensor to compare types. That is a quarter of a worker's start."""
    name = "torch.distributed.tensor"
    if name not in sys.modules:
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in)["DTensor"] = type("DTensor", (), {})
        try:
            DeviceTensor(torch.zeros(1, dtype=torch.float32)).neg()
        finally:
            del sys.modules[name]


def _svd_on_cpu(matrix: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    warn_of_fallback("linalg_svd")
    return tuple(part.to(CARRIER) for part in torch.linalg.svd(matrix.cpu(), full_matrices))


def _eigvals(matrix: Tensor) -> Any:
    # C++ assumes that a subclass needs gradients, and would compute the vectors too.
    needs_gradient = matrix.requires_grad and torch.is_grad_enabled()
    return aten.linalg_eig(matrix)[0] if needs_gradient else aten._linalg_eigvals(matrix)


class _ToCarrier(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch._C._nn._parse_to:  # Libraries keep its answer, and branch on it.
            device, *rest = function(*args, **kwargs)
            return (MPS if device == CARRIER else device, *rest)
        if function in _PICK_OWN_DTYPE:
            with _replaced(self.dispatcher, allows_float64=True):
                return function(*args, **kwargs)
        if function in limits.CHECKED_FUNCTIONS:
            limits.check_call(function, args, kwargs)
        if function is Tensor.to:
            args = tuple(map(to_carrier, args))
        default = torch.utils._device.CURRENT_DEVICE
        if (
            default
            and kwargs.get("device") is None
            and function in torch.utils._device._device_constructors()
        ):
            kwargs["device"] = default
        if "device" in kwargs and function is not torch.device:
            kwargs["device"] = to_carrier(kwargs["device"])
        return _from_data(function, args, kwargs) if function in _FROM_DATA else function(*args, **kwargs)


def _from_data(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """C++ reads the data of a new tensor straight from storage, and a device tensor has none."""
    position = 1 if function is Tensor.new_tensor else 0
    data = args[position] if len(args) > position else None
    if isinstance(data, DeviceTensor) and function is not torch.as_tensor:
        like = args[0]
        copy = data.detach().to(
            kwargs.get("device") or like.device, kwargs.get("dtype") or like.dtype, copy=True
        )
        return copy.requires_grad_(kwargs.get("requires_grad", False))
    return function(*args, **kwargs)


def _convert_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keep each Parameter the object that it was, as a real device does, unless something else holds it."""
    swapped_before = torch.__future__.get_swap_module_params_on_conversion()
    try:
        torch.__future__.set_swap_module_params_on_conversion(True)
        return _apply(module, *args, **kwargs)
    except RuntimeError as error:
        if "Couldn't swap" not in str(error):
            raise
        torch.__future__.set_swap_module_params_on_conversion(False)
        return _apply(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped_before)


def _seed(seed: int) -> None:
    """The device shares the CPU's random stream."""
    torch.default_generator.manual_seed(int(seed))


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return DeviceGenerator() if torch.device(device).type == "mps" else _Generator(device)


class _AnyGenerator(metaclass=_GeneratorType):
    pass


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


@contextmanager
def emulating(dispatcher: Dispatcher) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_replaced(torch, Generator=_AnyGenerator, load=loading.load))
        stack.enter_context(_replaced(torch.mps, manual_seed=_seed))
        stack.enter_context(_replaced(nn.Module, _apply=_convert_module))
        for owner, answers in answers_of_a_mac():
            stack.enter_context(_replaced(owner, **answers))
        stack.enter_context(_ToCarrier(dispatcher))
        yield
