"""What the planner's rules read, and what each of them returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from auditbot.config.schema import FilingConfig
from auditbot.records.findings import Finding
from auditbot.records.issues import Match
from auditbot.records.plan import Change, Decision
from auditbot.records.state import LaneSummary, Rank, Row
from auditbot.runs.audit import Audit
from auditbot.triage.board import Board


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
    row: Row | None = None  # its line in a tracker, for as long as it has no issue
