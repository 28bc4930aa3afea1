"""What differs between two copies of a package, part by part. Comments and docstrings are no difference."""

import ast
import copy
import difflib
import filecmp
import functools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

OUTSIDE = "<module>"  # stands for the statements of a file that define no name

Function = ast.FunctionDef | ast.AsyncFunctionDef
_NEVER_READ = (".pyc", ".pyi", ".md", ".rst", "py.typed")


@dataclass(frozen=True, order=True)
class SourcePart:
    file: str  # "kornia/image/draw.py"
    name: str = OUTSIDE  # "draw_line", "Shear.forward", a class, a constant or an imported name

    @property
    def module(self) -> str:
        return self.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @property
    def function(self) -> str:
        """Return its name as a frame has it."""
        return f"{self.module}:{self.name}"

    @property
    def is_data(self) -> bool:
        return not self.file.endswith(".py")


class Package:
    """The files of the package `name` in `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        paths = filter(Path.is_file, [folder / f"{name}.py", *sorted((folder / name).rglob("*"))])
        names = [path.relative_to(folder).as_posix() for path in paths]
        self.files = {file: (folder / file).read_bytes() for file in names if file.endswith(".py")}
        self.data_files = {f for f in names if not f.endswith((".py", *_NEVER_READ)) and "/." not in f}

    def parts_in(self, file: str) -> list[tuple[SourcePart, ast.stmt]]:
        return [(SourcePart(file, name), node) for name, node in _parts_of(self.files.get(file, b""))]

    def nodes(self, part: SourcePart) -> list[ast.stmt]:
        return [node for name, node in _parts_of(self.files.get(part.file, b"")) if name == part.name]

    def walk(self, part: SourcePart) -> Iterator[ast.AST]:
        return (node for top in self.nodes(part) for node in ast.walk(top))

    def has_function(self, part: SourcePart) -> bool:
        return any(isinstance(node, Function) for node in self.nodes(part))

    def lines_of_code(self, part: SourcePart) -> set[int]:
        """Return the lines of a function that run when it is called."""
        bodies = (node.body for node in self.nodes(part) if isinstance(node, Function))
        inside = {line for body in bodies for line in range(body[0].lineno, span(body[-1]).stop)}
        return inside & _lines_of_code(self.files.get(part.file, b""))


class Diff:
    """The parts in which two copies of a package differ."""

    def __init__(self, before: Package, after: Package, submodules: Iterable[str] = ()) -> None:
        """`submodules` are the folders of those that git says have changed."""
        self.before, self.after = before, after
        parts = set[SourcePart]()
        for file in {file for file, _ in before.files.items() ^ after.files.items()}:
            old, new = (_outline(side.files.get(file, b"")) for side in (before, after))
            parts |= {SourcePart(file, name) for name, _ in old.items() ^ new.items()}
            if _order(old, among=new) != _order(new, among=old):  # What runs on import depends on it too.
                parts.add(SourcePart(file))
        shared = before.data_files & after.data_files
        same = filecmp.cmpfiles(before.folder, after.folder, shared, shallow=False)[0]
        data = (before.data_files | after.data_files) - set(same)
        # A submodule that is checked out shows in its files.
        absent = (name for name in submodules if not any((after.folder / name).glob("*")))
        self.parts = sorted(parts | set(map(SourcePart, (*data, *absent))))

    def lines_of(self, part: SourcePart) -> list[int]:
        """Return the lines that show a change. For lines that were only deleted, it is the one before."""
        lines = [line for _, new in self.edits(part.file) for line in new or [max(new.start - 1, 1)]]
        own = self.after.nodes(part)
        inside = [n for n in lines if any(n in span(node) for node in own)]
        return inside or (lines if self.after.files.get(part.file) else [])

    def edits(self, file: str) -> list[tuple[range, range]]:
        """Return the numbers of the lines that each edit took out, and of those that it put in."""
        return _edits(*(side.files.get(file, b"") for side in (self.before, self.after)))


def span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _order(names: Iterable[str], *, among: Collection[str]) -> list[str]:
    """Leave out the methods, which may stand in any order."""
    return [name for name in names if name in among and "." not in name]


@functools.lru_cache(maxsize=256)
def _edits(old: bytes, new: bytes) -> list[tuple[range, range]]:
    opcodes = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines()).get_opcodes()
    return [(range(a + 1, b + 1), range(c + 1, d + 1)) for tag, a, b, c, d in opcodes if tag != "equal"]


def _parse(source: bytes) -> ast.Module:
    """A file that cannot be parsed differs as a whole. Importing it will say what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.fix_missing_locations(ast.Module([ast.Expr(ast.Constant(source))], []))


@functools.lru_cache(maxsize=256)
def _lines_of_code(source: bytes) -> set[int]:
    def lines_in(code: CodeType) -> Iterator[int]:
        yield from (line for _, _, line in code.co_lines() if line)
        for inner in code.co_consts:
            yield from lines_in(inner) if isinstance(inner, CodeType) else ()

    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return set(lines_in(compile(_parse(source), "<source>", "exec", dont_inherit=True)))
    return set()


def _outline(source: bytes) -> dict[str, str]:
    """Return each part's name with its syntax."""
    tree = _parse(source)
    for block in (getattr(node, name, None) for node in ast.walk(tree) for name in node._fields):
        if isinstance(block, list):
            block[:] = [statement for statement in block if not _is_only_text(statement)]
    dumps: dict[str, str] = defaultdict(str)  # A property has several functions of one name.
    for name, node in _parts(tree.body):
        dumps[name] += ast.dump(node)
    return dumps


def _is_only_text(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


@functools.lru_cache(maxsize=4096)
def _parts_of(source: bytes) -> list[tuple[str, ast.stmt]]:
    return list(_parts(_parse(source).body))


def _parts(statements: Iterable[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each statement of a module under the names that it defines or changes.

    A closure is part of its function, and `TABLE[key] = value` is part of `TABLE`. A statement such as
    `if` is part of all that it holds.
    """
    for statement in statements:
        if isinstance(statement, Function):
            yield statement.name, statement
        elif isinstance(statement, ast.ClassDef):
            yield from _parts_of_class(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                alone = copy.copy(statement)
                alone.names = [alias]
                yield alias.asname or alias.name.partition(".")[0], alone
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
            yield from ((name, statement) for name in names)
        elif held := list(_parts(_statements_in(statement))):
            yield from held
            yield from ((name, _head_of(statement)) for name in dict(held))
        else:
            yield OUTSIDE, statement


def _parts_of_class(node: ast.ClassDef) -> Iterator[tuple[str, ast.stmt]]:
    """Each method is a part. The class's own is what is left: its bases, decorators and attributes."""
    rest = copy.copy(node)
    rest.body = [statement for statement in node.body if not isinstance(statement, Function | ast.ClassDef)]
    yield node.name, rest
    members = _parts(statement for statement in node.body if statement not in rest.body)
    yield from ((f"{node.name}.{name}", member) for name, member in members)


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.stmt) else _statements_in(child)


def _head_of(statement: ast.stmt) -> ast.stmt:
    """Return what decides whether the statements inside run, such as the test of an `if`."""
    holders = [statement, *getattr(statement, "items", ()), *getattr(statement, "handlers", ())]
    tests = [child for node in holders for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    return ast.copy_location(ast.Expr(ast.Tuple(tests, ast.Load())), statement)
