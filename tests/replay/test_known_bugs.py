"""The real command, on a device with the triggers of fifteen public bugs. It guards known triggers only."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sweeping import Folder, auditbot, config_with_device, environment

SUITES = Path(__file__).parent / "suites"
RECORDED = "as recorded"
# Two of the fifteen are in avg_pool2d, and a kernel has one finding of a kind.
EXPECTED = {
    ("wrong-result", "avg_pool2d"): RECORDED,
    ("crash", "mm"): "sliced from a large tensor",
    ("slow-path", "max_pool3d_with_indices"): "past 2^18 elements",
    ("missing-op", "hardshrink"): RECORDED,
    ("wrong-result", "where"): "transposed",
    ("wrong-result", "linear"): "transposed",
    ("wrong-result", "native_batch_norm"): "channels_last with a slice of channels",
    ("wrong-result", "convolution"): "channels_last with a slice of channels",
    ("wrong-result", "div"): "with a scalar on the CPU",
    ("wrong-result", "constant_pad_nd"): "past 2^16 in the last two dims",
    ("crash", "sum"): RECORDED,
    ("wrong-result", "clamp"): RECORDED,
    ("crash", "_linalg_svd"): "past 2^13 elements",
    ("wrong-result", "adaptive_max_pool2d"): RECORDED,
}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    config = config_with_device(folder, "known_kernel_bugs:KnownBugs", library="ordinary_layers")
    return ["replay", "--out", folder / "run", "--config", config, "--", SUITES / "ordinary_calls.py"]


@pytest.fixture(scope="module")
def run(command):
    done = auditbot(*command)
    assert done.returncode == 0, done.stderr
    return Folder(command[2])


def replayed(run, kind, kernel):
    return run.finding(kind, kernel)["evidence"]["replay"]


def test_each_bug_is_reported_with_what_showed_it_and_nothing_else_is(run):
    assert {cause: replayed(run, *cause)["variant"] for cause in run.causes()} == EXPECTED
    assert run.finding("crash", "mm")["subjects"] == ["ordinary_layers.project"]
    assert run.finding("wrong-result", "avg_pool2d")["subjects"] == [
        "ordinary_layers.halve",
        "ordinary_layers.smooth",
    ]


def test_each_reproducer_fails_on_that_device_and_passes_on_the_cpu(run):
    script = [sys.executable, SUITES / "run_reproducers.py", run.path / "findings.json"]
    done = subprocess.run(script, capture_output=True, text=True, env=environment(), timeout=200, check=True)
    assert json.loads(done.stdout) == {f"aten::{kernel}": [True, False] for _, kernel in EXPECTED}
    assert not any("ordinary_layers" in f["repro"] or "auditbot" in f["repro"] for f in run.findings)


def test_a_call_is_shrunk_to_the_threshold_and_shown_beside_one_that_passes(run):
    large = replayed(run, "crash", "_linalg_svd")
    assert ("[110, 3, 5, 5]" in large["smallest"], "[109, 3, 5, 5]" in large["neighbour"]) == (True, True)
    aborting = replayed(run, "crash", "sum")
    assert ("dim=[-2]" in aborting["smallest"], "dim=[3]" in aborting["neighbour"]) == (True, True)


def test_only_the_bug_that_needs_an_earlier_call_is_order_dependent(run):
    assert [cause[1] for cause in EXPECTED if replayed(run, *cause)["order_dependent"]] == ["clamp"]


def test_drafts_tell_a_real_call_from_a_variant(run, tmp_path):
    assert auditbot("triage", "--dry-run", "--run", run.path, "--out", tmp_path).returncode == 0
    [real], [variant] = (tmp_path.glob(f"drafts/torch-crash-aten-{name}-*") for name in ("sum", "mm"))
    assert "really makes this call" in real.read_text()
    assert "Only a variant shows it" in variant.read_text()
    assert "auditbot check" not in variant.read_text()
    assert "aten::hardshrink" in (tmp_path / "drafts/torch-tracker.md").read_text()


def test_resume_repeats_only_what_the_journal_lacks(run, command):
    findings, (*kept, _) = run.findings, run.journal
    recorded = sorted(run.path.glob("recorded-calls/*"))
    (run.path / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept) + '{"op": "to')
    done = auditbot(command[0], "--resume", *command[1:])
    assert done.returncode == 0, done.stderr
    assert (run.journal[:-1], run.findings) == (kept, findings)
    assert sorted(run.path.glob("recorded-calls/*")) == recorded
