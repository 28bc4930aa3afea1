"""A review as Markdown, for the terminal and a job's summary."""

from auditbot.records.reviews import Review
from auditbot.render.comparison import MAX_COMMENT_BYTES, render_within
from auditbot.render.templates import Templates


def render_review(review: Review, templates: Templates) -> str:
    return render_within(MAX_COMMENT_BYTES, templates, "review", review=review)
