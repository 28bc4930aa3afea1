"""Issues that releases filed for real findings. Never change their files.

v1.json is from bc6eb1c, for kornia 0.8.3. The others are for the runs of their names, and hold the
tracker too; v1-uploads.json is in the format of d0642df. In v1-settings.json, the torch versions that one
issue names as its cause are made up.
"""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from auditbot.records.runs import Sweep
from auditbot.runs import folder
from tests.support.github.story import story
from tests.support.github.sweeps import save
from tests.support.github.world import BOT
from tests.support.sweeping import WITHOUT_PATCHES, old_kornia, selecting, sweep

__all__ = ["story"]

DATA = Path(__file__).parent / "data"
FILED = json.loads((DATA / "released-issues" / "v1.json").read_text("utf-8"))
OPS = selecting(
    "RandomShear", "draw_line", "RandomRain", "equalize", "RandomEqualize", "posterize", "RandomPosterize"
)
OPS += ["--setting", "plain"]  # That release had no other.


def test_they_are_not_filed_again_and_close_once_kornia_is_fixed(story, tmp_path):
    story.configure(predicted=True, max_new=10)
    for issue in FILED:
        story.world.add(issue["title"], issue["body"], author=BOT)
    filed = story.issues
    assert {"ShearGenerator", "draw_line", "RandomRain", "equalize", "posterize"} <= {
        word.strip("`_").partition(".")[0] for issue in filed for word in issue.body.split()
    }

    old = sweep(tmp_path / "old", *OPS, *WITHOUT_PATCHES, path=[old_kornia()])
    decisions = story.triage(old.path).plan.decisions
    assert sum(decision.match == "own" for decision in decisions) == len(filed)
    assert story.issues == filed

    fixed = sweep(tmp_path / "fixed", *OPS, *WITHOUT_PATCHES).path
    for week in range(3):
        assert {issue.state for issue in filed} == {"open"}
        folder.write_json(fixed / folder.RUN, replace(folder.read_run(fixed), id=f"week{week}"))
        story.triage(fixed)
    assert {issue.title: issue.state for issue in story.issues} == {issue.title: "closed" for issue in filed}


@pytest.mark.parametrize(
    ("release", "count", "kept"),
    [
        ("v1-settings", 2, "2.12.0"),
        ("v1-uploads", 3, "8,193 syncs"),
        ("v1-real-inputs", 2, "a camera's pose"),
    ],
)
def test_later_ones_are_not_filed_again_and_close(story, tmp_path, release, count, kept):
    story.configure(predicted=True, max_new=10)
    for issue in json.loads((DATA / "released-issues" / f"{release}.json").read_text("utf-8")):
        story.world.add(issue["title"], issue["body"], author=BOT)
    filed, tracker, run = story.issues, story.tracker, folder.read_sweep(DATA / "released" / release)

    def triage(name, findings, measurements):
        sweep = Sweep(replace(run.run, id=name), measurements, findings)
        return story.triage(save(sweep, tmp_path / name))

    assert triage("again", run.findings, run.measurements).warnings == ()
    assert (story.issues, story.tracker, len(filed)) == (filed, tracker, count)
    assert sum(kept in issue.body for issue in filed) == 1

    clean = tuple(
        replace(m, outcome="pass", faults=(), by_input=dict.fromkeys(m.by_input)) if m.faults else m
        for m in run.measurements
    )
    for week in range(3):
        assert {issue.state for issue in filed} == {"open"}
        triage(f"week{week}", (), clean)
    assert {issue.state for issue in story.issues} == {"closed"}
