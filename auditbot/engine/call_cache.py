"""Keeps the calls that were found for each op, for every later command of this user.

It holds no verdict. An entry counts only while the files on which its calls depend are unchanged, and
only with this user's seal, since calls are code. A bad entry is passed over, and written anew.
"""

import ast
import functools
import os
import re
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

import auditbot
from auditbot.config import Config
from auditbot.engine.reach import imports_in
from auditbot.errors import InputError
from auditbot.protocol.messages import FindCalls, Job
from auditbot.records.base import Record, digest, to_json, unordered_digest
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment
from auditbot.runs import folder

_KEPT_S = 30 * 24 * 3600
# At the top level: a call, a write to an item or an attribute, a loop, or a decorator that registers.
_ACTS_ON_IMPORT = re.compile(rb"^([\w.]+\(|[\w.]+(\[.*\]|\.\w+) *\S?= |for |@.*regist)", re.MULTILINE)


class _KeptCalls(Record):
    found: Measurement
    files: list[str]  # on which the calls depend
    seal: str  # of the calls, of the entry's name, and of what those files held


class CallCache:
    def __init__(self, config: Config, on: Environment, library_root: Path) -> None:
        self._folder, self._config, self._on = folder.user_cache() / "calls", config, on
        self._checksums: dict[str, int] = {}
        self._sources: dict[str, bytes] = {}
        if not config.catalog.cache:
            return
        self._drop_old_entries()
        # All is read at once, since the user may edit a file that the workers have imported.
        for path in _files_in(library_root) if library_root.is_dir() else [library_root]:
            with suppress(OSError):
                file, content = path.relative_to(library_root.parent).as_posix(), path.read_bytes()
                self._checksums[file] = zlib.crc32(content)
                self._sources |= {file: content} if file.endswith(".py") else {}
        self._imported_by = functools.cache(self._files_imported_by)

    def or_run(self, job: Job, run: Callable[[], Measurement]) -> Measurement:
        """Return an op's calls if they are kept. Run the job if they are not, or if it is any other."""
        if not isinstance(job, FindCalls) or not self._config.catalog.cache:
            return run()
        # With its own file in the name, an op has one entry for each side of a review.
        own = [self._checksums[file] for file in self._files_of(job.op.definition)]
        path = self._folder / digest((self._conditions, job, own))
        with suppress(OSError, ValueError, RecursionError):
            kept = msgspec.json.decode(path.read_bytes(), type=_KeptCalls)
            if kept.seal == self._seal(path, kept.found, kept.files):
                return kept.found
        if (found := run()).calls and not found.may_lack_calls:
            files = self._files_behind([job.op.definition, *found.reaches])
            with suppress(OSError, InputError):
                self._folder.mkdir(parents=True, exist_ok=True)
                kept = _KeptCalls(found, files, self._seal(path, found, files))
                folder.replace_file(path, to_json(kept).decode())
        return found

    def _files_behind(self, functions: list[str]) -> list[str]:
        """Return the files of these functions, all that those import, and the packages around them."""
        files: set[str] = set()
        waiting = {file for function in functions for file in self._files_of(function)}
        while waiting:
            files |= waiting
            waiting = {other for file in waiting for other in self._imported_by(file)} - files
        packages = {f"{package}/__init__.py" for file in files for package in PurePosixPath(file).parents}
        return sorted(files | (packages & self._sources.keys()))

    def _files_imported_by(self, file: str) -> set[str]:
        try:
            nodes = ast.walk(ast.parse(self._sources[file]))
        except (SyntaxError, ValueError):
            return set(self._sources)
        return {
            other for node in nodes for _, name in imports_in(node, file) for other in self._files_of(name)
        }

    def _files_of(self, name: str) -> list[str]:
        """Return the library's files for "module" or "module:name". That name may be a module too."""
        stems = [name.partition(":")[0].replace(".", "/"), re.sub("[.:]", "/", name)]
        files = (stem + ending for stem in dict.fromkeys(stems) for ending in (".py", "/__init__.py"))
        return [file for file in files if file in self._sources]

    def _drop_old_entries(self) -> None:
        with suppress(OSError):
            for path in self._folder.iterdir():
                if time.time() - path.stat().st_mtime > _KEPT_S:
                    path.unlink()

    def _seal(self, path: Path, found: Measurement, files: list[str]) -> str:
        return folder.seal((path.name, digest(found), [*map(self._checksums.get, files)]))

    @functools.cached_property
    def _conditions(self) -> str:
        """Return a digest of all else that decides which calls pass."""
        config, on = self._config, self._on
        # Any call may depend on a data file, or on a module that changes others when it is imported.
        acting = {file for file, source in self._sources.items() if _ACTS_ON_IMPORT.search(source)}
        data = {
            f: checksum for f, checksum in self._checksums.items() if f in acting or f not in self._sources
        }
        weights = _files_in(Path(config.workers.weights).expanduser()) if config.workers.weights else []
        installed = sorted(path.name for place in sys.path for path in Path(place).glob("*.dist-info"))
        variables = [os.environ.get(name) for name in config.workers.pass_variables]
        settings = config.library, config.catalog, config.audited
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
