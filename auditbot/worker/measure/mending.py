"""Lets code go on past an error that the device causes, by mending it for the one call that raised it."""

import re
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from auditbot.protocol import aten_facts
from auditbot.protocol.error_kinds import classify_error, lacks_cuda
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.kinds import KINDS, Kind
from auditbot.worker import aten
from auditbot.worker.tensors import flat_tensors, map_tensors
from auditbot.worker.trace import LiveCall, Trace, all_on_cpu

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_KIND = "auditbot_kind"
# A failed backward pass has freed a part of its graph, so only the kernels in it can be run again.
_RUN_ONCE = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_WRITES = re.compile(r"\w*[^_]_|__setitem__|__i(add|sub|mul|div|truediv|and|or)__")
_ON_THE_CPU: dict[str, Any] = {"cuda": lambda tensor, *_, **__: tensor, "numpy": Tensor.numpy}
_Arguments = tuple[Any, dict[str, Any]]


def run_marking_errors(call: LiveCall, device_type: str) -> None:
    """Run a call. Its error gets the kind that its arguments show, which says more than torch's words."""
    try:
        call.run()
    except Exception as error:
        setattr(error, _KIND, _kind_shown_by(call, device_type))
        raise


def marked_kind(error: BaseException) -> Kind | None:
    return getattr(error, _KIND, None)


def _kind_shown_by(call: LiveCall, device_type: str) -> Kind | None:
    tensors = flat_tensors([v for name, v in call.arguments.items() if name not in aten_facts.MAY_BE_ON_CPU])
    if all_on_cpu(tensors):
        return None
    arrays = [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu]  # A scalar may be anywhere.
    if call.name not in aten_facts.COPIES and any(tensor.is_cpu for tensor in arrays):
        return "device-placement"
    dtypes = {call.arguments.get("dtype"), *(tensor.dtype for tensor in arrays)}
    return "unsupported-dtype" if dtypes & _NARROWER.keys() and device_type == "mps" else None


def mendable_kind(error: BaseException) -> Kind | None:
    """Return an error's kind, if it is a misplaced tensor, a dtype that the device lacks, or a kernel."""
    kind = marked_kind(error) or ("device-placement" if lacks_cuda(error) else classify_error(error))
    return next((each for each, traits in KINDS.items() if each == kind and traits.is_on_the_host), None)


class Mending(TorchFunctionMode):
    """Moves a stray tensor, or else runs the call on the CPU and narrows its float64.

    It mends whole calls of torch's functions, so that autograd follows. In a backward pass it mends
    kernels. An error that the code catches itself is raised as it is.
    """

    def __init__(
        self, device_type: str, source: LibrarySource, is_wanted: Callable[[Kind], bool] = lambda _: True
    ) -> None:
        super().__init__()
        self._device_type, self._source, self._is_wanted = device_type, source, is_wanted
        self._kernels = Trace(self._on_kernel)
        self.is_mending = False

    def on_call(self, call: LiveCall) -> None:
        """Run one aten call."""
        run_marking_errors(call, self._device_type)

    def on_error(self, kind: Kind, error: Exception, operands: list[Tensor]) -> None:
        """Hear of an error that is mended."""

    def on_mended(self, result: Any) -> None:
        """Hear what the call gave then."""

    def __enter__(self) -> Self:
        self._kernels.__enter__()
        return super().__enter__()  # type: ignore[no-any-return, no-untyped-call]

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        self._kernels.__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(function, (args, kwargs or {}))

    def _on_kernel(self, call: LiveCall) -> None:
        try:
            self.on_call(call)
        except Exception as error:
            if not aten.is_in_backward() or not (kind := self._to_mend(error)):
                raise
            call.set_result(self._mended(call.op, (call.args, call.kwargs), kind, error))

    def _call(self, function: Any, arguments: _Arguments, *, has_moved: bool = False) -> Any:
        try:
            return function(*arguments[0], **arguments[1])
        except Exception as error:
            if function in _RUN_ONCE or not (kind := self._to_mend(error)):
                raise
            if has_moved and kind == "device-placement":  # It needs something on the CPU, and was noted.
                return on_the_cpu(function, arguments, self._device_type)
            return self._mended(function, arguments, kind, error)

    def _to_mend(self, error: Exception) -> Kind | None:
        kind = mendable_kind(error)
        return kind if kind and self._is_wanted(kind) and not self._source.catches(error) else None

    def _mended(self, function: Any, arguments: _Arguments, kind: Kind, error: Exception) -> Any:
        operands = flat_tensors([arguments[0], [*arguments[1].values()]])
        was_mending, self.is_mending = self.is_mending, True
        try:
            if kind == "device-placement" and len({tensor.is_cpu for tensor in operands}) > 1:
                self.on_error(kind, error, operands)
                home = "cpu" if _writes(function) and operands[0].is_cpu else self._device_type
                moved = map_tensors(arguments, lambda tensor: self._call(Tensor.to, ((tensor, home), {})))
                result = self._call(function, moved, has_moved=True)
            else:
                result = on_the_cpu(function, arguments, self._device_type)
                self.on_error(kind, error, operands)  # Only now is it known that the CPU takes the call.
        finally:
            self.is_mending = was_mending
        self.on_mended(result)
        return result


def run_past_a_missing_kernel(call: LiveCall) -> RuntimeError | None:
    """Run an aten call, on the CPU if the device lacks its kernel. Return the device's error then."""
    try:
        call.run()
    except RuntimeError as error:
        like = next((tensor for tensor in call.inputs if not tensor.is_cpu), None)
        if classify_error(error) != "missing-op" or like is None:
            raise
        call.set_result(on_the_cpu(call.op, (call.args, call.kwargs), like.device.type))
        return error
    return None


def on_the_cpu(function: Any, arguments: _Arguments, device_type: str) -> Any:
    """Run a call on the CPU, and give its tensors to the device, in dtypes that it has."""
    on_device = [tensor for tensor in flat_tensors(arguments[0]) if not tensor.is_cpu]

    def to_device(tensor: Tensor) -> Tensor:
        dtype = _NARROWER.get(tensor.dtype, tensor.dtype) if device_type == "mps" else tensor.dtype
        if not on_device:
            return tensor.to(dtype).to(device_type)
        # Inside a kernel, the emulator knows its device only by a tensor that is there.
        return tensor.to(dtype).to(on_device[0].new_empty((), dtype=dtype))

    def for_the_cpu(value: Any) -> Any:
        is_a_gpu = isinstance(value, str | torch.device) and re.fullmatch(r"(mps|cuda)(:\d+)?", str(value))
        return "cpu" if is_a_gpu else map_tensors(value, Tensor.cpu)

    args, kwargs = [*map(for_the_cpu, arguments[0])], {k: for_the_cpu(v) for k, v in arguments[1].items()}
    try:
        result = _ON_THE_CPU.get(getattr(function, "__name__", ""), function)(*args, **kwargs)
    except Exception as error:
        setattr(error, _KIND, "crash")  # No device takes this call.
        raise error from None
    if _writes(function) and isinstance(target := arguments[0][0], Tensor):
        target.copy_(args[0])
        return None if result is None else target
    return map_tensors(result, to_device)


def _writes(function: Any) -> bool:
    """Tell whether a function or a kernel writes to its first argument."""
    return bool(_WRITES.fullmatch(getattr(function, "__name__", "").partition(".")[0]))
