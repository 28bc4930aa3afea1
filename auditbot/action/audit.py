"""The steps of an audit: poll for a nightly, sweep and bisect what is new, and file.

Sweeping runs the library's code, and holds no token. Filing and polling hold one, and have no torch.
"""

import dataclasses
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

from markupsafe import Markup
from msgspec.structs import replace

from auditbot.action import programs, workflow
from auditbot.action.workflow import Inputs, Workspace, is_nightly
from auditbot.commands.bisect import bisect_finding
from auditbot.commands.bisect.histories import CommitEnds, Ends, TorchEnds
from auditbot.commands.compare import RunComparison, compare_folders, compare_sweeps
from auditbot.commands.triage import TriageRequest, TriageResult, run_triage
from auditbot.config import Config, load_config
from auditbot.engine.known_calls import KnownCalls
from auditbot.errors import AuditError, InputError
from auditbot.github.client import NO_TOKEN, Client, check_repository, find_token
from auditbot.github.issues import fetch_issues
from auditbot.github.torch_builds import APPLE_SILICON, list_nightlies
from auditbot.reading import read_json
from auditbot.records.base import digest
from auditbot.records.changes import Bisection
from auditbot.records.findings import Bisected, Finding
from auditbot.records.kinds import KINDS
from auditbot.records.runs import Sweep
from auditbot.render.selftest import rehearsed_templates
from auditbot.render.templates import Templates, code
from auditbot.render.wording import short_name
from auditbot.runs import folder
from auditbot.runs.audit import read_merged
from auditbot.runs.order import VIRTUAL, lane_name, version
from auditbot.triage.board import Tracker, read_board

_REPLAY = "replay"  # In a run folder, the replay that is filed with it.
_PLAIN_URL = re.compile(r"https?://[\w.:/%-]+", re.ASCII)


def poll(work: Workspace) -> None:
    config = load_config(work.config)
    nightlies = list_nightlies(APPLE_SILICON)
    if not nightlies:
        raise AuditError("The index lists no nightly of torch for Apple silicon. Try again later.")
    newest = nightlies[-1]
    tracker = _tracker(work.inputs.repository, config)
    names = (
        lane_name(config.library, kind + (work.inputs.device or "mps"), newest) for kind in ("", VIRTUAL)
    )
    swept = next(filter(None, map(tracker.state.lanes.get, names)), None)
    if tracker.is_closed or not tracker.readable:
        due, why = "", "but the tracker is closed or cannot be read, so no sweep could be recorded"
    elif swept and version(swept.stamp.torch_version) >= version(newest):
        due, why = "", "and it has been swept"
    else:
        due, why = newest, "and it has not been swept"
    workflow.set_outputs({"nightly": due})
    workflow.add_summary(f"The newest nightly is torch {code(newest)}, {why}.")


def _tracker(repository: str, config: Config) -> Tracker:
    if not (token := find_token()):
        raise InputError(f"Cannot read the tracker: {NO_TOKEN}.")
    client, logins = Client(token, config.github), config.github.logins
    check_repository(client, repository)
    known = fetch_issues(client, (), repository, None)
    return read_board(known, repository=repository, logins=logins, tracker_titles={}).tracker("tracker")


def sweep(work: Workspace) -> None:
    inputs, config = work.inputs, load_config(work.config)
    templates = rehearsed_templates(config.filing)
    if inputs.has_checkout and not inputs.config:
        _require_library_in(Path(inputs.kornia), config.library)
    programs.set_variables()
    torch_by_run = {work.run: inputs.torch}
    if inputs.baseline_torch:
        torch_by_run[work.run / folder.BASELINE] = inputs.baseline_torch
    # Of several shards, the first one replays.
    replays = inputs.replay and int(inputs.shard.partition("/")[0] or 1) == 1
    extra = ["pytest"] if replays or config.audited.calls_from else []
    is_emulated = (inputs.device or config.device) == "emulated-mps"
    # Every install comes first, so that a bad one does not cost a sweep.
    pythons = {
        out: programs.make_environment(
            work.root / f"{out.name}-environment", torch, inputs.kornia, extra, without_cuda=is_emulated
        )
        for out, torch in torch_by_run.items()
    }
    # The baseline comes first: it shows whether a library that does not import did so before.
    for out, python in reversed(pythons.items()):
        options = {"device": inputs.device, "budget": inputs.budget, "shard": inputs.shard}
        command = programs.auditbot(python, "sweep", out=out, config=inputs.config, **options)
        command += [f"--select={pattern}" for pattern in inputs.select]
        with known_calls_in(out, inputs):
            programs.run(command, failure=f"The sweep with torch {torch_by_run[out]} did not finish.")
    if replays:
        _replay(pythons[work.run], inputs, work.run / _REPLAY)
    add_causes(work, pythons[work.run], config)
    if inputs.mode == "sweep":  # Otherwise the filing step tells all.
        _publish(_results([work.run], [], work, config), templates)


def _require_library_in(checkout: Path, library: str) -> None:
    """The default library is always installed, so its findings would be filed in another project."""
    if not any(path for place in (checkout, checkout / "src") for path in place.glob(f"{library}*")):
        raise InputError(f"{checkout} holds no {library}. Give both jobs a config with `library: NAME`.")


def _replay(python: Path, inputs: Inputs, out: Path) -> None:
    command = programs.auditbot(python, "replay", out=out, device=inputs.device, config=inputs.config)
    command += ["--", *inputs.replay]
    try:
        programs.run(command, failure="The sweep goes on to filing alone.", folder=inputs.kornia)
    except AuditError as error:
        workflow.report_failure("The replay did not finish", str(error))
    finally:
        for name in (folder.RECORDING, folder.PARTIAL_RECORDING):  # Gigabytes that filing does not read.
            shutil.rmtree(out / name, ignore_errors=True)


def _kept(inputs: Inputs, name: str) -> Path:
    """Return a place that outlasts the job. A damaged file counts as missing."""
    return workflow.memory() / f"{inputs.upload_name}-{name}"


@contextmanager
def known_calls_in(out: Path, inputs: Inputs) -> Iterator[None]:
    """Give a sweep the calls of the last one. Only this runner's sweeps wrote them, so they get a seal."""
    of_stable = kept = _kept(inputs, f"{inputs.device}-{out.name}.json")
    if is_nightly(inputs.torch):  # It must not take the turns of the ops that a stable sweep left out.
        kept = of_stable.with_suffix(".nightly.json")
    out.mkdir(exist_ok=True)
    with suppress(InputError):
        known = read_json(kept if kept.exists() else of_stable, KnownCalls, remedy="")
        folder.write_json(out / folder.KNOWN_CALLS, known)
    yield
    with suppress(OSError):  # Without the file, a finding can still close by an equivalent call.
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(out / folder.KNOWN_CALLS, kept)


def add_causes(work: Workspace, python: Path, config: Config) -> None:
    """Bisect the sweep's new errors, and write each answer into its finding."""
    inputs = work.inputs
    if not inputs.bisect_seconds or not (inputs.has_checkout or inputs.baseline_torch):
        return
    # A trial with a few ops or another torch must not take the place of the weekly sweep.
    torch = "nightly" if is_nightly(inputs.torch) else inputs.torch
    alike = (config.library, inputs.kornia, inputs.device, torch, inputs.select)
    kept, last = _kept(inputs, f"last-{digest(alike)}"), None
    with suppress(InputError):
        last = folder.read_sweep(kept)
    try:
        sweep = folder.read_sweep(work.run)
        causes = _causes(work, sweep, last, python, config)
        folder.write_findings(work.run, (replace(f, cause=causes.get(f.id)) for f in sweep.findings))
        if sweep.run.ops.exercised:
            _keep_sweep(work.run, kept)
    except Exception as error:  # Whatever went wrong, the sweep is whole and must go on to filing.
        workflow.warn(f"New errors were not bisected. {_told(error)}")


def _keep_sweep(out: Path, kept: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(kept, ignore_errors=True)
        kept.mkdir(parents=True)
        for name in (folder.JOURNAL, folder.FINDINGS, folder.RUN):  # Only the last makes it a run.
            shutil.copyfile(out / name, kept / name)


def _causes(
    work: Workspace, sweep: Sweep, last: Sweep | None, python: Path, config: Config
) -> dict[str, Bisected]:
    inputs, deadline = work.inputs, time.monotonic() + work.inputs.bisect_seconds
    checkout = Path(inputs.kornia) if inputs.has_checkout else work.root
    baseline = folder.read_sweep(work.run / folder.BASELINE) if inputs.baseline_torch else None
    since_baseline, since_last = (_new_errors(earlier, sweep, config) for earlier in (baseline, last))
    old_commit, commit = last and last.run.environment.commit, sweep.run.environment.commit
    new = since_baseline | (since_last if old_commit and commit and old_commit != commit else set())
    # A finding is new only once, and that sweep may have been a dry run.
    causes = {finding.id: finding.cause for finding in last.findings if finding.cause} if last else {}

    def ends(finding: Finding) -> Ends:
        if so_far := causes.get(finding.id):
            kind = CommitEnds if so_far.over == "commits" else TorchEnds
            return kind(so_far.last_good, so_far.first_bad, checkout, python)
        if finding.id in since_baseline:
            passed = [baseline, last if finding.id in since_last else None]
            return TorchEnds(*_torch_range(passed, sweep), checkout, python)
        return CommitEnds(str(old_commit), str(commit), checkout, python)

    # The new errors come first, and then those that an earlier sweep narrowed only to a range.
    due = [f for f in sweep.findings if (not causes[f.id].exact if f.id in causes else f.id in new)]
    failures = []
    for finding in sorted(due, key=lambda finding: (finding.id in causes, not finding.merits_issue)):
        try:
            if time.monotonic() >= deadline:
                raise AuditError("The time ran out. Raise the input bisect-budget.")
            with workflow.commands_stopped(), redirect_stderr(sys.stdout):
                causes[finding.id] = _cause(bisect_finding(finding, sweep, ends(finding), config, deadline))
        except Exception as error:  # The next finding may fare better.
            if finding.id not in causes:  # A range that cannot be narrowed is still an answer.
                failures.append(f"{short_name(finding)}, finding {finding.id}: {_told(error)}")
    for failure in failures[: workflow.MAX_ANNOTATIONS]:
        workflow.annotate("notice", failure, title="A new error was not bisected")
    return causes


def _new_errors(earlier: Sweep | None, sweep: Sweep, config: Config) -> set[str]:
    new = compare_sweeps(earlier, sweep, config.accepted).new if earlier else ()
    return {finding.id for finding in new if not KINDS[finding.kind].is_speed}


def _torch_range(passed: list[Sweep | None], failed: Sweep) -> tuple[str, str]:
    """Return the newest earlier torch with which a sweep passed, and the torch with which one failed."""
    *good, bad = (version(sweep.run.environment.torch_version) for sweep in (*passed, failed) if sweep)
    if not (older := [each for each in good if each < bad]):
        raise AuditError("The baseline's torch is not the older one, so this is no regression.")
    return str(max(older)), str(bad)


def _cause(bisection: Bisection) -> Bisected:
    if bisection.change != "appears":
        raise AuditError("It showed at the old end and not at the new one, so it may be flaky.")
    in_torch = bisection.torch_commits
    return Bisected(
        op=bisection.op,
        over=bisection.over,
        last_good=bisection.last_old,
        first_bad=bisection.first_new,
        exact=bisection.exact,
        predicted=bisection.predicted,
        subject=bisection.subject or "",
        torch_commits=(in_torch.old, in_torch.new) if in_torch else None,
    )


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, AuditError) else f"{type(error).__name__}: {error}"


def file(work: Workspace) -> None:
    inputs, config = work.inputs, load_config(work.config)
    given = _downloaded(work.downloads, inputs.download_pattern) if inputs.mode == "file" else [work.run]
    # One Mac that failed must not keep the others' findings back. Its ops are unknown.
    runs, cut_short = _split_finished(given)
    if not runs:
        raise AuditError("No sweep finished, so there is nothing to file. Check the sweep job's log.")
    results = _results(runs, cut_short, work, config)
    run = results.sweep.run
    # The library chooses where duplicates are sought, so it is not left to the artifact.
    if run.environment.library != config.library:
        raise InputError(
            f"The run audits {run.environment.library!r:.100}, but this job's config says {config.library}. "
            "Give both jobs the same config input."
        )
    if not run.ops.exercised and not results.sweep.findings:  # A broken import is a finding with no op.
        raise AuditError("No op ran on the device, so there is nothing to file. Check the sweep job's log.")
    templates = Templates(config.filing.templates)
    request = TriageRequest(
        dry_run=inputs.dry_run, runs=_with_replays(runs), repository=inputs.repository or None
    )
    try:
        results = dataclasses.replace(results, triage=run_triage(request, config, work.run))
    finally:
        _publish(results, templates)


def _downloaded(downloads: Path, pattern: str) -> list[Path]:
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


def _with_replays(runs: list[Path]) -> tuple[Path, ...]:
    """Return the runs, and the finished replays inside them."""
    return (*runs, *_split_finished(run / _REPLAY for run in runs)[0])


def _split_finished(runs: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the finished runs, and those that were cut short. A damaged one is refused."""
    finished: list[Path] = []
    cut_short: list[Path] = []
    for path in runs:
        # These are the first things that a sweep and a replay write.
        first_files = {folder.JOURNAL, folder.PARTIAL_RECORDING, folder.KNOWN_CALLS}
        never_began = {child.name for child in path.glob("*")} <= first_files
        (cut_short if never_began or folder.read_run(path).finished is None else finished).append(path)
    return finished, cut_short


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobResults:
    sweep: Sweep
    comparison: RunComparison | None = None
    triage: TriageResult | None = None
    dry_run: bool = False
    notes: tuple[str, ...] = ()


def _results(runs: list[Path], cut_short: list[Path], work: Workspace, config: Config) -> JobResults:
    sweep = read_merged(_with_replays(runs))
    baselines, cut_baselines = _split_finished(filter(Path.is_dir, (run / folder.BASELINE for run in runs)))
    notes = [f"The sweep in {path.name} was cut short, and is left out." for path in cut_short]
    notes += [f"The baseline in {path.parent.name} was cut short, and is left out." for path in cut_baselines]
    comparison = compare_folders(baselines, runs, work.run, config.accepted) if baselines else None
    return JobResults(sweep=sweep, comparison=comparison, dry_run=work.inputs.dry_run, notes=tuple(notes))


def _publish(results: JobResults, templates: Templates) -> None:
    outputs: dict[str, object] = {"findings": len(results.sweep.findings)}
    warnings = [*results.notes, *results.sweep.run.notes]
    if comparison := results.comparison:
        outputs |= {"new": len(comparison.new), "fixed": len(comparison.fixed)}
    if triage := results.triage:
        outputs |= {
            "created": 0 if results.dry_run else triage.counts["create"],
            "closed": 0 if results.dry_run else triage.counts["close"],
            "tracker-url": triage.tracker_url or "",
        }
        halted = [triage.plan.halted] if triage.plan.halted and not results.dry_run else []
        warnings = [*halted, *triage.warnings, *warnings]
    workflow.set_outputs(outputs)
    workflow.add_summary(render_summary(results, templates))
    for warning in list(dict.fromkeys(warnings))[: workflow.MAX_ANNOTATIONS]:
        workflow.warn(warning)


def render_summary(results: JobResults, templates: Templates) -> str:
    triage = results.triage
    url = triage.tracker_url if triage else None
    return templates.render_within(
        "job-summary",
        workflow.MAX_SUMMARY_BYTES,
        results=results,
        comparison=results.comparison,
        decisions={decision.finding: decision for decision in triage.plan.decisions} if triage else {},
        tracker_url=Markup(url) if url and _PLAIN_URL.fullmatch(url) else None,
    )
