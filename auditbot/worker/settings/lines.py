"""Finds the expressions that a case moves to the device, and writes the case again with them changed."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace
from torch import Tensor, nn

from auditbot.records.cases import Case
from auditbot.worker.bench import CPU
from auditbot.worker.catalog.discovery import resolve
from auditbot.worker.catalog.roles import Role, role_of
from auditbot.worker.catalog.signatures import description

MOVE = ".to(device)"
_LEAST_IMAGE = 4  # pixels each way


@dataclass(frozen=True, eq=False)
class Moved:
    """An expression that a case moves to the device."""

    name: str  # of the variable that holds it
    source: str
    tensor: Tensor | None  # None for a module
    parameter: str  # that takes it: the variable's own, or that of a constructor
    role: Role | None

    @property
    def is_float(self) -> bool:
        return self.tensor is not None and self.tensor.is_floating_point()

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.tensor is None else tuple(self.tensor.shape)


# Gives new source for a moved expression, or for what follows it. None changes nothing.
Change = Callable[[Moved], str | None]


@dataclass(frozen=True)
class Lines:
    """A case, split at the expressions that it moves."""

    case: Case
    moved: tuple[Moved, ...]
    places: tuple[tuple[int, int], ...]  # where each expression ends in the setup
    values: tuple[str, ...]  # the source of each, which a special input replaces
    scene: str = ""  # lines that those values need before them
    name: str = ""  # of the input; the call's own has none
    in_words: str = ""  # what that input is, where its name does not say enough

    @classmethod
    def of(cls, case: Case) -> "Lines":
        moved, places = _evaluated(case.imports, case.setup, case.op, case.form.method)
        return cls(case, moved, places, tuple(each.source for each in moved))

    @property
    def main(self) -> Moved | None:
        """The first floating tensor of the greatest rank: the image, if there is one."""
        return max((each for each in self.moved if each.is_float), key=lambda m: len(m.shape), default=None)

    @property
    def image(self) -> Moved | None:
        """The main tensor, if it is an image or a volume, and nothing that has another role."""
        main = max(
            (m for m in self.moved if m.is_float and not m.role), key=lambda m: len(m.shape), default=None
        )
        return main if main and len(main.shape) > 2 and min(main.shape[-2:]) >= _LEAST_IMAGE else None

    @property
    def is_geometry(self) -> bool:
        """Tell whether the call takes coordinates or matrices and no image, and so gives those too."""
        return not self.image and any(m.role and m.role.geometry for m in self.moved)

    @property
    def side_arguments(self) -> list[Moved]:
        """The call's tensors, without the one on which the op works."""
        return [
            m
            for m in self.moved
            if m.tensor is not None and m.name not in ("module", self.case.form.main_input)
        ]

    def is_like_main(self, moved: Moved) -> bool:
        return self.main is not None and moved.is_float and moved.shape == self.main.shape

    def with_values(self, edit: Change) -> "Lines":
        now = (dataclasses.replace(m, source=v) for m, v in zip(self.moved, self.values, strict=True))
        return dataclasses.replace(self, values=tuple(edit(moved) or moved.source for moved in now))

    def written(self, suffix: Change = lambda _: None, *, move: Change = lambda _: MOVE) -> Case:
        """Return the case, with `suffix` after each move."""
        endings = tuple(f"{move(moved) or ''}{suffix(moved) or ''}" for moved in self.moved)
        values = tuple(None if m.tensor is None else v for m, v in zip(self.moved, self.values, strict=True))
        setup = _rewritten(self.case.setup, self.places, values, endings)
        return replace(self.case, setup=f"{self.scene}\n{setup}".lstrip())


@functools.lru_cache(maxsize=4)  # All settings of a call ask in a row.
def _evaluated(
    imports: str, setup: str, op: str, method: str | None
) -> tuple[tuple[Moved, ...], tuple[tuple[int, int], ...]]:
    variables: dict[str, object] = {"device": CPU}
    exec(imports, variables)
    moved, places = [], []
    tree = ast.parse(setup)
    parameters = _parameters_by_argument(tree, variables)
    for name, node in _moves(tree):
        source = ast.unparse(node)
        value = eval(source, variables) if "torch." in source and name != "" else None
        if isinstance(value, Tensor | nn.Module | None):
            tensor, parameter = value if isinstance(value, Tensor) else None, parameters.get(node, name)
            role = None
            if tensor is not None and tensor.is_floating_point():
                said = description(resolve(op), method, parameter)
                role = role_of(parameter.removesuffix("_in"), tuple(tensor.shape), said)
            moved.append(Moved(name or "module", source, tensor, parameter, role))
            places.append((node.end_lineno or 0, node.end_col_offset or 0))
    return tuple(moved), tuple(places)


def _parameters_by_argument(tree: ast.Module, variables: dict[str, object]) -> dict[ast.expr | None, str]:
    """Name the parameter of each moved expression that goes straight into a call, as into a constructor."""
    found: dict[ast.expr | None, str] = {}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        found |= {_moved_by(keyword.value): keyword.arg or "" for keyword in call.keywords}
        if any(map(_moved_by, call.args)) and "(" not in (callee := ast.unparse(call.func)):
            with suppress(NameError, ValueError):  # It is a variable of the case, or has no signature.
                names = inspect.signature(eval(callee, variables)).parameters
                found |= dict(zip(map(_moved_by, call.args), names, strict=False))
    return found


@functools.lru_cache(maxsize=64)
def _rewritten(
    setup: str, places: tuple[tuple[int, int], ...], values: tuple[str | None, ...], endings: tuple[str, ...]
) -> str:
    """A value of None keeps the expression, in which there may be other moves."""
    by_place = dict(zip(places, zip(values, endings, strict=True), strict=True))

    class Rewrite(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            inner = _moved_by(node)
            found = inner and by_place.get((inner.end_lineno or 0, inner.end_col_offset or 0))
            if not inner or not found:
                return self.generic_visit(node)
            value, ending = found
            return ast.parse(f"({value or ast.unparse(self.visit(inner))}){ending}", mode="eval").body

    return ast.unparse(Rewrite().visit(ast.parse(setup)))


def _moved_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=inner, attr="to"), args=[ast.Name(id="device")]):
            return inner
    return None


def _moves(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    """Yield each moved expression with its variable. The case's module has none, so it is never built."""
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
            for node in ast.walk(statement.value):
                if inner := _moved_by(node):
                    yield "" if name == "module" and node is statement.value else name, inner
