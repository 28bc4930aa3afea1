"""A whole replay, from the user's options to a run folder."""

import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.overrides import SweepRequest, with_request
from auditbot.engine.identity import check_resumable, sweep_id
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import ask_for, survey_with
from auditbot.engine.replay.findings import as_finding
from auditbot.engine.replay.stages import ReplayStages
from auditbot.engine.replay.suite import LOG, log_ending, record_suite, require_pytest, was_cut_off
from auditbot.engine.replay.variants import narrowed
from auditbot.errors import AuditError, InputError
from auditbot.protocol import messages
from auditbot.protocol.recording import read_calls, read_tally
from auditbot.records.calls import RecordedCall
from auditbot.records.digests import unordered_digest
from auditbot.records.replays import ReplayTotals
from auditbot.records.runs import Environment, Options, OpTotals, Run, Sweep
from auditbot.runs import folder
from auditbot.terminal import note


def run_replay(request: SweepRequest, arguments: Sequence[str], config: Config, out: Path) -> Sweep:
    config = with_request(config, request)
    require_pytest()
    folder.prepare(out)
    recording = (out / folder.RECORDING).absolute()
    with folder.locked(out), closing(Worker(config)) as worker:
        survey = survey_with(worker)
        config, on = worker.config, survey.environment
        note(f"Replaying {on.library} {on.library_version} with torch {on.torch_version} on {on.device}.")
        if on.predicted:
            note("The device is emulated: its findings are predicted.")
        run = _new_run(on, arguments, config)
        earlier = _to_resume(run, out) if request.resume else None
        if earlier and earlier.replay:
            run, calls = _resumed(replace(earlier, finished=None), recording)
        else:
            run, calls = _recorded(earlier or run, out / folder.PARTIAL_RECORDING, worker)
            if not earlier:  # Only a recording that worked takes the place of the folder's run.
                folder.set_aside(out)
            with folder.writing_to(out):
                shutil.rmtree(recording, ignore_errors=True)
                (out / folder.PARTIAL_RECORDING).rename(recording)
            folder.write_json(out / folder.RUN, run)
        if on.timed:
            found = ask_for(messages.ConditionsFound, worker, messages.Conditions())
            notes = tuple(dict.fromkeys((*run.notes, *found.hazards)))
            run = replace(run, launch_cost=run.launch_cost or found.launch_cost, notes=notes)
        folder.write_json(out / folder.RUN, run)
        journal = Journal(out)
        with closing(Pool(worker, journal)) as pool:
            stages = ReplayStages(calls, recording, pool, config)
            findings = [as_finding(*cause, survey.ops, on) for cause in stages.run(run.launch_cost)]
        assert run.replay
        totals = replace(run.replay, outcomes=stages.outcomes, variants=stages.variants_run)
        run = replace(
            run,
            finished=datetime.now(UTC),
            replay=totals,
            stage_seconds=run.stage_seconds | pool.stage_seconds,
            peak_worker_bytes=max(worker.peak_bytes for worker in pool.workers),
        )
        folder.write_findings(out, findings)
        folder.write_json(out / folder.RUN, run)
    _report(run, totals, out)
    return Sweep(run, tuple(journal.measurements()), tuple(findings))


def _new_run(environment: Environment, arguments: Sequence[str], config: Config) -> Run:
    settings = (config.replay, config.devices[config.device], config.values, config.timing)
    digest = unordered_digest(settings)
    options = Options(select=tuple(arguments), timeout_s=config.sweep.timeout_s, config_digest=digest)
    now = datetime.now(UTC)
    return Run(
        id=sweep_id(environment, options, now),
        started=now,
        environment=environment,
        options=options,
        ops=OpTotals(0, 0, 0),
    )


def _to_resume(new: Run, out: Path) -> Run | None:
    """A recording that was cut off starts over, and the folder's run is then another one."""
    if was_cut_off(new.options.select, out / folder.PARTIAL_RECORDING) or not (out / folder.RUN).exists():
        return None
    earlier = folder.read_run(out)
    check_resumable(earlier, new.environment, new.options, out)
    return earlier


def _resumed(run: Run, recording: Path) -> tuple[Run, list[RecordedCall]]:
    calls = read_calls(recording)
    if not run.replay or len(calls) != run.replay.signatures:
        raise InputError(
            f"{recording} has lost recorded calls. Leave out --resume to record the suite again."
        )
    return run, calls


def _recorded(run: Run, recording: Path, worker: Worker) -> tuple[Run, list[RecordedCall]]:
    started, library = time.monotonic(), worker.config.library
    stopped = record_suite(run.options.select, worker.config, recording)
    calls, tally = read_calls(recording), read_tally(recording)
    if not calls:
        why = f": {stopped}" if stopped else ". Choose tests that compute with torch on the CPU"
        raise AuditError(f"No aten call was recorded in {tally.tests} tests{why}. {log_ending(recording)}")
    notes = []
    if stopped:
        notes.append(
            f"The replay is partial: after {tally.tests} of {tally.collected} tests, {stopped}. "
            f"{folder.RECORDING}/{LOG} has its output."
        )
    if (
        tally.library_root
        and Path(tally.library_root).resolve() != Path(worker.start().library_root).resolve()
    ):
        notes.append(
            f"The tests imported another copy of {library} than the one whose version this run names. "
            "Put their checkout on PYTHONPATH."
        )
    totals = ReplayTotals(
        partial=stopped is not None,
        tally=replace(tally, library_root=None),  # No local path goes into a run.
        signatures=len(calls),
        overloads=len({(recorded.call.name, recorded.call.overload) for recorded in calls}),
        float64=sum(narrowed(recorded.call) != recorded.call for recorded in calls),
    )
    seconds = {"Recording tests": round(time.monotonic() - started, 1)}
    return replace(run, replay=totals, notes=tuple(notes), stage_seconds=seconds), calls


def _report(run: Run, totals: ReplayTotals, out: Path) -> None:
    tally = totals.tally
    for text in run.notes:
        note(f"Note: {text}")
    note(
        f"{tally.tests:,} tests, of which {tally.failed:,} failed, made {tally.calls:,} aten calls: "
        f"{totals.signatures:,} signatures of {totals.overloads:,} overloads."
    )
    for reason, count in tally.left_out.items():
        note(f"Left out {count:,} more signatures: {reason}.")
    if tally.uncounted_calls:
        note(f"Left out {tally.uncounted_calls:,} calls: over replay.max_signatures.")
    if totals.float64:
        note(f"A known limit: {totals.float64:,} signatures use float64, and were replayed in float32.")
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in totals.outcomes.items())
    note(f"Replayed: {outcomes}; and {totals.variants:,} variants.")
    if totals.outcomes.keys() <= {"unknown"}:
        raise AuditError(f"No call ran on the device. {out / folder.JOURNAL} has the reason for each.")
