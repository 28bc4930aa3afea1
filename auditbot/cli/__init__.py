"""The command line."""

from typing import Any

import click

from auditbot.cli.commands import bisect, check, compare, doctor, replay, review, sweep, triage
from auditbot.errors import AuditError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AuditError as error:
            from auditbot.terminal import note

            note(f"Error: {error}")
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            can_resume = ctx.invoked_subcommand in ("sweep", "triage", "replay")
            advice = " To go on measuring, run the same command with --resume." if can_resume else ""
            if ctx.invoked_subcommand == "bisect":
                advice = " The same command goes on from here."
            click.echo(f"Interrupted.{advice}", err=True)
            ctx.exit(130)


@click.group(
    cls=_Commands,
    commands=[triage, sweep, replay, check, review, bisect, compare, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="auditbot")
def main() -> None:
    """Find where kornia breaks or crawls on a GPU, and keep its issue tracker true about it."""
