"""What a job tells: its outputs, and its summary."""

import re
from dataclasses import dataclass

from markupsafe import Markup

from auditbot.action import runner
from auditbot.commands.triage.command import TriageResult
from auditbot.records.runs import Sweep
from auditbot.render.comparison import render_within
from auditbot.render.templates import Templates
from auditbot.runs.comparison import Comparison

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
    return render_within(
        runner.MAX_SUMMARY_BYTES,
        templates,
        "job-summary",
        results=results,
        comparison=results.comparison,
        decisions={decision.finding: decision for decision in triage.plan.decisions} if triage else {},
        tracker_url=Markup(url) if url and _PLAIN_URL.fullmatch(url) else None,
    )
