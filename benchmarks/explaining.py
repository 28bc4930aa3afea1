"""How much attribution, tests and patches add to a sweep, from the stage times in one run."""

from pathlib import Path

import click

from auditbot.runs.folder import read_run

TARGET = 0.5
# How the titles of those stages start.
EXPLAINING = (
    *("Confirming waste", "Attributing", "Timing kernels"),
    *("Writing tests", "Running tests", "Verifying patches", "Timing patches"),
)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(path_type=Path))
def main(run):
    seconds = read_run(run).stage_seconds
    added = sum(taken for stage, taken in seconds.items() if stage.startswith(EXPLAINING))
    rest = sum(seconds.values()) - added
    click.echo(f"{added:.0f} s of explaining beside {rest:.0f} s of the other stages")
    click.echo(f"ratio {added / rest:.2f}; the target is at most {TARGET}")
    raise SystemExit(added / rest > TARGET)


if __name__ == "__main__":
    main()
