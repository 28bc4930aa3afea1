"""The step that sweeps. It holds no token."""

import os
from pathlib import Path

from auditbot.action import commands
from auditbot.action.environments import ACTION_ROOT, make_environment
from auditbot.action.inputs import Inputs
from auditbot.action.results import Results, publish
from auditbot.action.workspace import BASELINE, Workspace
from auditbot.compare.command import compare_folders, read_merged
from auditbot.config import load_config
from auditbot.render.rehearsal import rehearse
from auditbot.render.templates import Templates


def sweep(work: Workspace) -> None:
    inputs = work.inputs
    config = load_config(work.config)
    if config.filing.templates:
        rehearse(Templates(config.filing.templates), config.filing)
    torch_by_run = {work.run: inputs.torch}
    if inputs.baseline_torch:
        torch_by_run[work.run / BASELINE] = inputs.baseline_torch
    # Every install comes first, so that a bad one does not cost a sweep.
    pythons = {
        out: make_environment(work.root / f"{out.name}-environment", torch, inputs.kornia)
        for out, torch in torch_by_run.items()
    }
    for out, python in pythons.items():
        _sweep_with(python, inputs, out, failure=f"The sweep with torch {torch_by_run[out]} did not finish.")
    if inputs.mode == "sweep":  # Otherwise the filing step tells all.
        baseline = work.run / BASELINE
        comparison = compare_folders([baseline], [work.run], work.run) if inputs.baseline_torch else None
        publish(
            Results(sweep=read_merged([work.run]), comparison=comparison), Templates(config.filing.templates)
        )


def _sweep_with(python: Path, inputs: Inputs, out: Path, *, failure: str) -> None:
    given = {"device": inputs.device, "budget": inputs.budget, "shard": inputs.shard, "config": inputs.config}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    options += [f"--select={pattern}" for pattern in inputs.select]
    search_path = os.pathsep.join(filter(None, (str(ACTION_ROOT), os.environ.get("PYTHONPATH"))))
    commands.run(
        [python, "-P", "-m", "auditbot", "sweep", f"--out={out}", *options],
        failure=failure,
        variables={"PYTHONPATH": search_path},
    )
