"""A whole sweep, from the user's options to a run folder."""

import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.identity import check_resumable, config_digest, sweep_id
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import ask_for, doubts_about_the_copy, survey_with
from auditbot.engine.sweep.selection import choose, failed_recipes, unmatched_names
from auditbot.engine.sweep.stages import SweepStages
from auditbot.engine.sweep.totals import with_totals
from auditbot.errors import AuditError
from auditbot.protocol import messages
from auditbot.records.cases import Op
from auditbot.records.reasons import Reason
from auditbot.records.runs import Options, OpTotals, Run, Sweep
from auditbot.runs import folder
from auditbot.terminal import note


def run_sweep(request: SweepRequest, config: Config, out: Path) -> Sweep:
    started = time.monotonic()
    config = with_request(config, request)
    folder.prepare(out)
    with folder.locked(out), closing(Worker(config)) as worker:
        earlier = folder.read_run(out) if request.resume and (out / folder.RUN).exists() else None
        survey = survey_with(worker)
        _announce(survey, was_chosen=config.device == "auto")
        for doubt in doubts_about_the_copy(worker):
            note(f"Note: {doubt}")
        if request.resume and not earlier:
            note(f"{out} holds no run to resume, so this is a new sweep.")
        config = worker.config
        run, ops = _new_run(survey, request, config, worker.start().library_root)
        if earlier:
            check_resumable(earlier, run.environment, run.options, out)
            run = replace(run, id=earlier.id, started=earlier.started, launch_cost=earlier.launch_cost)
        else:
            folder.set_aside(out)
        journal = Journal(out)
        if run.environment.timed:
            run = _with_conditions(run, worker, config)
        folder.write_json(out / folder.RUN, run)
        with closing(Pool(worker, journal)) as pool:
            stages = SweepStages(ops, run.environment, pool, journal, config)
            findings = stages.run(started, request.budget_s)
            if run.environment.timed and time.monotonic() < pool.deadline:
                run = _with_conditions(run, worker, config)
        run = _finished(run, journal, pool)
        folder.write_findings(out, findings)
        folder.write_json(out / folder.RUN, run)
    _report(run, ops, out)
    return Sweep(run, tuple(journal.measurements()), tuple(findings))


def _announce(survey: messages.Surveyed, *, was_chosen: bool) -> None:
    seen = survey.environment
    device = f"{seen.device} ({seen.chip}{', chosen by auto' if was_chosen else ''})"
    note(f"Auditing {seen.library} {seen.library_version} with torch {seen.torch_version} on {device}.")
    if seen.predicted:
        note("The device is emulated: its findings are predicted, and nothing is timed on it.")


def _new_run(
    survey: messages.Surveyed, request: SweepRequest, config: Config, library_root: str
) -> tuple[Run, list[Op]]:
    options = Options(
        select=tuple(sorted(set(request.select))),
        shard=request.shard,
        timeout_s=config.sweep.timeout_s,
        config_digest=config_digest(config, library_root),
    )
    ops, left_out = choose(survey.ops, options, config.for_library(config.library).skip)
    notes = [f"{module} cannot be imported: {error}" for module, error in survey.broken_modules.items()]
    notes += unmatched_names(config, survey.ops)
    if survey.environment.virtual:
        notes.append("The GPU is virtual, so nothing was timed and nothing is filed.")
    now = datetime.now(UTC)
    run = Run(
        id=sweep_id(survey.environment, options, now),
        started=now,
        environment=survey.environment,
        options=options,
        ops=OpTotals(len(survey.ops), 0, 0),
        skipped=left_out,
        broken_modules=survey.broken_modules,
        notes=tuple(notes),
    )
    return run, ops


def _with_conditions(run: Run, worker: Worker, config: Config) -> Run:
    """Add the launch cost the first time. After that, a change in it shows a machine that throttles."""
    found = ask_for(messages.ConditionsFound, worker, messages.Conditions())
    before, now = run.launch_cost or found.launch_cost, found.launch_cost
    notes = [*run.notes, *found.hazards]
    costs = sorted((before.in_chain, now.in_chain))
    if costs[1] > config.timing.drift_ratio * costs[0]:
        notes.append(
            f"A launch cost {before.in_chain * 1e6:.1f} µs before the sweep and {now.in_chain * 1e6:.1f} µs "
            "after it. Keep the machine idle and cool."
        )
    return replace(run, launch_cost=before, notes=tuple(dict.fromkeys(notes)))


def _finished(run: Run, journal: Journal, pool: Pool) -> Run:
    measurements = journal.measurements()
    notes = (*run.notes, *failed_recipes(measurements))
    if unfinished := {m.op for m in measurements if m.is_unknown_for(Reason.OUT_OF_TIME)}:
        notes += (f"The budget ran out with {len(unfinished)} ops unfinished. --resume goes on with them.",)
    run = with_totals(run, measurements)
    peak = max(worker.peak_bytes for worker in pool.workers)
    return replace(
        run, finished=datetime.now(UTC), notes=notes, stage_seconds=pool.stage_seconds, peak_worker_bytes=peak
    )


def _report(run: Run, ops: list[Op], out: Path) -> None:
    for text in run.notes:
        note(f"Note: {text}")
    note(f"Exercised {run.ops.exercised} of {run.ops.public} public ops, and scaled {run.ops.scaled}.")
    is_empty_shard = run.options.shard is not None and not ops
    if not run.ops.exercised and not is_empty_shard:
        first = f" For {ops[0].name}: {run.skipped[ops[0].name]}." if ops else ""
        raise AuditError(f"No op ran on the device.{first} {out / folder.RUN} has the reason for each op.")
