"""The parent's end of a worker: it starts one, sends it jobs, and records what became of each."""

import math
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
from typing import IO, Literal

import msgspec
import psutil
from msgspec.structs import replace

import auditbot
from auditbot.config import Config
from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.error_kinds import (
    MAX_ERROR_CHARACTERS,
    excuse_for_death,
    is_about_a_shader,
    silent_gpu_fault,
)
from auditbot.protocol.isolation import (
    QUICK_ALLOCATION,
    footprint,
    memory_limit,
    remove_metal_leftovers,
    worker_environment,
)
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.cases import Shape
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.verdicts import TRANSIENT, Reason

# Garbage collection would take a fifth of the start-up time, so it is off until all is loaded.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [*sys.argv[5:], *sys.path, sys.argv[1]]; "
    "from auditbot.worker.main import main; main(*map(int, sys.argv[2:5]))"
)
_DECODER = msgspec.json.Decoder(messages.Reply)
_LOG_TAIL_BYTES, _LOG_LINES = 16_000, 12  # of stderr: what is read, and what a finding shows
_POLL_S = 0.01  # A worker can grow by 100 MB in that time.
_LEFTOVER_BYTES = 2**27  # If earlier jobs left this much, a lack of memory may not be this job's doing.
_DYING_S = 2  # for a worker to print its stack and exit
# At a large shape, launches alone can make a device a hundred times slower than the CPU.
_PATIENCE_WHEN_SCALED = 10
# No fault in a kernel sends these. A person, a service manager or the system's memory guard does.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Source:
    """What a worker imports, and the interpreter that runs it. By default, what this Python has."""

    library: Path | None = None  # the folder that holds the library's package
    torch: Path | None = None  # the folder that holds another torch, with what it needs
    python: Path = Path(sys.executable)
    # What stands before the package in the paths that are shown, such as "src/". By default git is asked.
    prefix: str | None = None
    edited: tuple[tuple[str, str], ...] = ()  # paths, each with the text to import in place of the file's

    @property
    def folders(self) -> list[Path]:
        return [folder.absolute() for folder in (self.torch, self.library) if folder]


INSTALLED = Source()


class Launcher:
    """A process that loads torch once, and then forks workers. Where it cannot fork, it is the worker."""

    def __init__(self, config: Config, source: Source, *, for_timing: bool) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="auditbot-", ignore_cleanup_errors=True)
        home = Path(self._home.name)  # The launcher removes it if the parent is killed.
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `close` closes it
        self._channel, their_channel = socket.socketpair()  # to the current worker
        self._received = b""
        self._control, their_control = socket.socketpair()
        descriptors = [their_channel.fileno(), their_control.fileno()]
        variables = worker_environment(config, home)
        if source.library:
            variables["PYTHONDONTWRITEBYTECODE"] = "1"  # It may be the user's checkout.
        if sys.platform == "linux" and not for_timing:
            variables |= QUICK_ALLOCATION | {"OPENBLAS_NUM_THREADS": "1"}  # A thread pool prevents forking.
        # The folders are arguments, since PYTHONPATH cannot hold a name with a colon.
        arguments = (Path(auditbot.__file__).parent.parent, *descriptors, os.getpid(), *source.folders)
        with their_channel, their_control:
            self._process = subprocess.Popen(
                [source.python, "-P", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                cwd=home,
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
        self._channel.close()
        self._channel, theirs = socket.socketpair()
        self.worker_pid, self._received = self._process.pid, b""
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

    def send(self, request: messages.Request, timeout_s: float) -> None:
        self._stderr.truncate(0)  # The log is of one request.
        self._channel.settimeout(timeout_s)
        with suppress(OSError):  # If the worker has died, the next read says so.
            self._channel.sendall(messages.as_line(request))
        self._channel.settimeout(_POLL_S)

    def receive(self) -> messages.Reply | None:
        """Return the next reply, or None if there is none yet. Raise EOFError if the worker has gone."""
        while b"\n" not in self._received:
            try:
                data = self._channel.recv(2**16)
            except TimeoutError:
                return None
            if not data:
                raise EOFError
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        reply: messages.Reply = _DECODER.decode(line)
        return reply

    def log(self) -> str:
        return tail_of(self._stderr, _LOG_TAIL_BYTES)

    def close(self) -> None:
        if self._process.poll() is None:
            kill_group(self._process.pid)
        self._process.wait()
        for resource in (self._channel, self._control, self._stderr):
            resource.close()
        self._home.cleanup()


def kill_group(pid: int) -> None:
    """Kill a process that leads its own session, with all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def tail_of(log: IO[bytes], size: int) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
    return log.read().decode(errors="replace")


class ImportFailed(InputError):
    """The library is there, and its own code raises when it is imported."""

    def __init__(self, message: str, how: messages.BrokenImport) -> None:
        super().__init__(message)
        self.how = how


@dataclass
class Death:
    """How a worker ended before it answered, and what it last said that it was doing."""

    cause: Literal["exit", "timeout", "memory"] = "exit"
    status: int = 0
    running: messages.Running | None = None
    trying: messages.Trying | None = None  # in a setting, the lines that it was running
    seconds_on_cpu: float = 0  # before it last switched between the CPU and the device
    seconds_in_last: float = 0  # since then
    had_leftovers: bool = False  # earlier requests had grown the process


class Worker:
    """Starts its process on demand, and again after a death."""

    def __init__(self, config: Config, source: Source = INSTALLED) -> None:
        self.config, self.source = config, source
        self.ready: messages.Ready | None = None
        self.peak_bytes = 0
        self.preloads = False  # see messages.Start
        self.log = ""  # the end of what it printed during the last request
        self._launcher: Launcher | None = None
        self._looked = 0.0  # at its memory
        self._is_running = self._is_for_timing = False
        self._requests = self._size_bytes = self._size_when_ready = 0

    @property
    def last_line(self) -> str:
        return self.log.strip().rpartition("\n")[2] or "nothing"

    @property
    def launcher(self) -> Launcher:
        assert self._launcher
        return self._launcher

    def use_for_timing(self, timing: bool = True) -> None:
        if self._is_for_timing != timing:
            self.close()
        self._is_for_timing = timing

    def start(self) -> messages.Ready:
        if self._is_running and self.ready and self._requests < self.config.workers.recycle_after:
            return self.ready
        self.stop()
        is_forked = self._launcher is not None and self._launcher.fork_again()
        if not is_forked:
            self.close()
            self._launcher = Launcher(self.config, self.source, for_timing=self._is_for_timing)
        self._is_running, self._requests = True, 0
        self.limit_memory()
        source = self.source
        start = messages.Start(
            self.config, self._is_for_timing, self.preloads, source.prefix, dict(source.edited)
        )
        reply = self._exchange(start, self.config.workers.start_timeout_s)
        if isinstance(reply, messages.Ready):
            self._check_source(Path(reply.library_root))
            self.ready, self._size_when_ready = reply, self._size_bytes
            return reply
        self.close()
        if is_forked:  # The launcher may have been killed while it waited.
            return self.start()
        if isinstance(reply, messages.Unusable):
            if reply.broken_import:
                raise ImportFailed(reply.reason, reply.broken_import)
            raise (InputError if reply.is_input_error else AuditError)(reply.reason)
        raise AuditError(
            f"A worker could not start ({getattr(reply, 'cause', '')}); it printed: {self.last_line}. "
            f"Check that `python -c 'import torch, {self.config.library}'` works."
        )

    def _check_source(self, imported: Path) -> None:
        """An import hook, as of an editable install, can win over the search path."""
        if (wanted := self.source.library) and imported.parent.resolve() != wanted.resolve():
            self.close()
            raise InputError(
                f"Python imports {imported}, and not the copy in {wanted}. "
                f"Uninstall {self.config.library} from this environment, and try again."
            )

    def limit_memory(self) -> None:
        self._limit_bytes = math.inf if self.config.device == "auto" else memory_limit(self.config)

    def ask(self, request: messages.Request, timeout_s: float) -> messages.Reply | Death:
        self.start()
        self._requests += 1
        return self._exchange(request, timeout_s)

    def kill(self) -> None:
        """Kill the process and its children. Any thread may call this."""
        if (launcher := self._launcher) and self._is_running:
            kill_group(launcher.worker_pid)

    def stop(self, grace_s: float = 0) -> int:
        """End the process, so that the next request gets a fresh one, and return its exit status."""
        if not self._is_running:
            return 0
        status = self.launcher.wait(grace_s) if grace_s else None
        self.kill()
        self._is_running = False
        status = (self.launcher.wait(None) or 0) if status is None else status
        remove_metal_leftovers(self.launcher.worker_pid)
        return status

    def close(self) -> None:
        self.stop()
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _exchange(self, request: messages.Request, timeout_s: float) -> messages.Reply | Death:
        """Send a request, and watch the clock and the worker's memory until it answers."""
        has_grown = self._size_bytes > self._size_when_ready + _LEFTOVER_BYTES
        death = Death(had_leftovers=self._requests > 1 and has_grown)  # in case it comes to that
        self.launcher.send(request, self.config.workers.start_timeout_s)
        started = switched = time.monotonic()
        while True:
            try:
                reply = self.launcher.receive()
            except (OSError, EOFError):
                break
            now = time.monotonic()
            if isinstance(reply, messages.Running):
                last_side = death.running.device_type if death.running else None
                if reply.device_type != last_side:
                    death.seconds_on_cpu += now - switched if last_side == "cpu" else 0
                    switched = now
                death.running = reply
            elif isinstance(reply, messages.Trying):
                death.trying = reply
            elif isinstance(reply, messages.Forked):
                self.launcher.worker_pid = reply.pid
            elif reply and not (isinstance(reply, messages.Measured) and reply.request != self._requests):
                self.log = self.launcher.log()
                self._look_at_memory()
                return reply
            self._look_at_memory()
            if self._size_bytes > self._limit_bytes or now - started > timeout_s:
                death.cause = "memory" if self._size_bytes > self._limit_bytes else "timeout"
                break
        death.seconds_in_last = time.monotonic() - switched
        if death.cause == "timeout":
            with suppress(ProcessLookupError):  # It prints where it hangs, even from native code.
                os.kill(self.launcher.worker_pid, signal.SIGABRT)
        death.status = self.stop(0 if death.cause == "memory" else _DYING_S)
        self.log = self.launcher.log()
        return death

    def _look_at_memory(self) -> None:
        if time.monotonic() - self._looked < _POLL_S / 2:  # A worker may report far more often.
            return
        self._looked = time.monotonic()
        with suppress(psutil.Error):  # macOS refuses a useful RLIMIT_AS, so the parent looks instead.
            self._size_bytes = footprint(self.launcher.worker_pid)
        self.peak_bytes = max(self.peak_bytes, self._size_bytes)


def run_job(
    worker: Worker, job: messages.Job, timeout_s: float, deadline: float = math.inf, *, is_retry: bool = False
) -> Measurement:
    """Run a job, and make a measurement of whatever becomes of it. `deadline` is on the monotonic clock."""
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        return messages.unknown(job, Reason.OUT_OF_TIME)
    is_virtual = worker.start().is_virtual
    started = time.monotonic()
    reply = worker.ask(job, min(timeout_s, left_s))
    seconds = round(time.monotonic() - started, 3)
    if isinstance(reply, Death):
        if reply.cause == "memory" and reply.had_leftovers:
            return run_job(worker, job, timeout_s, deadline)  # A fresh process may have room for it.
        if reply.cause == "timeout" and left_s < timeout_s:
            return messages.unknown(job, Reason.OUT_OF_TIME)
        died = _after_death(reply, worker, job, timeout_s)
        measurement = _as_on_the_cpu(died, worker, job, timeout_s, deadline)
    else:
        assert isinstance(reply, messages.Measured)
        measurement = _after_reply(reply, worker, job)
        if measurement.code == Reason.MACHINE and not is_retry:  # Another process may have upset the GPU.
            return run_job(worker, job, timeout_s, deadline, is_retry=True)
    if is_virtual and any(is_about_a_shader(f"{fault.error}{fault.log}") for fault in measurement.faults):
        measurement = messages.unknown(job, Reason.MACHINE, "the virtual GPU cannot compile a shader")
    return replace(measurement, seconds=seconds)


def _as_on_the_cpu(
    died: Measurement, worker: Worker, job: messages.Job, timeout_s: float, deadline: float
) -> Measurement:
    """Metal aborts where the CPU raises, as for mixed dtypes. The CPU's error is then the diagnosis.

    The CPU is asked only after a death, since it is very slow in half precision.
    """
    death = next((fault for fault in died.faults if fault.case and not fault.hung), None)
    if not isinstance(job, messages.TrySetting) or job.fatal or not death:
        return died
    again = run_job(worker, replace(job, fatal=death.case), timeout_s, deadline)
    log = "\n".join(filter(None, (death.log, death.error)))
    faults = tuple(replace(fault, log=log) if fault.case == death.case else fault for fault in again.faults)
    errors = (fault for fault in faults if fault.case == death.case and not fault.fatal)
    if any(_explains(error, death) for error in errors):
        return replace(again, faults=faults)
    return again if again.code in TRANSIENT else died


def _explains(error: Fault, death: Fault) -> bool:
    """Tell whether the CPU's error arose in the function that died, and not from a kernel that it lacks."""
    raised_in = error.frames[-1].function if error.frames else None
    is_in_place = not death.frames or death.frames[-1].function == raised_in
    return is_in_place and "not implemented for" not in error.error


def _after_reply(reply: messages.Measured, worker: Worker, job: messages.Job) -> Measurement:
    """Correct an answer if the GPU failed without raising an error."""
    measurement = reply.measurement
    trouble = silent_gpu_fault(worker.log)
    if trouble and (reason := excuse_for_death(worker.log)):
        measurement = messages.unknown(job, reason, trouble)  # Metal gives its reason on the next lines.
    if measurement.code in (Reason.MACHINE, Reason.OUT_OF_MEMORY):
        worker.stop()  # After such a fault, Metal may ignore all further work of the process.
        return measurement
    if not reply.device_is_healthy:
        trouble = trouble or "afterwards the device fails a calculation with a known answer"
    if not trouble:
        return measurement
    worker.stop()  # Nothing that this process computes can be trusted any more.
    is_cut_short = measurement.outcome == "unknown" and not measurement.ran_to_its_end
    if is_cut_short or any(fault.kind == "crash" for fault in measurement.faults):
        return measurement
    if isinstance(job, messages.TrySetting):  # It is unknown which of its variants did it.
        return messages.unknown(job, Reason.OTHER, trouble)
    return _failure(job, Fault(kind="crash", error=trouble, log=_excerpt(worker.log)))


def _after_death(death: Death, worker: Worker, job: messages.Job, timeout_s: float) -> Measurement:
    assert worker.ready
    if death.cause == "memory":
        return messages.unknown(job, Reason.OUT_OF_MEMORY, "the worker outgrew its limit, and was killed")
    if death.cause == "exit" and -death.status in _FROM_OUTSIDE:
        return messages.unknown(job, Reason.KILLED, _exit_text(death.status))
    on_device = death.running is not None and death.running.device_type != "cpu"
    if death.cause == "exit":
        error = f"The process died: {_exit_text(death.status)}"
    elif on_device and death.seconds_in_last > _hang_ratio(job, worker) * death.seconds_on_cpu:
        error = "The call hangs"
    else:
        return messages.unknown(job, Reason.OVER_BUDGET, f"no result in {timeout_s:g} s")
    if (excuse := excuse_for_death(worker.log)) or not on_device:
        return messages.unknown(job, excuse or Reason.FAILS_ON_CPU, error)
    checks = worker.config.audited.checks
    source = LibrarySource(worker.ready.library_root, checks, worker.ready.prefix)
    frames = source.printed_frames(worker.log)[::-1]  # faulthandler prints the innermost first.
    kernel = death.running.kernel if death.running else None
    fault = Fault(
        kind="crash",
        error=error,
        aten_op=kernel,
        in_kernel=kernel is not None,
        fatal=True,
        hung=death.cause == "timeout",
        case=death.trying.case if death.trying else None,
        minor=death.trying.minor if death.trying else None,
        frames=frames,
        culprit=source.innermost_culprit(frames),
        log=f"No result in {timeout_s:g} s." if death.cause == "timeout" else _excerpt(worker.log),
    )
    return _failure(job, fault)


def _hang_ratio(job: messages.Job, worker: Worker) -> float:
    is_scaled = isinstance(job, messages.CaseJob) and job.case.shape != Shape.BASE
    return worker.config.sweep.hang_ratio * (_PATIENCE_WHEN_SCALED if is_scaled else 1)


def _failure(job: messages.Job, fault: Fault) -> Measurement:
    """Blame the device only in a job that has seen the case pass on the CPU."""
    if not isinstance(job, messages.Probe | messages.TrySetting | messages.Replay):
        code = Reason.TIMED_OUT if fault.hung else Reason.DIED if fault.fatal else Reason.OTHER
        return messages.unknown(job, code, fault.error)
    if isinstance(job, messages.CaseJob) and not job.case.trusted:
        return messages.unknown(job, Reason.UNTRUSTED_GUESS, fault.error)
    return replace(messages.answer_to(job), on_device=True).with_faults([fault])


def _exit_text(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def _excerpt(log: str) -> str | None:
    """Return the end of stderr without the Python stack, which has local paths."""
    own = log.partition("\nStack (most recent call first)")[0].partition("\nCurrent thread ")[0]
    return "\n".join(own.strip().splitlines()[-_LOG_LINES:])[-MAX_ERROR_CHARACTERS:] or None
