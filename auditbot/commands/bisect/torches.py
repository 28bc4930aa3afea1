"""The releases and nightlies of torch between two versions."""

import time
from contextlib import AbstractContextManager, chdir, nullcontext
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from packaging.version import InvalidVersion, Version

from auditbot.commands.bisect.ends import Ends
from auditbot.commands.bisect.installs import Installs
from auditbot.commands.bisect.nightlies import fitting
from auditbot.commands.checkouts import Repository, import_folder
from auditbot.config import Config
from auditbot.errors import InputError
from auditbot.github.torch_commits import commits_between
from auditbot.github.torch_index import nightly_wheels, release_wheels
from auditbot.records.bisections import Bisection
from auditbot.runs.ordering import version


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
