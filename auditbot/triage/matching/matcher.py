"""Find the issues that name a finding's op."""

import re
from collections import defaultdict
from collections.abc import Iterable

from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.triage.matching.names import search_terms


class Matcher:
    def __init__(self, issues: Iterable[Issue], *, torch_repository: str) -> None:
        self._by_word: dict[str, list[Issue]] = defaultdict(list)
        for issue in issues:
            for word in set(re.findall(r"\w+", issue.title)):
                self._by_word[word].append(issue)

    def match(self, finding: Finding) -> Match:
        for name in search_terms(finding) or [subject.rpartition(".")[2] for subject in finding.subjects]:
            if issues := self._by_word.get(name):
                return Match("duplicate", tuple(issues), f"names `{name}` in its title")
        return Match("new", (), "no issue names it")
