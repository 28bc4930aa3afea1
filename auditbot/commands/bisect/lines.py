"""What a bisection moves along: the library's commits, or torch's versions."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Literal, Protocol

from msgspec.structs import replace
from packaging.tags import sys_tags
from packaging.version import InvalidVersion, Version

from auditbot.commands.bisect.installs import Installs
from auditbot.commands.checkouts import Repository, git, import_folder
from auditbot.config import Config
from auditbot.errors import InputError
from auditbot.github.torch_builds import Wheel, commits_between, nightly_wheels, release_wheels
from auditbot.records.changes import Bisection
from auditbot.runs.order import version


class Line(Protocol):
    over: Literal["commits", "torch"]
    steps: list[str]  # oldest first, with both ends
    library_folder: Path | None  # on the search path at every step

    def label(self, step: str) -> str:
        """Return a step's name for people."""

    def opened(self, step: str) -> AbstractContextManager[Path | None]:
        """Give what goes first on a worker's search path. Raise AuditError if the step cannot be had."""

    def inside(self, last_old: str, first_new: str) -> list[str]:
        """Return finer steps that lie between two neighbours, or nothing."""

    def described(self, bisection: Bisection) -> Bisection:
        """Add what else is known of the answer."""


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


class TorchLine:
    over: Literal["commits", "torch"] = "torch"

    def __init__(self, ends: Ends, config: Config, own_torch: str | None, deadline: float) -> None:
        """`own_torch` is the version that the workers' Python has, which needs no install."""
        self._config, self._deadline, self._own = config, deadline, version(own_torch)
        old, new = _parsed(ends.old, "--old-torch"), _parsed(ends.new, "--new-torch")
        if old >= new:
            remedy = "Give two different versions." if old == new else "Swap them."
            raise InputError(f"--old-torch {old} is not older than --new-torch {new}. {remedy}")
        self._installs = Installs(ends.python, deadline)
        self.library_folder = _checked_out(ends.checkout, config.library)
        # Two nightlies have only nightlies between them, and two releases only releases.
        wheels = [] if old.is_devrelease and new.is_devrelease else release_wheels()
        wheels += nightly_wheels() if old.is_devrelease or new.is_devrelease else []
        self._listed = sorted({wheel.version for wheel in wheels})
        self._wheels = {wheel.version: wheel for wheel in fitting(wheels)}
        between = [str(each) for each in self._listed if old < each < new]
        self.steps = [self._end(old, "--old-torch"), *between, self._end(new, "--new-torch")]

    def label(self, step: str) -> str:
        return f"torch {step}"

    def opened(self, step: str) -> AbstractContextManager[Path | None]:
        if Version(step) == self._own:
            return nullcontext()
        return self._installs.opened(step, self._wheels.get(Version(step)))

    def inside(self, last_old: str, first_new: str) -> list[str]:
        return []

    def described(self, bisection: Bisection) -> Bisection:
        old, new = bisection.last_old, bisection.first_new
        oldest_nightly = next((each for each in self._listed if each.is_devrelease), Version(new))
        if Version(new).is_devrelease and Version(old) < oldest_nightly:
            gap = f"The index has no nightly before {oldest_nightly}, so an earlier one may be the first."
            bisection = replace(bisection, exact=False, notes=(*bisection.notes, gap))
        built = {step.name: step.torch_git_version for step in bisection.steps}
        timeout_s = min(self._config.github.timeout_s, self._deadline - time.monotonic())
        commits, remark = commits_between(
            (old, built.get(old)), (new, built.get(new)), self._config.github.torch_repository, timeout_s
        )
        return replace(bisection, torch_commits=commits, notes=(*bisection.notes, *filter(None, [remark])))

    def _end(self, end: Version, flag: str) -> str:
        """Return it as the index spells it: 2.14 is 2.14.0."""
        name = str(next((each for each in (*self._listed, self._own) if each == end), end))
        if end in self._wheels or end == self._own or self._installs.has(name):
            return name
        alike = [each for each in sorted(self._wheels) if each.is_devrelease == end.is_devrelease]
        nearest = [each for each in alike if each < end][-1:] + [each for each in alike if each > end][:1]
        problem = "has no wheel for this Python on this machine"
        if end not in self._listed:
            problem = "is not on the index" + (", which keeps about 60 nightlies" * end.is_devrelease)
        remedy = f"Try {' or '.join(map(str, nearest))}." if nearest else "Try another Python."
        raise InputError(f"{flag} {end} {problem}. {remedy}")


def _parsed(text: str, flag: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise InputError(
            f"{flag} {text!r:.100} is no version. Write it like 2.14.0 or 2.17.0.dev20261224."
        ) from None


def _checked_out(checkout: Path, library: str) -> Path | None:
    with chdir(checkout):
        try:
            return Repository.here(library).folder
        except InputError:
            return import_folder(Path.cwd(), library.partition(".")[0])


APPLE_SILICON = "macosx_*_arm64"


def list_nightlies(platform: str | None = None) -> list[str]:
    """Return the nightlies that have a wheel, oldest first, such as "2.17.0.dev20261224".

    `platform` is a pattern for a wheel's platform tag, such as APPLE_SILICON; a wheel for any Python
    then counts. Without it, the wheel must fit this Python on this machine.
    AUDITBOT_NIGHTLY_INDEX replaces PyTorch's index. It raises AuditError if that cannot be read.
    """
    wheels = nightly_wheels()
    if platform is None:
        wheels = fitting(wheels)
    else:
        wheels = [w for w in wheels if any(fnmatchcase(tag.platform, platform) for tag in w.tags)]
    return [str(version) for version in sorted({wheel.version for wheel in wheels})]


def fitting(wheels: Iterable[Wheel]) -> list[Wheel]:
    """Return the wheels that this Python can install."""
    supported = set(sys_tags())
    return [wheel for wheel in wheels if wheel.tags & supported]
