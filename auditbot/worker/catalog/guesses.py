"""Guesses calls from parameter names, annotations and documented shapes."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from auditbot.worker.catalog.drafts import BASE_SIZES, Arguments, CallDraft, called_parameters, parameters_of
from auditbot.worker.catalog.knowledge import Knowledge
from auditbot.worker.catalog.scripts import Scripts
from auditbot.worker.catalog.signatures import accepts, annotated_types, documented_shape, fits, type_name
from auditbot.worker.core.bench import CASE_ERRORS

# Some networks need more than 32 pixels to get through their strides, or take one image at a time.
_LARGER = BASE_SIZES | {"B": 1, "H": 96, "W": 96}
_SYMBOL_SIZES = {"B": "B", "*": "B", "...": "B", "H": "H", "W": "W", "N": "N", "M": "N", "C": "3", "D": "4"}
_MAX_CHOICES = 4
_MAX_COMBINATIONS = 5000


@dataclass(frozen=True)
class _Choice:
    source: str
    trusted: bool = True


@dataclass(frozen=True)
class Guesser:
    target: Any
    knowledge: Knowledge
    scripts: Scripts

    def drafts(self, method: str | None, known_constructor: Arguments | None) -> Iterator[CallDraft]:
        """Yield calls, likeliest first."""
        is_built = inspect.isclass(self.target) and not self._is_static(method)
        built = _required(parameters_of(self.target)) if is_built and known_constructor is None else []
        called = _required(called_parameters(self.target, method))
        choices = [self._choices(p, "__init__") for p in built] + [self._choices(p, method) for p in called]
        for index, picked in enumerate(_combinations(choices)):
            sources = [choice.source for choice in picked]
            constructor = known_constructor or _named(built, sources[: len(built)])
            arguments = _named(called, sources[len(built) :])
            trusted = all(choice.trusted for choice in picked)
            draft = CallDraft("guess", constructor if is_built else None, method, arguments, trusted=trusted)
            yield draft
            if index < 2 and inspect.isclass(self.target):
                yield replace(draft, sizes=_LARGER)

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

    def _is_static(self, method: str | None) -> bool:
        return isinstance(inspect.getattr_static(self.target, method or "", None), staticmethod | classmethod)

    def _shape(self, parameter: inspect.Parameter, method: str | None) -> list[str]:
        return documented_shape(self.target, method, parameter.name)

    def _choices(self, parameter: inspect.Parameter, method: str | None) -> list[_Choice]:
        shape = self._shape(parameter, method)
        named = self.knowledge.values_for(parameter.name)
        typed = [source for member in annotated_types(parameter) for source in self._for_type(member)]
        documented = [_random_of(shape)] if shape else []
        fallback = [] if typed or named else self.knowledge.values_for("Tensor")
        choices = []
        for source in dict.fromkeys([*named, *documented, *typed, *fallback]):
            try:
                value = self.scripts.evaluate(source, BASE_SIZES)
            except CASE_ERRORS:
                continue
            if accepts(parameter, value):
                is_documented = not isinstance(value, Tensor) or not shape or fits(tuple(value.shape), shape)
                choices.append(_Choice(source, is_documented))
        return sorted(choices, key=lambda choice: not choice.trusted)[:_MAX_CHOICES]

    def _for_type(self, member: ast.expr) -> list[str]:
        if isinstance(member, ast.Subscript) and type_name(member) == "Literal":
            return [ast.unparse(getattr(member.slice, "elts", [member.slice])[0])]
        spelled = ast.unparse(member).lower().replace("typing.", "").replace("torch.", "")
        return self.knowledge.values_for(spelled.replace(", ", ";")) or self.knowledge.values_for(
            type_name(member)
        )


def _required(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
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
