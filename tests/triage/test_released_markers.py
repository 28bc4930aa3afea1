"""Issues as released versions wrote them. Add to `released/`, and never change a file there."""

from pathlib import Path

from tests.support.github.sweeps import bug, slow
from tests.support.github.world import BOT


def test_the_issues_of_version_1_go_on_where_they_were(story):
    issues = {
        name: story.world.add(
            name, (Path(__file__).parent / f"released/v1-{name}.md").read_text("utf-8"), author=BOT
        )
        for name in ("open", "closed", "tracker")
    }
    issues["closed"].close(by=BOT)
    story.day = 28
    # The open issue had passed twice, and the tracker had seen the slow op once.
    actions = story.sweep(bug("RandomSnow"), slow("Dilate"), passing=[bug("RandomShear")])
    assert (sorted(actions), story.result.warnings) == (["close", "create", "reopen"], ())
    assert story.tracker is issues["tracker"]
