"""What differs between two copies of a package, by function. Comments and docstrings are no difference."""

import ast
import difflib
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from auditbot.records.base import Record
from auditbot.records.digests import digest

OUTSIDE = "<module>"  # stands for all of a file that is in no function

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline(Record, array_like=True):
    """The digests of one file."""

    content: str
    parts: dict[str, str]  # by the qualified name of a function or a constant, or OUTSIDE


@dataclass(frozen=True, order=True)
class ChangedPart:
    file: str  # "kornia/image/draw.py"
    name: str  # "draw_line", "Shear.forward", a constant, or OUTSIDE

    @property
    def module(self) -> str:
        return self.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @property
    def function(self) -> str:
        """Return its name as a frame has it."""
        return f"{self.module}:{self.name}"


class Package:
    def __init__(self, folder: Path, name: str) -> None:
        """`folder` holds the package."""
        paths = [folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))]
        self.files = {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()
        }

    def outlines(self, known: Mapping[str, Outline]) -> dict[str, Outline]:
        """Outline every file. Parsing takes seconds, so those of `known` are taken where they still hold."""

        def outline(file: str, source: bytes) -> Outline:
            is_known = file in known and known[file].content == _checksum(source)
            return known[file] if is_known else _outline(source)

        return {file: outline(file, source) for file, source in self.files.items()}

    def changes_since(self, old: "Package") -> list[ChangedPart]:
        def differing(one: Package, other: Package) -> dict[str, Outline]:
            return {f: _outline(source) for f, source in one.files.items() if other.files.get(f) != source}

        return changes(differing(old, self), differing(self, old))

    def has_function(self, change: ChangedPart) -> bool:
        parts = _parts(_parse(self.files.get(change.file, b"")))
        return any(name == change.name and isinstance(node, _Function) for name, node in parts)

    def users_of(self, name: str) -> Iterator[ChangedPart]:
        """Yield each function and constant whose code has this name in it."""
        for file, source in self.files.items():
            if name.encode() in source:
                for part, node in _parts(_parse(source)):
                    names = (getattr(n, "id", None) or getattr(n, "attr", None) for n in ast.walk(node))
                    if name in names:
                        yield ChangedPart(file, part)

    def changed_lines(self, change: ChangedPart, old: "Package") -> list[int]:
        """Return the lines that show a change. For lines that were only deleted, it is the one before."""
        source = self.files.get(change.file, b"")
        matcher = difflib.SequenceMatcher(
            None, old.files.get(change.file, b"").splitlines(), source.splitlines()
        )
        edits = [(start, end) for tag, _, _, start, end in matcher.get_opcodes() if tag != "equal"]
        lines = [line for start, end in edits for line in range(start + 1, end + 1) or [max(start, 1)]]
        own = [node for name, node in _parts(_parse(source)) if name == change.name]
        inside = [n for n in lines if any(node.lineno <= n <= (node.end_lineno or n) for node in own)]
        return inside or (lines if source else [])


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
        return ast.Module([ast.Expr(ast.Constant(source))], [])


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


def _parts(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yield the functions, the methods and the module's constants. A closure is part of its function."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Function):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from _parts(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.Assign | ast.AnnAssign):
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            names = [target.id for target in targets if isinstance(target, ast.Name) and not prefix]
            yield from ((name, child) for name in names if not name.startswith("__"))
        else:
            yield from _parts(child, prefix)
