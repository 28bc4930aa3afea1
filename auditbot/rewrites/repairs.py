"""General edits for a tensor on the wrong device, of the wrong dtype, or in a layout that `view` refuses.

Each changes only what a failing call showed to be wrong, and `engine/verification.py` decides whether
it is right. A repair raises where it is not safe, or where the source has another form than it expects.
"""

import ast
import inspect
import linecache
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from auditbot.protocol.library_source import leading_name
from auditbot.records.explanations import Edit
from auditbot.rewrites import safety
from auditbot.rewrites.safety import Flow, Line, Scope, Types, Unsafe, names_a_tensor
from auditbot.rewrites.sites import Atom, Site, after, called_name, edit_of, end_of, lines_before

_CONVERSIONS = {
    "device": ("cpu", "cuda", "to"),
    "dtype": ("double", "float", "half", "to", "type", "type_as"),
}
# An argument that is passed to one of these may be a list or a number.
_TAKE_OTHER_TYPES = {"as_tensor", "tensor", "is_tensor", "isinstance"}
_ABOUT_BUFFERS = (
    "Like any buffer, it now follows `.half()` and `.to_empty()`, which replace it with a copy, "
    "and a scripted module has it in its state dict."
)
_PROMISES_A_VIEW = re.compile(r"\b(views?|in.?place|shares?|alias)\b", re.IGNORECASE)


class Idea(NamedTuple):
    summary: str
    edits: list[Edit]  # of one function
    must_run: Collection[Line] = ()  # lines on which it may do harm
    left: Collection[int] = ()  # lines of the function that are like an edited one, and stay
    side_effect: str = ""  # what it also changes, by its nature


Ideas = Iterator[Idea]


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

    def source_in(self, site: Site, line: int) -> str:
        """Return an expression for the right device or dtype, which a function can use from a line on."""
        earlier = (s for s in site.function.body if isinstance(s, ast.Assign | ast.AnnAssign))
        nodes = (node for statement in earlier if end_of(statement)[0] < line for node in ast.walk(statement))
        stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        names = [*site.scope.parameters, *stored]
        sources = [*names, *map(ast.unparse, _attributes(site))]
        right = [(source, value) for source in sources if self.is_right(value := site.value_of(source))]
        right.sort(key=lambda pair: isinstance(pair[1], Tensor) or pair[0] not in names)
        for source, value in right:
            if self._is_steady(source, value, site, line):
                return f"{source}.{self.attribute}" if isinstance(value, Tensor) else source
        raise Unsafe

    def _is_steady(self, source: str, value: Any, site: Site, line: int) -> bool:
        """Tell whether it is there in every call, and is not converted further down."""
        name, scope = source.partition(".")[0], site.scope
        if not isinstance(value, Tensor) and source == name:
            return True
        annotation = scope.parameters.get(name)
        may_be_a_number = source == name and annotation and not names_a_tensor(annotation, or_none=True)
        if may_be_a_number or (scope.may_be_none(name) and not scope.stores_of(name)):
            return False
        parents = (scope.parents[use] for use in scope.uses_of(name, after_line=line - 1))
        callees = {called_name(node) for node in parents if isinstance(node, ast.Call)}
        if source == name and callees & _TAKE_OTHER_TYPES:
            return False
        later = [store for store in scope.stores_of(name) if store.lineno >= line]
        if self.attribute == "dtype":  # Any assignment may convert it, even `x = x / 255`.
            uses = (scope.parents[use] for use in scope.uses_of(name, after_line=line))
            return not later and all(getattr(node, "attr", "") not in _CONVERSIONS["dtype"] for node in uses)
        inner = (node for store in later for node in ast.walk(scope.parents[store]))
        return all(getattr(node, "attr", "") not in _CONVERSIONS["device"] for node in inner)

    def lines_at_risk(self, site: Site, *changed: ast.expr) -> set[Line]:
        known = site.variables | site.at_the_error
        right = [name for name, value in known.items() if isinstance(value, Tensor) and self.is_right(value)]
        flow = Flow(type(site.variables["self"]) if "self" in site.variables else None, right)
        for node in changed:
            flow.follow(node, site.scope)
        return flow.lines


def _attributes(site: Site) -> list[ast.Attribute]:
    """Return what a function reads from its parameters, such as `self.camera.height`, in order."""
    found = (n for n in site.nodes() if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load))
    read = (node for node in found if _is_simple(node) and leading_name(node) in site.scope.parameters)
    return sorted(read, key=lambda node: (node.lineno, node.col_offset, node.end_col_offset))


def _is_simple(node: ast.expr) -> bool:
    """Tell whether it is a name such as `a.b.c`, which costs nothing to write twice."""
    return _is_simple(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def _types(site: Site, *, or_none: bool) -> Types:
    def class_of(node: ast.expr, scope: Scope) -> type | None:
        value = site.value_of(node) if _is_simple(node) and scope.function is site.function else None
        return None if value is None or isinstance(value, Tensor) else type(value)

    return Types(class_of, or_none=or_none)


def _is_always_a_tensor(node: ast.expr, site: Site, *, or_none: bool) -> bool:
    return _types(site, or_none=or_none).is_tensor(node, site.scope)


def tell_the_factory(site: Site, mismatch: Mismatch) -> Ideas:
    """Give `device=` or `dtype=` to the running call."""
    keyword, name = mismatch.attribute, ast.unparse(site.node.func)
    if keyword == "device" and any(given.arg == "generator" for given in site.node.keywords):
        yield from move_what_is_drawn(site, mismatch)  # A generator belongs to one device.
    elif _lacks(site.node, keyword, site):
        edit = _with_argument(site.node, f"{keyword}={mismatch.source_in(site, site.node.lineno)}")
        at_risk = mismatch.lines_at_risk(site, site.node)
        yield Idea(f"Give `{name}` its `{keyword}=`", [edit], at_risk, _others_lacking(keyword, site))


def keep_on_the_cpu(site: Site) -> Ideas:
    """Keep a helper tensor where it is without a default device, so that nothing else can change."""
    if not _lacks(site.node, "device", site):
        return
    names = (target.id for target in getattr(site.statement, "targets", ()) if isinstance(target, ast.Name))
    uses = (use for name in names for use in site.scope.uses_of(name, after_line=end_of(site.statement)[0]))
    at_risk = {(site.scope.path, use.lineno) for use in uses}  # One may need it on the default device.
    summary = f'Give `{ast.unparse(site.node.func)}` `device="cpu"`, so that a default device leaves it there'
    yield Idea(summary, [_with_argument(site.node, 'device="cpu"')], at_risk, _others_lacking("device", site))


def move_what_is_drawn(site: Site, mismatch: Mismatch) -> Ideas:
    """Move random numbers once they are drawn. With `device=`, a seed would give other numbers."""
    made, device = site.node, mismatch.source_in(site, site.node.lineno)
    summary = f"Move what `{ast.unparse(made.func)}` draws to `{device}`, which keeps a seed's numbers"
    yield Idea(summary, [after(made, f".to({device})")], mismatch.lines_at_risk(site, made))


def _with_argument(call: ast.Call, text: str) -> Edit:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return after(max(arguments, key=end_of), f", {text}")


def _lacks(call: ast.Call, keyword: str, site: Site) -> bool:
    if not (call.args or call.keywords) or any(given.arg in (keyword, None) for given in call.keywords):
        return False
    function = site.value_of(call.func)
    if inspect.isfunction(function):
        return keyword in list(inspect.signature(function).parameters)[len(call.args) :]
    return inspect.isbuiltin(function) and f"{keyword}=" in (function.__doc__ or "").strip().split("->")[0]


def _others_lacking(keyword: str, site: Site) -> list[int]:
    alike = (call for call in site.calls() if ast.unparse(call.func) == ast.unparse(site.node.func))
    return [call.lineno for call in alike if call is not site.node and _lacks(call, keyword, site)]


def float32_on_mps(site: Site) -> Ideas:
    """Compute in float32 where there is no float64. Other devices stay as they are."""
    call, summary = site.node, "On MPS, which has no float64, use float32"
    if site.value_of("torch") is not torch:
        return
    operands = site.all_operands(call)
    simple = [ast.Name(leading_name(each)) if not _is_simple(each) else each for each in operands]
    on_device = (ast.unparse(each) for each in simple if Mismatch("device").is_right(site.value_of(each)))
    if not (like := next(on_device, None)):
        like = Mismatch("device").source_in(site, call.lineno)
    is_tensor = isinstance(site.value_of(like.removesuffix(".device")), Tensor)
    is_mps = f"{like.removesuffix('.device')}.is_mps" if is_tensor else f'{like}.type == "mps"'
    doubles = [each for each in operands if _is_simple(each) and site.value_of(each) is torch.float64]
    if called_name(call) == "double":
        line, column = end_of(call.func)
        choice = f"to(torch.float32 if {is_mps} else torch.float64)"
        yield Idea(summary, [Edit(line, column - len("double"), *end_of(call), choice)])
    elif doubles:
        name = ast.unparse(doubles[0])
        is_constant = site.scope.global_behind(doubles[0]) is torch.float64
        test = is_mps if is_constant else f"{is_mps} and {name} == torch.float64"
        yield Idea(summary, [edit_of(doubles[0], f"torch.float32 if {test} else {name}")])
    elif called_name(call) == "to" and len(operands) == 2 and _is_simple(operands[0]):
        test = f"{is_mps} and {ast.unparse(operands[0])}.dtype == torch.float64"
        yield Idea(summary, [_with_argument(call, f"dtype=torch.float32 if {test} else None")])


def assignments(site: Site) -> Iterator[tuple[str, ast.expr, ast.stmt]]:
    """Yield the name, the value and the statement of each `self.name = value`."""
    for node in site.nodes():
        match node:
            case (
                ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)], value=value)
                | ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name), value=value)
            ) if value:
                yield name, value, node


def register_buffer(site: Site, name: str) -> Ideas:
    """Register a tensor that a constructor keeps. It must be set once there, and be a tensor everywhere."""
    cls, types = type(site.variables["self"]), _types(site, or_none=True)
    [(value, statement)] = ((kept, node) for each, kept, node in assignments(site) if each == name)
    if not types.is_tensor_attribute(cls, name) or safety.goes_through_its_buffers(cls):
        raise Unsafe
    flow = Flow(cls)
    flow.follow_attribute(name)
    written = ast.get_source_segment("".join(linecache.getlines(site.code.co_filename)), statement) or ""
    text = f'self.register_buffer("{name}", {written.partition("=")[2].strip()}, persistent=False)'
    spellings = ("nn.Parameter", "Parameter", "torch.nn.Parameter")
    parameter = next((each for each in spellings if site.value_of(each) is nn.Parameter), None)
    # As a buffer, a Parameter would leave the state dict and the optimizer.
    if parameter and ast.unparse(value) in site.scope.parameters:
        test = f"if isinstance({ast.unparse(value)}, {parameter}):"
        text = f"\n{' ' * statement.col_offset}".join([test, f"    {written}", "else:", f"    {text}"])
    computed = ((kept, node) for _, kept, node in assignments(site) if not isinstance(kept, ast.Constant))
    alike = (node for kept, node in computed if _is_always_a_tensor(kept, site, or_none=True))
    left = [node.lineno for node in alike if node is not statement]
    summary = f"Register `{name}` as a buffer, outside the state dict"
    at_risk = {*flow.lines, (site.scope.path, statement.lineno)}
    yield Idea(summary, [edit_of(statement, text)], at_risk, left, _ABOUT_BUFFERS)


def move_argument(site: Site, name: str, mismatch: Mismatch) -> Ideas:
    """Move a parameter before its first use. A write to it would go to the copy."""

    def needs_it(statement: ast.stmt) -> bool:
        only_checks = isinstance(statement, ast.Expr | ast.Assert) or (
            isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise)
        )
        uses_it = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(statement))
        return (uses_it and not only_checks) or end_of(statement)[0] >= site.line

    scope, first = site.scope, next(filter(needs_it, site.function.body))
    tensor = next(each for each in ("Tensor", "torch.Tensor") if site.value_of(each) is Tensor)
    if safety.variable_is_written_to(name, scope, first.lineno - 1):
        raise Unsafe
    device = mismatch.source_in(site, first.lineno)
    at_risk = mismatch.lines_at_risk(site, *scope.uses_of(name, after_line=first.lineno - 1))
    is_tensor = names_a_tensor(scope.parameters[name], or_none=False) and not scope.may_be_none(name)
    lacks_float64 = f'{name}.dtype == torch.float64 and {device}.type == "{site.value_of(device).type}"'
    narrowing = [f"if {lacks_float64}:", f"    {name} = {name}.float()"]
    for before, remark in (([], ""), (narrowing, ", in float32 where there is no float64")):
        lines = [*before, f"{name} = {name}.to({device})"]
        if not is_tensor:
            lines = [f"if isinstance({name}, {tensor}):", *(f"    {line}" for line in lines)]
        yield Idea(f"Move `{name}` to `{device}`{remark}", [lines_before(first, lines)], at_risk)


def move_what_is_read(site: Site, mismatch: Mismatch, took_part: Callable[[ast.expr], bool]) -> Ideas:
    """Move the tensors that a function reads from an object, which `.to()` of a module cannot reach."""
    strays = [
        node
        for node in _attributes(site)
        if getattr(site.scope.parents[node], "attr", "") not in (*safety.READS_NO_VALUES, "to")
        and ast.unparse(node.value) != "self"  # That one is better a buffer.
        and not isinstance(site.value_of(node.value), Tensor)
        and mismatch.is_stray(site.value_of(node))
        and took_part(node)
    ]
    device = mismatch.source_in(site, strays[0].lineno)
    for node in strays:
        if safety.is_written_to(node, site.scope) or not _is_always_a_tensor(node, site, or_none=False):
            raise Unsafe
    names = ", ".join(dict.fromkeys(f"`{ast.unparse(node)}`" for node in strays))
    edits = [after(node, f".to({device})") for node in strays]
    yield Idea(f"Move {names} to `{device}`", edits, mismatch.lines_at_risk(site, *strays))


def move_operand(site: Site, mismatch: Mismatch) -> Ideas:
    """Move a tensor where it meets the others: the last resort, since it costs a copy in every call."""
    node = site.running
    operands = [node.left, node.right] if isinstance(node, ast.BinOp) else node.args
    right = (each for each in operands if _is_simple(each) and isinstance(site.value_of(each), Tensor))
    like = next(each for each in right if mismatch.is_right(site.value_of(each)))
    strays = [each for each in operands if isinstance(each, Atom) and mismatch.is_stray(site.value_of(each))]
    or_none = isinstance(node, ast.BinOp)  # Arithmetic on None fails as it is, but a function may take it.
    if strays and all(_is_always_a_tensor(each, site, or_none=or_none) for each in strays):
        edits = [after(each, f".to({ast.unparse(like)}.device)") for each in strays]
        yield Idea(f"Move the other operand to the device of `{ast.unparse(like)}`", edits)


def reshape_for_view(site: Site) -> Ideas:
    """A copy would lose a write to the view, and miss a later one to its base."""
    call, scope = site.node, site.scope
    if (name := called_name(call)) not in ("view", "view_as"):
        return
    is_a_cast = any(isinstance(site.value_of(each), torch.dtype) for each in call.args)
    is_promised = site.function.name.endswith("_") and not site.function.name.endswith("__")
    is_promised = is_promised or bool(_PROMISES_A_VIEW.search(ast.get_docstring(site.function) or ""))
    base_is_written = safety.variable_is_written_to(leading_name(call), scope, end_of(call)[0])
    if is_a_cast or is_promised or base_is_written or safety.is_written_to(call, scope):
        raise Unsafe
    new, (line, column) = name.replace("view", "reshape"), end_of(call.func)
    edits = [Edit(line, column - len(name), line, column, new)]
    summary = f"Use `{new}` for `{name}`, which copies only when it has to"
    yield Idea(summary, edits, left=site.lines_left(edits))
