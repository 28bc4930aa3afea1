"""What became of the bot's issues. A kind that people keep withdrawing is no longer filed unasked."""

from collections.abc import Sequence

from auditbot.records.kinds import KINDS, Kind
from auditbot.records.state import FiledRow, Score
from auditbot.triage.board import Situation


def why_held(kind: Kind, now: Situation) -> str:
    """Return why new findings of a kind are held, or nothing if they are not."""
    of_kind = (filed for filed in now.board.filed if filed.state.kind == kind)
    recent = sorted(of_kind, key=lambda filed: -filed.issue.number)[: now.filing.recent_issues]
    withdrawn = sum(filed.status == "withdrawn" for filed in recent)
    # Most of the whole window, so that one early refusal does not stop a kind.
    if withdrawn <= now.filing.recent_issues / 2:
        return ""
    return f"people withdrew {withdrawn} of the last {len(recent)} {kind} issues"


def scores(rows: Sequence[FiledRow], now: Situation) -> dict[Kind, Score]:
    by_kind = {kind: [row for row in rows if row.kind == kind and row.status != "gone"] for kind in KINDS}
    return {
        kind: Score(
            fixed=sum(row.is_fixed for row in of_kind),
            withdrawn=sum(row.status == "withdrawn" for row in of_kind),
            open=sum(row.status == "open" for row in of_kind),
            held=why_held(kind, now),
        )
        for kind, of_kind in by_kind.items()
        if of_kind
    }
