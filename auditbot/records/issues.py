"""Issues that exist, how a finding relates to them, and what triage decides to write."""

import re
from datetime import datetime
from typing import Literal

from auditbot.records.base import FORMAT, Record
from auditbot.records.findings import Finding
from auditbot.records.state import IssueState, Row, Stamp, TrackerState

REFERENCE = re.compile(r"([A-Za-z0-9][\w.-]*/[\w.-]+)#(\d+)", re.ASCII)  # "kornia/kornia#4415"

MatchKind = Literal["own", "duplicate", "possible", "new", "unchecked"]


class Issue(Record, kw_only=True):
    repository: str  # "kornia/kornia"
    number: int
    title: str
    body: str = ""
    author: str = ""  # as the REST API spells it: "github-actions[bot]"
    labels: tuple[str, ...] = ()
    state: Literal["open", "closed"] = "open"
    state_reason: str | None = None  # "completed", "not_planned", "duplicate" or "reopened"
    closed_by: str | None = None
    closed_at: datetime | None = None
    locked: bool = False
    is_pull_request: bool = False
    merged: bool = False

    @property
    def reference(self) -> str:
        return f"{self.repository}#{self.number}"

    @property
    def closed_by_a_bot(self) -> bool:
        """A search or a file does not say who closed an issue, but a stale bot leaves its label."""
        if self.closed_by is None:
            return self.state == "closed" and "stale" in map(str.lower, self.labels)
        return is_app(self.closed_by)


def is_app(login: str) -> bool:
    return login.endswith("[bot]")


class Match(Record):
    """Whether the problem is the same. The state of the matched issue plays no part in it."""

    kind: MatchKind
    issues: tuple[Issue, ...] = ()  # best first
    reason: str = ""  # one line that a maintainer can check


Action = Literal["create", "update", "reopen", "close", "link", "hold", "list", "none"]
TrackerName = Literal["tracker", "torch-tracker"]


class Decision(Record):
    finding: str
    match: MatchKind
    issues: tuple[str, ...]  # best first, as "kornia/kornia#4415"
    action: Action
    reason: str


class PlanFile(Record, kw_only=True):
    """`plan.json`."""

    format: int = FORMAT
    decisions: tuple[Decision, ...]
    halted: str | None = None
    problems: tuple[str, ...] = ()


class Comment(Record):
    name: Literal["closed", "removed", "lapsed", "reopened", "still-failing"]
    occasion: str  # the same however often it is planned, so that it is posted once
    last_good: Stamp | None = None


class Change(Record, kw_only=True):
    """What happens to one finding's issue."""

    action: Action
    issue: Issue | None  # None to create it
    state: IssueState
    evidence: Finding | None = None  # None keeps the evidence that the issue shows
    comment: Comment | None = None


class TrackerChange(Record):
    name: TrackerName
    issue: Issue | None
    state: TrackerState
    send: bool  # False if it is only drafted
    to_file: tuple[Row, ...] = ()  # the rows of the planned issues, in case one cannot be created


class Plan(Record, kw_only=True):
    decisions: tuple[Decision, ...]
    findings: tuple[Finding, ...] = ()  # those that get a draft, with each group in the place of its members
    changes: tuple[Change, ...]
    trackers: tuple[TrackerChange, ...]
    halted: str | None = None  # why nothing is sent
    # True when so many ops failed with one error that the machine is the likely cause.
    broken: bool = False
    problems: tuple[str, ...] = ()


class Write(Record, kw_only=True):
    """A change, rendered as the text that is sent."""

    action: Action
    key: str  # names the block
    issue: Issue | None
    title: str  # sent only on creation
    block: str
    comment: str | None = None
