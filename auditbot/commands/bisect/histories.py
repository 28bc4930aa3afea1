"""What a bisection moves along: the library's commits, or torch's versions, which uv installs."""

import fcntl
import math
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten

from msgspec.structs import replace
from packaging.version import InvalidVersion, Version

from auditbot.commands.checkouts import Repository, import_folder
from auditbot.config import Config
from auditbot.engine.process import Source
from auditbot.errors import AuditError, InputError
from auditbot.git import git
from auditbot.github.torch_builds import Wheel, commits_between, fitting, nightly_wheels, release_wheels
from auditbot.records.changes import Bisection
from auditbot.runs.folder import flocked, user_cache
from auditbot.runs.order import version
from auditbot.terminal import note

KEPT_INSTALLS = 3  # both ends, and the current step
_MAX_SUBJECT, _SHOWN_SUBJECT = 200, 64
_LINES_FROM_UV = 4


@dataclass(frozen=True)
class Ends:
    old: str
    new: str
    checkout: Path = Path()  # of the library
    # It runs the workers, so it has torch and what the library needs. Its version is this Python's.
    python: Path = Path(sys.executable)


class CommitEnds(Ends):
    """Two git refs of the checkout."""


class TorchEnds(Ends):
    """Two releases or nightlies. Where `checkout` holds no library, the one that `python` imports is used."""


def ends_from(old: str | None, new: str | None, old_torch: str | None, new_torch: str | None) -> Ends:
    match old, new, old_torch, new_torch:
        case str(), str(), None, None:
            return CommitEnds(old, new)
        case None, None, str(), str():
            return TorchEnds(old_torch, new_torch)
    both_kinds = (old, new) != (None, None) and (old_torch, new_torch) != (None, None)
    problem = "Only one thing can change at a time." if both_kinds else "A bisection needs two ends."
    raise InputError(f"{problem} Give either --old and --new, or --old-torch and --new-torch.")


class CommitHistory:
    """`steps` holds whole commit hashes, oldest first, with both ends."""

    def __init__(self, ends: Ends, library: str) -> None:
        self._repository = repository = Repository.here(library, ends.checkout)
        self._python = ends.python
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
    def source(self, step: str) -> Iterator[Source]:
        with self._repository.exported(step) as folder:
            yield Source(folder, python=self._python)

    def merged_branch(self, last_old: str, first_new: str) -> list[str]:
        """Return the branch that `first_new` merges, from the commit at which it left `last_old`."""
        for parent in self._git("rev-parse", f"{first_new}^@").split():
            if (base := self._git("merge-base", last_old, parent)) and base != parent:
                return self._path(base, parent)
        return []

    def with_details(self, bisection: Bisection) -> Bisection:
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


class TorchHistory:
    """`steps` holds versions. Each is installed in a folder of the user's cache, with what it needs."""

    def __init__(self, ends: Ends, config: Config, own_torch: str | None, deadline: float) -> None:
        """`own_torch` is the version that the workers' Python has, which needs no install."""
        self._github, self._deadline, self._own = config.github, deadline, version(own_torch)
        old, new = _parsed(ends.old, "--old-torch"), _parsed(ends.new, "--new-torch")
        if old >= new:
            remedy = "Give two different versions." if old == new else "Swap them."
            raise InputError(f"--old-torch {old} is not older than --new-torch {new}. {remedy}")
        self._python, self._uv = ends.python, _find_uv()
        self._cache = user_cache() / "torch"
        try:
            self.library_folder: Path | None = Repository.here(config.library, ends.checkout).folder
        except InputError:  # It is no git checkout.
            self.library_folder = import_folder(ends.checkout.absolute(), config.library.partition(".")[0])
        # Two nightlies have only nightlies between them, and two releases only releases.
        wheels = [] if old.is_devrelease and new.is_devrelease else release_wheels()
        wheels += nightly_wheels() if old.is_devrelease or new.is_devrelease else []
        self._listed = sorted({wheel.version for wheel in wheels})
        self._wheels = {wheel.version: wheel for wheel in fitting(wheels)}
        between = [str(each) for each in self._listed if old < each < new]
        self.steps = [self._end(old, "--old-torch"), *between, self._end(new, "--new-torch")]

    def label(self, step: str) -> str:
        return f"torch {step}"

    @contextmanager
    def source(self, step: str) -> Iterator[Source]:
        folder = None if Version(step) == self._own else self._folder(step)
        with ExitStack() as in_use:
            try:
                if folder:
                    self._install(self._wheels.get(Version(step)), folder)
                    folder.touch()
                    in_use.enter_context(flocked(folder, fcntl.LOCK_SH))
            except OSError as error:
                raise AuditError(
                    f"Cannot write to {self._cache}: {error.strerror}. Name another place in XDG_CACHE_HOME."
                ) from None
            yield Source(self.library_folder, folder, self._python)

    def with_details(self, bisection: Bisection) -> Bisection:
        old, new = bisection.last_old, bisection.first_new
        oldest_nightly = next((each for each in self._listed if each.is_devrelease), Version(new))
        if Version(new).is_devrelease and Version(old) < oldest_nightly:
            gap = f"The index has no nightly before {oldest_nightly}, so an earlier one may be the first."
            bisection = replace(bisection, exact=False, notes=(*bisection.notes, gap))
        built = {step.name: step.torch_git_version for step in bisection.steps}
        timeout_s = min(self._github.timeout_s, self._deadline - time.monotonic())
        commits, remark = commits_between(
            (old, built.get(old)), (new, built.get(new)), self._github.torch_repository, timeout_s
        )
        return replace(bisection, torch_commits=commits, notes=(*bisection.notes, *filter(None, [remark])))

    def _end(self, end: Version, flag: str) -> str:
        """Return it as the index spells it: 2.14 is 2.14.0."""
        name = str(next((each for each in (*self._listed, self._own) if each == end), end))
        if end in self._wheels or end == self._own or self._folder(name).is_dir():
            return name
        alike = [each for each in sorted(self._wheels) if each.is_devrelease == end.is_devrelease]
        nearest = [each for each in alike if each < end][-1:] + [each for each in alike if each > end][:1]
        problem = "has no wheel for this Python on this machine"
        if end not in self._listed:
            problem = "is not on the index" + (", which keeps about 60 nightlies" * end.is_devrelease)
        remedy = f"Try {' or '.join(map(str, nearest))}." if nearest else "Try another Python."
        raise InputError(f"{flag} {end} {problem}. {remedy}")

    def _folder(self, step: str) -> Path:
        return self._cache.absolute() / f"{step}-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"

    def _install(self, wheel: Wheel | None, folder: Path) -> None:
        if folder.is_dir():
            return
        if not wheel:
            raise InputError("It has no wheel for this Python on this machine.")
        note(f"Installing torch {wheel.version} with uv")
        self._cache.mkdir(parents=True, exist_ok=True)
        _make_room(self._cache)
        # uv's own cache would keep each nightly for good. Releases are few, and share large packages.
        is_nightly = wheel.version.is_devrelease
        wanted = ["--no-cache", f"torch @ {wheel.url}"] if is_nightly else [f"torch=={wheel.version}"]
        scratch = TemporaryDirectory(prefix="partial-", dir=folder.parent)
        with scratch, flocked(Path(scratch.name), fcntl.LOCK_SH):
            target = Path(scratch.name, "packages")
            self._pip_install(f"--python={self._python}", f"--target={target}", "--no-build", *wanted)
            with suppress(OSError):  # Another bisection installed it first.
                target.rename(folder)

    def _pip_install(self, *arguments: str) -> None:
        left_s = self._deadline - time.monotonic()
        try:
            done = subprocess.run(
                [self._uv, "--quiet", "--color=never", "pip", "install", *arguments],
                cwd=self._cache,  # In the checkout, its project file would configure uv.
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=None if math.isinf(left_s) else left_s,
            )
        except subprocess.TimeoutExpired:
            raise AuditError("The time ran out while uv installed it.") from None
        if done.returncode:
            said = " ".join(" ".join(done.stderr.splitlines()[-_LINES_FROM_UV:]).split())
            raise AuditError(f"uv cannot install it: {re.sub(r'//[^/ ]*@', '//', said)}")


History = CommitHistory | TorchHistory


def _parsed(text: str, flag: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise InputError(
            f"{flag} {text!r:.100} is no version. Write it like 2.14.0 or 2.17.0.dev20261224."
        ) from None


def _find_uv() -> Path:
    if not (uv := shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))):
        raise InputError(
            "Other versions of torch are installed with uv, which is missing. "
            "Get it with `pip install uv` or `brew install uv`."
        )
    return Path(uv).absolute()


def _make_room(cache: Path) -> None:
    """Remove unfinished installs and those used longest ago, unless a bisection holds a lock on them."""
    with suppress(FileNotFoundError):  # Another bisection is making room too.
        folders = sorted(cache.iterdir(), key=lambda folder: folder.stat().st_mtime)
        spare = len(folders) - (KEPT_INSTALLS - 1)
        for folder in folders:
            if spare > 0 or folder.name.startswith("partial-"):
                with suppress(OSError), flocked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    # Renamed first, so that an interruption leaves nothing that passes for a whole copy.
                    shutil.rmtree(folder.rename(folder.with_name(f"partial-{folder.name}")))
                    spare -= 1
