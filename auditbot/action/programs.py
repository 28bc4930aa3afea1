"""Installs and starts the programs of a step. They get no token, and print no workflow command."""

import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from auditbot.action import workflow
from auditbot.action.workflow import VERSION, is_nightly
from auditbot.errors import AuditError, InputError
from auditbot.github.torch_builds import nightly_index

ACTION_ROOT = Path(__file__).parents[2]
# Only GitHub's: uv may need other secrets for a private index. Workers get none of either.
_GITHUB_TOKEN = re.compile(r"(GH|GITHUB|ACTIONS)_.*TOKEN")
_LAST_LINES = 12
_GRACE_S = 5  # A runner sends its next signal after 7.5.
_PINS = Path(__file__).with_name("requirements.txt")


def set_variables() -> None:
    """From here on, a program gets none of GitHub's tokens, and imports the Action's own auditbot."""
    for name in list(filter(_GITHUB_TOKEN.match, os.environ)):
        del os.environ[name]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ACTION_ROOT), os.environ.get("PYTHONPATH"))))


def auditbot(python: Path, command: str, **options: object) -> list[object]:
    """Return a command line, without the options that are empty."""
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    return [python, "-P", "-m", "auditbot", command, *flags]


def run(command: Sequence[object], *, failure: str, folder: str = "", fine: Sequence[int] = (0,)) -> None:
    """Raise unless its status is `fine`. `failure` opens the error, and the program's last words follow."""
    with workflow.commands_stopped():
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder or workflow.path_in("GITHUB_WORKSPACE"),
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


def make_environment(
    folder: Path, torch: str, kornia: str, extra: Sequence[str] = (), *, without_cuda: bool = False
) -> Path:
    """Install torch and the library in a fresh environment, and return its Python."""
    failure = f"Cannot install torch {torch} and kornia {kornia}. Check those inputs and the network."

    def uv(*arguments: object, failure: str = failure) -> None:
        # From the Action's own folder, so that no project in the workspace configures uv.
        run(["uv", "--directory", ACTION_ROOT, *arguments], failure=failure)

    python = folder / "bin" / "python"
    install = ("pip", "install", "--python", python)
    wanted = "torch" if torch in ("stable", "nightly") else f"torch=={torch}"
    uv("venv", "--no-project", "--python", sys.executable, folder)
    if is_nightly(torch):
        # Uncached, or each nightly would stay on the disk for good. Without its dependencies, since
        # uv would go back to an older nightly if that index lacked one. They come from PyPI below.
        options = ("--no-cache", "--no-deps", "--prerelease=allow", f"--default-index={nightly_index()}")
        uv(*install, *options, wanted, failure=f"{failure} PyTorch keeps a nightly for about 60 days.")
    packages = ("-r", ACTION_ROOT / "pyproject.toml", "-c", _PINS, wanted, *extra, *_kornia_arguments(kornia))
    if without_cuda and sys.platform == "linux" and not is_nightly(torch):
        # PyPI's torch brings gigabytes of CUDA. With this option uv asks PyTorch's index only for
        # PyTorch's own packages, so that index cannot stand in for any other.
        try:
            uv(*install, "--torch-backend=cpu", *packages)
        except AuditError:
            print("The install with torch for the CPU failed. Trying PyPI's larger torch.", flush=True)
            uv(*install, *packages)
    else:
        uv(*install, *packages)
    _check_torch(torch, folder)
    return python


def _kornia_arguments(kornia: str) -> list[str]:
    if kornia == "latest":
        return []
    # Editable, so that the sweep finds the checkout's commit.
    return [f"kornia=={kornia}"] if re.fullmatch(VERSION, kornia) else ["--editable", kornia]


def _check_torch(asked: str, folder: Path) -> None:
    places = [str(place) for place in folder.glob("lib/*/site-packages")]
    installed = next((each.version for each in metadata.distributions(name="torch", path=places)), "nothing")
    # Installing a library can swap torch, and the results would then go to the wrong lane.
    if is_nightly(asked) != is_nightly(installed):
        raise AuditError(
            f"torch {asked} was asked for, but {installed} was installed, so nothing was swept. "
            "Check that there is such a wheel for this machine, and that kornia's requirements allow it."
        )
