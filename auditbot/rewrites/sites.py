"""A library function at one moment of a call: its source, and what its names stand for.

Patterns and repairs look at a site, and propose edits of its function.
"""

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Self

from auditbot.protocol.library_source import syntax_tree
from auditbot.records.explanations import Edit
from auditbot.rewrites.safety import Scope

_MODULES = ("torch", "torch.linalg")
Atom = ast.Name | ast.Attribute | ast.Subscript | ast.Call  # A method call can follow these as they are.


@dataclass(eq=False)
class Site:
    code: CodeType
    global_names: dict[str, Any]
    variables: dict[str, Any]
    instruction: int = 0  # the offset of the bytecode that is running
    at_the_error: dict[str, Any] = field(default_factory=dict)  # the variables, if it ran until a later error

    # For a pattern: the aten call that `node` makes.
    kernel: str = ""  # "sum", without namespace or overload
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None  # what the call raised, if the device lacks its kernel

    # What a pattern's replacement needs besides.
    inlined: list[ast.stmt] = field(default_factory=list)  # statements to drop; see `expanded`
    preamble: str | None = None  # a statement to put before it

    @classmethod
    def of(cls, frame: FrameType, instruction: int | None = None, **call: Any) -> Self:
        at = frame.f_lasti if instruction is None else instruction
        return cls(frame.f_code, frame.f_globals, dict(frame.f_locals), at, **call)

    @functools.cached_property
    def function(self) -> ast.FunctionDef:
        """Return the definition. Raise LookupError for code that no `def` made."""
        return _definitions(self.code.co_filename)[self.code.co_firstlineno]

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope(self.function, self.global_names, self.code.co_filename)

    @property
    def line(self) -> int:
        return self._position[0] or self.code.co_firstlineno

    @property
    def _position(self) -> tuple[int | None, ...]:
        return next(itertools.islice(self.code.co_positions(), self.instruction // 2, None))

    @functools.cached_property
    def running(self) -> ast.Call | ast.BinOp:
        """Return the call or the arithmetic that the function is in the middle of, or raise LookupError."""
        line, end_line, column, end_column = self._position
        nodes = (node for node in self.nodes() if isinstance(node, ast.Call | ast.BinOp))
        ending_here = [node for node in nodes if end_of(node) == (end_line, end_column)]
        exact = [node for node in ending_here if (node.lineno, node.col_offset) == (line, column)]
        # Python gives a method call over several lines a later start than its node has.
        return (exact or [node for node in ending_here if isinstance(node, ast.Call)])[0]

    @property
    def node(self) -> ast.Call:
        """Return the running call, or raise LookupError."""
        if not isinstance(self.running, ast.Call):
            raise LookupError
        return self.running

    @property
    def statement(self) -> ast.stmt:
        """Return the innermost statement that holds the running call."""
        return [each for block in self._blocks() for each in block if self.node in ast.walk(each)][-1]

    def nodes(self) -> Iterator[ast.AST]:
        return (node for statement in self.function.body for node in ast.walk(statement))

    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes() if isinstance(node, ast.Call)]

    def value_of(self, node: ast.expr | str) -> Any:
        """Return None for an expression that has no value at this moment."""
        try:
            source = node if isinstance(node, str) else ast.unparse(node)
            return eval(source, self.global_names, self.variables)
        except Exception:
            return None

    def operands(self, call: ast.Call) -> list[ast.expr]:
        """Return `x` and then the arguments, for `x.f(...)` as for `torch.f(x, ...)`."""
        if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in _MODULES:
            return [call.func.value, *call.args]
        return list(call.args)

    def all_operands(self, call: ast.Call) -> list[ast.expr]:
        return [*self.operands(call), *(keyword.value for keyword in call.keywords)]

    def expanded(self, node: ast.expr) -> ast.expr:
        """Return the expression behind a name, if the statement just before made it for this one use."""
        statement = self.inlined[-1] if self.inlined else self.statement
        pairs = (pair for block in self._blocks() for pair in itertools.pairwise(block))
        earlier = next((first for first, second in pairs if second is statement), None)
        if not (isinstance(node, ast.Name) and isinstance(earlier, ast.Assign) and _assigns(earlier, node)):
            return node
        others = (name for name in self.nodes() if isinstance(name, ast.Name) and name is not node)
        is_read_later = any(name.id == node.id and name.lineno > end_of(earlier)[0] for name in others)
        if is_read_later and not _assigns(statement, node):
            return node
        self.inlined.append(earlier)
        return earlier.value

    def edits(self, replacement: str) -> list[Edit]:
        """Return the edits that put an expression in the node's place, and drop the statements it inlined."""
        edits = [Edit(done.lineno, 0, end_of(done)[0] + 1, 0, "") for done in self.inlined]
        if self.preamble:
            edits.append(lines_before(self.statement, [self.preamble]))
        return [*edits, edit_of(self.node, replacement)]

    def lines_left(self, edits: Iterable[Edit]) -> list[int]:
        """Return the lines of the calls that stay, although the edits replace or rename a namesake."""
        ends = {(edit.end_line, edit.end_column) for edit in edits}
        changed = [call for call in self.calls() if ends & {end_of(call), end_of(call.func)}]
        names = set(map(called_name, changed))
        others = (call for call in self.calls() if call not in changed and called_name(call) in names)
        return [end_of(call.func)[0] for call in others if ".cpu(" not in ast.unparse(call)]

    def _blocks(self) -> Iterator[list[ast.stmt]]:
        for node in ast.walk(self.function):
            for name in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, name, None), list):
                    yield block


def end_of(node: ast.expr | ast.stmt | ast.keyword) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def edit_of(node: ast.expr | ast.stmt, text: str) -> Edit:
    return Edit(node.lineno, node.col_offset, *end_of(node), text)


def after(node: ast.expr | ast.keyword, text: str) -> Edit:
    return Edit(*end_of(node), *end_of(node), text)


def lines_before(statement: ast.stmt, lines: list[str]) -> Edit:
    line, column = statement.lineno, statement.col_offset
    return Edit(line, column, line, column, "".join(f"{text}\n{' ' * column}" for text in lines))


def atom(node: ast.expr) -> str:
    """Return an expression's source in a form that a method call can follow."""
    return ast.unparse(node) if isinstance(node, Atom) else f"({ast.unparse(node)})"


def called_name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)


def _assigns(statement: ast.stmt, name: ast.Name) -> bool:
    return isinstance(statement, ast.Assign) and [*map(ast.unparse, statement.targets)] == [name.id]


@functools.lru_cache(maxsize=32)
def _definitions(path: str) -> dict[int, ast.FunctionDef]:
    """Return a file's functions by their first line, which may be a decorator's."""
    return {
        min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]): node
        for node in ast.walk(syntax_tree(path))
        if isinstance(node, ast.FunctionDef)
    }
