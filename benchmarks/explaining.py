"""How much attribution and rewrites add to a sweep, from the stage times in one run."""

from pathlib import Path

import click

from auditbot.runs.folder import read_run

TARGET = 0.5
EXPLAINING = ("Confirming waste", "Attributing", "Attributing others", "Timing kernels", "Trying rewrites")


@click.command(help=__doc__)
@click.argument("run", type=click.Path(path_type=Path))
def main(run):
    seconds = read_run(run).stage_seconds
    added = sum(seconds.get(stage, 0) for stage in EXPLAINING)
    rest = sum(seconds.values()) - added
    click.echo(f"{added:.0f} s of explaining beside {rest:.0f} s of the other stages")
    click.echo(f"ratio {added / rest:.2f}; the target is at most {TARGET}")
    raise SystemExit(added / rest > TARGET)


if __name__ == "__main__":
    main()
