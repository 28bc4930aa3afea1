"""What a test suite or a script that runs for `--calls-from` tells the parent, as lines of a file."""

from auditbot.records.base import Record

FOLDER_VARIABLE = "AUDITBOT_CALLS"  # names the folder with these two files
BRIEF, EVENTS = "brief.json", "events.jsonl"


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
