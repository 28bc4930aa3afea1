"""Finds the op, and the checkout, that a person means."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

from auditbot.errors import InputError, did_you_mean
from auditbot.records.cases import Op


def find_op(wanted: str, ops: Sequence[Op], library: str) -> Op:
    """Take a whole dotted name, or its end; letter case counts only where it tells ops apart."""

    def ends_with(name: str, end: str) -> bool:
        return f".{name}".endswith(f".{end}")

    for matches in (
        lambda name: name == wanted,
        lambda name: ends_with(name, wanted),
        lambda name: ends_with(name.lower(), wanted.lower()),
    ):
        found = [op for op in ops if any(map(matches, (op.name, *op.aliases)))]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{wanted!r} names several ops. Choose one of {', '.join(op.name for op in found)}."
            )
    nearest = did_you_mean(wanted.rpartition(".")[2], (op.name.rpartition(".")[2] for op in ops))
    hint = nearest or " For an op of another library, give its whole dotted name."
    raise InputError(f"{library} has no public op {wanted!r}.{hint}")


def import_folder(path: Path, library: str) -> Path:
    """Return what goes on the search path, for a checkout, its `src`, or the package's own folder."""
    package = library.partition(".")[0]
    path = path.expanduser().absolute()
    for folder in (path, path / "src", *([path.parent] if path.name == package else [])):
        if (folder / package / "__init__.py").is_file() or (folder / f"{package}.py").is_file():
            return folder
    raise InputError(
        f"{path} holds no {package} package. Give --against the root of a checkout of {package}."
    )


def library_of(wanted: str, configured: str) -> str:
    """Return the library that a dotted name starts with, unless it can be a part of the configured one."""
    first, dot, _ = wanted.partition(".")
    if not dot or not first.isidentifier() or first == configured.partition(".")[0]:
        return configured
    package = find_spec(configured.partition(".")[0])
    folders = package.submodule_search_locations if package else None
    is_part = any(module.name == first for module in iter_modules(folders or []))
    return first if find_spec(first) and not is_part else configured
