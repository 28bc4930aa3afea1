from pathlib import Path

import click

from auditbot.cli.options import config_option, out_option


@click.command()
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
