"""The options of `auditbot triage`, and what is refused before any work starts."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from auditbot.config import Config
from auditbot.config.overrides import SweepRequest
from auditbot.errors import InputError

_NEVER_WRITTEN = "pytorch/pytorch"


@dataclass(frozen=True, kw_only=True)
class TriageRequest:
    dry_run: bool = False
    sweep: SweepRequest = field(default_factory=SweepRequest)
    runs: tuple[Path, ...] = ()
    findings: Path | None = None
    repository: str | None = None  # GITHUB_REPOSITORY by default
    issues: Path | None = None


def check_options(request: TriageRequest) -> None:
    if request.runs and request.findings:
        raise InputError("--run and --findings are two sources of findings. Give one of them.")
    if (request.runs or request.findings) and request.sweep != SweepRequest():
        raise InputError(
            "With --run or --findings nothing is swept, so --device, --library, --select, --setting, "
            "--timeout, --budget, --shard and --resume do not apply. Leave them out."
        )
    if request.issues and not request.dry_run:
        raise InputError("--issues stands in for GitHub in a dry run. Add --dry-run, or leave it out.")


def filing_repository(request: TriageRequest, config: Config) -> str | None:
    given = request.repository is not None
    name = (request.repository if given else os.environ.get("GITHUB_REPOSITORY")) or ""
    if not name and not given:
        if request.dry_run:
            return None
        raise InputError(
            "There is nowhere to file. Give --repo OWNER/NAME, or add --dry-run for drafts only."
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*/(?!\.\.?$)[\w.-]+", name, re.ASCII):
        source = "--repo" if given else "GITHUB_REPOSITORY"
        raise InputError(f"{source} is {name!r:.100}, which is no repository. Write it as OWNER/NAME.")
    if name.lower() in (_NEVER_WRITTEN, config.github.torch_repository.lower()):
        raise InputError(f"The bot never writes to {name}, which refuses that. Give --repo one of your own.")
    return name


def workflow_run_url() -> str | None:
    """Return the address of the workflow run, if this is one. It is safe in a Markdown link."""
    server, repository, run = (
        os.environ.get(f"GITHUB_{n}", "") for n in ("SERVER_URL", "REPOSITORY", "RUN_ID")
    )
    url = f"{server}/{repository}/actions/runs/{run}"
    return url if re.fullmatch(r"https?://[\w.:/-]+/\d+", url, re.ASCII) else None
