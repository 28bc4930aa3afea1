"""The other copy of the library, which `--against` names by a path or a git ref."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from auditbot.commands.checkouts import Repository, for_workers, git, import_folder
from auditbot.errors import InputError


@dataclass(frozen=True)
class Checkout:
    folder: Path  # what goes on the search path
    commit: str | None = None  # for the files of a git ref


@contextmanager
def other_checkout(against: str, library: str) -> Iterator[Checkout]:
    """Take a path, or else a git ref. With a ref, workers import the checkout in the current folder."""
    package, path = library.partition(".")[0], Path(os.path.expanduser(against)).absolute()  # noqa: PTH111
    if not against.strip():
        raise InputError("--against is empty. Give it the root of a checkout, or a git ref.")
    if folder := import_folder(path, package):
        with for_workers():
            yield Checkout(folder)
        return
    commit = git(Path(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{against}^{{commit}}")
    if not commit:
        raise InputError(_why_unknown(against, path, package))
    repository = Repository.here(library)
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        if not (folder := repository.export(commit, Path(scratch))):
            raise InputError(f"{repository.top} holds no {package} package at {against}. Name a later ref.")
        with for_workers(repository.folder):
            yield Checkout(folder, commit)


def _why_unknown(against: str, path: Path, package: str) -> str:
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long.
        return f"{path} holds no {package} package. Give --against the root of a checkout of {package}."
    if git(Path(), "rev-parse", "--show-toplevel"):
        return f"--against {against!r:.100} is no folder, and no git ref here. Correct it, or fetch it first."
    return (
        f"--against {against!r:.100} is no folder, and git finds no checkout here. "
        f"For a git ref, install git and run this in a checkout of {package}."
    )
