"""The two copies of a library that are compared. Nothing here writes to a user's checkout."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from auditbot.errors import InputError

# No hook runs, and nothing is written to the repository's own folder.
_GIT = ("git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.splitIndex=false")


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
        with _for_workers():
            yield Checkout(folder)
        return
    commit = _git(Path(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{against}^{{commit}}")
    top = _git(Path(), "rev-parse", "--show-toplevel")
    if not commit or not top:
        raise InputError(_why_unknown(against, path, package, in_repository=bool(top)))
    places = [Path.cwd().relative_to(top), Path()] if Path.cwd().is_relative_to(top) else [Path()]
    with TemporaryDirectory(prefix="auditbot-") as scratch:
        files = _export(commit, Path(top), Path(scratch))
        for place in places:
            here, there = import_folder(top / place, package), import_folder(files / place, package)
            if here and there:
                with _for_workers(here):
                    yield Checkout(there, commit)
                return
    raise InputError(
        f"{top} holds no {package} package, now or at {against}. "
        f"With a git ref, run this in a checkout of {package}."
    )


def import_folder(path: Path, package: str) -> Path | None:
    """Return what goes on the search path, for a checkout, its `src`, or the package's own folder."""
    for folder in (path, path / "src", *([path.parent] if path.name == package else [])):
        if any(map(os.path.isfile, (folder / package / "__init__.py", folder / f"{package}.py"))):
            return folder
    return None


def has_uncommitted_edits(library_root: str) -> bool:
    root = Path(library_root)
    return bool(_git(root.parent, "status", "--porcelain", "--", root.name, ":(exclude)*.pyc"))


def _why_unknown(against: str, path: Path, package: str, *, in_repository: bool) -> str:
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long.
        return f"{path} holds no {package} package. Give --against the root of a checkout of {package}."
    if in_repository:
        return f"--against {against!r:.100} is no folder, and no git ref here. Correct it, or fetch it first."
    return (
        f"--against {against!r:.100} is no folder, and git finds no checkout here. "
        f"For a git ref, install git and run this in a checkout of {package}."
    )


def _export(commit: str, top: Path, scratch: Path) -> Path:
    """Write a commit's files through an index of our own. `git archive` would leave some out."""
    variables = {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_LFS_SKIP_SMUDGE": "1"}
    for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={scratch}/files/")):
        if _git(top, *command, **variables) is None:
            raise InputError(f"git cannot read the files of {commit}. Fetch that commit in full.")
    return scratch / "files"


@contextmanager
def _for_workers(first_on_path: Path | None = None) -> Iterator[None]:
    """Workers take these variables from this process. They leave no bytecode in a checkout."""
    before = dict(os.environ)
    search_path = filter(None, (first_on_path, before.get("PYTHONPATH")))
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, search_path)), PYTHONDONTWRITEBYTECODE="1")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _git(folder: Path, *arguments: str, **variables: str) -> str | None:
    """Return what git prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(
            [*_GIT, *arguments], cwd=folder, env=os.environ | variables, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout).strip()
