"""Which issues are worth reading for a finding, and which of them is the answer?"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC

from auditbot.config import Config
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.triage.matching.claims import Level, Pair
from auditbot.triage.matching.names import Target, words_in
from auditbot.triage.matching.objections import likeness
from auditbot.triage.matching.reports import MAX_BODY, MAX_TITLE, Report
from auditbot.triage.matching.symptoms import SAME_SHARE

MAX_ISSUES = 5  # in one match
MAX_SPELLINGS = 3  # of one kernel, to search for
MAX_PHRASE_WORDS = 8
MAX_TERM = 100  # characters; a whole query may have 256

_PLAIN_WORDS = re.compile(r"(?<!\S)[A-Za-z]+(?: [A-Za-z]+\b(?![:=/]))+")
_WILDCARD = re.compile(r"[_.]\*|[a-z]\*[A-Z]|\w\*`|`\*\w")


@dataclass(frozen=True, slots=True)
class _Candidate:
    pair: Pair
    level: Level
    reason: str
    is_cited: bool = False  # a tracker led to it

    @property
    def tier(self) -> tuple[int, bool, bool]:
        """A match holds only its best tier: the sure, the specific, and those in the owner's repository."""
        report = self.pair.report
        return -self.level, report.is_tracker, report.in_torch != (self.pair.target.finding.owner == "torch")

    @property
    def distance(self) -> int:
        """How far the issue is from having the op's very name in its title."""
        if self.is_cited or not self.pair.in_title:
            return 4 if self.is_cited else 2 if self.pair.culprit or self.pair.has_error else 3
        return int(self.pair.in_title.is_word)

    @property
    def rank(self) -> tuple[object, ...]:
        issue = self.pair.report.issue
        is_abandoned = issue.is_pull_request and issue.state == "closed" and not issue.merged
        state = is_abandoned, issue.state == "closed", issue.is_pull_request
        return self.tier, self.distance > 2, state, self.distance, -issue.number, issue.repository


class Matcher:
    """Tells whether any of some issues reports a finding. The order of the issues does not matter."""

    def __init__(self, issues: Iterable[Issue], config: Config, library: str) -> None:
        self._issues = {issue.reference.lower(): issue for issue in issues}
        self._torch_repository = config.github.torch_repository.lower()
        self._package = library.partition(".")[0]
        self._helper_names = config.for_library(library).helper_names
        self._reports: dict[str, Report] = {}
        self._by_word: dict[str, set[str]] = defaultdict(set)
        for reference, issue in self._issues.items():
            text = f"{issue.title[:MAX_TITLE]}\n{issue.body[:MAX_BODY]}"
            for word in {*words_in(text), *(["*"] if "*" in text and _WILDCARD.search(text) else [])}:
                self._by_word[word].add(reference)

    def match(self, finding: Finding) -> Match:
        target = Target(finding, self._helper_names)
        pairs = self._pairs(target, self._worth_reading(target))
        candidates = [each for pair in pairs for each in self._judge(pair)]
        if not candidates:
            return Match("new", (), _why_new(target, pairs))
        ranked = sorted(candidates, key=lambda candidate: candidate.rank)
        best = ranked[0]
        if best.level is Level.YES:
            ranked = [each for each in ranked if each.tier == best.tier and each.distance <= best.distance]
            # A line in a list is thin evidence, so only the best list is linked.
            ranked = [best] if best.pair.report.is_tracker else ranked
        issues = tuple(dict.fromkeys(candidate.pair.report.issue for candidate in ranked))[:MAX_ISSUES]
        return Match("duplicate" if best.level is Level.YES else "possible", issues, best.reason)

    def _worth_reading(self, target: Target) -> set[str]:
        """Return the issues that have a wildcard, all words of a name or a place, or much of the error."""
        found = set(self._by_word["*"])
        folder = target.path.parent.name.removesuffix("s")
        places = [] if target.is_kernel else [target.path.stem, f"{folder}s"]
        for name in (*target.names.all, *target.short_names.all, *target.culprit.all, *places):
            if words := [word for word in words_in(name) if word.isalpha() and len(word) > 1]:
                found |= set.intersection(*(self._by_word[word] for word in words))
                found |= self._by_word["".join(words)]
        if target.error and target.error.is_telling:
            counts = Counter(reference for word in target.error.words for reference in self._by_word[word])
            enough = min(4, SAME_SHARE * len(target.error.words))
            found.update(reference for reference, count in counts.items() if count >= enough)
        return found

    def _pairs(self, target: Target, references: Iterable[str]) -> list[Pair]:
        pairs = []
        for reference in references:
            issue = self._issues[reference]
            in_torch = issue.repository.lower() == self._torch_repository
            # An issue about a kernel asks for no change to its callers.
            if in_torch and target.finding.owner != "torch":
                continue
            # The audited code has this change, and still shows the finding. Torch's date is not known.
            if issue.merged and not in_torch and _predates(issue, target.finding):
                continue
            if reference not in self._reports:
                self._reports[reference] = Report(issue, self._package, in_torch=in_torch)
            pairs.append(Pair(target, self._reports[reference]))
        return pairs

    def _judge(self, pair: Pair) -> list[_Candidate]:
        verdict, report = likeness(pair), pair.report
        issue = report.issue
        # A mere doubt is worth a person's time only while the matter may still be open.
        is_settled = _predates(issue, pair.target.finding) or (
            pair.is_speed and issue.is_pull_request and issue.state == "closed"
        )
        if verdict.level is Level.NO or (verdict.level is Level.MAYBE and is_settled):
            return []
        candidate = _Candidate(pair, verdict.level, verdict.evidence)
        if not report.is_tracker:
            return [candidate]
        # A tracker gives way to the issue that its entry cites.
        references = {f"{issue.repository}#{number}".lower() for number in pair.cited} & self._issues.keys()
        cited = [other for other in self._pairs(pair.target, references) if not other.report.is_tracker]
        if not cited or verdict.level is Level.MAYBE:
            return [] if cited else [candidate]
        reason = f"is cited by a tracker that {verdict.evidence}"
        return [replace(candidate, level=Level.MAYBE)] + [
            _Candidate(other, level, reason, is_cited=True)
            for other in cited
            if (level := other.complaint().level)
        ]


def _predates(issue: Issue, finding: Finding) -> bool:
    """Whether an issue was closed by the date of the audited code. A time with no zone is in UTC."""
    if issue.state == "open" or issue.closed_at is None or finding.audited is None:
        return False
    closed, audited = (each.replace(tzinfo=each.tzinfo or UTC) for each in (issue.closed_at, finding.audited))
    return closed <= audited


def _why_new(target: Target, pairs: list[Pair]) -> str:
    names = target.names.all or target.culprit.all
    what = f"`{names[0]}`" if names else "it"
    if len(target.subjects.keys) > 1 and not target.is_kernel:
        what += " or its other ops"
    naming = sum(bool(pair.in_body or pair.in_title) for pair in pairs)
    if not naming:
        return f"no issue reports {what}"
    count = "1 issue names" if naming == 1 else f"{naming} issues name"
    return f"{count} {what}, but in passing, or for another problem or backend"


def search_terms(finding: Finding) -> tuple[str, ...]:
    """Return the spellings worth one quoted search each in the torch repository, best first.

    The library's findings have none: an issue about a kernel asks for no change to its callers.
    """
    if finding.owner != "torch":
        return ()
    target = Target(finding, {})
    # Some reports give only the error, so its longest run of plain words is a term too.
    runs = _PLAIN_WORDS.findall(target.error.text) if target.error and target.error.is_telling else []
    phrase = " ".join(max(runs, key=len, default="").split()[:MAX_PHRASE_WORDS])
    terms = [*target.names.all[:MAX_SPELLINGS], phrase]
    return tuple(
        dict.fromkeys(filter(None, (re.sub(r"[^\w ]", "", term)[:MAX_TERM].strip() for term in terms)))
    )
