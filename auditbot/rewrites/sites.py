"""An aten call together with the source expression that makes it: what a pattern looks at."""

import ast
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from auditbot.records.explanations import Edit

_MODULES = ("torch", "torch.linalg")


@dataclass
class Site:
    kernel: str  # "sum", without namespace or overload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: BaseException | None  # what the call raised
    node: ast.Call
    function: ast.AST  # the definition that holds the node
    frame: FrameType
    inlined: list[ast.stmt] = field(default_factory=list)
    preamble: str | None = None  # a statement that the replacement needs before it
    elsewhere: list[Edit] = field(default_factory=list)  # of other calls, which need the same change

    def value_of(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self.frame.f_globals, dict(self.frame.f_locals))

    def operands(self, call: ast.Call) -> list[ast.expr]:
        """Return `x` and then the arguments, for `x.f(...)` as for `torch.f(x, ...)`."""
        if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in _MODULES:
            return [call.func.value, *call.args]
        return list(call.args)

    def expanded(self, node: ast.expr) -> ast.expr:
        """Return the expression behind a name, if the statement just before made it for this one use."""
        statement = self.inlined[-1] if self.inlined else _statement_holding(self.node, self.function)
        before = _statement_before(statement, self.function)
        if not (isinstance(node, ast.Name) and isinstance(before, ast.Assign) and _assigns(before, node.id)):
            return node
        later = (name for name in ast.walk(self.function) if isinstance(name, ast.Name) and name is not node)
        is_read_later = any(name.id == node.id and name.lineno > (before.end_lineno or 0) for name in later)
        if is_read_later and not _assigns(statement, node.id):
            return node
        self.inlined.append(before)
        return before.value

    def edits(self, replacement: str) -> list[Edit]:
        """Return the edits that put an expression in the node's place, and drop the statements it inlined."""
        dropped = [Edit(done.lineno, 0, (done.end_lineno or 0) + 1, 0, "") for done in self.inlined]
        if self.preamble:
            statement = _statement_holding(self.node, self.function)
            line, column = statement.lineno, statement.col_offset
            dropped.append(Edit(line, column, line, column, f"{self.preamble}\n{' ' * column}"))
        return [*dropped, *self.elsewhere, edit_of(self.node, replacement)]


# A pattern takes a site, and yields a summary and a replacement expression for each rewrite that fits.
Pattern = Callable[[Site], Iterator[tuple[str, str]]]


def edit_of(node: ast.expr, text: str) -> Edit:
    return Edit(node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0, text)


def atom(node: ast.expr) -> str:
    """Return an expression's source in a form that a method call can follow."""
    source = ast.unparse(node)
    return source if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else f"({source})"


def running_call(frame: FrameType, function: ast.AST) -> ast.Call | None:
    """Return the call expression that a frame is in the middle of."""
    _, end_line, _, end_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    return next((c for c in calls if (c.end_lineno, c.end_col_offset) == (end_line, end_column)), None)


def _blocks(function: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(function):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list):
                yield block


def _statement_holding(node: ast.AST, function: ast.AST) -> ast.stmt:
    statements = (statement for block in _blocks(function) for statement in block)
    return [statement for statement in statements if node in ast.walk(statement)][-1]


def _statement_before(statement: ast.stmt, function: ast.AST) -> ast.stmt | None:
    pairs = (pair for block in _blocks(function) for pair in itertools.pairwise(block))
    return next((before for before, after in pairs if after is statement), None)


def _assigns(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [name]
