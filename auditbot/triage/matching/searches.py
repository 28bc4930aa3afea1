"""What to ask GitHub's search, where a repository is too large to list."""

import re

from auditbot.records.findings import Finding
from auditbot.triage.matching.kernels import kernel_families, kernel_spellings
from auditbot.triage.matching.messages import read_message

MAX_SPELLINGS = 3
MAX_PHRASE_WORDS = 8

_PLAIN_WORDS = re.compile(r"(?<!\S)[A-Za-z]+(?: [A-Za-z]+\b(?![:=/]))+")


def search_terms(finding: Finding) -> tuple[str, ...]:
    """Return the spellings worth one quoted search each in the torch repository, best first.

    The library's findings have none: an issue about a kernel asks for no change to its callers.
    """
    if finding.owner != "torch":
        return ()
    terms: list[str] = []
    if finding.aten_op:
        names = kernel_spellings(finding.aten_op) + kernel_families(finding.aten_op)
        terms = names[:MAX_SPELLINGS]
    else:
        terms = [subject.rpartition(".")[2] for subject in finding.subjects[:MAX_SPELLINGS]]
    terms.append(_error_phrase(finding.error or ""))
    return tuple(dict.fromkeys(filter(None, (re.sub(r"[^\w ]", "", term)[:100] for term in terms))))


def _error_phrase(error: str) -> str:
    """Return the longest run of plain words in an error, which some reports give instead of an op."""
    message = read_message(error)
    runs = [] if message.is_stock else _PLAIN_WORDS.findall(message.text)
    return " ".join(max(runs, key=len, default="").split()[:MAX_PHRASE_WORDS])
