"""Which op, of which library, a name on the command line means."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

from auditbot.commands.checkouts import import_folder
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


def library_of(wanted: Sequence[str], configured: str) -> str:
    """Return the library that the dotted names start with, or else the configured one."""
    named = sorted({library for name in wanted if (library := _named_library(name, configured))})
    if len(named) > 1:
        raise InputError(f"These ops are of {' and '.join(named)}. Check one library at a time.")
    return named[0] if named else configured


def _named_library(wanted: str, configured: str) -> str | None:
    first, dot, _ = wanted.partition(".")
    if not dot or not first.isidentifier():
        return None
    if first == configured.partition(".")[0]:
        return configured
    package = find_spec(configured.partition(".")[0])
    folders = package.submodule_search_locations if package else None
    is_part = any(module.name == first for module in iter_modules(folders or []))
    return first if not is_part and (find_spec(first) or import_folder(Path.cwd(), first)) else None
