"""What the source shows about the safety of an edit, also in the branches that no call takes."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch

from auditbot.protocol.library_source import leading_name, syntax_tree

_WORDS_OF_A_TENSOR = {"torch", "nn", "Tensor", "Parameter"}
_WORDS_OF_A_CHOICE = {"Optional", "Union", "None"}
READS_NO_VALUES = {"shape", "dtype", "device", "ndim", "dim", "size", "numel", "requires_grad"}
_WORKS_ANYWHERE = {*READS_NO_VALUES, "to", "cpu", "type_as", "item", "tolist"}
_TAKES_ANY_TENSOR = {"isinstance", "len", "float", "int", "bool", "str", "repr", "print"}
_GIVES_NO_TENSOR = {*READS_NO_VALUES, "item", "tolist", "numpy", "unbind", "split", "chunk"}
_OF_TENSORS_ALONE = {*dir(torch.Tensor)} - {*dir(np.ndarray), *dir(torch.nn.Module), *dir(str), *dir(list)}

Line = tuple[str, int]  # a path, and a number


class Unsafe(Exception):
    """The source does not show that an edit is safe."""


@dataclass(frozen=True)
class Scope:
    """A function's source, and what the names of its module stand for."""

    function: ast.FunctionDef
    global_names: dict[str, Any]
    path: str

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.function) for child in ast.iter_child_nodes(node)}

    @cached_property
    def parameters(self) -> dict[str, ast.expr | None]:
        """Return each named parameter with its annotation."""
        given = self.function.args
        return {each.arg: each.annotation for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)}

    @cached_property
    def defaults(self) -> dict[str, ast.expr | None]:
        given = self.function.args
        positional = zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False)
        by_keyword = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        return {each.arg: value for each, value in (*positional, *by_keyword)}

    @property
    def package(self) -> str:
        return str(self.global_names["__name__"]).partition(".")[0]

    def uses_of(self, name: str, *, after_line: int = 0) -> list[ast.Name]:
        names = (node for node in self.parents if isinstance(node, ast.Name) and node.id == name)
        return [node for node in names if isinstance(node.ctx, ast.Load) and node.lineno > after_line]

    def stores_of(self, name: str) -> list[ast.Name]:
        names = (node for node in self.parents if isinstance(node, ast.Name) and node.id == name)
        return [node for node in names if isinstance(node.ctx, ast.Store)]

    def global_behind(self, node: ast.expr) -> Any:
        """Return what a name such as `F.pad` stands for, or None."""
        if isinstance(node, ast.Attribute):
            holder = self.global_behind(node.value)
            return getattr(holder, node.attr, None) if isinstance(holder, ModuleType | type) else None
        if not isinstance(node, ast.Name) or node.id in self.parameters or self.stores_of(node.id):
            return None
        return self.global_names.get(node.id)

    def package_of(self, callee: ast.expr) -> str:
        """Return the package from which a function comes, or nothing for a method."""
        root = self.global_behind(ast.Name(leading_name(callee)))
        module = root.__name__ if isinstance(root, ModuleType) else getattr(root, "__module__", None)
        return (module or "").partition(".")[0]

    def may_be_none(self, name: str) -> bool:
        texts = (ast.unparse(node) for node in (self.parameters.get(name), self.defaults.get(name)) if node)
        return any(re.search(r"\b(None|Optional)\b", text) for text in texts)


def targets_of(node: ast.AST) -> list[ast.expr]:
    """Return what an assignment or a loop binds, or nothing for another node."""
    return [node.target] if hasattr(node, "target") else getattr(node, "targets", [])


def names_a_tensor(annotation: Any, *, or_none: bool) -> bool:
    as_text = ast.unparse if isinstance(annotation, ast.AST) else inspect.formatannotation
    words = set(re.findall(r"\w+", as_text(annotation)))
    return "Tensor" in words and words <= _WORDS_OF_A_TENSOR | (_WORDS_OF_A_CHOICE if or_none else set())


class Types:
    """Tells whether an expression is a tensor in every call. What the source does not show is none."""

    def __init__(self, class_of: Callable[[ast.expr, Scope], type | None], *, or_none: bool) -> None:
        """`class_of` gives the class of an object whose attribute is read, where that is known."""
        self._or_none, self._known_class = or_none, class_of
        self._owners: dict[ast.AST, type] = {}  # of the methods that were entered
        self._entered: set[object] = set()  # `x = x * 2` leaves it to the other assignments.

    def is_tensor(self, node: ast.expr | None, scope: Scope) -> bool:
        match node:
            case ast.Constant(value=None):
                return self._or_none
            case ast.IfExp(body=one, orelse=other):
                return self.is_tensor(one, scope) and self.is_tensor(other, scope)
            case ast.BinOp(left=one, right=other) | ast.Compare(left=one, comparators=[other]):
                return self.is_tensor(one, scope) or self.is_tensor(other, scope)
            case ast.UnaryOp(operand=inner) | ast.Subscript(value=inner):
                return self.is_tensor(inner, scope)
            case ast.Name(id=name):
                return self._is_tensor_variable(name, scope)
            case ast.Attribute(value=holder, attr=name):
                if cls := self._class_of(holder, scope):
                    return self.is_tensor_attribute(cls, name)
                return name in ("T", "mT", "data") and self.is_tensor(holder, scope)
            case ast.Call(func=callee):
                return self._gives_a_tensor(callee, scope)
        return False

    def is_tensor_attribute(self, cls: type, name: str) -> bool:
        if isinstance(member := inspect.getattr_static(cls, name, None), property) and member.fget:
            return names_a_tensor(member.fget.__annotations__.get("return"), or_none=self._or_none)
        if (cls, name) in self._entered:
            return True
        self._entered.add((cls, name))
        uses = list(uses_of_attribute(cls, name))
        self._owners |= {scope.function: cls for _, scope, is_sure in uses if is_sure}
        stores = [(node, scope) for node, scope, _ in uses if isinstance(node.ctx, ast.Store)]
        declared = [vars(base).get("__annotations__", {}).get(name) for base in cls.__mro__]
        is_declared = any(names_a_tensor(each, or_none=self._or_none) for each in declared)
        return (bool(stores) or is_declared) and all(self._stores_a_tensor(*each) for each in stores)

    def _class_of(self, node: ast.expr, scope: Scope) -> type | None:
        owner = self._owners.get(scope.function) if ast.unparse(node) == "self" else None
        return owner or self._known_class(node, scope)

    def _is_tensor_variable(self, name: str, scope: Scope) -> bool:
        if (scope.function, name) in self._entered:
            return True
        self._entered.add((scope.function, name))
        stores = scope.stores_of(name)
        if name in scope.parameters:
            is_given = names_a_tensor(scope.parameters[name], or_none=self._or_none)
            is_given = is_given and (self._or_none or not scope.may_be_none(name))
        else:
            is_given = bool(stores) or isinstance(scope.global_names.get(name), torch.Tensor)
        return is_given and all(self._stores_a_tensor(store, scope) for store in stores)

    def _stores_a_tensor(self, target: ast.expr, scope: Scope) -> bool:
        match scope.parents[target]:
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
                return self.is_tensor(value, scope)
        # Any other target gets a part of something, as in a loop.
        return isinstance(scope.parents[target], ast.AugAssign)

    def _gives_a_tensor(self, callee: ast.expr, scope: Scope) -> bool:
        function = scope.global_behind(callee)
        if function is None and isinstance(callee, ast.Attribute):
            function = getattr(self._class_of(callee.value, scope), callee.attr, None)
            if not inspect.isfunction(function):
                is_on_a_tensor = callee.attr in _OF_TENSORS_ALONE or self.is_tensor(callee.value, scope)
                return is_on_a_tensor and callee.attr not in _GIVES_NO_TENSOR
        if inspect.isfunction(function):
            return names_a_tensor(function.__annotations__.get("return"), or_none=self._or_none)
        if isinstance(function, type):
            return issubclass(function, torch.Tensor)
        is_torchs = str(getattr(function, "__module__", "")).startswith("torch")
        return is_torchs and not function.__name__.startswith(("is_", "get_", "numel"))


def functions_with(package: str, *patterns: str) -> Iterator[tuple[Scope, str]]:
    """Yield the functions in a package's loaded files that match all patterns, with their classes' names."""
    for module in [each for key, each in list(sys.modules.items()) if key.partition(".")[0] == package]:
        path = vars(module).get("__file__") or ""
        text = "".join(linecache.getlines(path))
        for top in syntax_tree(path).body if all(re.search(each, text) for each in patterns) else ():
            functions = (node for node in ast.walk(top) if isinstance(node, ast.FunctionDef))
            owner = f"{module.__name__}.{getattr(top, 'name', '')}"
            yield from ((Scope(function, vars(module), path), owner) for function in functions)


def uses_of_attribute(cls: type, name: str) -> Iterator[tuple[ast.Attribute, Scope, bool]]:
    """Yield where a library may use an attribute of a class, and whether it is surely that class's."""
    package = cls.__module__.partition(".")[0]
    classes = [each for each in (*cls.__mro__, *_subclasses(cls)) if each.__module__.startswith(package)]
    family = {f"{each.__module__}.{each.__name__}" for each in classes}
    names_one = "|".join(re.escape(each.__name__) for each in classes)
    for scope, owner in functions_with(package, rf"\.{name}\b", rf"\b({names_one})\b"):
        for node in (n for n in ast.walk(scope.function) if isinstance(n, ast.Attribute) and n.attr == name):
            is_on_self = ast.unparse(node.value) == "self"
            if owner in family or not is_on_self:
                yield node, scope, is_on_self


def goes_through_its_buffers(cls: type) -> bool:
    """Tell whether a class treats all its buffers alike, as one that resets them does."""
    uses = (*uses_of_attribute(cls, "buffers"), *uses_of_attribute(cls, "named_buffers"))
    return any(is_sure for *_, is_sure in uses)


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


class Flow:
    """Follows a tensor that an edit moves or casts, and collects the lines on which that may do harm.

    Verification has to run those. It raises Unsafe where the tensor goes to NumPy or another package.
    """

    def __init__(self, cls: type | None = None, unaffected: Collection[str] = ()) -> None:
        """`cls` is that of `self`. `unaffected` names tensors that already are as the edit makes this one."""
        self._cls, self._unaffected = cls, unaffected
        self._seen: set[object] = set()
        self.lines: set[Line] = set()

    def follow_attribute(self, name: str) -> None:
        if not self._cls or name in self._seen:
            return
        self._seen.add(name)
        for node, scope, is_sure in uses_of_attribute(self._cls, name):
            if isinstance(node.ctx, ast.Load):  # Another class may have an attribute of that name.
                (self if is_sure else Flow()).follow(node, scope, is_state=True)

    def follow(self, node: ast.AST, scope: Scope, *, is_state: bool = False) -> None:  # noqa: C901
        """A method may return state on the module's device. A function's result must not move unseen."""
        if node in self._seen:
            return
        self._seen.add(node)
        match parent := scope.parents[node]:
            case ast.Attribute(attr="numpy"):
                raise Unsafe
            case _ if _works_anywhere(parent):
                return
            case ast.Call() | ast.BinOp() | ast.Compare() | ast.Tuple() | ast.List() | ast.Subscript():
                if self._meets(node, parent, scope):
                    self.follow(parent, scope, is_state=is_state)
            case _ if targets := targets_of(parent):
                for target in targets:
                    self._follow_target(target, scope, is_state)
            case ast.Return() if is_state:
                self.follow_attribute(scope.function.name)
            case ast.Return():
                self.lines.add((scope.path, parent.lineno))
            case ast.expr() | ast.keyword():
                self.follow(parent, scope, is_state=is_state)

    def _meets(self, node: ast.AST, parent: ast.expr, scope: Scope) -> bool:
        """Note a line on which it meets something else. Tell whether the result may be moved or cast too."""
        callee = parent.func if isinstance(parent, ast.Call) and parent.func is not node else None
        package = scope.package_of(callee) if callee else ""
        if package not in ("", "torch", "math", scope.package):
            raise Unsafe
        held = (child for child in ast.iter_child_nodes(parent) if child is not node)
        operands = (child for child in held if not (child is callee and package == "torch"))
        children = (child.value if isinstance(child, ast.keyword) else child for child in operands)
        others = [child for child in children if isinstance(child, ast.expr) and not _is_no_tensor(child)]
        given = {name for name, kind in scope.parameters.items() if names_a_tensor(kind, or_none=False)}
        names = set(map(leading_name, others))
        is_settled = not names.isdisjoint([*self._unaffected, *given])
        is_a_method = leading_name(callee or parent) == "self" != leading_name(node)
        is_unknown_code = (isinstance(callee, ast.Name) or is_a_method) and package != "torch"
        meets_only_arguments = names <= scope.parameters.keys() - {"self"}
        if is_unknown_code or not (is_settled or meets_only_arguments):
            self.lines.add((scope.path, parent.lineno))
        return not is_settled

    def _follow_target(self, target: ast.expr, scope: Scope, is_state: bool) -> None:
        statement = scope.parents[target]
        if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
            self.follow_attribute(target.attr)
        elif isinstance(target, ast.Subscript) and scope.global_behind(target.value) is not None:
            raise Unsafe  # A cache would hand it to a call on another device.
        elif not isinstance(target, ast.Name | ast.Tuple) or isinstance(statement, ast.AugAssign):
            self.lines.add((scope.path, target.lineno))
        in_a_loop = isinstance(statement, ast.For | ast.comprehension)
        line = 0 if in_a_loop else getattr(statement, "end_lineno", 0)
        for name in (n for n in ast.walk(target) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)):
            for use in scope.uses_of(name.id, after_line=line):
                self.follow(use, scope, is_state=is_state)


def _works_anywhere(use: ast.AST) -> bool:
    match use:
        case ast.Attribute(attr=name):
            return name in _WORKS_ANYWHERE
        case ast.Call(func=ast.Name(id=name)):
            return name in _TAKES_ANY_TENSOR
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.FormattedValue():
            return True
    return False


def _is_no_tensor(node: ast.expr) -> bool:
    """Tell whether it is made of constants and sizes alone."""
    if isinstance(node, ast.Attribute | ast.Name):
        return getattr(node, "attr", "") in READS_NO_VALUES
    return all(_is_no_tensor(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))


def is_written_to(node: ast.AST, scope: Scope, seen: set[ast.AST] | None = None) -> bool:
    """Tell whether a tensor, or one that may share its memory, is written to or kept."""
    seen = seen or set()
    if node in seen:
        return False
    seen.add(node)
    match parent := scope.parents[node]:
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.keyword(arg="out"):
            return True
        case ast.Attribute(attr=name) if name.endswith("_") or name in (*READS_NO_VALUES, "clone"):
            return name.endswith("_") and not name.endswith("__")
        case ast.Call(func=callee, keywords=keywords) if callee is not node:
            says_so = ast.unparse(callee).endswith("_") or any(each.arg == "inplace" for each in keywords)
            return says_so or _callee_writes(node, parent, scope, seen)
        case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() | ast.For():
            targets = targets_of(parent)
            names = (each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
            if any(isinstance(target, ast.Attribute) for target in targets):
                return True
            if all(isinstance(target, ast.Subscript) for target in targets):  # Its values are copied.
                return False
            return any(variable_is_written_to(name, scope, parent.lineno, seen) for name in names)
        case ast.Subscript() | ast.Attribute() | ast.Call() | ast.IfExp() | ast.Tuple() | ast.List():
            return is_written_to(parent, scope, seen)
        case ast.Return():
            return any(is_written_to(call, caller, seen) for call, caller in _calls_of(scope))
    return False


def _calls_of(callee: Scope) -> Iterator[tuple[ast.Call, Scope]]:
    name = callee.function.name
    for scope, _ in functions_with(callee.package, rf"\b{name}\("):
        calls = (node for node in ast.walk(scope.function) if isinstance(node, ast.Call))
        yield from ((call, scope) for call in calls if ast.unparse(call.func).rpartition(".")[2] == name)


def variable_is_written_to(
    name: str, scope: Scope, after_line: int, seen: set[ast.AST] | None = None
) -> bool:
    later = (store for store in scope.stores_of(name) if store.lineno > after_line)
    uses = scope.uses_of(name, after_line=after_line)
    is_updated = any(isinstance(scope.parents[store], ast.AugAssign) for store in later)
    return is_updated or any(is_written_to(use, scope, seen) for use in uses)


def _callee_writes(argument: ast.AST, call: ast.Call, scope: Scope, seen: set[ast.AST]) -> bool:
    """Look into a function of the same file. What torch gives back may be a view of its argument."""
    name = ast.unparse(call.func).removeprefix("self.")
    functions = (node for node in ast.walk(syntax_tree(scope.path)) if isinstance(node, ast.FunctionDef))
    for function in (each for each in functions if each.name == name):
        inner = Scope(function, scope.global_names, scope.path)
        parameters = [each for each in inner.parameters if each != "self"]
        for value, parameter in zip(call.args, parameters, strict=False):
            if value is argument and variable_is_written_to(parameter, inner, 0, seen):
                return True
    kernel = getattr(torch.ops.aten, name.rpartition(".")[2], None)
    overloads = kernel.overloads() if kernel and hasattr(kernel, "overloads") else ()
    is_a_view = any(getattr(kernel, each).is_view for each in overloads)
    return (is_a_view or name in ("enumerate", "zip", "reversed")) and is_written_to(call, scope, seen)
