"""The tensor that stands on the emulated device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

__tracebackhide__ = True  # A traceback ends at the line that called torch, as on a Mac.

MPS = torch.device("mps", 0)
CARRIER = torch.device("lazy", 0)
AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastMPS"))


def to_carrier(value: Any) -> Any:
    """Return the carrier for any spelling of the MPS device, and other values as they are."""
    if type(value) is torch.device:
        return CARRIER if value.type == "mps" else value
    return CARRIER if type(value) is str and value in ("mps", "mps:0") else value


class DeviceTensor(Tensor):
    """Its storage is fake, so whatever reads storage is passed to `values_on_cpu`."""

    values_on_cpu: Tensor
    dispatch: ClassVar[Callable[[Any, Any, Any], Any]]  # set when the emulator is installed

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: Tensor) -> "DeviceTensor":
        self = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=CARRIER,
            _extra_dispatch_keys=AUTOCAST,
        )
        self.values_on_cpu = values
        if values.is_conj():
            torch._C._set_conj(self, True)
        if values.is_neg():
            torch._C._set_neg(self, True)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return DeviceTensor.dispatch(op, args, kwargs or {})

    def follow_geometry(self) -> None:
        """Take the shape that an op such as `unsqueeze_`, or `out=`, gave the values."""
        values = self.values_on_cpu
        geometry = (values.storage_offset(), values.shape, values.stride())
        if geometry == (self.storage_offset(), self.shape, self.stride()):
            return
        storage = Tensor.untyped_storage(DeviceTensor(values))
        with (
            torch._C._DisableTorchDispatch(),
            torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            torch.ops.aten.set_.source_Storage_storage_offset(self, storage, *geometry)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return MPS

    @property
    def is_mps(self) -> bool:  # type: ignore[override]
        return True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        if not is_on_device(other):
            move_in_place(self, other)
            return
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.values_on_cpu = other.values_on_cpu

    def as_subclass(self, cls: Any) -> Any:
        return of_class(cls, _alias(self))

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        # Torch's own Python functions run with function modes off.
        named = {name: to_carrier(value) for name, value in kwargs.items()}
        return Tensor.to(self, *map(to_carrier, args), **named)

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return self.values_on_cpu.type().replace("torch.", "torch.mps.")
        return Tensor.type(self, dtype, *args, **kwargs)

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if has_torch_function_unary(self):  # A function mode sees this call, as on a real device.
            return handle_torch_function(DeviceTensor.numpy, (self,), self, force=force)
        if not force:
            raise TypeError(
                "can't convert mps:0 device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.detach().cpu().numpy(force=True)

    def data_ptr(self) -> int:
        return self.values_on_cpu.data_ptr()

    def untyped_storage(self) -> Any:
        return self.values_on_cpu.untyped_storage()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.numpy()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{repr(self.detach().cpu()).removesuffix(')')}, device='mps:0')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = memo[id(self)] = rebuild(self.values_on_cpu.clone(), self.requires_grad, type(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        own_class = () if type(self) is DeviceTensor else (type(self),)
        return rebuild, (self.values_on_cpu, self.requires_grad, *own_class)


DeviceTensor.__name__ = "Tensor"  # Python's errors name the class, and should read as on a Mac.


def is_on_device(value: object) -> TypeGuard[DeviceTensor]:
    """Also a Parameter, or a tensor of a library's own class, can stand on the device."""
    return isinstance(value, Tensor) and "values_on_cpu" in vars(value)


def rebuild(values: Tensor, requires_grad: bool, cls: type[Tensor] = Tensor) -> Tensor:
    return of_class(cls, DeviceTensor(values).requires_grad_(requires_grad))


def of_class(cls: type[Tensor], tensor: Tensor) -> Tensor:
    """Give a device tensor another Python class, such as Parameter."""
    if cls not in (Tensor, DeviceTensor):
        _teach(cls)
        # torch looks this up on the object. On the class it would reach the CPU's tensors too.
        vars(tensor)["__torch_dispatch__"] = DeviceTensor.__torch_dispatch__
    tensor.__class__ = DeviceTensor if cls is Tensor else cls
    return tensor


def move_in_place(tensor: Tensor, data: Tensor) -> None:
    """Do `tensor.data = data` between the CPU and the device, for which torch needs a real one."""
    cls = Tensor if type(tensor) is DeviceTensor else type(tensor)
    gradient = tensor.grad if tensor.is_leaf else None
    with torch._C.DisableTorchFunctionSubclass():
        moved = data.detach().requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, moved)
    if is_on_device(moved):
        vars(of_class(cls, tensor))["values_on_cpu"] = moved.values_on_cpu
    else:
        tensor.__class__ = cls
        for name in ("values_on_cpu", "__torch_dispatch__"):
            vars(tensor).pop(name, None)
    if gradient is not None and gradient.shape == data.shape:
        tensor.grad = gradient.to(data.device, data.dtype)


def _alias(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        alias: Tensor = torch.ops.aten.alias(tensor)
    return alias


class _OnEitherDevice:
    """An attribute of a tensor class. For a tensor on the device it is that of DeviceTensor."""

    def __init__(self, on_device: Any, elsewhere: Any) -> None:
        self._on_device, self._elsewhere = on_device, elsewhere

    def __get__(self, tensor: Tensor | None, cls: type | None = None) -> Any:
        return (self._on_device if is_on_device(tensor) else self._elsewhere).__get__(tensor, cls)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        (self._on_device if is_on_device(tensor) else self._elsewhere).__set__(tensor, value)


@functools.cache
def _teach(cls: type[Tensor]) -> None:
    """Let a class hold device tensors. What a library's own class overrides stays as it is."""
    for name, ours in vars(DeviceTensor).items():
        if (inspect.isfunction(ours) or isinstance(ours, property)) and hasattr(Tensor, name):
            theirs = inspect.getattr_static(cls, name)
            if any(theirs is inspect.getattr_static(base, name) for base in (Tensor, nn.Parameter)):
                setattr(cls, name, _OnEitherDevice(ours, theirs))


class DeviceGenerator(torch.Generator):
    """A CPU generator that passes for an MPS one, which cannot be built here."""

    # The dispatcher hands kernels a new Python object, so they are known by their C++ address.
    known: ClassVar[dict[int, "DeviceGenerator"]] = {}

    def __init__(self) -> None:
        self.known[self._cdata] = self  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("mps")
