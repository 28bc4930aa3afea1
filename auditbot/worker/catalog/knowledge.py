"""What is written down about a library: values for parameter names, and recipes."""

import ast
import inspect
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from auditbot.config.schema import LibraryConfig, patterns_in
from auditbot.reading import read_yaml
from auditbot.records.cases import Op
from auditbot.worker.catalog.drafts import Arguments, CallDraft, called_parameters, parameters_of, substituted

_DATA = Path(__file__).parent / "data"
_MAX_NESTING = 5


class Knowledge:
    def __init__(self, library: str, config: LibraryConfig) -> None:
        names = (library.partition(".")[0], "any-library")
        files = [read_yaml(path) for name in names if (path := _DATA / f"{name}.yaml").exists()]
        tables = [{"arguments": config.arguments, "recipes": config.recipes}, *files]
        self._arguments = [pair for table in tables for pair in table.get("arguments", {}).items()]
        self._recipes = [pair for table in tables for pair in table.get("recipes", {}).items()]
        self._options = [pair for table in tables for pair in table.get("options", {}).items()]
        self._left_alone = [pattern for table in tables for pattern in table.get("left_alone", ())]
        # A library that is described says what its vague names stand for.
        self._is_described = len(files) > 1 or bool(config.arguments)
        self._vague = [pattern for table in tables for pattern in table.get("vague", ())]
        self.in_manual = [name for table in tables for name in table.get("in_manual", ())]
        self.users_recipes = {text for texts in config.recipes.values() for text in texts}

    def values_for(self, name: str) -> list[str]:
        """Return the expressions to try for a parameter or a class, the most specific table's first."""
        return list(dict.fromkeys(self._expanded(str(value)) for value in _listed(self._arguments, name)))

    def says_nothing_of(self, name: str) -> bool:
        """Tell whether a parameter's name leaves open what sort of tensor it takes."""
        is_vague = any(fnmatchcase(name, pattern) for pattern in self._vague) or not self.values_for(name)
        return is_vague and not self._is_described

    def options_for(self, name: str) -> list[str]:
        """Return the usual values of an option, for an op that documents none."""
        return _listed(self._options, name)

    def leaves_alone(self, name: str) -> bool:
        """Tell whether a flag is never flipped, or a method never called."""
        return any(fnmatchcase(name, pattern) for pattern in self._left_alone)

    def _expanded(self, expression: str, nesting: int = 0) -> str:
        """Write out each bare name that heads a table entry, such as `image`."""

        def first_value(name: str) -> str | None:
            for key, values in self._arguments:
                if key.partition(",")[0] == name and values and nesting < _MAX_NESTING:
                    return self._expanded(str(values[0]), nesting + 1)
            return None

        return substituted(expression, first_value)

    def recipes_for(self, op: Op, target: Any) -> dict[str, CallDraft | None]:
        """Return each recipe's text with its call, or None if it does not fit the installed version."""
        fitting = (texts for key, texts in self._recipes if any(map(op.matches, patterns_in(key))))
        return {
            text: _draft(ast.parse(self._expanded(text), mode="eval").body, op, target)
            for texts in fitting
            for text in texts
        }


def _listed(table: list[tuple[str, tuple[str, ...]]], name: str) -> list[str]:
    fitting = (values for key, values in table if any(fnmatchcase(name, p) for p in patterns_in(key)))
    return [value for values in fitting for value in values]


def _draft(node: ast.expr, op: Op, target: Any) -> CallDraft | None:
    """Read `op(...)` or `op.static_method(...)`, perhaps followed by `(...)` or `.method(...)`."""
    if not isinstance(node, ast.Call):
        return None
    method = node.func.attr if isinstance(node.func, ast.Attribute) else None
    callee = node.func.value if isinstance(node.func, ast.Attribute) else node.func
    match callee:
        case ast.Call(func=ast.Attribute(value=ast.Call() as built, attr="eval")):
            callee, in_eval_mode = built, True
        case _:
            in_eval_mode = False
    is_for_a_class = isinstance(callee, ast.Call) or method is not None
    if is_for_a_class != inspect.isclass(target) or (method and not hasattr(target, method)):
        return None
    factory = getattr(callee.func, "attr", None) if isinstance(callee, ast.Call) else None
    if factory and not hasattr(target, factory):
        return None
    constructor = _bound(callee, parameters_of(target, factory), op) if isinstance(callee, ast.Call) else None
    arguments = _bound(node, called_parameters(target, method), op)
    return CallDraft("recipe", constructor, method, arguments, in_eval_mode=in_eval_mode, factory=factory)


def _bound(call: ast.Call, parameters: list[inspect.Parameter], op: Op) -> Arguments:
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"*{index}" for index in range(len(call.args))]
    nodes = dict(zip(names, call.args, strict=False)) | {str(item.arg): item.value for item in call.keywords}
    return {name: substituted(ast.unparse(node), {"op": op.name}.get) for name, node in nodes.items()}
