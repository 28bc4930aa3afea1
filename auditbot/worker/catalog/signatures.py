"""Reads what a signature and its docstring say about a parameter."""

import ast
import inspect
import re
import textwrap
from typing import Any

from auditbot.worker.catalog.drafts import entry_point

_SEQUENCES = {"tuple", "list", "sequence", "iterable", "size"}
_UNIONS = {"Union", "Optional", "Annotated"}
_SHAPE = re.compile(r"[(\[]((?:[\w*.]{1,20}, ?){1,6}[\w*.]{1,20}|[A-Z*],?)[)\]]")
_NEXT_PARAMETER = re.compile(r"\n\s*\n|\n\s*(?:- )?\w+(?: \([^\n]*\))?:(?:\s|$)")


def package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def public_methods(cls: type) -> list[str]:
    """Return the public methods that a class has from its own library, nearest first."""
    bases = [base for base in cls.__mro__ if package_of(base) == package_of(cls)]
    names = (name for base in bases for name, value in vars(base).items() if inspect.isroutine(value))
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def annotated_types(parameter: inspect.Parameter) -> list[ast.expr]:
    """Return the members of a parameter's annotation, which may be a union or a string."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return []
    try:
        text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
        return _members(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return []


def _members(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return _members(node.left) + _members(node.right)
    if isinstance(node, ast.Subscript) and type_name(node) in _UNIONS:
        items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return [member for item in items for member in _members(item)]
    return [node]


def type_name(node: ast.expr) -> str:
    """Return "Tensor" for `torch.Tensor`, and "tuple" for `tuple[int, int]`."""
    return ast.unparse(node).partition("[")[0].rpartition(".")[2].strip("'\")")


def takes(parameter: inspect.Parameter, name: str) -> bool:
    """Tell whether a parameter's annotation names this type."""
    return name in map(type_name, annotated_types(parameter))


def accepts(parameter: inspect.Parameter, value: Any) -> bool:
    """Tell whether a value obeys the annotation. A wrong type may pass on the CPU alone."""
    members = annotated_types(parameter)
    return not members or any(_is_instance(value, member) for member in members)


def _is_instance(value: Any, member: ast.expr) -> bool:
    name = type_name(member).lower()
    if name in ("any", "object") or (name == "float" and type(value) is int):
        return True
    if name in _SEQUENCES and isinstance(value, list | tuple):
        holds_tensors = any(type(item).__name__ == "Tensor" for item in value)
        return holds_tensors == ("Tensor" in ast.unparse(member)) or not isinstance(member, ast.Subscript)
    if name == "literal":
        return repr(value) in ast.unparse(member)
    if name == "none":
        return value is None
    return name in (base.__name__.lower() for base in type(value).__mro__)


def description(target: Any, method: str | None, parameter: str) -> str:
    """Return what the docstrings of a method, and of its class or function, say about a parameter."""
    called = getattr(target, method or entry_point(target) or "", None)
    pattern = rf"^[ \t]*(?:- |:param )?{re.escape(parameter)}(?: \([^\n]*\))?:"
    docstrings = filter(None, (called.__doc__ if called else None, target.__doc__))
    starts = (re.search(pattern, docstring, re.MULTILINE | re.IGNORECASE) for docstring in docstrings)
    return " ".join(
        _NEXT_PARAMETER.split(start.string[start.end() :], maxsplit=1)[0] for start in starts if start
    )


def documented_shape(target: Any, method: str | None, parameter: str) -> list[str]:
    """Return a shape such as ["B", "3", "H", "W"] from the parameter's description, or nothing."""
    for found in _SHAPE.finditer(description(target, method, parameter)):
        shape = [size.strip() for size in found[1].split(",") if size.strip()]
        if any(size[0].isupper() or size == "*" for size in shape):  # Not a range, nor (x, y).
            return shape
    return []


def fits(sizes: tuple[int, ...], shape: list[str]) -> bool:
    """Tell whether a tensor's sizes agree with a documented shape."""
    if shape[0] in ("*", "..."):
        shape = shape[1:]
        sizes = sizes[max(len(sizes) - len(shape), 0) :]
    if "*" in shape or "..." in shape:
        return True
    pairs = zip(sizes, shape, strict=False)
    return len(sizes) == len(shape) and all(size == int(name) for size, name in pairs if name.isdigit())


def compared_with(target: Any, name: str) -> list[str]:
    """Return the words that the source compares an option with, as in `mode == "fast"`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(target)))
    except (OSError, TypeError, SyntaxError):
        return []
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare))
    parts = (
        part for test in tests if ast.unparse(test.left) in (name, f"self.{name}") for part in ast.walk(test)
    )
    return [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
