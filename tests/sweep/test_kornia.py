"""Real kornia: the bugs of 0.8.3 are found, and are gone where they were fixed."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.support.sweeping import WITHOUT_PATCHES, old_kornia, recent_kornia, selecting, short_names, sweep

pytestmark = pytest.mark.slow

FAIL_ON_CUDA = [
    entry["op"]
    for entry in json.loads((Path(__file__).parent.parent / "data" / "cuda-failures-0.8.3.json").read_text())
]
POLICIES = {"AutoAugment", "RandAugment", "TrivialAugment"}
LAUNCH_BOUND = {
    *("draw_line", "RandomRain", "RandomCrop", "HausdorffERLoss"),
    *("KMeans", "equalize_clahe", "ScaleSpaceDetector", "jpeg_codec_differentiable"),
}
HEALTHY = {"gaussian_blur2d", "sobel", "rgb_to_hsv", "rgb_to_grayscale", "warp_affine"}
FIXED = {
    "RandomShear",
    "RandomLinearIllumination",
    "find_essential",
    "draw_line",
    "RandomRain",
    "equalize_clahe",
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    ops = selecting(*POLICIES, *LAUNCH_BOUND, *HEALTHY, "find_essential")
    ops += [word for name in FAIL_ON_CUDA for word in ("--select", name)]
    return sweep(
        tmp_path_factory.mktemp("old"), *ops, "--setting", "plain", *WITHOUT_PATCHES, path=[old_kornia()]
    )


def of_kind(audit, kind):
    return [finding for finding in audit.findings if finding["kind"] == kind]


def test_the_ops_that_fail_on_a_real_gpu_make_at_most_ten_findings(old):
    covering = [
        finding
        for finding in of_kind(old, "device-placement")
        if set(finding["subjects"]) & set(FAIL_ON_CUDA) and not finding["tracker_only"]
    ]
    assert {subject for finding in covering for subject in finding["subjects"]} >= set(FAIL_ON_CUDA)
    # An op also joins the findings of its later errors, which a real GPU never reached.
    faults = (fault for line in old.journal if line["op"] in FAIL_ON_CUDA for fault in line.get("faults", ()))
    first = {fault["culprit"]["function"] for fault in faults if "culprit" in fault and "behind" not in fault}
    assert 0 < len([finding for finding in covering if finding["culprit"] in first]) <= 10


def test_the_policies_share_the_shear_samplers_finding(old):
    assert old.causes()["device-placement", "ShearGenerator.make_samplers"] >= POLICIES | {"RandomShear"}


def test_a_statement_of_several_lines_is_shown_whole(old):
    culprit = old.finding("device-placement", "ShearGenerator.make_samplers")["evidence"]["fault"]["culprit"]
    assert culprit["source"].startswith("_shear = torch.stack([_range_bound(")


def test_the_module_that_holds_a_tensor_is_blamed_and_not_the_function_that_was_handed_it(old):
    finding = old.finding("device-placement", "Rotate.forward")
    assert finding["location"] == "kornia/geometry/transform/affwarp.py:Rotate.forward"
    assert finding["evidence"]["fault"]["frames"][-1]["function"].endswith(":get_rotation_matrix2d")


def test_find_essential_lacks_a_kernel(old):
    owners = {f["owner"] for f in of_kind(old, "missing-op") if f["aten_op"] == "aten::_linalg_eigvals"}
    assert owners == {"library", "torch"}


def test_launch_bound_ops_are_told_from_ordinary_ones(old):
    flagged = {name for finding in of_kind(old, "launch-bound") for name in short_names(finding)}
    assert flagged >= LAUNCH_BOUND
    assert not flagged & HEALTHY
    assert {name.rpartition(".")[2] for name in old.run["exercised"]} >= HEALTHY


def test_only_growth_merits_an_issue_without_a_timing(old):
    assert not old.finding("launch-bound", "draw_line")["tracker_only"]
    assert old.finding("launch-bound", "jpeg_codec_differentiable")["tracker_only"]


def test_a_deprecated_name_is_an_alias_and_no_op_of_its_own(old):
    names = [*old.run["exercised"], *old.run["skipped"]]
    assert [name for name in names if fnmatchcase(name, "*.draw_line")] == ["kornia.image.draw_line"]
    assert "kornia.utils.draw_line" in old.finding("launch-bound", "draw_line")["aliases"]


def test_what_was_fixed_is_gone(tmp_path):
    new = sweep(tmp_path, *selecting(*FIXED), "--setting", "plain")
    assert new.run["ops"]["exercised"] == len(FIXED)
    assert [f for f in new.findings if not f["evidence"].get("suspect")] == []


def test_faults_in_settings_are_found_in_a_recent_release(tmp_path):
    ops = selecting("SIFTFeatureScaleSpace", "laf_to_boundary_points")
    audit = sweep(
        tmp_path,
        *ops,
        "--setting",
        "autocast",
        "--setting",
        "channels_last",
        *WITHOUT_PATCHES,
        path=[recent_kornia()],
    )
    assert {(*short_names(f), *f["settings"]) for f in audit.findings} == {
        ("SIFTFeatureScaleSpace", "autocast"),
        ("laf_to_boundary_points", "autocast"),
        ("laf_to_boundary_points", "channels_last"),
    }
