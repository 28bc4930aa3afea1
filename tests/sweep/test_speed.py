"""Which slowness is a finding, and which merits an issue. The clocks are fake: this tests logic, not MPS."""

import pytest

from tests.support.libraries import recorded_times
from tests.support.sweeping import auditbot, config_with_device, selecting, short_names, sweep

QUICK = {"timing": {"min_samples": 1, "max_samples": 1, "warm_ms": 0}, "explain": {"costliest": 0}}


def sweep_source(folder, source, backend=None, *arguments, **settings):
    (folder / "timed.py").write_text(f"import torch\n{source}")
    config = ("--config", config_with_device(folder, backend, **QUICK | settings)) if backend else ()
    return sweep(
        folder / "out", "--library", "timed", "--setting", "plain", *config, *arguments, path=[folder]
    )


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """Return each row with its times at the large shapes, and its findings."""
    audit = sweep_source(tmp_path_factory.mktemp("m1"), recorded_times.source(), "recorded_times:Replaying")
    return [
        (
            row["name"],
            [recorded_times.times_at(row, *shape) for shape in ((8, 256), (1, 1024))],
            [f for f in audit.findings if f["owner"] == "library" and f"row{number}" in short_names(f)],
        )
        for number, row in enumerate(recorded_times.ROWS)
    ]


def test_every_op_that_loses_much_on_an_m1_pro_is_a_finding(replayed):
    losers = {
        name: bool(findings)
        for name, times, findings in replayed
        if any(t["mps"] - t["cpu"] >= 10_000 and t["mps"] >= 1.4 * t["cpu"] for t in times)
    }
    assert len(losers) >= 9
    assert losers == dict.fromkeys(losers, True)


def test_no_op_that_wins_or_loses_little_merits_an_issue(replayed):
    others = {
        name: findings for name, times, findings in replayed if all(t["mps"] - t["cpu"] < 2000 for t in times)
    }
    assert len(others) > 60
    assert others["ScaleSpaceDetector"]
    assert others["jpeg"]
    assert [name for name, findings in others.items() if not all(f["tracker_only"] for f in findings)] == []


def test_waiting_for_the_device_is_no_slow_kernel(tmp_path):
    source = """
def masks(image):
    few = image.flatten()[:8]
    return [few[few > limit] for limit in (0.2, 0.4, 0.6, 0.8)]
"""
    assert sweep_source(tmp_path, source, "m1_costs:M1").findings == []


def test_an_op_that_outlasts_the_timeout_at_a_large_shape_is_a_finding(tmp_path):
    source = "def lift(image): return image.expm1()"
    audit = sweep_source(tmp_path, source, "planted_devices:StallsWhenTimed", sweep={"timeout_s": 3})
    assert "over-budget" in {line.get("code") for line in audit.journal if line["step"] == "time"}
    finding = audit.finding("slow-path", "lift")
    assert (finding["evidence"]["shape"], finding["tracker_only"]) == ("256x256", False)


def test_so_is_one_that_outlasts_it_while_it_is_counted(tmp_path):
    source = "def lift(image): return image[:1].expm1()"
    audit = sweep_source(tmp_path, source, "planted_devices:StallsWhenLarge", sweep={"timeout_s": 2})
    assert "timed-out" in {line.get("code") for line in audit.journal if line["step"] == "count"}
    assert not audit.finding("slow-path", "lift")["tracker_only"]


def test_a_very_slow_call_is_sampled_once(tmp_path):
    audit = sweep_source(
        tmp_path, "def lift(image): return image.expm1()", "planted_devices:Crawling", timing={}
    )
    timings = [line["timing"] for line in audit.journal if line["step"] == "time"]
    assert {(len(timing["device"]), timing["verdict"]) for timing in timings} == {(1, "slower")}
    assert not audit.finding("slow-path", "lift")["tracker_only"]


def test_a_gpu_that_is_slow_only_while_it_wakes_does_not_lose(tmp_path):
    source = "def lift(image): return image[..., :2, :2].expm1()"
    audit = sweep_source(tmp_path, source, "planted_devices:WakesSlowly", timing={})
    assert {line["timing"]["verdict"] for line in audit.journal if line["step"] == "time"} == {"not slower"}


def test_the_emulator_estimates_a_loop_of_uploads_and_names_a_known_slow_kernel(tmp_path):
    source = """
def uploads(image):
    return [torch.tensor([1.0, row], device=image.device) for row in range(image.shape[-2])][0]

def reads(image):
    return [image[..., row, 0].sum().item() for row in range(image.shape[-2])][0]

def middle(image):
    return image.median(1).values
"""
    audit = sweep_source(tmp_path, source)
    loop, suspect = audit.finding("launch-bound", "uploads"), audit.finding("slow-path", "middle")
    assert (loop["evidence"]["growth"]["large"], loop["tracker_only"]) == (1024, False)
    assert (suspect["aten_op"], suspect["tracker_only"]) == ("aten::median", True)
    config = tmp_path / "filing.yaml"
    config.write_text("filing: {predicted: true}")
    auditbot("triage", "--dry-run", "--run", audit.path, "--out", audit.path, "--config", config)
    drafts = "".join(path.read_text() for path in (audit.path / "drafts").iterdir())
    assert "`uploads` spends an estimated 334 ms on launches and syncs" in drafts
    assert "within 2.9" in drafts
    assert "1,024 of the 1,024 syncs are uploads" in drafts
    assert drafts.count("syncs are uploads") == drafts.count("Do the work of the loop in one") == 1
    assert "`middle` may be slow on MPS, by an estimated 4.8" in drafts


def test_kornias_ops_that_lose_on_an_m1_pro_are_suspects(tmp_path):
    audit = sweep(tmp_path, *selecting("otsu_threshold", "erosion", "sobel"), "--setting", "plain")
    assert {name for f in audit.findings if f["kind"] == "slow-path" for name in short_names(f)} == {
        "otsu_threshold",
        "erosion",
    }
