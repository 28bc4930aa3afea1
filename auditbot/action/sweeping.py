"""The step that sweeps. It holds no token."""

import os
import shutil
from pathlib import Path

from auditbot.action import commands, runner
from auditbot.action.artifacts import with_replays
from auditbot.action.environments import ACTION_ROOT, make_environment
from auditbot.action.inputs import Inputs
from auditbot.action.results import JobResults, publish
from auditbot.action.workspace import BASELINE, REPLAY, Workspace
from auditbot.commands.compare import compare_folders
from auditbot.config import load_config
from auditbot.errors import AuditError
from auditbot.render.selftest import rehearsed_templates
from auditbot.runs.folder import PARTIAL_RECORDING, RECORDING
from auditbot.runs.loading import read_merged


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
    for out, python in pythons.items():
        _sweep_with(python, inputs, out, failure=f"The sweep with torch {torch_by_run[out]} did not finish.")
    if replays:
        _replay_with(pythons[work.run], inputs, work.run / REPLAY)
    if inputs.mode == "sweep":  # Otherwise the filing step tells all.
        baseline = work.run / BASELINE
        comparison = compare_folders([baseline], [work.run], work.run) if inputs.baseline_torch else None
        publish(JobResults(sweep=read_merged(with_replays([work.run])), comparison=comparison), templates)


def _sweep_with(python: Path, inputs: Inputs, out: Path, *, failure: str) -> None:
    given = {"device": inputs.device, "budget": inputs.budget, "shard": inputs.shard, "config": inputs.config}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    options += [f"--select={pattern}" for pattern in inputs.select]
    _auditbot(python, ["sweep", f"--out={out}", *options], failure=failure)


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
    commands.run(
        [python, "-P", "-m", "auditbot", *arguments],
        failure=failure,
        variables={"PYTHONPATH": search_path},
        folder=folder,
    )
