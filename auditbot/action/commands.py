"""Runs a program for the sweep step: with no shell, with no token, and until the job is cancelled."""

import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from auditbot.action.runner import path_in
from auditbot.errors import AuditError, InputError

_SECRET = re.compile(r"(GH|GITHUB|ACTIONS)_.*TOKEN")
_LAST_LINES = 12
_GRACE_S = 5  # A runner sends its next signal after 7.5.


def run(
    command: Sequence[object],
    *,
    failure: str,
    variables: Mapping[str, str] | None = None,
    folder: str | None = None,
) -> None:
    """`failure` opens the error, and the end of the program's own messages follows it."""
    environment = {name: value for name, value in os.environ.items() if not _SECRET.match(name)}
    try:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder or path_in("GITHUB_WORKSPACE"),
            env=environment | dict(variables or {}),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise AuditError(f"{failure}\nCannot start {command[0]}: {error.strerror}.") from None
    with process:
        last_words = _follow(process)
    if process.returncode:
        error_type = InputError if process.returncode == InputError.exit_status else AuditError
        raise error_type(f"{failure}\n{last_words or f'It ended with status {process.returncode}.'}")


def _follow(process: subprocess.Popen[str]) -> str:
    assert process.stderr
    lines: deque[str] = deque(maxlen=_LAST_LINES)
    try:
        for line in process.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            lines.append(line)
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        process.kill()
        raise
    return "".join(lines).strip()
