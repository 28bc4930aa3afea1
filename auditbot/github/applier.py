"""Sends a plan. It can be killed at any request, and the next run finishes the job.

- An issue's state is saved by the one request that creates, closes or reopens it.
- A comment goes before that request, and carries a marker by which a later run finds it.
- The trackers go last, and follow from the state of the issues.
- GitHub has no conditional edit, so each issue is read again just before its write. A person's edit
  between the two is lost from the body, though not from its history.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from auditbot.errors import InputError
from auditbot.github.client import Client, GitHubError, Gone, how_to_list
from auditbot.github.issues import own_comments, to_issue
from auditbot.records.issues import Issue, TrackerChange, Write
from auditbot.records.state import TrackerState
from auditbot.render.issues import MAX_BODY, NoRoom, Renderer, is_unchanged
from auditbot.triage import markers
from auditbot.triage.board import is_listed

_NO_LABELS = "GitHub dropped the labels of new issues. Give the token push access, or empty filing.labels."
_STATE_FIELDS = {
    "close": {"state": "closed", "state_reason": "completed"},
    "reopen": {"state": "open", "state_reason": "reopened"},
}


@dataclass
class Applier:
    client: Client
    repository: str
    labels: Sequence[str]
    writes: int = 0
    numbers: dict[str, int] = field(default_factory=dict)  # of the issues created, by the key of the block
    skipped: list[Write] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    refusal: GitHubError | None = None  # of one issue's text; the run goes on, and fails at its end
    _is_paused: bool = False  # a person changed the tracker during the run, so nothing more is sent

    def send_issues(self, writes: Sequence[Write], tracker: Issue | None) -> None:
        # Reading takes minutes, and a person may have closed the tracker since, to pause the bot.
        if writes and tracker and self._as_it_is_now(tracker) is None:
            self.skipped += writes
            self._is_paused = True
            return
        for write in writes:
            try:
                if write.issue is None:
                    self._create(write)
                elif not self._edit(write, write.issue):
                    self.skipped.append(write)
            except GitHubError as error:
                if error.status != 422:
                    raise
                self.skipped.append(write)
                self.refusal = error

    def send_tracker(self, tracker: TrackerChange, renderer: Renderer) -> None:
        if self._is_paused:
            return
        issue = tracker.issue and self._as_it_is_now(tracker.issue)
        if tracker.issue and issue is None:
            self._is_paused = tracker.name == "tracker"
            return
        try:  # Rendered again, for the new issues' numbers and for a box that was ticked a moment ago.
            write = renderer.tracker(tracker.name, self._as_created(tracker), issue)
        except (NoRoom, markers.UnreadableMarker):
            self.problems.append(f"Left for the next run: the {tracker.name} was edited while the bot ran.")
            return
        if issue is None:
            self._create(write)
        elif not is_unchanged(write):
            self._send("PATCH", f"/{issue.number}", {"body": markers.with_block(issue.body, write.block)})

    def _as_created(self, tracker: TrackerChange) -> TrackerState:
        """Give the new issues their numbers, and hold the findings whose issues could not be created."""
        numbers = {row.id: self.numbers.get(markers.finding_key(row.id)) for row in tracker.to_file}
        filed = (replace(row, number=row.number or numbers.get(row.id)) for row in tracker.state.filed)
        reason = "its issue could not be created; the run's log says why"
        held = (replace(row, reason=reason) for row in tracker.to_file if not numbers[row.id])
        return replace(
            tracker.state,
            filed=tuple(row for row in filed if row.number or row.status == "gone"),
            rows=(*held, *tracker.state.rows),
        )

    def _create(self, write: Write) -> None:
        logins = self.client.config.logins
        fields = {"title": write.title, "body": write.block, "labels": list(self.labels)}
        issue = to_issue(self._send("POST", "", fields), self.repository)
        if not is_listed(issue.author, logins):
            raise InputError(
                f"{issue.reference} was created as {issue.author}, so the run has stopped. "
                + how_to_list(issue.author, logins)
            )
        self.numbers[write.key] = issue.number
        if self.labels and not issue.labels and _NO_LABELS not in self.problems:
            self.problems.append(_NO_LABELS)

    def _edit(self, write: Write, listed: Issue) -> bool:
        if (issue := self._as_it_is_now(listed)) is None:
            return False
        body = markers.with_block(issue.body, write.block)
        if len(body) > MAX_BODY:
            self.problems.append(f"Left for the next run: issue {issue.number} has grown too long.")
            return False
        if write.comment and not issue.locked and not self._has_comment(issue, write.comment):
            self._send("POST", f"/{issue.number}/comments", {"body": write.comment})
        self._send("PATCH", f"/{issue.number}", {"body": body, **_STATE_FIELDS.get(write.action, {})})
        return True

    def _as_it_is_now(self, listed: Issue) -> Issue | None:
        """Read an issue again, since a person may have changed it after the listing."""
        with suppress(Gone, markers.UnreadableMarker):
            issue = to_issue(self.client.get(self._path(f"/{listed.number}")), self.repository)
            markers.around_block(issue.body)  # It raises if the edit damaged a marker.
            is_moved = issue.reference.lower() != listed.reference.lower()
            if not is_moved and (issue.state, issue.state_reason) == (listed.state, listed.state_reason):
                return issue
        self.problems.append(
            f"Left for the next run: a person changed issue {listed.number} while the bot ran."
        )
        return None

    def _has_comment(self, issue: Issue, comment: str) -> bool:
        posted = own_comments(self.client, self._path(f"/{issue.number}"))
        return markers.occasion_of(comment) in map(markers.occasion_of, posted)

    def _send(self, verb: str, tail: str, fields: Mapping[str, object]) -> dict[str, object]:
        reply = self.client.send(verb, self._path(tail), fields)
        self.writes += 1
        return reply

    def _path(self, tail: str) -> str:
        return f"/repos/{self.repository}/issues{tail}"
