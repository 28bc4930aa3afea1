"""What the bot remembers. It is stored in issues, so every later release must read it.

Add fields with defaults, and never rename one or change what it means. Earlier releases also stored
`gone` in issues and `forgot` in trackers, which are ignored; do not use those keys again.
"""

from datetime import datetime
from typing import Any, Literal

from msgspec.structs import replace

from auditbot.records.base import Record
from auditbot.records.causes import Cause
from auditbot.records.findings import Bisected, Sighting
from auditbot.records.kinds import Kind
from auditbot.records.measurements import UNSUPPORTED
from auditbot.records.runs import LaunchCost, OpTotals, SettingsTable

# Smaller comes first: a tier, then minus the size of the problem.
Rank = tuple[int, float]
# "listed" is a finding that a tick cannot file: it is minor, is torch's, or is ruled out by the config.
RowStatus = Literal["held", "linked", "listed", "withdrawn"]
FiledStatus = Literal["open", "fixed", "closed", "withdrawn", "unreadable", "gone"]


class Stamp(Record, omit_defaults=True):
    """Names a sweep and orders it. A findings file has only an id."""

    id: str
    library_version: str | None = None
    commit_date: datetime | None = None
    torch_version: str | None = None
    started: datetime | None = None


class LaneHistory(Record, kw_only=True, omit_defaults=True):
    """One finding in one lane: a library, a device and a torch channel, which are judged together."""

    seen: Stamp
    subjects: tuple[str, ...]
    sightings: tuple[Sighting, ...] = ()
    timed: tuple[str, ...] = ()  # the last two sweeps in a row whose times showed it
    passes: tuple[str, ...] = ()  # the sweeps that passed since it was seen
    passed: Stamp | None = None  # the newest of them

    @property
    def latest(self) -> Stamp:
        return self.passed or self.seen


# By lane, such as "kornia/mps/stable".
History = dict[str, LaneHistory]


class Shown(Record):
    """The evidence in an issue's block, reduced to what tells a change from noise."""

    lane: str
    predicted: bool
    digest: str
    figures: dict[str, float]


class Gist(Record, kw_only=True, omit_defaults=True):
    """What a finding's line in the tracker says beside its title."""

    place: str = ""  # "kornia/image/draw.py:195"
    family: str = ""
    in_torch: bool = False
    remedy: str = ""  # the summary of a verified fix
    gain: float = 0  # how many times as fast that fix is...
    gain_on: str = ""  # ...on this device type
    minor: str = ""  # why an error is minor

    @property
    def unsupported(self) -> str:
        """Return its setting, if it is minor only because the library does not promise that."""
        return self.minor.removeprefix(UNSUPPORTED) if self.minor.startswith(UNSUPPORTED) else ""


class Memo(Record, kw_only=True, omit_defaults=True):
    """What an issue and a tracker's row both remember of a finding."""

    id: str
    members: tuple[str, ...] = ()  # for a group, the ids of all the findings that it has had
    kind: Kind
    family: str = ""  # see `Cause`
    error: str = ""  # as `error_gist` gives it. To save room, a tracker keeps it only for a wrong result
    title: str  # the bot's own; an issue's title belongs to people
    gist: Gist = Gist()
    rank: Rank

    @property
    def as_cause(self) -> Cause:
        return Cause(self.kind, "library", "", self.family, error=self.error)

    def for_row(self) -> dict[str, Any]:
        """Return these fields, to make a tracker's row from."""
        fields = {name: getattr(self, name) for name in Memo.__struct_fields__}
        return fields | {"error": self.error if self.kind == "wrong-result" else ""}


class IssueState(Memo, kw_only=True):
    former_ids: tuple[str, ...] = ()  # from before its culprit was renamed or moved
    error: str  # always written, since the first two releases require it
    culprit: str = ""  # empty in what the first two releases stored
    history: History
    shown: Shown
    cause: Bisected | None = None
    filed_by: str | None = None  # the sweep whose filing.max_new it used; None after a tick
    closed: Stamp | None = None  # the sweep at which the bot closed it
    lapsed: bool = False  # the bot closed it because no lane that saw it is swept any more
    reopened: bool = False  # by the bot
    returns: int = 0  # how often it came back after the bot had closed it
    keep_open: bool = False  # a person reopened it
    told: bool = False  # the bot has commented that it still fails, after a person closed it as fixed

    @property
    def subjects(self) -> set[str]:
        return {subject for lane in self.history.values() for subject in lane.subjects}

    @property
    def is_flaky(self) -> bool:
        """One return is a regression. A second one suggests that it never left."""
        return self.returns >= 2


class Row(Memo, kw_only=True):
    """A finding that has no issue of its own."""

    status: RowStatus
    reason: str
    accepted: bool = False  # by the config, which gives the reason
    issues: tuple[str, ...] = ()  # "kornia/kornia#4415"
    history: History
    # The start of the last sweep that ran all its searches in torch's repository. The year 1 if only
    # some have run, and None if none has.
    searched: datetime | None = None
    cause: Bisected | None = None


class FiledRow(Memo, kw_only=True):
    """The tracker's line for an issue. It outlasts the issue, so a deleted one is not filed again."""

    number: int | None  # None until it is created, and if it was lost with an earlier tracker
    ops: tuple[str, ...] = ()  # a few short names, which identify it after its culprit is renamed
    status: FiledStatus
    accepted: str = ""  # the reason, if the config accepted its finding after it was filed
    unproven: bool = False  # it lapsed or went stale, so its closing says nothing about a fix
    # What sweeps saw since the issue was closed. It is kept here, so that a closed issue is not edited.
    last_good: dict[str, Stamp] = {}  # by lane, the newest sweep that passed
    failing: History = {}  # the lanes that still show it

    @property
    def is_fixed(self) -> bool:
        return self.status in ("fixed", "closed") and not self.unproven and not self.failing

    @property
    def trace(self) -> "FiledRow":
        """Return the least that keeps its finding from being filed again."""
        return replace(self, title="", gist=Gist(), accepted="", last_good={}, failing={})


class Score(Record):
    """What became of the bot's issues of one kind."""

    fixed: int
    withdrawn: int
    open: int
    held: str = ""  # why new findings of the kind are held, if they are


class LaneSummary(Record, kw_only=True, omit_defaults=True):
    """The newest sweep of one lane."""

    stamp: Stamp
    library: str
    device: str
    predicted: bool
    chip: str
    platform: str
    python_version: str
    ops: OpTotals
    launch_cost: LaunchCost | None = None
    notes: tuple[str, ...] = ()
    url: str | None = None  # of the workflow run that filed it
    settings: SettingsTable = {}


class TrackerState(Record, kw_only=True, omit_defaults=True):
    lanes: dict[str, LaneSummary] = {}
    filed: tuple[FiledRow, ...] = ()
    rows: tuple[Row, ...] = ()
    problems: tuple[str, ...] = ()  # issues that the bot had to leave alone
    scores: dict[Kind, Score] = {}
    since: datetime | None = None  # its first sweep; it knows nothing of the lanes before that
