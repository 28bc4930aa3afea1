"""The parent's end of one worker: it asks, watches the clock and the memory, and survives a death."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

import auditbot
from auditbot.config import Config
from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.isolation import QUICK_ALLOCATION, worker_environment
from auditbot.records.base import GB

_POLL_S = 0.01  # A worker can grow by 100 MB in that time.
_LEFTOVER_BYTES = 2**27
_LOG_TAIL_BYTES = 16_000
# Spawned, never forked: a fork of a process that has loaded Metal or CUDA hangs or aborts.
# Collecting garbage would be a fifth of its start, so `main` turns that on once all is loaded.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from auditbot.worker.main import main; "
    "main(int(sys.argv[2]), int(sys.argv[3]))"
)
_DECODER = msgspec.json.Decoder(messages.Reply)


@dataclass(frozen=True)
class Death:
    cause: Literal["exit", "timeout", "memory"]
    status: int
    running: messages.Running | None  # the last thing that it said it was doing
    seconds_on_cpu: float
    seconds_in_last: float  # on the device, or the CPU, that it was last using
    had_leftovers: bool  # earlier requests had grown the process


class Worker:
    """Starts its process on demand, and again after a death."""

    def __init__(self, config: Config, first_on_path: Path | None = None) -> None:
        self.config = config
        self._first_on_path = first_on_path
        self.ready: messages.Ready | None = None
        self.peak_bytes = 0
        self.log = ""  # the end of what it printed during the last request
        self._process: subprocess.Popen[bytes] | None = None
        self._requests = 0
        self._is_for_timing = False
        self._size_bytes = self._size_when_ready = 0

    @property
    def last_words(self) -> str:
        return self.log.strip().rpartition("\n")[2] or "nothing"

    def use_for_timing(self) -> None:
        if not self._is_for_timing:
            self.close()
        self._is_for_timing = True

    def start(self) -> messages.Ready:
        if self._process and self.ready and self._requests < self.config.workers.recycle_after:
            return self.ready
        self.close()
        self._spawn()
        start = messages.Start(self.config, self._is_for_timing)
        reply = self._exchange(start, self.config.workers.start_timeout_s)
        if isinstance(reply, messages.Ready):
            self.ready, self._size_when_ready = reply, self._size_bytes
            return reply
        self.close()
        if isinstance(reply, messages.Unusable):
            raise (InputError if reply.is_input_error else AuditError)(reply.reason)
        raise AuditError(
            f"A worker could not start ({getattr(reply, 'cause', '')}); it printed: {self.last_words}. "
            f"Check that `python -c 'import torch, {self.config.library}'` works."
        )

    def ask(self, request: messages.Request, timeout_s: float) -> messages.Reply | Death:
        self.start()
        self._requests += 1
        return self._exchange(request, timeout_s)

    def kill(self) -> None:
        """End the process and its children. Any thread may call this."""
        if (process := self._process) and process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self._process:
            self.kill()
            self._process.wait()
            self._process = None
            self._channel.close()
            self._output.close()
            self._scratch.cleanup()

    def _spawn(self) -> None:
        self._requests, self._received = 0, b""
        self._scratch = tempfile.TemporaryDirectory(prefix="auditbot-", ignore_cleanup_errors=True)
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `close` closes it
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_POLL_S)
        arguments = (Path(auditbot.__file__).parent.parent, theirs.fileno(), os.getpid())
        variables = worker_environment(self.config, Path(self._scratch.name), self._first_on_path)
        if sys.platform == "linux" and not self._is_for_timing:
            variables |= QUICK_ALLOCATION
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                cwd=self._scratch.name,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, or it would read as a crash.
            )
        self._watched = psutil.Process(self._process.pid)

    def _exchange(self, request: messages.Request, timeout_s: float) -> messages.Reply | Death:
        had_leftovers = self._requests > 1 and self._size_bytes > self._size_when_ready + _LEFTOVER_BYTES
        self._output.truncate(0)
        self._send(request)
        started = switched = time.monotonic()
        running, seconds_on_cpu = None, 0.0
        while True:
            reply = self._receive()
            now = time.monotonic()
            if isinstance(reply, messages.Running):
                if not running or reply.device_type != running.device_type:
                    seconds_on_cpu += now - switched if running and running.device_type == "cpu" else 0
                    switched = now
                running = reply
            elif isinstance(reply, messages.Message):
                self._read_log()
                self._look_at_memory()
                return reply
            if cause := ("exit" if reply == "closed" else self._limit_passed(now - started, timeout_s)):
                return Death(cause, self._end(cause), running, seconds_on_cpu, now - switched, had_leftovers)

    def _send(self, request: messages.Request) -> None:
        self._channel.settimeout(self.config.workers.start_timeout_s)
        with suppress(OSError):  # If it has died, the next read says so.
            self._channel.sendall(messages.as_line(request))
        self._channel.settimeout(_POLL_S)

    def _receive(self) -> messages.Reply | Literal["closed", "silent"]:
        while b"\n" not in self._received:
            try:
                data = self._channel.recv(2**16)
            except TimeoutError:
                return "silent"
            except OSError:
                return "closed"
            if not data:
                return "closed"
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        reply: messages.Reply = _DECODER.decode(line)
        return reply

    def _look_at_memory(self) -> None:
        with suppress(psutil.Error):  # macOS refuses a useful RLIMIT_AS, so the parent looks instead.
            self._size_bytes = self._watched.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, self._size_bytes)

    def _limit_passed(self, seconds: float, timeout_s: float) -> Literal["timeout", "memory"] | None:
        self._look_at_memory()
        device = self.config.devices.get(self.config.device)
        if device and self._size_bytes > device.memory_gb * GB:
            return "memory"
        return "timeout" if seconds > timeout_s else None

    def _end(self, cause: str) -> int:
        assert self._process
        if cause == "timeout":
            self._process.send_signal(signal.SIGABRT)  # It prints where it hangs, even from native code.
        if cause != "memory":
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        self.kill()
        status = self._process.wait()
        self._read_log()
        self.close()
        return status

    def _read_log(self) -> None:
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(size - _LOG_TAIL_BYTES, 0))
        self.log = self._output.read().decode(errors="replace")
