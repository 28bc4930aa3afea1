"""The journal: each measurement is on disk before the next begins."""

import threading
from pathlib import Path

from msgspec.structs import replace

from auditbot.protocol.messages import CaseJob, Job
from auditbot.records.base import to_json
from auditbot.records.cases import NO_CALL
from auditbot.records.digests import digest
from auditbot.records.measurements import Measurement
from auditbot.records.reasons import TRANSIENT
from auditbot.runs.folder import JOURNAL, read_journal, write_text, writing_to


def key_of(job: Job, *, confirms: bool) -> str:
    """Return a digest of a job. It leaves out the call id, so that runs of the first release resume."""
    if isinstance(job, CaseJob):
        job = replace(job, case=replace(job.case, call_id=NO_CALL))
    return digest((job, confirms))


class Journal:
    def __init__(self, folder: Path | None) -> None:
        """Open the folder's journal, with whatever an earlier attempt finished. None keeps it in memory."""
        self._path = folder / JOURNAL if folder else None
        self._lock = threading.Lock()
        earlier = read_journal(folder) if folder and (folder / JOURNAL).exists() else []
        self._by_key = {entry.key: entry for entry in earlier if entry.code not in TRANSIENT}
        if self._path:  # Drop a last line that was cut off, and the jobs that will be tried again.
            write_text(self._path, "".join(map(_line, self._by_key.values())))

    def get(self, key: str) -> Measurement | None:
        return self._by_key.get(key)

    def add(self, measurement: Measurement) -> None:
        with self._lock:
            if self._path:
                with writing_to(self._path.parent), self._path.open("a", encoding="utf-8") as file:
                    file.write(_line(measurement))
            self._by_key[measurement.key] = measurement

    def measurements(self) -> list[Measurement]:
        """Return them in an order that does not depend on which worker was faster."""
        with self._lock:
            return sorted(self._by_key.values(), key=lambda entry: (entry.op, entry.key))


def _line(measurement: Measurement) -> str:
    return to_json(measurement).decode() + "\n"
