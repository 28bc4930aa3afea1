"""The Action's own scripts, with real workers on the emulated device."""

import json
import shutil
import signal

import pytest

from tests.action.runner_stand_in import ROOT
from tests.support.github.world import HOME, TOKEN
from tests.support.sweeping import (
    LIBRARIES,
    WITHOUT_PATCHES,
    Folder,
    auditbot,
    needs_a_missing_kernel,
    old_kornia,
    sweep,
)

pytestmark = pytest.mark.slow

# Gray and Invert share a cause, and fall into different shards.
PATTERNS = ("*.RandomShear", "*.operations.Gray", "*.operations.Invert", "*draw_line")
SELECTION = [f"--select={pattern}" for pattern in PATTERNS]
PLANTED = {"device": "emulated-mps", "select": "*.uses_nothing_odd", "config": "planted.yaml"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("whole"), *SELECTION, *WITHOUT_PATCHES, path=[old_kornia()])


@pytest.fixture
def planted(workflow):
    """A library that is quicker to import than kornia."""
    (workflow.workspace / "planted.yaml").write_text("library: kernel_users")
    workflow.variables["PYTHONPATH"] = str(LIBRARIES)
    return workflow


def causes(folder):
    return {finding["id"]: finding["subjects"] for finding in folder.findings}


def test_two_shards_are_swept_and_filed_as_one_whole_sweep(workflow, github, whole):
    config = "$(touch x) `touch y`.yaml"
    (workflow.workspace / config).write_text(
        "{filing: {predicted: true}, github: {write_pause_s: 0}, explain: {patch_tries: 0}}"
    )
    common = {"device": "emulated-mps", "kornia": "0.8.3", "select": "\n".join(PATTERNS), "config": config}
    shards = [workflow.job(common | {"mode": "sweep", "shard": shard}) for shard in ("1/2", "2/2")]
    for job in shards:
        assert job.status == 0, job.log
        assert job.outputs["findings"] == str(len(Folder(job.run_folder).findings))
        assert job.outputs["tracker-url"] == ""
        assert "**predicted**" in job.summary
    first, second = (causes(Folder(job.run_folder)) for job in shards)
    assert first.keys() & second.keys(), "the selection must have a cause that shows in both shards"
    assert github.log == []

    filing = workflow.job({"mode": "file", "config": config})
    assert filing.status == 0, filing.log
    assert causes(Folder(filing.run_folder)) == causes(whole)
    issues = github.world.repository().issues
    [tracker] = [issue for issue in issues if " v1 tracker" in issue.body]
    assert sum(" v1 finding:" in issue.body for issue in issues) == 3
    assert filing.outputs == {
        "findings": str(len(whole.findings)),
        "new": "",
        "fixed": "",
        "created": "3",
        "closed": "0",
        "nightly": "",
        "tracker-url": f"{github.url}/{HOME}/issues/{tracker.number}",
        "run-folder": str(filing.run_folder),
    }
    for words in (
        "3 create",
        f"[the tracker]({filing.outputs['tracker-url']})",
        "| `draw_line` | launch-bound",
    ):
        assert words in filing.summary
    assert "Missing shard" not in filing.summary
    assert TOKEN not in filing.log + filing.summary
    assert not list(filing.run_folder.parent.glob("*/lib/*/site-packages/torch*"))
    kept = {path.name for path in workflow.artifacts.iterdir()}
    assert kept == {"auditbot-run-1-of-2", "auditbot-run-2-of-2", "auditbot-plan"}
    assert not [
        place / name for place in (workflow.workspace, ROOT) for name in "xy" if (place / name).exists()
    ]


def test_compare_lists_what_a_later_kornia_fixed(whole, tmp_path):
    later = sweep(tmp_path / "later", *SELECTION)
    done = auditbot("compare", whole.path, later.path, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    compared = json.loads((tmp_path / "compare.json").read_text())
    assert (set(compared["fixed"]), compared["new"]) == (causes(whole).keys(), [])
    fixed = done.stdout.partition("### Fixed")[2]
    assert "| `RandomShear`" in fixed
    assert "| `draw_line` | launch-bound, predicted |" in fixed

    assert auditbot("compare", later.path, whole.path, "--out", tmp_path).returncode == 1
    assert json.loads((tmp_path / "compare.json").read_text())["new"] == compared["fixed"]


def test_a_nightly_is_swept_beside_stable_and_the_comparison_leads(planted, github):
    planted.variables |= {"NIGHTLY_ON_THE_INDEX": "2.15.0.dev20260913", "GH_TOKEN": TOKEN}
    job = planted.job(PLANTED | {"torch": "nightly", "baseline-torch": "stable", "dry-run": "true"})
    assert job.status == 0, job.log
    assert job.summary.startswith("## Comparison: 0 new, 0 fixed")
    assert (job.outputs["new"], job.outputs["fixed"], job.outputs["created"]) == ("0", "0", "0")
    assert github.log
    assert not github.writes
    kept = planted.artifacts / "auditbot-run-1-of-1"
    assert Folder(kept).run["id"] != Folder(kept / "baseline").run["id"]
    assert (kept / "plan.json").exists()
    by_the_sweep = planted.uv_calls[2:]
    assert sum("/whl/nightly/" in " ".join(call["arguments"]) for call in by_the_sweep) == 1
    assert not any(call["tokens"] for call in by_the_sweep)


@needs_a_missing_kernel
@pytest.mark.parametrize(("tests", "findings"), [("test_it.py", "1"), ("no_such_test.py", "0")])
def test_a_replay_is_filed_with_the_sweep_and_its_failure_spares_the_sweep(planted, tests, findings):
    checkout = planted.workspace / "checkout"
    checkout.mkdir()
    (checkout / "pyproject.toml").touch()
    (checkout / "test_it.py").write_text(
        "import torch\ndef test_it(): torch.channel_shuffle(torch.ones(1, 2, 2), 2)"
    )
    (planted.workspace / "planted.yaml").write_text("{library: kernel_users, workers: {count: 1}}")
    job = planted.job(PLANTED | {"kornia": "checkout", "replay": f"-q\n{tests}", "dry-run": "true"})
    assert (job.status, job.outputs["findings"]) == (0, findings), job.log
    assert ("The replay did not finish" in job.summary) == (findings == "0")
    assert len(list(job.run_folder.glob("drafts/torch-missing-op-*"))) == int(findings)
    assert not (job.run_folder / "replay/recorded-calls").exists()
    assert any("pytest" in call["arguments"] for call in planted.uv_calls)


def test_a_cancelled_sweep_says_so_and_keeps_its_folder(planted):
    def cancel(process):
        while "Auditing" not in process.stdout.readline():
            assert process.poll() is None
        [run] = planted.folder.glob("*/auditbot-*/run")
        while not (run / "run.json").exists():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)

    job = planted.job(PLANTED | {"select": ""}, during_sweep=cancel)
    assert (job.failed_step, job.status) == ("Sweep", 130)
    assert "cancelled" in job.summary
    assert Folder(planted.artifacts / "auditbot-run-1-of-1").run["finished"] is None


@pytest.mark.parametrize(
    ("inputs", "status", "words"),
    [
        ({"torch": "nightly"}, 3, "torch nightly was asked for, but 2."),
        ({"torch": "9.9.9"}, 3, "there is no version of torch==9.9.9"),
        ({"config": "bad.yaml"}, 2, "'../checkout' is no import name"),
    ],
)
def test_a_failed_sweep_gives_its_reason_and_files_nothing(planted, github, inputs, status, words):
    (planted.workspace / "bad.yaml").write_text("library: ../checkout")
    job = planted.job(PLANTED | inputs)
    assert (job.failed_step, job.status) == ("Sweep", status)
    assert words in job.summary
    assert "Traceback" not in job.log
    assert github.log == []


def test_a_call_that_showed_a_finding_is_run_again_by_the_next_job(workflow):
    source = workflow.workspace / "fading.py"
    code = 'def fade(image, exact=False):\n    """{}"""\n    return image.double() if exact else image\n'
    (workflow.workspace / "fading.yaml").write_text("library: fading")
    workflow.variables["PYTHONPATH"] = str(workflow.workspace)
    for docstring in (
        ">>> fade(torch.rand(1, 3, 4, 4), exact=1)",
        "The example is gone, and the bug is not.",
    ):
        source.write_text(code.format(docstring))
        job = workflow.job({"mode": "sweep", "device": "emulated-mps", "config": "fading.yaml"})
        assert (job.status, job.outputs["findings"]) == (0, "1"), job.log
        shutil.rmtree(workflow.artifacts / "auditbot-run-1-of-1")
