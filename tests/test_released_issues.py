"""Issues that release bc6eb1c filed for real findings of kornia 0.8.3. Never change their files."""

import json
from pathlib import Path

from msgspec.structs import replace

from auditbot.runs import folder
from tests.support.github.story import story
from tests.support.github.world import BOT
from tests.support.sweeping import old_kornia, selecting, sweep

__all__ = ["story"]

FILED = json.loads((Path(__file__).parent / "data" / "released-issues" / "v1.json").read_text("utf-8"))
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

    old = sweep(tmp_path / "old", *OPS, path=[old_kornia()])
    decisions = story.triage(old.path).plan.decisions
    assert sum(decision.match == "own" for decision in decisions) == len(filed)
    assert story.issues == filed

    fixed = sweep(tmp_path / "fixed", *OPS).path
    for week in range(3):
        assert {issue.state for issue in filed} == {"open"}
        folder.write_json(fixed / folder.RUN, replace(folder.read_run(fixed), id=f"week{week}"))
        story.triage(fixed)
    assert {issue.title: issue.state for issue in story.issues} == {issue.title: "closed" for issue in filed}
