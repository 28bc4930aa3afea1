"""What an issue or a tracker's row remembers of a finding: its sightings, passes and evidence."""

import re
from typing import Literal

from msgspec.structs import asdict, replace

from auditbot.config.schema import FilingConfig
from auditbot.records.base import Frame, digest, error_gist
from auditbot.records.causes import Cause
from auditbot.records.findings import Bisected, Finding, member_ids
from auditbot.records.kinds import KINDS
from auditbot.records.state import Gist, History, IssueState, LaneHistory, Memo, Shown
from auditbot.records.verdicts import PASS
from auditbot.runs.audit import Audit
from auditbot.runs.order import (
    VIRTUAL,
    days_between,
    figures_of,
    is_older,
    is_superseded,
    library_age,
    moment,
    rank,
    real_device,
)
from auditbot.triage.board import Situation

Closing = Literal["removed", "closed", "lapsed"]  # Each names the comment that is posted.

# A finding that shows in one sweep of four passes three in a row 42% of the time, and twelve 3%.
_FLAKY_FACTOR = 4
_MAX_GIST, _MAX_SUBJECT = 160, 120  # characters

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_TORCH = re.compile(r"\d[\w.+]{0,60}", re.ASCII)
# Handles, addresses, and the author's name that GitHub puts in the subject of a merge.
_PERSON = re.compile(r"\S*@\S*|(?<=\d) from [\w-]+/\S+")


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
        cause = Cause.of_finding(finding)
        subjects = set(coverage.in_doubt(cause, old))
        sightings = {s for s in sightings if s.op in subjects and coverage.verdict_at(cause, s) != PASS}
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


def is_pass(history: History, cause: Cause, now: Situation) -> bool:
    """Tell whether this sweep proves that the finding is gone from its lane."""
    audit, lane = now.audit, history.get(now.audit.lane or "")
    if lane is None or audit.coverage is None or audit.stamp.id == lane.seen.id:
        return False
    is_news = not is_superseded(audit.stamp, lane.latest, now.filing.lane_days)
    return is_news and audit.coverage.passes(cause, lane)


def after_absence(history: History, cause: Cause, now: Situation, needed: int) -> History:
    """Count a pass, once for each sweep and up to the number that is needed."""
    name, stamp = now.audit.lane or "", now.audit.stamp
    if not is_pass(history, cause, now):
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


def why_closed(history: History, cause: Cause, now: Situation, needed: int) -> Closing | None:
    """Return why this sweep closes a finding's issue or drops its row, or None if it does not."""
    audit, name = now.audit, now.audit.lane or ""
    if subjects_are_removed(history, audit):
        return "removed"
    if is_pass(history, cause, now):
        # It may fail only with the newer torch that showed it, so passes with an older one must wait.
        seen = history[name].seen
        must_wait = is_older(audit.stamp, seen) and days_between(seen, audit.stamp) < now.filing.lane_days
        has_enough = all(len(lane.passes) >= needed for lane in counting_lanes(history, now).values())
        return "closed" if has_enough and not must_wait else None
    if not audit.coverage or not is_abandoned(history, now):
        return None
    lanes = (lane for other, lane in history.items() if _can_stand_in(name, other, cause))
    return "lapsed" if any(audit.coverage.passes(cause, lane) for lane in lanes) else None


def _can_stand_in(lane: str, abandoned: str, cause: Cause) -> bool:
    """Tell whether a lane may decide for one that is not swept any more.

    The same device may, with torch's other channel. So may a real GPU for an emulated or a virtual one.
    A virtual GPU decides only about an error that torch raises on the host.
    """
    ours, theirs = (name.rpartition("/")[0] for name in (lane, abandoned))
    can_tell = ours == real_device(lane) or (f"/{VIRTUAL}" in lane and KINDS[cause.kind].is_on_the_host)
    return ours == theirs or (can_tell and real_device(lane) == real_device(abandoned))


def is_abandoned(history: History, now: Situation) -> bool:
    """Tell whether sweeps saw the finding, and none of their lanes is swept any more."""
    return all(lane.seen.started for lane in history.values()) and not counting_lanes(history, now)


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


def memo_of(finding: Finding, title: str) -> Memo:
    return Memo(
        id=finding.id,
        members=member_ids(finding),
        kind=finding.kind,
        family=finding.family,
        error=error_gist(finding.error),
        title=title,
        gist=_gist_of(finding),
        rank=rank(finding),
    )


def first_state(finding: Finding, title: str, history: History, audit: Audit) -> IssueState:
    return IssueState(
        **asdict(memo_of(finding, title)),
        culprit=finding.culprit or "",
        history=history,
        shown=shown(finding, audit),
        cause=bisection_of(finding),
        filed_by=audit.stamp.id,
    )


def _gist_of(finding: Finding) -> Gist:
    evidence = finding.evidence
    fix = next(iter(evidence.fixes), None) if evidence else None
    gain = next(iter(fix.gains), None) if fix else None
    minor = finding.fault.minor if finding.fault else None
    return Gist(
        place=place_of(finding)[:_MAX_GIST],
        family=finding.family,
        in_torch=finding.owner == "torch",
        remedy=fix.rewrite.summary[:_MAX_GIST] if fix else "",
        gain=round(gain.factor, 1) if gain else 0,
        gain_on=gain.device_type if gain else "",
        minor=(minor or "")[:_MAX_GIST],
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


def best_bisection(known: Bisected | None, finding: Finding) -> Bisected | None:
    """Keep a bisection's result, which later sweeps lack. An exact answer replaces a range."""
    found = bisection_of(finding)
    return found if found and (known is None or (found.exact and not known.exact)) else known


def bisection_of(finding: Finding) -> Bisected | None:
    """Return a finding's bisection without anyone's name. It comes from an artifact, so it is checked."""
    if (cause := finding.cause) is None:
        return None
    name = _COMMIT if cause.over == "commits" else _TORCH
    if not (name.fullmatch(cause.last_good) and name.fullmatch(cause.first_bad)):
        return None
    in_torch = cause.torch_commits
    return replace(
        cause,
        op=cause.op[:_MAX_SUBJECT],
        subject=" ".join(_PERSON.sub("", cause.subject[: 4 * _MAX_SUBJECT]).split())[:_MAX_SUBJECT],
        torch_commits=in_torch if in_torch and all(map(_COMMIT.fullmatch, in_torch)) else None,
    )
