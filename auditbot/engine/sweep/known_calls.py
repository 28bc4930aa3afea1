"""The calls that showed findings in earlier sweeps into one folder.

A finding passes only when the call that showed it runs again. Calls are found anew in each sweep,
so an edited docstring can take one away. It is then run from here.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from auditbot.reading import read_json
from auditbot.records.base import FORMAT, Record
from auditbot.records.cases import Call
from auditbot.records.runs import Run, Sweep
from auditbot.runs import folder
from auditbot.runs.ordering import moment

_KEPT_FOR = timedelta(days=90)  # after it last showed a finding; closing takes a few weekly sweeps


class KnownCall(Record):
    op: str
    call: Call
    shown: datetime


class _File(Record, kw_only=True):
    format: int = FORMAT
    calls: tuple[KnownCall, ...]


def read_known_calls(out: Path, run: Run) -> list[KnownCall]:
    path = out / folder.KNOWN_CALLS
    known = (
        read_json(path, _File, remedy="Delete it; the next sweep writes a new one.").calls
        if path.exists()
        else ()
    )
    return [entry for entry in known if run.started - moment(entry.shown) < _KEPT_FOR]


def missing_from(calls: Sequence[Call], op: str, known: Iterable[KnownCall]) -> list[Call]:
    offered = {call.identity(op).source for call in calls}
    earlier = (replace(entry.call, origin="earlier") for entry in known if entry.op == op)
    return [call for call in earlier if call.identity(op).source not in offered]


def write_known_calls(out: Path, known: Iterable[KnownCall], sweep: Sweep) -> None:
    showing = {(s.op, s.call.source) for finding in sweep.findings for s in finding.sightings}
    by_id = {(entry.op, entry.call.identity(entry.op).source): entry for entry in known}
    for measurement in sweep.measurements:
        for call in measurement.calls:
            if (key := (measurement.op, call.identity(measurement.op).source)) in showing:
                by_id[key] = KnownCall(measurement.op, call, sweep.run.started)
    folder.write_json(out / folder.KNOWN_CALLS, _File(calls=tuple(by_id[key] for key in sorted(by_id))))
