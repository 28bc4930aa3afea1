"""The copies of torch that uv installs. The last few that were used stay in the user's cache."""

import fcntl
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from auditbot.errors import AuditError, InputError
from auditbot.github.torch_builds import Wheel
from auditbot.terminal import note

KEPT = 3  # both ends, and the step in hand
_LAST_LINES = 4


class Installs:
    """Each is a folder with torch and what it needs. Ahead of an environment, it changes only those."""

    def __init__(self, python: Path, deadline: float) -> None:
        self._python, self._deadline = python, deadline
        cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self._root = Path(cache, "auditbot", "torch").absolute()
        if not (uv := shutil.which("uv") or shutil.which("uv", path=sysconfig.get_path("scripts"))):
            raise InputError(
                "Other versions of torch are installed with uv, which is missing. "
                "Get it with `pip install uv` or `brew install uv`."
            )
        self._uv = Path(uv).absolute()

    def has(self, version: str) -> bool:
        return self._folder(version).is_dir()

    @contextmanager
    def opened(self, version: str, wheel: Wheel | None) -> Iterator[Path]:
        folder = self._folder(version)
        try:
            if not folder.is_dir():
                if not wheel:
                    raise InputError("It has no wheel for this Python on this machine.")
                self._install(wheel, folder)
            folder.touch()
            held = _lock(folder, fcntl.LOCK_SH)
        except OSError as error:
            raise AuditError(
                f"Cannot write to {self._root}: {error.strerror}. Name another place in XDG_CACHE_HOME."
            ) from None
        try:
            yield folder
        finally:
            os.close(held)

    def _folder(self, version: str) -> Path:
        return self._root / f"{version}-{sys.implementation.cache_tag}-{sysconfig.get_platform()}"

    def _install(self, wheel: Wheel, folder: Path) -> None:
        note(f"Installing torch {wheel.version} with uv")
        self._root.mkdir(parents=True, exist_ok=True)
        self._make_room()
        # uv's own cache would keep each nightly for good. Releases are few, and share large packages.
        is_nightly = wheel.version.is_devrelease
        wanted = ["--no-cache", f"torch @ {wheel.url}"] if is_nightly else [f"torch=={wheel.version}"]
        with tempfile.TemporaryDirectory(prefix="partial-", dir=self._root) as partial:
            held, target = _lock(Path(partial), fcntl.LOCK_SH), Path(partial, "packages")
            try:
                self._run_uv(
                    "pip", "install", f"--python={self._python}", f"--target={target}", "--no-build", *wanted
                )
                with suppress(OSError):  # Another bisection was quicker.
                    target.rename(folder)
            finally:
                os.close(held)

    def _run_uv(self, *arguments: str) -> None:
        left_s = self._deadline - time.monotonic()
        try:
            done = subprocess.run(
                [self._uv, "--quiet", "--color=never", *arguments],
                cwd=self._root,  # Or the project in the checkout would configure uv.
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=None if math.isinf(left_s) else left_s,
            )
        except subprocess.TimeoutExpired:
            raise AuditError("The time ran out while uv installed it.") from None
        if done.returncode:
            said = " ".join(" ".join(done.stderr.splitlines()[-_LAST_LINES:]).split())
            raise AuditError(f"uv cannot install it: {re.sub(r'//[^/ ]*@', '//', said)}")

    def _make_room(self) -> None:
        """Remove what was used longest ago, unless a bisection is using it now."""
        with suppress(FileNotFoundError):  # Another bisection is making room too.
            folders = sorted(self._root.iterdir(), key=lambda folder: -folder.stat().st_mtime)
            spare = len(folders) - (KEPT - 1)
            for folder in reversed(folders):
                if spare > 0 or folder.name.startswith("partial-"):
                    spare -= self._remove(folder)

    def _remove(self, folder: Path) -> bool:
        with suppress(OSError):
            held = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                # Renamed first, so that an interruption leaves nothing that passes for a whole copy.
                shutil.rmtree(folder.rename(folder.with_name(f"partial-{folder.name}")))
            finally:
                os.close(held)
            return True
        return False


def _lock(folder: Path, how: int) -> int:
    """Return a descriptor that holds a lock until it is closed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor
