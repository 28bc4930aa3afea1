"""A whole sweep, from the user's options to a run folder."""

import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from auditbot.cli.options import SweepRequest
from auditbot.config import Config
from auditbot.errors import AuditError, InputError, did_you_mean
from auditbot.records import folder
from auditbot.records.cases import Op
from auditbot.records.folder import Sweep
from auditbot.records.runs import Options, OpTotals, Run
from auditbot.sweep.identity import check_resumable, config_digest, sweep_id
from auditbot.sweep.selection import choose
from auditbot.sweep.stages import Stages
from auditbot.sweep.totals import with_totals
from auditbot.terminal import note
from auditbot.workers import messages
from auditbot.workers.journal import OVER_BUDGET, Journal
from auditbot.workers.pool import Pool
from auditbot.workers.process import Worker

R = TypeVar("R", bound=messages.Message)


def run_sweep(request: SweepRequest, config: Config, out: Path) -> Sweep:
    started = time.monotonic()
    config = with_request(config, request)
    folder.prepare(out)
    with folder.locked(out), closing(Worker(config)) as worker:
        earlier = folder.read_run(out) if request.resume and (out / folder.RUN).exists() else None
        survey = survey_with(worker)
        _announce(survey, was_chosen=config.device == "auto")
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
            stages = Stages(ops, run.environment, pool, journal, config)
            findings = stages.run(started, request.budget_s)
            if run.environment.timed and time.monotonic() < pool.deadline:
                run = _with_conditions(run, worker, config)
        run = finished(run, journal, pool)
        folder.write_findings(out, findings)
        folder.write_json(out / folder.RUN, run)
    _report(run, ops, out)
    return Sweep(run, tuple(journal.measurements()), tuple(findings))


def with_request(config: Config, request: SweepRequest) -> Config:
    device = request.device or config.device
    device = device if device in config.devices else device.lower()
    names = ["auto", *config.devices]
    if device not in names:
        raise InputError(
            f"There is no device {device!r}.{did_you_mean(device, names)} Use one of {', '.join(names)}."
        )
    library = request.library or config.library
    if not all(part.isidentifier() for part in library.split(".")):
        raise InputError(f"The library {library!r} is no import name. For a checkout, put it on PYTHONPATH.")
    sweep = replace(config.sweep, timeout_s=request.timeout_s or config.sweep.timeout_s)
    return replace(config, device=device, library=library, sweep=sweep)


def survey_with(worker: Worker) -> messages.Surveyed:
    """Settle the worker's device, then describe the environment and list the public ops."""
    chosen = worker.start().device
    if worker.config.device != chosen:
        for line in worker.log.splitlines():
            if line.startswith(messages.PASSED_OVER):
                note(line)
        worker.config = replace(worker.config, device=chosen)
        if worker.config.devices[chosen].variables:
            worker.close()  # It started without them.
    return ask_for(messages.Surveyed, worker, messages.Survey())


def ask_for(reply_type: type[R], worker: Worker, request: messages.Request) -> R:
    reply = worker.ask(request, worker.config.workers.start_timeout_s)
    if not isinstance(reply, reply_type):
        raise AuditError(
            f"A worker died while it examined {worker.config.library} and the device; it printed: "
            f"{worker.last_words}. Check that each module of the library can be imported."
        )
    return reply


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


def finished(run: Run, journal: Journal, pool: Pool) -> Run:
    measurements = journal.measurements()
    notes = run.notes
    if unfinished := {m.op for m in measurements if m.reason == OVER_BUDGET}:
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
