"""`auditbot sweep`: from the user's options to a run folder."""

from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import ImportFailed
from auditbot.engine.running import Runner, config_digest, opened
from auditbot.engine.sweep.broken_import import sweep_of_broken_import
from auditbot.engine.sweep.known_calls import poorer_calls, read_known_calls, write_known_calls
from auditbot.engine.sweep.selection import choose, failed_recipes, unmatched_names, with_totals
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError
from auditbot.records.cases import Op
from auditbot.records.findings import Finding
from auditbot.records.runs import Options, OpTotals, Run, Sweep
from auditbot.runs import folder
from auditbot.terminal import note


def run_sweep(request: SweepRequest, config: Config, out: Path) -> Sweep:
    try:
        return _swept(request, config, out)
    except ImportFailed as failure:
        if not (sweep := sweep_of_broken_import(failure.how, with_request(config, request), out)):
            raise
    with folder.locked(out):
        folder.set_aside(out)
        (out / folder.JOURNAL).touch()
        folder.write_findings(out, list(sweep.findings))
        folder.write_json(out / folder.RUN, sweep.run)
    note(f"Note: {sweep.run.notes[0]}")
    return sweep


def _swept(request: SweepRequest, config: Config, out: Path) -> Sweep:
    with opened(request, config, out) as runner:
        config = runner.config
        run, ops = _new_run(runner)
        known = read_known_calls(out, run.started)
        if earlier := runner.run_to_resume(run.options, out):
            run = replace(run, id=earlier.id, started=earlier.started, launch_cost=earlier.launch_cost)
        else:
            folder.set_aside(out)

        def stages(run: Run, pool: Pool) -> tuple[Run, list[Finding]]:
            findings = SweepStages(ops, run.environment, pool, config, request.settings, known.calls).run()
            measurements = pool.journal.measurements()
            run = replace(
                run, notes=(*run.notes, *failed_recipes(measurements), *poorer_calls(known, measurements))
            )
            return with_totals(run, measurements), findings

        sweep = runner.measure(run, out, stages)
        folder.write_fixes(out, sweep.findings)
        write_known_calls(out, known, sweep)
    _report(sweep.run, ops, out)
    return sweep


def _new_run(runner: Runner) -> tuple[Run, list[Op]]:
    config, request, survey = runner.config, runner.request, runner.survey
    options = Options(
        select=tuple(sorted(set(request.select))),
        shard=request.shard,
        settings=request.settings,
        timeout_s=config.sweep.timeout_s,
        config_digest=config_digest(config, runner.library_root),
    )
    ops, left_out = choose(survey.ops, options, config.for_library(config.library).skip)
    notes = [f"{module} cannot be imported: {error}" for module, error in survey.broken_modules.items()]
    notes += unmatched_names(config, survey.ops)
    if survey.environment.virtual:
        notes.append("The GPU is virtual, so nothing was timed and nothing is filed.")
    run = replace(
        runner.new_run(options),
        ops=OpTotals(len(survey.ops), 0, 0),
        skipped=left_out,
        broken_modules=survey.broken_modules,
        notes=tuple(notes),
    )
    return run, ops


def _report(run: Run, ops: list[Op], out: Path) -> None:
    note(f"Exercised {run.ops.exercised} of {run.ops.public} public ops, and scaled {run.ops.scaled}.")
    is_empty_shard = run.options.shard is not None and not ops
    if not run.ops.exercised and not is_empty_shard:
        first = f" For {ops[0].name}: {run.skipped[ops[0].name]}." if ops else ""
        raise AuditError(f"No op ran on the device.{first} {out / folder.RUN} has the reason for each op.")
