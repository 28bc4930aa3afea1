"""The commands and their flags. Each imports what it needs only when it runs, so that --help is quick."""

from pathlib import Path

import click

from auditbot.cli.options import (
    budget_option,
    config_option,
    device_option,
    library_option,
    out_option,
    resume_option,
    seconds,
    setting_option,
    sweep_options,
)
from auditbot.config.loading import SweepRequest
from auditbot.records.cases import Setting

_PATH = click.Path(path_type=Path)


@click.command(short_help="Turn findings into issues.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write drafts, but send nothing.")
@sweep_options
@click.option(
    "--run", "runs", type=_PATH, multiple=True, metavar="DIR", help="Use this run. Repeat it to merge shards."
)
@click.option("--findings", type=_PATH, metavar="FILE", help="Use these findings, as they are.")
@click.option("--repo", metavar="OWNER/NAME", help="Where to file (GITHUB_REPOSITORY by default).")
@click.option("--issues", type=_PATH, metavar="FILE", help="In a dry run, read issues from this JSON file.")
@config_option
@out_option
def triage(
    dry_run: bool,
    request: SweepRequest,
    runs: tuple[Path, ...],
    findings: Path | None,
    repo: str | None,
    issues: Path | None,
    config_path: Path | None,
    out: Path,
) -> None:
    """Turn findings into issues. Sweeps first, unless given --run or --findings."""
    from auditbot.commands.triage import TriageRequest, run_triage
    from auditbot.config import load_config

    triage_request = TriageRequest(
        dry_run=dry_run, sweep=request, runs=runs, findings=findings, repository=repo, issues=issues
    )
    run_triage(triage_request, load_config(config_path), out)


@click.command(short_help="Run the library's ops on a device.")
@sweep_options
@config_option
@out_option
def sweep(request: SweepRequest, config_path: Path | None, out: Path) -> None:
    """Measure the library's public ops on a device, and write a run folder."""
    from auditbot.commands.sweep import measure_and_report, run_sweep
    from auditbot.config import load_config

    config = load_config(config_path)
    measure_and_report(lambda: run_sweep(request, config, out), config, out)


@click.command(short_help="Look for bugs in torch's kernels.")
@device_option
@library_option
@budget_option
@resume_option
@config_option
@out_option
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED, metavar="-- PYTEST_ARGS")
def replay(
    device: str | None,
    library: str | None,
    budget_s: float | None,
    resume: bool,
    config_path: Path | None,
    out: Path,
    pytest_args: tuple[str, ...],
) -> None:
    """Run a test suite on the CPU, and repeat each distinct kernel call on a device."""
    from auditbot.commands.replay import run_replay
    from auditbot.commands.sweep import measure_and_report
    from auditbot.config import load_config

    request = SweepRequest(device=device, library=library, budget_s=budget_s, resume=resume)
    config = load_config(config_path)
    measure_and_report(lambda: run_replay(request, pytest_args, config, out), config, out)


@click.command(short_help="Measure a few ops, to prove a fix.")
@click.argument("ops", nargs=-1, required=True, metavar="OP...")
@device_option
@setting_option
@click.option("--against", metavar="PATH_OR_GIT_REF", help="Another checkout, or a commit, to compare with.")
@config_option
def check(
    ops: tuple[str, ...],
    device: str | None,
    settings: tuple[Setting, ...],
    against: str | None,
    config_path: Path | None,
) -> None:
    """Measure ops, given by their short or dotted names.

    The exit status is 1 while a finding remains, or if outputs or gradients differ from --against.
    """
    from auditbot.commands.check import check_ops, describe, exit_status, library_of
    from auditbot.config import load_config
    from auditbot.render.templates import Templates
    from auditbot.terminal import say

    config = load_config(config_path)
    request = SweepRequest(device=device, library=library_of(ops, config.library), settings=settings)
    templates = Templates(config.filing.templates)
    checked = check_ops(ops, request, config, against)
    say("\n\n".join(describe(each, templates) for each in checked))
    raise SystemExit(exit_status(checked))


@click.command(short_help="Show what a branch breaks or fixes.")
@click.argument("base", required=False, metavar="[BASE_REF]")
@click.option("--run", type=_PATH, metavar="DIR", help="A sweep that tells which functions each op reaches.")
@click.option(
    "--budget",
    "budget_s",
    callback=seconds,
    default="5m",
    metavar="TIME",
    help="The limit for measuring; 5m by default.",
)
@device_option
@library_option
@config_option
@out_option
def review(
    base: str | None,
    run: Path | None,
    budget_s: float,
    device: str | None,
    library: str | None,
    config_path: Path | None,
    out: Path,
) -> None:
    """Show what the changes in this checkout break or fix on the device.

    It compares with the commit at which the branch left BASE_REF, by default the main branch.
    The exit status is 1 if a finding is new.
    """
    from auditbot.commands.review import run_review
    from auditbot.config import load_config

    request = SweepRequest(device=device, library=library, budget_s=budget_s)
    if run_review(base, run, request, load_config(config_path), out).new:
        raise SystemExit(1)


@click.command(short_help="Find the commit or torch version that did it.")
@click.argument("op")
@click.option("--finding", metavar="ID", help="Which of the op's findings, if several differ.")
@click.option("--old", metavar="REF", help="The earlier commit of the checkout here.")
@click.option("--new", metavar="REF", help="The later commit.")
@click.option("--old-torch", metavar="V", help="The earlier release or nightly of torch.")
@click.option("--new-torch", metavar="V", help="The later one.")
@device_option
@config_option
@out_option
def bisect(
    op: str,
    finding: str | None,
    old: str | None,
    new: str | None,
    old_torch: str | None,
    new_torch: str | None,
    device: str | None,
    config_path: Path | None,
    out: Path,
) -> None:
    """Find the commit, or the version of torch, with which a finding appears or goes.

    For a library that no longer imports, OP is the library's name.
    """
    from auditbot.commands.bisect import bisect_op
    from auditbot.commands.bisect.histories import ends_from
    from auditbot.commands.check import library_of
    from auditbot.config import load_config
    from auditbot.config.loading import with_request

    ends, config = ends_from(old, new, old_torch, new_torch), load_config(config_path)
    request = SweepRequest(device=device, library=library_of([op], config.library))
    bisect_op(op, finding, ends, with_request(config, request), out)


@click.command(short_help="Compare two runs.")
@click.argument("old", metavar="OLD_RUN", type=click.Path(path_type=Path))
@click.argument("new", metavar="NEW_RUN", type=click.Path(path_type=Path))
@config_option
@out_option
def compare(old: Path, new: Path, config_path: Path | None, out: Path) -> None:
    """Show what is new, fixed, slower and faster between two run folders, as Markdown.

    The exit status is 1 if a finding is new or an op is slower.
    """
    from auditbot.commands.compare import run_compare
    from auditbot.config import load_config

    if run_compare(old, new, load_config(config_path), out).is_worse:
        raise SystemExit(1)


@click.command(short_help="Check a machine and a token.")
@device_option
@config_option
def doctor(device: str | None, config_path: Path | None) -> None:
    """Check that this machine can sweep and file, and say how to mend what it cannot."""
    from auditbot.commands.doctor import run_doctor

    raise SystemExit(run_doctor(device, config_path))
