"""Starts the process that loads torch and the library. `worker/main.py` is its program."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import auditbot
from auditbot.config import Config
from auditbot.protocol.isolation import QUICK_ALLOCATION, worker_environment

# Garbage collection would take a fifth of the start-up time, so it is off until all is loaded.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from auditbot.worker.main import main; "
    "main(*map(int, sys.argv[2:]))"
)
_LOG_TAIL_BYTES = 16_000


class Launcher:
    """A process that loads torch once, and then forks workers. Where it cannot fork, it is the worker."""

    def __init__(
        self, config: Config, first_on_path: Path | None, *, for_timing: bool, python: Path | None = None
    ) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="auditbot-", ignore_cleanup_errors=True)
        self.home = Path(self._home.name)  # The launcher removes it if the parent is killed.
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `close` closes it
        self.channel, their_channel = socket.socketpair()  # to the current worker
        self._control, their_control = socket.socketpair()
        descriptors = [their_channel.fileno(), their_control.fileno()]
        variables = worker_environment(config, self.home, first_on_path)
        if sys.platform == "linux" and not for_timing:
            variables |= QUICK_ALLOCATION | {"OPENBLAS_NUM_THREADS": "1"}  # A thread pool prevents forking.
        arguments = (Path(auditbot.__file__).parent.parent, *descriptors, os.getpid())
        with their_channel, their_control:
            self._process = subprocess.Popen(
                [python or sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                cwd=self.home,
                env=variables,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, or it would read as a crash.
            )
        self.worker_pid = self._process.pid  # until a forked worker gives its own

    @property
    def has_forked(self) -> bool:
        return self.worker_pid != self._process.pid

    def fork_again(self) -> bool:
        """Ask for another worker, once the last has ended. Return False if this launcher has none."""
        if self._process.poll() is not None:
            return False
        self.channel.close()
        self.channel, theirs = socket.socketpair()
        self.worker_pid = self._process.pid
        with theirs, suppress(OSError):
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return True
        return False

    def wait(self, timeout_s: float | None) -> int | None:
        """Return the worker's exit status, or None if it is still running after that time."""
        with suppress(subprocess.TimeoutExpired, TimeoutError):
            if self.has_forked:
                self._control.settimeout(timeout_s)
                with suppress(ConnectionError), self._control.makefile("rb") as lines:
                    if line := lines.readline():
                        return int(line)
            return self._process.wait(timeout_s)  # A worker does not outlive its launcher.
        return None

    def clear_log(self) -> None:
        self._stderr.truncate(0)

    def log(self) -> str:
        return tail_of(self._stderr, _LOG_TAIL_BYTES)

    def close(self) -> None:
        if self._process.poll() is None:
            kill_group(self._process.pid)
        self._process.wait()
        for resource in (self.channel, self._control, self._stderr):
            resource.close()
        self._home.cleanup()


def kill_group(pid: int) -> None:
    """Kill a process that leads its own session, with all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def tail_of(log: IO[bytes], size: int) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
    return log.read().decode(errors="replace")
