"""A library with planted faults gives exactly those findings."""

import subprocess
import sys

import pytest

from auditbot.devices.emulated.kernels import falls_back
from tests.support.sweeping import (
    SHUFFLE_IS_MISSING,
    WITHOUT_PATCHES,
    environment,
    needs_a_missing_kernel,
    sweep,
)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return sweep(
        tmp_path_factory.mktemp("planted"),
        "--library",
        "planted",
        "--timeout",
        "4",
        "--setting",
        "plain",
        *WITHOUT_PATCHES,
    )


def test_exactly_the_planted_faults_are_found(audit):
    fallback = {
        ("missing-op", "singular_vectors"): {"singular_vectors"},
        ("missing-op", "linalg_svd"): {"singular_vectors"},
    }
    missing = {("missing-op", "shuffle"): {"shuffle"}, ("missing-op", "channel_shuffle"): {"shuffle"}}
    assert audit.causes() == {
        ("device-placement", "blend_with_ramp"): {"blend_with_ramp", "mirror"},
        ("device-placement", "Tint.forward"): {"Tint"},
        ("device-placement", "silent_check"): {"silent_check"},
        ("unsupported-dtype", "exact_mean"): {"exact_mean"},
        ("launch-bound", "brighten_each"): {"brighten_each"},
        ("wrong-result", "_halve"): {"wrong_on_device"},
        ("wrong-result", "drifts"): {"drifts"},
        ("unsupported-dtype", "DoubleBuffer"): {"DoubleBuffer"},
        ("launch-bound", "peaks"): {"peaks"},
        ("crash", "refuses"): {"refuses"},
        ("crash", "aborts"): {"aborts", "Aborting"},
        ("crash", "hangs"): {"hangs"},
    } | (fallback if falls_back("linalg_svd") else {}) | (missing if SHUFFLE_IS_MISSING else {})


@needs_a_missing_kernel
def test_a_missing_kernel_is_one_finding_for_torch_and_one_for_the_library(audit):
    kernel, workaround = (
        audit.finding("missing-op", "channel_shuffle"),
        audit.finding("missing-op", "shuffle"),
    )
    assert (kernel["owner"], workaround["owner"]) == ("torch", "library")
    assert kernel["aten_op"] == workaround["aten_op"] == "aten::channel_shuffle"
    assert workaround["location"] == "planted/faulty.py:shuffle"


def test_a_placement_finding_names_the_tensor_that_was_left_behind(audit):
    fault = audit.finding("device-placement", "Tint.forward")["evidence"]["fault"]
    assert fault["tensors"] == {"self.color": "cpu", "image": "mps"}
    assert fault["culprit"]["source"] == "return blend(image, self.color)"


def test_a_launch_bound_finding_shows_its_loop_and_its_counts_at_each_shape(audit):
    figures = {
        at["shape"]: at["counts"]
        for at in audit.finding("launch-bound", "brighten_each")["evidence"]["figures"]
    }
    assert {shape: counts["launches"] for shape, counts in figures.items()} == {
        "256x256": 20,
        "1024x1024": 20,
        "batch 8": 153,
    }
    assert "for sample in image" in figures["batch 8"]["lines"][0]["frame"]["source"]


def test_every_subject_was_confirmed_and_every_finding_is_predicted(audit):
    confirmed = {line["op"] for line in audit.journal if line.get("confirms")}
    for finding in audit.findings:
        assert set(finding["subjects"]) <= confirmed
        assert finding["predicted"]
        assert finding["repro"].count("mps") == 1


def test_each_op_is_exercised_or_has_a_reason(audit):
    run = audit.run
    assert run["skipped"].keys() == {"planted.always_fails", "planted.download"}
    assert "on every device" in run["skipped"]["planted.always_fails"]
    assert "needs the network" in run["skipped"]["planted.download"]
    assert run["ops"]["public"] == run["ops"]["exercised"] + 2


def test_a_random_module_runs_at_both_probabilities(audit):
    setups = {
        line["case"]["setup"] for line in audit.journal if line["op"] == "planted.Jitter" and "case" in line
    }
    assert any("p=1.0" in setup for setup in setups)
    assert any("p=0.5" in setup for setup in setups)


def test_a_reproducer_fails_as_a_script_and_passes_on_the_cpu(audit, tmp_path):
    script = tmp_path / "repro.py"
    repro = audit.finding("device-placement", "Tint.forward")["repro"]
    script.write_text(repro)
    emulated = [sys.executable, "-m", "auditbot.emulate", script]
    assert (
        "Expected the same device"
        in subprocess.run(emulated, env=environment(), capture_output=True, text=True).stderr
    )
    script.write_text(repro.replace('device = "mps"', 'device = "cpu"'))
    assert subprocess.run([sys.executable, script], env=environment()).returncode == 0


SHARED_CAUSES = """
import types, torch

class _Base(torch.nn.Module):
    def __init_subclass__(cls):
        name = f"{cls.__name__}.forward"
        code = _Base.forward.__code__.replace(co_name=name, co_qualname=name)
        cls.forward = types.FunctionType(code, globals())

    def forward(self, image):
        return image.double().float()

class Left(_Base): pass
class Right(_Base): pass

def _polish(corner):
    for _ in range(149):
        corner = corner.neg()
    return corner

def shine(image): return _polish(image[0, 0, 0, :4].abs())
def buff(image): return _polish(image[0, 0, 0, :4].sign())
"""


def test_a_method_copied_into_subclasses_is_one_cause_and_so_is_a_helper_just_under_the_limit(tmp_path):
    (tmp_path / "copied.py").write_text(SHARED_CAUSES)
    config = tmp_path / "config.yaml"
    config.write_text("{library: copied, device: emulated-mps, timing: {min_lost_ms: 1}}")
    audit = sweep(tmp_path / "out", "--config", config, "--setting", "plain", path=[tmp_path])
    assert audit.causes() == {
        ("unsupported-dtype", "_Base.forward"): {"Left", "Right"},
        ("launch-bound", "_polish"): {"shine", "buff"},
    }
