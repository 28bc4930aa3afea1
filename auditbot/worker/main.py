"""A worker's program. It loads torch and the library, and then serves the parent.

Loading takes seconds, and each finding is confirmed in a fresh process. So where it is safe, this
process runs no case itself. It forks a worker whenever the parent asks, waits for it, and reports
how it ended. Where forking is not safe it is the worker itself, and the parent starts another.
"""

import faulthandler
import gc
import importlib
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil
import torch

from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.isolation import is_alone, refuse_network
from auditbot.protocol.library_source import import_in_place_of_files
from auditbot.worker.bench import Refused
from auditbot.worker.session import Session, broken_import, can_start_before_forking, import_library

_DECODER = msgspec.json.Decoder(messages.Request)


class _Channel:
    """The socket on which one worker gets requests and answers them."""

    def open(self, descriptor: int) -> messages.Start:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        start = next(self.requests())
        assert isinstance(start, messages.Start)
        return start

    def requests(self) -> Iterator[messages.Request]:
        return map(_DECODER.decode, self._lines)

    def send(self, message: messages.Message) -> None:
        self._socket.sendall(messages.as_line(message))

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def main(channel_fd: int, control_fd: int, parent_pid: int) -> None:
    """`control_fd` brings the channels of later workers, and takes their exit statuses back."""
    home, channel, control = Path.cwd(), _Channel(), socket.socket(fileno=control_fd)
    _prepare_process(parent_pid, home)
    start = channel.open(channel_fd)
    if not start.for_timing and not is_alone(start.config):
        torch.set_num_threads(1)  # There is a worker for each core.
    threads, session = psutil.Process().num_threads(), None
    try:
        if not start.edited:
            import_library(start.config.library)
        while True:
            if session is None and not start.edited and can_start_before_forking(start.config):
                session = Session(start, channel.send)
            if start.preloads:
                importlib.import_module("torch._dynamo")  # An optimizer would take seconds over it.
            gc.freeze()
            if not _can_fork(threads) or _in_forked_worker(channel, control, home):
                break
            start = channel.open(_next_channel(control, home))
        import_in_place_of_files(start.edited)
        import_library(start.config.library)
        session = session or Session(start, channel.send)
    except AuditError as error:
        broken = broken_import(start.config, error.__cause__)
        channel.send(messages.Unusable(str(error), isinstance(error, InputError), broken))
        return
    with suppress(ConnectionError):
        _serve(session, channel)
    _end(home)  # The channel was closed without this worker being killed, so the parent has died.


def _serve(session: Session, channel: _Channel) -> None:
    # A helper that an op forks must not be able to answer, or to keep a dead worker's socket open.
    os.register_at_fork(after_in_child=channel.close)
    gc.enable()
    channel.send(session.ready())
    for number, request in enumerate(channel.requests(), 1):
        channel.send(session.answer(request, number))


def _can_fork(threads_at_start: int) -> bool:
    """Tell whether forking is safe.

    A fork has none of its parent's threads, so it would hang in a thread pool or a GPU's driver.
    On macOS the system's own libraries do not survive a fork at all.
    """
    has_new_threads = psutil.Process().num_threads() > threads_at_start
    return sys.platform == "linux" and not has_new_threads and not torch.cuda.is_initialized()


def _in_forked_worker(channel: _Channel, control: socket.socket, home: Path) -> bool:
    """Fork. Return True in the new worker; here, return False once that worker has ended."""
    own_pid, scratch = os.getpid(), tempfile.mkdtemp(dir=home)
    if pid := os.fork():
        channel.close()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # The parent has gone.
            control.sendall(b"%d\n" % status)
        return False
    os.setsid()  # The parent kills a worker together with its helpers.
    control.close()
    _end_with(own_pid, home)
    os.chdir(scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = scratch
    channel.send(messages.Forked(os.getpid()))
    return True


def _next_channel(control: socket.socket, home: Path) -> int:
    descriptors = []
    with suppress(OSError):
        descriptors = socket.recv_fds(control, 1, 1)[1]
    return descriptors[0] if descriptors else _end(home)


def _prepare_process(parent_pid: int, home: Path) -> None:
    _end_with(parent_pid, home)
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    refuse_network(Refused)
    warnings.simplefilter("ignore")
    torch.set_warn_always(True)  # Or only the process's first CPU fallback would warn.


def _end_with(parent_pid: int, home: Path) -> None:
    """After a `kill -9` of the parent, nobody else would stop a hanging case or remove the folder."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        _end(home)

    threading.Thread(target=watch, daemon=True).start()


def _end(home: Path) -> NoReturn:
    shutil.rmtree(home, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("unreachable")
