"""The changed line at which a new finding is shown. The line that fails is often outside the diff."""

from collections.abc import Sequence
from pathlib import Path

from auditbot.commands.review.index import Callers
from auditbot.commands.review.source import OUTSIDE, ChangedPart, Package
from auditbot.records.base import Frame
from auditbot.records.findings import Finding
from auditbot.records.reviews import Place


def place_of(
    finding: Finding,
    changed: Sequence[ChangedPart],
    callers: Callers,
    before: Package,
    after: Package,
    top: Path,
) -> Place | None:
    """Prefer a changed function that was running, then one that the op reaches. `top` holds the package."""
    frames, op = _frames(finding), finding.evidence.op if finding.evidence else ""
    running = [frame.function for frame in frames] + [finding.culprit]

    def distance(change: ChangedPart) -> tuple[int, bool, bool]:
        position = running.index(change.function) if change.function in running else len(running)
        return position, op not in callers.of(change), change.name == OUTSIDE

    for change in sorted(changed, key=distance):
        if lines := after.changed_lines(change, before):
            wanted = next((frame.line for frame in frames if frame.function == change.function), 0)
            return Place((top / change.file).as_posix(), min(lines, key=lambda line: abs(line - wanted)))
    return None


def _frames(finding: Finding) -> list[Frame]:
    """Return the lines that took part, the most to blame first."""
    if not (evidence := finding.evidence):
        return []
    fault, causes = evidence.fault, (evidence.stray, evidence.waste, evidence.upload, evidence.suspect)
    frames = [cause.frame for cause in causes if cause]
    if fault:
        frames += filter(None, (fault.culprit, *reversed(fault.frames)))
    frames += [line.frame for at in evidence.figures[::-1] if at.counts for line in at.counts.lines[:1]]
    return frames
