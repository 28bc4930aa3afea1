"""`--calls-from`: runs test suites and scripts on the CPU, and collects the calls of public ops."""

import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import msgspec
import psutil

from auditbot.config import Config
from auditbot.engine.process import kill_group, tail_of
from auditbot.engine.recording import require_pytest
from auditbot.errors import InputError
from auditbot.protocol import recorded
from auditbot.protocol.isolation import footprint, suite_environment
from auditbot.reading import read_text
from auditbot.records.base import GB, MB, to_json
from auditbot.records.cases import Op
from auditbot.terminal import Progress

# Without the project's own options, which may ask for coverage, for several processes or for a first failure.
_PYTEST = (
    *("-m", "pytest", "-p", "auditbot.pytest_plugin.calls", "-p", "no:cacheprovider", "-o", "addopts="),
    *("--continue-on-collection-errors", "--color=no", "--tb=line", "-q"),
)
_SCRIPT = ("-m", "auditbot.worker.catalog.suites")
_HAS_TESTS = re.compile(r"^\s*(def test|class Test)|\bTestCase\b", re.MULTILINE)
_POLL_S, _TAIL_BYTES, _TAIL_LINES, _MAX_NAMED = 0.2, 4000, 8, 3
_MAX_SCRIPT_BYTES = 16 * MB


@dataclass
class Recorded:
    drafts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by op
    skipped: dict[str, str] = field(default_factory=dict)  # why a call of an op could not be written down
    notes: list[str] = field(default_factory=list)


def check_paths(config: Config) -> None:
    for path in config.for_library(config.library).calls_from:
        if not Path(path).exists():
            raise InputError(
                f"There is no {path} to take calls from. Name a pytest file or folder, or a script."
            )


def record_calls(config: Config, ops: Iterable[Op], library_root: Path, deadline: float) -> Recorded:
    """Return the calls of these ops. `deadline` is on the monotonic clock."""
    found, names = Recorded(), {op.definition: op.name for op in ops}
    deadline = min(deadline, time.monotonic() + config.recording.max_s)
    for path in config.for_library(config.library).calls_from if names else ():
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
        self._limits = config.recording
        self._is_suite = path.is_dir() or bool(
            _HAS_TESTS.search(read_text(path, _MAX_SCRIPT_BYTES, errors="replace"))
        )
        self._begun: list[str] = []
        self._collected = self._calls = 0
        self._stack = ExitStack()
        self._progress: Progress | None = None

    def run(self, names: dict[str, str], library_root: Path) -> None:
        if self._is_suite:
            require_pytest()
        events, lost = self._scratch / recorded.EVENTS, []
        events.touch()
        with self._stack, events.open("rb") as lines, (self._scratch / "log").open("wb+") as log:
            while True:
                before = len(self._begun)
                brief = recorded.Brief(names, tuple(self._begun), self._limits.calls_an_op)
                (self._scratch / recorded.BRIEF).write_bytes(to_json(brief))
                stopped = self._run_once(library_root, lines, log)
                has_gone_on = len(self._begun) > before and not self._is_spent(lines, log)
                lost += [f"{self._begun[-1]} {stopped}"] if stopped and has_gone_on else []
                if not stopped or not has_gone_on or len(self._begun) >= self._collected:
                    break
            ending = "\n".join(tail_of(log, _TAIL_BYTES).strip().splitlines()[-_TAIL_LINES:])
        self._report(None if has_gone_on else stopped, lost, ending)

    def _report(self, stopped: str | None, lost: Sequence[str], ending: str) -> None:
        notes, is_late = self._found.notes, time.monotonic() >= self._deadline
        if not is_late and not (self._collected if self._is_suite else self._calls or not stopped):
            problem = (
                "pytest collected no test in" if self._is_suite else f"No op was called before it {stopped}:"
            )
            raise InputError(f"{problem} {self._path}. Run it by hand to see why. It ended with:\n{ending}")
        if lost:
            notes.append(f"Recording lost {len(lost)} tests: {'; '.join(lost[:_MAX_NAMED])}.")
        if stopped:
            ran = f" after {len(self._begun)} of {self._collected} tests" * self._is_suite
            notes.append(f"The recording of {self._path} {stopped}{ran}.")
        if not self._calls:
            notes.append(f"{self._path} made no call of the selected ops that could be kept.")

    def _run_once(self, library_root: Path, lines: IO[bytes], log: IO[bytes]) -> str | None:
        """Return how the process was stopped, or None if it ran to its end."""
        variables = suite_environment() | {recorded.FOLDER_VARIABLE: str(self._scratch)}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_JIT": "0", "PYTHONDONTWRITEBYTECODE": "1"}
        if "site-packages" not in library_root.parts:  # It must import the copy that is audited.
            search_path = (str(library_root.parent), variables.get("PYTHONPATH"))
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        command = [sys.executable, *(_PYTEST if self._is_suite else _SCRIPT), self._path.absolute()]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True
        )
        try:
            return self._follow(process, lines, log)
        finally:
            kill_group(process.pid)
            process.wait()
            self._read(lines)

    def _follow(self, process: subprocess.Popen[bytes], lines: IO[bytes], log: IO[bytes]) -> str | None:
        limits, last_news, started_with = self._limits, time.monotonic(), len(self._begun)
        while process.poll() is None:
            time.sleep(_POLL_S)
            last_news = time.monotonic() if self._read(lines) else last_news
            if spent := self._is_spent(lines, log):
                return spent
            # Collecting a large suite takes long, and a script has no tests whose end could be awaited.
            if len(self._begun) > started_with and time.monotonic() - last_news > limits.test_s:
                return f"ran past {limits.test_s:g} s (recording.test_s)"
            with suppress(psutil.Error):
                if footprint(process.pid) > limits.memory_gb * GB:
                    return f"used more than {limits.memory_gb:g} GB (recording.memory_gb)"
        self._read(lines)
        is_whole = len(self._begun) >= self._collected and process.returncode in (0, 1, 5)
        is_whole = is_whole if self._is_suite else process.returncode == 0
        return None if is_whole else f"ended with status {process.returncode}"

    def _is_spent(self, lines: IO[bytes], log: IO[bytes]) -> str | None:
        if time.monotonic() >= self._deadline:
            return "ran out of time (recording.max_s, or half of --budget)"
        if lines.tell() + os.fstat(log.fileno()).st_size > self._limits.disk_mb * MB:
            return f"wrote more than {self._limits.disk_mb:g} MB (recording.disk_mb)"
        return None

    def _read(self, lines: IO[bytes]) -> bool:
        """Take the events that are whole, and tell whether there were any."""
        start = lines.tell()
        whole = lines.read().rpartition(b"\n")[0]
        lines.seek(start + len(whole) + bool(whole))
        for line in whole.splitlines():
            with suppress(msgspec.DecodeError):  # A process died in this write.
                self._take(msgspec.json.decode(line, type=recorded.Event))
        return bool(whole)

    def _take(self, event: recorded.Event) -> None:
        match event:
            case recorded.Collected(tests) if not self._progress:
                self._collected = tests
                self._progress = self._stack.enter_context(Progress("Recording tests", tests))
            case recorded.Begun(test) if self._progress:
                self._begun.append(test)
                self._progress.advance()
            case recorded.Drafted(op, draft):
                self._calls += 1
                self._found.drafts[op] += [draft] * (draft not in self._found.drafts[op])
            case recorded.Skipped(op, why):
                self._found.skipped.setdefault(op, why)
