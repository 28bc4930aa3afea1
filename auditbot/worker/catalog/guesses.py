"""Guesses calls from parameter names, annotations and documented shapes."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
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
        is_built = inspect.isclass(self.target) and not self._is_static(method)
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
        if draft.constructor is not None:
            for name, choice in self._options(parameters_of(self.target), draft.constructor, "__init__"):
                constructor = draft.constructor | {name: choice.source}
                yield replace(draft, constructor=constructor, trusted=draft.trusted and choice.trusted)
        parameters = called_parameters(self.target, draft.method)
        for name, choice in self._options(parameters, draft.arguments, draft.method):
            arguments = draft.arguments | {name: choice.source}
            yield replace(draft, arguments=arguments, trusted=draft.trusted and choice.trusted)

    def _options(
        self, parameters: list[inspect.Parameter], given: Arguments, method: str | None
    ) -> Iterator[tuple[str, _Choice]]:
        for parameter in parameters:
            if parameter.name not in given and parameter.default is None:
                known = [choice for choice in self._choices(parameter, method) if choice.trusted]
                if known and (self.knowledge.values_for(parameter.name) or self._shape(parameter, method)):
                    yield parameter.name, known[0]
            current = given.get(parameter.name, repr(parameter.default))
            if "Tensor" in map(type_name, annotated_types(parameter)) and _is_numeric(current):
                yield parameter.name, _Choice(f"torch.tensor({current})")

    def options(self, draft: CallDraft) -> Iterator[list[CallDraft]]:
        """Yield a working call with one other value of an option. Each list holds tries at the same thing."""
        option = replace(draft, origin="option")
        if draft.constructor is not None and not draft.factory:
            for name, values in self._other_values(parameters_of(self.target), draft.constructor, "__init__"):
                yield [replace(option, constructor=draft.constructor | {name: value}) for value in values]
        parameters = called_parameters(self.target, draft.method)
        for name, values in self._other_values(parameters, draft.arguments, draft.method):
            yield [replace(option, arguments=draft.arguments | {name: value}) for value in values]

    def _other_values(
        self, parameters: list[inspect.Parameter], given: Arguments, method: str | None
    ) -> Iterator[tuple[str, list[str]]]:
        for parameter in parameters:
            name, default = parameter.name, parameter.default
            current = given.get(
                name,
                dotted(type(default)) + f".{default.name}" if isinstance(default, Enum) else repr(default),
            )
            if self.knowledge.leaves_alone(name):
                continue
            types = set(map(type_name, annotated_types(parameter)))
            if current in ("True", "False"):
                yield name, [repr(current == "False")]
            elif current == "None" and "bool" in types:
                yield from ((name, [value]) for value in ("True", "False"))
            elif "Tensor" in types and "torch." not in current:
                tensors = [c.source for c in self._choices(parameter, method, tensors_only=True) if c.trusted]
                yield name, tensors
            else:
                others = [
                    value
                    for value in self._named_values(parameter, method, current)
                    if value.lower() != current.lower()
                ]
                yield from ((name, [value]) for value in others)

    def _named_values(self, parameter: inspect.Parameter, method: str | None, current: str) -> list[str]:
        """Return the values that an option's annotation, documentation, code or name suggests."""
        is_text = current.startswith("'") or (
            current == "None" and "str" in map(type_name, annotated_types(parameter))
        )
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
        is_own = (
            inspect.isclass(found) and found.__module__.split(".")[0] == self.target.__module__.split(".")[0]
        )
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

    def _is_static(self, method: str | None) -> bool:
        return isinstance(inspect.getattr_static(self.target, method or "", None), staticmethod | classmethod)

    def _shape(self, parameter: inspect.Parameter, method: str | None) -> list[str]:
        return documented_shape(self.target, method, parameter.name)

    def _choices(
        self, parameter: inspect.Parameter, method: str | None, *, tensors_only: bool = False
    ) -> list[_Choice]:
        shape = self._shape(parameter, method)
        named = self.knowledge.values_for(parameter.name)
        typed = [source for member in annotated_types(parameter) for source in self._for_type(member)]
        typed = [] if tensors_only else typed  # For an optional tensor, any shape is too wild a guess.
        documented = [_random_of(shape)] if shape else []
        fallback = [] if typed or named or tensors_only else self.knowledge.values_for("Tensor")
        is_needed_text = parameter.default is parameter.empty and "str" in map(
            type_name, annotated_types(parameter)
        )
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
                choices.append(
                    _Choice(
                        source,
                        is_documented,
                        is_vague and isinstance(value, Tensor) and value.is_floating_point(),
                    )
                )
        return sorted(choices, key=lambda choice: not choice.trusted)[:_MAX_CHOICES]

    def _for_type(self, member: ast.expr) -> list[str]:
        if isinstance(member, ast.Subscript) and type_name(member) == "Literal":
            return [ast.unparse(getattr(member.slice, "elts", [member.slice])[0])]
        spelled = ast.unparse(member).lower().replace("typing.", "").replace("torch.", "")
        known = self.knowledge.values_for(spelled.replace(", ", ";")) or self.knowledge.values_for(
            type_name(member)
        )
        return known or self._instances(member)


def required(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    needed = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    # A `forward(*inputs)` wants at least one.
    return needed or [p for p in parameters[:1] if p.kind == p.VAR_POSITIONAL and p.name != "args"]


def _named(parameters: list[inspect.Parameter], sources: list[str]) -> Arguments:
    names = (
        "*0" if parameter.kind == parameter.VAR_POSITIONAL else parameter.name for parameter in parameters
    )
    return dict(zip(names, sources, strict=True))


def _combinations(choices: list[list[_Choice]]) -> Iterator[list[_Choice]]:
    """Yield first each parameter's n-th choice together, since arguments often must match."""
    if not all(choices):
        return
    in_step = [tuple(min(n, len(options) - 1) for options in choices) for n in range(_MAX_CHOICES)]
    every = itertools.islice(
        itertools.product(*(range(len(options)) for options in choices)), _MAX_COMBINATIONS
    )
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
