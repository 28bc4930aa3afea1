"""Saves the first example of each distinct aten call in a test suite. It needs torch's private API.

Calls are distinct if they differ in the overload, a scalar, or a tensor's dtype, shape or strides; or
in whether its offset is zero, its storage is past 2^15 or 2^16 elements, or another argument shares it.
Backward calls count. Views and allocations run no kernel, and do not.
"""

import ctypes
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from auditbot.config.schema import ReplayConfig
from auditbot.devices.emulated import kernels
from auditbot.protocol import aten_facts
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import MB, short_hash, to_json
from auditbot.records.replays import CALLS, VALUES, Operand, RecordedCall
from auditbot.worker import aten
from auditbot.worker.kernel_cases import captured, stored_operand
from auditbot.worker.literals import Unwritable

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = {int, float, bool, str, complex, type(None), torch.dtype, torch.memory_format, torch.layout}
# Large calls stop at this share of the disk limit, so that the last tests' small ones still fit.
_LARGE_BYTES, _SHARE_FOR_LARGE = 2**16, 0.75


def intercept_composites(
    on_call: Callable[[Any, Callable[..., Any], Any, Any], Any],
) -> torch.library.Library:
    """Show `on_call` the ops that the CPU splits up and MPS does not, which no dispatch mode sees whole.

    It gets the op, the op's own body, and the arguments. This lasts as long as the returned object.
    """
    library = torch.library.Library("aten", "IMPL")
    for op in _whole_on_the_device():
        body = functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
        library.impl(op, lambda *a, _op=op, _body=body, **k: on_call(_op, _body, a, k), "AutogradCPU")
    return library


def _whole_on_the_device() -> Iterator[Any]:
    with_mps_kernel = [name for name, text in kernels.entries().items() if re.search(r"\bMPS\b.*:", text)]
    for overload in {*with_mps_kernel, *kernels.FALLBACKS, *aten_facts.PICK_THEIR_KERNEL}:
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{overload}")
        if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
            yield kernels.op_of(overload)


class Recorder(aten.Watcher):
    def __init__(self, folder: Path, name: str, limits: ReplayConfig) -> None:
        super().__init__()
        self.test = ""
        self.source: LibrarySource | None = None
        self.calls = self.uncounted_calls = 0
        self.left_out: Counter[str] = Counter()
        self._name, self._limits = name, limits
        self._seen: set[int] = set()
        self._is_paused = False
        # Unbuffered, so that a crash of the suite loses nothing.
        self._calls_file = (folder / f"{name}{CALLS}").open("wb", buffering=0)
        self._values_file = (folder / f"{name}{VALUES}").open("wb", buffering=0)

    # With these three, torch.compile leaves the recorder alone. It would trace it, or refuse to compile.
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    __torch_dispatch__ = aten.Watcher.__torch_dispatch__  # torch does not shield an inherited one.

    def close(self) -> None:
        self._is_paused = True
        self._calls_file.close()
        self._values_file.close()

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._notice(op, args, kwargs)
        return op(*args, **kwargs)

    def on_composite(self, op: Any, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Record an op whole, and not the parts that the CPU makes of it."""
        self._notice(op, args, kwargs)
        was_paused, self._is_paused = self._is_paused, True
        try:
            return body(*args, **kwargs)
        finally:
            self._is_paused = was_paused

    def _notice(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._is_paused:
            return
        self.calls += 1
        if not aten.does_work(op):
            return
        storages: list[int] = []
        key = (_key(args, storages), *kwargs, _key(kwargs.values(), storages))
        if (digest := hash((id(op), key))) in self._seen:
            return
        if len(self._seen) >= self._limits.max_signatures:
            self.uncounted_calls += 1
            return
        self._seen.add(digest)
        try:
            self._save(f"{op}{key}", op, aten.named_arguments(op, args, kwargs))
        except Unwritable as reason:
            self.left_out[str(reason)] += 1
        except Exception as error:  # Whatever went wrong here must not fail the test.
            self.left_out[f"could not be saved: {type(error).__name__}"] += 1

    def _save(self, key: str, op: Any, arguments: dict[str, Any]) -> None:
        if not aten.kernel_name(op).startswith("aten::"):
            raise Unwritable("not an aten op")
        if aten.short_name(op) in aten_facts.CPU_ONLY:
            raise Unwritable("a kernel that only the CPU uses")
        start = self._values_file.tell()
        sizes: dict[int, int] = {}  # of the storages, by address

        def operand_of(tensor: Tensor) -> Operand:
            storage = tensor.untyped_storage()
            has_bytes = type(tensor) in _PLAIN_TENSORS and tensor.is_cpu
            if not has_bytes or (storage.nbytes() and not storage.data_ptr()):
                raise Unwritable("a tensor that has no values on the CPU")
            sizes.setdefault(storage.data_ptr(), storage.nbytes())
            before = [*sizes.values()][: [*sizes].index(storage.data_ptr())]
            return stored_operand(tensor, self._name, start + sum(before))

        call = captured(op, arguments, operand_of)
        self._check_room(start, sum(sizes.values()))
        for address, size in sizes.items():
            self._values_file.write((ctypes.c_char * size).from_address(address))
        live = self.source.live_frames() if self.source else []
        ends = dict.fromkeys((*live[:1], *live[-1:]))
        recorded = RecordedCall(
            signature=short_hash(key),
            call=call,
            test=self.test,
            backward=aten.is_in_backward(),
            frames=tuple(self.source.frame_of(f.f_code, f.f_lineno) for f in ends) if self.source else (),
        )
        self._calls_file.write(to_json(recorded) + b"\n")

    def _check_room(self, used: int, size: int) -> None:
        if size > self._limits.max_call_mb * MB:
            raise Unwritable("over replay.max_call_mb")
        if used + size > self._limits.max_disk_mb * MB * (_SHARE_FOR_LARGE if size > _LARGE_BYTES else 1):
            raise Unwritable("over replay.max_disk_mb")


def _key(values: Any, storages: list[int]) -> tuple[Any, ...]:
    """Return what tells two calls apart. It runs for every call, so it is written for speed."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            parts.append(repr(value))  # Python hashes -1 like -2, and 1 like 1.0 and True.
        elif kind is list or kind is tuple:
            parts.append(_key(value, storages))
        elif kind in _PLAIN_TENSORS:
            parts.append(_tensor_key(value, storages))
        else:
            parts.append(value.type if kind is torch.device else kind)
    return tuple(parts)


def _tensor_key(tensor: Tensor, storages: list[int]) -> tuple[Any, ...]:
    try:
        storage = tensor.untyped_storage()
        storages.append(storage.data_ptr())
        size = storage.nbytes() // tensor.element_size()
        size_class = (size > 2**15) + (size > 2**16)
        sharing = storages.index(storages[-1])
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset() > 0, size_class, sharing
    except RuntimeError:  # It has no storage, or no strides.
        return ()
