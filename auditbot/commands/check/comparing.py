"""Runs an op's cases here and in another checkout: its figures, and whether its results changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from auditbot.engine.pool.process import Worker
from auditbot.protocol.cases import make_case
from auditbot.protocol.messages import FindCalls, Measured, Snapshot, SnapshotTaken
from auditbot.records.cases import Call, Case, Op, Placement, Setting, Shape
from auditbot.records.measurements import Measurement


@dataclass(frozen=True)
class ShapeRow:
    """The counts and times of a case."""

    case: Case
    here: SnapshotTaken
    there: SnapshotTaken | None


@dataclass(frozen=True)
class Outcome:
    """How a case's outputs and gradients compare with the other checkout's."""

    case: Case
    here: SnapshotTaken | None  # None if it fails in the other checkout, on the CPU too

    @property
    def is_unknown(self) -> bool:
        return self.here is not None and self.here.is_unknown

    @property
    def differs(self) -> bool:
        if self.here is None or self.is_unknown:
            return False
        parts = (self.here.values, self.here.gradients)
        return bool(self.here.error) or any(part and not part.is_same for part in parts)


def shape_rows(measurements: Sequence[Measurement], worker: Worker, other: Worker | None) -> list[ShapeRow]:
    return [
        ShapeRow(case, _snapshot(worker, Snapshot(case)), _snapshot(other, Snapshot(case)) if other else None)
        for case in _first_call(measurements)
    ]


def _first_call(measurements: Sequence[Measurement]) -> list[Case]:
    """Return the first call at its own size and at each shape."""
    ran = [m.case for m in measurements if m.case and not m.confirms and (m.counts or m.on_device)]
    ran = [case for case in ran if case.setting == Setting.PLAIN]
    counted = [m.case for m in measurements if m.case and m.counts and not m.confirms]
    if not ran:
        return []
    first = min(
        counted or ran, key=lambda case: (case.call, case.placement not in (Placement.FUNCTION, Placement.TO))
    )
    by_shape = {
        case.shape: case for case in ran if (case.call, case.placement) == (first.call, first.placement)
    }
    return [by_shape[shape] for shape in Shape if shape in by_shape]


def calls_there(op: Op, ops: Sequence[Op], other: Worker) -> list[Call]:
    """Return the other checkout's valid calls. One that an edit broke is not found here any more."""
    twin = next((twin for twin in ops if twin.name == op.name), None)
    reply = twin and other.ask(FindCalls(twin), other.config.sweep.timeout_s)
    return [call for call in reply.measurement.calls if call.trusted] if isinstance(reply, Measured) else []


def outcomes(
    op: Op, rows: Sequence[ShapeRow], calls: Iterable[Call], worker: Worker, other: Worker
) -> list[Outcome]:
    """Compare the table's cases, and every other call at its own size."""
    cases = [row.case for row in rows]
    cases += [make_case(op.name, call, next(iter(call.builds))) for call in calls if call.builds]
    distinct: dict[tuple[str, str], Case] = {}
    for case in cases:
        distinct.setdefault((case.setup, case.invocation), case)
    return [_outcome(case, worker, other) for case in distinct.values()]


def _outcome(case: Case, worker: Worker, other: Worker) -> Outcome:
    with TemporaryDirectory(prefix="auditbot-") as folder:
        file = str(Path(folder, "results.pt"))
        if _snapshot(other, Snapshot(case, save_to=file)).error:
            return Outcome(case, None)
        return Outcome(case, _snapshot(worker, Snapshot(case, compare_with=file)))


def _snapshot(worker: Worker, request: Snapshot) -> SnapshotTaken:
    worker.use_for_timing()
    reply = worker.ask(request, worker.config.sweep.timeout_s)
    return (
        reply
        if isinstance(reply, SnapshotTaken)
        else SnapshotTaken(error="the process died, or hung", is_unknown=True)
    )
