"""A replay beside a sweep, in triage."""

import pytest
from msgspec.structs import replace

from auditbot.commands.compare import compare_sweeps
from auditbot.errors import InputError
from auditbot.records.causes import Cause
from auditbot.records.findings import Sighting
from auditbot.records.measurements import Fault, Measurement, Timing
from auditbot.records.replays import Replayed, ReplayTotals, Tally
from auditbot.records.runs import OpTotals, Sweep
from auditbot.records.state import LaneHistory, Stamp, TrackerState
from auditbot.runs.audit import merge_sweeps
from auditbot.runs.coverage import Coverage
from auditbot.triage import markers
from tests.support.github.story import story
from tests.support.github.sweeps import bug, missing_kernel, save, sweep

__all__ = ["story"]

SWEPT, SHEAR = missing_kernel(), bug("RandomShear")
KERNEL, SHAPES = "torch.ops.aten.linalg_eig", "linalg_eig.default([3, 3])"
REPLAYED = replace(SWEPT, subjects=(KERNEL,), sightings=(Sighting(KERNEL, "replay", "transposed", SHAPES),))


def replay(*findings, measurements=(), **how):
    totals = ReplayTotals(partial=False, tally=Tally(), signatures=1, overloads=1, float64=0)
    run = replace(sweep(**how).run, id="replay", ops=OpTotals(0, 0, 0), exercised=(), replay=totals)
    return Sweep(run, tuple(measurements), findings)


def line(variant="transposed", outcome="pass", **more):
    replayed = Replayed("signature", variant, SHAPES)
    return Measurement(op="aten::linalg_eig", step="replay", outcome=outcome, replayed=replayed, **more)


def passes(finding, run, kind=None):
    lane = LaneHistory(seen=Stamp("old"), subjects=finding.subjects, sightings=finding.sightings)
    return Coverage(run).passes(Cause.of_finding(replace(finding, kind=kind or finding.kind)), lane)


def test_a_sweep_and_a_replay_of_one_kernel_are_one_finding_of_that_sweep():
    swept = sweep(SWEPT, SHEAR)
    merged = merge_sweeps({"replay": replay(REPLAYED), "sweep": swept})
    assert merged == merge_sweeps({"sweep": swept, "replay": replay(REPLAYED)})
    assert (merged.run.id, merged.run.ops) == (swept.run.id, swept.run.ops)
    assert [set(f.subjects) for f in merged.findings] == [{*SHEAR.subjects}, {KERNEL, *SWEPT.subjects}]


def test_a_replay_alone_keeps_the_trackers_count_of_ops(story):
    story.sweep(SHEAR)
    before = markers.read_block(story.tracker.body, TrackerState).state.lanes
    story.triage(save(replay(REPLAYED, day=30), story.folder / "replay"))
    assert [lane.ops.exercised for lane in before.values()] == [2]
    assert markers.read_block(story.tracker.body, TrackerState).state.lanes == before


def test_a_replay_under_another_torch_is_refused():
    with pytest.raises(InputError, match="their torch is"):
        merge_sweeps({"replay": replay(torch="2.14.0"), "sweep": sweep()})


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([line()], True),
        ([], False),
        ([line("as recorded")], False),
        ([line(), line(outcome="unknown", reason="out of memory")], False),
        ([line(), line(outcome="unknown", reason="fails on the CPU too: IndexError")], True),
        ([line(), line(outcome="fail", faults=(Fault(kind="crash", error="SIGABRT"),))], False),
    ],
)
def test_a_replays_finding_passes_when_that_call_runs_clean(lines, expected):
    alone = replay(measurements=lines)
    assert passes(REPLAYED, alone) == expected
    assert passes(REPLAYED, merge_sweeps({"sweep": sweep(), "replay": alone})) == expected


@pytest.mark.parametrize(("verdict", "expected"), [("not slower", True), ("unclear", False), (None, False)])
def test_a_slow_kernel_passes_only_by_a_clear_timing(verdict, expected):
    timing = verdict and Timing((1,), (1,), 1, verdict)
    assert passes(REPLAYED, replay(measurements=[line(), line(timing=timing)]), "slow-path") == expected


@pytest.mark.parametrize(("before", "is_new"), [([line()], True), ([line("as recorded")], False)])
def test_between_two_replays_a_finding_is_new_if_that_call_passed_before(before, is_new):
    old, new = replay(measurements=before), replay(REPLAYED, torch="2.14.0")
    assert bool(compare_sweeps(old, new).new) == is_new
    assert bool(compare_sweeps(new, old).fixed) == is_new


def test_neither_kind_of_run_says_anything_about_the_others_findings():
    for finding, run in ((SWEPT, replay(measurements=[line()])), (REPLAYED, sweep(passing=[SWEPT]))):
        assert not passes(finding, run)
        assert not Coverage(run).is_removed(finding.subjects[0])
