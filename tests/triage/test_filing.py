"""From a new finding to its issue: the caps, and what people have already reported."""

from datetime import timedelta

import pytest

from auditbot.errors import AuditError
from tests.support.github.routes import error
from tests.support.github.sweeps import FIRST_DAY, MIXED_DEVICES, bug, looping, missing_kernel, slow
from tests.support.github.world import HOME

SHEAR = bug("RandomShear")
FIVE = [bug(*(f"Op{first}x{n}" for n in range(5 - first))) for first in range(5)]  # by rank


def report(story, repository="kornia/kornia", **more):
    title = "RandomShear crashes on MPS: tensors on different devices"
    return story.world.add(title, f"```\n{MIXED_DEVICES}\n```", repository=repository, **more)


def test_a_new_finding_is_filed_and_tracked(story):
    assert story.sweep(SHEAR) == ["create"]
    assert story.decision.match == "new"
    assert story.issue.labels == ["auditbot"]
    assert f"#{story.issue.number}" in story.section("A.")
    assert story.result.tracker_url.endswith(f"/{HOME}/issues/{story.tracker.number}")
    assert (story.result.counts, story.result.writes) == ({"create": 1}, 2)


def test_a_finding_that_rests_on_timing_waits_for_a_second_sweep(story):
    assert story.sweep(slow("Dilate")) == ["hold"]
    assert story.triage(story.last_run).counts == {"hold": 1}
    assert story.sweep(slow("Dilate", 6)) == ["create"]
    assert "loses 50 ms to the CPU" in story.issue.title


def test_a_pass_between_two_slow_sweeps_starts_the_wait_again(story):
    story.sweep(slow("Dilate"))
    story.sweep(passing=[slow("Dilate")])
    assert story.sweep(slow("Dilate")) == ["hold"]


def test_findings_over_max_new_are_held_by_rank_and_a_tick_files_one(story):
    assert story.sweep(*reversed(FIVE)) == ["create"] * 3 + ["hold"] * 2
    assert "".join(story.held).index("Op3x0") < "".join(story.held).index("Op4x0")
    story.configure(max_new=0)
    story.tracker.tick("Op4x0")
    assert story.sweep(*FIVE) == ["none"] * 3 + ["hold", "create"]
    assert "Op4x0" in story.issues[-1].title
    assert "Op4x0" not in "".join(story.held)


def test_max_open_holds_findings_until_an_issue_is_closed(story):
    story.configure(max_open=4)
    story.sweep(*FIVE)
    assert story.sweep(*FIVE)[3:] == ["create", "hold"]
    assert story.sweep(*FIVE)[4:] == ["hold"]
    story.issues[0].close("not_planned")
    assert story.sweep(*FIVE)[4:] == ["create"]


def test_a_plan_over_max_writes_sends_the_first_and_the_tracker(story):
    story.configure(max_new=5, max_writes=3)
    assert story.sweep(*FIVE) == ["create"] * 2 + ["hold"] * 3
    assert len(story.github.writes) == 3
    assert "Op4x0" in "".join(story.held)
    assert story.sweep(*FIVE) == ["none"] * 2 + ["create"] * 2 + ["hold"]


def test_a_comment_counts_as_a_write(story):
    story.sweep(*FIVE[:3])
    story.sweeps(2, passing=FIVE)
    story.configure(max_writes=4)
    assert story.sweep(passing=FIVE) == ["close", "none", "none"]
    assert len(story.github.writes) == 3


@pytest.mark.parametrize(("failing", "healthy", "broken"), [(51, 48, True), (50, 49, False), (60, 20, False)])
def test_one_error_in_most_of_a_hundred_ops_means_a_broken_runner(story, failing, healthy, broken):
    crashes = [
        bug(f"Op{n}", kind="crash", error=f"RuntimeError: no buffer of {n} bytes") for n in range(failing)
    ]
    run = story.measure(*crashes, passing=[bug(f"Fine{n}") for n in range(healthy)])
    result = story.cli("--run", run, "--repo", HOME)
    assert (result.exit_code, bool(story.github.writes)) == ((3, False) if broken else (0, True))
    assert ("runner looks broken: 51 of 100" in result.output) == broken


@pytest.mark.parametrize("more", [{}, {"pull_request": True}, {"repository": HOME}])
def test_someones_open_report_is_linked_and_never_touched(story, more):
    theirs = report(story, **more)
    assert story.sweeps(2, SHEAR) == ["link", "link"]
    assert story.decision.issues == (f"{theirs.repository}#1",)
    assert ("(#1)" if theirs.repository == HOME else "kornia/kornia/issues/1") in story.section("A.")
    assert (story.issues, theirs.comments, story.writes_to(theirs) if more.get("repository") else []) == (
        [],
        [],
        [],
    )


def test_someones_issue_closed_as_not_planned_is_withdrawn(story):
    report(story).close("not_planned")
    assert story.sweep(SHEAR) == ["list"]
    assert "RandomShear" in story.section("E. Withdrawn")
    story.tracker.tick("RandomShear")
    assert story.sweep(SHEAR) == ["list"]


@pytest.mark.parametrize(("commit_day", "action"), [(5, "link"), (15, "hold"), (None, "hold")])
def test_someones_fix_is_linked_only_if_it_is_newer_than_the_audited_code(story, commit_day, action):
    report(story).close(at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(SHEAR, commit_date=commit_day and FIRST_DAY + timedelta(days=commit_day)) == [action]
    assert story.decision.match == "duplicate"
    assert ("regression" in story.decision.reason) == (action == "hold")


def test_someones_fix_after_the_tag_of_the_audited_release_is_linked(story):
    story.world.repository("kornia/kornia").tags["v0.8.3"] = FIRST_DAY
    report(story).close(at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(SHEAR) == ["link"]


def test_someones_issue_that_a_stale_bot_closed_is_no_refusal(story):
    report(story, repository=HOME).close("not_planned", by="stale[bot]")
    assert story.sweep(SHEAR) == ["hold"]
    # GitHub may tick a box when the #N on its line is closed, and this tick would file.
    assert f"[`{HOME}#1`](https://redirect.github.com/{HOME}/issues/1)" in "".join(story.held)


def test_the_tracker_keeps_the_score_and_a_kind_that_is_mostly_withdrawn_is_held(story):
    story.configure(max_new=5)
    story.sweep(*FIVE)
    first, second, third, fourth, _ = story.issues
    first.close("not_planned")
    second.close("duplicate")
    fourth.close()
    assert story.sweep(SHEAR, passing=FIVE).count("create") == 1
    assert "| device-placement | 1 | 2 | 3 |" in story.section("Health")

    third.close("not_planned")
    story.issues[-1].close("not_planned")
    assert sorted(story.sweep(bug("Snow"), looping("Rain"), unrun=FIVE)) == ["create", "hold", "none"]
    why = "people withdrew 3 of the last 5 device-placement issues"
    assert (why in story.line("Snow"), why in story.section("Health")) == (True, True)
    story.tracker.tick("Snow")
    assert story.sweep(bug("Snow"), unrun=[*FIVE, looping("Rain")]).count("create") == 1
    assert story.sweep(bug("Fog"), unrun=[*FIVE, looping("Rain")]).count("create") == 1


def test_a_pull_request_that_was_not_merged_is_no_fix(story):
    report(story, pull_request=True).close(None, at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(SHEAR, commit_date=FIRST_DAY) == ["hold"]


def test_a_tick_that_meant_done_files_nothing_when_the_row_is_later_held(story):
    theirs = report(story)
    story.sweep(SHEAR)
    story.tracker.tick("RandomShear")
    theirs.close()
    assert story.sweeps(2, SHEAR) == ["hold", "hold"]


def test_a_possible_duplicate_is_held_with_its_candidates_until_a_tick(story):
    story.world.add("RandomShear does not work on MPS", "It just fails.", repository="kornia/kornia")
    assert story.sweep(SHEAR) == ["hold"]
    assert story.decision.match == "possible"
    assert "kornia/kornia#1" in "".join(story.held)
    story.tracker.tick("RandomShear")
    assert story.sweep(SHEAR) == ["create"]
    assert "kornia/kornia#1" in story.issue.body


def test_a_failed_look_for_duplicates_holds_new_findings_and_keeps_old_links(story):
    report(story)
    story.sweep(SHEAR)
    story.github.fail("GET kornia/kornia", error(502, "Bad Gateway"), times=99)
    assert story.sweep(SHEAR, FIVE[0]) == ["hold", "link"]
    assert story.result.plan.decisions[0].match == "unchecked"
    story.tracker.tick("Op0x0")
    assert story.sweep(SHEAR, FIVE[0]) == ["create", "link"]


def test_torch_findings_go_into_one_issue_of_ours(story):
    story.world.add("[MPS] Add aten::linalg_eig", missing_kernel().error, repository="pytorch/pytorch")
    assert sorted(story.sweep(missing_kernel(), missing_kernel("kthvalue"))) == ["link", "list"]
    assert "https://redirect.github.com/pytorch/pytorch/issues/1" in story.torch_tracker.body
    assert "kthvalue" in story.torch_tracker.body
    assert story.issues == []
    assert all(write.path.startswith(f"/repos/{HOME}/") for write in story.github.writes)


def test_a_closed_torch_tracker_is_left_closed_and_pauses_nothing(story):
    story.sweep(missing_kernel())
    story.torch_tracker.close()
    assert story.sweep(SHEAR, missing_kernel("kthvalue")) == ["create", "list"]
    assert story.writes_to(story.torch_tracker) == []


def test_a_minor_finding_is_only_a_line_and_leaves_after_three_passes(story):
    minor = looping("Crop", minor=True)
    assert story.sweep(minor) == ["list"]
    story.sweeps(2, passing=[minor])
    assert "passed in the last 2 of 3" in story.section("C.")
    story.sweep(passing=[minor])
    assert "Crop" not in story.tracker.body


def test_predicted_findings_are_filed_only_when_the_config_says_so(story):
    assert story.sweep(SHEAR, device="emulated-mps") == ["list"]
    assert story.github.writes == []
    story.configure(predicted=True)
    assert story.sweep(SHEAR, device="emulated-mps") == ["create"]
    assert story.issue.title.endswith("(predicted)")


def test_closing_the_tracker_pauses_the_bot(story):
    story.sweep(SHEAR)
    story.tracker.close()
    result = story.cli("--run", story.measure(SHEAR, *FIVE), "--repo", HOME)
    assert (result.exit_code, story.github.writes) == (0, [])
    assert "paused" in result.output
    story.tracker.reopen()
    assert story.sweep(SHEAR, FIVE[0]) == ["create", "none"]


def test_the_tracker_keeps_the_top_rows_and_every_tick(story):
    story.configure(max_new=0)
    story.sweep(*FIVE)
    story.tracker.tick("Op4x0")
    story.configure(tracker_rows=2)
    story.sweep(*FIVE[:4], unrun=FIVE)
    assert [f"Op{n}x0" in story.tracker.body for n in range(5)] == [True, True, False, False, True]


def test_a_broken_runner_fails_a_dry_run_too(story):
    run = story.measure(bug(*(f"Op{n}" for n in range(100))))
    with pytest.raises(AuditError, match="runner looks broken"):
        story.triage(run, dry_run=True)
