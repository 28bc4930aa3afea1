"""The step that sweeps, each time in a fresh environment. It holds no token."""

import shutil
from pathlib import Path

from auditbot.action import remembering, runner
from auditbot.action.inputs import Inputs
from auditbot.action.installing import make_environment
from auditbot.action.programs import options, run_auditbot
from auditbot.action.regressions import add_causes
from auditbot.action.results import JobResults, publish, with_replays
from auditbot.action.runner import REPLAY, Workspace
from auditbot.commands.compare import compare_folders
from auditbot.config import load_config
from auditbot.errors import AuditError
from auditbot.render.selftest import rehearsed_templates
from auditbot.runs.audit import read_merged
from auditbot.runs.folder import BASELINE, PARTIAL_RECORDING, RECORDING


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
        out: make_environment(work.root / f"{out.name}-environment", torch, inputs.kornia, extra)
        for out, torch in torch_by_run.items()
    }
    # The baseline comes first: it shows whether a library that does not import did so before.
    for out, python in reversed(pythons.items()):
        _sweep_with(python, inputs, out, failure=f"The sweep with torch {torch_by_run[out]} did not finish.")
    if replays:
        _replay_with(pythons[work.run], inputs, work.run / REPLAY)
    add_causes(work, pythons[work.run], config)
    if inputs.mode == "sweep":  # Otherwise the filing step tells all.
        baseline = work.run / BASELINE
        comparison = (
            compare_folders([baseline], [work.run], work.run, config.accepted)
            if inputs.baseline_torch
            else None
        )
        publish(JobResults(sweep=read_merged(with_replays([work.run])), comparison=comparison), templates)


def _sweep_with(python: Path, inputs: Inputs, out: Path, *, failure: str) -> None:
    given = options(device=inputs.device, budget=inputs.budget, shard=inputs.shard, config=inputs.config)
    given += [f"--select={pattern}" for pattern in inputs.select]
    remembering.restore_known_calls(inputs, out)
    run_auditbot(python, ["sweep", f"--out={out}", *given], failure=failure)
    remembering.keep_known_calls(inputs, out)


def _replay_with(python: Path, inputs: Inputs, out: Path) -> None:
    given = options(device=inputs.device, config=inputs.config)
    arguments = ["replay", f"--out={out}", *given, "--", *inputs.replay]
    try:
        run_auditbot(python, arguments, failure="The sweep goes on to filing alone.", folder=inputs.kornia)
    except AuditError as error:
        runner.report_failure("The replay did not finish", str(error))
    finally:
        for name in (RECORDING, PARTIAL_RECORDING):  # Gigabytes that filing does not read.
            shutil.rmtree(out / name, ignore_errors=True)
