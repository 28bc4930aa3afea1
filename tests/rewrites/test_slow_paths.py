"""kornia 0.8.3 on a device with an M1's costs. The clock is fake: this tests logic, not MPS."""

import shutil
import subprocess
import sys

import pytest

from tests.support.sweeping import auditbot, config_with_device, environment, old_kornia, selecting, sweep

pytestmark = pytest.mark.slow

SLOW = {
    "rgb_to_yuv420": ("aten::mean", "kornia/color/yuv.py", ".mean((-1, -2))"),
    "total_variation": ("aten::sum", "kornia/losses/total_variation.py", "res1.sum(dim=reduce_axes)"),
    "dilation": ("aten::max", "kornia/morphology/morphology.py", "torch.max(output + neighborhood"),
    "equalize_clahe": ("aten::histc", "kornia/core/utils.py", "torch.histc("),
}
LOOPS = ("draw_line", "RandomRain", "RandomCrop")


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m1")
    config = config_with_device(
        folder,
        "m1_costs:M1",
        timing={"min_samples": 1, "max_samples": 1, "cpu_threads": 1, "warm_ms": 0},
        explain={"costliest": 0},
        catalog={"max_variants": 0},  # Only the call that scales is timed.
    )
    return sweep(
        folder / "out",
        "--config",
        config,
        "--setting",
        "plain",
        *selecting(*SLOW, *LOOPS, "rgb_to_grayscale"),
        path=[old_kornia()],
    )


def slow_path(audit, op, owner="library"):
    [finding] = [
        found
        for found in audit.findings
        if (found["kind"], found["owner"]) == ("slow-path", owner) and found["subjects"][0].endswith(f".{op}")
    ]
    return finding


@pytest.mark.parametrize("op", SLOW)
def test_each_names_its_kernel_and_line(audit, op):
    kernel, file, source = SLOW[op]
    finding = slow_path(audit, op)
    frame = finding["evidence"]["kernel"]["frame"]
    assert (finding["aten_op"], frame["file"]) == (kernel, file)
    assert source in frame["source"]


def test_seven_speed_issues_of_the_original_audit_merit_one(audit):
    issues = [f for f in audit.findings if f["owner"] == "library" and not f["tracker_only"]]
    speed = [f for f in issues if f["kind"] in ("slow-path", "launch-bound")]
    assert {op.rpartition(".")[2] for finding in speed for op in finding["subjects"]} == {*SLOW, *LOOPS}


def test_a_healthy_op_has_no_finding(audit):
    assert not [found for found in audit.findings if "kornia.color.rgb_to_grayscale" in found["subjects"]]


@pytest.mark.parametrize(
    ("op", "code"),
    [
        ("rgb_to_yuv420", "avg_pool2d"),
        ("total_variation", "res2.flatten(-2).sum(-1)"),
    ],
)
def test_the_fix_was_verified(audit, op, code):
    fix = slow_path(audit, op)["evidence"]["fixes"][0]
    assert code in fix["rewrite"]["diff"]
    assert fix["gradient_difference"] is not None
    assert {"3 seeds", "another shape", "float64"} <= set(fix["checked"])


def test_a_faster_engine_that_refuses_a_kernel_of_another_dtype_is_rejected(audit):
    tries = [m for m in audit.journal if m["op"].endswith(".dilation") and m["step"] == "verify"]
    assert any("bias type (double)" in each["reason"] for each in tries)
    assert not slow_path(audit, "dilation")["evidence"]["fixes"]


def test_pooling_keeps_the_ranks_that_the_op_takes(audit):
    assert {"one dim fewer", "one dim more"} <= set(
        slow_path(audit, "rgb_to_yuv420")["evidence"]["fixes"][0]["checked"]
    )


def test_a_kernel_that_loses_alone_has_a_script_without_the_library(audit, tmp_path):
    finding = slow_path(audit, "rgb_to_yuv420", "torch")
    assert "kornia" not in finding["repro"]
    assert ".as_strided((1, 2, 512, 512, 2, 2)," in finding["repro"]
    assert len(finding["evidence"]["figures"]) == 3
    (tmp_path / "repro.py").write_text(finding["repro"])
    command = [sys.executable, "-m", "auditbot.emulate", tmp_path / "repro.py"]
    printed = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout
    assert [line.partition(":")[0] for line in printed.splitlines()] == ["cpu", "mps"]


def test_the_draft_explains_and_shows_the_fix(audit, tmp_path):
    # Drafts show no device times of a predicted finding, so these pass for measured.
    run = shutil.copytree(audit.path, tmp_path / "run")
    for path in run.glob("*.json"):
        path.write_text(path.read_text().replace('"predicted": true', '"predicted": false'))
    assert auditbot("triage", "--dry-run", "--run", run, "--out", tmp_path).returncode == 0
    [draft] = [path.read_text() for path in (tmp_path / "drafts").glob("slow-path-rgb_to_yuv420-*")]
    for words in (
        "## Where the time goes",
        "unexplained",
        "```diff",
        "Not checked:",
    ):
        assert words in draft
    assert "auditbot check kornia.color.rgb_to_yuv420 --device planted" in draft
