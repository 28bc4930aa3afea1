"""The library's commits between two refs."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Literal

from msgspec.structs import replace

from auditbot.commands.bisect.ends import Ends
from auditbot.commands.checkouts import Repository, git
from auditbot.errors import InputError
from auditbot.records.bisections import Bisection

_MAX_SUBJECT, _SHOWN_SUBJECT = 200, 64


class CommitLine:
    over: Literal["commits", "torch"] = "commits"
    library_folder: Path | None = None

    def __init__(self, ends: Ends, library: str) -> None:
        with chdir(ends.checkout):
            self._repository = repository = Repository.here(library)
        old, new = repository.commit(ends.old), repository.commit(ends.new)
        if old == new:
            raise InputError(f"Both ends are the commit {old[:8]}. Give --old an earlier one.")
        self.steps = self._path(old, new)
        if not self.steps:
            base = repository.merge_base(ends.old, ends.new)
            remedy = "Swap them." if base == new else f"They part at {base[:8]}; give that to --old."
            raise InputError(f"--old {ends.old!r:.100} is no ancestor of --new {ends.new!r:.100}. {remedy}")

    def label(self, step: str) -> str:
        return f'{step[:8]} "{shorten(self._subject(step), _SHOWN_SUBJECT, placeholder=" ...")}"'

    @contextmanager
    def opened(self, step: str) -> Iterator[Path]:
        with TemporaryDirectory(prefix="auditbot-") as scratch:
            if not (folder := self._repository.export(step, Path(scratch))):
                raise InputError(f"That commit has no {self._repository.package} package.")
            yield folder

    def inside(self, last_old: str, first_new: str) -> list[str]:
        """Return the branch that `first_new` merges, from the commit at which it left `last_old`."""
        for parent in self._git("rev-parse", f"{first_new}^@").split():
            if (base := self._git("merge-base", last_old, parent)) and base != parent:
                return self._path(base, parent)
        return []

    def described(self, bisection: Bisection) -> Bisection:
        return replace(bisection, subject=self._subject(bisection.first_new))

    def _path(self, old: str, new: str) -> list[str]:
        """Follow first parents as far as they lead to `old`. Return nothing if it is no ancestor."""
        listed = self._git("rev-list", "--ancestry-path", "--parents", f"{old}..{new}", "--")
        parents = {commit: others for commit, *others in map(str.split, listed.splitlines())}
        if new not in parents:
            return []
        path = [new]
        while path[-1] != old:
            path.append(next(parent for parent in parents[path[-1]] if parent in parents or parent == old))
        return path[::-1]

    def _subject(self, commit: str) -> str:
        subject = self._git("log", "-1", "--no-show-signature", "--format=%s", commit, "--")
        return subject[:_MAX_SUBJECT].encode(errors="replace").decode()

    def _git(self, *arguments: str) -> str:
        return git(self._repository.top, *arguments) or ""
