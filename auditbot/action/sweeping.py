"""The step that sweeps, each time in a fresh environment. It holds no token."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from auditbot.action import runner
from auditbot.action.inputs import VERSION, Inputs, is_nightly
from auditbot.action.results import JobResults, publish, with_replays
from auditbot.action.runner import REPLAY, Workspace, path_in
from auditbot.commands.compare import compare_folders
from auditbot.config import load_config
from auditbot.errors import AuditError, InputError
from auditbot.render.selftest import rehearsed_templates
from auditbot.runs.folder import BASELINE, KNOWN_CALLS, PARTIAL_RECORDING, RECORDING
from auditbot.runs.loading import read_merged
from auditbot.runs.ordering import nightly_date


def sweep(work: Workspace) -> None:
    inputs = work.inputs
    config = load_config(work.config)
    templates = rehearsed_templates(config.filing)
    torch_by_run = {work.run: inputs.torch}
    if inputs.baseline_torch:
        torch_by_run[work.run / BASELINE] = inputs.baseline_torch
    # Of several shards, the first one replays.
    replays = inputs.replay and int(inputs.shard.partition("/")[0] or 1) == 1
    extra = ["pytest"] if replays else []
    # Every install comes first, so that a bad one does not cost a sweep.
    pythons = {
        out: make_environment(work.root / f"{out.name}-environment", torch, inputs.kornia, *extra)
        for out, torch in torch_by_run.items()
    }
    # The baseline comes first: it shows whether a library that does not import did so before.
    for out, python in reversed(pythons.items()):
        _sweep_with(python, inputs, out, failure=f"The sweep with torch {torch_by_run[out]} did not finish.")
    if replays:
        _replay_with(pythons[work.run], inputs, work.run / REPLAY)
    if inputs.mode == "sweep":  # Otherwise the filing step tells all.
        baseline = work.run / BASELINE
        comparison = (
            compare_folders([baseline], [work.run], work.run, config.accepted)
            if inputs.baseline_torch
            else None
        )
        publish(JobResults(sweep=read_merged(with_replays([work.run])), comparison=comparison), templates)


def _sweep_with(python: Path, inputs: Inputs, out: Path, *, failure: str) -> None:
    given = {"device": inputs.device, "budget": inputs.budget, "shard": inputs.shard, "config": inputs.config}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    options += [f"--select={pattern}" for pattern in inputs.select]
    # Each job has a fresh folder, so the calls that showed findings are kept where the runner keeps tools.
    cache, known = os.environ.get("RUNNER_TOOL_CACHE"), out / KNOWN_CALLS
    kept = Path(cache or "", "auditbot", f"{inputs.upload_name}-{inputs.device}-{out.name}.json")
    if cache and kept.is_file():
        out.mkdir(exist_ok=True)
        shutil.copyfile(kept, known)
    _auditbot(python, ["sweep", f"--out={out}", *options], failure=failure)
    if cache:
        with suppress(OSError):  # Without the file, a finding can still close by an equivalent call.
            kept.parent.mkdir(exist_ok=True)
            shutil.copyfile(known, kept)


def _replay_with(python: Path, inputs: Inputs, out: Path) -> None:
    given = {"device": inputs.device, "config": inputs.config}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    arguments = ["replay", f"--out={out}", *options, "--", *inputs.replay]
    try:
        _auditbot(python, arguments, failure="The sweep goes on to filing alone.", folder=inputs.kornia)
    except AuditError as error:
        runner.report_failure("The replay did not finish", str(error))
    finally:
        for name in (RECORDING, PARTIAL_RECORDING):  # Gigabytes that filing does not read.
            shutil.rmtree(out / name, ignore_errors=True)


def _auditbot(python: Path, arguments: list[str], *, failure: str, folder: str | None = None) -> None:
    search_path = os.pathsep.join(filter(None, (str(ACTION_ROOT), os.environ.get("PYTHONPATH"))))
    run(
        [python, "-P", "-m", "auditbot", *arguments],
        failure=failure,
        variables={"PYTHONPATH": search_path},
        folder=folder,
    )


ACTION_ROOT = Path(__file__).parents[2]
NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/cpu"  # The `cpu` wheels have MPS.
_MAX_NIGHTLY_DAYS = 3
_PINS = Path(__file__).with_name("requirements.txt")


def make_environment(folder: Path, torch: str, kornia: str, *extra: str) -> Path:
    """Return its Python."""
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
        options = ("--no-cache", "--no-deps", "--prerelease=allow", f"--default-index={NIGHTLY_INDEX}")
        uv(*install, *options, wanted, failure=f"{failure} PyTorch keeps a nightly for about 60 days.")
    uv(
        *install,
        "-r",
        ACTION_ROOT / "pyproject.toml",
        "-c",
        _PINS,
        wanted,
        *extra,
        *_kornia_arguments(kornia),
    )
    installed = _installed_torch(folder)
    _check_channel(torch, installed)
    built = nightly_date(installed)
    if torch == "nightly" and built and (days := (datetime.now(UTC) - built).days) > _MAX_NIGHTLY_DAYS:
        runner.warn(f"The newest nightly for this machine, torch {installed}, is {days} days old.")
    return python


def _kornia_arguments(kornia: str) -> list[str]:
    if kornia == "latest":
        return []
    # Editable, so that the sweep finds the checkout's commit.
    return [f"kornia=={kornia}"] if re.fullmatch(VERSION, kornia) else ["--editable", kornia]


def _installed_torch(folder: Path) -> str:
    places = [str(place) for place in folder.glob("lib/*/site-packages")]
    return next((found.version for found in metadata.distributions(name="torch", path=places)), "nothing")


def _check_channel(asked: str, installed: str) -> None:
    """Installing a library can swap torch, and the results would then go to the wrong lane."""
    if is_nightly(asked) != is_nightly(installed):
        raise AuditError(
            f"torch {asked} was asked for, but {installed} was installed, so nothing was swept. "
            "Check that there is such a wheel for this machine, and that kornia's requirements allow it."
        )


# Only GitHub's: uv may need other secrets for a private index. Workers get none of either.
_GITHUB_TOKEN = re.compile(r"(GH|GITHUB|ACTIONS)_.*TOKEN")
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
    environment = {name: value for name, value in os.environ.items() if not _GITHUB_TOKEN.match(name)}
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
