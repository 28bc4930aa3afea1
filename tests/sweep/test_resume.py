"""Interruptions, budgets, and what a new sweep does to an old one."""

import json
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.sweeping import AUDITBOT, Folder, auditbot, environment, selecting, sweep

PLANTED = ("--library", "planted", "--device", "emulated-mps")
FEW = (*PLANTED, *selecting("brighten", "exact_mean"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("finished"), *FEW)


@pytest.fixture
def copy(finished, tmp_path):
    return Folder(shutil.copytree(finished.path, tmp_path / "out"))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resume_repeats_nothing_that_had_finished(tmp_path, stop):
    gate = tmp_path / "open"
    (tmp_path / "gated.py").write_text(
        "import os, time\n"
        "def early(image): return image + 1\n"
        "def late(image):\n"
        f"    while image.device.type != 'cpu' and not os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        "    return image.double()\n"
    )
    out, options = tmp_path / "out", ("--library", "gated", "--device", "emulated-mps", "--setting", "plain")
    options += ("--budget", "1h")  # With a budget, the ops go by their names.
    journal = out / "results.jsonl"
    parent = subprocess.Popen(
        [*AUDITBOT, "sweep", "--out", out, *options], env=environment(tmp_path), stderr=subprocess.PIPE
    )
    wait_until(lambda: journal.exists() and journal.read_text().count("\n") >= 3)
    workers = psutil.Process(parent.pid).children()
    parent.send_signal(stop)
    said = parent.communicate()[1].decode()
    assert "Traceback" not in said
    assert ("--resume" in said) == (stop == signal.SIGINT)
    wait_until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    before, first_id = Folder(out).journal, Folder(out).run["id"]
    assert {line["outcome"] for line in before if line.get("code") != "not-applicable"} == {"pass"}

    gate.touch()
    resumed = sweep(out, *options, "--resume", path=[tmp_path])
    assert resumed.journal[: len(before)] == before
    assert len({line["key"] for line in resumed.journal}) == len(resumed.journal)
    assert resumed.run["id"] == first_id
    assert resumed.causes() == {("unsupported-dtype", "late"): {"late"}}


def test_a_torn_last_line_is_measured_again(copy, finished):
    journal = copy.path / "results.jsonl"
    journal.write_bytes(journal.read_bytes()[:-40] + b"\xe2\x82")
    sweep(copy.path, *FEW, "--resume")
    assert [line["key"] for line in copy.journal] == [line["key"] for line in finished.journal]
    assert copy.findings == finished.findings


@pytest.mark.parametrize("change", ["options", "version"])
def test_resume_under_other_conditions_is_refused_and_keeps_the_run(copy, change):
    if change == "version":
        run = copy.run
        run["environment"]["torch_version"] = "1.0"
        (copy.path / "run.json").write_text(json.dumps(run))
    before = {path: path.read_bytes() for path in copy.path.rglob("*.*")}
    done = auditbot(
        "sweep", "--out", copy.path, *FEW, "--resume", *(["--timeout", "7"] if change == "options" else [])
    )
    assert done.returncode == 2
    assert {"options": "it had --timeout 60, and this has --timeout 7", "version": "torch_version was '1.0'"}[
        change
    ] in done.stderr
    assert {path: path.read_bytes() for path in copy.path.rglob("*.*")} == before


def test_resume_after_an_edit_of_the_library_is_refused(tmp_path):
    options = ("--library", "edited", "--device", "emulated-mps")
    (tmp_path / "edited.py").write_text("def shift(image): return image + 1\n")
    sweep(tmp_path / "out", *options, path=[tmp_path])
    (tmp_path / "edited.py").write_text("def shift(image): return image + 2\n")
    done = auditbot("sweep", "--out", tmp_path / "out", *options, "--resume", path=[tmp_path])
    assert done.returncode == 2
    assert "the library's source has changed" in done.stderr


def test_a_new_sweep_sets_the_old_one_aside_and_finds_the_same(copy, finished):
    assert auditbot("triage", "--dry-run", "--run", copy.path, "--out", copy.path).returncode == 0
    mine = [copy.path / name for name in ("notes.txt", "drafts/notes.md", "previous/drafts/older.md")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    sweep(copy.path, *FEW)
    assert Folder(copy.path / "previous").run == finished.run
    assert copy.run["id"] != finished.run["id"]
    assert copy.findings == finished.findings
    assert {path.read_text() for path in mine} == {"mine"}
    assert [path.name for path in (copy.path / "drafts").iterdir()] == ["notes.md"]
    assert (copy.path / "previous" / "drafts" / "tracker.md").exists()


def test_a_spent_budget_leaves_unknowns_that_resume_takes_up(tmp_path, finished):
    done = auditbot("sweep", "--out", tmp_path, *FEW, "--budget", "0.01s")
    audit = Folder(tmp_path)
    assert done.returncode == 3
    assert "No op ran" in done.stderr
    assert "Checking: 0/" in done.stderr
    assert {(line["outcome"], line["reason"].partition(":")[0]) for line in audit.journal} == {
        ("unknown", "over budget")
    }
    assert sweep(tmp_path, *FEW, "--resume").findings == finished.findings
