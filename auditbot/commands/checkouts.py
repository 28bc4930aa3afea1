"""The checkout in the current folder, and copies of its commits. Nothing here writes to it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from auditbot.errors import InputError
from auditbot.git import git

_DEEPEN = "This clone is shallow. Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."


@dataclass(frozen=True)
class Repository:
    top: Path
    package: str
    folder: Path  # what goes on the search path, for the files as they are now

    @classmethod
    def here(cls, library: str, start: Path = Path()) -> "Repository":
        package = library.partition(".")[0]
        if not (top := git(start, "rev-parse", "--show-toplevel")):
            raise InputError(
                f"git finds no checkout here. Install git, and run this in a checkout of {package}."
            )
        for place in (start.resolve(), Path(top)):
            if folder := import_folder(place, package):
                return cls(Path(top), package, folder)
        raise InputError(f"{top} holds no {package} package. Run this in a checkout of {package}.")

    def find(self, ref: str) -> str | None:
        """Return the whole hash of the commit that a ref names."""
        return git(self.top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def commit(self, ref: str) -> str:
        if commit := self.find(ref):
            return commit
        remedy = self._if_shallow() or "Correct it, or fetch it first."
        raise InputError(f"{ref!r:.100} is no git ref here. {remedy}")

    def merge_base(self, one: str, other: str) -> str:
        if commit := git(self.top, "merge-base", self.commit(one), self.commit(other)):
            return commit
        remedy = self._if_shallow() or "Name another ref."
        raise InputError(f"{one!r:.100} and {other!r:.100} have no commit in common here. {remedy}")

    def _if_shallow(self) -> str | None:
        return _DEEPEN if git(self.top, "rev-parse", "--is-shallow-repository") == "true" else None

    @property
    def prefix(self) -> str:
        """Return the way from the top to the folder that holds the package, such as "src/"."""
        return "".join(f"{name}/" for name in self.folder.relative_to(self.top).parts)

    @contextmanager
    def exported(self, commit: str) -> Iterator[Path]:
        """Write a commit's files to a temporary folder, and yield the folder that holds the package."""
        with TemporaryDirectory(prefix="auditbot-") as scratch:
            files = Path(scratch, "files")
            _write_files(self.top, commit, files, Path(scratch, "index"))
            folder = import_folder(files / self.prefix, self.package) or import_folder(files, self.package)
            if not folder:
                raise InputError(f"There is no {self.package} package at {commit[:8]}. Name a later ref.")
            self._copy_built_files(folder)
            yield folder

    def _copy_built_files(self, target: Path) -> None:
        """A package may need files that its build wrote and git ignores, such as `_version.py`."""
        ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", self.package)
        for name in (git(self.folder, *ignored) or "").split("\0"):
            copy = target / name
            if name and not name.endswith(".pyc") and not os.path.lexists(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copyfile if name.endswith(".py") else os.symlink)(self.folder / name, copy)

    def changed_submodules(self, commit: str) -> list[str]:
        """Return the package's submodules that differ from a commit's, as paths from `folder`."""
        how = ("diff-index", "--name-only", "--relative", "-z")
        differing = git(self.folder, *how, commit, "--", self.package)
        return [name for name in (differing or "").split("\0") if name and (self.folder / name).is_dir()]

    def tracks(self, path: Path) -> bool:
        return bool(git(self.top, "--literal-pathspecs", "ls-files", "--", str(path.absolute())))


def _write_files(top: Path, commit: str, target: Path, index: Path) -> None:
    """Write a commit's files, with those of the submodules that are checked out.

    It goes through an index of our own, since `git archive` would leave some files out.
    """
    variables = {"GIT_INDEX_FILE": str(index), "GIT_LFS_SKIP_SMUDGE": "1"}
    for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={target}/")):
        if git(top, *command, **variables) is None:
            raise InputError(f"git cannot read the files of {commit} in {top}. Fetch that commit in full.")
    entries = git(top, "ls-tree", "-r", "-z", commit) or ""
    for its_commit, name in re.findall(r"(?:^|\0)160000 commit (\w+)\t([^\0]+)", entries):
        if (top / name / ".git").exists():
            _write_files(top / name, its_commit, target / name, index)


def import_folder(path: Path, package: str) -> Path | None:
    """Return what goes on the search path, for a checkout, its `src`, or the package's own folder."""
    for folder in (path, path / "src", *([path.parent] if path.name == package else [])):
        if any(map(os.path.isfile, (folder / package / "__init__.py", folder / f"{package}.py"))):
            return folder
    return None
