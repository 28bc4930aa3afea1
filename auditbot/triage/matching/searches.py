"""What to ask GitHub's search, where a repository is too large to list."""

import re

from auditbot.records.findings import Finding
from auditbot.triage.matching.messages import QuotedError
from auditbot.triage.matching.targets import Target

MAX_SPELLINGS = 3
MAX_PHRASE_WORDS = 8
MAX_TERM = 100  # characters; a whole query may have 256

_PLAIN_WORDS = re.compile(r"(?<!\S)[A-Za-z]+(?: [A-Za-z]+\b(?![:=/]))+")


def search_terms(finding: Finding) -> tuple[str, ...]:
    """Return the spellings worth one quoted search each in the torch repository, best first.

    The library's findings have none: an issue about a kernel asks for no change to its callers.
    """
    if finding.owner != "torch":
        return ()
    target = Target(finding, {})
    terms = [*(target.names.names + target.hints.names)[:MAX_SPELLINGS], _error_phrase(target.message)]
    quotable = (re.sub(r"[^\w ]", "", term)[:MAX_TERM].strip() for term in terms)
    return tuple(dict.fromkeys(filter(None, quotable)))


def _error_phrase(message: QuotedError | None) -> str:
    """Return the longest run of plain words in an error, which some reports give instead of an op."""
    runs = _PLAIN_WORDS.findall(message.text) if message and not message.is_stock else []
    return " ".join(max(runs, key=len, default="").split()[:MAX_PHRASE_WORDS])
