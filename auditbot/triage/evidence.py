"""Tells new evidence from noise, so that an issue is edited only when it has something to say."""

from auditbot.records.digests import digest, error_gist
from auditbot.records.findings import Finding
from auditbot.records.state import History, IssueState, Shown
from auditbot.runs.audit import Audit
from auditbot.runs.ranking import figures_of, rank


def shown(finding: Finding, audit: Audit) -> Shown:
    op = finding.evidence.op if finding.evidence else ""
    figures: dict[str, float] = {}
    for at in figures_of(finding):
        if at.counts:
            figures[f"{op} {at.shape} events"] = float(at.counts.events)
        if at.timing:
            figures[f"{op} {at.shape} ratio"] = round(at.timing.ratio, 3)
    facts = (
        finding.id,
        finding.subjects,
        finding.location,
        finding.aten_op,
        error_gist(finding.error),
        audit.stamp.library_version,
        audit.stamp.torch_version,
    )
    return Shown(audit.lane_of(finding), finding.predicted, digest(facts), figures)


def differs(old: Shown, new: Shown, noise_ratio: float) -> bool:
    pairs = [(figure, new.figures[name]) for name, figure in old.figures.items() if name in new.figures]
    return old.digest != new.digest or any(max(pair) > noise_ratio * min(pair) for pair in pairs)


def first_state(finding: Finding, title: str, history: History, audit: Audit) -> IssueState:
    return IssueState(
        id=finding.id,
        kind=finding.kind,
        error=error_gist(finding.error),
        title=title,
        rank=rank(finding),
        history=history,
        shown=shown(finding, audit),
        filed_by=audit.stamp.id,
    )
