from pathlib import Path

import click

from auditbot.cli.options import config_option, out_option, sweep_options
from auditbot.config.overrides import SweepRequest


@click.command()
@sweep_options
@config_option
@out_option
def sweep(request: SweepRequest, config_path: Path | None, out: Path) -> None:
    """Measure the library's public ops on a device, and write a run folder."""
    from auditbot.commands.sweep import run_sweep
    from auditbot.config import load_config
    from auditbot.render.report.page import write_report
    from auditbot.render.selftest import rehearsed_templates
    from auditbot.render.summary import print_findings
    from auditbot.runs.audit import Audit
    from auditbot.terminal import say

    config = load_config(config_path)
    templates = rehearsed_templates(config.filing)
    audit = Audit.from_sweep(run_sweep(request, config, out))
    print_findings(audit.findings)
    say(f"The report is {write_report(audit, templates, out)}")
    say(f"The run is in {out}. For issue drafts: auditbot triage --dry-run --run {out}")
