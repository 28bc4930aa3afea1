"""What the parent and a suite or a script that it records tell each other."""

from auditbot.config.schema import ReplayConfig
from auditbot.records.base import Record

SETTINGS_VARIABLE = "AUDITBOT_RECORDING"  # for a replay, holds the `Settings`
FOLDER_VARIABLE = "AUDITBOT_CALLS"  # for `--calls-from`, names the folder with these two files
BRIEF, EVENTS = "brief.json", "events.jsonl"


class Settings(Record):
    folder: str
    library: str
    limits: ReplayConfig


class Brief(Record):
    ops: dict[str, str]  # the name of each, by its definition
    begun: tuple[str, ...]  # the tests that an earlier process ran, or died in
    calls_an_op: int


class Collected(Record, tag=True):
    tests: int


class Begun(Record, tag=True):
    test: str


class Drafted(Record, tag=True):
    op: str
    draft: str  # as JSON, which only a worker reads


class Skipped(Record, tag=True):
    op: str
    why: str


Event = Collected | Begun | Drafted | Skipped
