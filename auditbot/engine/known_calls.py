"""What earlier sweeps into one folder knew of the calls: which showed findings, and how good they were.

A finding passes only when the call that showed it runs again. Calls are found anew in each sweep,
so an edited docstring can take one away. It is then run from here.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from auditbot.engine.turns import Turn
from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record
from auditbot.records.cases import Call
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment, Sweep
from auditbot.records.verdicts import TRANSIENT
from auditbot.runs import folder
from auditbot.runs.order import moment
from auditbot.terminal import note

# After a call last showed a finding. That covers the twelve weekly passes that close a flaky finding.
_KEPT_FOR = timedelta(days=120)
_MANY_OPS = 10


class KnownCall(Record):
    op: str
    call: Call
    shown: datetime


class KnownCalls(Record, kw_only=True):
    format: int = FORMAT
    calls: tuple[KnownCall, ...] = ()
    strengths: dict[str, tuple[str, ...]] = field(default={}, name="merits")  # by op; see `_strengths`
    imported_in: Environment | None = None  # of the last sweep in which the library could be imported
    queue: tuple[Turn, ...] = ()  # for the next sweep, if a budget cut the last one short
    seconds: dict[str, float] = {}  # that checking each op took, so that the longest can start first


def read_known_calls(out: Path, now: datetime) -> KnownCalls:
    path = out / folder.KNOWN_CALLS
    if not path.exists():
        return KnownCalls()
    known = read_json(path, KnownCalls, remedy="Delete it; the next sweep writes a new one.")
    if known.calls and not folder.is_sealed(path):
        note(f"Note: the calls in {path} are not run, since this user's auditbot has not sealed them.")
        return replace(known, calls=())
    return replace(known, calls=tuple(c for c in known.calls if now - moment(c.shown) < _KEPT_FOR))


def _strengths(measurements: Iterable[Measurement]) -> dict[str, tuple[str, ...]]:
    """Return the good properties of each op's calls, so that the next sweep can tell if some are lost."""
    strengths = {}
    for m in measurements:
        if m.step == "catalog" and m.code not in TRANSIENT:
            has = {
                "every call": bool(m.calls),
                "their docstring example": any(call.origin == "example" for call in m.calls),
                "their batch axis": any("B" in call.sizes for call in m.calls),
            }
            strengths[m.op] = tuple(name for name in has if has[name])
    return strengths


def poorer_calls(known: KnownCalls, measurements: Iterable[Measurement]) -> Iterator[str]:
    """Yield a note where many ops lost the same strength. Findings would then go missing in silence."""
    now, losers = _strengths(measurements), defaultdict(list)
    for op in sorted(now.keys() & known.strengths.keys()):
        for strength in set(known.strengths[op]) - set(now[op]):
            losers[strength].append(op)
    for strength, ops in sorted(losers.items()):
        if len(ops) >= _MANY_OPS:
            yield (
                f"The calls are poorer than in the last sweep: {len(ops)} ops lost {strength}, "
                f"such as {ops[0]}. `auditbot check` shows an op's call, and a recipe can restore it."
            )


def missing_from(calls: Sequence[Call], op: str, known: Iterable[KnownCall]) -> list[Call]:
    offered = {call.identity(op).source for call in calls}
    earlier = (replace(entry.call, origin="earlier") for entry in known if entry.op == op)
    return [call for call in earlier if call.identity(op).source not in offered]


def _seconds_by_op(measurements: Iterable[Measurement]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for m in measurements:
        if m.step in ("probe", "count") and m.seconds and not m.confirms:
            seconds[m.op] += m.seconds
    return {op: round(total, 2) for op, total in seconds.items()}


def write_known_calls(out: Path, known: KnownCalls, sweep: Sweep) -> None:
    showing = {(s.op, s.call.source) for finding in sweep.findings for s in finding.sightings}
    by_id = {(entry.op, entry.call.identity(entry.op).source): entry for entry in known.calls}
    for measurement in sweep.measurements:
        for call in measurement.calls:
            if (key := (measurement.op, call.identity(measurement.op).source)) in showing:
                by_id[key] = KnownCall(measurement.op, call, sweep.run.started)
    calls = tuple(by_id[key] for key in sorted(by_id))
    strengths = known.strengths | _strengths(sweep.measurements)
    if not sweep.run.options.settings:  # With fewer settings, an op takes less than its usual time.
        known = replace(known, seconds=known.seconds | _seconds_by_op(sweep.measurements))
    folder.write_json(
        out / folder.KNOWN_CALLS,
        replace(known, calls=calls, strengths=strengths, imported_in=sweep.run.environment),
    )
