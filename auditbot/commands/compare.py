"""`auditbot compare` as a function."""

from collections.abc import Sequence
from pathlib import Path

from auditbot.config import Config
from auditbot.config.schema import Accepted
from auditbot.render.summaries import render_comparison
from auditbot.render.templates import Templates
from auditbot.runs import folder
from auditbot.runs.comparison import Comparison, compare_sweeps
from auditbot.runs.loading import read_merged
from auditbot.terminal import say


def run_compare(old: Path, new: Path, config: Config, out: Path) -> Comparison:
    templates = Templates(config.filing.templates)
    comparison = compare_folders([old], [new], out, config.accepted)
    say(render_comparison(comparison, templates))
    return comparison


def compare_folders(
    old: Sequence[Path], new: Sequence[Path], out: Path, accepted: Sequence[Accepted] = ()
) -> Comparison:
    """Each side is a run, or the shards of one. Write compare.json."""
    comparison = compare_sweeps(read_merged(old), read_merged(new), accepted)
    folder.prepare(out)
    folder.write_json(out / folder.COMPARISON, comparison.as_file())
    return comparison
