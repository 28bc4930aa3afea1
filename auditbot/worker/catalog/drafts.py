"""A call in the making: the one form that recipes, examples and guesses all produce."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from auditbot.records.cases import Origin

# Batch, height, width, and the length of an axis that is no image's: points, patches, a line.
BASE_SIZES = {"B": 2, "H": 32, "W": 32, "N": 16}

# Parameter name: expression, in the signature's order. "*0", "*1"... are the items of *args.
Arguments = dict[str, str]


@dataclass(frozen=True)
class CallDraft:
    origin: Origin
    constructor: Arguments | None  # None for a function or a static method
    method: str | None  # None where the function, or the instance, is called itself
    arguments: Arguments
    sizes: dict[str, int] = field(default_factory=BASE_SIZES.copy)
    trusted: bool = True
    in_eval_mode: bool = False
    factory: str | None = None  # the static method that builds the instance, in place of the constructor
    # The methods that are called on the instance first, such as `update` before `compute`.
    earlier: tuple[tuple[str | None, Arguments], ...] = ()
    is_wild: bool = False  # see `Call.wild`

    def with_argument(self, method: str | None, name: str, source: str) -> "CallDraft":
        """Set one argument: the constructor's if `method` is "__init__", and otherwise the call's."""
        if method == "__init__":
            return replace(self, constructor=(self.constructor or {}) | {name: source})
        return replace(self, arguments=self.arguments | {name: source})


def parameters_of(target: Any, method: str | None = None) -> list[inspect.Parameter]:
    """Return what a caller passes to a function, a constructor, or a method of a class."""
    # An autograd function takes what `forward` does.
    if method == "apply" and hasattr(target, "setup_context"):
        return [parameter for parameter in parameters_of(target.forward) if parameter.name != "ctx"]
    function = getattr(target, method) if method else target.__init__ if inspect.isclass(target) else target
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
    has_self = inspect.isclass(target) and parameters and parameters[0].name == "self"
    return parameters[1:] if has_self else parameters


def called_parameters(target: Any, method: str | None) -> list[inspect.Parameter]:
    return parameters_of(target, method or entry_point(target))


def entry_point(target: Any) -> str | None:
    """Return the method that runs when an instance is called."""
    if not inspect.isclass(target):
        return None
    return "forward" if hasattr(target, "forward") else "__call__"


def written(arguments: Arguments, parameters: list[inspect.Parameter]) -> str:
    """Return an argument list: by position for the required leading parameters, then by keyword."""
    starred = [value for name, value in arguments.items() if name.startswith("*")]
    named = {name: value for name, value in arguments.items() if not name.startswith("*")}
    positional = []
    for parameter in parameters:
        is_needed = parameter.default is parameter.empty or parameter.kind == parameter.POSITIONAL_ONLY
        is_positional = parameter.kind != parameter.KEYWORD_ONLY and (is_needed or starred)
        if parameter.name not in named or not is_positional:
            break
        positional.append(named.pop(parameter.name))
    return ", ".join([*positional, *starred, *(f"{name}={value}" for name, value in named.items())])


def substituted(source: str, replacement: Callable[[str], str | None]) -> str:
    """Return an expression with some of its bare names replaced by expressions."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            text = replacement(node.id)
            return node if text is None else ast.parse(text, mode="eval").body

    return ast.unparse(Substitute().visit(ast.parse(source.strip(), mode="eval")))
