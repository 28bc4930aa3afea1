"""The issues worth reading for a finding, found without reading the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from auditbot.records.issues import Issue
from auditbot.triage.matching.messages import SAME_SHARE
from auditbot.triage.matching.names import words_in
from auditbot.triage.matching.passages import MAX_BODY, MAX_TITLE
from auditbot.triage.matching.targets import Target

_LETTERS = re.compile(r"[a-z]+")
_JOINERS = re.compile(r"(?:_out)?_(?:mps|cuda)\b|_out\b|[_\d]")


class Index:
    """The references of issues, by word. It may give too many, since the words may lie far apart."""

    def __init__(self, issues: Mapping[str, Issue]) -> None:
        self._references: dict[str, list[str]] = defaultdict(list)
        for reference, issue in issues.items():
            for word in set(_words(f"{issue.title[:MAX_TITLE]}\n{issue.body[:MAX_BODY]}")):
                self._references[word].append(reference)

    def candidates(self, target: Target) -> list[str]:
        names = [*target.names.names, *target.hints.names]
        if not target.has_shared_name:
            names += target.culprit.names
        found: set[str] = set()
        for name in names:
            found |= self._with_all(_words(name))
            found |= self._with_all(word for word in words_in(name) if word.isalpha() and len(word) > 1)
        if target.message and not target.message.is_stock:
            found |= self._with_most(target.message.words)
        return sorted(found)

    def _with_all(self, words: Iterable[str]) -> set[str]:
        lists = sorted((self._references.get(word, []) for word in words), key=len)
        return set(lists[0]).intersection(*lists[1:]) if lists and lists[0] else set()

    def _with_most(self, words: Sequence[str]) -> set[str]:
        counts = Counter(reference for word in words for reference in self._references.get(word, ()))
        # Four words are enough for a quote that was cut short.
        enough = min(4, SAME_SHARE * len(words))
        return {reference for reference, count in counts.items() if count >= enough}


def _words(text: str) -> list[str]:
    """Return the words of a text, with each identifier as one word of letters."""
    return _LETTERS.findall(_JOINERS.sub("", text.lower()))
