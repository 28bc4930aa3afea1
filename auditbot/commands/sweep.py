"""`auditbot sweep`: from the user's options to a run folder."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.call_cache import own_digest
from auditbot.engine.findings import Symptom, as_findings
from auditbot.engine.known_calls import poorer_calls, read_known_calls, write_known_calls
from auditbot.engine.process import ImportFailed
from auditbot.engine.runner import Runner, config_digest, opened, sweep_id
from auditbot.engine.selection import choose, failed_recipes, unmatched_names, with_totals
from auditbot.engine.sides import Side
from auditbot.engine.sweep import SweepStages
from auditbot.engine.turns import next_queue
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import BrokenImport
from auditbot.records.cases import Case, Op, Placement, Shape
from auditbot.records.findings import Evidence, Finding, Sighting
from auditbot.records.runs import Environment, Options, OpTotals, Run, Sweep
from auditbot.render.report import write_report
from auditbot.render.selftest import rehearsed_templates
from auditbot.render.wording import headline, one_line, print_findings, short_name
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.runs.order import version
from auditbot.terminal import note, say


def run_sweep(request: SweepRequest, config: Config, out: Path) -> Sweep:
    try:
        return _swept(request, config, out)
    except ImportFailed as failure:
        if not (sweep := sweep_of_broken_import(failure.how, with_request(config, request), out)):
            raise
    with folder.locked(out):
        folder.set_aside(out)
        folder.write_text(out / folder.JOURNAL, "")
        folder.write_findings(out, list(sweep.findings))
        folder.write_json(out / folder.RUN, sweep.run)
    note(f"Note: {sweep.run.notes[0]}")
    return sweep


def _swept(request: SweepRequest, config: Config, out: Path) -> Sweep:
    with opened(request, config, out) as runner:
        run, ops = _new_run(runner)
        earlier = runner.run_to_resume(run.options, out)
        known = read_known_calls(out, run.started)
        runner.side.record(ops)  # Before the folder changes, since a suite may be refused.
        run = replace(run, notes=(*run.notes, *runner.side.recorded.notes))
        if earlier:
            run = replace(run, id=earlier.id, started=earlier.started, launch_cost=earlier.launch_cost)
        else:
            folder.set_aside(out)

        work = SweepStages(
            runner.side, ops, request.settings, known.calls, may_skip=config.sweep.skip_repeats
        )

        def stages(run: Run) -> tuple[Run, list[Finding]]:
            findings = work.run(known.queue, known.seconds, on_confirmed=_announce)
            measurements = runner.side.pool.journal.measurements()
            notes = (*run.notes, *failed_recipes(measurements), *poorer_calls(known, measurements))
            return with_totals(replace(run, notes=notes), measurements), findings

        sweep = runner.measure(run, out, stages)
        folder.write_fixes(out, sweep.findings)
        # A sweep of other ops or of fewer settings does not take their turns away.
        taken = set() if request.settings else set(work.queue)
        kept = tuple(turn for turn in known.queue if turn not in taken and turn.op in runner.side.ops)
        queue = () if request.settings else next_queue(work.queue, sweep.measurements)
        write_known_calls(out, replace(known, queue=queue + kept), sweep)
    _report(sweep.run, ops, out)
    return sweep


def _announce(finding: Finding) -> None:
    note(one_line(f"Confirmed: {finding.kind} in {short_name(finding)}: {headline(finding)}"))


def _new_run(runner: Runner) -> tuple[Run, list[Op]]:
    config, request, survey = runner.config, runner.request, runner.side.survey
    options = Options(
        select=tuple(sorted(set(request.select))),
        shard=request.shard,
        settings=request.settings,
        timeout_s=config.sweep.timeout_s,
        config_digest=config_digest(config, runner.side.library_root),
    )
    ops, left_out = choose(survey.ops, options, config.audited)
    notes = _about_broken_modules(survey.broken_modules)
    notes += unmatched_names(config, survey.ops)
    if survey.environment.virtual:
        notes.append("The GPU is virtual, so nothing was timed, and its crashes and values are only listed.")
    run = replace(
        runner.new_run(options),
        ops=OpTotals(len(survey.ops), 0, 0),
        skipped=left_out,
        broken_modules=survey.broken_modules,
        notes=tuple(notes),
    )
    return run, ops


def _about_broken_modules(errors: dict[str, str]) -> list[str]:
    if not errors:
        return []
    module, error = next(iter(errors.items()))
    others = f" Nor can {len(errors) - 1} other modules, which {folder.RUN} lists." * (len(errors) > 1)
    return [f"{module} cannot be imported: {error}{'.' * bool(others)}{others}"]


def _report(run: Run, ops: list[Op], out: Path) -> None:
    is_part = run.options.select or run.options.shard
    among = f"{len(ops)} selected" if is_part else f"{run.ops.public} public"
    note(f"Exercised {run.ops.exercised} of {among} ops, and scaled {run.ops.scaled}.")
    is_empty_shard = run.options.shard is not None and not ops
    if not run.ops.exercised and not is_empty_shard:
        first = f" For {ops[0].name}: {run.skipped[ops[0].name]}." if ops else ""
        raise AuditError(f"No op ran on the device.{first} {out / folder.RUN} has the reason for each op.")


def sweep_of_broken_import(how: BrokenImport, config: Config, out: Path) -> Sweep | None:
    """Return a finished sweep if the import worked before, and fails again in a fresh process."""
    on, fault, now = how.environment, how.fault, datetime.now(UTC)
    config = replace(config, device=on.device)
    before = _last_import(on.library, out, now)
    if not before or not fault.culprit or not _fails_again(config):
        return None
    if on.commit and version(on.library_version) < version(before.library_version):
        # A checkout that does not import cannot tell its version, and an older one would be ignored.
        on = replace(on, library_version=before.library_version)
    worked = f"{on.library} {before.library_version} with torch {before.torch_version}"
    options = Options(timeout_s=config.sweep.timeout_s, config_digest=config_digest(config))
    run = Run(
        written_by=own_digest(),
        id=sweep_id(on, options, now),
        started=now,
        finished=now,
        environment=on,
        options=options,
        ops=OpTotals(0, 0, 0),
        broken_modules={on.library: fault.error},
        notes=(f"{on.library} cannot be imported, so no op ran. The import worked in {worked}.",),
    )
    return Sweep(run, (), (import_finding(how, worked),))


def import_finding(how: BrokenImport, worked: str | None = None) -> Finding:
    """`worked` names the versions in which the library could be imported."""
    on, fault = how.environment, how.fault
    assert fault.culprit
    case = Case(
        op=on.library,
        placement=Placement.FUNCTION,
        shape=Shape.BASE,
        imports=f"import torch\nimport {on.library}",
        setup="",
        invocation=on.library,
    )
    symptom = Symptom(
        kind="crash",
        culprit=fault.culprit.function,
        location=fault.culprit.location,
        case=case,
        evidence=Evidence(
            op=case.op, placement=case.placement, shape=case.shape, fault=fault, imported=worked
        ),
        sightings=(Sighting.of(case, "catalog"),),
    )
    return as_findings([[symptom]], (), on)[0]


def _last_import(library: str, out: Path, now: datetime) -> Environment | None:
    """Look at the Action's baseline, then at earlier sweeps into the folder."""
    seen = []
    for place in (out / folder.BASELINE, out, out / folder.PREVIOUS):
        with suppress(InputError):
            seen += [run.environment for run in [folder.read_run(place)] if run.ops.public]
    seen += filter(None, [read_known_calls(out, now).imported_in])
    return next((environment for environment in seen if environment.library == library), None)


def _fails_again(config: Config) -> bool:
    try:
        Side(config).close()
    except ImportFailed:
        return True
    return False


def measure_and_report(measure: Callable[[], Sweep], config: Config, out: Path) -> None:
    templates = rehearsed_templates(config.filing)  # A broken template must not cost a sweep.
    audit = Audit.from_sweep(measure()).accepting(config.accepted)
    for text in audit.notes:
        note(f"Note: {text}")
    print_findings(audit.findings)
    say(f"The report is {write_report(audit, templates, out)}")
    say(f"The run is in {out}. For issue drafts: auditbot triage --dry-run --run {out}")
