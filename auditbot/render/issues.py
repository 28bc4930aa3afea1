"""Findings, trackers and comments as the text that is posted or drafted, within GitHub's size limit."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from markupsafe import Markup
from msgspec.structs import replace

from auditbot.config.schema import FilingConfig
from auditbot.errors import AuditError
from auditbot.records.findings import Finding, Group
from auditbot.records.issues import Change, Issue, Match, Plan, TrackerName, Write
from auditbot.records.state import FiledRow, IssueState, Row, TrackerState
from auditbot.render import wording
from auditbot.render.templates import Templates
from auditbot.runs.audit import Audit
from auditbot.runs.order import is_minor
from auditbot.triage import markers
from auditbot.triage.history import after_sighting, bisection_of, first_state, passes_needed, place_of

MAX_BODY = 65_536
# What is left is for people's own text, and for the CRLF that an edit in a browser adds.
_MAX_BLOCK = 60_000
_MAX_TRACES = 500  # issues that a full tracker remembers without showing them


class NoRoom(AuditError):
    """Even the shortest form of a block does not fit."""


@dataclass(frozen=True)
class Renderer:
    templates: Templates
    filing: FilingConfig
    audit: Audit
    repository: str | None = None  # where issues are filed

    def finding(
        self, finding: Finding, match: Match | None = None, *, brief: bool = False
    ) -> tuple[str, str]:
        """Return a finding's title and evidence."""
        members = finding.members if isinstance(finding, Group) else ()
        if members:  # Its files in the run folder are named after the member whose evidence it shows.
            finding = replace(finding, id=members[0].id)
        run = self.audit.run
        return self.templates.render_issue(
            _template_of(finding),
            **self._shared(brief),
            **wording.variables(finding, run.environment if run else None),
            cause=bisection_of(finding),
            environment=run.environment if run else None,
            launch_cost=run.launch_cost if run else None,
            places=[(place_of(m), m) for m in members],
            run_url=self.audit.url,
            related=[issue.reference for issue in match.issues] if match else [],
        )

    def title(self, finding: Finding) -> str:
        return self.finding(finding, brief=True)[0]

    def _block(self, state: IssueState, text: str) -> str:
        status = self.templates.render("status", **self._about(state))
        return markers.write_block(markers.finding_key(state.id), markers.Block(text, state, status))

    def write(self, change: Change, matches: Mapping[str, Match]) -> Write:
        issue, state, room = change.issue, change.state, _room(change.issue)
        if change.evidence:
            match, finding = matches.get(state.id), replace(change.evidence, cause=state.cause)
            title, text = self.finding(finding, match)
            if len(self._block(state, text)) > room:
                title, text = self.finding(finding, match, brief=True)
        else:
            assert issue is not None
            title, text = issue.title, markers.read_block(issue.body, IssueState).text
        block = self._block(state, text)
        if len(block) > room:
            raise _no_room(issue, title)
        key, comment = markers.finding_key(state.id), self._comment(change)
        return Write(action=change.action, key=key, issue=issue, title=title, block=block, comment=comment)

    def tracker_title(self, name: TrackerName) -> str:
        return self._tracker_text(name, TrackerState(), set(), brief=True)[0]

    def tracker(self, name: TrackerName, state: TrackerState, issue: Issue | None) -> Write:
        """Return a tracker with its issue's ticks. To fit, it drops minor rows, then prose, then any row."""
        ticks = markers.ticks_in(markers.read_block(issue.body, TrackerState).text) if issue else set()
        room = _room(issue)

        def block(dropped: int, brief: bool) -> str:
            shown, traces = _without_lowest(state, dropped, ticks)
            text = self._tracker_text(name, shown, ticks, brief, is_cut=dropped > 0)[1]
            return markers.write_block(name, markers.Block(text, replace(shown, filed=shown.filed + traces)))

        def fitted(most: int, *, brief: bool) -> str | None:
            """Return the block with the fewest rows dropped, if dropping `most` is enough."""
            if len(whole := block(0, brief)) <= room:
                return whole
            dropped = bisect_left(range(most), True, key=lambda count: len(block(count, brief)) <= room)
            return text if len(text := block(dropped, brief)) <= room else None

        title = self.tracker_title(name)
        minor = sum(is_minor(row.rank) and _box_marker(row) not in ticks for row in state.rows)
        text = fitted(minor, brief=False) or fitted(len(state.rows) + len(state.filed), brief=True)
        if text is None:
            raise _no_room(issue, title)
        return Write(action="update" if issue else "create", key=name, issue=issue, title=title, block=text)

    def _tracker_text(
        self, name: str, state: TrackerState, ticks: Set[str], brief: bool, is_cut: bool = False
    ) -> tuple[str, str]:
        return self.templates.render_issue(
            name, **self._shared(brief), state=state, is_cut=is_cut, line=partial(_line, ticks=ticks)
        )

    def _comment(self, change: Change) -> str | None:
        if (comment := change.comment) is None:
            return None
        text = self.templates.render(
            f"comment-{comment.name}",
            **self._about(change.state),
            sweep=self.audit.stamp,
            predicted=self.audit.predicted,
            last_good=comment.last_good,
        )
        return f"{text}\n\n{markers.comment_marker(comment.name, comment.occasion)}"

    def _about(self, state: IssueState) -> dict[str, object]:
        """A flaky finding needs more passes to close, so `filing.close_after` is set for this issue."""
        filing = replace(self.filing, close_after=passes_needed(state, self.filing))
        return self._shared() | {"state": state, "filing": filing}

    def _shared(self, brief: bool = False) -> dict[str, object]:
        return {"library": self.audit.library, "home": self.repository, "filing": self.filing, "brief": brief}


def _template_of(finding: Finding) -> str:
    if finding.owner == "torch":
        return "torch-finding"
    if not (evidence := finding.evidence):
        return finding.kind
    if evidence.imported:
        return "broken-import"
    if evidence.fault and evidence.fault.case:
        return "setting"
    if evidence.repeats:
        return "repeated-syncs"
    raises_nothing = evidence.upload or (evidence.fault and evidence.fault.assertion)
    return "left-on-cpu" if raises_nothing else finding.kind


def is_unchanged(write: Write) -> bool:
    """Compare what a tracker holds, since two builds of zlib may pack one state differently."""
    if write.issue is None:
        return False
    return markers.read_block(write.issue.body, TrackerState) == markers.read_block(write.block, TrackerState)


def _box_marker(row: Row | FiledRow) -> str:
    return markers.box_marker(row.id, files=row.status == "held")


def _line(row: Row | FiledRow, text: str, ticks: Set[str]) -> Markup:
    """Return a tracker's row with its box, and with the tick that a person gave it."""
    words, marker = " ".join(Markup.escape(text).split()), _box_marker(row)
    if marker in ticks:
        return Markup(f"- [x] {words} {marker}")
    # With no marker, the bot's tick is not read back as a person's.
    is_fixed = isinstance(row, FiledRow) and row.is_fixed
    return Markup(f"- [x] {words}" if is_fixed else f"- [ ] {words} {marker}")


def _without_lowest(
    state: TrackerState, count: int, ticks: Set[str]
) -> tuple[TrackerState, tuple[FiledRow, ...]]:
    """Drop `count` unticked rows. A dropped issue leaves a trace, so that it is never filed again."""
    live = [row for row in state.filed if row.status == "open" or row.failing]
    settled = [row for row in state.filed if row.status != "open" and not row.failing]
    major, minor = ([row for row in state.rows if is_minor(row.rank) == side] for side in (False, True))
    by_worth: list[Row | FiledRow] = [*live, *major, *settled, *minor]
    dropped = {id(row) for row in [r for r in reversed(by_worth) if _box_marker(r) not in ticks][:count]}
    shown = replace(
        state,
        rows=tuple(row for row in state.rows if id(row) not in dropped),
        filed=tuple(row for row in state.filed if id(row) not in dropped),
    )
    traces = [row.trace for row in state.filed if id(row) in dropped]
    traces.sort(key=lambda row: (row.status != "gone", -(row.number or 0)))
    return shown, tuple(traces[:_MAX_TRACES])


def _room(issue: Issue | None) -> int:
    theirs = sum(map(len, markers.around_block(issue.body))) if issue else 0
    return min(_MAX_BLOCK, MAX_BODY - theirs)


def _no_room(issue: Issue | None, title: str) -> NoRoom:
    if issue is None:
        return NoRoom(f"Not filed: {title} is over GitHub's size limit. Shorten its template.")
    return NoRoom(
        f"Left alone: issue {issue.number} has no room for the bot's block. Shorten the text around it."
    )


def render_drafts(renderer: Renderer, plan: Plan, matches: Mapping[str, Match]) -> dict[str, str]:
    """Return the text of each draft, by file name."""
    drafts = {}
    for tracker in plan.trackers:
        try:
            write = renderer.tracker(tracker.name, tracker.state, tracker.issue if tracker.send else None)
        except NoRoom:
            write = renderer.tracker(tracker.name, tracker.state, None)
        drafts[f"{tracker.name}.md"] = f"# {write.title}\n\n{write.block}\n"
    for finding in plan.findings:
        title, text = renderer.finding(finding, matches.get(finding.id))
        if finding.owner == "library":  # Its draft is the whole block, as if its issue were filed now.
            state = first_state(finding, title, after_sighting({}, finding, renderer.audit), renderer.audit)
            change = Change(action="create", issue=None, state=state, evidence=finding)
            with suppress(NoRoom):  # What cannot be posted can still be read.
                text = renderer.write(change, matches).block
        drafts[_file_name(finding)] = f"# {title}\n\n{text}\n"
    return drafts


def _file_name(finding: Finding) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", wording.short_name(finding))[:60].strip("-")
    parts = ("torch" if finding.owner == "torch" else "", finding.kind, name, markers.token(finding.id))
    return f"{'-'.join(filter(None, parts))}.md"
