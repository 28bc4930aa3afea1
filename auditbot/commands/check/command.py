"""Sweeps one op in a scratch folder, and takes its figures here and in another checkout."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from auditbot.commands.check.naming import find_op, import_folder
from auditbot.config import Config
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import Worker
from auditbot.engine.pool.survey import doubts_about_the_copy, survey_with
from auditbot.engine.sweep.selection import failed_recipes, unmatched_names
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError
from auditbot.protocol.messages import Snapshot, SnapshotTaken
from auditbot.records.cases import BASE_SHAPE, Case, Op
from auditbot.records.findings import Finding
from auditbot.records.measurements import Measurement
from auditbot.records.reasons import Reason
from auditbot.records.runs import Environment
from auditbot.terminal import note


@dataclass(frozen=True)
class ShapeRow:
    case: Case
    here: SnapshotTaken
    there: SnapshotTaken | None


@dataclass(frozen=True)
class Checked:
    op: Op
    environment: Environment
    other_environment: Environment | None
    findings: list[Finding]
    measurements: list[Measurement]
    rows: list[ShapeRow]

    @property
    def doubts(self) -> list[Measurement]:
        """Return the cases whose outcome is unknown, and that could hide a finding."""
        unknown = [
            m for m in self.measurements if m.outcome == "unknown" and m.step in ("probe", "count", "time")
        ]
        return [m for m in unknown if not m.is_unknown_for(Reason.NEVER_ON_DEVICE)]

    @property
    def is_inconclusive(self) -> bool:
        """A shape that is too large is no obstacle. Trouble on the device, or at every shape, is."""
        base = [m for m in self.doubts if m.case and m.case.shape == BASE_SHAPE]
        device_trouble = not all(m.is_unknown_for(Reason.FAILS_ON_CPU, Reason.CASE_MISPLACED) for m in base)
        counted = [m.counts for m in self.measurements if m.step == "count"]
        return device_trouble or (bool(counted) and not any(counted))


def check_op(wanted: str, config: Config, against: Path | None) -> Checked:
    other_folder = import_folder(against, config.library) if against else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="auditbot-")))
        worker = stack.enter_context(closing(Worker(config)))
        survey = survey_with(worker)
        op = find_op(wanted, survey.ops, config.library)
        note(f"Checking {op.name} in {worker.start().library_root}")
        for doubt in (*doubts_about_the_copy(worker), *unmatched_names(config, survey.ops)):
            note(f"Note: {doubt}")
        other = stack.enter_context(closing(Worker(worker.config, other_folder))) if other_folder else None
        if other:
            other.use_for_timing()
        other_environment = survey_with(other).environment if other else None
        journal = Journal(scratch)
        pool = stack.enter_context(closing(Pool(worker, journal)))
        findings = SweepStages([op], survey.environment, pool, journal, worker.config).run(
            time.monotonic(), None
        )
        measurements = journal.measurements()
        for text in failed_recipes(measurements):
            note(f"Note: {text}")
        if not any(measurement.on_device for measurement in measurements):
            reason = next((m.reason for m in measurements if m.reason), "no call of it is known")
            raise AuditError(
                f"{op.name} did not run: {reason}. A recipe in the config can say how to call it."
            )
        cases = _cases_to_show(measurements)
        rows = [_row(case, worker, other, scratch / f"{index}.pt") for index, case in enumerate(cases)]
    return Checked(op, survey.environment, other_environment, findings, measurements, rows)


def _cases_to_show(measurements: Sequence[Measurement]) -> list[Case]:
    """Return the first call at its own size and at each shape."""
    ran = [m.case for m in measurements if m.case and not m.confirms and (m.counts or m.on_device)]
    counted = [m.case for m in measurements if m.case and m.counts and not m.confirms]
    first = min(counted or ran, key=lambda case: (case.call, case.placement not in ("function", "to")))
    by_shape = {
        case.shape: case for case in ran if (case.call, case.placement) == (first.call, first.placement)
    }
    return sorted(
        by_shape.values(),
        key=lambda case: (case.shape != BASE_SHAPE, case.shape.startswith("batch"), len(case.shape)),
    )


def _row(case: Case, worker: Worker, other: Worker | None, file: Path) -> ShapeRow:
    if other is None:
        return ShapeRow(case, _snapshot(worker, Snapshot(case, None, None)), None)
    there = _snapshot(other, Snapshot(case, str(file), None))
    return ShapeRow(case, _snapshot(worker, Snapshot(case, str(file.with_suffix(".here")), str(file))), there)


def _snapshot(worker: Worker, request: Snapshot) -> SnapshotTaken:
    worker.use_for_timing()
    reply = worker.ask(request, worker.config.sweep.timeout_s)
    return reply if isinstance(reply, SnapshotTaken) else SnapshotTaken(error="the process died, or hung")
