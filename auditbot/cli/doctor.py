from pathlib import Path

import click

from auditbot.cli.options import config_option, device_option


@click.command()
@device_option
@config_option
def doctor(device: str | None, config_path: Path | None) -> None:
    """Check that this machine can sweep and file, and say how to mend what it cannot."""
    from auditbot.commands.doctor.command import run_doctor

    raise SystemExit(run_doctor(device, config_path))
