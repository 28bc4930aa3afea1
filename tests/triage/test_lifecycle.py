"""What happens to the bot's own issue, sweep after sweep."""

from datetime import timedelta

import pytest

from tests.support.github.sweeps import FIRST_DAY, bug, looping, op

SHEAR = bug("RandomShear")
BOTH = bug("RandomShear", "RandomAffine")
NIGHTLY = "2.15.0.dev20260913"


def fix(story, finding=SHEAR, version="0.9.2"):
    story.sweep(finding)
    assert story.sweeps(3, passing=[finding], version=version) == ["update", "update", "close"]


def test_a_finding_that_is_still_there_is_refreshed_only_beyond_noise(story):
    story.sweep(looping("Rain", 800))
    assert story.sweep(looping("Rain", 900)) == ["none"]
    assert story.writes_to(story.issue) == []
    assert story.sweep(looping("Rain", 2400)) == ["update"]
    assert "2,400" in story.issue.body
    assert story.issue.comments == []


def test_a_renamed_culprit_adopts_the_issue(story):
    story.sweep(BOTH)
    renamed = bug("RandomShear", culprit="_shear_bound")
    assert story.sweep(renamed, passing=[bug("RandomAffine")], version="0.9.0") == ["update"]
    assert story.decision.match == "own"
    assert "_shear_bound" in story.issue.body
    assert story.sweep(renamed, version="0.9.0") == ["none"]


def test_a_partial_sweep_cannot_tell_a_rename_so_the_finding_waits_for_a_whole_one(story):
    story.sweep(BOTH)
    renamed = bug("RandomShear", culprit="_shear_bound")
    assert sorted(story.sweep(renamed, unrun=[BOTH])) == ["hold", "none"]
    assert story.sweep(renamed, passing=[bug("RandomAffine")]) == ["update"]
    assert "**held:**" not in story.tracker.body


def test_a_finding_that_was_held_beside_an_issue_does_not_adopt_it(story):
    story.configure(max_new=1)
    other = bug("RandomShear", culprit="other")
    story.sweep(BOTH, other)
    assert sorted(story.sweep(other, passing=[bug("RandomAffine")])) == ["create", "none"]


@pytest.mark.parametrize(
    "findings",
    [
        [bug("RandomShear", culprit="other", error="ValueError: devices differ")],
        [bug("RandomShear", culprit="other", kind="unsupported-dtype")],
        [bug("RandomSnow", culprit="other")],
        [bug("RandomShear", culprit="other"), SHEAR],
    ],
    ids=["another error", "another kind", "other subjects", "the old fingerprint is still there"],
)
def test_another_problem_adopts_nothing(story, findings):
    story.sweep(SHEAR)
    story.sweep(*findings, unrun=[SHEAR])
    assert len(story.issues) == 2


def test_three_passes_close_it_with_one_comment(story):
    fix(story)
    story.sweeps(2, passing=[SHEAR], version="0.9.2")
    assert (story.issue.state, story.issue.state_reason) == ("closed", "completed")
    assert ["0.9.2" in text for _, text in story.issue.comments] == [True]
    assert "- [x]" in story.section("A.")


def test_passes_must_be_in_a_row_but_an_unknown_does_not_break_the_row(story):
    story.sweep(SHEAR)
    story.sweeps(2, passing=[SHEAR])
    story.sweep(SHEAR)
    assert story.sweeps(2, passing=[SHEAR]) == ["update", "update"]
    assert story.sweeps(3, unrun=[SHEAR]) == ["none"] * 3
    assert story.sweep(passing=[SHEAR]) == ["close"]


def test_one_passing_sweep_counts_once(story):
    story.sweep(SHEAR)
    story.sweep(passing=[SHEAR])
    for _ in range(3):
        assert story.triage(story.last_run).writes == 0


def test_a_partial_sweep_forgets_no_subject(story):
    story.sweep(BOTH)
    assert story.sweep(SHEAR, unrun=[BOTH]) == ["none"]
    assert story.sweeps(3, passing=[SHEAR], unrun=[BOTH]) == ["none"] * 3
    assert op("RandomAffine") in story.issue.body
    assert op("RandomAffine") in story.decision.reason


def test_removing_all_subjects_closes_it_and_removing_some_does_not(story):
    story.sweep(BOTH)
    assert story.sweep(unrun=[SHEAR], version="0.9.0") == ["none"]
    assert story.sweep(version="1.0.0") == ["close"]
    assert ["public any more" in text for _, text in story.issue.comments] == [True]


def test_an_older_release_that_lacks_the_op_does_not_close_it(story):
    story.sweep(SHEAR)
    assert story.sweep(version="0.7.3", device="cuda") == ["none"]


def test_a_fix_in_the_nightly_does_not_close_what_stable_still_hits(story):
    story.sweep(SHEAR)
    story.sweep(SHEAR, torch=NIGHTLY)
    assert "close" not in story.sweeps(4, passing=[SHEAR], torch=NIGHTLY)
    assert story.sweeps(3, passing=[SHEAR])[-1] == "close"


@pytest.mark.parametrize("device", ["cuda", "emulated-mps"])
def test_a_lane_that_never_saw_it_closes_nothing(story, device):
    story.configure(predicted=True)
    story.sweep(SHEAR)
    assert story.sweeps(4, passing=[SHEAR], device=device, days_later=30) == ["none"] * 4


def test_a_lane_stops_counting_sixty_days_after_its_last_sweep(story):
    story.sweep(SHEAR, torch=NIGHTLY)
    story.sweep(SHEAR)
    story.sweep(SHEAR, torch=NIGHTLY, days_later=50)
    assert "close" not in story.sweeps(3, passing=[SHEAR])
    assert story.sweep(passing=[SHEAR], days_later=38) == ["none"]
    assert story.sweep(passing=[SHEAR], days_later=1) == ["close"]


def test_lanes_do_not_take_turns_in_the_evidence_but_a_measurement_replaces_a_prediction(story):
    story.configure(predicted=True)
    story.sweep(SHEAR, device="emulated-mps")
    story.sweep(SHEAR)
    assert "Predicted, not seen" not in story.issue.body
    story.sweep(SHEAR, device="cuda")
    assert "raises on MPS" in story.issue.body
    for device in ("emulated-mps", "mps", "cuda"):
        assert story.sweep(SHEAR, device=device) == ["none"]


def test_a_finding_that_comes_back_reopens_its_issue_with_both_versions(story):
    fix(story)
    story.sweep(passing=[SHEAR], version="0.9.3")
    assert story.sweep(SHEAR, version="0.9.4") == ["reopen"]
    _, comment = story.issue.comments[-1]
    assert story.issue.state == "open"
    assert "| Last good | `0.9.3` |" in comment
    assert "| First bad | `0.9.4` |" in comment
    assert "- [x]" not in story.tracker.body
    assert story.sweeps(3, passing=[SHEAR], version="0.9.5")[-1] == "close"
    assert len(story.issue.comments) == 3


@pytest.mark.parametrize(
    "older",
    [
        {"version": "0.8.3"},
        {"version": "0.8.3", "days_later": 100},
        {"version": "0.8.3", "device": "cuda"},
        {"version": "0.9.3", "torch": "2.12.0"},
    ],
)
def test_older_versions_leave_it_closed(story, older):
    fix(story)
    assert story.sweep(SHEAR, **older) == ["none"]
    assert (story.issue.state, len(story.issue.comments)) == ("closed", 1)


def test_an_older_sweep_neither_files_nor_passes(story):
    story.sweep(SHEAR, version="0.10.0")
    for _ in range(3):
        story.sweep(bug("RandomSnow"), passing=[SHEAR], version="0.9.2")
        assert story.github.writes == []


@pytest.mark.parametrize("reason", ["not_planned", "duplicate"])
def test_a_person_withdraws_it_for_good_for_the_subjects_it_listed(story, reason):
    story.sweep(SHEAR)
    story.issue.close(reason)
    assert story.sweep(SHEAR, version="0.9.0") == ["none"]
    assert story.sweep(bug("RandomShear", culprit="renamed"), version="0.9.1") == ["none"]
    assert "RandomShear" in story.section("E. Withdrawn")

    assert story.sweep(BOTH, version="0.9.2") == ["hold"]
    story.tracker.tick("RandomAffine")
    assert story.sweep(BOTH, version="0.9.2") == ["create"]
    assert story.sweep(BOTH, version="0.9.2") == ["none"]
    withdrawn, new = story.issues
    assert (withdrawn.state, withdrawn.comments) == ("closed", [])
    assert new.body.partition("## Affected ops")[2].partition("##")[0].count("kornia.") == 1


def test_a_person_closed_it_as_fixed_and_hears_once_that_a_later_version_fails(story):
    story.sweep(SHEAR)
    story.issue.close()
    assert story.sweep(SHEAR, torch="2.14.0") == ["none"]
    story.sweep(SHEAR, version="0.9.0")
    story.sweep(SHEAR, version="0.9.1")
    assert story.issue.state == "closed"
    assert ["0.9.0" in text for _, text in story.issue.comments] == [True]


def test_a_commit_from_before_the_person_closed_it_is_not_later(story):
    story.sweep(SHEAR, commit_date=FIRST_DAY)
    story.issue.close(at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(SHEAR, commit_date=FIRST_DAY + timedelta(days=9)) == ["none"]
    assert story.sweep(SHEAR, commit_date=FIRST_DAY + timedelta(days=11)) == ["update"]


@pytest.mark.parametrize("closer", ["the bot", "a person", "a person, after the bot reopened it"])
def test_an_issue_that_a_person_reopened_is_never_closed_again(story, closer):
    if closer == "a person":
        story.sweep(SHEAR)
    else:
        fix(story)
    if "after" in closer:
        story.sweep(SHEAR, version="0.9.2")
    if closer != "the bot":
        story.issue.close()
    story.issue.reopen()
    story.sweeps(4, passing=[SHEAR], version="0.9.2")
    story.sweep(version="1.0.0")
    assert story.issue.state == "open"


@pytest.mark.parametrize("lists_closed_by", [True, False])
def test_the_bot_does_not_reopen_what_a_person_closed_after_it(story, lists_closed_by):
    story.world.lists_closed_by = lists_closed_by
    fix(story)
    story.issue.reopen()
    story.issue.close()
    story.sweep(SHEAR, version="0.9.3")
    assert story.issue.state == "closed"


def test_a_locked_issue_is_closed_without_a_comment(story):
    story.sweep(SHEAR)
    story.issue.locked = True
    story.sweeps(3, passing=[SHEAR])
    assert (story.issue.state, story.issue.comments) == ("closed", [])


@pytest.mark.parametrize("gone", ["deleted", "acme/other#1"])
def test_an_issue_that_was_deleted_or_transferred_is_not_filed_again_unasked(story, gone):
    story.sweep(SHEAR)
    story.issue.gone = gone
    assert story.sweeps(2, SHEAR) == ["hold", "hold"]
    story.tracker.tick("RandomShear")
    assert story.sweeps(2, SHEAR) == ["create", "none"]
