"""What comes first: the older of two sweeps, and the worse of two findings.

Time is the sweep's own and never the clock of the filing job, so applying a sweep again changes nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from packaging.version import InvalidVersion, Version

from auditbot.records.cases import FAMILIES
from auditbot.records.findings import Finding, ShapeFigures
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Timing
from auditbot.records.runs import SettingsTable, Sweep
from auditbot.records.state import Rank, Stamp

VIRTUAL = "virtual-"  # in a lane's name, before the device
_NEVER = datetime.min.replace(tzinfo=UTC)


def moment(time: datetime | None) -> datetime:
    """Return a time that compares with any other."""
    return _NEVER if time is None else time if time.tzinfo else time.replace(tzinfo=UTC)


def version(text: str | None) -> Version:
    """Return a version without its build, such as `+cpu`. An unknown one is older than any."""
    try:
        return Version(Version(text or "").public)
    except InvalidVersion:
        return Version("0.dev0")


def library_age(stamp: Stamp) -> tuple[Version, datetime]:
    return version(stamp.library_version), moment(stamp.commit_date)


def is_older(stamp: Stamp, other: Stamp) -> bool:
    """Shards start at different times, but a sweep is never older than itself."""
    ours, theirs = ((library_age(s), version(s.torch_version), moment(s.started)) for s in (stamp, other))
    return stamp.id != other.id and ours < theirs


def is_superseded(stamp: Stamp, other: Stamp, days: int) -> bool:
    """Tell whether `other` overrides a sweep: it is later, or it had a newer library within `days`.

    Torch's version plays no part, since people go back to an earlier torch and stay there.
    """
    if stamp.id == other.id:
        return False
    if library_age(stamp) == library_age(other):
        return moment(stamp.started) < moment(other.started)
    return library_age(stamp) < library_age(other) and days_between(other, stamp) < days


def has_older_versions(stamp: Stamp, other: Stamp) -> bool:
    torch_is_older = version(stamp.torch_version) < version(other.torch_version)
    return torch_is_older or library_age(stamp) < library_age(other)


def days_between(earlier: Stamp, later: Stamp) -> int:
    return (moment(later.started) - moment(earlier.started)).days


def lane_name(library: str, device: str, torch_version: str | None) -> str:
    # "2.15.0.dev20260913" is a nightly wheel, and "2.15.0a0+git1234" a build from source.
    nightly = re.search(r"dev|a0", (torch_version or "").partition("+")[0])
    return f"{library}/{device}/{'nightly' if nightly else 'stable'}"


def real_device(lane: str) -> str:
    """Return a lane's library and device, whether that is real, virtual or emulated: "kornia/mps"."""
    return re.sub(f"/(emulated-|{VIRTUAL})", "/", lane).rpartition("/")[0]


def nightly_date(torch_version: str | None) -> datetime | None:
    try:
        return datetime.strptime(str(version(torch_version).dev), "%Y%m%d").replace(tzinfo=UTC)
    except ValueError:
        return None


# A finding's tier is the first part of its rank, and trackers store it. Those of errors are in KINDS.
_UPLOAD = 4  # It only costs time, so it stands with the last of the errors.
_LOSES_TO_CPU, _ONLY_COUNTED, _IN_A_SETTING = 5, 6, 7
# Added to a tier, so that torch's findings follow the library's, and minor ones come last.
_TORCH, _MINOR, _MINOR_FAULT = 10, 20, 30
_LAUNCHES_A_MS = 100  # to order what has neither a time nor an estimate


def figures_of(finding: Finding) -> tuple[ShapeFigures, ...]:
    return finding.evidence.figures if finding.evidence else ()


def _losses(finding: Finding) -> dict[str, Timing]:
    """Return the timings in which the device lost to the CPU, by shape."""
    losses = {
        at.shape: at.timing for at in figures_of(finding) if at.timing and at.timing.verdict == "slower"
    }
    # A slow path is a loss at a large shape; at a small one, launches may weigh as much.
    if finding.kind == "slow-path" and finding.evidence and finding.evidence.shape in losses:
        return {finding.evidence.shape: losses[finding.evidence.shape]}
    return losses


def _largest(by_shape: Iterable[tuple[str, float]]) -> tuple[str, float] | None:
    return max(by_shape, key=lambda pair: pair[1], default=None)


def slowest(finding: Finding) -> tuple[str, float] | None:
    """Return the shape with the greatest ratio to the CPU's time, and that ratio."""
    return _largest((shape, timing.ratio) for shape, timing in _losses(finding).items())


def busiest(finding: Finding) -> tuple[str, float] | None:
    """Return the shape with the most launches and syncs, and their number."""
    return _largest((at.shape, at.counts.events) for at in figures_of(finding) if at.counts)


def time_lost(finding: Finding) -> tuple[str, float] | None:
    """Return the shape at which the device loses most, and the seconds that it loses there."""
    return _largest((shape, timing.lost) for shape, timing in _losses(finding).items() if timing.lost > 0)


def time_estimated(finding: Finding) -> tuple[str, float] | None:
    """Return the shape with the greatest estimated cost on an Apple GPU, and those seconds."""
    if finding.evidence and finding.evidence.suspect:
        return finding.evidence.shape, finding.evidence.suspect.seconds
    if finding.evidence and (repeats := finding.evidence.repeats):
        return (finding.evidence.shape, repeats.seconds) if repeats.seconds else None
    estimates = ((at.shape, at.counts.estimate) for at in figures_of(finding) if at.counts)
    costs = ((shape, estimate.overhead_s) for shape, estimate in estimates if estimate)
    return _largest(costs) if finding.kind == "launch-bound" else None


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
    for m in sweep.measurements:
        if m.case and m.case.setting in FAMILIES and (m.on_device or m.faults):
            subpackage = ".".join(m.op.split(".")[:-1][:2])
            tried[subpackage][m.case.setting].add(m.op)
    return {
        subpackage: {
            str(setting): (sum((op, setting) in failing for op in ops), len(ops))
            for setting, ops in by_setting.items()
        }
        for subpackage, by_setting in sorted(tried.items())
    }
