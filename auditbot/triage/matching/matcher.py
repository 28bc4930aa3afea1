"""From the issues that share a finding's op and problem to one answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from auditbot.config import Config
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.triage.matching.index import Index
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.same_code import same_code
from auditbot.triage.matching.same_kernel import same_kernel
from auditbot.triage.matching.same_problem import same_problem
from auditbot.triage.matching.targets import Target
from auditbot.triage.matching.trackers import lists_op
from auditbot.triage.matching.verdicts import Level

MAX_ISSUES = 5  # in one match


@dataclass(frozen=True, slots=True)
class _Candidate:
    pair: Pair
    level: Level
    reason: str
    is_cited: bool = False  # a tracker led to it

    @property
    def issue(self) -> Issue:
        return self.pair.report.issue

    @property
    def tier(self) -> tuple[int, bool, bool]:
        """A match holds only its best tier: the sure, the specific, and those in the owner's repository."""
        is_away = self.pair.in_torch != (self.pair.target.finding.owner == "torch")
        return -self.level, self.pair.report.is_tracker, is_away

    @property
    def rank(self) -> tuple[object, ...]:
        pair, issue = self.pair, self.issue
        is_abandoned = issue.is_pull_request and issue.state == "closed" and not issue.merged
        return (
            self.tier,
            not pair.has_error,
            not pair.in_title,
            is_abandoned,
            issue.state == "closed",
            issue.is_pull_request,
            not (pair.has_file or pair.culprit_mentions),
            -issue.number,
            issue.repository,
            self.is_cited,
        )


class Matcher:
    """Tells whether any of some issues reports a finding. The order of the issues does not matter."""

    def __init__(self, issues: Iterable[Issue], config: Config, library: str) -> None:
        self._issues = {issue.reference.lower(): issue for issue in issues}
        self._torch_repository = config.github.torch_repository.lower()
        self._library, self._helper_names = library, config.for_library(library).helper_names
        self._index = Index(self._issues)
        self._reports: dict[str, Report] = {}

    def match(self, finding: Finding) -> Match:
        target = Target(finding, self._helper_names)
        pairs = self._pairs(target, self._index.candidates(target))
        candidates = [candidate for pair in pairs if (candidate := _judge(pair))]
        if not candidates:
            return Match("new", (), _why_new(target, pairs))
        followed = [each for candidate in candidates for each in self._follow(candidate)]
        ranked = sorted(followed, key=lambda candidate: candidate.rank)
        best = ranked[0]
        if best.level is Level.YES:
            ranked = [candidate for candidate in ranked if candidate.tier == best.tier]
            # A line in a list is thin evidence, so only the best list is linked.
            ranked = [best] if best.pair.report.is_tracker else ranked
        issues = tuple(dict.fromkeys(candidate.issue for candidate in ranked))[:MAX_ISSUES]
        return Match("duplicate" if best.level is Level.YES else "possible", issues, best.reason)

    def _pairs(self, target: Target, references: Iterable[str]) -> list[Pair]:
        pairs = []
        for reference in references:
            issue = self._issues[reference]
            in_torch = issue.repository.lower() == self._torch_repository
            # An issue about a kernel asks for no change to its callers.
            if in_torch and target.finding.owner != "torch":
                continue
            if reference not in self._reports:
                self._reports[reference] = Report(issue, self._library)
            pairs.append(Pair(target, self._reports[reference], in_torch=in_torch))
        return pairs

    def _follow(self, candidate: _Candidate) -> list[_Candidate]:
        """Put the issue to which a tracker hands the finding on ahead of the tracker."""
        pair, tracker = candidate.pair, candidate.issue
        if not pair.report.is_tracker:
            return [candidate]
        references = {f"{tracker.repository}#{mention.cites}".lower() for mention in pair.mentions}
        cited = self._pairs(pair.target, sorted(references & self._issues.keys()))
        problems = [(other, same_problem(other)) for other in cited if not other.report.is_tracker]
        if not problems:
            return [candidate]
        return [replace(candidate, level=Level.MAYBE)] + [
            _Candidate(
                other,
                min(candidate.level, problem.level),
                f"is where a tracker files `{pair.mentions[0].written}`, and {problem.evidence}",
                is_cited=True,
            )
            for other, problem in problems
            if problem.level is not Level.NO
        ]


def _judge(pair: Pair) -> _Candidate | None:
    if pair.report.is_tracker:
        op = lists_op(pair)
    else:
        op = same_kernel(pair) if pair.target.is_kernel else same_code(pair)
    if op.level is Level.NO:
        return None
    problem = same_problem(pair)
    if problem.level is Level.NO:
        return None
    return _Candidate(pair, min(op.level, problem.level), f"{op.evidence}, and {problem.evidence}")


def _why_new(target: Target, pairs: list[Pair]) -> str:
    names = target.names.names or target.culprit.names
    what = f"`{names[0]}`" if names else "it"
    if len(target.subjects.keys) > 1 and not target.is_kernel:
        what += " or its other ops"
    naming = sum(bool(pair.mentions) for pair in pairs)
    if not naming:
        return f"no issue reports {what}"
    count = "1 issue names" if naming == 1 else f"{naming} issues name"
    return f"{count} {what}, but in passing, or for another problem or backend"
