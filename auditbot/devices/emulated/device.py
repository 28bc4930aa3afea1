"""The emulated MPS device, and the hooks that lead every way of asking for "mps" to it."""

import functools
import platform
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from auditbot.devices.base import Device
from auditbot.devices.emulated import kernels
from auditbot.devices.emulated.dispatch import Dispatcher, RandomStream, install_autocast, warn_of_fallback
from auditbot.devices.emulated.tensor import (
    CARRIER,
    MPS,
    DeviceGenerator,
    DeviceTensor,
    is_on_device,
    move_in_place,
    of_class,
    rebuild,
    to_carrier,
)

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
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SPECIAL = {
    torch._C._nn._parse_to,
    _SET_DATA,
    Tensor.to,
    *_PICK_OWN_DTYPE,
    *_FROM_DATA,
    *kernels.CHECKED_WHOLE,
}
_new_parameter, _make_subclass = nn.Parameter.__new__, Tensor._make_subclass
_load = torch.load
_PLATFORM = sys.platform
_MACOS, _MEMORY_BYTES = (15, 0), 12 * 2**30  # of the Mac that a program is told it runs on


class EmulatedMps(Device):
    type = "mps"
    predicted = True
    timed = False
    survives_fork = True
    _stream: RandomStream | None = None

    def __init__(self, *, has_own_stream: bool = False) -> None:
        """A sweep lets the device draw the CPU's random numbers, so that results can be compared."""
        self._stream = RandomStream() if has_own_stream else None

    def absence(self) -> str | None:
        return None

    def start(self) -> None:
        # Scripted code would see the carrier, and miss its MPS branch.
        torch.jit._state.disable()
        # A Mac has neither. Seeding one that has not started formats the whole stack, at every case.
        for other_gpu in (torch.cuda, torch.xpu):
            vars(other_gpu)["manual_seed_all"] = lambda seed: None

    def chip(self) -> str:
        return f"emulated on {platform.machine()}"

    def synchronize(self) -> None:
        pass

    @contextmanager
    def active(self) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are overridden.
            dispatcher, _ = install()
        dispatcher.kernel, dispatcher.stream = self.kernel, self._stream
        with _replacing([*_replacements(), (torch.mps, _seeding(self._stream))]), _ToCarrier(dispatcher):
            yield

    def kernel(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Compute one aten call from CPU values. A subclass may plant a fault here."""
        return op(*args, **kwargs)


@contextmanager
def _replacing(replacements: list[tuple[object, dict[str, Any]]]) -> Iterator[None]:
    """Like `patch.multiple`, which would take a twentieth of a sweep's time."""
    with ExitStack() as stack:
        for owner, attributes in replacements:
            for name, value in attributes.items():
                if name in vars(owner):
                    stack.callback(setattr, owner, name, vars(owner)[name])
                else:
                    stack.callback(delattr, owner, name)
                setattr(owner, name, value)
        yield


@functools.cache
def install() -> tuple[Dispatcher, torch.library.Library]:
    """Register the emulator's kernels, once for a process. They last as long as the library object."""
    dispatcher = DeviceTensor.dispatch = Dispatcher()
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
    dispatcher.replacements[aten.ctc_loss.Tensor] = _ctc_loss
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
    with patch.multiple(EmulatedMps, is_falling_back=True):
        return tuple(part.to(CARRIER) for part in torch.linalg.svd(matrix.cpu(), full_matrices))


def _ctc_loss(scores: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, *options: Any) -> Any:
    # C++ reads the lengths from any device, but not beside a subclass.
    as_lists = (each.flatten().tolist() for each in (lengths, target_lengths))
    return aten.ctc_loss.IntList(scores, targets.to(CARRIER), *as_lists, *options)


def _eigvals(matrix: Tensor) -> Any:
    # C++ assumes that a subclass needs gradients, and would compute the vectors too.
    needs_gradient = matrix.requires_grad and torch.is_grad_enabled()
    return aten.linalg_eig(matrix)[0] if needs_gradient else aten._linalg_eigvals(matrix)


class _ToCarrier(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and function not in _SPECIAL and not _device.CURRENT_DEVICE:
            return function(*args)
        kwargs = dict(kwargs or {})
        if function is torch._C._nn._parse_to:  # Libraries keep its answer, and branch on it.
            device, *rest = function(*args, **kwargs)
            return (MPS if device == CARRIER else device, *rest)
        if function in _PICK_OWN_DTYPE:
            with patch.multiple(self.dispatcher, allows_float64=True):
                return function(*args, **kwargs)
        if function == _SET_DATA and is_on_device(args[1]) and not is_on_device(args[0]):
            return move_in_place(*args)
        kernels.check_call(function, args, kwargs)
        if function is Tensor.to:
            args = tuple(map(to_carrier, args))
        default = _device.CURRENT_DEVICE
        if default and kwargs.get("device") is None and function in _device._device_constructors():
            kwargs["device"] = default
        if "device" in kwargs and function is not torch.device:
            kwargs["device"] = to_carrier(kwargs["device"])
        return _from_data(function, args, kwargs) if function in _FROM_DATA else function(*args, **kwargs)


def _from_data(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """C++ reads the data of a new tensor straight from storage, and a device tensor has none."""
    position = 1 if function is Tensor.new_tensor else 0
    data = args[position] if len(args) > position else None
    if is_on_device(data) and function is not torch.as_tensor:
        like = args[0]
        copy = data.detach().to(
            kwargs.get("device") or like.device, kwargs.get("dtype") or like.dtype, copy=True
        )
        return copy.requires_grad_(kwargs.get("requires_grad", False))
    return function(*args, **kwargs)


def _parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    is_plain = is_on_device(data) and type(data) in (DeviceTensor, nn.Parameter)
    return _subclass(cls, data, requires_grad) if is_plain else _new_parameter(cls, data, requires_grad)


def _subclass(cls: Any, data: Any, require_grad: bool = False, **options: Any) -> Any:
    if not is_on_device(data):
        return _make_subclass(cls, data, require_grad, **options)
    with torch._C.DisableTorchFunctionSubclass():
        return of_class(cls, data.detach().requires_grad_(require_grad))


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


class _GeneratorType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return DeviceGenerator() if torch.device(device).type == "mps" else _Generator(device)


class _AnyGenerator(metaclass=_GeneratorType):
    pass


class _AnyEvent(torch.Event):
    """The emulator finishes each kernel at once, so an event of its device has always happened."""

    def __new__(cls, device: Any = None, **options: Any) -> Any:
        if device is None or torch.device(device).type != "mps":
            return super().__new__(cls, device, **options)
        return SimpleNamespace(record=_nothing, wait=_nothing, synchronize=_nothing, query=lambda: True)


def _nothing(*_: Any, **__: Any) -> None:
    pass


@functools.wraps(_load)
def _load_anywhere(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A `map_location` moves storage, and a device tensor has none of its own."""
    device = torch.device(to_carrier(map_location)) if isinstance(map_location, str | torch.device) else None
    if device is None or device.type not in ("cpu", CARRIER.type):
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


@functools.cache  # Like the original, whose __wrapped__ is read by dynamo.
def _is_available() -> bool:
    return True


def _is_asked_by_a_library(about: str) -> bool:
    """torch and Python need the truth. `about` must be in the name of the function that asks."""
    caller = sys._getframe(2)
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return (
        package != "torch"
        and package not in sys.stdlib_module_names
        and about in caller.f_code.co_name.lower()
    )


def _telling_libraries(answer: object, original: Callable[..., Any], about: str = "") -> Callable[..., Any]:
    @functools.wraps(original)
    def ask(*args: Any, **kwargs: Any) -> Any:
        return answer if _is_asked_by_a_library(about) else original(*args, **kwargs)

    return ask


class _Platform(str):
    """`sys.platform`, which equals "darwin" for a function that picks a device."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == ("darwin" if _is_asked_by_a_library("device") else _PLATFORM)

    def __ne__(self, other: object) -> bool:
        return other != ("darwin" if _is_asked_by_a_library("device") else _PLATFORM)


def _seeding(stream: RandomStream | None) -> dict[str, Any]:
    """Return the functions of `torch.mps` that set and read the state of its random numbers."""
    generator = stream.generator if stream else torch.default_generator
    seed = stream.seed if stream else lambda seed: generator.manual_seed(int(seed))
    return {
        "manual_seed": seed,
        "seed": lambda: seed(secrets.randbits(32)),
        "get_rng_state": lambda device="mps": generator.get_state(),
        "set_rng_state": lambda state, device="mps": generator.set_state(state),
    }


@functools.cache
def _replacements() -> list[tuple[object, dict[str, Any]]]:
    """Return each module or class with the attributes that the emulator replaces in it."""

    def told(module: object, about: str = "", **answers: object) -> tuple[object, dict[str, Any]]:
        return module, {n: _telling_libraries(a, getattr(module, n), about) for n, a in answers.items()}

    on_mps = {
        "is_available": _is_available,
        "device_count": lambda: 1,
        **dict.fromkeys(("synchronize", "empty_cache", "set_per_process_memory_fraction"), _nothing),
        "current_allocated_memory": lambda: 0,
        "driver_allocated_memory": lambda: 0,
        "recommended_max_memory": lambda: _MEMORY_BYTES,
    }
    about_the_mac = {
        "is_available": _is_available,
        "is_macos_or_newer": lambda major, minor: (major, minor) <= _MACOS,
        "is_macos13_or_newer": lambda minor=0: True,
        "get_name": lambda: "Apple M1 Pro",
        "get_core_count": lambda: 16,
    }
    return [
        (torch, {"Generator": _AnyGenerator, "Event": _AnyEvent, "load": _load_anywhere}),
        (nn.Module, {"_apply": _convert_module}),
        (nn.Parameter, {"__new__": staticmethod(_parameter)}),
        # dynamo refuses to load if this has a signature of its own.
        (Tensor, {"_make_subclass": staticmethod(lambda *args, **kwargs: _subclass(*args, **kwargs))}),
        (torch.mps, on_mps),
        (torch.backends.mps, about_the_mac),
        told(torch.backends.mps, is_built=True),
        told(torch.cuda, is_available=False),
        told(
            torch.accelerator,
            current_accelerator=torch.device("mps"),
            current_device_index=0,
            device_count=1,
            empty_cache=None,
            is_available=True,
            synchronize=None,
        ),
        told(platform, "device", system="Darwin", machine="arm64"),
        told(platform, "available", processor="arm"),
        (sys, {"platform": _Platform(_PLATFORM)}),
    ]
