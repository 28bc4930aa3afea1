"""The change that a workflow run is about: what to compare it with, and where GitHub shows its lines."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from auditbot.action.runner import path_in
from auditbot.commands.checkouts import Repository, git
from auditbot.errors import InputError
from auditbot.reading import read_json
from auditbot.records.base import Record

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class _Commit(Record):
    sha: str = ""


class _PullRequest(Record):
    base: _Commit = _Commit()
    head: _Commit = _Commit()


class _Event(Record):
    pull_request: _PullRequest | None = None
    before: str = ""  # of a push


@dataclass(frozen=True)
class ChangeToReview:
    repository: Repository
    base: str
    # The pull request's own last commit, if what is checked out is GitHub's merge of it.
    merged_head: str | None = None

    def line_on_github(self, file: str, line: int) -> int:
        """GitHub shows the pull request's own files, whose lines the base branch has not moved."""
        if not self.merged_head:
            return line
        how = ("--literal-pathspecs", "diff-tree", "--patch", "--unified=0")
        return moved_line(line, git(self.repository.top, *how, "HEAD", self.merged_head, "--", file) or "")


def moved_line(line: int, diff: str) -> int:
    """Follow a line through a diff with no context. One that is gone goes to where it was."""
    shift = 0
    for hunk in _HUNK.finditer(diff):
        old, old_count, new, new_count = (int(number or 1) for number in hunk.groups())
        first = old if old_count else old + 1  # An insertion names the line before it.
        if line < first:
            break
        if line < first + old_count:
            return max(new, 1)
        shift += new_count - old_count
    return line + shift


def this_change(repository: Repository) -> ChangeToReview:
    event = _event()
    parents = _parents(repository.top)
    request = event.pull_request
    if request and parents[1:] != [request.head.sha]:
        # The workflow checked out the branch itself, so its history must reach to the base.
        return ChangeToReview(repository, repository.merge_base(request.base.sha, "HEAD"))
    if (
        not request
        and repository.find(event.before)
        and git(repository.top, "merge-base", event.before, "HEAD")
    ):
        return ChangeToReview(repository, event.before)
    if not parents:
        raise InputError(
            "This is the first commit, so there is nothing to compare it with. Review a later one."
        )
    if not repository.find(parents[0]):
        raise InputError(
            "This clone is shallow, and lacks the commit to compare with. "
            "Give actions/checkout `fetch-depth: 2`."
        )
    # For a merge, its first parent: the event's base can be older, and would blame others' commits.
    return ChangeToReview(repository, parents[0], parents[1] if request else None)


def _event() -> _Event:
    if not os.environ.get("GITHUB_EVENT_PATH"):
        return _Event()
    return read_json(path_in("GITHUB_EVENT_PATH"), _Event, remedy="Run the job again.")


def _parents(top: Path) -> list[str]:
    """Read the commit itself, since a shallow clone hides the parents from `git log`."""
    header = (git(top, "cat-file", "commit", "HEAD") or "").partition("\n\n")[0]
    return re.findall(r"^parent (\w+)$", header, re.MULTILINE)
