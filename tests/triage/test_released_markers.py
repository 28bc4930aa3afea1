"""Issues as released versions wrote them. Add to `released/`, and never change a file there."""

import json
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


def test_what_d0642df_stored_after_losing_an_issue_and_its_tracker_is_not_filed_again_and_closes(story):
    """Its issues have a group and the key `gone`. Its tracker has `forgot`, and a row with no number."""
    for stored in json.loads((Path(__file__).parent / "released/v1-lost-tracker.json").read_text("utf-8")):
        issue = story.world.add(stored["title"], stored["body"], author=BOT)
        issue.gone = "deleted" if stored["deleted"] else None
    filed = [bug("RandomSnow"), bug("Blur", culprit="_blur"), bug("Blur3d", culprit="_blur3d")]
    story.day = 21
    actions = story.sweep(bug("RandomShear"), *filed, version="0.9.0")
    assert (sorted(actions), story.result.warnings) == (["hold", "none", "none", "none"], ())
    story.sweeps(3, passing=filed, version="0.9.1")
    assert [issue.state for issue in story.issues] == ["closed", "closed"]
