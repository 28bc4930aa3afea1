"""The journal: each measurement is on disk before the next begins."""

import threading
from pathlib import Path

import msgspec

from auditbot.protocol.messages import Job
from auditbot.records.digests import digest
from auditbot.records.measurements import Measurement
from auditbot.records.reasons import Reason
from auditbot.runs.folder import JOURNAL, read_journal, write_text, writing_to


def key_of(job: Job, *, confirms: bool) -> str:
    return digest((job, confirms))


class Journal:
    def __init__(self, folder: Path) -> None:
        """Open the folder's journal, with whatever an earlier attempt finished."""
        self._path = folder / JOURNAL
        self._lock = threading.Lock()
        earlier = read_journal(folder) if self._path.exists() else []
        self._by_key = {entry.key: entry for entry in earlier if not entry.is_unknown_for(Reason.OUT_OF_TIME)}
        # Rewritten, to lose a torn last line and the jobs that now get another chance.
        write_text(self._path, "".join(map(_line, self._by_key.values())))

    def get(self, key: str) -> Measurement | None:
        return self._by_key.get(key)

    def add(self, measurement: Measurement) -> None:
        with self._lock, writing_to(self._path.parent), self._path.open("a", encoding="utf-8") as file:
            file.write(_line(measurement))
            self._by_key[measurement.key] = measurement

    def measurements(self) -> list[Measurement]:
        """Return them in an order that does not depend on which worker was faster."""
        with self._lock:
            return sorted(self._by_key.values(), key=lambda entry: (entry.op, entry.key))


def _line(measurement: Measurement) -> str:
    return msgspec.json.encode(measurement).decode() + "\n"
