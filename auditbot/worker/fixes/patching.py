"""Puts a rewrite into the running library, so that what is checked is the text that an issue shows."""

import difflib
import importlib
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from msgspec.structs import replace

from auditbot.records.explanations import Edit, Rewrite

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def function_named(name: str) -> FunctionType:
    """Return the undecorated function for "module:Class.method"."""
    module, _, path = name.partition(":")
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part)
    function: FunctionType = inspect.unwrap(getattr(found, "fget", None) or getattr(found, "__func__", found))
    return function


def source_of_file(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename))


def edited(source: str, edits: Iterable[Edit]) -> str:
    lines = source.encode().splitlines(keepends=True)
    for edit in sorted(edits, reverse=True):
        before, after = lines[edit.line - 1][: edit.column], lines[edit.end_line - 1][edit.end_column :]
        lines[edit.line - 1 : edit.end_line] = [before + edit.text.encode() + after]
    return b"".join(lines).decode()


def edited_file(path: Path, edits: Iterable[Edit]) -> str:
    """Keep the file's line ends, or `git apply` would refuse the diff."""
    source = path.read_bytes().decode()
    ending = "\r\n" if "\r\n" in source else "\n"
    return edited(source, [replace(edit, text=edit.text.replace("\n", ending)) for edit in edits])


def make_rewrite(
    summary: str, name: str, file: str, edits: Iterable[Edit], default: tuple[str, str] | None = None
) -> Rewrite:
    path, in_order = Path(function_named(name).__code__.co_filename), tuple(sorted(edits))
    old, new = (re.findall(r".*\n|.+", edited_file(path, some)) for some in ((), in_order))
    lines = difflib.unified_diff(old, new, f"a/{file}", f"b/{file}")
    diff = "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines).removesuffix("\n")
    return Rewrite(summary=summary, function=name, file=file, edits=in_order, diff=diff, default=default)


class Patch:
    def __init__(self, rewrite: Rewrite) -> None:
        self._function = function_named(rewrite.function)
        self._default = rewrite.default
        old = self._function.__code__
        # The whole file is compiled but not run, so the function keeps its closure and `__future__` imports.
        source = edited(source_of_file(self._function), rewrite.edits)
        module = compile(source, old.co_filename, "exec", dont_inherit=True)
        self._code = min(
            (code for code in _code_objects(module) if code.co_qualname == old.co_qualname),
            key=lambda code: abs(code.co_firstlineno - old.co_firstlineno),  # Overloads share the name.
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        function = self._function
        before = function.__code__, function.__defaults__, function.__kwdefaults__
        function.__code__ = self._code
        if self._default:
            _set_default(function, *self._default)
        try:
            yield
        finally:
            function.__code__, function.__defaults__, function.__kwdefaults__ = before


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _set_default(function: FunctionType, parameter: str, value: str) -> None:
    if parameter in (function.__kwdefaults__ or {}):
        function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {parameter: value}
        return
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    function.__defaults__ = tuple(
        value if name == parameter else old for name, old in zip(names, defaults, strict=True)
    )
