"""Findings, plans, comparisons and reviews, for the terminal and for the summary of a job."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rich.table import Table
from rich.text import Text

from auditbot.records.changes import Review
from auditbot.records.findings import Finding
from auditbot.records.issues import Action, Plan, Write
from auditbot.render.templates import Templates
from auditbot.render.wording import headline, short_name
from auditbot.runs.comparison import Comparison
from auditbot.runs.ranking import ranked
from auditbot.terminal import console, plain, say
from auditbot.triage import markers

_TABLE_ROWS = 15
_NAMED = 3  # of the findings that share a line
_DONE: dict[Action, str] = {
    "create": "filed",
    "update": "updated",
    "reopen": "reopened",
    "close": "closed",
    "link": "linked",
    "hold": "held",
    "list": "listed in a tracker",
    "none": "left alone",
}
_LOG_WIDTH = 130  # A log has no width of its own.


def print_findings(findings: Iterable[Finding]) -> None:
    in_order = ranked(findings)
    if not in_order:
        say("No findings.")
        return
    rows = [(str(place), *_cells(finding)) for place, finding in enumerate(in_order[:_TABLE_ROWS], 1)]
    screen = console()
    if not screen.is_terminal:
        screen.width = _LOG_WIDTH
    table = Table("#", "Kind", "Op", "Device", "Evidence", box=None, pad_edge=False)
    # The evidence gets the width that the other columns leave.
    used = sum(max(len(row[column]) for row in rows) + 2 for column in range(4))
    for column in table.columns:
        column.no_wrap = True
    table.columns[-1].max_width = max(screen.width - used - 2, 8)
    for row in rows:
        table.add_row(*map(Text, row))
    screen.print(table, soft_wrap=False)
    merit = sum(finding.merits_issue for finding in in_order)
    shown = f"; the top {_TABLE_ROWS} are shown" if len(in_order) > _TABLE_ROWS else ""
    say(f"Findings: {len(in_order)}, of which {merit} merit{'s' * (merit == 1)} an issue{shown}.")


def print_decisions(plan: Plan, titles: Mapping[str, str]) -> None:
    """Findings that are only listed, for the same reason, share a line."""
    listed: dict[str, list[str]] = defaultdict(list)
    for decision in plan.decisions:
        issues = f" [{', '.join(decision.issues)}]" if decision.issues else ""
        name = titles.get(decision.finding, decision.finding)
        if decision.action == "list" and not issues:
            listed[decision.reason].append(name)
        else:
            say(_one_line(f"{decision.action:<6} {name}{issues}: {decision.reason}"))
    for reason, names in listed.items():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        say(_one_line(f"list   {', '.join(names[:_NAMED])}{more}: {reason}"))


def describe_actions(counts: Counter[Action]) -> str:
    return ", ".join(f"{count} {_DONE[action]}" for action, count in counts.most_common())


def print_diffs(writes: Sequence[Write]) -> None:
    for write in writes:
        if write.issue is None:
            continue
        name = write.issue.reference
        old, new = markers.visible_text(write.issue.body), markers.visible_text(write.block)
        lines = difflib.unified_diff(
            old.splitlines(), new.splitlines(), name, f"{name} (planned)", lineterm=""
        )
        say("\n".join(lines) or f"{name}: only its hidden state changes.")
        if write.comment:
            say(f"A comment on {name}:\n{write.comment.rpartition('<!--')[0].strip()}")


def _cells(finding: Finding) -> tuple[str, str, str, str]:
    others = len(finding.subjects) - 1
    name = short_name(finding)[:40] + (f" +{others}" if others > 0 and finding.owner == "library" else "")
    kind = finding.kind + (" (torch)" if finding.owner == "torch" else "")
    device = finding.device + (", predicted" if finding.predicted else "")
    return kind, _one_line(name), device, _one_line(headline(finding))


def _one_line(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")


MAX_COMMENT_BYTES = 65_000  # GitHub refuses a longer body or comment.
_MAX_ROWS = 128  # of each table


def render_comparison(comparison: Comparison, templates: Templates) -> str:
    return render_within(MAX_COMMENT_BYTES, templates, "compare", comparison=comparison)


def render_within(max_bytes: int, templates: Templates, name: str, **context: object) -> str:
    """Render a template with as many `rows` in each table as fit."""
    rows = _MAX_ROWS
    while rows:
        text = templates.render(name, rows=rows, name_of=short_name, headline=headline, **context)
        if len(text.encode()) <= max_bytes:
            return text
        rows //= 2
    return "The result is too long to show here. It is in the run folder."


def render_review(review: Review, templates: Templates) -> str:
    return render_within(MAX_COMMENT_BYTES, templates, "review", review=review)
