"""The folder of recorded calls. Each pytest process writes three files there, under a name of its own."""

from collections import Counter
from pathlib import Path

import msgspec

from auditbot.config.schema import ReplayConfig
from auditbot.errors import InputError
from auditbot.reading import read_json
from auditbot.records.base import Record
from auditbot.records.replays import RecordedCall, Tally

CALLS, VALUES, TALLY = ".calls.jsonl", ".values", ".tally.json"
# Holds the settings for the plugin, which does nothing without it.
SETTINGS_VARIABLE = "AUDITBOT_RECORDING"

_REMEDY = "Leave out --resume to record the suite again."


class Settings(Record):
    folder: str
    library: str
    limits: ReplayConfig


def read_calls(folder: Path) -> list[RecordedCall]:
    """Return one call for each signature, in the order of recording."""
    decoder = msgspec.json.Decoder(RecordedCall)
    by_signature: dict[str, RecordedCall] = {}
    for path in sorted(folder.glob(f"*{CALLS}")):
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):
                    break  # The suite died in this write.
                try:
                    recorded = decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise InputError(f"{path}, line {number} is damaged: {error}. {_REMEDY}") from None
                by_signature.setdefault(recorded.signature, recorded)
    return list(by_signature.values())


def read_tally(folder: Path) -> Tally:
    tallies = [read_json(path, Tally, remedy=_REMEDY) for path in sorted(folder.glob(f"*{TALLY}"))]
    return Tally(
        collected=max((tally.collected for tally in tallies), default=0),
        tests=sum(tally.tests for tally in tallies),
        failed=sum(tally.failed for tally in tallies),
        calls=sum(tally.calls for tally in tallies),
        left_out=dict(sum((Counter(tally.left_out) for tally in tallies), Counter())),
        uncounted_calls=sum(tally.uncounted_calls for tally in tallies),
        library_root=next((tally.library_root for tally in tallies if tally.library_root), None),
    )
