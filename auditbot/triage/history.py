"""How a sweep changes what is remembered about a finding: its sightings, passes and evidence."""

from msgspec.structs import replace

from auditbot.config.schema import FilingConfig
from auditbot.records.base import digest, error_gist
from auditbot.records.findings import Finding, member_ids
from auditbot.records.kinds import Kind
from auditbot.records.state import History, IssueState, LaneHistory, Shown
from auditbot.records.verdicts import PASS
from auditbot.runs.audit import Audit
from auditbot.runs.order import days_between, figures_of, is_older, is_superseded, library_age, moment, rank
from auditbot.triage.board import Situation
from auditbot.triage.causes import cause_of
from auditbot.triage.gist import gist_of

# A finding that shows in one sweep of four passes three in a row 42% of the time, and twelve 3%.
_FLAKY_FACTOR = 4


def passes_needed(state: IssueState, filing: FilingConfig) -> int:
    return filing.close_after * (_FLAKY_FACTOR if state.is_flaky else 1)


def after_sighting(history: History, finding: Finding, audit: Audit, lane_days: int = 0) -> History:
    name = audit.lane_of(finding)
    old = history.get(name) or LaneHistory(seen=audit.stamp, subjects=())
    if is_superseded(audit.stamp, old.latest, lane_days):
        return history
    subjects, sightings = set(old.subjects), set(old.sightings)
    if coverage := audit.coverage:
        # What this sweep did not run stays as it was.
        subjects = set(coverage.in_doubt(finding.kind, old))
        sightings = {
            s for s in sightings if s.op in subjects and coverage.verdict_at(finding.kind, s) != PASS
        }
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


def is_pass(history: History, kind: Kind, now: Situation) -> bool:
    """Tell whether this sweep proves that the finding is gone from its lane."""
    audit, lane = now.audit, history.get(now.audit.lane or "")
    if lane is None or audit.coverage is None or audit.stamp.id == lane.seen.id:
        return False
    is_news = not is_superseded(audit.stamp, lane.latest, now.filing.lane_days)
    return is_news and audit.coverage.passes(kind, lane)


def after_absence(history: History, kind: Kind, now: Situation, needed: int) -> History:
    """Count a pass, once for each sweep and up to the number that is needed."""
    name, stamp = now.audit.lane or "", now.audit.stamp
    if not is_pass(history, kind, now):
        return history
    old = history[name]
    if stamp.id in old.passes or len(old.passes) >= needed:
        return history
    return history | {name: replace(old, timed=(), passes=(*old.passes, stamp.id), passed=stamp)}


def counting_lanes(history: History, now: Situation) -> History:
    """Return the lanes that saw the finding and are still swept."""
    tracker, today = now.board.tracker("tracker"), moment(now.audit.stamp.started)
    # A lane that keeps failing in the same way does not edit the issue. Only the tracker records
    # that it is still swept, so without one, or with a new one, no lane is taken for abandoned.
    if tracker.issue is None or not tracker.readable:
        return history

    def counts(name: str) -> bool:
        swept = now.swept[name].stamp.started if name in now.swept else tracker.state.since
        last = max(moment(swept), moment(history[name].latest.started))
        return name == now.audit.lane or (today - last).days < now.filing.lane_days

    return {name: lane for name, lane in history.items() if counts(name)}


def has_passed(history: History, now: Situation, needed: int) -> bool:
    stamp, days, lane = now.audit.stamp, now.filing.lane_days, history.get(now.audit.lane or "")
    if lane is None or is_superseded(stamp, lane.latest, days):
        return False
    # Only the newer torch may have the fault, so its word stands for as long as a lane's does.
    if is_older(stamp, lane.seen) and days_between(lane.seen, stamp) < days:
        return False
    return all(len(lane.passes) >= needed for lane in counting_lanes(history, now).values())


def is_abandoned(history: History, now: Situation) -> bool:
    """Tell whether sweeps saw the finding, and none of their lanes is swept any more."""
    return all(lane.seen.started for lane in history.values()) and not counting_lanes(history, now)


def has_lapsed(history: History, kind: Kind, now: Situation) -> bool:
    """Tell whether an abandoned finding passes here, on the same device with torch's other channel."""
    audit = now.audit
    if audit.lane is None or audit.coverage is None or not is_abandoned(history, now):
        return False
    device = audit.lane.rpartition("/")[0]
    siblings = (lane for name, lane in history.items() if name.rpartition("/")[0] == device)
    return any(audit.coverage.passes(kind, lane) for lane in siblings)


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
        *member_ids(finding),
    )
    return Shown(audit.lane_of(finding), finding.predicted, digest(facts), figures)


def differs(old: Shown, new: Shown, noise_ratio: float) -> bool:
    pairs = [(figure, new.figures[name]) for name, figure in old.figures.items() if name in new.figures]
    return old.digest != new.digest or any(max(pair) > noise_ratio * min(pair) for pair in pairs)


def first_state(finding: Finding, title: str, history: History, audit: Audit) -> IssueState:
    return IssueState(
        id=finding.id,
        members=member_ids(finding),
        kind=finding.kind,
        family=finding.family,
        error=error_gist(finding.error),
        title=title,
        gist=gist_of(finding),
        rank=rank(finding),
        history=history,
        shown=shown(finding, audit),
        cause=cause_of(finding),
        filed_by=audit.stamp.id,
    )
