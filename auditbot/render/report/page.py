"""Puts the page together, and writes it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from auditbot.records.findings import Finding
from auditbot.records.kinds import KINDS
from auditbot.records.plan import Action, Decision, Plan
from auditbot.render import wording
from auditbot.render.report.charts import growth_chart, time_chart
from auditbot.render.report.ops import STATUSES, op_rows
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.audit import Audit
from auditbot.runs.ranking import busiest
from auditbot.runs.settings_table import settings_table


@dataclass(frozen=True, kw_only=True)
class Triaged:
    """What triage adds to the report of a sweep."""

    plan: Plan
    dry_run: bool
    names: Mapping[str, str]  # of findings, by id; also of those that only an issue still holds
    warnings: Sequence[str] = ()
    repository_url: str | None = None  # of the one that is filed in

    @property
    def server(self) -> str:
        return self.repository_url.rsplit("/", 2)[0] if self.repository_url else "https://github.com"


@dataclass(frozen=True, kw_only=True)
class Entry:
    place: int  # in the ranking, from 1
    finding: Finding
    name: str
    function: str | None
    headline: str
    needs_default_device: bool
    busiest: tuple[str, int] | None
    check_command: str | None
    decision: Decision | None


def write_report(audit: Audit, templates: Templates, out: Path, triaged: Triaged | None = None) -> Path:
    folder.write_text(out / folder.REPORT, render_report(audit, templates, triaged))
    return out / folder.REPORT


def render_report(audit: Audit, templates: Templates, triaged: Triaged | None = None) -> str:
    run = audit.run
    decisions = triaged.plan.decisions if triaged else ()
    groups = _groups(audit, decisions)
    counts = Counter(decision.action for decision in decisions)
    places = {finding.id: place for place, finding in enumerate(audit.findings, 1)}
    rows = op_rows(audit.sweep, audit.findings) if audit.sweep else []
    floor_s = run.launch_cost.with_sync if run and run.launch_cost and run.launch_cost.with_sync > 0 else None
    return templates.render_page(
        "report",
        library=audit.library,
        predicted=audit.predicted,
        run=run,
        triaged=triaged,
        notes=list(dict.fromkeys([*(run.notes if run else ()), *(triaged.warnings if triaged else ())])),
        groups=groups,
        affected={name: {op for e in group for op in e.finding.subjects} for name, group in groups.items()},
        places=places,
        actions=[(action, counts[action]) for action in get_args(Action) if counts[action]],
        absent=[decision for decision in decisions if decision.finding not in places],
        rows=rows,
        settings=settings_table(audit.sweep) if audit.sweep else {},
        row_numbers={row.name: number for number, row in enumerate(rows, 1)},
        statuses=STATUSES,
        floor_s=floor_s,
        times=time_chart(rows, floor_s),
        growth=growth_chart(rows),
    )


def _groups(audit: Audit, decisions: Sequence[Decision]) -> dict[str, list[Entry]]:
    by_finding = {decision.finding: decision for decision in decisions}
    groups: dict[str, list[Entry]] = defaultdict(list)
    for place, finding in enumerate(audit.findings, 1):
        entry = Entry(
            place=place,
            finding=finding,
            name=wording.short_name(finding),
            function=wording.function_name(finding),
            headline=wording.headline(finding),
            needs_default_device=wording.needs_default_device(finding),
            busiest=busiest(finding),
            check_command=wording.check_command(finding, audit.run.environment if audit.run else None),
            decision=by_finding.get(finding.id),
        )
        groups[_group(finding)].append(entry)
    return groups


def _group(finding: Finding) -> str:
    if finding.tracker_only:
        return "noted"
    if finding.owner == "torch":
        return "torch"
    if finding.settings:
        return "settings"
    return "slow" if KINDS[finding.kind].is_speed else "broken"
