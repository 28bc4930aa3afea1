"""Makes the lines of a case short enough to read."""

import ast
from contextlib import suppress

import torch
from msgspec.structs import replace

from auditbot.records.cases import Case
from auditbot.worker.core.literals import random_like

_WIDTH = 106
_LONG_LITERAL = 80  # characters


def with_short_literals(case: Case) -> Case:
    """Return the case with random values for each long `torch.tensor([...])` of floats. It may be invalid."""
    setup = case.setup
    for node in ast.walk(ast.parse(case.setup)):
        match node:
            case ast.Call(func=function, args=[data]) if ast.unparse(function) == "torch.tensor":
                if {*map(ast.unparse, node.keywords)} - {"dtype=torch.float32"}:
                    continue
                text = ast.get_source_segment(case.setup, node) or ""
                with suppress(ValueError, TypeError):
                    tensor = torch.tensor(ast.literal_eval(data))
                    if len(text) > _LONG_LITERAL and tensor.is_floating_point():
                        setup = setup.replace(text, random_like(tensor, list(map(str, tensor.shape))))
    return replace(case, setup=setup)


def wrapped(source: str) -> str:
    """Give each argument of a call a line of its own, wherever a statement is too long for one."""
    return "\n".join(_wrapped(line, "") if len(line) > _WIDTH else line for line in source.split("\n"))


def _wrapped(text: str, indent: str) -> str:
    try:
        calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    except SyntaxError:  # It is only a part of a statement.
        calls = []
    if len(indent + text) <= _WIDTH or not calls or not text.isascii():
        return indent + text

    def arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
        return [*call.args, *call.keywords]

    call = max(calls, key=lambda call: sum(len(ast.unparse(each)) for each in arguments(call)))
    if len(arguments(call)) < 2 and not any(node in calls for node in ast.walk(call) if node is not call):
        return indent + text  # One plain argument reads no better on a line of its own.
    lines = [f"{_wrapped(ast.unparse(each), indent + '    ')}," for each in arguments(call)]
    start, end = text[: call.func.end_col_offset], text[call.end_col_offset :]
    return "\n".join([f"{indent}{start}(", *lines, f"{indent}){end}"])
