from pathlib import Path

import click

from auditbot.cli.options import config_option, out_option, sweep_options
from auditbot.config.overrides import SweepRequest

_PATH = click.Path(path_type=Path)


@click.command()
@click.option("--dry-run", is_flag=True, help="Print the plan and write drafts, but send nothing.")
@sweep_options
@click.option(
    "--run", "runs", type=_PATH, multiple=True, metavar="DIR", help="Use this run. Repeat it to merge shards."
)
@click.option("--findings", type=_PATH, metavar="FILE", help="Use these findings, as they are.")
@click.option("--repo", metavar="OWNER/NAME", help="Where to file (GITHUB_REPOSITORY by default).")
@click.option("--issues", type=_PATH, metavar="FILE", help="A JSON array of issues, in place of GitHub.")
@config_option
@out_option
def triage(
    dry_run: bool,
    request: SweepRequest,
    runs: tuple[Path, ...],
    findings: Path | None,
    repo: str | None,
    issues: Path | None,
    config_path: Path | None,
    out: Path,
) -> None:
    """Turn findings into issues. Sweeps first, unless given --run or --findings."""
    from auditbot.commands.triage.command import run_triage
    from auditbot.commands.triage.request import TriageRequest
    from auditbot.config import load_config

    triage_request = TriageRequest(
        dry_run=dry_run, sweep=request, runs=runs, findings=findings, repository=repo, issues=issues
    )
    run_triage(triage_request, load_config(config_path), out)
