"""`accepted` and `filing.kinds`."""

import json

import pytest
from msgspec.structs import replace

from auditbot.commands.compare import compare_sweeps
from auditbot.config import load_config
from auditbot.config.schema import Accepted
from auditbot.errors import InputError
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import NO_SIBLING
from auditbot.runs.audit import accepted_reasons, idle_entries
from tests.support.github.sweeps import bug, looping, op, sweep

SHEAR, PAIR = bug("RandomShear"), bug("Tilt", "Pan")


def accept(story, *entries):
    story.config_path.write_text(
        json.dumps(json.loads(story.config_path.read_text()) | {"accepted": entries})
    )


def test_it_is_listed_with_its_reason_until_the_entry_goes(story):
    accept(story, {"finding": SHEAR.id, "reason": "ask @someone"}, {"op": "*.Gone", "reason": "old"})
    assert story.sweep(SHEAR) == ["list"]
    assert "accepted: ask `@someone`" in story.section("Accepted")
    assert "RandomShear" not in story.section("A.")
    assert "Entry 2 of `accepted`" in story.section("Health")
    assert [warning[:7] for warning in story.result.warnings] == ["Entry 2"]
    assert not list(story.out.glob("drafts/device-placement-*"))
    accept(story)
    assert story.sweep(SHEAR) == ["create"]


def test_its_closed_issue_is_not_reopened(story):
    story.configure(close_after=1)
    story.sweep(SHEAR)
    story.sweep(passing=[SHEAR])
    accept(story, {"op": "*Shear", "reason": "meant"})
    assert story.sweep(SHEAR) == ["none"]
    assert "accepted: meant" in story.line("RandomShear")


def test_only_the_chosen_kinds_are_filed(story):
    assert set(load_config().filing.kinds) == set(KINDS)
    story.configure(kinds=["device-placement"])
    assert story.sweep(SHEAR, looping("Rain")) == ["create", "list"]
    assert "`filing.kinds` leaves out launch-bound" in story.section("C.")


@pytest.mark.parametrize(
    ("entries", "torch", "is_accepted"),
    [
        ([{"op": "*.Tilt"}], "2.13.0", False),
        ([{"op": "*.Tilt"}, {"op": "kornia.old.Pan"}], "2.13.0", True),
        ([{"op": "*", "kind": "crash"}], "2.13.0", False),
        ([{"op": "*", "torch": "<2.14"}], "2.13.0+cpu", True),
        ([{"op": "*", "torch": "<2.14"}], "2.14.0", False),
        ([{"op": "*", "torch": ">=2.14"}], "2.14.0.dev20260901", True),
    ],
)
def test_every_key_must_match_for_every_op(entries, torch, is_accepted):
    finding = replace(PAIR, aliases=("kornia.old.Pan",))
    assert bool(accepted_reasons([finding], [Accepted("why", **e) for e in entries], torch)) == is_accepted


def test_only_a_whole_sweep_reports_an_idle_entry():
    whole, entries = sweep(PAIR), [Accepted("why", op=op("Tilt"))]
    assert "covers only some ops" in next(idle_entries(whole, entries))
    part = replace(whole, run=replace(whole.run, options=replace(whole.run.options, select=("*Tilt",))))
    assert not list(idle_entries(part, entries))


def test_it_makes_no_comparison_worse():
    old, new = sweep(passing=[SHEAR]), sweep(SHEAR, day=1)
    assert compare_sweeps(old, new).is_worse
    assert not compare_sweeps(old, new, [Accepted("why", finding=SHEAR.id)]).is_worse


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accepted: [{finding: abc}]", r"accepted\[1\] has no reason"),
        ("accepted: [{finding: abc, reason: ' '}]", "reason is empty"),
        ("accepted: [{op: , kind: crash, reason: x}]", "op is empty"),
        ("accepted: [{reason: x}]", "would accept everything"),
        ("accepted: [{op: f, reason: x, torch: before 2.14}]", "no version range"),
        ("accepted: [{op: f, reason: x, torch: 2.14}]", "in quotes"),
        ("accepted: [{opp: f, reason: x}]", "Did you mean op"),
        ("accepted: [abc]", "must hold `key: value`"),
        ("accepted: {op: f, reason: x}", "it is a list"),
        ("filing: {kinds: [crashes]}", "the kinds are wrong-result, crash"),
    ],
)
def test_a_bad_entry_is_refused(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(("why", "stays"), [(NO_SIBLING, False), ("no package exports the op", True)])
def test_a_line_about_what_torch_always_does_leaves_the_tracker_at_once(story, why, stays):
    evidence = replace(SHEAR.evidence, fault=replace(SHEAR.evidence.fault, minor=why))
    story.sweep(replace(SHEAR, minor=True, evidence=evidence))
    assert "RandomShear" in story.section("A.")
    story.sweep(unrun=[SHEAR])
    assert ("RandomShear" in story.section("A.")) == stays
