"""What a job tells: its outputs, and its summary."""

import re
from dataclasses import dataclass

from markupsafe import Markup

from auditbot.action import runner
from auditbot.compare.comparison import Comparison
from auditbot.compare.text import render_within
from auditbot.filing.command import TriageResult
from auditbot.records.folder import Sweep
from auditbot.render.templates import Templates

_PLAIN_URL = re.compile(r"https?://[\w.:/%-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Results:
    sweep: Sweep
    comparison: Comparison | None = None
    triage: TriageResult | None = None
    dry_run: bool = False
    notes: tuple[str, ...] = ()


def publish(results: Results, templates: Templates) -> None:
    runner.set_outputs(_outputs(results))
    runner.add_summary(render_summary(results, templates))


def _outputs(results: Results) -> dict[str, object]:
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


def render_summary(results: Results, templates: Templates) -> str:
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
