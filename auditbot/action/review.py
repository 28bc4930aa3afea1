"""The step that reviews a pull request or a push. It runs their code, and so holds no token."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from auditbot.action import programs, workflow
from auditbot.action.workflow import Workspace
from auditbot.commands.checkouts import Repository, git
from auditbot.commands.compare import ComparisonFile
from auditbot.config import load_config
from auditbot.errors import AuditError, InputError
from auditbot.reading import read_json, read_text
from auditbot.records.base import Record
from auditbot.records.changes import ReviewFile
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.render.wording import headline, short_name
from auditbot.runs import folder

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_FAILED, _NOT_COMPARED = 1, 3  # statuses of `auditbot review`, and of this step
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
    extra = ["pytest"] if config.for_library(config.library).calls_from else []
    python = programs.make_environment(
        work.root / "environment", inputs.torch, inputs.kornia, extra, without_cuda=no_cuda
    )
    options = {"device": inputs.device, "budget": inputs.budget, "config": inputs.config}
    command = [*programs.auditbot(python, "review", out=work.run, **options), change.base]
    try:
        programs.run(command, failure="The review did not finish.", folder=inputs.kornia, fine=(0, _FAILED))
    except AuditError:
        # If there is a report, the review finished and only compared too little.
        if not (work.run / folder.REVIEW_TEXT).exists():
            raise
    if not (work.run / folder.REVIEW).exists():  # Python itself exits 1 too.
        raise AuditError(f"The review ended without a result. {_REMEDY}")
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
    failing = [finding for finding in findings if _fails(finding, fail_on)]
    broken = [
        _Remark(op, "Broken on every device", f"{op}: {text[:1000]}") for op, text in reviewed.broken.items()
    ]
    if reviewed.uncompared:
        names = ", ".join(reviewed.uncompared[:3])
        broken.append(_Remark("", "Not compared", f"No op was compared for {names}. The summary says why."))
    errors, warnings = (broken, []) if fail_on != "never" else ([], broken)
    _annotate("error", [*errors, *map(_remark_on, failing)], reviewed, change)
    _annotate(
        "warning", [*warnings, *(_remark_on(f) for f in findings if f not in failing)], reviewed, change
    )
    if failing or (errors and reviewed.broken):
        return _FAILED
    return _NOT_COMPARED if errors else 0


def _fails(finding: Finding, fail_on: str) -> bool:
    return fail_on == "any" or (
        fail_on == "error" and finding.merits_issue and not KINDS[finding.kind].is_speed
    )


class _Remark(NamedTuple):
    about: str  # a finding's id, or an op
    title: str
    text: str


def _remark_on(finding: Finding) -> _Remark:
    more = f" and {len(finding.subjects) - 1} more" if len(finding.subjects) > 1 else ""
    title = f"New {finding.kind} on {finding.device.upper()}{' (predicted)' if finding.predicted else ''}"
    blame = " It lies in torch itself." if finding.owner == "torch" else ""
    text = (
        f"{short_name(finding)}{more}: {headline(finding)[:1000]}\n"
        f"The job's summary has the reproducer of finding {finding.id}.{blame}"
    )
    return _Remark(finding.id, title, text)


def _annotate(level: str, remarks: Sequence[_Remark], reviewed: ReviewFile, change: ChangeToReview) -> None:
    for about, title, text in remarks[: workflow.MAX_ANNOTATIONS]:
        where = {}
        if place := reviewed.places.get(about):
            where = {"file": place.file, "line": str(change.line_on_github(place.file, place.line))}
        workflow.annotate(level, text, title=title, **where)
