"""What `auditbot bisect` and `auditbot review` find out about a change: `bisect.json` and `review.json`."""

from dataclasses import dataclass, field
from typing import Literal

from auditbot.records.base import FORMAT, Record
from auditbot.records.cases import Call, Case
from auditbot.records.explanations import Compared
from auditbot.records.findings import Finding
from auditbot.records.kinds import Kind
from auditbot.records.runs import Environment

# What the fixed case did at a step. "no-op": the library has no such op there.
StepState = Literal["present", "absent", "no-op", "skipped"]


class BisectStep(Record, omit_defaults=True):
    name: str  # a whole commit hash, or a torch version
    state: StepState
    detail: str = ""  # why it was skipped
    torch_git_version: str | None = None


class TorchCommits(Record, kw_only=True):
    """The commits of torch after `old` and up to `new` hold the change."""

    old: str
    new: str
    on_main: bool  # False if GitHub could not be asked; they are then the commits that were built
    url: str  # of GitHub's page that lists them


class Bisection(Record, kw_only=True):
    format: int = FORMAT
    op: str
    finding: str
    kind: Kind
    change: Literal["appears", "goes"]
    over: Literal["commits", "torch"]
    device: str
    predicted: bool  # the device is emulated
    first_new: str  # the first step that is known to be like the new end
    last_old: str
    skipped: tuple[str, ...] = ()  # in the order of history
    # False if `first_new` only ends a range: steps before it were skipped, not reached, or left the index.
    exact: bool
    candidates: tuple[str, ...] = ()  # the steps after `last_old`, up to `first_new`
    subject: str | None = None  # of the commit `first_new`; it is the author's text, and may mention people
    torch_commits: TorchCommits | None = None
    notes: tuple[str, ...] = ()
    steps: tuple[BisectStep, ...] = ()  # in the order in which they ran


class Place(Record):
    file: str  # from the top of the repository
    line: int


class ReviewFile(Record, kw_only=True):
    format: int = FORMAT
    base: str  # the commit that was compared with
    places: dict[str, Place] = {}  # by new finding's id and by broken op, the changed line that is nearest
    reviewed: tuple[str, ...] = ()  # ops, most direct callers first
    left_out: tuple[str, ...] = ()  # ops that the change may reach, and that were not finished
    broken: dict[str, str] = {}  # ops that now fail on every device, with the error
    not_run: tuple[str, ...] = ()  # edited functions, lines and files that no comparison was seen to run
    uncompared: tuple[str, ...] = ()  # what an op reaches, and no op was compared for. It makes the status 3


@dataclass(frozen=True)
class OpChange:
    """One comparison of an op in the checkout with the base."""

    op: str
    call: Call
    case: Case
    dtype: str
    compared: Compared


@dataclass(frozen=True, kw_only=True)
class Review:
    library: str
    base: str
    environment: Environment | None = None  # None if no code changed, so that no worker started
    new: tuple[Finding, ...] = ()  # by rank
    fixed: tuple[Finding, ...] = ()
    undecided: tuple[tuple[Finding, str], ...] = ()  # each with why it is not called new or fixed
    broken: tuple[OpChange, ...] = ()
    changed: tuple[OpChange, ...] = ()
    unchecked: dict[str, str] = field(default_factory=dict)  # ops that were not wholly compared, with why
    cut_short: tuple[str, ...] = ()  # ops with an error on the device, which may hide others
    # These are as in `ReviewFile`.
    places: dict[str, Place] = field(default_factory=dict)
    reviewed: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    not_run: tuple[str, ...] = ()
    uncompared: tuple[str, ...] = ()
