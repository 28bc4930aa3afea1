"""The step that reviews a pull request. It runs that request's code, and so holds no token."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

from auditbot.action import runner
from auditbot.action.changes import ChangeToReview, this_change
from auditbot.action.installing import make_environment
from auditbot.action.programs import options, run_auditbot
from auditbot.action.runner import Workspace
from auditbot.commands.checkouts import Repository
from auditbot.commands.compare import ComparisonFile
from auditbot.config import load_config
from auditbot.errors import AuditError
from auditbot.reading import read_json, read_text
from auditbot.records.changes import ReviewFile
from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.render.wording import headline, short_name
from auditbot.runs import folder

_NEW_FINDING = 1  # the status of `auditbot review`, and of this step
_REMEDY = "Check the log of the review."


def review(work: Workspace) -> int:
    """Return the step's status."""
    inputs = work.inputs
    config = load_config(work.config)
    with chdir(inputs.kornia):
        change = this_change(Repository.here(config.library))
    device = inputs.device or config.device
    python = make_environment(
        work.root / "review-environment", inputs.torch, inputs.kornia, without_cuda=_needs_no_cuda(device)
    )
    restored = _digest(work.index)
    given = options(out=str(work.run), device=inputs.device, budget=inputs.budget, config=inputs.config)
    run_auditbot(
        python,
        ["review", change.base, *given],
        failure="The review did not finish.",
        folder=inputs.kornia,
        variables={"XDG_CACHE_HOME": str(work.cache)},
        fine=(0, _NEW_FINDING),
    )
    if not (work.run / "review.json").exists():  # Python itself exits 1 too.
        raise AuditError(f"The review ended without a result. {_REMEDY}")
    if (built := _digest(work.index)) != restored:
        runner.set_outputs({"index-digest": built})
    return publish_review(work.run, change, inputs.fail_on)


def _needs_no_cuda(device: str) -> bool:
    return device == "emulated-mps" or (device == "auto" and not shutil.which("nvidia-smi"))


def _digest(index: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, index.rglob("*"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def publish_review(out: Path, change: ChangeToReview, fail_on: str) -> int:
    reviewed = read_json(out / "review.json", ReviewFile, remedy=_REMEDY)
    compared = read_json(out / folder.COMPARISON, ComparisonFile, remedy=_REMEDY)
    findings = folder.read_findings(out / folder.FINDINGS)
    runner.set_outputs({"findings": len(findings), "new": len(findings), "fixed": len(compared.fixed)})
    runner.add_summary(read_text(out / "review.md", runner.MAX_SUMMARY_BYTES))
    if reviewed.left_out:
        runner.warn(
            f"The budget ran out, and left out {len(reviewed.left_out)} of the ops. Raise the budget."
        )
    failing = [finding for finding in findings if _fails(finding, fail_on)]
    _annotate("error", failing, reviewed, change)
    _annotate("warning", [finding for finding in findings if finding not in failing], reviewed, change)
    return _NEW_FINDING if failing else 0


def _fails(finding: Finding, fail_on: str) -> bool:
    return fail_on == "any" or (
        fail_on == "error" and finding.merits_issue and not KINDS[finding.kind].is_speed
    )


def _annotate(level: str, findings: Sequence[Finding], reviewed: ReviewFile, change: ChangeToReview) -> None:
    for finding in findings[: runner.MAX_ANNOTATIONS]:
        where = {}
        if place := reviewed.places.get(finding.id):
            where = {"file": place.file, "line": str(change.line_on_github(place.file, place.line))}
        more = f" and {len(finding.subjects) - 1} more" if len(finding.subjects) > 1 else ""
        title = f"New {finding.kind} on {finding.device.upper()}{' (predicted)' if finding.predicted else ''}"
        blame = " It lies in torch itself." if finding.owner == "torch" else ""
        text = (
            f"{short_name(finding)}{more}: {headline(finding)[:1000]}\n"
            f"The job's summary has the reproducer of finding {finding.id}.{blame}"
        )
        runner.annotate(level, text, title=title, **where)
