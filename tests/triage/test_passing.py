"""What proves that a finding is gone."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from auditbot.records.cases import CallId, Setting
from auditbot.records.causes import Cause
from auditbot.records.measurements import Fault, Timing
from auditbot.records.state import LaneHistory, Stamp
from auditbot.runs.audit import merge_sweeps
from auditbot.runs.coverage import Coverage
from auditbot.runs.order import is_older, lane_name
from tests.support.github.sweeps import FIRST_DAY, bug, looping, measurement, slow, sweep

SHEAR, RAIN, WRONG = bug("RandomShear"), looping("Rain"), bug("Warp", kind="wrong-result")
(SEEN,), (COUNTED,) = SHEAR.sightings, RAIN.sightings
OFF_DEVICE = measurement(SEEN, "unknown", reason="no tensor reached the device", on_device=False)


def passes(finding, *measurements, found=()):
    lane = LaneHistory(seen=Stamp("old"), subjects=finding.subjects, sightings=finding.sightings)
    made = replace(sweep(measurements=measurements, unrun=[finding]), findings=tuple(found))
    return Coverage(made).passes(Cause.of_finding(finding), lane)


def failing(kind, **more):
    return measurement(SEEN, "fail", faults=(Fault(kind=kind, error="Error", **more),))


@pytest.mark.parametrize(
    ("measurements", "expected"),
    [
        ([measurement(SEEN)], True),
        ([], False),
        ([measurement(replace(SEEN, placement="inputs"))], False),
        ([measurement(replace(SEEN, shape="batch 8"))], False),
        ([measurement(replace(SEEN, step="count"))], False),
        ([measurement(SEEN), measurement(SEEN, "unknown")], False),
        ([measurement(SEEN), OFF_DEVICE], True),
        ([OFF_DEVICE], False),
        ([measurement(SEEN), measurement(replace(SEEN, shape="batch 8"), "unknown")], True),
        ([measurement(SEEN), failing("device-placement")], False),
        ([failing("crash")], False),
        ([failing("missing-op", fallback=True)], True),
    ],
)
def test_an_error_passes_only_where_it_was_seen_and_nothing_masks_it(measurements, expected):
    assert passes(SHEAR, *measurements) == expected


def test_a_finding_of_the_same_kind_under_another_culprit_is_no_pass():
    assert not passes(SHEAR, measurement(SEEN), found=[bug("RandomShear", culprit="other")])


def test_wrong_values_pass_only_if_values_were_checked():
    assert passes(WRONG, measurement(WRONG.sightings[0]))
    assert not passes(WRONG, measurement(WRONG.sightings[0], outcome="unknown", code="random-values"))


def test_speed_does_not_pass_while_it_is_in_doubt():
    counted, elsewhere = measurement(COUNTED), replace(COUNTED, shape="256x256")
    unclear = measurement(replace(elsewhere, step="time"), timing=Timing((1,), (1,), 1, "unclear"))
    assert passes(RAIN, counted)
    assert not passes(RAIN, counted, measurement(elsewhere, "unknown", confirms=True))
    assert not passes(RAIN, counted, unclear)


def test_a_subject_without_sightings_needs_all_its_cases_clean():
    bare = replace(SHEAR, sightings=())
    assert passes(bare, measurement(SEEN))
    assert not passes(bare, measurement(SEEN), measurement(replace(SEEN, placement="inputs"), "unknown"))


def test_a_finding_from_a_file_passes_only_in_the_settings_of_its_family():
    def tried(setting, outcome="pass", **more):
        made = measurement(SEEN, outcome, **more)
        return replace(made, case=replace(made.case, setting=setting))

    bare = replace(SHEAR, sightings=(), settings=(Setting.STRIDED,))
    plain, strided = measurement(SEEN), tried(Setting.STRIDED)
    no_image = tried(Setting.CHANNELS_LAST, "unknown", code="not-applicable")
    assert not passes(bare, plain)
    assert not passes(bare, plain, tried(Setting.CHANNELS_LAST))
    assert not passes(bare, plain, tried(Setting.STRIDED, "unknown", code="out-of-time"), no_image)
    assert passes(bare, plain, strided, no_image)


@pytest.mark.parametrize(("verdict", "expected"), [("slower", False), ("not slower", True)])
def test_a_slow_path_does_not_pass_while_its_loss_is_unexplained(verdict, expected):
    finding = slow("Median")
    [seen] = finding.sightings
    timed = measurement(seen, timing=Timing((1,), (9,), 1, verdict))
    cut_short = measurement(replace(seen, step="attribute"), "unknown", code="out-of-time")
    assert passes(finding, timed, cut_short) == expected


def test_an_op_that_moved_is_not_removed():
    journal = Coverage(sweep(measurements=[measurement(replace(SEEN, op="kornia.moved.RandomShear"))]))
    assert not journal.is_removed(SEEN.op)
    assert journal.is_removed("kornia.augmentation.Gone")


def test_an_op_whose_module_cannot_be_imported_is_not_removed():
    made = sweep()
    broken = {"kornia.feature.lightglue": "No module named 'x'"}
    journal = Coverage(replace(made, run=replace(made.run, broken_modules=broken)))
    assert not journal.is_removed("kornia.feature.LightGlue")
    assert journal.is_removed("kornia.color.gone")


def test_sweeps_are_ordered_by_library_commit_torch_and_start():
    later = FIRST_DAY.replace(month=6)
    in_order = [
        Stamp("a", "not a version", later, "9.0", later),
        Stamp("b", "0.9.2", later, "2.15.0", later),
        Stamp("c", "0.10.0", FIRST_DAY.replace(tzinfo=None), "2.15.0", later),
        Stamp("d", "0.10.0", later, "2.9.1+cu128", later),
        Stamp("e", "0.10.0", later, "2.13.0+cu128", FIRST_DAY),
        Stamp("f", "0.10.0", later, "2.13.0+cpu", later),
    ]
    for first, one in enumerate(in_order):
        assert [is_older(one, other) for other in in_order] == [first < n for n in range(len(in_order))]


@pytest.mark.parametrize(
    ("torch", "channel"),
    [("2.13.0+cpu", "stable"), ("2.15.0.dev20260913", "nightly"), ("2.15.0a0+gitabc", "nightly")],
)
def test_the_torch_channel_makes_the_lane(torch, channel):
    assert lane_name("kornia", "mps", torch) == f"kornia/mps/{channel}"


FAILED, SIBLING, UNLIKE = CallId("failed", "outline"), CallId("sibling", "outline"), CallId("unlike", "other")


def of_call(call, outcome="pass", **more):
    made = measurement(SEEN, outcome, **more)
    return replace(made, case=replace(made.case, call_id=call))


@pytest.mark.parametrize(
    ("measurements", "expected"),
    [
        ([of_call(FAILED)], True),
        ([of_call(UNLIKE)], False),
        ([of_call(SIBLING)], True),
        ([of_call(FAILED, "unknown"), of_call(SIBLING)], False),
        ([of_call(FAILED), of_call(UNLIKE, "unknown")], True),
        ([of_call(FAILED, "unknown", reason="fails on the CPU too"), of_call(UNLIKE)], True),
        ([of_call(FAILED, "unknown", reason="fails on the CPU too")], False),
    ],
)
def test_only_the_call_that_showed_it_or_an_equivalent_one_can_pass(measurements, expected):
    assert passes(replace(SHEAR, sightings=(replace(SEEN, call=FAILED),)), *measurements) == expected


def test_shards_keep_the_reason_for_which_an_op_was_skipped():
    reasons = ({"kornia.a": "needs the network"}, {"kornia.a": "in another shard"})
    for order in (reasons, reasons[::-1]):
        shards = [sweep(shard=(number, 2)) for number in (1, 2)]
        runs = {
            Path(str(number)): replace(shard, run=replace(shard.run, id="one", skipped=skipped))
            for number, (shard, skipped) in enumerate(zip(shards, order, strict=True))
        }
        assert merge_sweeps(runs).run.skipped == reasons[0]
