"""Which ops can a change affect? The source says which code names which, and a sweep which ran which."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from auditbot.engine.changes import OUTSIDE, Function, Package, SourcePart
from auditbot.protocol.library_source import leading_name
from auditbot.records.cases import Op

# By op, the functions that its calls run, each with how many functions stand above it.
Reaches = Mapping[str, Mapping[str, int]]

_ABOUT_A_SETTING = re.compile(
    r"mps|cpu|cuda|gpu|device\.type|dtype (==|!=|in|not in|is)|float16|half|_grad|contiguous|autocast"
)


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

    def readers_of(self, part: SourcePart) -> list[SourcePart]:
        """Return the nearest functions that depend on a constant, an import or a class's attributes."""
        above = self._above({part}, past_functions=False)
        in_its_file = (each for each, _ in self._source.parts_in(part.file))
        methods = (each for each in in_its_file if each.name.startswith(f"{part.name}."))
        return [each for each in (*above, *methods) if self._source.has_function(each)]

    def ways_to(self, part: SourcePart, *, is_added_or_removed: bool) -> set[str]:
        """Return the functions and classes of which an op must run one, if it can get to a part at all.

        What an op runs is known only for its plain calls on the CPU, so this is more than the part.
        """
        above, owner = self._closure(part), part.name.rpartition(".")[0]
        if not self._ops_among(self._above({part})):  # No op names it, so a table may call it.
            return {each.function for each in above}
        naming_it = self._users(part) if self._source.has_function(part) and not owner else {part}
        made_on_import = {each for each in above if self._is_made_on_import(each, above)}
        readers = {reader for each in naming_it | made_on_import for reader in self.readers_of(each)}
        with_other_paths = set(filter(self._branches, above))
        # A method may take the place of an inherited one.
        its_class = {SourcePart(part.file, owner)} if owner and is_added_or_removed else set()
        ways = {part} | naming_it | made_on_import | readers | with_other_paths | its_class
        return {each.function for each in ways}

    def _is_made_on_import(self, part: SourcePart, above: Collection[SourcePart]) -> bool:
        """Tell whether it is a constant, or a class with an attribute that depends on one of these parts."""
        nodes = self._source.nodes(part)
        members = (each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body)
        attributes = (each for each in members if isinstance(each, ast.Assign | ast.AnnAssign))
        values = (each.value for each in attributes if each.value)
        names = {node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)}
        is_constant = any(isinstance(node, ast.Assign | ast.AnnAssign) for node in nodes)
        return is_constant or any(SourcePart(part.file, name) in above for name in names)

    def _branches_on_the_setting(self, part: SourcePart) -> bool:
        tests = (node.test for node in self._source.walk(part) if isinstance(node, ast.If | ast.IfExp))
        return any(_ABOUT_A_SETTING.search(ast.unparse(test)) for test in tests)

    def _parts_above(self, part: SourcePart) -> dict[SourcePart, int]:
        above = self._above({part, *self._callers_of_method(part), *self._written_by(part)})
        if self._ops_among(above):
            return above
        # No op names it. It may be a function that is kept in a table, or the import that fills one.
        files = [file for origin in self._imported(part) for file in self._files_of(origin.replace(":", "."))]
        parts = [part, *(each for file in files for each, _ in self._source.parts_in(file))]
        functions = list(filter(self._source.has_function, parts))
        own_files = (SourcePart(each.file) for each in functions)
        decorators = (table for each in functions for table in self._decorators_of(each))
        return self._above({part, *map(SourcePart, files), *own_files, *decorators})

    def _written_by(self, part: SourcePart) -> Iterator[SourcePart]:
        """Yield the constants of other modules that a statement such as `TABLE.update(...)` may change."""
        nodes = self._source.nodes(part)
        calls = (n.value for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call))
        names = list(map(leading_name, calls))
        names += [part.name] * any(isinstance(node, ast.Assign | ast.AugAssign) for node in nodes)
        for name in filter(None, names):
            yield from self._origins_of(SourcePart(part.file, name))

    def _origins_of(self, imported: SourcePart) -> Iterator[SourcePart]:
        """Yield the part of another module that an imported name stands for."""
        for module, _, name in (origin.partition(":") for origin in self._imported(imported)):
            yield from (SourcePart(file, name or OUTSIDE) for file in self._files_of(module))

    def _imported(self, part: SourcePart) -> list[str]:
        return [origin for node in self._source.nodes(part) for _, origin in imports_in(node, part.file)]

    def _files_of(self, module: str) -> list[str]:
        return [file for file in self._source.files if SourcePart(file).module == module]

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
            origins = self._imported(used)
            # `import array` has nothing to do with an `np.array` elsewhere.
            is_foreign = bool(origins) and not any(each.startswith(self._source.name) for each in origins)
            keys = [used.function] if is_foreign else [used.function, f".{name}"]
            for file in self._files_with(name):
                yield from (user for key in keys for user in self._uses(file).get(key, ()))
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
        imports = [(part, *pair) for part, node in nodes for pair in imports_in(node, file)]
        modules = {name for _, name, origin in imports if origin.startswith(self._source.name)}
        looks_up = any(word in self._source.files.get(file, b"") for word in (b"getattr(", b"import_module("))
        for part, _, origin in imports:
            uses[origin].add(part)
        for part, node in nodes:
            if isinstance(node, ast.Name):
                uses[node.id].add(part)
            elif isinstance(node, ast.Attribute) and leading_name(node) in modules:
                uses[f".{node.attr}"].add(part)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                uses[node.value].add(part)
                uses[f".{node.value}"].update([part] * looks_up)
        return uses

    def _naming_the_file(self, file: str) -> set[SourcePart]:
        """Return the parts with a string that names a data file or its folder, or else the code beside it."""
        path = PurePosixPath(file)
        its_folder = path.parent.name if len(path.parts) > 2 else ""
        for word in filter(None, (path.name, path.stem, its_folder, path.suffix)):
            texts = (pair for each in self._files_with(word) for pair in self._uses(each).items())
            if users := {user for text, parts in texts if word in text.split("/") for user in parts}:
                return users
        return {SourcePart(each) for each in self._source.files if PurePosixPath(each).parent == path.parent}

    def _callers_of_method(self, method: SourcePart) -> Iterator[SourcePart]:
        """Yield the functions that call a method of this name on an argument whose class they do not say."""
        owner, _, name = method.name.rpartition(".")
        for file in self._files_with(f".{name}") if owner else ():
            for part, function in self._source.parts_in(file):
                arguments = function.args.args if isinstance(function, Function) else []
                untyped = {each.arg for each in arguments if not each.annotation} - {"self", "cls"}
                attributes = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
                if untyped and any(n.attr == name and leading_name(n) in untyped for n in attributes):
                    yield part

    def _decorators_of(self, part: SourcePart) -> Iterator[SourcePart]:
        """Yield the whole files from which a function's decorators are imported."""
        functions = (node for node in self._source.nodes(part) if isinstance(node, Function))
        inner = (n for function in functions for each in function.decorator_list for n in ast.walk(each))
        for used in (SourcePart(part.file, node.id) for node in inner if isinstance(node, ast.Name)):
            yield from (SourcePart(origin.file) for origin in self._origins_of(used))


def imports_in(node: ast.AST, file: str) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with what it takes: "module", or "module:name"."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = file.split("/")[: -node.level] if node.level else []
        module = ".".join(filter(None, (*package, node.module)))
        yield from ((alias.asname or alias.name, f"{module}:{alias.name}") for alias in node.names)
