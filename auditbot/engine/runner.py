"""Surveys the library and the device, and opens, resumes and finishes a run.

`sweep`, `replay` and `check` all go through it.
"""

import os
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.engine.call_cache import own_digest, source_digest
from auditbot.engine.pool import Journal
from auditbot.engine.process import INSTALLED, Source
from auditbot.engine.recording import check_paths
from auditbot.engine.sides import Side
from auditbot.errors import InputError
from auditbot.protocol import messages
from auditbot.protocol.isolation import withheld_variables
from auditbot.records.base import unordered_digest
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment, Options, OpTotals, Run, Sweep
from auditbot.records.verdicts import Reason
from auditbot.runs import folder
from auditbot.terminal import note

_VERSIONS = ("library", "library_version", "commit", "torch_version")
_MUST_MATCH = (*_VERSIONS, "device", "chip")  # for a run to be resumed
_MEASURING = ("catalog", "values", "launch_bound", "timing", "explain")  # sections of the config


class Runner:
    """The side that a command measures, and the run that it writes."""

    def __init__(self, request: SweepRequest, side: Side, started: float, *, was_chosen: bool) -> None:
        self.request, self.side, self.started = request, side, started
        self.config, self.environment = side.config, side.environment
        on = self.environment
        device = f"{on.device} ({on.chip}{', chosen by auto' if was_chosen else ''})"
        note(f"Auditing {on.library} {on.library_version} with torch {on.torch_version} on {device}.")
        if on.predicted:
            note("The device is emulated: its findings are predicted, and nothing is timed on it.")
        for warning in side.warnings():
            note(f"Note: {warning}")
        for name in withheld_variables(self.config):
            note(f"Note: workers.pass_variables names {name}, which looks like a secret. No worker gets it.")
        side.pool.set_budget(started, request.budget_s)

    def new_run(self, options: Options) -> Run:
        now = datetime.now(UTC)
        run_id = sweep_id(self.environment, options, now)
        return Run(
            written_by=own_digest(),
            id=run_id,
            started=now,
            environment=self.environment,
            options=options,
            ops=OpTotals(0, 0, 0),
        )

    def run_to_resume(self, options: Options, out: Path) -> Run | None:
        """Return the folder's run if --resume asks for it. One that was made otherwise is refused."""
        if not self.request.resume:
            return None
        if not (out / folder.RUN).exists():
            note(f"{out} holds no run to resume, so this is a new one.")
            return None
        earlier = folder.read_run(out)
        check_resumable(earlier, self.environment, options, out)
        outdated = set(_unfinished(folder.read_journal(out))) if (out / folder.JOURNAL).exists() else set()
        notes = tuple(text for text in earlier.notes if text not in outdated)
        return replace(earlier, finished=None, notes=notes)

    def measure(self, run: Run, out: Path, stages: Callable[[Run], tuple[Run, list[Finding]]]) -> Sweep:
        """Save the run, let `stages` measure, and save it again as finished, with its findings."""
        run = self._with_conditions(run)
        folder.write_json(out / folder.RUN, run)
        with closing(self.side.pool) as pool:
            pool.journal = Journal(out)
            run, findings = stages(run)
            if time.monotonic() < pool.deadline:
                run = self._with_conditions(run)
        measurements = pool.journal.measurements()
        run = replace(
            run,
            finished=datetime.now(UTC),
            notes=(*run.notes, *_unfinished(measurements)),
            stage_seconds=run.stage_seconds | pool.stage_seconds,
            peak_worker_bytes=max(worker.peak_bytes for worker in pool.workers),
        )
        folder.write_findings(out, findings)
        folder.write_json(out / folder.RUN, run)
        for text in run.notes:
            note(f"Note: {text}")
        return Sweep(run, tuple(measurements), tuple(findings))

    def _with_conditions(self, run: Run) -> Run:
        """Measure the launch cost. The run keeps the first, and gets a note if a later one has drifted."""
        if not self.environment.timed:
            return run
        found = self.side.ask_for(messages.ConditionsFound, messages.Conditions())
        before, now = run.launch_cost or found.launch_cost, found.launch_cost
        notes = [*run.notes, *found.hazards]
        costs = sorted((before.in_chain, now.in_chain))
        if costs[1] > self.config.timing.drift_ratio * costs[0]:
            notes.append(
                f"A launch cost {before.in_chain * 1e6:.1f} µs before the run and {now.in_chain * 1e6:.1f} "
                "µs after it. Keep the machine idle and cool."
            )
        return replace(run, launch_cost=before, notes=tuple(dict.fromkeys(notes)))


@contextmanager
def opened(
    request: SweepRequest,
    config: Config,
    out: Path | None,
    source: Source = INSTALLED,
    files: Sequence[str] = folder.OF_SWEEP,
) -> Iterator[Runner]:
    """Lock the folder, if there is one, and start a worker. Nothing in the folder changes yet."""
    config, started = with_request(config, request), time.monotonic()
    check_paths(config)
    if out:
        folder.prepare(out, files)
        if not request.resume:
            folder.moves_to_previous(out)  # A replay moves the run only after it has recorded.
    with folder.locked(out) if out else nullcontext(), Side(config, source) as side:
        yield Runner(request, side, started, was_chosen=config.device == "auto")


def _unfinished(measurements: Sequence[Measurement]) -> Iterator[str]:
    causes = {
        Reason.OUT_OF_TIME: "The budget ran out with {} ops unfinished.",
        Reason.KILLED: "Something else killed the workers of {} ops, perhaps for lack of memory.",
        Reason.MACHINE: "A fault of this machine, such as a full disk or a reset of the GPU, stopped {} ops.",
    }
    for code, text in causes.items():
        if ops := {m.op for m in measurements if m.code == code}:
            yield f"{text.format(len(ops))} --resume goes on with them."


def config_digest(config: Config, library_root: Path | None = None) -> str:
    """Return a digest of the settings that bear on what is measured, and of the library's source."""
    library = replace(config.audited, helper_names={})  # Only triage reads those.
    sections = [config.devices[config.device], *(getattr(config, name) for name in _MEASURING)]
    source = source_digest(library_root) if library_root else ""
    return unordered_digest((config.sweep.seeds, sections, library, source))


def sweep_id(environment: Environment, options: Options, started: datetime) -> str:
    if not options.shard:
        return uuid.uuid4().hex[:16]
    # Shards never meet before they are merged, so each derives the id from what they share.
    occasion = os.environ.get("AUDITBOT_SWEEP") or os.environ.get("GITHUB_RUN_ID") or f"{started:%G-W%V}"
    versions = [getattr(environment, name) for name in _VERSIONS]
    chosen = (*options.select, *options.settings)
    return unordered_digest(
        (occasion, versions, environment.device, chosen, options.shard[1], options.config_digest)
    )


def check_resumable(earlier: Run, environment: Environment, options: Options, out: Path) -> None:
    pairs = ((name, getattr(earlier.environment, name), getattr(environment, name)) for name in _MUST_MATCH)
    changes = [f"{name} was {then!r} and is now {now!r}" for name, then, now in pairs if then != now]
    for then, now in zip(_as_typed(earlier.options), _as_typed(options), strict=True):
        if then != now:
            changes.append(f"it had {then}, and this has {now}")
    if earlier.written_by != own_digest():
        changes.append("another version of auditbot began it")
    elif earlier.options.config_digest != options.config_digest:
        changes.append("the config or the library's source has changed")
    elif not all(
        folder.is_sealed(path) for path in (out / folder.RUN, out / folder.JOURNAL) if path.exists()
    ):
        changes.append("it came from another user or machine, or was edited, so its calls are not run")
    if changes:
        raise InputError(
            f"Cannot resume the run in {out}: {'; '.join(changes)}. That run is untouched. "
            "Resume it as it was started, or leave out --resume to start anew."
        )


def _as_typed(options: Options) -> tuple[str, ...]:
    return (
        f"the selection {shlex.join(options.select)}" if options.select else "no selection",
        f"--shard {options.shard[0]}/{options.shard[1]}" if options.shard else "no --shard",
        f"the settings {', '.join(options.settings)}" if options.settings else "all settings",
        f"--timeout {options.timeout_s:g}",
    )
