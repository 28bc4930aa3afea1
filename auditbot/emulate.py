"""`python -m auditbot.emulate script.py` runs a reproducer on the emulated MPS device."""

import runpy
import sys

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT with "mps" emulated on the CPU."""
    from auditbot.devices.emulated.device import EmulatedMps

    device = EmulatedMps()
    device.start()
    sys.argv = [script, *arguments]
    with device.active():
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
