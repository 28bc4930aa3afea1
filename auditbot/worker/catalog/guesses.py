"""Guesses calls from parameter names, annotations and documented shapes, and mends them as errors ask."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from auditbot.worker.bench import CASE_ERRORS
from auditbot.worker.catalog.drafts import BASE_SIZES, Arguments, CallDraft, called_parameters, parameters_of
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.signatures import (
    accepts,
    annotated_types,
    compared_with,
    description,
    documented_shape,
    fits,
    package_of,
    takes,
    type_name,
)
from auditbot.worker.literals import Unwritable, dotted
from auditbot.worker.trace import WorkLimit

# Some networks need more than 32 pixels to get through their strides, or take one image at a time.
_LARGER = BASE_SIZES | {"B": 1, "H": 96, "W": 96}
_SYMBOL_SIZES = {"B": "B", "*": "B", "...": "B", "H": "H", "W": "W", "N": "N", "M": "N", "C": "3", "D": "4"}
_MAX_CHOICES = 4
_MAX_WORDS = 6  # of one option's documentation; not every quoted word there is a value
_MAX_DEPTH = 2
_ARGUMENT_GB = 0.02  # An argument may be a model, but not a large one.
_MAX_COMBINATIONS = 5000

# What an error may ask for
_LEAST_SIZE = re.compile(
    r"(?i)(?:at least|larger than|greater than|bigger than|minimum\D{0,20}|>=?) ?\(?(\d{2,3})(?!\d)"
)
_RANK = re.compile(r"(?i)\b([1-5])[- ]?(spatial )?(?:d\b|dim)|(?:rank|ndim|unpack)\D{0,14}([1-5])\b")
_CHANNELS = re.compile(r"to have (\d{1,4}) channels|normalized_shape=\[(\d{1,4})\]")
_TRAILING = re.compile(r"(?:\b[BN]|\.\.\.)((?:x\d{1,2})+)\b")  # as in "a Bx3x3 tensor"
_QUOTED = re.compile(r"""[`'"]([A-Za-z][\w-]{1,30})[`'"]""")
_SHAPES = {1: "N", 2: "N, 32", 3: "B, N, 32", 4: "B, 3, H, W", 5: "B, 1, 16, H, W"}
_MANY_CHANNELS = "64"  # Groups and attention heads divide it.


@dataclass(frozen=True)
class _Choice:
    source: str
    trusted: bool = True
    is_wild: bool = False  # a tensor that neither its name nor its description says anything about


@dataclass(frozen=True)
class Guesser:
    target: Any
    knowledge: Knowledge
    scripts: Scripts
    depth: int = 0  # of an argument that is built for another call

    def drafts(self, method: str | None, known_constructor: Arguments | None) -> Iterator[CallDraft]:
        """Yield calls, likeliest first."""
        definition = inspect.getattr_static(self.target, method or "", None)
        is_built = inspect.isclass(self.target) and not isinstance(definition, staticmethod | classmethod)
        built = required(parameters_of(self.target)) if is_built and known_constructor is None else []
        called = required(called_parameters(self.target, method))
        choices = [self._choices(p, "__init__") for p in built] + [self._choices(p, method) for p in called]
        for index, picked in enumerate(_combinations(choices)):
            sources = [choice.source for choice in picked]
            constructor = known_constructor or _named(built, sources[: len(built)])
            arguments = _named(called, sources[len(built) :])
            trusted = all(choice.trusted for choice in picked)
            draft = CallDraft("guess", constructor if is_built else None, method, arguments, trusted=trusted)
            draft = replace(draft, is_wild=any(choice.is_wild for choice in picked))
            yield draft
            if index < 2 and inspect.isclass(self.target):
                yield replace(draft, sizes=_LARGER)

    def without_a_guess(self) -> list[str]:
        """Return the required parameters, of a function or a constructor, for which nothing can be tried."""
        method = "__init__" if inspect.isclass(self.target) else None
        return [p.name for p in required(parameters_of(self.target)) if not self._choices(p, method)]

    def variants(self, draft: CallDraft) -> Iterator[CallDraft]:
        """Yield a working call with one optional argument added, or one number made a tensor."""
        for parameter, method, given in self._parameters(draft):
            name = parameter.name
            if name not in given and parameter.default is None:
                known = [choice.source for choice in self._choices(parameter, method) if choice.trusted]
                if known and (self.knowledge.values_for(name) or documented_shape(self.target, method, name)):
                    yield draft.with_argument(method, name, known[0])
            current = given.get(name, repr(parameter.default))
            if takes(parameter, "Tensor") and _is_numeric(current):
                yield draft.with_argument(method, name, f"torch.tensor({current})")

    def options(self, draft: CallDraft) -> Iterator[list[CallDraft]]:
        """Yield a working call with one other value of an option. Each list holds tries at the same thing."""
        option = replace(draft, origin="option")
        for parameter, method, given in self._parameters(draft):
            if self.knowledge.leaves_alone(parameter.name) or (draft.factory and method == "__init__"):
                continue
            for values in self._other_values(parameter, method, given):
                yield [option.with_argument(method, parameter.name, value) for value in values]

    def _parameters(self, draft: CallDraft) -> Iterator[tuple[Parameter, str | None, Arguments]]:
        """Yield those of the constructor and of the call, each with its method and that one's arguments."""
        if draft.constructor is not None:
            yield from ((p, "__init__", draft.constructor) for p in parameters_of(self.target))
        yield from ((p, draft.method, draft.arguments) for p in called_parameters(self.target, draft.method))

    def _other_values(self, parameter: Parameter, method: str | None, given: Arguments) -> list[list[str]]:
        default = parameter.default
        shown = f"{dotted(type(default))}.{default.name}" if isinstance(default, Enum) else repr(default)
        current = given.get(parameter.name, shown)
        if current in ("True", "False"):
            return [[repr(current == "False")]]
        if current == "None" and takes(parameter, "bool"):
            return [["True"], ["False"]]
        if takes(parameter, "Tensor") and "torch." not in current:
            return [[c.source for c in self._choices(parameter, method, tensors_only=True) if c.trusted]]
        named = self._named_values(parameter, method, current)
        return [[value] for value in named if value.lower() != current.lower()]

    def _named_values(self, parameter: Parameter, method: str | None, current: str) -> list[str]:
        """Return the values that an option's annotation, documentation, code or name suggests."""
        is_text = current.startswith("'") or (current == "None" and takes(parameter, "str"))
        values: list[str] = []
        for member in annotated_types(parameter):
            if isinstance(member, ast.Subscript) and type_name(member) == "Literal":
                values += map(ast.unparse, getattr(member.slice, "elts", [member.slice]))
            elif (cls := self._class_named(member)) and issubclass(cls, Enum):
                values += [repr(item.name) if is_text else f"{dotted(cls)}.{item.name}" for item in cls]
        if values or not is_text:
            return values
        words = re.findall(r"""[`'"]([\w-]{2,30})[`'"]""", description(self.target, method, parameter.name))
        if len(set(words)) < 2:
            words = compared_with(self.target, parameter.name) or self.knowledge.options_for(parameter.name)
        return [repr(word) for word in dict.fromkeys(words)][:_MAX_WORDS]

    def _class_named(self, member: ast.expr) -> type | None:
        """Return the library's own class that an annotation names."""
        modules = (sys.modules[base.__module__] for base in getattr(self.target, "__mro__", [self.target]))
        found = next(filter(None, (vars(module).get(type_name(member)) for module in modules)), None)
        is_own = inspect.isclass(found) and package_of(found) == package_of(self.target)
        return found if is_own else None

    def _instances(self, member: ast.expr) -> list[str]:
        """Guess how to build an argument whose annotation is one of the library's classes."""
        cls = self._class_named(member)
        if cls is None or self.depth >= _MAX_DEPTH or (issubclass(cls, nn.Module) and self.depth):
            return []
        if issubclass(cls, Enum):
            return [f"{dotted(cls)}.{item.name}" for item in cls][:1]
        inner, needed = replace(self, target=cls, depth=self.depth + 1), required(parameters_of(cls))
        picks = _combinations([inner._choices(parameter, "__init__") for parameter in needed])
        with suppress(Unwritable):
            return [
                f"{dotted(cls)}({', '.join(c.source for c in picked)})"
                for picked in itertools.islice(picks, _MAX_CHOICES)
            ]
        return []

    def _choices(
        self, parameter: Parameter, method: str | None, *, tensors_only: bool = False
    ) -> list[_Choice]:
        shape = documented_shape(self.target, method, parameter.name)
        named = self.knowledge.values_for(parameter.name)
        typed = [source for member in annotated_types(parameter) for source in self._for_type(member)]
        typed = [] if tensors_only else typed  # For an optional tensor, any shape is too wild a guess.
        documented = [_random_of(shape)] if shape else []
        fallback = [] if typed or named or tensors_only else self.knowledge.values_for("Tensor")
        is_needed_text = parameter.default is parameter.empty and takes(parameter, "str")
        # With no known word, any will do: the error that it raises often lists them.
        words = self._named_values(parameter, method, "''") or ["'?'"] if is_needed_text else []
        is_vague = not shape and self.knowledge.says_nothing_of(parameter.name)
        choices = []
        for source in dict.fromkeys([*words[:2], *named, *documented, *typed, *fallback]):
            try:
                with WorkLimit(_ARGUMENT_GB):
                    value = self.scripts.evaluate(source, BASE_SIZES)
            except CASE_ERRORS:
                continue
            if accepts(parameter, value) and (isinstance(value, Tensor) or not tensors_only):
                is_documented = not isinstance(value, Tensor) or not shape or fits(tuple(value.shape), shape)
                is_wild = is_vague and isinstance(value, Tensor) and value.is_floating_point()
                choices.append(_Choice(source, is_documented, is_wild))
        return sorted(choices, key=lambda choice: not choice.trusted)[:_MAX_CHOICES]

    def _for_type(self, member: ast.expr) -> list[str]:
        if isinstance(member, ast.Subscript) and type_name(member) == "Literal":
            return [ast.unparse(getattr(member.slice, "elts", [member.slice])[0])]
        spelled = ast.unparse(member).lower().replace("typing.", "").replace("torch.", "")
        known = self.knowledge.values_for(spelled.replace(", ", ";"))
        return known or self.knowledge.values_for(type_name(member)) or self._instances(member)


def required(parameters: list[Parameter]) -> list[Parameter]:
    needed = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    # A `forward(*inputs)` wants at least one.
    return needed or [p for p in parameters[:1] if p.kind == p.VAR_POSITIONAL and p.name != "args"]


def _named(parameters: list[Parameter], sources: list[str]) -> Arguments:
    names = ("*0" if p.kind == p.VAR_POSITIONAL else p.name for p in parameters)
    return dict(zip(names, sources, strict=True))


def _combinations(choices: list[list[_Choice]]) -> Iterator[list[_Choice]]:
    """Yield first each parameter's n-th choice together, since arguments often must match."""
    if not all(choices):
        return
    in_step = [tuple(min(n, len(options) - 1) for options in choices) for n in range(_MAX_CHOICES)]
    product = itertools.product(*(range(len(options)) for options in choices))
    every = itertools.islice(product, _MAX_COMBINATIONS)
    picks = [
        [options[i] for options, i in zip(choices, pick, strict=True)]
        for pick in dict.fromkeys([*in_step, *sorted(every, key=sum)])
    ]
    yield from sorted(picks, key=lambda picked: not all(choice.trusted for choice in picked))


def _random_of(shape: list[str]) -> str:
    sizes = [size if size.isdigit() else _SYMBOL_SIZES.get(size[0].upper(), "3") for size in shape]
    if shape[0] == "N" and "H" in shape:  # Here N is the batch.
        sizes[0] = "B"
    return f"torch.rand({', '.join(sizes)})"


def _is_numeric(source: str) -> bool:
    try:
        value = ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return False
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(type(item) in (int, float) for item in items)


def mends(draft: CallDraft, error: str, target: Any) -> Iterator[CallDraft]:
    """Change a guess as its error asks: for a least size, a rank, a number of channels, or a named choice."""
    yield from _other_sizes(draft, error)
    for word in list(dict.fromkeys(_QUOTED.findall(error)))[:_MAX_CHOICES]:
        yield from _with_choice(draft, repr(word))
    if "None" in error:  # An argument that is optional only by its signature.
        for name in _optional_counts(called_parameters(target, draft.method)):
            yield replace(draft, arguments={name: "0"} | draft.arguments)
        for name in _optional_counts(parameters_of(target)) if draft.constructor else ():
            yield replace(draft, constructor={name: "1"} | (draft.constructor or {}))
    if draft.is_wild:  # An image stood in for what may be a sequence, or a batch of embeddings.
        yield from (_with_shapes(draft, _SHAPES[rank]) for rank in (3, 2))


def _optional_counts(parameters: list[Parameter]) -> list[str]:
    return [p.name for p in parameters if p.default is None and takes(p, "int")]


def _other_sizes(draft: CallDraft, error: str) -> Iterator[CallDraft]:
    for size in map(int, _LEAST_SIZE.findall(error)):
        if size >= draft.sizes["H"]:
            yield replace(draft, sizes=BASE_SIZES | {"B": 1, "H": size + 1, "W": size + 1})
    for counted, spatial, named in dict.fromkeys(_RANK.findall(error)):
        if shape := _SHAPES.get(int(counted or named) + 2 * bool(spatial)):
            yield _with_shapes(draft, shape)
    for sizes in _TRAILING.findall(error):
        yield _with_shapes(draft, "N" + sizes.replace("x", ", "))
    for channels, features in _CHANNELS.findall(error):
        yield _with_shapes(draft, channels or features, axis=1 if channels else -1)
    if "divisible" in error or error.endswith("AssertionError:"):
        built = draft.constructor and {
            n: _MANY_CHANNELS if v == "3" else v for n, v in draft.constructor.items()
        }
        yield _with_shapes(replace(draft, constructor=built), _MANY_CHANNELS, axis=1)


def _with_shapes(draft: CallDraft, sizes: str, axis: int | None = None) -> CallDraft:
    """Give each random tensor this shape, or this size along one axis."""

    def reshaped(found: re.Match[str]) -> str:
        shape = found[0].split(", ")
        if axis is None:
            return sizes
        shape[min(axis, len(shape) - 1)] = sizes
        return ", ".join(shape)

    shapes = re.compile(r"(?<=torch\.rand\()[^()]+(?=\))")
    arguments = {name: shapes.sub(reshaped, text) for name, text in draft.arguments.items()}
    return replace(draft, arguments=arguments)


def _with_choice(draft: CallDraft, choice: str) -> Iterator[CallDraft]:
    for method, arguments in (("__init__", draft.constructor or {}), (draft.method, draft.arguments)):
        for name, source in arguments.items():
            if source.startswith("'") and source != choice:
                yield draft.with_argument(method, name, choice)
