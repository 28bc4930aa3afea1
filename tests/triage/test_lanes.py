"""What a virtual GPU and a nightly may file, and a project that moves from one machine to another."""

import pytest

from tests.support.github.sweeps import bug

SHEAR = bug("RandomShear")
CRASH = bug("RandomCrop", kind="crash", error="The process died: SIGABRT")
WAYS = {"own": {}, "hosted": {"virtual": True}, "linux": {"device": "emulated-mps"}}
NIGHTLY = {"torch": "2.15.0.dev20260913"}


def test_a_virtual_gpu_files_what_the_host_raises_and_lists_the_rest(story):
    assert story.sweep(CRASH, SHEAR, virtual=True) == ["list", "create"]
    assert "a virtual GPU shows it" in story.line("RandomCrop")
    assert story.sweeps(3, passing=[SHEAR], virtual=True)[-1] == "close"


def test_a_virtual_gpu_neither_refreshes_nor_closes_nor_reopens_a_crash(story):
    story.sweep(CRASH)
    body = story.issue.body
    story.sweep(CRASH, virtual=True, version="0.9.0")
    story.sweeps(12, passing=[CRASH], virtual=True)
    assert (story.issue.state, story.issue.body) == ("open", body)
    assert story.sweeps(3, passing=[CRASH])[-1] == "close"
    assert story.sweep(CRASH, virtual=True) == ["none"]
    assert "still fails" not in story.tracker.body


def test_a_crash_that_a_virtual_gpu_showed_first_closes_without_it(story):
    story.sweep(CRASH, virtual=True)
    assert story.sweep(CRASH) == ["create"]
    assert story.sweeps(3, passing=[CRASH])[-1] == "close"


@pytest.mark.parametrize("is_seen_again", [True, False])
@pytest.mark.parametrize(("old", "new"), [(a, b) for a in WAYS for b in WAYS if a != b])
def test_a_project_that_moves_gets_no_second_issue_and_its_fix_closes_the_first(
    story, old, new, is_seen_again
):
    story.configure(predicted=True)
    story.sweep(SHEAR, **WAYS[old])
    story.sweeps(is_seen_again, SHEAR, **WAYS[new])
    story.sweeps(3, passing=[SHEAR], days_later=25, **WAYS[new])
    assert (story.issue.state == "closed") == (is_seen_again or new != "linux")


def test_after_a_move_the_same_op_failing_at_another_line_is_held(story):
    story.configure(predicted=True)
    story.sweep(SHEAR, **WAYS["linux"])
    elsewhere = bug("RandomShear", culprit="helper", error="RuntimeError: Placeholder storage is missing")
    story.sweep(elsewhere, **WAYS["hosted"])
    assert (len(story.issues), len(story.held)) == (1, 1)


def test_a_nightly_does_not_file_what_a_release_no_longer_shows(story):
    story.configure(max_new=0)
    story.sweep(SHEAR)
    story.sweep(SHEAR, **NIGHTLY)
    story.sweep(passing=[SHEAR])
    story.configure(max_new=1)
    assert story.sweep(SHEAR, **NIGHTLY) == ["list"]


def test_what_only_a_nightly_shows_is_listed_until_a_release_shows_it(story):
    assert story.sweep(SHEAR, **NIGHTLY) == ["list"]
    assert "`filing.nightly` is off" in story.line("RandomShear").replace("\\", "")
    assert story.sweep(SHEAR) == ["create"]
    assert story.sweeps(3, passing=[SHEAR], days_later=25)[-1] == "close"
    assert story.sweep(SHEAR, **NIGHTLY) == ["none"]
    story.configure(nightly=True)
    assert story.sweep(SHEAR, **NIGHTLY) == ["reopen"]


def test_a_nightly_may_file_what_a_release_has_shown_too(story):
    story.configure(max_new=0)
    story.sweep(SHEAR)
    story.configure(max_new=1)
    assert story.sweep(SHEAR, **NIGHTLY) == ["create"]
