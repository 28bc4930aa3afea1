"""`auditbot triage`: findings and issues in; a plan, drafts and writes out."""

import dataclasses
import difflib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.config.loading import SweepRequest
from auditbot.errors import AuditError, InputError
from auditbot.github.applier import Applier
from auditbot.github.client import NO_TOKEN, Client, check_login, check_repository, find_token
from auditbot.github.issues import fetch_issues, read_issues, release_date, search_torch
from auditbot.records.issues import Action, Issue, Match, Plan, PlanFile, Write
from auditbot.records.state import IssueState
from auditbot.render.issues import NoRoom, Renderer, is_unchanged, render_drafts
from auditbot.render.report import Triaged, write_report
from auditbot.render.selftest import rehearsed_templates
from auditbot.render.templates import Templates
from auditbot.render.wording import one_line, print_findings, short_name
from auditbot.runs import folder
from auditbot.runs.audit import Audit, merge_sweeps, read_findings_file, read_merged
from auditbot.terminal import note, say
from auditbot.triage import markers
from auditbot.triage.board import TRACKER_NAMES, Known, Situation, read_board
from auditbot.triage.matcher import Matcher
from auditbot.triage.planner import plan

_NEVER_WRITTEN = "pytorch/pytorch"
_NAMED = 3  # of the findings that share a line


@dataclass(frozen=True, kw_only=True)
class TriageRequest:
    dry_run: bool = False
    sweep: SweepRequest = field(default_factory=SweepRequest)
    runs: tuple[Path, ...] = ()
    findings: Path | None = None
    repository: str | None = None  # GITHUB_REPOSITORY by default
    issues: Path | None = None


def _check_options(request: TriageRequest) -> None:
    if request.runs and request.findings:
        raise InputError("--run and --findings are two sources of findings. Give one of them.")
    if (request.runs or request.findings) and request.sweep != SweepRequest():
        raise InputError(
            "With --run or --findings nothing is swept, so --device, --library, --select, --setting, "
            "--timeout, --budget, --shard and --resume do not apply. Leave them out."
        )
    if request.issues and not request.dry_run:
        raise InputError("--issues stands in for GitHub in a dry run. Add --dry-run, or leave it out.")


def filing_repository(request: TriageRequest, config: Config) -> str | None:
    given = request.repository is not None
    name = (request.repository if given else os.environ.get("GITHUB_REPOSITORY")) or ""
    if not name and not given:
        if request.dry_run:
            return None
        raise InputError(
            "There is nowhere to file. Give --repo OWNER/NAME, or add --dry-run for drafts only."
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*/(?!\.\.?$)[\w.-]+", name, re.ASCII):
        source = "--repo" if given else "GITHUB_REPOSITORY"
        raise InputError(f"{source} is {name!r:.100}, which is no repository. Write it as OWNER/NAME.")
    if name.lower() in (_NEVER_WRITTEN, config.github.torch_repository.lower()):
        raise InputError(f"The bot never writes to {name}, which refuses that. Give --repo one of your own.")
    return name


def _workflow_run_url() -> str | None:
    """Return the address of the workflow run, if this is one. It is safe in a Markdown link."""
    server, repository, run = (
        os.environ.get(f"GITHUB_{n}", "") for n in ("SERVER_URL", "REPOSITORY", "RUN_ID")
    )
    url = f"{server}/{repository}/actions/runs/{run}"
    return url if re.fullmatch(r"https?://[\w.:/-]+/\d+", url, re.ASCII) else None


@dataclass(frozen=True, kw_only=True)
class Proposal(Triaged):
    """A plan, with the text that it would send."""

    renderer: Renderer
    matches: dict[str, Match]
    writes: list[Write]
    tracker_writes: dict[str, Write]  # by name, for those that change; they lack the new issues' numbers


def propose(
    audit: Audit,
    known: Known,
    templates: Templates,
    config: Config,
    repository: str | None,
    settled: Mapping[str, Match] | None = None,
) -> Proposal:
    """`settled` has the matches that are given, by finding id. The other findings are matched here."""
    renderer = Renderer(templates, config.filing, audit, repository)
    board = read_board(
        known,
        repository=repository,
        logins=config.github.logins,
        tracker_titles={renderer.tracker_title(name): name for name in TRACKER_NAMES},
    )
    matcher, settled = Matcher(board.others, config, audit.library), settled or {}
    matches = {f.id: settled.get(f.id) or known.match(f, matcher) for f in audit.findings}
    decided = plan(Situation(audit, board, matches, renderer.title, config.filing))

    names = {filed.state.id: _name(filed.state) for filed in board.filed}
    names |= {finding.id: f"{finding.kind} {short_name(finding)}" for finding in audit.findings}
    warnings = [*known.warnings, *decided.problems, *audit.notes]
    if audit.run and audit.run.options.shard:
        warnings += audit.run.notes
    writes, too_long, tracker_writes = [], {}, {}
    for change in decided.changes:
        try:
            writes.append(renderer.write(change, matches))
        except NoRoom as problem:
            too_long[change.state.id] = str(problem)
    for tracker in (tracker for tracker in decided.trackers if tracker.send):
        try:
            tracker_writes[tracker.name] = renderer.tracker(tracker.name, tracker.state, tracker.issue)
        except NoRoom as problem:
            warnings.append(str(problem))
    decisions = (
        replace(decision, action="none", reason=why) if (why := too_long.get(decision.finding)) else decision
        for decision in decided.decisions
    )
    return Proposal(
        renderer=renderer,
        plan=replace(decided, decisions=tuple(decisions)),
        matches=matches,
        names=names,
        warnings=[*warnings, *too_long.values()],
        writes=writes,
        tracker_writes={name: write for name, write in tracker_writes.items() if not is_unchanged(write)},
    )


def _name(state: IssueState) -> str:
    op = min(sorted(state.subjects), key=len, default=state.id)
    return f"{state.kind} {op.rpartition('.')[2]}"


@dataclass(frozen=True, kw_only=True)
class TriageResult:
    plan: Plan
    counts: Counter[Action]  # what was done, or in a dry run what would be
    writes: int  # requests that changed something on GitHub
    tracker_url: str | None
    report: Path
    warnings: tuple[str, ...]


def run_triage(request: TriageRequest, config: Config, out: Path) -> TriageResult:
    """Whatever can be refused is refused first, since a sweep takes minutes."""
    _check_options(request)
    repository = filing_repository(request, config)
    templates = rehearsed_templates(config.filing)
    token = "" if request.issues else find_token()
    client = Client(token, config.github) if token else None
    if not request.dry_run and client is None:
        raise InputError(f"Cannot file: {NO_TOKEN}. Or add --dry-run for drafts only.")
    audit = Audit.from_sweep(read_merged(request.runs)) if request.runs else None
    if request.findings:
        audit = read_findings_file(request.findings, config.library)
    library = audit.library if audit else request.sweep.library or config.library
    upstream = config.for_library(library).repository
    known = Known()
    if request.issues:
        known.add(read_issues(request.issues, repository or upstream))
    folder.prepare(out, folder.OF_TRIAGE)

    applier = None
    if client and repository and not request.dry_run:
        check_login(client)
        applier = Applier(client, repository, config.filing.labels)
    web_url = check_repository(client, repository) if client and repository else None
    audit = _with_findings_saved(audit, request, config, out).accepting(config.accepted)
    audit = dataclasses.replace(audit, url=_workflow_run_url())
    if client:
        known = fetch_issues(client, audit.findings, repository, upstream)
        # The findings in a release get the date of its tag. Those in a checkout have its commit's.
        if audit.run and upstream and not all(finding.audited for finding in audit.findings):
            audit = audit.dated(release_date(client, upstream, audit.run.environment.library_version, known))
    elif not request.issues:
        known.give_up(audit.findings, "there is no token")

    def decide(settled: Mapping[str, Match]) -> Proposal:
        proposal = propose(audit, known, templates, config, repository, settled)
        proposal = dataclasses.replace(proposal, dry_run=request.dry_run, repository_url=web_url)
        _save(proposal, out)
        return proposal

    proposal = _library_then_torch(decide, audit, known, client, applier)
    result = _result(proposal, applier, out)
    _print(proposal, result, out)
    if applier and applier.refusal:
        raise applier.refusal
    return result


def _library_then_torch(
    decide: Callable[[Mapping[str, Match]], Proposal],
    audit: Audit,
    known: Known,
    client: Client | None,
    applier: Applier | None,
) -> Proposal:
    """GitHub may hold a search up for minutes, so the library's issues are written before the first."""
    to_search = [finding for finding in audit.findings if client and finding.owner == "torch"]
    waiting = {finding.id: Match("unchecked", (), "not searched yet") for finding in to_search}
    proposal = decide(waiting)
    tracker, torch_tracker = proposal.plan.trackers
    if applier:
        applier.send_issues(proposal.writes, tracker.issue if tracker.send else None)
        if tracker.name in proposal.tracker_writes:
            applier.send_tracker(tracker, proposal.renderer)
    if client and to_search:
        search_torch(client, to_search, torch_tracker.state.rows, known)
        proposal = decide({key: match for key, match in proposal.matches.items() if key not in waiting})
    if applier and torch_tracker.name in proposal.tracker_writes:
        applier.send_tracker(proposal.plan.trackers[1], proposal.renderer)
    return proposal


def _save_given(audit: Audit, request: TriageRequest, out: Path) -> None:
    """Write findings.json, unless it is the one source."""
    sources = [request.findings] if request.findings else [run / folder.FINDINGS for run in request.runs]
    given = {source.parent.resolve() / source.name for source in sources}
    target, previous = out.resolve() / folder.FINDINGS, out / folder.PREVIOUS
    if given == {target}:
        return
    folder.require_own(out / folder.FINDINGS)
    # Another run must move away, or these findings would later be read as its own.
    if target not in given and folder.is_own(out / folder.RUN):
        if any(source.is_relative_to(previous.resolve()) for source in given):
            raise InputError(
                f"{out} holds another run, which cannot move to {previous}. Choose another --out."
            )
        folder.set_aside(out)
        note(f"The run that was in {out} has moved to {previous}.")
    folder.write_findings(out, audit.findings)


def _with_findings_saved(given: Audit | None, request: TriageRequest, config: Config, out: Path) -> Audit:
    if given:
        with folder.locked(out):
            _save_given(given, request, out)
        return given
    from auditbot.commands.sweep import run_sweep  # Only a sweep needs the measuring half.

    sweep = run_sweep(request.sweep, config, out)
    note(f"To triage this sweep again without measuring, give --run {out} in place of the sweep options.")
    return Audit.from_sweep(merge_sweeps({out: sweep}))  # Merging notes the shards that are missing.


def _save(proposal: Proposal, out: Path) -> None:
    plan, audit = proposal.plan, proposal.renderer.audit
    if audit.sweep and any(finding.audited for finding in audit.findings):
        folder.write_findings(out, audit.findings)  # again, with their dates
    plan_file = PlanFile(decisions=plan.decisions, halted=plan.halted, problems=plan.problems)
    folder.write_json(out / folder.PLAN, plan_file)
    folder.write_files(out / folder.DRAFTS, render_drafts(proposal.renderer, plan, proposal.matches))
    write_report(audit, proposal.renderer.templates, out, proposal)
    if plan.broken:
        raise AuditError(f"{plan.halted} Nothing was sent; the findings are in {out}.")


def _result(proposal: Proposal, applier: Applier | None, out: Path) -> TriageResult:
    plan, web_url = proposal.plan, proposal.repository_url
    counts = Counter(decision.action for decision in plan.decisions)
    for write in applier.skipped if applier else ():
        counts.update({write.action: -1, "none": 1})
    tracker = plan.trackers[0].issue
    number = tracker.number if tracker else applier.numbers.get("tracker") if applier else None
    return TriageResult(
        plan=plan,
        counts=+counts,
        writes=applier.writes if applier else 0,
        tracker_url=f"{web_url}/issues/{number}" if web_url and number else None,
        report=out / folder.REPORT,
        warnings=(*proposal.warnings, *(applier.problems if applier else ())),
    )


def _print(proposal: Proposal, result: TriageResult, out: Path) -> None:
    _print_decisions(proposal)
    for write in (*proposal.writes, *proposal.tracker_writes.values()):
        if proposal.dry_run and write.issue:
            _print_diff(write.issue, write)
    for warning in result.warnings:
        note(warning)
    say(f"\nThe full report is {result.report}")
    print_findings(proposal.renderer.audit.findings)
    actions = ", ".join(f"{count} {action}" for action, count in result.counts.most_common())
    if result.plan.halted and (actions or not proposal.dry_run):
        say(result.plan.halted)
    if proposal.dry_run:
        say(f"Dry run, so nothing was sent.{f' The plan: {actions}.' if actions else ''}")
    else:
        say(f"Writes to GitHub: {result.writes} ({actions or 'nothing to do'}).")
    if result.tracker_url:
        say(f"The tracker is {result.tracker_url}")
    say(f"The drafts are in {out / folder.DRAFTS}")


def _print_decisions(proposal: Proposal) -> None:
    """Findings that are only listed, for the same reason, share a line."""
    listed: dict[str, list[str]] = defaultdict(list)
    for decision in proposal.plan.decisions:
        issues = f" [{', '.join(decision.issues)}]" if decision.issues else ""
        name = proposal.names.get(decision.finding, decision.finding)
        if decision.action == "list" and not issues:
            listed[decision.reason].append(name)
        else:
            say(one_line(f"{decision.action:<6} {name}{issues}: {decision.reason}"))
    for reason, names in listed.items():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        say(one_line(f"list   {', '.join(names[:_NAMED])}{more}: {reason}"))


def _print_diff(issue: Issue, write: Write) -> None:
    name = issue.reference
    old, new = (markers.visible_text(text).splitlines() for text in (issue.body, write.block))
    lines = difflib.unified_diff(old, new, name, f"{name} (planned)", lineterm="")
    say("\n".join(lines) or f"{name}: only its hidden state changes.")
    if write.comment:
        say(f"A comment on {name}:\n{write.comment.rpartition('<!--')[0].strip()}")
