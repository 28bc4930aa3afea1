"""How a sweep changes what is remembered about a finding: its sightings, passes and evidence."""

from collections.abc import Mapping

from msgspec.structs import replace

from auditbot.config.schema import FilingConfig
from auditbot.records.digests import digest, error_gist
from auditbot.records.findings import Finding
from auditbot.records.kinds import Kind
from auditbot.records.state import History, IssueState, LaneHistory, LaneSummary, Shown
from auditbot.runs.audit import Audit
from auditbot.runs.ordering import days_between, is_older, library_age
from auditbot.runs.ranking import figures_of, rank


def after_sighting(history: History, finding: Finding, audit: Audit) -> History:
    name = audit.lane_of(finding)
    old = history.get(name) or LaneHistory(seen=audit.stamp, subjects=())
    if is_older(audit.stamp, old.latest):
        return history
    subjects, sightings = set(old.subjects), set(old.sightings)
    if coverage := audit.coverage:
        # What this sweep did not run stays as it was.
        subjects = set(coverage.in_doubt(finding.kind, old))
        sightings = {s for s in sightings if s.op in subjects and not coverage.ran_clean(finding.kind, s)}
    # Where the finding shows again, its newest call takes the place of the earlier one.
    shown_again = {sighting.any_call for sighting in finding.sightings}
    sightings = {sighting for sighting in sightings if sighting.any_call not in shown_again}
    timed = (*old.timed, audit.stamp.id) if finding.rests_on_timing else old.timed
    lane = LaneHistory(
        seen=old.seen if old.seen.id == audit.stamp.id else audit.stamp,
        subjects=tuple(sorted(subjects.union(finding.subjects))),
        sightings=tuple(sorted(sightings.union(finding.sightings))),
        timed=tuple(dict.fromkeys(timed))[-2:],
    )
    return history | {name: lane}


def after_absence(history: History, kind: Kind, audit: Audit, filing: FilingConfig) -> History:
    """Count a pass if the sweep is new to this lane, and proves one."""
    if audit.coverage is None or audit.lane is None or audit.lane not in history:
        return history
    old = history[audit.lane]
    counted = audit.stamp.id in (old.seen.id, *old.passes) or len(old.passes) >= filing.close_after
    if counted or is_older(audit.stamp, old.latest) or not audit.coverage.passes(kind, old):
        return history
    lane = replace(old, timed=(), passes=(*old.passes, audit.stamp.id), passed=audit.stamp)
    return history | {audit.lane: lane}


def counting_lanes(
    history: History, audit: Audit, swept: Mapping[str, LaneSummary], filing: FilingConfig
) -> History:
    """Return the lanes that saw the finding and are still swept."""

    def counts(name: str) -> bool:
        stamps = [history[name].latest, *([swept[name].stamp] if name in swept else [])]
        return name == audit.lane or any(days_between(s, audit.stamp) < filing.lane_days for s in stamps)

    return {name: lane for name, lane in history.items() if counts(name)}


def has_passed(
    history: History, audit: Audit, swept: Mapping[str, LaneSummary], filing: FilingConfig
) -> bool:
    if audit.lane not in history or is_older(audit.stamp, history[audit.lane].latest):
        return False
    lanes = counting_lanes(history, audit, swept, filing)
    return all(len(lane.passes) >= filing.close_after for lane in lanes.values())


def subjects_are_removed(history: History, audit: Audit) -> bool:
    subjects = {op for lane in history.values() for op in lane.subjects}
    if audit.coverage is None or not subjects:
        return False
    # Only a sweep of the same library, no older than one that saw them, can tell that they are gone.
    can_tell = all(
        name.startswith(f"{audit.library}/")
        and lane.seen.library_version is not None
        and library_age(audit.stamp) >= library_age(lane.seen)
        for name, lane in history.items()
    )
    return can_tell and all(map(audit.coverage.is_removed, subjects))


def is_timed_twice(history: History) -> bool:
    return len({sweep for lane in history.values() for sweep in lane.timed}) >= 2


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
