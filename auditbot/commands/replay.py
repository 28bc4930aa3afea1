"""`auditbot replay`: from the user's options to a run folder."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.loading import SweepRequest
from auditbot.engine import recording
from auditbot.engine.replay import ReplayStages
from auditbot.engine.runner import Runner, opened
from auditbot.engine.variants import narrowed
from auditbot.errors import AuditError, InputError
from auditbot.records.base import unordered_digest
from auditbot.records.replays import RecordedCall, ReplayTotals
from auditbot.records.runs import Options, Run, Sweep
from auditbot.runs import folder
from auditbot.terminal import note


def run_replay(request: SweepRequest, arguments: Sequence[str], config: Config, out: Path) -> Sweep:
    recording.require_pytest()
    kept, partial = (out / folder.RECORDING).absolute(), out / folder.PARTIAL_RECORDING
    with opened(request, config, out, files=folder.OF_REPLAY) as runner:
        config = runner.config
        limits = (config.replay, config.devices[config.device], config.values, config.timing)
        digest = unordered_digest(limits)
        options = Options(select=tuple(arguments), timeout_s=config.sweep.timeout_s, config_digest=digest)
        # If auditbot was stopped while it recorded, the folder still holds the run before, so none resumes.
        run = None if recording.was_cut_off(arguments, partial) else runner.run_to_resume(options, out)
        if run:
            calls = recording.read_calls(kept)
            if not run.replay or len(calls) != run.replay.signatures:
                raise InputError(f"{kept} has lost recorded calls. {recording.REMEDY}")
        else:
            run, calls = _recorded(runner.new_run(options), partial, runner)
            folder.set_aside(out)  # Only a recording that worked takes the place of the folder's run.
            folder.remove(kept)
            with folder.writing_to(out):
                partial.rename(kept)
            folder.write_json(out / folder.RUN, run)
        sweep = runner.measure(run, out, ReplayStages(runner.side, calls, kept).run)
    assert sweep.run.replay
    _report(sweep.run.replay, out)
    return sweep


def _recorded(run: Run, into: Path, runner: Runner) -> tuple[Run, list[RecordedCall]]:
    started, library = time.monotonic(), runner.config.library
    deadline = runner.started + (runner.request.budget_s or math.inf) / 2
    stopped = recording.record_suite(run.options.select, runner.config, into, deadline)
    calls, tally = recording.read_calls(into), recording.read_tally(into)
    if not calls:
        why = f": {stopped}" if stopped else ". Choose tests that compute with torch on the CPU"
        ending = recording.log_ending(into)
        raise AuditError(f"No kernel call was recorded in {tally.tests} tests{why}. {ending}")
    notes = []
    if stopped:
        notes.append(
            f"The replay is partial: after {tally.tests} of {tally.collected} tests, {stopped}. "
            f"{folder.RECORDING}/{recording.LOG} has its output."
        )
    if tally.library_root and Path(tally.library_root).resolve() != runner.side.library_root.resolve():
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


def _report(totals: ReplayTotals, out: Path) -> None:
    tally = totals.tally
    note(
        f"{tally.tests:,} tests, of which {tally.failed:,} failed, made {tally.calls:,} kernel calls: "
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
