"""Issues and pull requests that exist, and how a finding relates to them."""

import re
from datetime import datetime
from typing import Literal

from auditbot.records.base import Record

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
