"""The bot owns one block. The rest is people's, and so is a block that they damaged."""

import copy
import re

import pytest

from tests.support.github.sweeps import bug, looping, missing_kernel, slow
from tests.support.github.world import PERSON

SHEAR = bug("RandomShear")
MANY = [
    *(bug(f"Op{n}") for n in range(5)),
    slow("Dilate"),
    looping("Crop", minor=True),
    missing_kernel(),
]


def test_no_sweep_writes_when_it_is_applied_again(story):
    """Also after another lane's sweep, and when GitHub returns CRLF."""
    weeks = [{"findings": MANY}] * 2 + [{"passing": MANY}] * 3 + [{"findings": MANY}, {"version": "1.0"}]
    for week in map(dict, weeks):
        findings = week.pop("findings", ())
        runs = [story.measure(*findings, device=device, **week) for device in ("mps", "cuda")]
        assert all(story.triage(run).writes for run in runs)
        for issue in story.world.repository().issues:
            issue.edit_in_browser(issue.body)
        assert [story.triage(run).writes for run in runs] == [0, 0], week


def test_title_labels_ticks_and_text_survive_the_whole_life_of_an_issue(story):
    minor = looping("Crop", minor=True)
    story.sweep(SHEAR, minor, missing_kernel())
    edited = [story.issue, story.tracker, story.torch_tracker]
    for issue in edited:
        issue.title, issue.labels = "Mine now", ["bug", "p1"]
        issue.edit_in_browser(f"Before,  \n@me\n{issue.body}\n\n- [x] After\n")
    story.tracker.tick("RandomShear")
    story.tracker.tick("Crop")
    story.torch_tracker.tick("linalg_eig")

    for week in [{"version": "0.9"}, *[{"passing": [SHEAR], "version": "1.0"}] * 3, {"version": "1.1"}]:
        story.sweep(minor, missing_kernel(), *([] if "passing" in week else [SHEAR]), **week)
        for issue, ticks in zip(edited, (1, 3, 2), strict=True):
            assert story.writes_to(issue)
            assert (issue.title, issue.labels, issue.body.count("- [x]")) == (
                "Mine now",
                ["bug", "p1"],
                ticks,
            )
            assert issue.body.startswith("Before,  \r\n@me\r\n<!--")
            assert issue.body.endswith("-->\r\n\r\n- [x] After\r\n")


def test_what_a_person_does_while_the_bot_runs_survives(story):
    story.configure(max_new=1)
    findings = [bug("RandomShear", "RandomAffine"), bug("RandomSnow")]
    story.sweep(*findings)

    def meanwhile():
        story.issue.body += "\nA note."
        story.tracker.tick("RandomSnow")

    story.configure(max_new=0)
    story.github.fail("GET kornia/kornia", action=meanwhile)
    assert story.sweep(*findings, version="0.9.0") == ["update", "hold"]
    assert story.issue.body.endswith("A note.")
    assert "- [x]" in "".join(story.held)


@pytest.mark.parametrize("deed", ["withdraws", "deletes", "transfers", "empties"])
def test_an_issue_that_a_person_takes_over_while_the_bot_runs_is_left(story, deed):
    story.sweep(SHEAR)
    story.sweeps(2, passing=[SHEAR])
    issue, moved = story.issue, story.world.add("Moved", story.issue.body, repository="acme/other")
    deeds = {
        "withdraws": lambda: issue.close("not_planned"),
        "deletes": lambda: setattr(issue, "gone", "deleted"),
        "transfers": lambda: setattr(issue, "gone", "acme/other#1"),
        "empties": lambda: setattr(issue, "body", None),
    }
    story.github.fail(f"GET issues/{issue.number}", action=deeds[deed])
    story.sweep(passing=[SHEAR])
    assert (story.writes_to(issue), moved.state, story.result.counts) == ([], "open", {"none": 1})
    assert "while the bot ran" in story.result.warnings[0]


DAMAGE = {
    "no end": lambda body: body.partition("<!-- auditbot:end")[0],
    "no beginning": lambda body: body.partition("-->")[2],
    "a changed state": lambda body: re.sub(r"(auditbot:state .{20}).{4}", r"\1AAAA", body),
    "two blocks": lambda body: body + body,
    "no markers": lambda body: re.sub(r"<!--.*?-->", "", body),
    "no body": lambda body: None,
    "a newer version": lambda body: body.replace(" v1 ", " v2 "),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("which", ["issue", "tracker"])
def test_an_unreadable_marker_leaves_that_issue_alone_and_is_reported(story, which, damage):
    story.sweep(SHEAR)
    issue = getattr(story, which)
    issue.body = DAMAGE[damage](issue.body)
    before = copy.deepcopy(issue)
    for _ in range(2):
        story.sweep(SHEAR, bug("RandomSnow"), version="0.9.0")
        (warning,) = story.result.warnings
        assert f"issue {issue.number} " in warning
        assert ("Upgrade" if "newer" in damage else "Restore") in warning
    assert issue == before
    assert len(story.world.repository().issues) == 3


def test_a_marker_in_someone_elses_issue_is_not_trusted(story):
    story.sweep(SHEAR)
    forged = story.world.add("Mine", story.tracker.body, author=PERSON).close()
    assert story.sweep(SHEAR, bug("RandomSnow", culprit="snow")).count("create") == 1
    assert story.writes_to(forged) == []


def test_another_workflows_issue_is_not_the_bots(story):
    other = story.world.add("Nightly build failed", "See the log.", author=story.world.login)
    assert story.sweep(SHEAR) == ["create"]
    assert (story.writes_to(other), story.result.warnings) == ([], ())


def test_text_that_leaves_no_room_for_the_block_is_kept(story):
    story.sweep(SHEAR)
    story.issue.body += "x" * (65_536 - len(story.issue.body))
    assert story.sweep(passing=[SHEAR]) == ["none"]
    assert "no room" in story.result.warnings[0]
