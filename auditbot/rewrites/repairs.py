"""General edits for a tensor on the wrong device, of the wrong dtype, or in a layout that `view` refuses.

They only propose: `engine/verification.py` decides what is right. Where the source has another
form than a repair expects, the repair may raise.
"""

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from auditbot.records.explanations import Edit
from auditbot.rewrites.sites import Site, after, called_name, edit_of, end_of, lines_before

Ideas = Iterator[tuple[str, list[Edit]]]  # a summary, and its edits of one function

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

    def source_in(self, site: Site, line: int) -> str | None:
        """Return an expression for the right device or dtype, which a function can use from a line on."""
        earlier = (s for s in site.function.body if isinstance(s, ast.Assign | ast.AnnAssign))
        nodes = (node for statement in earlier if end_of(statement)[0] < line for node in ast.walk(statement))
        stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        names = [*site.parameters, *stored]
        sources = [*names, *map(ast.unparse, _attributes(site))]
        right = [(source, value) for source in sources if self.is_right(value := site.value_of(source))]
        right.sort(key=lambda pair: isinstance(pair[1], Tensor) or pair[0] not in names)
        return next((f"{s}.{self.attribute}" if isinstance(v, Tensor) else s for s, v in right), None)


def _attributes(site: Site) -> list[ast.Attribute]:
    """Return what a function reads from its parameters, such as `self.camera.height`, in order."""
    found = (n for n in site.nodes() if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load))
    read = (node for node in found if _root_of(node) in site.parameters)
    return sorted(read, key=lambda node: (node.lineno, node.col_offset, node.end_col_offset))


def _root_of(node: ast.expr) -> str | None:
    """Return `a` for `a.b.c`, and None for any other kind of expression."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def tell_the_factory(site: Site, mismatch: Mismatch) -> Ideas:
    """Give `device=` or `dtype=` to the running call, and to the function's other calls like it."""
    made, keyword = site.node, mismatch.attribute
    if not _lacks(made, keyword, site):
        return
    name = ast.unparse(made.func)
    alike = [call for call in site.calls() if ast.unparse(call.func) == name and _lacks(call, keyword, site)]
    for chosen in (alike, [made])[: len(alike)]:
        if source := mismatch.source_in(site, min(call.lineno for call in chosen)):
            edits = [after(_last_argument(call), f", {keyword}={source}") for call in chosen]
            yield f"Give `{name}` its `{keyword}=`", edits


def move_what_is_drawn(site: Site, mismatch: Mismatch) -> Ideas:
    """Move random numbers once they are drawn. With `device=`, a seed would give other numbers."""
    made = site.node
    if device := mismatch.source_in(site, made.lineno):
        summary = f"Move what `{ast.unparse(made.func)}` draws to `{device}`, which keeps a seed's numbers"
        yield summary, [after(made, f".to({device})")]


def _last_argument(call: ast.Call) -> ast.expr | ast.keyword:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return max(arguments, key=end_of)


def _lacks(call: ast.Call, keyword: str, site: Site) -> bool:
    if not (call.args or call.keywords) or any(given.arg in (keyword, None) for given in call.keywords):
        return False
    function = site.value_of(call.func)
    if inspect.isfunction(function):
        return keyword in list(inspect.signature(function).parameters)[len(call.args) :]
    return inspect.isbuiltin(function) and f"{keyword}=" in (function.__doc__ or "").strip().split("->")[0]


def assignments(site: Site) -> Iterator[tuple[str, ast.expr, ast.stmt]]:
    """Yield the name, the value and the statement of each `self.name = value`."""
    for node in site.nodes():
        match node:
            case (
                ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)], value=value)
                | ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name), value=value)
            ) if value:
                yield name, value, node


def register_buffers(site: Site) -> Ideas:
    """Register the tensors that a constructor keeps, and those that it would keep if it were given them."""
    module, parameters = site.variables["self"], site.parameters
    spellings = ("nn.Parameter", "Parameter", "torch.nn.Parameter")
    parameter = next((name for name in spellings if site.value_of(name) is nn.Parameter), None)
    as_written = functools.partial(ast.get_source_segment, "".join(linecache.getlines(site.code.co_filename)))
    edits, names = [], []
    for name, value, statement in assignments(site):
        is_given = isinstance(value, ast.Name) and value.id in parameters
        takes_a_tensor = is_given and _is_tensor_or_none(parameters[ast.unparse(value)])
        kept = vars(module).get(name, False)
        if not (isinstance(kept, Tensor) or (kept is None and takes_a_tensor)):
            continue
        text = f'self.register_buffer("{name}", {as_written(value)}, persistent=False)'
        if is_given and parameter:  # As a buffer, a Parameter would leave the state dict and the optimizer.
            test = f"if isinstance({ast.unparse(value)}, {parameter}):"
            lines = [test, f"    {as_written(statement)}", "else:", f"    {text}"]
            text = f"\n{' ' * statement.col_offset}".join(lines)
        edits.append(edit_of(statement, text))
        names.append(f"`{name}`")
    if edits:
        what = "a buffer" if len(set(names)) == 1 else "buffers"
        yield f"Register {', '.join(dict.fromkeys(names))} as {what}, outside the state dict", edits


def _is_tensor_or_none(annotation: ast.expr | None) -> bool:
    words = set(re.findall(r"\w+", ast.unparse(annotation))) if annotation else set()
    return "Tensor" in words and words <= _WORDS_OF_A_TENSOR


def move_argument(site: Site, name: str, mismatch: Mismatch) -> Ideas:
    """Move a parameter before its first use, with the others that also take a number or a tensor."""
    kinds = {each: ast.unparse(node) if node else "" for each, node in site.parameters.items()}
    may_be_a_number = not _is_tensor_or_none(site.parameters[name])
    names = [n for n in kinds if n == name or (may_be_a_number and kinds[n] and kinds[n] == kinds[name])]

    def needs_it(statement: ast.stmt) -> bool:
        only_checks = isinstance(statement, ast.Expr | ast.Assert) or (
            isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise)
        )
        uses_it = any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement))
        return (uses_it and not only_checks) or end_of(statement)[0] >= site.line

    first = next(filter(needs_it, site.function.body))
    tensor = next((each for each in ("Tensor", "torch.Tensor") if site.value_of(each) is Tensor), None)
    if not tensor or not (device := mismatch.source_in(site, first.lineno)):
        return
    summary = f"Move {', '.join(f'`{each}`' for each in names)} to `{device}`"
    lacks_float64 = f'{device}.type == "{site.value_of(device).type}"'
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
        yield summary + ", in float32 where there is no float64" * narrows, [lines_before(first, lines)]


def move_what_is_read(site: Site, mismatch: Mismatch) -> Ideas:
    """Move the tensors that a function reads from an object, which `.to()` of a module cannot reach."""
    untouched: list[ast.expr] = []
    for node in site.nodes():
        if isinstance(node, ast.Attribute) and (node.attr in _READS_NO_VALUES or node.attr.endswith("_")):
            untouched.append(node.value)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            untouched.append(node.value)  # A write would go to the copy.
    strays = [
        node
        for node in _attributes(site)
        if node not in untouched
        and ast.unparse(node.value) != "self"  # That one may be None, and is better a buffer.
        and mismatch.is_stray(site.value_of(node))
        and not isinstance(site.value_of(node.value), Tensor)
    ]
    if strays and (device := mismatch.source_in(site, strays[0].lineno)):
        names = ", ".join(dict.fromkeys(f"`{ast.unparse(node)}`" for node in strays))
        yield f"Move {names} to `{device}`", [after(node, f".to({device})") for node in strays]


def move_operand(site: Site, mismatch: Mismatch) -> Ideas:
    """Move a tensor where it meets the others: the last resort, since it costs a copy in every call."""
    node = site.running
    operands = [node.left, node.right] if isinstance(node, ast.BinOp) else node.args
    right = (each for each in operands if _root_of(each) and isinstance(site.value_of(each), Tensor))
    like = next((ast.unparse(each) for each in right if mismatch.is_right(site.value_of(each))), None)
    atoms = (
        each for each in operands if isinstance(each, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    )
    strays = [each for each in atoms if mismatch.is_stray(site.value_of(each))]
    if like and strays:
        edits = [after(each, f".to({like}.device)") for each in strays]
        yield f"Move the other operand to the device of `{like}`", edits


def reshape_for_view(site: Site) -> Ideas:
    """Try the failing call alone first: a result that is written to has to stay a view."""
    if (name := called_name(site.node)) not in ("view", "view_as"):
        return
    views = [call for call in site.calls() if called_name(call) == name]
    new = name.replace("view", "reshape")
    for chosen in ([site.node], views)[: len(views)]:
        ends = [end_of(call.func) for call in chosen]
        edits = [Edit(line, column - len(name), line, column, new) for line, column in ends]
        yield f"Use `{new}` for `{name}`, which copies only when it has to", edits
