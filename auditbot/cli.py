"""The command line. Each command imports what it needs only when it runs, so that --help is quick."""

import functools
import re
import signal
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from auditbot.config import Config, load_config
from auditbot.config.loading import SweepRequest, with_request
from auditbot.errors import AuditError
from auditbot.records.cases import SETTINGS, Setting

Command = Callable[..., None]

_PATH = click.Path(path_type=Path)
_RESUME = " To go on measuring, run the same command with --resume."
_HOW_TO_GO_ON = {
    **dict.fromkeys(("sweep", "triage", "replay"), _RESUME),
    "bisect": " The same command goes on from here.",
}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        received = _stop_as_on_ctrl_c(ctx)
        try:
            return super().invoke(ctx)
        except AuditError as error:
            from auditbot.terminal import note

            note(f"Error: {error}")
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo(f"Interrupted.{_HOW_TO_GO_ON.get(ctx.invoked_subcommand or '', '')}", err=True)
            ctx.exit(128 + (received[0] if received else signal.SIGINT))


def _stop_as_on_ctrl_c(ctx: click.Context) -> list[int]:
    """Make SIGTERM and SIGHUP unwind the stack, which ends the workers and removes temporary folders."""
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends two, and the second must not cut the cleaning short.
            raise KeyboardInterrupt

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # One that is ignored, as under nohup, stays so.
            signal.signal(number, stop)
            ctx.call_on_close(functools.partial(signal.signal, number, signal.SIG_DFL))
    return received


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="auditbot")
def main() -> None:
    """Find where kornia breaks or crawls on a GPU, and keep its issue tracker true about it."""


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"(\d{1,6}(?:\.\d+)?)"
    found = re.fullmatch(f"(?:{number}h)?(?:{number}m)?(?:{number}s?)?", text.lower().replace(" ", ""))
    parts = zip(found.groups(), (3600, 60, 1), strict=True) if found else ()
    if seconds := sum(float(amount) * unit for amount, unit in parts if amount):
        return seconds
    raise click.BadParameter(f"{text!r} is no length of time. Write it like 90s, 30m or 1h30m.")


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if found and 1 <= int(found[1]) <= int(found[2]):
        return int(found[1]), int(found[2])
    raise click.BadParameter(f"{text!r} is no shard. Write I/N with I from 1 to N, like 1/2.")


def _settings(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> tuple[Setting, ...]:
    chosen = tuple(setting for setting in SETTINGS if setting in names)
    return () if chosen == SETTINGS else chosen


_config = functools.partial(
    click.option, "--config", type=_PATH, metavar="FILE", help="Merged over the defaults."
)
config_option = _config(callback=lambda ctx, param, path: load_config(path))
out_option = click.option(
    "--out", type=_PATH, default="audit", show_default=True, metavar="DIR", help="Where files are written."
)
# By the field of SweepRequest that each one fills.
_REQUEST_OPTIONS: dict[str, Callable[[Command], Command]] = {
    "device": click.option("--device", metavar="D", help="mps, cuda, emulated-mps or auto (the default)."),
    "library": click.option("--library", metavar="NAME", help="The library to audit (kornia by default)."),
    "select": click.option(
        "--select", multiple=True, metavar="GLOB", help="Only ops whose dotted name matches. Repeatable."
    ),
    "settings": click.option(
        "--setting",
        "settings",
        type=click.Choice([setting.value for setting in SETTINGS], case_sensitive=False),
        multiple=True,
        callback=_settings,
        help="Only this way of calling the ops. Repeatable; all of them by default.",
    ),
    "timeout_s": click.option(
        "--timeout", "timeout_s", callback=_seconds, metavar="SECONDS", help="The limit for one case."
    ),
    "budget_s": click.option(
        "--budget",
        "budget_s",
        callback=_seconds,
        metavar="TIME",
        help="A limit for the whole run, such as 30m.",
    ),
    "shard": click.option(
        "--shard", callback=_shard, metavar="I/N", help="Only the I-th of N parts of the ops."
    ),
    "calls_from": click.option(
        "--calls-from",
        multiple=True,
        metavar="PATH",
        help="Also take calls from this pytest file or folder, or script. Repeatable.",
    ),
    "resume": click.option("--resume", is_flag=True, help="Go on with the run in --out."),
}


def request_options(*names: str) -> Callable[[Command], Command]:
    """Add these options. The command gets them, and any other field of SweepRequest, as one `request`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            chosen = {
                field.name: given.pop(field.name) for field in fields(SweepRequest) if field.name in given
            }
            command(request=SweepRequest(**chosen), **given)

        decorated: Command = run
        for name in reversed(names):
            decorated = _REQUEST_OPTIONS[name](decorated)
        return decorated

    return decorate


@main.command(short_help="Turn findings into issues.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write drafts, but send nothing.")
@request_options(*_REQUEST_OPTIONS)
@click.option(
    "--run", "runs", type=_PATH, multiple=True, metavar="DIR", help="Use this run. Repeat it to merge shards."
)
@click.option("--findings", type=_PATH, metavar="FILE", help="Use these findings, as they are.")
@click.option("--repo", "repository", metavar="OWNER/NAME", help="Where to file; else GITHUB_REPOSITORY.")
@click.option("--issues", type=_PATH, metavar="FILE", help="In a dry run, read issues from this JSON file.")
@config_option
@out_option
def triage(request: SweepRequest, config: Config, out: Path, **options: Any) -> None:
    """Turn findings into issues. Sweeps first, unless given --run or --findings."""
    from auditbot.commands.triage import TriageRequest, run_triage

    run_triage(TriageRequest(sweep=request, **options), config, out)


@main.command(short_help="Run the library's ops on a device.")
@request_options(*_REQUEST_OPTIONS)
@config_option
@out_option
def sweep(request: SweepRequest, config: Config, out: Path) -> None:
    """Measure the library's public ops on a device, and write a run folder."""
    from auditbot.commands.sweep import measure_and_report, run_sweep

    measure_and_report(lambda: run_sweep(request, config, out), config, out)


@main.command(short_help="Look for bugs in torch's kernels.")
@request_options("device", "library", "budget_s", "resume")
@config_option
@out_option
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED, metavar="-- PYTEST_ARGS")
def replay(request: SweepRequest, config: Config, out: Path, pytest_args: tuple[str, ...]) -> None:
    """Run a test suite on the CPU, and repeat each distinct kernel call on a device."""
    from auditbot.commands.replay import run_replay
    from auditbot.commands.sweep import measure_and_report

    measure_and_report(lambda: run_replay(request, pytest_args, config, out), config, out)


@main.command(short_help="Measure a few ops, to prove a fix.")
@click.argument("ops", nargs=-1, required=True, metavar="OP...")
@request_options("device", "settings", "calls_from")
@click.option("--against", metavar="PATH_OR_GIT_REF", help="Another checkout, or a commit, to compare with.")
@config_option
def check(ops: tuple[str, ...], request: SweepRequest, against: str | None, config: Config) -> None:
    """Measure ops, given by their short or dotted names.

    The exit status is 1 while a finding remains, or if outputs or gradients differ from --against.
    """
    from auditbot.commands.check import check_ops, exit_status, library_of
    from auditbot.render.templates import Templates
    from auditbot.terminal import say

    request = replace(request, library=library_of(ops, config.library))
    templates = Templates(config.filing.templates)
    checked = check_ops(ops, request, config, against)
    say("\n\n".join(templates.render("check", checked=each) for each in checked))
    raise SystemExit(exit_status(checked))


@main.command(short_help="Show what a branch breaks or fixes.")
@click.argument("base", required=False, metavar="[BASE_REF]")
@click.option("--run", type=_PATH, metavar="DIR", help="A sweep that tells which functions each op reaches.")
@click.option(
    "--budget",
    "budget_s",
    callback=_seconds,
    default="5m",
    metavar="TIME",
    help="The limit for measuring; 5m by default.",
)
@request_options("device", "library", "calls_from")
@config_option
@out_option
def review(base: str | None, run: Path | None, request: SweepRequest, config: Config, out: Path) -> None:
    """Show what the changes in this checkout break or fix on the device.

    It compares with the commit at which the branch left BASE_REF, by default the main branch.
    The exit status is 1 if a finding is new or an op is broken, and 3 if an edit could not be compared.
    """
    from auditbot.commands.review import exit_status, run_review

    raise SystemExit(exit_status(run_review(base, run, request, config, out)))


@main.command(
    short_help="Show all that a script meets on a device.",
    context_settings={"allow_interspersed_args": False},
)
@request_options("device")
@click.option("--out", type=_PATH, metavar="DIR", help="Also write findings.json and report.html there.")
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("target", metavar="(SCRIPT | -m MODULE)")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def trace(request: SweepRequest, out: Path | None, **program: Any) -> None:
    """Run your program once, go on past each error, and list its errors and slow loops by line.

    The exit status is 1 if it found an error, and 3 if the program failed for a reason of its own.
    """
    from auditbot.commands.trace import run_trace
    from auditbot.protocol.messages import TraceRequest

    raise SystemExit(run_trace(TraceRequest(with_request(load_config(None), request), **program), out))


@main.command(short_help="Find the commit or torch version that did it.")
@click.argument("op")
@click.option("--finding", metavar="ID", help="Which of the op's findings, if several differ.")
@click.option("--old", metavar="REF", help="The earlier commit of the checkout here.")
@click.option("--new", metavar="REF", help="The later commit.")
@click.option("--old-torch", metavar="V", help="The earlier release or nightly of torch.")
@click.option("--new-torch", metavar="V", help="The later one.")
@request_options("device")
@config_option
@out_option
def bisect(
    op: str, finding: str | None, request: SweepRequest, config: Config, out: Path, **ends: Any
) -> None:
    """Find the commit, or the version of torch, with which a finding appears or goes.

    For a library that no longer imports, OP is the library's name.
    """
    from auditbot.commands.bisect import bisect_op
    from auditbot.commands.bisect.histories import ends_from
    from auditbot.commands.check import library_of

    config = with_request(config, replace(request, library=library_of([op], config.library)))
    bisect_op(op, finding, ends_from(**ends), config, out)


@main.command(short_help="Compare two runs.")
@click.argument("old", metavar="OLD_RUN", type=_PATH)
@click.argument("new", metavar="NEW_RUN", type=_PATH)
@config_option
@out_option
def compare(old: Path, new: Path, config: Config, out: Path) -> None:
    """Show what is new, fixed, slower and faster between two run folders, as Markdown.

    The exit status is 1 if a finding is new or an op is slower.
    """
    from auditbot.commands.compare import run_compare

    if run_compare(old, new, config, out).is_worse:
        raise SystemExit(1)


@main.command(short_help="Check a machine and a token.")
@request_options("device")
@_config()  # A mistake in it is one of the things to report.
def doctor(request: SweepRequest, config: Path | None) -> None:
    """Check that this machine can sweep and file, and say how to mend what it cannot."""
    from auditbot.commands.doctor import run_doctor

    raise SystemExit(run_doctor(request.device, config))
