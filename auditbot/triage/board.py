"""What the planner reads: the issues that exist, sorted into the bot's own and everyone else's.

The tracker remembers a deleted or transferred issue, and each later write to another issue keeps a
copy. Such an issue can still be filed again in three cases:

- It vanished before any run had written it into the tracker.
- The tracker was deleted before another issue had a copy, and no lane's next sweep showed the finding.
- All of the bot's issues were deleted, and people have opened others since.

While the tracker is unreadable, ticks have no effect, no lane stops counting, and findings that rest on
timing keep waiting.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from auditbot.config.schema import FilingConfig
from auditbot.records.findings import Finding
from auditbot.records.issues import Change, Decision, Issue, Match, TrackerName
from auditbot.records.state import FiledRow, FiledStatus, IssueState, LaneSummary, Rank, Row, TrackerState
from auditbot.runs.audit import Audit
from auditbot.triage import markers
from auditbot.triage.matching import Matcher


@dataclass
class Known:
    """What was read from GitHub, or from a file that stands in for it."""

    issues: dict[str, Issue] = field(default_factory=dict)  # by reference
    unchecked: dict[str, str] = field(default_factory=dict)  # finding id: why a duplicate may be missing
    reopened_by_people: set[str] = field(default_factory=set)  # references of the bot's issues
    vanished: int = 0  # deleted or transferred issues that may have been the bot's
    searched: dict[str, bool] = field(default_factory=dict)  # finding id: whether all its searches ran
    warnings: list[str] = field(default_factory=list)

    def add(self, issues: Iterable[Issue]) -> None:
        for issue in issues:
            self.issues.setdefault(issue.reference.lower(), issue)

    def give_up(self, findings: Sequence[Finding], reason: str, error: Exception | None = None) -> None:
        self.unchecked = dict.fromkeys((finding.id for finding in findings), reason) | self.unchecked
        warning = f"Duplicates were not checked: {reason}. {error or ''}".strip()
        if findings and warning not in self.warnings:
            self.warnings.append(warning)


def match_findings(findings: Sequence[Finding], matcher: Matcher, known: Known) -> dict[str, Match]:
    matches = {}
    for finding in findings:
        match = matcher.match(finding)
        # Finding nothing in a part of the issues does not make it new.
        if match.kind == "new" and finding.id in known.unchecked:
            match = Match("unchecked", (), known.unchecked[finding.id])
        matches[finding.id] = match
    return matches


TRACKER_NAMES: tuple[TrackerName, ...] = get_args(TrackerName)


def is_listed(login: str | None, logins: Iterable[str]) -> bool:
    return (login or "").lower() in map(str.lower, logins)


@dataclass(frozen=True)
class Filed:
    """An issue that the bot filed for a finding."""

    issue: Issue
    state: IssueState
    # `fixed` if the bot closed it, `closed` if a person closed it as fixed, `stale` if another bot did.
    status: FiledStatus | Literal["stale"]


@dataclass(frozen=True)
class Tracker:
    issue: Issue | None = None
    state: TrackerState = field(default_factory=TrackerState)
    ticks: frozenset[str] = frozenset()
    readable: bool = True

    @property
    def is_closed(self) -> bool:
        return self.issue is not None and self.issue.state == "closed"


@dataclass
class Board:
    filed: list[Filed] = field(default_factory=list)
    trackers: dict[TrackerName, Tracker] = field(default_factory=dict)
    unreadable: dict[str, Issue] = field(default_factory=dict)  # by the key of the block
    others: list[Issue] = field(default_factory=list)
    known: Known = field(default_factory=Known)
    problems: list[str] = field(default_factory=list)

    def tracker(self, name: TrackerName) -> Tracker:
        return self.trackers.get(name, Tracker())

    def row_of(self, filed: Filed) -> FiledRow | None:
        rows = self.tracker("tracker").state.filed
        return next((row for row in rows if row.number == filed.issue.number), None)

    @property
    def remembered(self) -> Sequence[FiledRow]:
        """Return the tracker's rows for issues, or without a tracker the copies that the issues keep."""
        tracker = self.tracker("tracker")
        if tracker.issue and tracker.readable:
            return tracker.state.filed
        return list({row.id: row for filed in self.filed for row in filed.state.gone}.values())

    @property
    def gone(self) -> list[FiledRow]:
        """Return the rows of the issues that were deleted or transferred."""
        issues = [*(filed.issue for filed in self.filed), *self.unreadable.values()]
        numbers = {issue.number for issue in issues}
        return [row for row in self.remembered if row.number not in numbers]

    @property
    def has_forgotten(self) -> bool:
        """Tell whether an issue has vanished while there is no tracker to say what it was about."""
        tracker = self.tracker("tracker")
        if tracker.issue is None:
            return self.known.vanished >= 2  # The tracker itself is one of them.
        return not tracker.readable and self.known.vanished >= 1

    def has_forgotten_for(self, audit: Audit) -> bool:
        """Tell whether this sweep may show the finding of an issue whose record is lost.

        It may show only on one torch, such as a nightly, so this holds for each lane's next sweep.
        """
        state = self.tracker("tracker").state
        return self.has_forgotten or bool(state.forgot and audit.lane and audit.lane not in state.lanes)


def read_board(
    known: Known,
    *,
    repository: str | None,
    logins: Sequence[str],
    tracker_titles: Mapping[str, TrackerName],
) -> Board:
    """Anyone can paste a marker, so one counts only in an issue that the bot wrote."""
    board = Board(known=known)
    unmarked: dict[int, Issue] = {}
    # Where two issues have one key, the oldest open one is the bot's.
    for issue in sorted(known.issues.values(), key=lambda issue: (issue.state == "closed", issue.number)):
        at_home = repository is None or issue.repository.lower() == repository.lower()
        if issue.is_pull_request or not at_home or not is_listed(issue.author, logins):
            board.others.append(issue)
        elif key := markers.key_of(issue.body):
            _add(board, key, issue, logins)
        else:
            unmarked[issue.number] = issue

    # Other workflows write under the same login. An emptied issue is known by the tracker or its title.
    keys = {row.number: markers.finding_key(row.id) for row in board.tracker("tracker").state.filed}
    for issue in unmarked.values():
        if key := keys.get(issue.number) or tracker_titles.get(issue.title):
            _add(board, key, issue, logins)
            continue
        board.others.append(issue)
        if markers.has_marker(issue.body):
            board.problems.append(f"Left alone: issue {issue.number} {markers.DAMAGED}.")
    board.problems.sort()
    return board


def _add(board: Board, key: str, issue: Issue, logins: Sequence[str]) -> None:
    name = next((name for name in TRACKER_NAMES if name == key), None)
    if name in board.trackers:
        return
    try:
        if name:
            block = markers.read_block(issue.body, TrackerState)
            board.trackers[name] = Tracker(issue, block.state, frozenset(markers.ticks_in(block.text)))
        else:
            state = markers.read_block(issue.body, IssueState).state
            board.filed.append(Filed(issue, state, _status(issue, state, logins)))
    except markers.UnreadableMarker as problem:
        board.problems.append(f"Left alone: issue {issue.number} {problem}.")
        board.unreadable.setdefault(key, issue)
        if name:
            board.trackers[name] = Tracker(issue, readable=False)


def _status(issue: Issue, state: IssueState, logins: Sequence[str]) -> FiledStatus | Literal["stale"]:
    if issue.state == "open":
        return "open"
    withdrawn = issue.state_reason in ("not_planned", "duplicate")
    # A stale bot may share the bot's login, but only the bot records its closing in the state.
    if state.closed and not withdrawn and (issue.closed_by is None or is_listed(issue.closed_by, logins)):
        return "fixed"
    if issue.closed_by_a_bot:
        return "stale"
    return "withdrawn" if withdrawn else "closed"


@dataclass(frozen=True)
class Situation:
    audit: Audit
    board: Board
    matches: Mapping[str, Match]  # by finding id, against people's issues
    title: Callable[[Finding], str]
    filing: FilingConfig

    @property
    def swept(self) -> Mapping[str, LaneSummary]:
        return self.board.tracker("tracker").state.lanes


@dataclass(frozen=True)
class PlanStep:
    decision: Decision
    rank: Rank
    change: Change | None = None
    row: Row | None = None  # its line in a tracker, for as long as it has no issue or waits for a tick
