"""Finds the run folders among the downloads. They come from another machine, and are only data."""

from collections.abc import Iterable
from pathlib import Path

from auditbot.action.workspace import REPLAY
from auditbot.errors import InputError
from auditbot.runs import folder


def downloaded_runs(downloads: Path, pattern: str) -> list[Path]:
    if link := next((path for path in downloads.rglob("*") if path.is_symlink()), None):
        raise InputError(f"{link} is a link, which no sweep writes. Check the runner, and sweep again.")
    # The only artifact is unpacked in place; each of several gets a folder.
    if any(path.is_file() for path in downloads.glob("*")):
        return [downloads]
    if runs := sorted(downloads.glob("*")):
        return runs
    raise InputError(
        f"This workflow run has no artifact {pattern}. Make this job need a job with mode sweep and the "
        "same artifact input, and check that job's log."
    )


def with_replays(runs: list[Path]) -> list[Path]:
    """Return the runs, and the finished replays inside them."""
    return [*runs, *split_finished(run / REPLAY for run in runs)[0]]


def split_finished(runs: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the finished runs, and those that were cut short. A damaged one is refused."""
    finished: list[Path] = []
    cut_short: list[Path] = []
    for path in runs:
        # These are the first things that a sweep and a replay write.
        never_began = {child.name for child in path.glob("*")} <= {folder.JOURNAL, folder.PARTIAL_RECORDING}
        (cut_short if never_began or folder.read_run(path).finished is None else finished).append(path)
    return finished, cut_short
