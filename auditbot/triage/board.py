"""What the planner reads: the issues that exist, sorted into the bot's own and everyone else's.

The tracker remembers a deleted or transferred issue, so that it is not filed again. If the tracker is
lost too, the run that notices holds every finding that has no issue, and tells a person.

While the tracker is unreadable, ticks have no effect, no lane stops counting, and findings that rest on
timing keep waiting.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from auditbot.config.schema import FilingConfig
from auditbot.records.causes import name_now, namesakes
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match, TrackerName
from auditbot.records.state import FiledRow, FiledStatus, IssueState, LaneSummary, Row, TrackerState
from auditbot.runs.audit import Audit
from auditbot.triage import markers
from auditbot.triage.matcher import Matcher

TRACKER_NAMES: tuple[TrackerName, ...] = get_args(TrackerName)
_LOST_AN_ISSUE = (
    "An issue was deleted or moved, and no tracker says what it was about, so this run's new findings "
    "are held. Tick those that you want, and close issues rather than deleting them."
)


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

    def match(self, finding: Finding, matcher: Matcher) -> Match:
        """Finding nothing in a part of the issues does not make it new."""
        match, why = matcher.match(finding), self.unchecked.get(finding.id)
        return Match("unchecked", (), why) if why and match.kind == "new" else match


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

    def row(self, finding_id: str) -> Row | None:
        return next((row for row in self.state.rows if row.id == finding_id), None)

    def asks_to_file(self, finding_id: str) -> bool:
        """Tell whether a person has ticked the box of a held finding."""
        return markers.box_marker(finding_id, files=True) in self.ticks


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

    def was_seen_fixed(self, filed: Filed) -> bool:
        """Tell whether a sweep has passed since the issue was closed."""
        row = self.row_of(filed)
        return row is not None and row.is_fixed and bool(row.last_good)

    def unreadable_issue(self, finding_id: str) -> Issue | None:
        return self.unreadable.get(markers.finding_key(finding_id))

    @cached_property
    def deleted(self) -> list[FiledRow]:
        """The tracker's rows for the issues that were deleted or transferred."""
        numbers = {issue.number for issue in (*(f.issue for f in self.filed), *self.unreadable.values())}
        return [row for row in self.tracker("tracker").state.filed if row.number not in numbers]

    @property
    def has_lost_an_issue(self) -> bool:
        """Tell whether an issue has vanished while there is no tracker to say what it was about."""
        tracker = self.tracker("tracker")
        if tracker.issue is None:
            return self.known.vanished >= 2  # The tracker itself is one of them.
        return not tracker.readable and self.known.vanished >= 1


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
    if board.has_lost_an_issue:
        board.problems.append(_LOST_AN_ISSUE)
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
    """All that a plan follows from."""

    audit: Audit
    board: Board
    matches: Mapping[str, Match]  # by finding id, against people's issues
    title: Callable[[Finding], str]
    filing: FilingConfig

    @property
    def swept(self) -> Mapping[str, LaneSummary]:
        """The newest sweep of each lane that was applied before this one."""
        return self.board.tracker("tracker").state.lanes

    @cached_property
    def findings(self) -> dict[str, Finding]:
        return {finding.id: finding for finding in self.audit.findings}

    def wants_issue(self, finding: Finding) -> bool:
        return finding.merits_issue and not self.audit.why_unwanted(finding, self.filing)

    def names_now(self, ops: Iterable[str]) -> set[str]:
        """Return ops that an issue stored, together with their present names."""
        return {name for op in ops for name in (op, name_now(op, self._public_ops)) if name}

    @cached_property
    def _public_ops(self) -> dict[str, list[str]]:
        """Each op's aliases. A findings file lists no other ops, so there only an alias shows a move."""
        found = {op: namesakes(op, f.aliases) for f in self.audit.findings for op in f.subjects}
        stored = {op for filed in self.board.filed for op in filed.state.subjects}
        others = self.audit.run.public_ops if self.audit.run else stored.difference(*found.values())
        return {op: found.get(op, []) for op in (*others, *found)}
