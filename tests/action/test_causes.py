"""What the filer does with a bisected cause, week after week."""

import re

import pytest
from msgspec.structs import replace

from auditbot.records.findings import Bisected
from auditbot.triage.markers import visible_text
from tests.support.github.sweeps import bug, missing_kernel

GOOD, BAD, OTHER = "a" * 40, "b" * 40, "c" * 40
COMMIT = Bisected(
    op="kornia.Shear", over="commits", last_good=GOOD, first_bad=BAD, exact=True, subject="Speed up"
)
NIGHTLY = replace(COMMIT, over="torch", last_good="2.15.0.dev20260912", first_bad="2.15.0.dev20260913")
SHEAR = bug("Shear")


def caused(cause=COMMIT, finding=SHEAR, **changes):
    return replace(finding, cause=replace(cause, **changes))


def test_the_cause_outlasts_new_evidence_and_a_repeat_writes_nothing(story):
    assert story.sweep(caused()) == ["create"]
    assert story.sweeps(2, SHEAR) + story.sweep(caused()) == ["none"] * 3
    assert story.sweep(SHEAR, version="0.9.0") == ["update"]
    assert "`0.9.0`, torch" in story.issue.body
    assert f"**It came with commit {BAD} (`Speed up`).**" in story.issue.body


def test_a_later_sweep_adds_a_range_and_then_the_exact_commit(story):
    story.sweep(SHEAR)
    assert story.sweep(caused(exact=False, first_bad=OTHER)) == ["update"]
    assert f"a commit after {GOOD}, up to {OTHER}" in story.issue.body
    assert "Speed up" not in visible_text(story.issue.body)
    assert story.sweep(caused()) + story.sweep(caused(exact=False, first_bad=OTHER)) == ["update", "none"]
    assert f"with commit {BAD}" in story.issue.body


def test_a_finding_that_was_held_is_filed_with_its_cause(story):
    story.configure(max_new=0)
    assert story.sweep(caused()) == ["hold"]
    assert f"came with commit `{BAD[:12]}`" in story.line("Shear")
    story.configure(max_new=1)
    assert story.sweep(SHEAR) == ["create"]
    assert f"with commit {BAD}" in story.issue.body


@pytest.mark.parametrize("back", [SHEAR, caused(first_bad=OTHER)])
def test_a_finding_that_comes_back_does_not_blame_the_old_commit(story, back):
    story.sweep(caused())
    assert story.sweeps(3, passing=[SHEAR])[-1] == "close"
    assert story.sweep(back) == ["reopen"]
    assert BAD not in story.issue.body
    assert (OTHER in story.issue.body) == bool(back.cause)


def test_any_shard_may_bring_the_cause(story):
    runs = (story.measure(finding, shard=(i, 2), days_later=0) for i, finding in ((1, SHEAR), (2, caused())))
    story.triage(*runs)
    assert f"with commit {BAD}" in story.issue.body


def test_a_nightly_is_named_in_the_issue_and_for_a_kernel_in_the_tracker_and_the_draft(story):
    story.configure(nightly=True)
    nightly = replace(NIGHTLY, torch_commits=(GOOD, BAD), predicted=True)
    story.sweep(caused(nightly), caused(nightly, missing_kernel()), torch="2.15.0.dev20260914")
    [draft] = story.out.glob("drafts/torch-missing-op-*")
    for text in (story.issue.body, draft.read_text()):
        assert "**It came with torch `2.15.0.dev20260913`.**" in text
        assert "so this is predicted" in text
        assert f"/pytorch/pytorch/compare/{GOOD}...{BAD})" in text
    assert "came with torch `2.15.0.dev20260913` (predicted)" in story.torch_tracker.body
    assert "2.15.0.dev20260913" in story.result.report.read_text()


@pytest.mark.parametrize(
    "subject",
    [
        "Merge pull request #12 from someone/topic",
        "Fix by @someone <someone@example.invalid> (#12)",
        "` #12 ``\n<!-- auditbot:end v1 x --> " + "long " * 20_000,
    ],
    ids=["a merge", "a handle", "markup"],
)
def test_a_subject_names_nobody_and_links_nothing(story, subject):
    story.sweep(caused(subject=subject))
    [line] = [line for line in story.issue.body.splitlines() if "It came with" in line]
    assert "someone" not in line
    assert "#12" in line
    assert "#" not in re.sub(r"(`+).*?(?<!`)\1(?!`)", "", line)
    assert story.sweep(SHEAR) == ["none"]


@pytest.mark.parametrize(
    "finding",
    [
        caused(first_bad="@everyone"),
        caused(NIGHTLY, last_good="1 @everyone"),
        caused(torch_commits=("@everyone", BAD)),
    ],
)
def test_a_cause_that_is_no_commit_or_version_is_left_out_and_the_finding_is_filed(story, finding):
    assert story.sweep(finding) == ["create"]
    assert "@everyone" not in story.issue.body + story.tracker.body
