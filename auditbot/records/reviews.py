"""What `auditbot review` found, and the part of it that the Action reads from `review.json`."""

from dataclasses import dataclass, field

from auditbot.records.base import FORMAT, Record
from auditbot.records.findings import Finding
from auditbot.records.runs import Environment


class Place(Record):
    file: str  # from the top of the repository
    line: int


class ReviewFile(Record, kw_only=True):
    format: int = FORMAT
    base: str  # the commit that was compared with
    places: dict[str, Place] = {}  # by the id of a new finding, the changed line that is nearest to it
    reviewed: tuple[str, ...] = ()  # ops, most direct callers first
    left_out: tuple[str, ...] = ()  # ops that the change reaches, and that were not finished


@dataclass(frozen=True, kw_only=True)
class Review:
    library: str
    base: str
    environment: Environment | None = None  # None if no code changed, so that no worker started
    new: tuple[Finding, ...] = ()  # by rank
    fixed: tuple[Finding, ...] = ()
    undecided: tuple[tuple[Finding, str], ...] = ()  # each with why it is not called new
    places: dict[str, Place] = field(default_factory=dict)
    reviewed: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    not_called: tuple[str, ...] = ()  # ops with no call that runs on the device
    fail_on_cpu: tuple[str, ...] = ()  # ops with a call that the change breaks on every device
    unreached: tuple[str, ...] = ()  # edited functions that no op runs
