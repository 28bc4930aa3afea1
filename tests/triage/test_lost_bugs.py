"""Stories in which months of sweeps could lose a bug, file it twice, or never let go of it."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from auditbot.errors import AuditError
from auditbot.records.cases import FAMILIES, Setting
from tests.support.github.routes import error
from tests.support.github.sweeps import FIRST_DAY, bug, looping
from tests.support.github.world import BOT

SHEAR, SNOW = bug("RandomShear"), bug("RandomSnow")
RENAMED = bug("RandomShear", culprit="renamed")
WIDER = bug("RandomShear", *(f"Other{n}" for n in range(5)), culprit="another")
NIGHTLY = "2.15.0.dev20260913"


@pytest.mark.parametrize(("clean_weeks", "action"), [(2, "create"), (0, "hold")])
def test_an_issue_that_a_person_closed_does_not_swallow_a_wider_bug(story, clean_weeks, action):
    story.sweep(SHEAR)
    closed = story.issue.close()
    story.sweeps(clean_weeks, passing=[SHEAR], version="0.9.0")
    assert story.sweep(WIDER, version="1.0.0", days_later=90) == [action]
    assert story.line("another").startswith("- [ ]")
    assert (closed.state, closed.comments) == ("closed", [])


@pytest.mark.parametrize("finding", [SHEAR, RENAMED], ids=["as it was", "renamed"])
def test_a_closed_issue_is_ticked_only_while_its_finding_passes(story, finding):
    story.sweep(SHEAR)
    story.issue.close()
    story.sweeps(2, finding, version="0.9.0")
    story.sweep(unrun=[SHEAR], version="0.9.0")
    assert story.line("Shear").startswith("- [ ]")
    assert "**it still fails** in `kornia/mps/stable` with `0.9.0` and torch `2.13.0`" in story.line("Shear")
    assert "| device-placement | 0 | 0 | 0 |" in story.section("Health")
    story.sweep(passing=[SHEAR], version="0.9.1")
    assert story.line("Shear").startswith("- [x]")
    assert (story.issue.state, len(story.issue.comments)) == ("closed", 1)


def test_a_release_that_was_tagged_before_the_person_closed_it_earns_no_comment(story):
    story.world.repository("kornia/kornia").tags["v0.9.0"] = FIRST_DAY
    story.sweep(SHEAR)
    story.issue.close(at=FIRST_DAY + timedelta(days=10))
    assert story.sweep(SHEAR, version="0.9.0") == ["none"]


def test_an_issue_lapses_when_only_torchs_other_channel_is_swept_and_reopens_if_it_is_seen(story):
    story.configure(max_open=1, nightly=True)
    story.sweeps(4, SHEAR, torch=NIGHTLY)
    assert sorted(story.sweep(SNOW, passing=[SHEAR], days_later=59)) == ["hold", "none"]
    assert sorted(story.sweep(SNOW, passing=[SHEAR], days_later=1)) == ["close", "create"]
    assert "seen only in `kornia/mps/nightly`" in story.issues[0].comments[0][1]
    assert "closed with no proof of a fix" in story.line("Shear")
    assert story.sweep(SHEAR, SNOW).count("reopen") == 1


def test_an_issue_of_a_device_that_is_not_swept_stays_open_but_keeps_no_other_back(story):
    story.configure(max_open=1)
    story.sweep(SHEAR, device="cuda")
    assert sorted(story.sweep(SNOW, passing=[SHEAR], days_later=60)) == ["create", "none"]


def test_a_new_tracker_does_not_take_a_lane_that_it_has_not_met_for_abandoned(story):
    story.configure(nightly=True)
    story.sweeps(2, SHEAR, torch=NIGHTLY, days_later=70)
    story.tracker.gone = "deleted"
    assert story.sweeps(2, passing=[SHEAR]) == ["none", "none"]


def test_after_one_sweep_on_a_newer_torch_the_older_one_files_and_closes_again(story):
    story.sweep(SHEAR, looping("Rain"), torch="2.14.0")
    assert story.sweep(SHEAR, SNOW, passing=[looping("Rain")]).count("create") == 1
    story.sweeps(3, passing=[SHEAR, looping("Rain")], unrun=[SNOW])
    shear, rain, _ = story.issues
    assert (shear.state, rain.state) == ("closed", "open")  # Only 2.14 may have that one.
    story.sweep(passing=[looping("Rain")], unrun=[SNOW], days_later=32)
    assert rain.state == "closed"


def test_one_pass_on_a_newer_torch_does_not_keep_a_regression_closed(story):
    story.sweep(SHEAR)
    story.sweeps(3, passing=[SHEAR], version="0.9.0")
    story.sweep(passing=[SHEAR], version="0.9.0", torch="2.14.0")
    assert story.sweep(SHEAR, version="0.9.1") == ["reopen"]


def test_passes_count_again_once_a_newer_library_has_not_been_swept_for_long(story):
    story.sweep(SHEAR, version="0.10.0")
    story.sweep(passing=[SHEAR], version="0.9.2", days_later=60)
    assert story.sweeps(2, passing=[SHEAR], version="0.9.2") == ["update", "close"]


def test_an_earlier_sweep_on_a_newer_torch_does_not_override_a_later_one(story):
    earlier = story.measure(SNOW, torch="2.14.0")
    story.sweep(SHEAR)
    assert story.triage(earlier).writes == 0


@pytest.mark.parametrize("gone", ["deleted", "acme/other#1"])
@pytest.mark.parametrize("meanwhile", ["nothing", "a full tracker", "no tracker", "a damaged tracker"])
def test_a_vanished_issue_is_not_filed_again_under_a_new_culprit(story, gone, meanwhile):
    story.sweep(SHEAR)
    story.issue.gone = gone
    if meanwhile == "a full tracker":
        story.tracker.body += "x" * 60_500
        story.sweep(*(looping(f"Minor{n}", minor=True) for n in range(25)), unrun=[SHEAR])
        assert "Minor" in story.tracker.body
        assert story.tracker.body.count("- [ ]") < 25
    elif meanwhile == "no tracker":
        story.tracker.gone = "deleted"
    elif meanwhile == "a damaged tracker":
        story.tracker.body = story.tracker.body.partition("<!-- auditbot:end")[0]
    assert story.sweep(SHEAR) + story.sweeps(2, RENAMED) == ["hold"] * 3
    assert "deleted or moved" in story.decision.reason


def test_a_lost_tracker_holds_only_what_was_there_when_it_was_missed(story):
    story.sweep(SHEAR, SNOW)
    story.world.add("A question")
    story.issues[0].gone = story.tracker.gone = "deleted"
    assert sorted(story.sweep(SHEAR, SNOW)) == ["hold", "none"]
    (warning,) = story.result.warnings
    assert "deleted or moved" in warning
    assert warning in story.section("Health")
    assert sorted(story.sweep(SHEAR, SNOW, looping("Rain"))) == ["create", "hold", "none"]


def test_a_deleted_tracker_alone_holds_nothing(story):
    story.sweep(SHEAR)
    story.tracker.gone = "deleted"
    assert sorted(story.sweep(SHEAR, SNOW)) == ["create", "none"]


def test_other_peoples_deleted_issues_hold_nothing_in_a_first_run(story):
    story.world.add("Spam").gone = story.world.add("More spam").gone = "deleted"
    story.world.add("A question")
    assert story.sweep(SHEAR) == ["create"]


def test_a_finding_that_keeps_coming_back_is_called_flaky_and_needs_twelve_passes(story):
    actions = [a for _ in range(6) for a in story.sweep(SHEAR) + story.sweeps(3, passing=[SHEAR])]
    assert (actions.count("close"), actions.count("reopen")) == (2, 2)
    assert "**This finding is flaky:**" in story.issue.body
    assert "passed in 3 of 12 sweeps" in story.issue.body
    assert "so it is flaky" in story.issue.comments[-1][1]
    assert story.sweeps(9, passing=[SHEAR]) == ["update"] * 8 + ["close"]


def test_a_failed_closing_and_one_more_sighting_leave_one_closing_comment(story):
    story.sweep(SHEAR)
    story.sweeps(2, passing=[SHEAR])
    story.github.fail("PATCH", error(502, "Bad Gateway"))
    with pytest.raises(AuditError, match="with 502"):
        story.sweep(passing=[SHEAR])
    story.sweep(SHEAR)
    story.sweeps(3, passing=[SHEAR])
    assert (story.issue.state, len(story.issue.comments)) == ("closed", 1)


@pytest.mark.parametrize(
    ("closer", "reason", "lists_closed_by"),
    [(BOT, "not_planned", True), (BOT, "not_planned", False), ("stale[bot]", "completed", True)],
)
def test_a_stale_bots_closing_is_no_verdict(story, closer, reason, lists_closed_by):
    story.world.lists_closed_by = lists_closed_by
    story.sweep(SHEAR)
    story.issue.close(reason, by=closer)
    assert story.sweep(SHEAR) == ["hold"]
    assert "Shear" not in story.section("E. Withdrawn")
    story.tracker.tick("another bot closed its issue")
    story.sweep(unrun=[SHEAR])
    assert story.sweep(SHEAR) == ["reopen"]
    assert "**held:**" not in story.tracker.body
    assert story.sweeps(3, passing=[SHEAR])[-1] == "close"


def in_setting(finding, setting):
    sightings = (replace(s, setting=setting, family=FAMILIES.get(setting, "")) for s in finding.sightings)
    return replace(finding, settings=(setting,), sightings=tuple(sightings))


@pytest.mark.parametrize("gone", [None, "deleted"])
@pytest.mark.parametrize(("setting", "issues"), [("bfloat16", 1), ("strided", 2), ("plain", 2)])
def test_a_finding_of_another_family_of_settings_is_no_rename(story, gone, setting, issues):
    story.sweep(in_setting(SHEAR, Setting.FLOAT16))
    story.issue.gone = gone
    story.sweep(in_setting(RENAMED, Setting(setting)))
    assert len(story.issues) == issues
