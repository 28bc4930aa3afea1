"""Finds a library's public functions and classes, each once.

An op is what a package exports, or a module lists in `__all__`. Subpackages that `import library`
leaves out count too. Its name is the shortest above its definition; other names and shims are aliases.
Tests and scripts are not imported, since importing a module runs it.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

from auditbot.protocol.error_kinds import describe
from auditbot.protocol.library_source import LibrarySource, forwarded_call
from auditbot.records.cases import Op
from auditbot.records.runs import LIKE_A_SCRIPT
from auditbot.worker.bench import CASE_ERRORS

_NOT_API = re.compile(r"_.*|conftest|setup|testing|tests?|test_.*|.*_tests?")
_SCRIPTS = re.compile(r"bin|(benchmark|demo|example|script)s?")
# Calls that only set a module up: `warnings.warn(...)`, `MODELS.register(...)`, `torch.manual_seed(0)`.
_SETTING_UP = re.compile(r"warn|deprecat|register|logg|seed|^set(attr|_)", re.IGNORECASE)


def discover(
    library: ModuleType, source: LibrarySource, in_manual: Sequence[str] = ()
) -> tuple[list[Op], dict[str, str]]:
    """Return the public ops, and the error of each public module that cannot be imported.

    `in_manual` names the classes and functions that are public although nothing exports them.
    """
    broken: dict[str, str] = {}
    list(_public_modules(library, broken))  # What looks like a script is none if a later module imports it.
    modules = {module.__name__: module for module in _public_modules(library, broken)}
    names_by_object: dict[Any, set[str]] = {}
    public, imported, defined = set(), set(), []
    for module in modules.values():
        for name, value in _definitions(module, library):
            target = _aliased(value, library)
            if _is_exported(module, name, value, modules, library):
                public.add(target)
            elif value.__module__ != module.__name__:
                imported.add(target)
                continue  # Imported for the module's own use.
            elif name in in_manual:
                public.add(target)
            elif value.__doc__ and not hasattr(module, "__all__"):
                defined.append((module, name, target))
            names_by_object.setdefault(target, set()).add(f"{module.__name__}.{name}")
    # What is documented, and never used by the library itself, can only be there for its users.
    unused = {
        target for module, name, target in defined if target not in imported and name not in _used_in(module)
    }
    ops = [_op(target, names_by_object[target], target in public, source) for target in public | unused]
    return sorted(ops, key=lambda op: op.name), broken


def _public_modules(module: ModuleType, broken: dict[str, str]) -> Iterator[ModuleType]:
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", ())):
        name = f"{module.__name__}.{found.name}"
        is_new = name not in sys.modules
        if _NOT_API.fullmatch(found.name) or (is_new and (name in broken or _SCRIPTS.fullmatch(found.name))):
            continue
        broken.pop(name, None)
        try:
            if is_new and not found.ispkg and (line := _script_line(name)):
                broken[name] = f"line {line} {LIKE_A_SCRIPT}"
                continue
            child = importlib.import_module(name)
        except CASE_ERRORS as error:
            broken[name] = describe(error)
        else:
            yield from _public_modules(child, broken)


def _script_line(name: str) -> int | None:
    """Return the first line at which a module does a script's work. One with `__all__` is no script."""
    spec = importlib.util.find_spec(name)
    loader = spec and spec.loader
    source = loader.get_source(name) if isinstance(loader, SourceFileLoader) else None
    nodes = list(_run_on_import(ast.parse(source or "")))
    if any(isinstance(node, ast.Name) and node.id == "__all__" for node in nodes):
        return None
    for node in nodes:
        match node:
            case ast.Expr(ast.Call(function)) if not _sets_up(function):
                return node.lineno
            case ast.While() | ast.FunctionDef(name="main") | ast.Attribute(attr="argv" | "parse_args"):
                return node.lineno
    return None


def _sets_up(function: ast.expr) -> bool:
    names = (getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(function))
    return any(map(_SETTING_UP.search, names))


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield all but what is inside definitions, and inside `if __name__ == "__main__"`."""
    for child in ast.iter_child_nodes(node):
        yield child
        is_guard = isinstance(child, ast.If) and "__main__" in ast.unparse(child.test)
        if not is_guard and not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _run_on_import(child)


def _definitions(module: ModuleType, library: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in {*vars(module), *getattr(module, "__all__", ())}:
        with suppress(*CASE_ERRORS):  # A name in `__all__` may load lazily, and fail.
            if not name.startswith("_") and _is_own_callable(value := getattr(module, name), library):
                yield name, value


def _is_own_callable(value: Any, library: ModuleType) -> bool:
    if inspect.isclass(value):
        if issubclass(value, Enum | BaseException | tuple | dict):
            return False
    elif not callable(value) or not inspect.isfunction(inspect.unwrap(value)):
        return False
    return bool(value.__module__.partition(".")[0] == library.__name__.partition(".")[0])


def _is_exported(
    module: ModuleType, name: str, value: Any, modules: dict[str, ModuleType], library: ModuleType
) -> bool:
    if hasattr(module, "__path__") or module is library or name in getattr(module, "__all__", ()):
        return True
    if hasattr(module, "__all__") or value.__module__ != module.__name__:
        return False
    # With no list of exports, a module is the API unless its package offers one of its own.
    package = modules[module.__name__.rpartition(".")[0]]
    return package is library or not any(_definitions(package, library))


@functools.cache
def _used_in(module: ModuleType) -> set[str]:
    """Return the names that a module's code reads, outside the definition of that name."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, SyntaxError):
        return set(vars(module))
    return {
        node.id
        for statement in tree.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and node.id != getattr(statement, "name", None)
    }


def _aliased(value: Any, library: ModuleType) -> Any:
    """Return what a shim stands for: one that forwards `*args`, or a deprecated one of the same name."""
    function = inspect.unwrap(value)
    if not inspect.isfunction(function):
        return value
    is_deprecated = "deprecated" in (function.__doc__ or "").strip().partition("\n")[0].lower()
    if function.__code__.co_argcount and not is_deprecated:
        return value
    with suppress(OSError, SyntaxError, KeyError, AttributeError):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        first, *attributes = ast.unparse(definition.body[-1].value.func).split(".")
        # Statically, since touching a lazy loader may start an installation.
        target = functools.reduce(inspect.getattr_static, attributes, function.__globals__[first])
        if type(target) in (type, FunctionType) and _is_own_callable(target, library):
            is_renamed = is_deprecated and target.__name__ == function.__name__
            return target if is_renamed or forwarded_call(definition) else value
    return value


def _op(target: Any, names: set[str], exported: bool, source: LibrarySource) -> Op:
    def rank(name: str) -> tuple[bool, bool, int, str]:
        module, _, last = name.rpartition(".")
        is_above_definition = f"{target.__module__}.".startswith(f"{module}.")
        is_shim = resolve(name) is not target
        return is_shim, last != target.__name__ or not is_above_definition, name.count("."), name

    own_name = f"{target.__module__}.{target.__name__}"
    if all(resolve(name) is not target for name in names) and "._" not in own_name:
        names = names | {own_name}
    name, *aliases = sorted(names, key=rank)
    path = getattr(inspect.getmodule(target), "__file__", None) or ""
    frame = source.frame(path, target.__qualname__, 0)
    about_mps = tuple(text for text in (inspect.getdoc(target) or "").split("\n\n") if "MPS" in text)
    return Op(name, frame.function, frame.location, tuple(aliases), exported, about_mps)


def resolve(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute, None)
