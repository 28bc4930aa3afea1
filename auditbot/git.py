"""Runs git, in such a way that it never changes a repository."""

import os
import subprocess
from pathlib import Path

# No hook runs, and nothing is written to the repository's own folder.
_GIT = ("git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.splitIndex=false")


def git(folder: Path, *arguments: str, **variables: str) -> str | None:
    """Return what git prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(
            [*_GIT, *arguments], cwd=folder, env=os.environ | variables, capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout).removesuffix("\n")
