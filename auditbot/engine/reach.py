"""Which ops can a change affect? The source says which code names which, and a sweep which ran which."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from auditbot.engine.changes import OUTSIDE, Function, Package, SourcePart
from auditbot.errors import InputError
from auditbot.records.cases import Op
from auditbot.runs import folder
from auditbot.terminal import note

# By op, the functions that its calls run, each with how many functions stand above it.
Reaches = Mapping[str, Mapping[str, int]]

_ABOUT_A_SETTING = re.compile(
    r"mps|cpu|cuda|gpu|device\.type|dtype (==|!=|in|not in|is)|float16|half|_grad|contiguous|autocast"
)


def reaches_of_run(run: Path, library: str) -> Reaches:
    on = folder.read_run(run).environment
    if on.library != library:
        raise InputError(
            f"The run in {run} is of {on.library}, not of {library}. Give --run a sweep of {library}, "
            "name the library with --library, or leave --run out."
        )
    reaches = {m.op: m.reaches for m in folder.read_journal(run) if m.reaches}
    if not reaches:
        note(f"Note: the run in {run} does not say which functions its ops reach, so it is not used.")
    return reaches


class Callers:
    """Follows the names in the source from a part up to the ops. It errs towards too many."""

    def __init__(self, source: Package, ops: Iterable[Op], seen_in_a_sweep: Reaches) -> None:
        self._source, self._seen = source, seen_in_a_sweep
        self._ops: dict[str, set[str]] = defaultdict(set)  # by each dotted name that leads to them
        for op in ops:
            for name in (op.name, *op.aliases, op.definition.replace(":", ".")):
                self._ops[name].add(op.name)
        self._users = functools.cache(lambda part: set(self._users_of(part)))
        self._uses = functools.cache(self._uses_in)
        self._branches = functools.cache(self._branches_on_the_setting)
        self._closure = functools.cache(self._parts_above)
        self.of = functools.cache(self._ops_above)

    def in_order(self, changed: Iterable[SourcePart]) -> list[str]:
        """Return the ops, most direct callers first. At each depth the changes take turns."""
        ranks = []
        for part in changed:
            nearest = sorted((depth, op) for op, depth in self.of(part).items())
            ranks += [(depth, turn, op) for turn, (depth, op) in enumerate(nearest)]
        return list(dict.fromkeys(op for *_, op in sorted(ranks)))

    def readers_of(self, part: SourcePart) -> list[SourcePart]:
        """Return the nearest functions that depend on a constant, an import or a class's attributes."""
        above = self._above({part}, past_functions=False)
        methods = (
            each for each, _ in self._source.parts_in(part.file) if each.name.startswith(f"{part.name}.")
        )
        return [each for each in (*above, *methods) if self._source.has_function(each)]

    def signs_of(self, part: SourcePart, *, is_new: bool) -> set[str]:
        """Return the functions and classes of which an op must reach one, if it can reach the part at all.

        What an op reaches is known for its plain calls on the CPU. So the functions that name the part
        count too, and all further up that may take another path on a device or in a setting.
        """
        source, owner = self._source, part.name.rpartition(".")[0]
        direct = self._users(part) if source.has_function(part) and not owner else {part}
        signs = {part, *direct, *(each for each in self._closure(part) if self._branches(each))}
        if owner and (is_new or not source.nodes(part)):  # A method may take the place of an inherited one.
            signs.add(SourcePart(part.file, owner))
        elif not owner:
            signs |= {reader for each in direct for reader in self.readers_of(each)}
        if not self._ops_among(self._above({part})):
            signs |= self._closure(part).keys()
        return {each.function for each in signs}

    def _branches_on_the_setting(self, part: SourcePart) -> bool:
        inner = (node for top in self._source.nodes(part) for node in ast.walk(top))
        tests = (node.test for node in inner if isinstance(node, ast.If | ast.IfExp))
        return any(_ABOUT_A_SETTING.search(ast.unparse(test)) for test in tests)

    def _parts_above(self, part: SourcePart) -> dict[SourcePart, int]:
        above = self._above({part, *self._callers_of_method(part)})
        if not self._ops_among(above) and self._source.has_function(part):  # It may be kept in a table.
            return self._above({part, SourcePart(part.file), *self._decorators_of(part)})
        return above

    def _ops_above(self, part: SourcePart) -> dict[str, int]:
        """Return the ops that may depend on a part, each with the number of calls that lie between."""
        seen = {op: reached[part.function] for op, reached in self._seen.items() if part.function in reached}
        return self._ops_among(self._closure(part)) | seen

    def _ops_among(self, depths: Mapping[SourcePart, int]) -> dict[str, int]:
        deepest_first = reversed(list(depths.items()))
        return {op: n for part, n in deepest_first for op in self._ops.get(f"{part.module}.{part.name}", ())}

    def _above(self, parts: set[SourcePart], *, past_functions: bool = True) -> dict[SourcePart, int]:
        depths: dict[SourcePart, int] = {}
        depth = 0
        while parts:
            level = set(parts)
            while level:  # An import, or the step from a method to its class, is no further call.
                depths |= dict.fromkeys(sorted(level), depth)
                followed = [part for part in level if past_functions or not self._source.has_function(part)]
                users = {user for part in followed for user in self._users(part)} - depths.keys()
                level = {user for user in users if not self._source.has_function(user)}
                parts |= users
            parts, depth = parts - depths.keys(), depth + 1
        return depths

    def _users_of(self, used: SourcePart) -> Iterator[SourcePart]:
        owner, _, name = used.name.rpartition(".")
        if used.is_data:
            yield from self._naming_the_file(used.file)
        elif owner:  # Whoever has an object of the class may call the method.
            yield SourcePart(used.file, owner)
        elif name == OUTSIDE:
            parts = self._source.parts_in(used.file)
            yield from (part for part, node in parts if not isinstance(node, ast.Import | ast.ImportFrom))
        elif not name.startswith("__"):  # such as `__all__`
            yield from self._uses(used.file).get(name, ())
            for file in self._files_with(name):
                yield from (
                    user for key in (used.function, f".{name}") for user in self._uses(file).get(key, ())
                )
            for file in self._files_with("import *"):
                if f"{used.module}:*" in self._uses(file):
                    yield SourcePart(file, name)

    def _files_with(self, text: str) -> list[str]:
        wanted, files = text.encode(errors="replace"), self._source.files
        whole_word = re.compile(re.escape(wanted) + rb"(?!\w)")
        return [file for file, source in files.items() if wanted in source and whole_word.search(source)]

    def _uses_in(self, file: str) -> dict[str, set[SourcePart]]:
        """Return the parts of a file by what they name.

        That is "name" for one in the file's scope, "module:name" for an import, and ".name" for what
        is taken from a module of the package or looked up by a string.
        """
        uses: dict[str, set[SourcePart]] = defaultdict(set)
        nodes = [(part, node) for part, top in self._source.parts_in(file) for node in ast.walk(top)]
        imports = [(part, *pair) for part, node in nodes for pair in _imports(node, file)]
        modules = {name for _, name, origin in imports if origin.startswith(self._source.name)}
        looks_up = any(word in self._source.files.get(file, b"") for word in (b"getattr(", b"import_module("))
        for part, _, origin in imports:
            uses[origin].add(part)
        for part, node in nodes:
            if isinstance(node, ast.Name):
                uses[node.id].add(part)
            elif isinstance(node, ast.Attribute) and _root_of(node) in modules:
                uses[f".{node.attr}"].add(part)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                uses[node.value].add(part)
                uses[f".{node.value}"].update([part] * looks_up)
        return uses

    def _naming_the_file(self, file: str) -> Iterator[SourcePart]:
        """Yield the parts with a string that names a data file or its folder, or else the code beside it."""
        path = PurePosixPath(file)
        for word in (path.name, path.stem, *[path.parent.name] * (len(path.parts) > 2), path.suffix or None):
            texts = (
                pair for each in (self._files_with(word) if word else ()) for pair in self._uses(each).items()
            )
            if users := {user for text, parts in texts if word in text.split("/") for user in parts}:
                yield from users
                return
        yield from (
            SourcePart(each) for each in self._source.files if PurePosixPath(each).parent == path.parent
        )

    def _callers_of_method(self, method: SourcePart) -> Iterator[SourcePart]:
        """Yield the functions that call a method of this name on an argument whose class they do not say."""
        owner, _, name = method.name.rpartition(".")
        for file in self._files_with(f".{name}") if owner else ():
            for part, function in self._source.parts_in(file):
                arguments = function.args.args if isinstance(function, Function) else []
                untyped = {each.arg for each in arguments if not each.annotation} - {"self", "cls"}
                attributes = (
                    (n for n in ast.walk(function) if isinstance(n, ast.Attribute)) if untyped else ()
                )
                if any(node.attr == name and _root_of(node) in untyped for node in attributes):
                    yield part

    def _decorators_of(self, part: SourcePart) -> Iterator[SourcePart]:
        """Yield the names in a function's decorators, and the whole files from which they are imported."""
        functions = (node for node in self._source.nodes(part) if isinstance(node, Function))
        inner = (n for function in functions for each in function.decorator_list for n in ast.walk(each))
        for used in (SourcePart(part.file, node.id) for node in inner if isinstance(node, ast.Name)):
            origins = {origin for node in self._source.nodes(used) for _, origin in _imports(node, part.file)}
            modules = {origin.partition(":")[0] for origin in origins}
            yield from (whole for whole in map(SourcePart, self._source.files) if whole.module in modules)


def _imports(node: ast.AST, file: str) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with what it takes: "module", or "module:name"."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = file.split("/")[: -node.level] if node.level else []
        module = ".".join(filter(None, (*package, node.module)))
        yield from ((alias.asname or alias.name, f"{module}:{alias.name}") for alias in node.names)


def _root_of(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
