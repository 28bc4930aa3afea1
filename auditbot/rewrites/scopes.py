"""A library function at one moment of a failing call: its source, and what its names stood for."""

import ast
import functools
import inspect
import itertools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from auditbot.records.explanations import Edit


@dataclass(frozen=True, eq=False)
class Scope:
    code: CodeType
    global_names: dict[str, Any]
    variables: dict[str, Any]
    instruction: int = 0

    @classmethod
    def of(cls, frame: FrameType, instruction: int | None = None) -> "Scope":
        at = frame.f_lasti if instruction is None else instruction
        return cls(frame.f_code, frame.f_globals, dict(frame.f_locals), at)

    @functools.cached_property
    def definition(self) -> ast.FunctionDef:
        """Raise LookupError for code that no `def` made."""
        return _definitions(self.code.co_filename)[self.code.co_firstlineno]

    @property
    def parameters(self) -> dict[str, ast.expr | None]:
        """Return each named parameter with its annotation."""
        given = self.definition.args
        return {each.arg: each.annotation for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)}

    @property
    def line(self) -> int:
        return self._position[0] or self.code.co_firstlineno

    @property
    def _position(self) -> tuple[int | None, ...]:
        return next(itertools.islice(self.code.co_positions(), self.instruction // 2, None))

    @property
    def running(self) -> ast.Call | ast.BinOp | None:
        """Return the call or the arithmetic that the function is in the middle of."""
        line, end_line, column, end_column = self._position
        nodes = (node for node in self.nodes() if isinstance(node, ast.Call | ast.BinOp))
        ending_here = [n for n in nodes if (n.end_lineno, n.end_col_offset) == (end_line, end_column)]
        # Python gives a method call over several lines a later start than its node has.
        exact = (node for node in ending_here if (node.lineno, node.col_offset) == (line, column))
        return next(exact, next((node for node in ending_here if isinstance(node, ast.Call)), None))

    def nodes(self) -> Iterator[ast.AST]:
        return (node for statement in self.definition.body for node in ast.walk(statement))

    def value_of(self, node: ast.expr | str) -> Any:
        """Return None for an expression that has no value at this moment."""
        try:
            source = node if isinstance(node, str) else ast.unparse(node)
            return eval(source, self.global_names, self.variables)
        except Exception:
            return None

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        return source_text(self.code.co_filename, node)

    def known_before(self, line: int) -> list[str]:
        """Return the parameters, and the variables that the function's outermost block has set by a line."""
        earlier = (s for s in self.definition.body if isinstance(s, ast.Assign | ast.AnnAssign))
        nodes = (node for s in earlier if (s.end_lineno or 0) < line for node in ast.walk(s))
        stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        return list(dict.fromkeys([*self.parameters, *stored]))

    def attributes(self) -> list[ast.Attribute]:
        """Return what the function reads from its parameters, such as `self.camera.height`, in order."""
        names = self.parameters
        found = (n for n in self.nodes() if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load))
        read = (node for node in found if root_of(node) in names)
        return sorted(read, key=lambda node: (node.lineno, node.col_offset, node.end_col_offset))


def methods_of(instance: object) -> Iterator[Scope]:
    """Yield the methods of an object's classes, each class's constructor first."""
    for cls in type(instance).__mro__:
        for _, member in sorted(vars(cls).items(), key=lambda item: item[0] != "__init__"):
            if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                yield Scope(function.__code__, function.__globals__, {"self": instance})


def root_of(node: ast.expr) -> str | None:
    """Return `a` for `a.b.c`, and None for any other kind of expression."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def called_name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)


def is_on_cpu_already(call: ast.Call) -> bool:
    return any(isinstance(node, ast.Call) and called_name(node) == "cpu" for node in ast.walk(call))


def source_text(path: str, node: ast.expr | ast.stmt) -> str:
    """Return a node as its file has it, with its comments and line breaks."""
    lines = [line.encode() for line in linecache.getlines(path)[node.lineno - 1 : node.end_lineno]]
    lines[-1] = lines[-1][: node.end_col_offset]
    return b"".join(lines)[node.col_offset :].decode()


def after(node: ast.expr | ast.keyword, text: str) -> Edit:
    line, column = node.end_lineno or 0, node.end_col_offset or 0
    return Edit(line, column, line, column, text)


def before(node: ast.expr | ast.stmt, text: str) -> Edit:
    return Edit(node.lineno, node.col_offset, node.lineno, node.col_offset, text)


@functools.lru_cache(maxsize=32)
def _definitions(path: str) -> dict[int, ast.FunctionDef]:
    """Return a file's functions by their first line, which may be a decorator's."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(path))))
    return {
        min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }
