"""Faults in a device's kernels: the parent survives each, and torch gets the blame."""

import pytest

from tests.support.sweeping import config_with_device, selecting, sweep

COLD = {"warm_ms": 0}


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    config = config_with_device(folder, "planted_devices:BrokenKernels", memory_gb=1, workers={"count": 2})
    return sweep(folder / "out", "--library", "kernel_users", "--config", config, "--setting", "plain")


def test_each_broken_kernel_is_one_finding(audit):
    assert audit.causes() == {
        ("crash", "erf"): {"uses_erf", "also_uses_erf"},
        ("crash", "sinh"): {"uses_sinh"},
        ("wrong-result", "cosh"): {"uses_cosh"},
        ("crash", "tan"): {"uses_tan"},
        ("crash", "erfinv"): {"uses_erfinv"},
        ("crash", "repeat_interleave"): {"uses_repeat_interleave"},
        ("crash", "uses_atan"): {"uses_atan"},
        ("missing-op", "log1p"): {"uses_log1p"},
        ("missing-op", "uses_log1p"): {"uses_log1p"},
    }
    assert {audit.finding("crash", kernel)["owner"] for kernel in ("erf", "sinh", "tan")} == {"torch"}


def test_in_a_setting_too_a_broken_kernel_is_torchs_and_an_open_choice_is_no_fault(tmp_path):
    config = config_with_device(tmp_path, "planted_devices:BrokenKernels", library="kernel_users")
    ops = selecting("uses_cosh", "uses_acosh_of_a_row", "writes_twice")
    audit = sweep(tmp_path / "out", "--config", config, *ops, "--setting", "backward", "--setting", "strided")
    assert {(f["owner"], f["culprit"], *f["settings"]) for f in audit.findings if f["settings"]} == {
        ("torch", "aten::sinh", "backward"),
        ("torch", "aten::acosh", "strided"),
    }


def test_a_death_is_recorded_with_its_signal_and_last_words(audit):
    abort = audit.finding("crash", "erf")
    assert abort["error"] == "The process died: SIGABRT"
    assert "buffer is not large enough" in abort["evidence"]["fault"]["log"]
    assert audit.finding("crash", "sinh")["error"] == "The process died: SIGSEGV"


def test_a_gpu_fault_that_only_stderr_shows_is_noticed(audit):
    assert "command buffer exited" in audit.finding("crash", "uses_atan")["error"]


def test_runaway_memory_is_unknown_and_no_finding(audit):
    assert audit.run["skipped"]["kernel_users.uses_asinh"].startswith("out of memory")


def test_a_limit_past_a_size_is_found_at_that_size(audit):
    assert audit.finding("missing-op", "uses_log1p")["evidence"]["shape"] != "base"


def test_an_op_that_is_too_heavy_for_the_large_shapes_is_judged_at_the_small_one(tmp_path):
    (tmp_path / "heavy.py").write_text("def lift(image): return image.repeat(1, 16, 1, 1).expm1()")
    config = config_with_device(tmp_path, "planted_devices:FakeClock", work_gb=0.1, timing=COLD)
    audit = sweep(
        tmp_path / "out", "--library", "heavy", "--config", config, "--setting", "plain", path=[tmp_path]
    )
    assert audit.finding("slow-path", "lift")["evidence"]["shape"] == "256x256"


def test_timing_leaves_torchs_threads_alone(tmp_path):
    """After `set_num_threads`, MKL can hang in a batch of solves. Here the call would fail instead."""
    source = "import torch\ntorch.set_num_threads = None\ndef lift(image): return image[..., :2, :2].neg()"
    (tmp_path / "solving.py").write_text(source)
    config = config_with_device(tmp_path, "planted_devices:FakeClock", timing=COLD)
    audit = sweep(
        tmp_path / "out", "--library", "solving", "--config", config, "--setting", "plain", path=[tmp_path]
    )
    assert {line["outcome"] for line in audit.journal if line["step"] == "time"} == {"pass"}


def test_torchs_findings_have_a_reproducer_that_needs_only_torch(audit):
    for kind, kernel in (("missing-op", "log1p"), ("wrong-result", "cosh"), ("crash", "tan")):
        script = audit.finding(kind, kernel)["repro"]
        assert f"result = torch.ops.aten.{kernel}.default(x0)" in script
        assert "kernel_users" not in script
    assert "kernel_users.uses_log1p(" in audit.finding("missing-op", "uses_log1p")["repro"]


def test_values_that_do_not_matter_are_left_out_of_a_kernels_reproducer(tmp_path):
    (tmp_path / "small.py").write_text("def corner(image): return image[0, 0, :4, :4].clone().tan()")
    config = config_with_device(tmp_path, "planted_devices:BrokenKernels")
    audit = sweep(
        tmp_path / "out", "--library", "small", "--config", config, "--setting", "plain", path=[tmp_path]
    )
    assert "x0 = torch.rand(4, 4).to(device)" in audit.finding("crash", "tan")["repro"]


def test_a_kernel_that_fails_otherwise_on_random_values_keeps_the_librarys_reproducer(audit):
    assert "kernel_users.uses_erfinv(" in audit.finding("crash", "erfinv")["repro"]


def test_random_values_that_a_kernel_must_refuse_never_reach_the_device(audit):
    finding = audit.finding("crash", "repeat_interleave")
    assert finding["error"] == "RuntimeError: it trapped"
    assert "kernel_users.uses_repeat_interleave(" in finding["repro"]


def test_a_slow_kernel_is_a_slow_path(tmp_path):
    config = config_with_device(tmp_path, "planted_devices:FakeClock", workers={"count": 2}, timing=COLD)
    ops = selecting("uses_expm1", "uses_nothing_odd", "many_short_calls")
    audit = sweep(tmp_path / "out", "--library", "kernel_users", "--config", config, *ops, "--setting=plain")
    finding = audit.finding("slow-path", "uses_expm1")
    assert {subject for found in audit.findings for subject in found["subjects"]} == {
        "kernel_users.uses_expm1"
    }
    assert finding["rests_on_timing"]
    for figures in finding["evidence"]["figures"]:
        assert figures["timing"]["verdict"] == figures["first_timing"]["verdict"] == "slower"
        assert len(figures["timing"]["device"]) == 3  # The verdict was clear, so sampling stopped.
    assert audit.run["launch_cost"]["in_chain"] == pytest.approx(2e-5)
