"""The issues that could be got, and each finding's match among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.triage.matching import Matcher


@dataclass
class Known:
    issues: dict[str, Issue] = field(default_factory=dict)  # by reference
    unchecked: dict[str, str] = field(default_factory=dict)  # finding id: why a duplicate may be missing
    reopened_by_people: set[str] = field(default_factory=set)  # references of the bot's issues
    warnings: list[str] = field(default_factory=list)

    def add(self, issues: Iterable[Issue]) -> None:
        for issue in issues:
            self.issues.setdefault(issue.reference.lower(), issue)

    def give_up(self, findings: Sequence[Finding], reason: str, error: Exception | None = None) -> None:
        self.unchecked = dict.fromkeys((finding.id for finding in findings), reason) | self.unchecked
        warning = f"Duplicates were not checked: {reason}. {error or ''}".strip()
        if findings and warning not in self.warnings:
            self.warnings.append(warning)


def match_findings(findings: Sequence[Finding], matcher: Matcher, known: Known) -> dict[str, Match]:
    matches = {}
    for finding in findings:
        match = matcher.match(finding)
        # Finding nothing in a part of the issues does not make it new.
        if match.kind == "new" and finding.id in known.unchecked:
            match = Match("unchecked", (), known.unchecked[finding.id])
        matches[finding.id] = match
    return matches
