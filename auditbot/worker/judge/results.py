"""Reads all that a call gives: what it returns, and what it writes to its inputs and its module."""

import functools
import io
import itertools
import os
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from auditbot.records.cases import Case
from auditbot.worker.bench import Bench, Prepared
from auditbot.worker.tensors import flat_tensors, members, named_tensors, values_of

_FEW = 64  # elements. So few integers are sizes, which may rightly stay on the CPU.
_MAX_PARTS, _MAX_DEPTH, _MAX_YIELDED = 50_000, 100, 1000
_LONG_LIST = 16  # A shorter one may hold unrelated figures, each of which has its own scale.
# What text may rightly say otherwise on another device: the device's name, and addresses.
_WHERE_IT_IS = re.compile(
    r", device='[^']*'|\.?\b(cpu|mps|cuda)(:\d+)?\b|, index=\d+(?=\))|\b0x[0-9a-f]{6,}", re.IGNORECASE
)
_FLOAT_DTYPE = re.compile(r", dtype=torch\.b?float\d+|b?float\d+|(Half|BFloat16|Float|Double)(?=Tensor)")

Adjust = Callable[[Prepared], None]


@dataclass(frozen=True)
class Part:
    """One value in a result. A container is a part too, and its value is its length or its keys."""

    type: str  # "Tensor", "number", "tuple", or the name of another class
    value: Tensor | str | None  # numbers as a tensor on the CPU, else text. None if it cannot be read.
    reading: str = "{}"  # how Python gets that value from the part, such as "len({})"

    @property
    def is_tensor(self) -> bool:
        return self.type == "Tensor" and isinstance(self.value, Tensor)

    @property
    def was_skipped(self) -> bool:
        """Tell whether it was not read at all, so that even its type is unknown."""
        return self.type == _Unread.__name__

    @property
    def is_finite(self) -> bool:
        return not isinstance(self.value, Tensor) or bool(self.value.isfinite().all())

    def in_float32(self) -> "Part":
        """Return it as the plain call would give it, to compare one that was computed in another dtype."""
        if isinstance(self.value, str):
            return replace(self, value=_FLOAT_DTYPE.sub("", self.value))
        if self.value is None or self.type == "number":
            return self
        wide = torch.complex64 if self.value.is_complex() else torch.float32
        is_inexact = self.value.is_floating_point() or self.value.is_complex()
        return replace(self, value=self.value.to(wide)) if is_inexact else self

    def without_float64(self) -> "Part":
        is_wide = isinstance(self.value, Tensor) and self.value.dtype in (torch.float64, torch.complex128)
        return self.in_float32() if is_wide and self.is_tensor else self

    def holds_the_same_as(self, other: "Part") -> bool:
        """Tell whether the values are equal to the last bit, once the other has this one's dtype."""
        if self is other:
            return True
        ours, theirs = self.value, other.value
        if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
            return self.type == other.type and isinstance(ours, type(theirs)) and ours == theirs
        theirs = theirs.to(ours.dtype) if ours.is_floating_point() and not theirs.is_complex() else theirs
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        return torch.equal(ours, theirs) or bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


@dataclass(frozen=True)
class Result:
    """Each part stands under the expression that gives it, such as `result[0].data` or `module.mean`."""

    returned: dict[str, Part]
    written: dict[str, Part]  # the inputs and the state that the call changed or added, as it left them
    overwritten: dict[str, Part]  # what those were before
    untouched: set[str]  # the names of the rest
    random_state: Tensor
    used_device: bool
    keeps_cpu_tensors: bool  # the module has tensors, and nothing at all is on the device
    on_cpu: tuple[str, ...]  # the floating results, and the large others, that were there already

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that the call returned, without the empty ones."""
        values = {name: part.value for name, part in self.returned.items() if part.is_tensor}
        return {name: value for name, value in values.items() if isinstance(value, Tensor) and value.numel()}

    @functools.cached_property
    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.tensors.values())

    def drew_the_same_as(self, other: "Result") -> bool:
        return torch.equal(self.random_state, other.random_state)

    def with_parts(self, change: Callable[[Part], Part]) -> "Result":
        returned, written, overwritten = (
            {name: change(part) for name, part in parts.items()}
            for parts in (self.returned, self.written, self.overwritten)
        )
        return replace(self, returned=returned, written=written, overwritten=overwritten)


def result_of(case: Case, device_type: str, seed: int, bench: Bench, adjust: Adjust | None = None) -> Result:
    """Run a case. `adjust` may change its variables between the setup and the call."""
    with bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        if adjust:
            adjust(prepared)
        before = dict(_state(_held_by(prepared)))
        result = prepared.invoke()
        values, held = _Walk("result", result, consumes=True).values, _held_by(prepared)
        returned = {name: _part(name, value) for name, value in values.items()}
        written, untouched, private = {}, [], {}
        for name, part in _state(held):  # One at a time, since a model's weights may barely fit twice.
            if name in before and part.holds_the_same_as(before[name]):
                untouched.append(name)
            elif name in before or not is_private(name):
                written[name] = part
            else:
                private[name] = part
        if result is None and not written and not case.form.follows_the_call:
            # Then these are no caches, but all that a method such as `fit` does.
            written = private
        module = prepared.variables.get("module")
        reachable = (value for value in (*values.values(), *held.values()) if isinstance(value, Tensor))
        used_device = any(not tensor.is_cpu for tensor in reachable)
        keeps_cpu_tensors = not used_device and any(t.dim() for _, t in named_tensors(module, "", depth=3))
        # torch keeps the sizes of a packed sequence on the CPU.
        sizes = [value.batch_sizes for value in values.values() if isinstance(value, PackedSequence)]
        on_cpu = tuple(
            name
            for name, tensor in named_tensors(None if result is module else result, "result", depth=2)
            if tensor.is_cpu and tensor.numel() > (0 if tensor.is_floating_point() else _FEW)
            if not any(tensor is each for each in sizes)
        )
    return Result(
        returned=returned,
        written=written,
        overwritten={name: before[name] for name in written if name in before},
        untouched=set(untouched),
        random_state=torch.get_rng_state(),
        used_device=used_device,
        keeps_cpu_tensors=keeps_cpu_tensors,
        on_cpu=on_cpu,
    )


def reachable_tensors(prepared: Prepared, result: Any) -> dict[str, Tensor]:
    """Return the tensors themselves, under the names that their copies have in a Result."""
    values = _Walk("result", result, consumes=True).values | _held_by(prepared)
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def is_private(name: str) -> bool:
    return "._" in name.replace(".__getattr__(", "(")


def _held_by(prepared: Prepared) -> dict[str, Any]:
    held: dict[str, Any] = {}
    for name, value in prepared.variables.items():
        if not name.startswith("__") and name != "device":
            held |= _Walk(name, value, consumes=False).values
    return held


def _state(held: dict[str, Any]) -> Iterator[tuple[str, Part]]:
    """Read inputs and a module. Private attributes count only if they are tensors: the rest are caches."""
    counted = (pair for pair in held.items() if isinstance(pair[1], Tensor) or not is_private(pair[0]))
    return ((name, _part(name, value)) for name, value in counted)


class _Unread:
    """Stands for what a walk cannot enter, or what lies past its limits."""


@dataclass(frozen=True)
class _Raised:
    """Stands for the error with which a generator ended."""

    error: str


class _Walk:
    """Collects a value and all that it holds, at any depth, each under its expression."""

    def __init__(self, name: str, value: Any, *, consumes: bool) -> None:
        self._consumes = consumes  # generators, which only a result's owner may do
        self._entered: set[int] = set()
        self.values: dict[str, Any] = {}
        self._visit(name, value, 0)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if self._consumes and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            value, name = _items_of(value), f"list({name})"
        self.values[name] = value
        holds = _what_it_holds(type(value))  # type: ignore[arg-type]
        if not holds or id(value) in self._entered or _is_long_list(value):
            return
        if (held := _members_to_pair(value)) is None:
            self.values[name] = _Unread()
            return
        self._entered.add(id(value))
        for step, member in held:
            if depth == _MAX_DEPTH or len(self.values) >= _MAX_PARTS:
                self.values[name + step] = _Unread()
                break
            self._visit(name + step, member, depth + 1)
        if holds == "items":  # A list is read wherever it stands. An object is read once: they form cycles.
            self._entered.remove(id(value))


def _members_to_pair(value: Any) -> list[tuple[str, Any]] | None:
    """Return None if reading raises, or if a key names a device or a dtype, as those of a cache do."""
    with suppress(Exception):
        keys = " ".join(map(repr, value)) if isinstance(value, Mapping) else ""
        if not keys or not (_WHERE_IT_IS.search(keys) or _FLOAT_DTYPE.search(keys) or "tensor(" in keys):
            return list(itertools.islice(members(value), _MAX_PARTS))
    return None


def _items_of(iterator: Iterator[Any]) -> list[Any]:
    items: list[Any] = []
    try:
        items.extend(itertools.islice(iterator, _MAX_YIELDED))
    except Exception as error:
        items.append(_Raised(type(error).__name__))
    return items if len(items) < _MAX_YIELDED else [*items, _Unread()]


def _is_long_list(value: Any) -> bool:
    is_long = isinstance(value, list | tuple) and len(value) > _LONG_LIST
    return is_long and {type(item) for item in value} in ({float}, {int}, {bool})


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__array_interface__")  # NumPy's arrays and scalars, and PIL's images


@functools.lru_cache(maxsize=1024)
def _what_it_holds(kind: type) -> Literal["items", "attributes"] | None:
    """Attributes are all that a class in Python holds. One that is written in C may hide more."""
    if issubclass(kind, Mapping | list | tuple | deque | Tensor):
        return "items"
    if issubclass(kind, Enum | os.PathLike | _Unread | _Raised) or _is_array(kind):
        return None
    bases = [vars(base) for base in kind.__mro__[:-1]]
    has_attributes = any("__dict__" in base or "__slots__" in base for base in bases)
    is_in_python = all(isinstance(base["__new__"], staticmethod) for base in bases if "__new__" in base)
    return "attributes" if (has_attributes and is_in_python) or kind is SimpleNamespace else None


def _part(name: str, value: Any) -> Part:
    if isinstance(value, Tensor):  # An error here is one that a kernel deferred, so it is the call's.
        return Part("Tensor", values_of(value))
    if type(value) in (bool, int, float, type(None)):
        return _plain_part(value)
    try:
        return _python_part(name, value)
    except Exception:
        return Part(type(value).__name__, None)


@functools.lru_cache(maxsize=1024, typed=True)  # A model has thousands of such attributes.
def _plain_part(value: float | None) -> Part:
    return _python_part("", value)


def _python_part(name: str, value: Any) -> Part:
    kind: type = type(value)
    if _is_array(kind) and hasattr(kind, "mask"):  # A masked array, whose values do not tell all.
        return Part(kind.__name__, None)
    if kind in (bool, int, float, complex) or _is_array(kind) or _is_long_list(value):
        is_number = isinstance(value, int | float | np.number) and kind is not bool
        reading = "bytearray({}.tobytes())" if hasattr(kind, "getpixel") else "{}"
        return Part("number" if is_number else kind.__name__, _numbers(np.array(value)), reading)
    if isinstance(value, OrderedDict):
        return Part(kind.__name__, repr(list(value)), "list({})")
    if isinstance(value, Mapping):
        return Part(kind.__name__, _sorted_text(value.keys()), "set({})")
    if _what_it_holds(kind) == "items":
        return Part(kind.__name__, str(len(value)), "len({})")
    if _what_it_holds(kind):
        return Part(kind.__name__, "", "type({}).__name__")
    return Part(kind.__name__, _text(value, is_attribute="." in name))


def _numbers(array: np.ndarray[Any, Any]) -> Tensor | str:
    if array.dtype.kind not in "biufc":  # Text, objects, or an integer past 64 bits.
        return _WHERE_IT_IS.sub("", repr(array.tolist()))
    is_unsigned = array.dtype.kind == "u" and array.dtype.itemsize > 1  # torch has few kernels for those.
    return torch.from_numpy(array.astype(np.int64) if is_unsigned else array)


def _sorted_text(items: Set[Any]) -> str:
    return _WHERE_IT_IS.sub("", "{" + ", ".join(sorted(map(repr, items))) + "}")


def _text(value: Any, *, is_attribute: bool) -> str | None:
    if isinstance(value, torch.device | torch.Generator):
        return ""
    if isinstance(value, Set):
        return _sorted_text(value)
    # What a function does is not read. As an attribute it is only a choice, which its name tells.
    is_a_choice = is_attribute and callable(value) and not _binds_tensors(value)
    if is_a_choice or isinstance(value, type | ModuleType):
        return str(getattr(value, "__name__", ""))
    is_a_value = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]) and not callable(value)
    if is_a_value or isinstance(value, Enum | torch.dtype | torch.layout | torch.memory_format | None):
        return _WHERE_IT_IS.sub("", repr(value))
    return None


def _binds_tensors(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return bool(flat_tensors([*function.args, *function.keywords.values()]))
    return bool(flat_tensors([cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]))
