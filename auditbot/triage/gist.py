"""What a finding's line in the tracker says beside its title."""

from auditbot.records.base import Frame
from auditbot.records.findings import Finding
from auditbot.records.state import Gist
from auditbot.runs.order import figures_of

_MAX_CHARACTERS = 160


def gist_of(finding: Finding) -> Gist:
    evidence = finding.evidence
    fix = next(iter(evidence.fixes), None) if evidence else None
    gain = next(iter(fix.gains), None) if fix else None
    minor = evidence.fault.minor if evidence and evidence.fault else None
    return Gist(
        place=place_of(finding)[:_MAX_CHARACTERS],
        family=finding.family,
        in_torch=finding.owner == "torch",
        remedy=fix.rewrite.summary[:_MAX_CHARACTERS] if fix else "",
        gain=round(gain.factor, 1) if gain else 0,
        gain_on=gain.device_type if gain else "",
        minor=(minor or "")[:_MAX_CHARACTERS],
    )


def place_of(finding: Finding) -> str:
    """Return the file, with the line where one is known."""
    frame = _frame(finding)
    return f"{frame.file}:{frame.line}" if frame else (finding.location or "").partition(":")[0]


def _frame(finding: Finding) -> Frame | None:
    if not (evidence := finding.evidence):
        return None
    if evidence.fault:
        return evidence.fault.culprit
    if cause := evidence.kernel or evidence.waste or evidence.upload or evidence.suspect:
        return cause.frame
    lines = (line.frame for at in figures_of(finding)[::-1] if at.counts for line in at.counts.lines)
    return next((frame for frame in lines if frame.function == finding.culprit), None)
