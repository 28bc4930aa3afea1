"""The order of findings, the figures that set it, and how each subpackage fared in each setting."""

from collections import defaultdict
from collections.abc import Iterable

from auditbot.records.cases import FAMILIES
from auditbot.records.findings import Finding, ShapeFigures
from auditbot.records.kinds import KINDS
from auditbot.records.runs import SettingsTable, Sweep
from auditbot.records.state import Rank

# The tiers of speed findings, which follow those of the errors in KINDS. Trackers store them.
_LOSES_TO_CPU, _ONLY_COUNTED = 5, 6
# Added to a tier, so that these come after all of the library's own issues.
_TORCH, _MINOR = 10, 20
# An error in a setting comes after all plain findings, and a minor fault after all else.
_IN_A_SETTING, _MINOR_FAULT = 7, 30
_UPLOAD = 4  # It only costs time, so it stands with the last of the errors.
_LAUNCHES_A_MS = 100  # to order what has neither a time nor an estimate


def figures_of(finding: Finding) -> tuple[ShapeFigures, ...]:
    return finding.evidence.figures if finding.evidence else ()


def slowest(finding: Finding) -> tuple[str, float] | None:
    """Return the shape at which the device loses most to the CPU, and the ratio there."""
    losses = [
        (at.shape, at.timing.ratio)
        for at in figures_of(finding)
        if at.timing and at.timing.verdict == "slower"
    ]
    # A slow path is a loss at a large shape; at a small one, launches may weigh as much.
    shown = [
        loss
        for loss in losses
        if finding.kind == "slow-path" and finding.evidence and loss[0] == finding.evidence.shape
    ]
    return max(shown or losses, key=lambda loss: loss[1], default=None)


def busiest(finding: Finding) -> tuple[str, int] | None:
    """Return the shape with the most launches and syncs, and their number."""
    counted = [(at.shape, at.counts.events) for at in figures_of(finding) if at.counts]
    return max(counted, key=lambda count: count[1], default=None)


def time_lost(finding: Finding) -> tuple[str, float] | None:
    """Return the shape at which the device loses most, and the seconds that it loses there."""
    losses = {
        at.shape: at.timing.lost for at in figures_of(finding) if at.timing and at.timing.verdict == "slower"
    }
    if finding.kind == "slow-path" and finding.evidence and finding.evidence.shape in losses:
        losses = {finding.evidence.shape: losses[finding.evidence.shape]}
    return max((loss for loss in losses.items() if loss[1] > 0), key=lambda loss: loss[1], default=None)


def time_estimated(finding: Finding) -> tuple[str, float] | None:
    """Return the shape with the greatest estimated cost on an Apple GPU, and those seconds."""
    if finding.evidence and finding.evidence.suspect:
        return finding.evidence.shape, finding.evidence.suspect.seconds
    costs = [
        (at.shape, at.counts.estimate.overhead_s)
        for at in figures_of(finding)
        if at.counts and at.counts.estimate
    ]
    return max(costs, key=lambda cost: cost[1], default=None) if finding.kind == "launch-bound" else None


def rank(finding: Finding) -> Rank:
    demotion = _MINOR if finding.minor else _TORCH if finding.owner == "torch" else 0
    if (tier := KINDS[finding.kind].tier) is not None:
        demotion = _MINOR_FAULT if finding.family and finding.minor else demotion
        tier = _UPLOAD if finding.evidence and finding.evidence.upload else tier
        tier = _IN_A_SETTING if finding.settings else tier
        return demotion + tier, -float(len(finding.subjects))
    if loss := time_lost(finding):
        return demotion + _LOSES_TO_CPU, -round(1000 * loss[1], 1)
    if cost := time_estimated(finding):
        return demotion + _ONLY_COUNTED, -round(1000 * cost[1], 1)
    count = busiest(finding)
    return demotion + _ONLY_COUNTED, -(count[1] if count else 0) / _LAUNCHES_A_MS


def is_minor(rank: Rank) -> bool:
    """Tell whether a rank is that of a minor finding."""
    return rank[0] >= _MINOR


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (rank(finding), finding.id))


def settings_table(sweep: Sweep) -> SettingsTable:
    """An op fails in a setting if a confirmed finding that merits an issue shows there."""
    failing = {(s.op, s.setting) for f in sweep.findings if not f.minor for s in f.sightings}
    tried: dict[str, dict[str, set[str]]] = defaultdict(lambda: {setting: set() for setting in FAMILIES})
    for measurement in sweep.measurements:
        if (
            measurement.case
            and measurement.case.setting in FAMILIES
            and (measurement.on_device or measurement.faults)
        ):
            subpackage = ".".join(measurement.op.split(".")[:-1][:2])
            tried[subpackage][measurement.case.setting].add(measurement.op)
    return {
        subpackage: {
            str(setting): (sum((op, setting) in failing for op in ops), len(ops))
            for setting, ops in by_setting.items()
        }
        for subpackage, by_setting in sorted(tried.items())
    }
