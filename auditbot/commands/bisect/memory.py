"""What a bisection has found so far, kept in `--out` so that the same command goes on from there."""

import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from auditbot.commands.bisect.fixed_case import FixedCase
from auditbot.errors import InputError
from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record
from auditbot.records.bisections import BisectStep
from auditbot.records.digests import digest
from auditbot.runs.folder import write_json

PROGRESS = "bisect-progress.json"
_ASK = """\
import importlib.metadata as m, importlib.util as u, json, sys
spec = u.find_spec(sys.argv[1])
places = [*(spec.submodule_search_locations or [spec.origin])] if spec else []
found = [(d.metadata["Name"], d.version) for d in m.distributions()]
print(json.dumps({"versions": {n.lower(): v for n, v in found[::-1] if n and v}, "library": places}))
"""


class Installed(Record):
    """What the workers' Python has."""

    versions: dict[str, str]  # by package
    library: list[str]  # its folder or its only file, if it is there


def installed_in(python: Path, library: str) -> Installed:
    try:
        command = [str(python), "-P", "-c", _ASK, library.partition(".")[0]]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return msgspec.json.decode(done.stdout.splitlines()[-1], type=Installed)
    except (OSError, subprocess.CalledProcessError, IndexError, msgspec.DecodeError):
        raise InputError(f"{python} cannot list its packages. Check that it runs.") from None


def source_digest(root: Path) -> str:
    files = sorted(root.rglob("*.py")) if root.is_dir() else [root]
    return digest([zlib.crc32(file.read_bytes()) for file in files if file.is_file()])


class Remembered(Record, kw_only=True):
    format: int = FORMAT
    key: str  # a digest of all that stays the same from step to step
    device: str | None = None  # the one that `auto` chose
    cases: dict[str, tuple[FixedCase, ...]] = {}  # by the op's name as typed, and the end that was swept
    steps: dict[str, BisectStep] = {}  # by fixed case and step. A skipped one is tried again.


class Memory:
    def __init__(self, out: Path | None, key: str) -> None:
        """With no folder, nothing is kept. What was found under another key is of no use."""
        self._path, self.known = out and out / PROGRESS, Remembered(key=key)
        if self._path and self._path.exists():
            with suppress(InputError):  # A damaged file costs only time.
                earlier = read_json(self._path, Remembered, remedy="")
                self.known = earlier if earlier.key == key else self.known

    def save(self) -> None:
        if self._path:
            write_json(self._path, self.known)
