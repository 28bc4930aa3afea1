"""A comparison as Markdown, for a pull request or a job's summary."""

from auditbot.render.templates import Templates
from auditbot.render.wording import headline, short_name
from auditbot.runs.comparison import Comparison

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
