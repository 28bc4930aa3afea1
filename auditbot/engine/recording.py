"""Runs the user's test suite under the recording plugin, and reads the calls that it recorded."""

import importlib.util
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from auditbot.config import Config
from auditbot.config.schema import ReplayConfig
from auditbot.engine.process import kill_group, tail_of
from auditbot.errors import AuditError, InputError
from auditbot.protocol.isolation import suite_environment
from auditbot.reading import read_json
from auditbot.records.base import Record
from auditbot.records.replays import CALLS, TALLY, RecordedCall, Tally
from auditbot.runs.folder import remove, writing_to
from auditbot.terminal import Progress

LOG = "pytest.log"
_RUNNING = "running"  # holds pytest's arguments for as long as it runs
_RAN_TO_ITS_END = (0, 1)  # pytest's statuses with and without failed tests
_USAGE_ERROR = 4
_POLL_S = 0.5
_LOG_TAIL_BYTES, _LOG_TAIL_LINES = 4000, 8
SETTINGS_VARIABLE = "AUDITBOT_RECORDING"  # holds the `Settings`; without it the plugin does nothing
_REMEDY = "Leave out --resume to record the suite again."


class Settings(Record):
    folder: str
    library: str
    limits: ReplayConfig


def require_pytest() -> None:
    if not importlib.util.find_spec("pytest"):
        raise InputError(
            f"The suite is run with pytest, which {sys.executable} lacks. "
            "Install it there, with whatever else the tests import: pip install pytest"
        )


def recording_command(
    arguments: Sequence[str], config: Config, folder: Path
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment of a recording."""
    settings = Settings(str(folder.absolute()), config.library, config.replay)
    options = ["-p", "auditbot.pytest_plugin.record", "--continue-on-collection-errors", "--color=no"]
    variables = suite_environment() | {SETTINGS_VARIABLE: msgspec.json.encode(settings).decode()}
    return [sys.executable, "-m", "pytest", *options, *arguments], variables


def record_suite(
    arguments: Sequence[str], config: Config, folder: Path, deadline: float = math.inf
) -> str | None:
    """Fill the folder, and return why the suite did not run to its end, if it did not."""
    command, variables = recording_command(arguments, config, folder)
    remove(folder)
    with writing_to(folder):
        folder.mkdir()
        (folder / _RUNNING).write_bytes(_spelled(arguments))
    with (folder / LOG).open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True
        )
    try:
        status = _follow(process, folder, config.replay.stall_s, deadline)
    finally:
        kill_group(process.pid)
        process.wait()
    (folder / _RUNNING).unlink()
    tally = read_tally(folder)
    if status is None and time.monotonic() >= deadline:
        return "half of the budget was spent"
    if status is None:
        return f"no test ended in {config.replay.stall_s:g} s (replay.stall_s)"
    if not tally.collected:
        if status < 0:
            raise AuditError(f"pytest died before it ran a test. {log_ending(folder)}")
        problem = "could not start" if status == _USAGE_ERROR else "collected no test"
        raise InputError(f"pytest {problem}. Check the arguments after `--`. {log_ending(folder)}")
    if status < 0:
        return f"pytest died of {signal.strsignal(-status)}"
    if status not in _RAN_TO_ITS_END or tally.tests < tally.collected:
        return f"pytest stopped with status {status}"
    return None


def was_cut_off(arguments: Sequence[str], folder: Path) -> bool:
    """Tell whether auditbot was stopped while it recorded this suite into the folder."""
    return (folder / _RUNNING).is_file() and (folder / _RUNNING).read_bytes() == _spelled(arguments)


def _spelled(arguments: Sequence[str]) -> bytes:
    return os.fsencode(shlex.join(arguments))


def _follow(process: subprocess.Popen[bytes], folder: Path, stall_s: float, deadline: float) -> int | None:
    """Show the progress, and return the exit status, or None if the suite hangs or runs out of time."""
    progress, done, last_change = None, 0, time.monotonic()
    with ExitStack() as stack:
        while time.monotonic() < min(last_change + stall_s, deadline):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
            tally = read_tally(folder)
            if tally.collected:
                progress = progress or stack.enter_context(Progress("Recording tests", tally.collected))
                for _ in range(done, tally.tests):
                    progress.advance()
                    done, last_change = done + 1, time.monotonic()
            if process.returncode is not None:
                return process.returncode
    return None


def log_ending(folder: Path) -> str:
    with (folder / LOG).open("rb") as log:
        lines = tail_of(log, _LOG_TAIL_BYTES).strip().splitlines()
    return "\n".join([f"{folder / LOG} ends with:", *lines[-_LOG_TAIL_LINES:]])


def read_calls(folder: Path) -> list[RecordedCall]:
    """Return one call for each signature, in the order of recording."""
    decoder = msgspec.json.Decoder(RecordedCall)
    by_signature: dict[str, RecordedCall] = {}
    for path in sorted(folder.glob(f"*{CALLS}")):
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    break  # The suite died in this write.
                try:
                    recorded = decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise InputError(f"{path}, line {number} is damaged: {error}. {_REMEDY}") from None
                by_signature.setdefault(recorded.signature, recorded)
    return list(by_signature.values())


def read_tally(folder: Path) -> Tally:
    tallies = [read_json(path, Tally, remedy=_REMEDY) for path in sorted(folder.glob(f"*{TALLY}"))]
    return Tally(
        collected=max((tally.collected for tally in tallies), default=0),
        tests=sum(tally.tests for tally in tallies),
        failed=sum(tally.failed for tally in tallies),
        calls=sum(tally.calls for tally in tallies),
        left_out=dict(sum((Counter(tally.left_out) for tally in tallies), Counter())),
        uncounted_calls=sum(tally.uncounted_calls for tally in tallies),
        library_root=next((tally.library_root for tally in tallies if tally.library_root), None),
    )
