"""Where the bot cannot tell, it neither files nor closes."""

import pytest
from msgspec.structs import replace

from auditbot.records.verdicts import Reason
from tests.support.github.sweeps import bug, measurement, missing_kernel
from tests.support.github.world import PERSON

SHEAR = bug("RandomShear")
OTHER_WORDS = "RuntimeError: Passed CPU tensor to MPS op"


def moved(finding, op):
    return replace(finding, subjects=(op,), sightings=(replace(finding.sightings[0], op=op),))


def test_no_unknown_outcome_closes_an_issue(story):
    wrong = bug("Warp", kind="wrong-result")
    story.configure(close_after=1)
    story.sweep(wrong)
    for code in Reason:
        unknown = measurement(wrong.sightings[0], "unknown", code=code)
        assert story.sweep(measurements=[unknown], days_later=1) == ["none"], code
    assert story.sweep(passing=[wrong]) == ["close"]


@pytest.mark.parametrize(("error", "state"), [("result is not finite", "closed"), ("result differs", "open")])
def test_a_finite_result_whose_digits_are_in_doubt_closes_only_an_issue_about_nan(story, error, state):
    filed, minor = (
        bug("Warp", kind="wrong-result", error=error),
        bug("Blur", kind="wrong-result", error=error),
    )
    story.configure(close_after=1)
    story.sweep(filed, replace(minor, minor=True))
    story.sweep(
        measurements=[measurement(f.sightings[0], "unknown", code=Reason.ROUNDING) for f in (filed, minor)]
    )
    assert (story.issue.state, "Blur" in story.tracker.body) == (state, state == "open")


def test_earlier_passes_do_not_close_an_issue_in_a_sweep_that_cannot_judge_it(story):
    story.sweep(SHEAR, device="cuda")
    story.sweep(SHEAR)
    story.sweeps(3, passing=[SHEAR])
    assert story.sweep(unrun=[SHEAR], days_later=60) == ["none"]
    assert story.sweep(passing=[SHEAR]) == ["close"]


def test_an_op_that_moved_beside_a_namesake_is_not_taken_for_removed(story):
    story.sweep(SHEAR)
    namesakes = [moved(SHEAR, f"kornia.{module}.RandomShear") for module in ("one", "other")]
    assert story.sweep(unrun=namesakes, version="0.9.0") == ["none"]


def test_an_issue_follows_an_op_that_moved_without_an_alias(story):
    story.sweep(SHEAR)
    assert story.sweep(moved(bug("RandomShear", culprit="new"), "kornia.moved.RandomShear")) == ["update"]


def test_an_issue_follows_its_culprit_into_another_module_although_the_error_is_reworded(story):
    story.sweep(SHEAR)
    elsewhere = replace(SHEAR, id="moved", culprit="kornia.moved:RandomShear.forward", error=OTHER_WORDS)
    assert story.sweep(elsewhere) == ["update"]


def test_a_rename_that_another_lane_shows_first_is_not_filed_twice(story):
    story.sweep(bug("RandomShear", error=OTHER_WORDS))
    story.sweep(SHEAR, device="cuda")
    assert story.sweep(bug("RandomShear", culprit="moved"), device="cuda").count("hold") == 1
    assert story.sweep(bug("RandomShear", culprit="moved", error=OTHER_WORDS)) == ["update"]
    story.sweep(bug("RandomShear", culprit="moved"), device="cuda")
    assert (story.decision.match, len(story.issues)) == ("own", 1)


def test_a_crash_that_a_later_release_gives_a_better_kind_keeps_its_issue_and_closes_it(story):
    error = "TypeError: unsupported operand type(s) for /: 'Tensor' and '{}'"
    story.sweep(bug("RandomShear", kind="crash", error=error.format("DeviceTensor")))
    known = bug("RandomShear", kind="unsupported-dtype", error=error.format("Tensor"))
    assert story.sweep(known) == ["update"]
    for _ in range(3):
        story.sweep(passing=[known])
    assert [issue.state for issue in story.issues] == ["closed"]


def test_a_crash_with_another_error_is_another_issue(story):
    story.sweep(bug("RandomShear", kind="crash", error="IndexError: index out of range"))
    assert "create" in story.sweep(SHEAR)


def test_a_withdrawn_finding_is_held_when_its_culprit_and_its_error_both_change(story):
    story.sweep(SHEAR)
    story.issue.close("not_planned")
    assert story.sweep(bug("RandomShear", culprit="moved", error=OTHER_WORDS)) == ["hold"]


def test_a_rename_does_not_file_an_unreadable_issue_again(story):
    story.sweep(SHEAR)
    story.issue.body = story.issue.body.partition("<!-- auditbot:state")[0]
    story.sweep(bug("RandomShear", culprit="moved"))
    assert len(story.issues) == 1


def test_no_lane_stops_counting_while_the_tracker_cannot_say_when_it_was_swept(story):
    story.sweep(SHEAR)
    story.sweep(SHEAR, device="cuda")
    story.tracker.body = story.tracker.body.partition("<!-- auditbot:end")[0]
    for _ in range(3):
        story.sweep(SHEAR, days_later=30)
        story.sweep(passing=[SHEAR], device="cuda", days_later=0)
    assert story.issue.state == "open"


def test_a_tick_files_once_even_if_that_issue_is_deleted(story):
    story.configure(max_new=0)
    story.sweep(SHEAR)
    story.tracker.tick("RandomShear")
    assert story.sweep(SHEAR) == ["create"]
    story.issue.gone = "deleted"
    assert story.sweeps(2, SHEAR) == ["hold", "hold"]


@pytest.mark.parametrize(("person_too", "state"), [(True, "open"), (False, "closed")])
def test_a_person_whose_token_the_bot_uses_can_still_keep_an_issue_open(story, person_too, state):
    story.world.login = PERSON
    story.configure("github", logins=[PERSON])
    story.configure(close_after=1)
    story.sweep(SHEAR)
    story.sweep(passing=[SHEAR])
    assert story.sweep(SHEAR) == ["reopen"]
    if person_too:
        story.issue.close().reopen()
    story.sweep(passing=[SHEAR])
    assert story.issue.state == state


def test_closing_the_tracker_while_the_bot_reads_pauses_that_run(story):
    story.sweep(SHEAR)
    story.github.fail("GET kornia/kornia", action=story.tracker.close)
    story.sweep(SHEAR, bug("RandomSnow"))
    assert (story.github.writes, story.result.counts) == ([], {"none": 2})


def test_a_trackers_line_follows_a_culprit_that_moved(story):
    story.configure(max_new=0)
    story.sweep(bug("Tilt", culprit="old"), bug("Other"))
    story.sweep(bug("Tilt", culprit="new"), unrun=[bug("Other")])
    held = "".join(story.held)
    assert ("in `old`" in held, "in `new`" in held, "Other" in held) == (False, True, True)


OLD, NEW = bug("Tilt", culprit="old"), bug("Tilt", culprit="new")
ELSEWHERE = replace(NEW, sightings=(replace(NEW.sightings[0], placement="inputs"),))


@pytest.mark.parametrize(
    ("first", "second", "ticks"),
    [
        ([OLD, NEW], [NEW], False),
        ([OLD], [ELSEWHERE], False),
        ([replace(OLD, minor=True)], [NEW], True),
        ([replace(OLD, rests_on_timing=True)], [NEW], False),
        ([missing_kernel("linalg_eig")], [missing_kernel("linalg_qr")], False),
    ],
    ids=["seen beside it", "another case", "ticked", "timed", "a kernel"],
)
def test_a_line_stays_when_another_finding_only_shares_its_op(story, first, second, ticks):
    story.configure(max_new=0)
    story.sweep(*first)
    tracker = story.torch_tracker if first[0].owner == "torch" else story.tracker
    if ticks:
        tracker.body = tracker.body.replace("- [ ]", "- [x]")
    story.sweep(*second)
    assert first[0].id in tracker.body
