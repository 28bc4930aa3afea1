"""Turns docstring examples into calls, by recording the arguments while they run."""

import doctest
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auditbot.protocol.library_source import watching_calls
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.catalog.drafts import (
    BASE_SIZES,
    Arguments,
    CallDraft,
    called_parameters,
    entry_point,
    parameters_of,
    written,
)
from auditbot.worker.catalog.signatures import documented_shape, public_methods
from auditbot.worker.literals import Unwritable, dotted, random_like, source_of, tensor_source
from auditbot.worker.tensors import flat_tensors, map_tensors
from auditbot.worker.trace import WorkLimit

_Values = dict[str, Any]
_EXAMPLE = "<example>"
_OUTPUT_SIZE = re.compile(
    r"d?size|(out|output|new|target|dst)_(size|shape)|(out_|output_|new_)?(height|width)"
)
_MAX_ELEMENTS, _ELEMENTS_A_CALL, _LARGE_WEIGHT = 2**22, 2**10, 2**14


def example_drafts(target: Any, bench: Bench) -> tuple[list[CallDraft], list[Arguments]]:
    """Return the calls that an op's examples make, and the arguments that they construct it with."""
    recorder = _ArgumentRecorder(target)
    methods = (
        [entry_point(target) or "", "__init__", *public_methods(target)] if inspect.isclass(target) else []
    )
    for documented in (target, *(getattr(target, name, None) for name in methods)):
        _run(statements_in(getattr(documented, "__doc__", None) or ""), target, recorder, bench)
    return recorder.drafts, recorder.constructors


def statements_in(docstring: str) -> list[str]:
    try:
        examples = doctest.DocTestParser().get_examples(docstring)
    except ValueError:  # Its indentation, or a directive, is wrong.
        return []
    return [example.source for example in examples if not example.options.get(doctest.SKIP)]


def _run(statements: list[str], target: Any, recorder: "_ArgumentRecorder", bench: Bench) -> None:
    if not statements:
        return
    library = target.__module__.partition(".")[0]
    usual = {"torch": torch, "nn": torch.nn, "np": np, library: sys.modules[library]}
    variables = usual | vars(sys.modules[target.__module__]) | {"__name__": "__main__"}
    torch.manual_seed(0)
    np.random.seed(0)
    with bench.on(CPU), _Shortcuts(recorder, bench.config.catalog.work_gb), watching_calls(recorder.on_event):
        for statement in statements:
            with suppress(*CASE_ERRORS):
                exec(compile(statement, _EXAMPLE, "exec"), variables)


class _Shortcuts(WorkLimit):
    """Only an example's arguments matter: long calls are cut off, and large weights stay empty."""

    def __init__(self, recorder: "_ArgumentRecorder", limit_gb: float) -> None:
        super().__init__(limit_gb)
        self._recorder = recorder

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sizes = [tensor.numel() for tensor in flat_tensors(args)]
        if self._recorder.recording:
            self._recorder.elements += _ELEMENTS_A_CALL + sum(sizes)
            if self._recorder.elements > _MAX_ELEMENTS:
                raise Refused
        elif sum(sizes) > _LARGE_WEIGHT and aten.short_name(op) in ("uniform_", "normal_"):
            self.work.add(args[0].nbytes)
            return args[0]
        return super().on_call(op, args, kwargs)


class _ArgumentRecorder:
    def __init__(self, target: Any) -> None:
        self._target = target
        self._method_by_code: dict[CodeType, str | None] = {}
        names = [*public_methods(target), entry_point(target)] if inspect.isclass(target) else [None]
        for name in names:
            function = inspect.unwrap(getattr(target, name) if name else target, stop=_is_copy)
            if hasattr(function, "__code__"):
                self._method_by_code[function.__code__] = None if name == entry_point(target) else name
        self._built: dict[int, tuple[Any, _Values]] = {}  # holds each object, so that its id stays its own
        self.recording: FrameType | None = None
        self.elements = 0  # that the call which is being recorded has read
        self.drafts: list[CallDraft] = []
        self.constructors: list[Arguments] = []

    def on_event(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if event == "return" and frame is self.recording:
            self.recording = None
        if event != "call" or not (code.co_name == "__init__" or code in self._method_by_code):
            return
        with suppress(Exception):  # An error that escaped from here would end the recording.
            if code.co_name == "__init__":
                self._on_construction(frame)
            elif not self.recording:  # What the op calls of itself is no example.
                self.recording, self.elements = frame, 0
                self._on_call(frame, self._method_by_code[code])

    def _on_construction(self, frame: FrameType) -> None:
        instance = frame.f_locals["self"]
        if id(instance) not in self._built:  # Later calls are those of its base classes.
            values = _given(frame, parameters_of(type(instance)))
            self._built[id(instance)] = instance, values
            if type(instance) is self._target:
                self.constructors.append(self._written(values, tensor_source))

    def _on_call(self, frame: FrameType, method: str | None) -> None:
        values = _given(frame, called_parameters(self._target, method))
        if method and not (frame.f_back and frame.f_back.f_code.co_filename == _EXAMPLE):
            return  # The class called it, as its constructor may.
        optional = {p.name for p in called_parameters(self._target, method) if p.default is None}
        if any(isinstance(values.get(name), dict) for name in optional):
            return  # It hands the op's own state back to it, which fits no other input.
        instance = frame.f_locals.get("self")
        if instance is not None and type(instance) is not self._target:
            return
        built_with = None if instance is None else self._built[id(instance)][1]

        def draft(write: Callable[[Tensor], str], sizes: dict[str, int]) -> CallDraft:
            constructor = None if built_with is None else self._written(built_with, write, sizes)
            return CallDraft(
                "example", constructor, method, self._written(values, write, sizes), BASE_SIZES | sizes
            )

        if (image := self._leading_image(values, method)) is not None:
            sizes = {
                "B": image.shape[0] if image.dim() > 3 else 1,
                "H": image.shape[-2],
                "W": image.shape[-1],
            }
            counts = {
                id(value): value.shape[1]
                for name, value in values.items()
                if getattr(value, "ndim", 0) > 2
                and documented_shape(self._target, method, name)[1:2] == ["N"]
            }
            sizes |= {"N": max(counts.values())} if counts else {}
            self.drafts.append(
                draft(lambda tensor: _growing_with(image, tensor, id(tensor) in counts), sizes)
            )
        self.drafts.append(draft(tensor_source, {}))

    def _leading_image(self, values: _Values, method: str | None) -> Tensor | None:
        for name, value in values.items():
            shape = documented_shape(self._target, method, name)
            for tensor in flat_tensors(value):
                if shape[-2:] == ["H", "W"] if shape else tensor.dim() > 3:
                    return tensor if tensor.dim() > 1 else None
        return None

    def _written(
        self, values: _Values, write: Callable[[Tensor], str], sizes: dict[str, int] | None = None
    ) -> Arguments:
        def of_object(value: Any) -> str:
            if isinstance(value, _Written):
                return value.text
            if id(value) not in self._built:
                raise Unwritable
            arguments = self._written(self._built[id(value)][1], write, sizes)
            return f"{dotted(type(value))}({written(arguments, parameters_of(type(value)))})"

        def one(name: str, value: Any) -> str:
            if sizes and (grown := _growing_size(name, value, sizes)):
                return grown
            return source_of(map_tensors(value, lambda tensor: _Written(write(tensor))), of_object)

        return {name: one(name, value) for name, value in values.items()}


def _growing_size(name: str, value: Any, sizes: dict[str, int]) -> str | None:
    """Write the size of an output in proportion to the image, or a large shape would write a few pixels."""

    def in_proportion(size: int, symbol: str) -> str:
        ratio = Fraction(size, sizes[symbol]).limit_denominator(8) or Fraction(1, 8)
        return f"{symbol} * {ratio.numerator} // {ratio.denominator}".replace(" * 1 ", " ").removesuffix(
            " // 1"
        )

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


def _is_copy(function: Any) -> bool:
    """Tell whether a function is a copy of the one that it claims to wrap, and so never calls it."""
    codes = [getattr(each, "__code__", None) for each in (function, function.__wrapped__)]
    return len({code and (code.co_filename, code.co_firstlineno) for code in codes}) == 1 and all(codes)


class _Written:
    def __init__(self, text: str) -> None:
        self.text = text


def _given(frame: FrameType, parameters: list[inspect.Parameter]) -> _Values:
    """Return the arguments of a call that has just begun, without those left at their defaults."""
    return {name: map_tensors(value, Tensor.detach) for name, value in _arguments(frame.f_locals, parameters)}


def _arguments(variables: Any, parameters: list[inspect.Parameter]) -> Iterator[tuple[str, Any]]:
    for parameter in parameters:
        value = variables.get(parameter.name, parameter.default)
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield from ((f"*{index}", item) for index, item in enumerate(variables.get(parameter.name, ())))
        elif parameter.kind == parameter.VAR_KEYWORD:
            yield from variables.get(parameter.name, {}).items()
        elif value is not parameter.default:
            yield parameter.name, value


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
