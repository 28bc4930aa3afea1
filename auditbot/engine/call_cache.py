"""Keeps the calls that were found for each op, for every later command of this user.

It holds no verdict. An entry counts only while the files on which its calls depend are unchanged, and
only with this user's seal, since calls are code. A bad entry is passed over, and written anew.
"""

import functools
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

import auditbot
from auditbot.config import Config
from auditbot.errors import InputError
from auditbot.protocol.messages import FindCalls, Job
from auditbot.records.base import Record, digest, to_json, unordered_digest
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment
from auditbot.runs import folder

_KEPT_S = 30 * 24 * 3600


class _Entry(Record):
    found: Measurement
    seal: str  # of that, of the entry's name, and of what its files held


class CallCache:
    def __init__(self, config: Config, on: Environment, library_root: Path) -> None:
        self._folder, self._config, self._on = folder.user_cache() / "calls", config, on
        # They are read at once, since the user may edit a file that the workers have imported.
        files = _files_in(library_root) if library_root.is_dir() else [library_root]
        self._checksums = {
            path.relative_to(library_root.parent).as_posix(): _checksum(path) for path in files
        }

    def or_run(self, job: Job, run: Callable[[], Measurement]) -> Measurement:
        """Return an op's calls if they are kept. Run the job if they are not, or if it is any other."""
        if not isinstance(job, FindCalls):
            return run()
        if not self._config.catalog.cache:
            return replace(run(), files=())
        own_file = job.op.definition.partition(":")[0].replace(".", "/") + ".py"
        # With its own file in the name, an op has one entry for each side of a review.
        path = self._folder / digest((self._conditions, job, self._checksums.get(own_file)))
        with suppress(OSError, ValueError, RecursionError):
            entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
            if entry.seal == self._seal(path, entry.found):
                return replace(entry.found, files=())
        if (found := run()).files:
            with suppress(OSError, InputError):
                self._folder.mkdir(parents=True, exist_ok=True)
                folder.replace_file(path, to_json(_Entry(found, self._seal(path, found))).decode())
        return replace(found, files=())

    def drop_old_entries(self) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                if time.time() - path.stat().st_mtime > _KEPT_S:
                    path.unlink()

    def _seal(self, path: Path, found: Measurement) -> str:
        return folder.seal((path.name, digest(found), [*map(self._checksums.get, found.files)]))

    @functools.cached_property
    def _conditions(self) -> str:
        """Return a digest of all else that decides which calls pass."""
        config, on = self._config, self._on
        data = {file: checksum for file, checksum in self._checksums.items() if not file.endswith(".py")}
        weights = _files_in(Path(config.workers.weights).expanduser()) if config.workers.weights else []
        installed = sorted(path.name for place in sys.path for path in Path(place).glob("*.dist-info"))
        variables = [os.environ.get(name) for name in config.workers.pass_variables]
        settings = config.library, config.catalog, config.for_library(config.library)
        versions = own_digest(), on.torch_version, on.python_version, installed
        return unordered_digest((versions, settings, data, [path.name for path in weights], variables))


def _files_in(root: Path) -> list[Path]:
    return sorted(path for path in root.rglob("*") if "__pycache__" not in path.parts and path.is_file())


def _checksum(path: Path) -> int | None:
    with suppress(OSError):
        return zlib.crc32(path.read_bytes())
    return None


def source_digest(root: Path) -> str:
    """Return a digest of a package's code, since no version or commit shows an uncommitted edit."""
    return digest([*map(_checksum, sorted(root.rglob("*.py")) if root.is_dir() else [root])])


def own_digest() -> str:
    return digest([*map(_checksum, _files_in(Path(auditbot.__file__).parent))])
