"""Several --run folders."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auditbot.runs.audit import merge_sweeps
from tests.support.github.sweeps import bug, measurement, op, sweep

LEFT, RIGHT, BOTH = (bug(*names, culprit="shared") for names in (["Left"], ["Right"], ["Left", "Right"]))


def shards(story, first=(LEFT,), second=(RIGHT,), **how):
    return (
        story.measure(*first, shard=(1, 2), unrun=[BOTH], **how),
        story.measure(*second, shard=(2, 2), unrun=[BOTH], days_later=0, **how),
    )


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("xyz"), st.integers(1, 3)), max_size=9), st.permutations([1, 2, 3]))
def test_shards_in_any_order_give_the_findings_of_the_whole_sweep(placed, order):
    def findings(*parts):
        names = {
            cause: [f"Op{n}" for n, (c, part) in enumerate(placed) if c == cause and part in parts]
            for cause in "xyz"
        }
        return [bug(*ops, culprit=cause) for cause, ops in names.items() if ops]

    def merged(parts):
        return merge_sweeps({part: sweep(*findings(part), shard=(part, 3)) for part in parts})

    assert merged(order) == merged([1, 2, 3])
    assert {(f.id, f.subjects, f.sightings) for f in merged(order).findings} == {
        (f.id, f.subjects, f.sightings) for f in findings(1, 2, 3)
    }
    assert merged(order).run.notes == ()


def test_a_cause_in_two_shards_is_one_issue_and_each_shard_counts_no_further(story):
    runs = shards(story)
    assert story.triage(*runs).counts == {"create": 1}
    assert op("Left") in story.issue.body
    assert op("Right") in story.issue.body
    assert [story.triage(run).writes for run in runs] == [0, 0]


def test_a_missing_shard_leaves_its_ops_unknown_and_is_reported(story):
    story.triage(*shards(story))
    for _ in range(3):
        result = story.triage(story.measure(shard=(1, 2), passing=[LEFT], unrun=[BOTH]))
    assert story.issue.state == "open"
    assert "Missing shard 2/2" in result.warnings[0]
    assert "Missing shard 2/2" in story.section("Health")


def test_out_may_be_one_of_the_runs(story):
    first, second = shards(story)
    story.out = first
    assert [story.triage(first, second, first).writes for _ in range(2)] == [2, 0]
    assert (first / "run.json").exists()


def edit_run(folder, **changes):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SPOILS = {
    "not a run folder": lambda folder: (folder / "run.json").unlink(),
    "Cannot read": lambda folder: (folder / "results.jsonl").unlink(),
    "is damaged": lambda folder: (folder / "findings.json").write_text('{"findings": [{'),
    "Upgrade auditbot": lambda folder: edit_run(folder, format=2),
    "was interrupted": lambda folder: edit_run(folder, finished=None),
    "of different sweeps": lambda folder: edit_run(folder, id="another"),
    "the same part": lambda f: edit_run(f, options={"shard": [1, 2], "timeout_s": 1, "config_digest": ""}),
}


@pytest.mark.parametrize("message", SPOILS)
def test_a_bad_folder_is_refused_by_name(story, message):
    first, second = shards(story)
    SPOILS[message](second)
    result = story.cli("--dry-run", "--run", first, "--run", second)
    assert (result.exit_code, story.github.log, story.out.exists()) == (2, [], False)
    assert message in result.output
    assert str(second) in result.output


@pytest.mark.parametrize("culprits", [("shared", "shared"), ("warp2d", "warp3d")], ids=["shards", "siblings"])
@pytest.mark.parametrize("errors", [("is not finite", "differs"), ("differs", "is not finite")])
def test_an_issue_about_nan_and_wrong_values_needs_more_than_finite_ones(story, culprits, errors):
    parts = [
        bug(name, culprit=culprit, kind="wrong-result", error=f"The result {error}")
        for name, culprit, error in zip(("Left", "Right"), culprits, errors, strict=True)
    ]
    story.configure(close_after=1)
    story.triage(*shards(story, parts[:1], parts[1:]))
    finite = [measurement(part.sightings[0], "unknown", code="rounding") for part in parts]
    story.triage(story.measure(measurements=finite))
    assert [issue.state for issue in story.issues] == ["open"]
    story.triage(story.measure(passing=parts))
    assert [issue.state for issue in story.issues] == ["closed"]


@pytest.mark.parametrize("errors", [("is not finite", "differs"), ("differs", "is not finite")])
def test_wrong_values_are_not_forgotten_when_another_sweep_shows_only_nan(story, errors):
    first, second = (
        bug(name, culprit="shared", kind="wrong-result", error=f"The result {error}")
        for name, error in zip(("Left", "Right"), errors, strict=True)
    )
    story.configure(close_after=1)
    story.sweep(first, unrun=[second])
    story.sweep(second, unrun=[first])
    story.sweep(
        measurements=[measurement(f.sightings[0], "unknown", code="rounding") for f in (first, second)]
    )
    assert story.issue.state == "open"
