"""The run folders that a job has or downloads, and what it tells of them: outputs and a summary."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from auditbot.action import runner
from auditbot.action.runner import REPLAY
from auditbot.commands.compare import Comparison
from auditbot.commands.triage import TriageResult
from auditbot.errors import InputError
from auditbot.records.runs import Sweep
from auditbot.render.templates import Templates
from auditbot.runs import folder

_PLAIN_URL = re.compile(r"https?://[\w.:/%-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class JobResults:
    sweep: Sweep
    comparison: Comparison | None = None
    triage: TriageResult | None = None
    dry_run: bool = False
    notes: tuple[str, ...] = ()


def publish(results: JobResults, templates: Templates) -> None:
    runner.set_outputs(_outputs(results))
    runner.add_summary(render_summary(results, templates))
    warnings = [*results.notes, *results.sweep.run.notes]
    if triage := results.triage:
        halted = [triage.plan.halted] if triage.plan.halted and not results.dry_run else []
        warnings = [*halted, *triage.warnings, *warnings]
    for warning in list(dict.fromkeys(warnings))[: runner.MAX_ANNOTATIONS]:
        runner.warn(warning)


def _outputs(results: JobResults) -> dict[str, object]:
    outputs: dict[str, object] = {"findings": len(results.sweep.findings)}
    if comparison := results.comparison:
        outputs |= {"new": len(comparison.new), "fixed": len(comparison.fixed)}
    if triage := results.triage:
        outputs |= {
            "created": 0 if results.dry_run else triage.counts["create"],
            "closed": 0 if results.dry_run else triage.counts["close"],
            "tracker-url": triage.tracker_url or "",
        }
    return outputs


def render_summary(results: JobResults, templates: Templates) -> str:
    triage = results.triage
    url = triage.tracker_url if triage else None
    return templates.render_within(
        "job-summary",
        runner.MAX_SUMMARY_BYTES,
        results=results,
        comparison=results.comparison,
        decisions={decision.finding: decision for decision in triage.plan.decisions} if triage else {},
        tracker_url=Markup(url) if url and _PLAIN_URL.fullmatch(url) else None,
    )


def downloaded_runs(downloads: Path, pattern: str) -> list[Path]:
    if link := next((path for path in downloads.rglob("*") if path.is_symlink()), None):
        raise InputError(f"{link} is a link, which no sweep writes. Check the runner, and sweep again.")
    # The only artifact is unpacked in place; each of several gets a folder.
    if any(path.is_file() for path in downloads.glob("*")):
        return [downloads]
    if runs := sorted(downloads.glob("*")):
        return runs
    raise InputError(
        f"This workflow run has no artifact {pattern}. Make this job need a job with mode sweep and the "
        "same artifact input, and check that job's log."
    )


def with_replays(runs: list[Path]) -> list[Path]:
    """Return the runs, and the finished replays inside them."""
    return [*runs, *split_finished(run / REPLAY for run in runs)[0]]


def split_finished(runs: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the finished runs, and those that were cut short. A damaged one is refused."""
    finished: list[Path] = []
    cut_short: list[Path] = []
    for path in runs:
        # These are the first things that a sweep and a replay write.
        first_files = {folder.JOURNAL, folder.PARTIAL_RECORDING, folder.KNOWN_CALLS}
        never_began = {child.name for child in path.glob("*")} <= first_files
        (cut_short if never_began or folder.read_run(path).finished is None else finished).append(path)
    return finished, cut_short
