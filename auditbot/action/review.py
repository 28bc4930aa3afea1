"""The step that reviews a pull request or a push. It runs their code, and so holds no token."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from auditbot.action import programs, workflow
from auditbot.action.workflow import Workspace
from auditbot.commands.checkouts import Repository
from auditbot.commands.compare import ComparisonFile
from auditbot.config import load_config
from auditbot.errors import AuditError, InputError
from auditbot.git import git
from auditbot.reading import read_json, read_text
from auditbot.records.base import Record
from auditbot.records.changes import ReviewFile
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.render.wording import headline, short_name
from auditbot.runs import folder

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_FAILED, _NOT_COMPARED = 1, 3  # this step's statuses, as those of `auditbot review`
_REMEDY = "Check the log of the review."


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
    is_a_fetched_push = not request and repository.find(event.before)
    if is_a_fetched_push and git(repository.top, "merge-base", event.before, "HEAD"):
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
    return read_json(workflow.path_in("GITHUB_EVENT_PATH"), _Event, remedy="Run the job again.")


def _parents(top: Path) -> list[str]:
    """Read the commit itself, since a shallow clone hides the parents from `git log`."""
    header = (git(top, "cat-file", "commit", "HEAD") or "").partition("\n\n")[0]
    return re.findall(r"^parent (\w+)$", header, re.MULTILINE)


def review(work: Workspace) -> int:
    """Return the step's status."""
    inputs, config = work.inputs, load_config(work.config)
    programs.set_variables()
    with chdir(inputs.kornia):
        change = this_change(Repository.here(config.library))
    device = inputs.device or config.device
    no_cuda = device == "emulated-mps" or (device == "auto" and not shutil.which("nvidia-smi"))
    extra = ["pytest"] if config.audited.calls_from else []
    python = programs.make_environment(
        work.root / "environment", inputs.torch, inputs.kornia, extra, without_cuda=no_cuda
    )
    options = {"device": inputs.device, "budget": inputs.budget, "config": inputs.config}
    command = [*programs.auditbot(python, "review", out=work.run, **options), change.base]
    try:
        programs.run(command, failure="The review did not finish.", folder=inputs.kornia)
    except AuditError:
        # If there is a report, the review finished, and its status is only a verdict.
        if not (work.run / folder.REVIEW_TEXT).exists():
            raise
    return publish_review(work.run, change, inputs.fail_on)


def publish_review(out: Path, change: ChangeToReview, fail_on: str) -> int:
    reviewed = read_json(out / folder.REVIEW, ReviewFile, remedy=_REMEDY)
    compared = read_json(out / folder.COMPARISON, ComparisonFile, remedy=_REMEDY)
    findings = folder.read_findings(out / folder.FINDINGS)
    workflow.set_outputs({"findings": len(findings), "new": len(findings), "fixed": len(compared.fixed)})
    workflow.add_summary(read_text(out / folder.REVIEW_TEXT, workflow.MAX_SUMMARY_BYTES))
    if reviewed.left_out:
        workflow.warn(
            f"The budget ran out, and left out {len(reviewed.left_out)} of the ops. Raise the budget."
        )
    remarks = list(_remarks(reviewed, findings, fail_on))
    errors = [remark for remark in remarks if remark.status and fail_on != "never"]
    for level, chosen in (("error", errors), ("warning", [each for each in remarks if each not in errors])):
        for about, title, text, _ in chosen[: workflow.MAX_ANNOTATIONS]:
            where = {}
            if place := reviewed.places.get(about):
                where = {"file": place.file, "line": str(change.line_on_github(place.file, place.line))}
            workflow.annotate(level, text, title=title, **where)
    return min((remark.status for remark in errors), default=0)  # A failure outranks what was not compared.


class _Remark(NamedTuple):
    about: str  # a finding's id, or an op
    title: str
    text: str
    status: int  # that it gives the step; 0 for a warning


def _remarks(reviewed: ReviewFile, findings: Sequence[Finding], fail_on: str) -> Iterator[_Remark]:
    for op, error in reviewed.broken.items():
        yield _Remark(op, "Broken on every device", f"{op}: {error[:1000]}", _FAILED)
    if reviewed.uncompared:
        text = f"No op was compared for {', '.join(reviewed.uncompared[:3])}. The summary says why."
        yield _Remark("", "Not compared", text, _NOT_COMPARED)
    for finding in findings:
        more = f" and {len(finding.subjects) - 1} more" if len(finding.subjects) > 1 else ""
        title = f"New {finding.kind} on {finding.device.upper()}{' (predicted)' if finding.predicted else ''}"
        blame = " It lies in torch itself." if finding.owner == "torch" else ""
        text = (
            f"{short_name(finding)}{more}: {headline(finding)[:1000]}\n"
            f"The job's summary has the reproducer of finding {finding.id}.{blame}"
        )
        fails = fail_on == "any" or (finding.merits_issue and not KINDS[finding.kind].is_speed)
        yield _Remark(finding.id, title, text, _FAILED if fails else 0)
