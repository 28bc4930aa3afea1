"""Which slowness is a finding, and which merits an issue. The clocks are fake: this tests logic, not MPS."""

import pytest

from auditbot.config import load_config
from auditbot.devices import apple_costs
from auditbot.engine.process import Death, Worker, run_job
from auditbot.protocol.messages import Ready, Running, Time
from auditbot.records.cases import Case
from auditbot.records.verdicts import Reason
from tests.support.libraries import recorded_times
from tests.support.sweeping import auditbot, config_with_device, short_names, sweep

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


@pytest.mark.slow
def test_every_op_that_loses_much_on_an_m1_pro_is_a_finding(replayed):
    losers = {
        name: bool(findings)
        for name, times, findings in replayed
        if any(t["mps"] - t["cpu"] >= 10_000 and t["mps"] >= 1.4 * t["cpu"] for t in times)
    }
    assert len(losers) >= 9
    assert losers == dict.fromkeys(losers, True)


@pytest.mark.slow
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


def test_an_op_that_outlasts_the_timeout_at_a_large_shape_is_judged_at_the_small_one(tmp_path):
    source = "def when_timed(image): return image.expm1()\ndef when_counted(image): return image[:1].log1p()"
    audit = sweep_source(tmp_path, source, "planted_devices:Stalls")
    given_up = {(line["op"], line["step"], line.get("code")) for line in audit.journal}
    assert given_up >= {
        ("timed.when_timed", "time", "over-budget"),
        ("timed.when_counted", "count", "timed-out"),
    }
    finding = audit.finding("slow-path", "when_timed")
    assert (finding["evidence"]["shape"], finding["tracker_only"]) == ("256x256", False)
    assert not audit.finding("slow-path", "when_counted")["tracker_only"]


@pytest.mark.parametrize(
    ("cause", "side", "seconds_on_cpu", "code"),
    [
        ("timeout", "mps", 0, Reason.TIMED_OUT),
        ("timeout", "mps", 30, Reason.OVER_BUDGET),
        ("timeout", "cpu", 0, Reason.OVER_BUDGET),
        ("exit", "mps", 0, Reason.DIED),
    ],
)
def test_a_timing_that_ends_its_worker_has_a_code_and_no_fault(cause, side, seconds_on_cpu, code):
    death = Death(cause, 1, Running(side, None), seconds_on_cpu=seconds_on_cpu, seconds_in_last=30)
    worker = Worker(load_config())
    worker.ready, worker.ask = Ready("emulated-mps", "nowhere", "", {}, False), lambda *_: death
    worker.start = lambda: worker.ready
    case = Case(op="f", placement="function", shape="1024x1024", imports="", setup="", invocation="f()")
    measurement = run_job(worker, Time(case), 60)
    assert (measurement.outcome, measurement.code) == ("unknown", code)


def test_a_very_slow_call_is_sampled_once_and_a_gpu_that_wakes_slowly_does_not_lose(tmp_path):
    source = "def crawls(image): return image.expm1()\ndef wakes(image): return image[..., :2, :2].log1p()"
    audit = sweep_source(tmp_path, source, "planted_devices:Uneven", timing={})
    crawls, wakes = (
        [line["timing"] for line in audit.journal if (line["op"], line["step"]) == (op, "time")]
        for op in ("timed.crawls", "timed.wakes")
    )
    assert {(len(timing["device"]), timing["verdict"]) for timing in crawls} == {(1, "slower")}
    assert not audit.finding("slow-path", "crawls")["tracker_only"]
    assert {timing["verdict"] for timing in wakes} == {"not slower"}


def test_the_emulator_estimates_a_loop_of_uploads_and_names_a_known_slow_kernel(tmp_path):
    source = """
def uploads(image):
    return [torch.tensor([1.0, row], device=image.device) for row in range(image.shape[-2])][0]

def reads(image):
    return [image[..., row, 0].sum().item() for row in range(image.shape[-2])][0]

def middle(image):
    return image.median(1).values

def average(image):
    return image.mean(1)
"""
    audit = sweep_source(tmp_path, source)
    loop, suspect = audit.finding("launch-bound", "uploads"), audit.finding("slow-path", "middle")
    assert (loop["evidence"]["growth"]["large"], loop["tracker_only"]) == (1024, False)
    assert (suspect["aten_op"], suspect["tracker_only"]) == ("aten::median", True)
    assert suspect["evidence"]["suspect"]["elements"] == 3 * 1024 * 1024
    assert not any("average" in short_names(finding) for finding in audit.findings)
    [counts] = (at["counts"] for at in loop["evidence"]["figures"] if at["shape"] == "1024x1024")
    assert counts["estimate"]["overhead_s"] == apple_costs.estimate(0, 1024, 0).overhead_s
    config = tmp_path / "filing.yaml"
    config.write_text("filing: {predicted: true}")
    auditbot("triage", "--dry-run", "--run", audit.path, "--out", audit.path, "--config", config)
    drafts = "".join(path.read_text() for path in (audit.path / "drafts").iterdir())
    assert (
        f"`uploads` spends an estimated {counts['estimate']['overhead_s'] * 1000:.0f} ms on launches"
        in drafts
    )
    assert "1,024 of the 1,024 syncs are uploads" in drafts
    assert drafts.count("syncs are uploads") == drafts.count("Do the work of the loop in one") == 1
    assert "`middle` may be slow on MPS, by an estimated" in drafts
