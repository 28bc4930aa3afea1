from pathlib import Path

import click

from auditbot.cli.options import SweepRequest, config_option, out_option, sweep_options


@click.command()
@sweep_options
@config_option
@out_option
def sweep(request: SweepRequest, config_path: Path | None, out: Path) -> None:
    """Measure the library's public ops on a device, and write a run folder."""
    from auditbot.config import load_config
    from auditbot.render.summary import print_findings
    from auditbot.sweep.command import run_sweep
    from auditbot.terminal import say

    print_findings(run_sweep(request, load_config(config_path), out).findings)
    say(f"The run is in {out}. For issue drafts: auditbot triage --dry-run --run {out}")
