"""Runs the user's tests on the CPU and records calls: of kernels for a replay, of ops for `--calls-from`."""

import importlib.util
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import psutil

from auditbot.config import Config
from auditbot.engine.process import kill_group, tail_of
from auditbot.errors import AuditError, InputError
from auditbot.protocol import recorded
from auditbot.protocol.isolation import footprint, suite_environment
from auditbot.reading import read_json, read_text
from auditbot.records.base import GB, MB, to_json
from auditbot.records.cases import Op
from auditbot.records.replays import CALLS, TALLY, RecordedCall, Tally
from auditbot.runs.folder import remove, writing_to
from auditbot.terminal import Progress

LOG = "pytest.log"
_RUNNING = "running"  # holds pytest's arguments for as long as it runs
_RAN_TO_ITS_END = (0, 1)  # pytest's statuses with and without failed tests
_USAGE_ERROR = 4
_POLL_S = 0.2
_LOG_TAIL_BYTES, _LOG_TAIL_LINES = 4000, 8
REMEDY = "Leave out --resume to record the suite again."
_PYTEST = ("-m", "pytest", "-p", "auditbot.pytest_plugin.record", "--continue-on-collection-errors")
# Without the project's own options, which may ask for coverage, for several processes or for a first failure.
_PYTEST_FOR_OPS = (*_PYTEST, "-p", "no:cacheprovider", "-o", "addopts=", "--color=no", "--tb=line", "-q")
_SCRIPT = ("-m", "auditbot.worker.catalog.suites")
_HAS_TESTS = re.compile(r"^\s*(def test|class Test)|\bTestCase\b", re.MULTILINE)
_MAX_SCRIPT_BYTES = 16 * MB
_MAX_NAMED = 3  # of the tests that were lost


class _SuiteWatch(ExitStack):
    """Runs a suite or a script that logs into a folder, and shows how many tests have run."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._done = folder, 0
        self._progress: Progress | None = None
        self.last_change = time.monotonic()  # when the count last went up

    def run(self, command: list[str], env: dict[str, str], check: Callable[[int], str | None]) -> int | str:
        """Return the exit status, or why it was stopped. `check` gets its pid, and gives that reason."""
        with (self._folder / LOG).open("ab") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
            )
        try:
            while process.poll() is None:
                if stopped := check(process.pid):
                    return stopped
                time.sleep(_POLL_S)
            return process.returncode
        finally:
            kill_group(process.pid)
            process.wait()

    def count(self, done: int, collected: int) -> None:
        if collected:
            self._progress = self._progress or self.enter_context(Progress("Recording tests", collected))
            for _ in range(self._done, done):
                self._progress.advance()
                self._done, self.last_change = done, time.monotonic()


def _last_lines(folder: Path) -> str:
    with (folder / LOG).open("rb") as log:
        return "\n".join(tail_of(log, _LOG_TAIL_BYTES).strip().splitlines()[-_LOG_TAIL_LINES:])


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
    settings = recorded.Settings(str(folder.absolute()), config.library, config.replay)
    variables = suite_environment() | {recorded.SETTINGS_VARIABLE: msgspec.json.encode(settings).decode()}
    return [sys.executable, *_PYTEST, "--color=no", *arguments], variables


def record_suite(
    arguments: Sequence[str], config: Config, folder: Path, deadline: float = math.inf
) -> str | None:
    """Fill the folder, and return why the suite did not run to its end, if it did not."""

    def check(_pid: int) -> str | None:
        tally = read_tally(folder)
        watch.count(tally.tests, tally.collected)
        if time.monotonic() >= deadline:
            return "half of the budget was spent"
        if time.monotonic() - watch.last_change > config.replay.stall_s:
            return f"no test ended in {config.replay.stall_s:g} s (replay.stall_s)"
        return None

    remove(folder)
    with writing_to(folder):
        folder.mkdir()
        (folder / _RUNNING).write_bytes(_spelled(arguments))
    with _SuiteWatch(folder) as watch:
        status = watch.run(*recording_command(arguments, config, folder), check)
        tally = read_tally(folder)
        watch.count(tally.tests, tally.collected)
    (folder / _RUNNING).unlink()
    if isinstance(status, str):
        return status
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


def log_ending(folder: Path) -> str:
    return f"{folder / LOG} ends with:\n{_last_lines(folder)}"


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
                    call = decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise InputError(f"{path}, line {number} is damaged: {error}. {REMEDY}") from None
                by_signature.setdefault(call.signature, call)
    return list(by_signature.values())


def read_tally(folder: Path) -> Tally:
    tallies = [read_json(path, Tally, remedy=REMEDY) for path in sorted(folder.glob(f"*{TALLY}"))]
    return Tally(
        collected=max((tally.collected for tally in tallies), default=0),
        tests=sum(tally.tests for tally in tallies),
        failed=sum(tally.failed for tally in tallies),
        calls=sum(tally.calls for tally in tallies),
        left_out=dict(sum((Counter(tally.left_out) for tally in tallies), Counter())),
        uncounted_calls=sum(tally.uncounted_calls for tally in tallies),
        library_root=next((tally.library_root for tally in tallies if tally.library_root), None),
    )


@dataclass
class Recorded:
    drafts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by op
    skipped: dict[str, str] = field(default_factory=dict)  # why a call of an op could not be written down
    notes: list[str] = field(default_factory=list)


def check_paths(config: Config) -> None:
    for path in config.audited.calls_from:
        if not Path(path).exists():
            raise InputError(
                f"There is no {path} to take calls from. Name a pytest file or folder, or a script."
            )


def record_calls(config: Config, ops: Iterable[Op], library_root: Path, deadline: float) -> Recorded:
    """Return the calls of these ops. `deadline` is on the monotonic clock."""
    found, names = Recorded(), {op.definition: op.name for op in ops}
    deadline = min(deadline, time.monotonic() + config.recording.max_s)
    for path in config.audited.calls_from if names else ():
        with TemporaryDirectory(prefix="auditbot-") as scratch:
            _SourceOfCalls(Path(path), Path(scratch), config, found, deadline).run(names, library_root)
    if unwritten := sorted(found.skipped.keys() - found.drafts.keys()):
        first = unwritten[0]
        found.notes.append(
            f"No call of {len(unwritten)} ops could be kept. In {first}, {found.skipped[first]}."
        )
    return found


class _SourceOfCalls:
    """One suite or script. A suite starts again after a test that crashes, hangs or takes too much memory."""

    def __init__(self, path: Path, scratch: Path, config: Config, found: Recorded, deadline: float) -> None:
        self._path, self._scratch, self._found, self._deadline = path, scratch, found, deadline
        self._limits, self._watch = config.recording, _SuiteWatch(scratch)
        self._is_suite = path.is_dir() or bool(
            _HAS_TESTS.search(read_text(path, _MAX_SCRIPT_BYTES, errors="replace"))
        )
        self._begun: list[str] = []
        self._begun_before = 0  # by earlier processes
        self._collected = self._calls = self._bytes_read = 0

    def run(self, names: dict[str, str], library_root: Path) -> None:
        if self._is_suite:
            require_pytest()
        (self._scratch / recorded.EVENTS).touch()
        lost = []
        with self._watch:
            while True:
                self._begun_before = len(self._begun)
                brief = recorded.Brief(names, tuple(self._begun), self._limits.calls_an_op)
                (self._scratch / recorded.BRIEF).write_bytes(to_json(brief))
                stopped = self._run_once(library_root)
                has_gone_on = len(self._begun) > self._begun_before and not self._is_spent()
                lost += [f"{self._begun[-1]} {stopped}"] if stopped and has_gone_on else []
                if not stopped or not has_gone_on or len(self._begun) >= self._collected:
                    break
        self._report(None if has_gone_on else stopped, lost)

    def _report(self, stopped: str | None, lost: Sequence[str]) -> None:
        notes, is_late = self._found.notes, time.monotonic() >= self._deadline
        if not is_late and not (self._collected if self._is_suite else self._calls or not stopped):
            problem = (
                "pytest collected no test in" if self._is_suite else f"No op was called before it {stopped}:"
            )
            ending = _last_lines(self._scratch)
            raise InputError(f"{problem} {self._path}. Run it by hand to see why. It ended with:\n{ending}")
        if lost:
            notes.append(f"Recording lost {len(lost)} tests: {'; '.join(lost[:_MAX_NAMED])}.")
        if stopped:
            ran = f" after {len(self._begun)} of {self._collected} tests" * self._is_suite
            notes.append(f"The recording of {self._path} {stopped}{ran}.")
        if not self._calls:
            notes.append(f"{self._path} made no call of the selected ops that could be kept.")

    def _run_once(self, library_root: Path) -> str | None:
        """Return how the process was stopped, or None if it ran to its end."""
        variables = suite_environment() | {recorded.FOLDER_VARIABLE: str(self._scratch)}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_JIT": "0", "PYTHONDONTWRITEBYTECODE": "1"}
        if "site-packages" not in library_root.parts:  # It must import the copy that is audited.
            search_path = (str(library_root.parent), variables.get("PYTHONPATH"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        command = [sys.executable, *(_PYTEST_FOR_OPS if self._is_suite else _SCRIPT)]
        status = self._watch.run([*command, str(self._path.absolute())], variables, self._check)
        self._read()
        if isinstance(status, str):
            return status
        is_whole = len(self._begun) >= self._collected and status in ((0, 1, 5) if self._is_suite else (0,))
        return None if is_whole else f"ended with status {status}"

    def _check(self, pid: int) -> str | None:
        self._read()
        limits, running_s = self._limits, time.monotonic() - self._watch.last_change
        # Collecting a large suite takes long, and a script has no tests whose end could be awaited.
        if len(self._begun) > self._begun_before and running_s > limits.test_s:
            return f"ran past {limits.test_s:g} s (recording.test_s)"
        with suppress(psutil.Error):
            if footprint(pid) > limits.memory_gb * GB:
                return f"used more than {limits.memory_gb:g} GB (recording.memory_gb)"
        return self._is_spent()

    def _is_spent(self) -> str | None:
        if time.monotonic() >= self._deadline:
            return "ran out of time (recording.max_s, or half of --budget)"
        if self._bytes_read + (self._scratch / LOG).stat().st_size > self._limits.disk_mb * MB:
            return f"wrote more than {self._limits.disk_mb:g} MB (recording.disk_mb)"
        return None

    def _read(self) -> None:
        """Take the events that are whole."""
        with (self._scratch / recorded.EVENTS).open("rb") as events:
            events.seek(self._bytes_read)
            for line in events.read().split(b"\n")[:-1]:
                self._bytes_read += len(line) + 1
                with suppress(msgspec.DecodeError):  # A process died in this write.
                    self._take(msgspec.json.decode(line, type=recorded.Event))
        self._watch.count(len(self._begun), self._collected)

    def _take(self, event: recorded.Event) -> None:
        match event:
            case recorded.Collected(tests):
                self._collected = self._collected or tests
            case recorded.Begun(test):
                self._begun.append(test)
            case recorded.Drafted(op, draft):
                self._calls += 1
                self._found.drafts[op] += [draft] * (draft not in self._found.drafts[op])
            case recorded.Skipped(op, why):
                self._found.skipped.setdefault(op, why)
