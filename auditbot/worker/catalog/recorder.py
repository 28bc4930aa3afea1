"""Writes down the calls of ops while other code makes them: an example, a test or a script."""

import dis
import inspect
import re
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from types import FrameType
from typing import Any

from torch import Tensor

from auditbot.records.cases import Origin
from auditbot.worker.catalog.drafts import (
    BASE_SIZES,
    Arguments,
    CallDraft,
    called_parameters,
    parameters_of,
    written,
)
from auditbot.worker.catalog.signatures import documented_shape
from auditbot.worker.literals import Unwritable, dotted, random_like, source_of, tensor_source
from auditbot.worker.tensors import flat_tensors, map_tensors

_Values = dict[str, Any]
_Write = Callable[[Tensor], str]
_OUTPUT_SIZE = re.compile(
    r"d?size|(out|output|new|target|dst)_(size|shape)|(out_|output_|new_)?(height|width)"
)
_MAX_EARLIER = 2  # calls of an object's methods, before the one that is recorded


@dataclass
class _History:
    """What an object was built with, and the methods that were called on it since."""

    built_with: _Values
    calls: list[tuple[str | None, _Values]] = field(default_factory=list)


@dataclass(frozen=True)
class Seen:
    """A call of an op that is under way."""

    target: Any
    method: str | None
    values: _Values
    history: _History | None  # None for a function or a static method
    in_eval_mode: bool = False

    @property
    def earlier(self) -> list[tuple[str | None, _Values]]:
        """Return the calls that may have prepared the object, such as `fit` or `update`."""
        calls = self.history.calls if self.history else []
        # Calling a module itself matters only to a method that then asks for a result, as `compute` does.
        asks = self.method and not flat_tensors(list(self.values.values()))
        return [(method, values) for method, values in calls if (method or asks) and values][-_MAX_EARLIER:]


class CallRecorder:
    """`on_event` is a trace function. A subclass says which frames are an op's, and keeps the calls."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}  # by the id of each object that is alive
        self.running: dict[FrameType, tuple[Hashable, Seen | None]] = {}  # each with its object or its op

    def op_in(self, frame: FrameType) -> tuple[Any, str | None] | None:
        """Return the op, and its method, that a frame runs."""
        raise NotImplementedError

    def on_built(self, instance: Any, values: _Values) -> None:
        """An object's constructor has begun."""

    def on_start(self, seen: Seen) -> None:
        """An op may write to its arguments, so this is the time to write them down."""

    def on_success(self, seen: Seen) -> None:
        """The call has returned."""

    def on_event(self, frame: FrameType, event: str, _: Any = None) -> Any:
        with suppress(Exception):  # An error that escaped from here would reach the code that is watched.
            if event == "return" and frame in self.running:
                self._on_return(frame)
            elif event == "call" and frame.f_code.co_name == "__init__":
                self._on_construction(frame)
            elif event == "call" and (found := self.op_in(frame)):
                self._on_call(frame, *found)
        frame.f_trace_lines = False
        return self.on_event if frame in self.running else None

    def _on_construction(self, frame: FrameType) -> None:
        instance = frame.f_locals["self"]
        if id(instance) not in self._histories:  # Later calls are those of its base classes.
            weakref.finalize(instance, self._histories.pop, id(instance), None).atexit = False
            self._histories[id(instance)] = _History(_given(frame, parameters_of(type(instance))))
            self.running[frame] = id(instance), None
            self.on_built(instance, self._histories[id(instance)].built_with)

    def _on_call(self, frame: FrameType, target: Any, method: str | None) -> None:
        instance = frame.f_locals.get("self") if inspect.isclass(target) else None
        owner = target if instance is None else id(instance)
        if any(owner == other for other, _ in self.running.values()):
            return  # The op called itself, as a constructor calls its methods.
        self.running[frame] = owner, None
        parameters = called_parameters(target, method)
        values = _given(frame, parameters)
        # With such a dict the op is handed its own state, which fits no other input.
        has_state = any(isinstance(values.get(p.name), dict) for p in parameters if p.default is None)
        if has_state or (instance is not None and type(instance) is not target):
            return
        history = None if instance is None else self._histories[id(instance)]
        seen = Seen(target, method, values, history, getattr(instance, "training", True) is False)
        self.running[frame] = owner, seen
        self.on_start(seen)

    def _on_return(self, frame: FrameType) -> None:
        _, seen = self.running.pop(frame)
        has_raised = not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("RETURN", "YIELD"))
        if seen and not has_raised:
            self.on_success(seen)
            if seen.history:
                seen.history.calls = [*seen.history.calls[-_MAX_EARLIER:], (seen.method, seen.values)]

    def drafts_of(self, seen: Seen, origin: Origin) -> list[CallDraft]:
        """Return a call with sizes that can grow, if it has any, and then as it was. Raise Unwritable."""

        def draft(write: _Write, sizes: dict[str, int]) -> CallDraft:
            return CallDraft(
                origin,
                self._written(seen.history.built_with, write, sizes) if seen.history else None,
                seen.method,
                self._written(seen.values, write, sizes),
                BASE_SIZES | sizes,
                in_eval_mode=seen.in_eval_mode and origin == "recorded",
                earlier=tuple(
                    (method, self._written(values, write, sizes)) for method, values in seen.earlier
                ),
            )

        growing = _as_image(seen) or (_as_rows(seen) if origin == "recorded" else None)
        return [*([draft(*growing)] if growing else []), draft(tensor_source, {})]

    def _written(self, values: _Values, write: _Write, sizes: dict[str, int] | None = None) -> Arguments:
        def of_object(value: Any) -> str:
            if isinstance(value, Tensor):
                return write(value)
            if id(value) not in self._histories:
                raise Unwritable(f"it is a {type(value).__name__}, and how that was made is not known")
            arguments = self._written(self._histories[id(value)].built_with, write, sizes)
            return f"{dotted(type(value))}({written(arguments, parameters_of(type(value)))})"

        def one(name: str, value: Any) -> str:
            if sizes and "H" in sizes and (grown := _growing_size(name, value, sizes)):
                return grown
            try:
                return source_of(value, of_object)
            except Unwritable as why:
                raise Unwritable(f"`{name}` cannot be written down: {why}") from None

        return {name: one(name, value) for name, value in values.items()}


def _as_image(seen: Seen) -> tuple[_Write, dict[str, int]] | None:
    """Write the tensors in terms of B, H and W, if the first one is an image."""
    if (image := _leading_image(seen)) is None:
        return None
    sizes = {"B": image.shape[0] if image.dim() > 3 else 1, "H": image.shape[-2], "W": image.shape[-1]}
    counts = {
        id(value): value.shape[1]
        for name, value in seen.values.items()
        if getattr(value, "ndim", 0) > 2 and documented_shape(seen.target, seen.method, name)[1:2] == ["N"]
    }
    sizes |= {"N": max(counts.values())} if counts else {}
    return lambda tensor: _growing_with(image, tensor, id(tensor) in counts), sizes


def _leading_image(seen: Seen) -> Tensor | None:
    for name, value in seen.values.items():
        shape = documented_shape(seen.target, seen.method, name)
        for tensor in flat_tensors(value):
            if shape[-2:] == ["H", "W"] if shape else tensor.dim() > 3:
                return tensor if tensor.dim() > 1 else None
    return None


def _as_rows(seen: Seen) -> tuple[_Write, dict[str, int]] | None:
    """Write the first axis of the first tensor as N, also in all tensors that share it."""
    given = [value for _, values in (*seen.earlier, (None, seen.values)) for value in values.values()]
    rows = next((len(tensor) for tensor in flat_tensors(given) if tensor.dim()), 0)

    def write(tensor: Tensor) -> str:
        grows = tensor.shape[:1] == (rows,) and any(tensor is each for each in flat_tensors(given))
        return random_like(tensor, ["N", *map(str, tensor.shape[1:])]) if grows else tensor_source(tensor)

    return (write, {"N": rows}) if rows > 1 else None


def _growing_size(name: str, value: Any, sizes: dict[str, int]) -> str | None:
    """Write the size of an output in proportion to the image, or a large shape would write a few pixels."""

    def in_proportion(size: int, symbol: str) -> str:
        ratio = Fraction(size, sizes[symbol]).limit_denominator(8) or Fraction(1, 8)
        source = f"{symbol} * {ratio.numerator} // {ratio.denominator}"
        return source.replace(" * 1 ", " ").removesuffix(" // 1")

    items = list(value) if isinstance(value, tuple | list) else [value]
    if not items or not all(type(item) is int and item > 0 for item in items):
        return None
    is_the_images = items == [sizes["H"], sizes["W"]] and "kernel" not in name
    if not is_the_images and not _OUTPUT_SIZE.fullmatch(name):
        return None
    if type(value) is int:
        return in_proportion(value, "W" if "width" in name else "H")
    if len(items) < 2:
        return None
    grown = [*map(str, items[:-2]), in_proportion(items[-2], "H"), in_proportion(items[-1], "W")]
    return f"({', '.join(grown)})"


def _given(frame: FrameType, parameters: list[inspect.Parameter]) -> _Values:
    """Return the arguments of a call that has just begun, without those left at their defaults."""
    variables, given = frame.f_locals, dict[str, Any]()
    for parameter in parameters:
        if parameter.kind == parameter.VAR_POSITIONAL:
            given |= {f"*{index}": item for index, item in enumerate(variables.get(parameter.name, ()))}
        elif parameter.kind == parameter.VAR_KEYWORD:
            given |= variables.get(parameter.name, {})
        elif variables.get(parameter.name, parameter.default) is not parameter.default:
            given[parameter.name] = variables[parameter.name]
    return {name: map_tensors(value, Tensor.detach) for name, value in given.items()}


def _growing_with(image: Tensor, tensor: Tensor, has_count: bool) -> str:
    """Write a tensor in terms of B, H and W, so that masks, matrices and boxes grow with the image.

    With `has_count`, its second axis counts things such as boxes, and grows as N.
    """
    shape = [str(size) for size in tensor.shape]
    is_batched = image.dim() > 3 and tensor.dim() > 0 and tensor.shape[0] == image.shape[0]
    is_like_image = tensor.dim() >= image.dim() - 1 and tensor.shape[-2:] == image.shape[-2:]
    is_matrix = tensor.dim() < image.dim() and tensor.is_floating_point() and tensor.shape[-1:] <= (4,)
    if is_like_image and not is_matrix:
        shape[-2:] = "H", "W"
    elif tensor.dim() == 4 and tensor.shape[1:3] == image.shape[-2:]:
        shape[1:3] = "H", "W"
    if "H" in shape:
        return random_like(tensor, ["B", *shape[1:]] if is_batched else shape)
    if is_batched and has_count and tensor.dim() > 2:
        return f"{tensor_source(tensor[:1, :1])}.repeat({', '.join(['B', 'N'] + ['1'] * (tensor.dim() - 2))})"
    if is_batched:
        return f"{tensor_source(tensor[:1])}.repeat({', '.join(['B'] + ['1'] * (tensor.dim() - 1))})"
    return tensor_source(tensor)
