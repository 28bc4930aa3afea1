"""What differs between two copies of a package, by function. Comments and docstrings are no difference."""

import ast
import difflib
import functools
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from auditbot.records.base import Record, digest

OUTSIDE = "<module>"  # stands for all of a file that is in no function

_ABOUT_A_SETTING = re.compile(
    r"is_(mps|cpu|cuda)|\bmps|device\.type|dtype (==|!=|in|not in)|float16|half|_grad|contiguous|autocast"
)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline(Record, array_like=True):
    """The digests of one file."""

    content: str
    parts: dict[str, str]  # by the name of each function, constant and import


@dataclass(frozen=True, order=True)
class ChangedPart:
    file: str  # "kornia/image/draw.py"
    name: str  # "draw_line", "Shear.forward", a constant, an imported name, or OUTSIDE

    @property
    def module(self) -> str:
        return self.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @property
    def function(self) -> str:
        """Return its name as a frame has it."""
        return f"{self.module}:{self.name}"


class Package:
    """The Python files of the package `name` in `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        paths = [folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))]
        self.files = {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()
        }

    def outlines(self, known: Mapping[str, Outline]) -> dict[str, Outline]:
        """Outline every file. Parsing takes seconds, so an unchanged file keeps its `known` outline."""

        def outline(file: str, source: bytes) -> Outline:
            is_known = file in known and known[file].content == _checksum(source)
            return known[file] if is_known else _outline(source)

        return {file: outline(file, source) for file, source in self.files.items()}

    def has_function(self, change: ChangedPart) -> bool:
        return any(isinstance(node, _Function) for node in self.nodes(change))

    def branches_on_the_setting(self, change: ChangedPart) -> bool:
        """Tell whether a function may take a path that no plain call on the CPU takes."""
        inner = (node for part in self.nodes(change) for node in ast.walk(part))
        return any(
            _ABOUT_A_SETTING.search(ast.unparse(n.test)) for n in inner if isinstance(n, ast.If | ast.IfExp)
        )

    def users_of(self, used: ChangedPart) -> Iterator[ChangedPart]:
        """Yield the parts that name a module's function, constant or import, or that import it."""
        if not self.nodes(used):
            return
        for file, source in self.files.items():
            if used.name.encode() in source:
                is_in_scope = file == used.file or b"import *" in source
                for name, node in _parts_of(source):
                    is_named = used.name in _names(node, in_scope=is_in_scope)
                    if is_named or _imported(node, file) == used.function:
                        yield ChangedPart(file, name)

    def nodes(self, change: ChangedPart) -> list[ast.stmt]:
        return [node for name, node in _parts_of(self.files.get(change.file, b"")) if name == change.name]


class Diff:
    """The parts in which two copies of a package differ."""

    def __init__(self, before: Package, after: Package) -> None:
        def differing(one: Package, other: Package) -> dict[str, Outline]:
            return {f: _outline(source) for f, source in one.files.items() if other.files.get(f) != source}

        self.before, self.after = before, after
        self.parts = changes(differing(before, after), differing(after, before))

    def lines_of(self, change: ChangedPart) -> list[int]:
        """Return the lines that show a change. For lines that were only deleted, it is the one before."""
        old, new = (package.files.get(change.file, b"").splitlines() for package in (self.before, self.after))
        opcodes = difflib.SequenceMatcher(None, old, new).get_opcodes()
        edits = [(start, end) for tag, _, _, start, end in opcodes if tag != "equal"]
        lines = [line for start, end in edits for line in range(start + 1, end + 1) or [max(start, 1)]]
        own = self.after.nodes(change)
        inside = [n for n in lines if any(node.lineno <= n <= (node.end_lineno or n) for node in own)]
        return inside or (lines if new else [])


def changes(old: Mapping[str, Outline], new: Mapping[str, Outline]) -> list[ChangedPart]:
    found = set()
    for file in {*old, *new}:
        before, after = (side[file].parts if file in side else {} for side in (old, new))
        found |= {ChangedPart(file, name) for name, _ in before.items() ^ after.items()}
    return sorted(found)


def _checksum(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _parse(source: bytes) -> ast.Module:
    """A file that cannot be parsed differs as a whole. Importing it will say what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([ast.Raise(ast.Constant(source))], [])


def _outline(source: bytes) -> Outline:
    tree = _parse(source)
    _drop(tree, lambda node: isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", 0), str))
    dumps = defaultdict(list)  # A property has several functions of one name.
    for name, node in _parts(tree):
        dumps[name].append(ast.dump(node))
    _drop(tree, lambda node: isinstance(node, _Function))
    if tree.body:
        dumps[OUTSIDE].append(ast.dump(tree))
    return Outline(_checksum(source), {name: digest(texts) for name, texts in dumps.items()})


def _drop(tree: ast.AST, is_unwanted: Callable[[ast.AST], bool]) -> None:
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = [child for child in value if not is_unwanted(child)]


@functools.lru_cache(maxsize=1024)
def _parts_of(source: bytes) -> list[tuple[str, ast.stmt]]:
    return list(_parts(_parse(source)))


def _parts(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yield the functions and methods, and the module's constants and imported names.

    A closure is part of its function, and `TABLE[key] = value` is part of `TABLE`.
    """
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from _parts(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.ImportFrom) and not prefix:
            for alias in child.names:
                alone = ast.ImportFrom(child.module, [alias], child.level)
                yield alias.asname or alias.name, ast.copy_location(alone, child)
        elif isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr) and not prefix:
            start = re.match(r"(?!__)\w+", ast.unparse(child))
            yield from [(start[0], child)] if start else ()
        else:
            yield from _parts(child, prefix)


def _imported(node: ast.stmt, file: str) -> str | None:
    """Return what an import takes, as "module:name"."""
    if not isinstance(node, ast.ImportFrom):
        return None
    package = file.split("/")[: -node.level] if node.level else []
    return f"{'.'.join(filter(None, (*package, node.module)))}:{node.names[0].name}"


@functools.lru_cache(maxsize=32768)
def _names(node: ast.stmt, *, in_scope: bool) -> frozenset[str]:
    """Return the attributes that code names, and with `in_scope` the names that stand by themselves.

    It is cached because a large change asks about the same code thousands of times.
    """
    fields = ("attr", "id") if in_scope else ("attr",)
    return frozenset(getattr(inner, field, "") for inner in ast.walk(node) for field in fields)
