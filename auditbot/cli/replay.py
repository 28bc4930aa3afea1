from pathlib import Path

import click

from auditbot.cli.options import config_option, device_option, library_option, out_option
from auditbot.config.overrides import SweepRequest


@click.command()
@device_option
@library_option
@click.option("--resume", is_flag=True, help="Go on with the run in --out.")
@config_option
@out_option
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED, metavar="-- PYTEST_ARGS")
def replay(
    device: str | None,
    library: str | None,
    resume: bool,
    config_path: Path | None,
    out: Path,
    pytest_args: tuple[str, ...],
) -> None:
    """Run a test suite on the CPU, and repeat each distinct aten call on a device."""
    from auditbot.commands.replay import run_replay
    from auditbot.config import load_config
    from auditbot.render.report.page import write_report
    from auditbot.render.selftest import rehearsed_templates
    from auditbot.render.summary import print_findings
    from auditbot.runs.audit import Audit
    from auditbot.terminal import say

    request = SweepRequest(device=device, library=library, resume=resume)
    config = load_config(config_path)
    templates = rehearsed_templates(config.filing)
    audit = Audit.from_sweep(run_replay(request, pytest_args, config, out))
    print_findings(audit.findings)
    say(f"The report is {write_report(audit, templates, out)}")
    say(f"The run is in {out}. For issue drafts: auditbot triage --dry-run --run {out}")
