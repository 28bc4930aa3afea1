"""The command line."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from auditbot.cli.commands import bisect, check, compare, doctor, replay, review, sweep, triage
from auditbot.errors import AuditError

_RESUME = " To go on measuring, run the same command with --resume."
_HOW_TO_GO_ON = {
    **dict.fromkeys(("sweep", "triage", "replay"), _RESUME),
    "bisect": " The same command goes on from here.",
}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with _stopping_as_on_ctrl_c() as received:
            try:
                return super().invoke(ctx)
            except AuditError as error:
                from auditbot.terminal import note

                note(f"Error: {error}")
                ctx.exit(error.exit_status)
            except KeyboardInterrupt:
                click.echo(f"Interrupted.{_HOW_TO_GO_ON.get(ctx.invoked_subcommand or '', '')}", err=True)
                ctx.exit(128 + (received[0] if received else signal.SIGINT))


@contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[list[int]]:
    """Make SIGTERM and SIGHUP unwind the stack, which ends the workers and removes temporary folders."""
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends two, and the second must not cut the cleaning short.
            raise KeyboardInterrupt

    # One that is ignored, as under nohup, stays so.
    handled = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, stop)
    try:
        yield received
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


@click.group(
    cls=_Commands,
    commands=[triage, sweep, replay, check, review, bisect, compare, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="auditbot")
def main() -> None:
    """Find where kornia breaks or crawls on a GPU, and keep its issue tracker true about it."""
