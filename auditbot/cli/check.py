from pathlib import Path

import click

from auditbot.cli.options import config_option, device_option
from auditbot.config.overrides import SweepRequest
from auditbot.errors import AuditError


@click.command()
@click.argument("op")
@device_option
@click.option(
    "--against", type=click.Path(path_type=Path), metavar="PATH", help="Another checkout to compare with."
)
@config_option
def check(op: str, device: str | None, against: Path | None, config_path: Path | None) -> None:
    """Measure one op, given by its short or dotted name. Exit 1 while a finding remains."""
    from auditbot.commands.check.command import check_op
    from auditbot.commands.check.naming import library_of
    from auditbot.commands.check.text import describe
    from auditbot.config import load_config
    from auditbot.config.overrides import with_request
    from auditbot.terminal import say

    config = load_config(config_path)
    config = with_request(config, SweepRequest(device=device, library=library_of(op, config.library)))
    checked = check_op(op, config, against)
    say(describe(checked))
    if checked.is_inconclusive and not checked.findings:
        raise AuditError("It is unknown whether the op passes; the lines above say why.")
    raise SystemExit(1 if checked.findings else 0)
