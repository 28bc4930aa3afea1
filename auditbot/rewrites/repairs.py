"""General edits for a tensor on the wrong device, of the wrong dtype, or in a layout that `view` refuses.

They only propose: `worker/fixes/trying_patches.py` decides what is right.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from auditbot.records.explanations import Edit
from auditbot.rewrites.scopes import Scope, after, before, called_name, root_of

Repairs = Iterator[tuple[str, list[Edit]]]  # a summary, and its edits of one function

_WORDS_OF_A_TENSOR = {"torch", "nn", "Tensor", "Parameter", "Optional", "Union", "None"}
_READS_NO_VALUES = {"shape", "dtype", "device", "ndim", "dim", "size", "numel", "to"}


@dataclass(frozen=True)
class Mismatch:
    """In what the tensors of a failing call differ."""

    attribute: Literal["device", "dtype"]

    def is_stray(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        return value.is_cpu if self.attribute == "device" else value.dtype == torch.float32

    def is_right(self, value: Any) -> bool:
        """It takes a tensor, or a device or dtype itself."""
        value = getattr(value, self.attribute) if isinstance(value, Tensor) else value
        if self.attribute == "device":
            return isinstance(value, torch.device) and value.type != "cpu"
        return isinstance(value, torch.dtype) and value in (torch.float16, torch.bfloat16)

    def source_in(self, scope: Scope, line: int) -> str | None:
        """Return an expression for the right device or dtype, which a function can use from a line on."""
        names = scope.known_before(line)
        sources = [*names, *map(ast.unparse, scope.attributes())]
        right = [(source, value) for source in sources if self.is_right(value := scope.value_of(source))]
        right.sort(key=lambda pair: isinstance(pair[1], Tensor) or pair[0] not in names)
        return next((f"{s}.{self.attribute}" if isinstance(v, Tensor) else s for s, v in right), None)


def tell_the_factory(scope: Scope, mismatch: Mismatch) -> Repairs:
    """Give `device=` or `dtype=` to the running call, and to the function's other calls like it."""
    made, keyword = scope.running, mismatch.attribute
    if not isinstance(made, ast.Call) or not _lacks(made, keyword, scope):
        return
    name = ast.unparse(made.func)
    calls = (node for node in scope.nodes() if isinstance(node, ast.Call))
    alike = [call for call in calls if ast.unparse(call.func) == name and _lacks(call, keyword, scope)]
    for chosen in (alike, [made])[: len(alike)]:
        if source := mismatch.source_in(scope, min(call.lineno for call in chosen)):
            edits = [after(_last_argument(call), f", {keyword}={source}") for call in chosen]
            yield f"Give `{name}` its `{keyword}=`", edits


def move_what_is_drawn(scope: Scope, mismatch: Mismatch) -> Repairs:
    """Move random numbers once they are drawn. With `device=`, a seed would give other numbers."""
    made = scope.running
    if isinstance(made, ast.Call) and (device := mismatch.source_in(scope, made.lineno)):
        summary = f"Move what `{ast.unparse(made.func)}` draws to `{device}`, which keeps a seed's numbers"
        yield summary, [after(made, f".to({device})")]


def _last_argument(call: ast.Call) -> ast.expr | ast.keyword:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return max(arguments, key=lambda node: (node.lineno, node.col_offset))


def _lacks(call: ast.Call, keyword: str, scope: Scope) -> bool:
    if not (call.args or call.keywords) or any(given.arg in (keyword, None) for given in call.keywords):
        return False
    function = scope.value_of(call.func)
    if inspect.isfunction(function):
        return keyword in list(inspect.signature(function).parameters)[len(call.args) :]
    return inspect.isbuiltin(function) and f"{keyword}=" in (function.__doc__ or "").strip().split("->")[0]


def assignments(scope: Scope) -> Iterator[tuple[str, ast.expr, ast.stmt]]:
    """Yield the name, the value and the statement of each `self.name = value`."""
    for node in scope.nodes():
        match node:
            case (
                ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)], value=value)
                | ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name), value=value)
            ) if value:
                yield name, value, node


def register_buffers(scope: Scope) -> Repairs:
    """Register the tensors that a constructor keeps, and those that it would keep if it were given them."""
    module, parameters = scope.variables["self"], scope.parameters
    spellings = ("nn.Parameter", "Parameter", "torch.nn.Parameter")
    parameter = next((name for name in spellings if scope.value_of(name) is nn.Parameter), None)
    edits, names = [], []
    for name, value, statement in assignments(scope):
        is_given = isinstance(value, ast.Name) and value.id in parameters
        takes_a_tensor = is_given and _is_tensor_or_none(parameters[ast.unparse(value)])
        kept = vars(module).get(name, False)
        if not (isinstance(kept, Tensor) or (kept is None and takes_a_tensor)):
            continue
        text = f'self.register_buffer("{name}", {scope.text_of(value)}, persistent=False)'
        if is_given and parameter:  # As a buffer, a Parameter would leave the state dict and the optimizer.
            test = f"if isinstance({ast.unparse(value)}, {parameter}):"
            lines = [test, f"    {scope.text_of(statement)}", "else:", f"    {text}"]
            text = f"\n{' ' * statement.col_offset}".join(lines)
        end = statement.end_lineno or 0, statement.end_col_offset or 0
        edits.append(Edit(statement.lineno, statement.col_offset, *end, text))
        names.append(f"`{name}`")
    if edits:
        what = "a buffer" if len(set(names)) == 1 else "buffers"
        yield f"Register {', '.join(dict.fromkeys(names))} as {what}, outside the state dict", edits


def _is_tensor_or_none(annotation: ast.expr | None) -> bool:
    words = set(re.findall(r"\w+", ast.unparse(annotation))) if annotation else set()
    return "Tensor" in words and words <= _WORDS_OF_A_TENSOR


def move_argument(scope: Scope, name: str, mismatch: Mismatch) -> Repairs:
    """Move a parameter before its first use, with the others that also take a number or a tensor."""
    kinds = {each: ast.unparse(node) if node else "" for each, node in scope.parameters.items()}
    may_be_a_number = not _is_tensor_or_none(scope.parameters[name])
    names = [n for n in kinds if n == name or (may_be_a_number and kinds[n] and kinds[n] == kinds[name])]

    def needs_it(statement: ast.stmt) -> bool:
        only_checks = isinstance(statement, ast.Expr | ast.Assert) or (
            isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise)
        )
        uses_it = any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement))
        return (uses_it and not only_checks) or (statement.end_lineno or 0) >= scope.line

    first = next(filter(needs_it, scope.definition.body))
    tensor = next((each for each in ("Tensor", "torch.Tensor") if scope.value_of(each) is Tensor), None)
    if not tensor or not (device := mismatch.source_in(scope, first.lineno)):
        return
    summary = f"Move {', '.join(f'`{each}`' for each in names)} to `{device}`"
    lacks_float64 = f'{device}.type == "{scope.value_of(device).type}"'
    for narrows in (False, True):
        lines = []
        for each in names:
            narrow = [
                f"if {each}.dtype == torch.float64 and {lacks_float64}:",
                f"    {each} = {each}.float()",
            ]
            move = [*narrow * narrows, f"{each} = {each}.to({device})"]
            guarded = [f"if isinstance({each}, {tensor}):", *(f"    {line}" for line in move)]
            lines += move if kinds[each] in ("Tensor", "torch.Tensor") else guarded
        text = "".join(f"{line}\n{' ' * first.col_offset}" for line in lines)
        yield summary + ", in float32 where there is no float64" * narrows, [before(first, text)]


def move_what_is_read(scope: Scope, mismatch: Mismatch) -> Repairs:
    """Move the tensors that a function reads from an object, which `.to()` of a module cannot reach."""
    untouched: list[ast.expr] = []
    for node in scope.nodes():
        if isinstance(node, ast.Attribute) and (node.attr in _READS_NO_VALUES or node.attr.endswith("_")):
            untouched.append(node.value)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            untouched.append(node.value)  # A write would go to the copy.
    strays = [
        node
        for node in scope.attributes()
        if node not in untouched
        and ast.unparse(node.value) != "self"  # That one may be None, and is better a buffer.
        and mismatch.is_stray(scope.value_of(node))
        and not isinstance(scope.value_of(node.value), Tensor)
    ]
    if strays and (device := mismatch.source_in(scope, strays[0].lineno)):
        names = ", ".join(dict.fromkeys(f"`{ast.unparse(node)}`" for node in strays))
        yield f"Move {names} to `{device}`", [after(node, f".to({device})") for node in strays]


def move_operand(scope: Scope, mismatch: Mismatch) -> Repairs:
    """Move a tensor where it meets the others: the last resort, since it costs a copy in every call."""
    node = scope.running
    operands = [node.left, node.right] if isinstance(node, ast.BinOp) else node.args if node else []
    right = (each for each in operands if root_of(each) and isinstance(scope.value_of(each), Tensor))
    like = next((ast.unparse(each) for each in right if mismatch.is_right(scope.value_of(each))), None)
    atoms = (
        each for each in operands if isinstance(each, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    )
    strays = [each for each in atoms if mismatch.is_stray(scope.value_of(each))]
    if like and strays:
        edits = [after(each, f".to({like}.device)") for each in strays]
        yield f"Move the other operand to the device of `{like}`", edits


def reshape_for_view(scope: Scope) -> Repairs:
    """Try the failing call alone first: a result that is written to has to stay a view."""
    failing = scope.running
    if not isinstance(failing, ast.Call) or (name := called_name(failing)) not in ("view", "view_as"):
        return
    views = [node for node in scope.nodes() if isinstance(node, ast.Call) and called_name(node) == name]
    new = name.replace("view", "reshape")
    for chosen in ([failing], views)[: len(views)]:
        ends = [(call.func.end_lineno or 0, call.func.end_col_offset or 0) for call in chosen]
        edits = [Edit(line, column - len(name), line, column, new) for line, column in ends]
        yield f"Use `{new}` for `{name}`, which copies only when it has to", edits
