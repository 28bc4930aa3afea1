"""`auditbot triage` as a function: findings and issues in; a plan, drafts and writes out."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from auditbot.commands.triage.proposal import Proposal, propose
from auditbot.commands.triage.request import TriageRequest, check_options, filing_repository
from auditbot.config import Config
from auditbot.errors import AuditError, InputError
from auditbot.github.access import check_login, check_repository
from auditbot.github.applier import Applier
from auditbot.github.client import Client
from auditbot.github.credentials import NO_TOKEN, find_credentials
from auditbot.github.issue_files import read_issues
from auditbot.github.reading import fetch_issues
from auditbot.records.findings import Finding
from auditbot.records.plan import Action, Plan, PlanFile
from auditbot.render.drafts import save_drafts
from auditbot.render.report.page import Triaged, write_report
from auditbot.render.selftest import rehearsed_templates
from auditbot.render.summary import describe_actions, print_decisions, print_diffs, print_findings
from auditbot.runs import folder, loading
from auditbot.runs.audit import Audit
from auditbot.runs.loading import merge_sweeps
from auditbot.terminal import note, say
from auditbot.triage.board import Known


@dataclass(frozen=True, kw_only=True)
class TriageResult:
    findings: tuple[Finding, ...]  # by rank
    plan: Plan
    counts: Counter[Action]  # what was done, or in a dry run what would be
    writes: int  # requests that changed something on GitHub
    tracker_url: str | None
    drafts: Path
    report: Path
    warnings: tuple[str, ...]


def run_triage(request: TriageRequest, config: Config, out: Path) -> TriageResult:
    """Whatever can be refused is refused first, since a sweep takes minutes."""
    check_options(request)
    repository = filing_repository(request, config)
    templates = rehearsed_templates(config.filing)
    credentials = None if request.issues else find_credentials()
    if not request.dry_run and credentials is None:
        raise InputError(f"Cannot file: {NO_TOKEN}. Or add --dry-run for drafts only.")
    audit = _given_audit(request, config)
    library = audit.library if audit else request.sweep.library or config.library
    upstream = config.for_library(library).repository
    known = Known()
    if request.issues:
        known.add(read_issues(request.issues, repository or upstream))
    folder.prepare(out)

    with ExitStack() as stack:
        client, web_url = None, None
        if credentials:
            client = Client(credentials, config.github)
            stack.callback(client.close)
            if not request.dry_run:
                check_login(client, config.github.logins)
            web_url = check_repository(client, repository) if repository else None
        audit = _with_findings_saved(audit, request, config, out)
        if client:
            known = fetch_issues(
                client, audit.findings, home=repository, upstream=upstream, config=config.github
            )
        elif not request.issues:
            known.give_up(audit.findings, "there is no token")
        proposal = propose(audit, known, templates, config, repository)
        _record(proposal, out, web_url, dry_run=request.dry_run)
        applier = None
        if client and repository and not request.dry_run:
            applier = Applier(client, repository, config)
            applier.apply(proposal.writes, proposal.trackers, proposal.renderer)

    result = _result(proposal, applier, web_url, out)
    _print_ending(result, dry_run=request.dry_run)
    return result


def _given_audit(request: TriageRequest, config: Config) -> Audit | None:
    if request.findings:
        return loading.read_findings_file(request.findings, config.library)
    return loading.read_runs(request.runs) if request.runs else None


def _with_findings_saved(audit: Audit | None, request: TriageRequest, config: Config, out: Path) -> Audit:
    if audit:
        sources = [request.findings] if request.findings else [run / folder.FINDINGS for run in request.runs]
        with folder.locked(out):
            if loading.save_findings(audit, sources, out):
                note(f"The run that was in {out} has moved to {out / folder.PREVIOUS}.")
        return audit
    from auditbot.commands.sweep import run_sweep  # Only a sweep needs the measuring half.

    sweep = run_sweep(request.sweep, config, out)
    note(f"To triage this sweep again without measuring, give --run {out} in place of the sweep options.")
    return Audit.from_sweep(merge_sweeps({out: sweep}))  # Merging notes the shards that are missing.


def _record(proposal: Proposal, out: Path, web_url: str | None, *, dry_run: bool) -> None:
    plan = proposal.plan
    plan_file = PlanFile(decisions=plan.decisions, halted=plan.halted, problems=plan.problems)
    folder.write_json(out / folder.PLAN, plan_file)
    save_drafts(proposal.drafts, out)
    triaged = Triaged(
        plan=plan, dry_run=dry_run, names=proposal.names, warnings=proposal.warnings, repository_url=web_url
    )
    write_report(proposal.renderer.audit, proposal.renderer.templates, out, triaged)
    if plan.broken:
        raise AuditError(f"{plan.halted} Nothing was sent; the findings are in {out}.")
    print_decisions(plan, proposal.names)
    if dry_run:
        print_diffs([*proposal.writes, *proposal.tracker_writes])


def _result(proposal: Proposal, applier: Applier | None, web_url: str | None, out: Path) -> TriageResult:
    plan = proposal.plan
    counts = Counter(decision.action for decision in plan.decisions)
    for write in applier.skipped if applier else ():
        counts.update({write.action: -1, "none": 1})
    tracker = plan.trackers[0].issue
    number = tracker.number if tracker else applier.numbers.get("tracker") if applier else None
    return TriageResult(
        findings=proposal.renderer.audit.findings,
        plan=plan,
        counts=+counts,
        writes=applier.writes if applier else 0,
        tracker_url=f"{web_url}/issues/{number}" if web_url and number else None,
        drafts=out / folder.DRAFTS,
        report=out / folder.REPORT,
        warnings=(*proposal.warnings, *(applier.problems if applier else ())),
    )


def _print_ending(result: TriageResult, *, dry_run: bool) -> None:
    for warning in result.warnings:
        note(warning)
    say(f"\nThe full report is {result.report}")
    print_findings(result.findings)
    actions = describe_actions(result.counts)
    if result.plan.halted and (actions or not dry_run):
        say(result.plan.halted)
    if dry_run:
        say(f"Dry run, so nothing was sent.{f' The plan: {actions}.' if actions else ''}")
    else:
        say(f"Writes to GitHub: {result.writes} ({actions or 'nothing to do'}).")
    if result.tracker_url:
        say(f"The tracker is {result.tracker_url}")
    say(f"The drafts are in {result.drafts}")
