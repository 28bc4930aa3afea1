"""Starts the programs of a step. They get no token, and what they print is never a workflow command."""

import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from auditbot.action import runner
from auditbot.errors import AuditError, InputError

ACTION_ROOT = Path(__file__).parents[2]
# Only GitHub's: uv may need other secrets for a private index. Workers get none of either.
_GITHUB_TOKEN = re.compile(r"(GH|GITHUB|ACTIONS)_.*TOKEN")
_LAST_LINES = 12
_GRACE_S = 5  # A runner sends its next signal after 7.5.


def run_auditbot(
    python: Path,
    arguments: Sequence[str],
    *,
    failure: str,
    folder: str | None = None,
    variables: Mapping[str, str] | None = None,
    fine: Sequence[int] = (0,),
) -> None:
    """Run the Action's own copy of auditbot, with the torch and the library of an environment."""
    run(
        [python, "-P", "-m", "auditbot", *arguments],
        failure=failure,
        variables={"PYTHONPATH": _search_path(), **(variables or {})},
        folder=folder,
        fine=fine,
    )


@contextmanager
def environment_of_programs() -> Iterator[None]:
    """Give this process the variables that `run_auditbot` gives, for work that starts programs by itself."""
    before = dict(os.environ)
    for name in filter(_GITHUB_TOKEN.match, before):
        del os.environ[name]
    os.environ["PYTHONPATH"] = _search_path()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _search_path() -> str:
    return os.pathsep.join(filter(None, (str(ACTION_ROOT), os.environ.get("PYTHONPATH"))))


def options(**given: str) -> list[str]:
    return [f"--{name}={value}" for name, value in given.items() if value]


def run(
    command: Sequence[object],
    *,
    failure: str,
    variables: Mapping[str, str] | None = None,
    folder: str | None = None,
    fine: Sequence[int] = (0,),
) -> None:
    """Raise unless its status is `fine`. `failure` opens the error, and the program's last words follow."""
    environment = {name: value for name, value in os.environ.items() if not _GITHUB_TOKEN.match(name)}
    with runner.commands_stopped():
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder or runner.path_in("GITHUB_WORKSPACE"),
                env=environment | dict(variables or {}),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
            )
        except OSError as error:
            raise AuditError(f"{failure}\nCannot start {command[0]}: {error.strerror}.") from None
        with process:
            last_words = _follow(process)
    if process.returncode not in fine:
        error_type = InputError if process.returncode == InputError.exit_status else AuditError
        raise error_type(f"{failure}\n{last_words or f'It ended with status {process.returncode}.'}")


def _follow(process: subprocess.Popen[str]) -> str:
    assert process.stderr
    lines: deque[str] = deque(maxlen=_LAST_LINES)
    try:
        for line in process.stderr:
            # To stdout, since a runner keeps the order only within one stream.
            print(line, end="", flush=True)
            lines.append(line)
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        process.kill()
        raise
    return "".join(lines).strip()
