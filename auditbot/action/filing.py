"""The step that files. It holds the token, and its environment has no torch."""

from dataclasses import replace
from pathlib import Path

from auditbot.action.results import JobResults, downloaded_runs, publish, split_finished, with_replays
from auditbot.action.runner import Workspace
from auditbot.commands.compare import compare_folders
from auditbot.commands.triage import TriageRequest, run_triage
from auditbot.config import Config, load_config
from auditbot.errors import AuditError, InputError
from auditbot.records.runs import Run
from auditbot.render.templates import Templates
from auditbot.runs.audit import read_merged
from auditbot.runs.folder import BASELINE


def file(work: Workspace) -> None:
    inputs = work.inputs
    config = load_config(work.config)
    given = downloaded_runs(work.downloads, inputs.download_pattern) if inputs.mode == "file" else [work.run]
    # One Mac that failed must not keep the others' findings back. Its ops are unknown.
    runs, cut_short = split_finished(given)
    if not runs:
        raise AuditError("No sweep finished, so there is nothing to file. Check the sweep job's log.")
    results = _measured(runs, cut_short, work.run, config)
    _check_run(results.sweep.run, config)
    templates = Templates(config.filing.templates)
    request = TriageRequest(
        dry_run=inputs.dry_run, runs=tuple(with_replays(runs)), repository=inputs.repository or None
    )
    try:
        results = replace(results, triage=run_triage(request, config, work.run), dry_run=inputs.dry_run)
    finally:
        publish(results, templates)


def _measured(runs: list[Path], cut_short: list[Path], out: Path, config: Config) -> JobResults:
    sweep = read_merged(with_replays(runs))
    baselines, short_baselines = split_finished(run / BASELINE for run in runs if (run / BASELINE).is_dir())
    notes = [f"The sweep in {path.name} was cut short, and is left out." for path in cut_short]
    notes += [
        f"The baseline in {path.parent.name} was cut short, and is left out." for path in short_baselines
    ]
    comparison = compare_folders(baselines, runs, out, config.accepted) if baselines else None
    return JobResults(sweep=sweep, comparison=comparison, notes=tuple(notes))


def _check_run(run: Run, config: Config) -> None:
    # The library chooses where duplicates are sought, so it is not left to the artifact.
    if run.environment.library != config.library:
        raise InputError(
            f"The run audits {run.environment.library!r:.100}, but this job's config says {config.library}. "
            "Give both jobs the same config input."
        )
    if not run.ops.exercised:
        raise AuditError("No op ran on the device, so there is nothing to file. Check the sweep job's log.")
