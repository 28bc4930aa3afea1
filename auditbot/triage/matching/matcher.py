"""From the issues that share a finding's op and problem to one answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from auditbot.records.findings import Finding
from auditbot.records.issues import Issue, Match
from auditbot.triage.matching.index import Index
from auditbot.triage.matching.names import Target
from auditbot.triage.matching.pairs import Pair
from auditbot.triage.matching.reports import Report
from auditbot.triage.matching.same_op import same_op
from auditbot.triage.matching.same_problem import same_problem
from auditbot.triage.matching.verdicts import Level

MAX_ISSUES = 5  # in one match


@dataclass(frozen=True, slots=True)
class _Candidate:
    pair: Pair
    level: Level
    reason: str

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
        )


class Matcher:
    """Tells whether any of some issues reports a finding. The order of the issues does not matter."""

    def __init__(self, issues: Iterable[Issue], *, torch_repository: str) -> None:
        self._issues = list({issue.reference.lower(): issue for issue in issues}.values())
        self._torch_repository = torch_repository.lower()
        self._index = Index(self._issues)
        self._reports: dict[int, Report] = {}

    def match(self, finding: Finding) -> Match:
        target = Target(finding)
        pairs = [
            pair for position in self._index.candidates(target) if (pair := self._pair(target, position))
        ]
        candidates = [candidate for pair in pairs if (candidate := _judge(pair))]
        if not candidates:
            return Match("new", (), _why_new(target, pairs))
        ranked = sorted(_follow_trackers(candidates), key=lambda candidate: candidate.rank)
        best = ranked[0]
        if best.level is Level.YES:
            ranked = [candidate for candidate in ranked if candidate.tier == best.tier]
        issues = tuple(candidate.issue for candidate in ranked[:MAX_ISSUES])
        return Match("duplicate" if best.level is Level.YES else "possible", issues, best.reason)

    def _pair(self, target: Target, position: int) -> Pair | None:
        issue = self._issues[position]
        in_torch = issue.repository.lower() == self._torch_repository
        # An issue about a kernel asks for no change to its callers.
        if in_torch and target.finding.owner != "torch":
            return None
        if position not in self._reports:
            self._reports[position] = Report(issue)
        return Pair(target, self._reports[position], in_torch=in_torch)


def _judge(pair: Pair) -> _Candidate | None:
    op = same_op(pair)
    if op.level is Level.NO:
        return None
    problem = same_problem(pair)
    if problem.level is Level.NO:
        return None
    return _Candidate(pair, min(op.level, problem.level), f"{op.evidence}, and {problem.evidence}")


def _follow_trackers(candidates: list[_Candidate]) -> list[_Candidate]:
    """Make sure of a doubtful issue where a tracker's line for the finding refers to it."""
    cited = {
        (candidate.issue.repository, mention.cites)
        for candidate in candidates
        if candidate.level is Level.YES and candidate.pair.report.is_tracker
        for mention in candidate.pair.mentions
    }
    return [
        replace(candidate, level=Level.YES, reason=f"{candidate.reason}; a tracker files it there")
        if candidate.level is Level.MAYBE and (candidate.issue.repository, candidate.issue.number) in cited
        else candidate
        for candidate in candidates
    ]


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
