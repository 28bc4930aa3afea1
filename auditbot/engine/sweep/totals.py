"""Which ops a sweep exercised and scaled, and why it did not exercise the others."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from auditbot.protocol.cases import shapes
from auditbot.records.measurements import Measurement
from auditbot.records.runs import OpTotals, Run


def with_totals(run: Run, measurements: Iterable[Measurement]) -> Run:
    by_op: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        by_op[measurement.op].append(measurement)
    exercised = sorted(op for op, measured in by_op.items() if any(m.on_device for m in measured))
    skipped = run.skipped | {op: _reason(by_op[op]) for op in by_op.keys() - exercised}
    return replace(
        run,
        ops=OpTotals(run.ops.public, len(exercised), sum(_is_scaled(by_op[op]) for op in exercised)),
        exercised=tuple(exercised),
        skipped=dict(sorted(skipped.items())),
    )


def _reason(measured: list[Measurement]) -> str:
    return next((m.reason for m in measured if m.reason), "it never ran on the device")


def _is_scaled(measured: list[Measurement]) -> bool:
    """Tell whether a call that has a size, not only a batch, ran on the device at each of its shapes."""
    counted = {(m.case.call, m.case.shape) for m in measured if m.case and m.counts}
    calls = next((m.calls for m in measured if m.calls), ())
    return any(
        call.sizes.keys() - {"B"} and all((index, label) in counted for label in shapes(call))
        for index, call in enumerate(calls)
    )
