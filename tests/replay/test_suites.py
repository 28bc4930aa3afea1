"""Suites that fail, crash, hang, download or hold nothing."""

import sys

import pytest
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.engine.recording import record_suite, require_pytest, was_cut_off
from auditbot.errors import InputError
from tests.support.github.sweeps import bug, save, sweep
from tests.support.sweeping import Folder, auditbot

TROUBLED = """
import os, socket, sys
import pytest, torch
from torch.nn import functional as F

def test_fails():
    assert torch.ones(2).sum() == 3

def test_is_offline():
    # The event that a connection raises, with no connection made.
    with pytest.raises(RuntimeError, match="without a network"):
        sys.audit("socket.connect", None, ("weights.invalid", 443))
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    assert "GH_TOKEN" not in os.environ

def test_ops_that_the_cpu_splits_up():
    x = torch.rand(1, 2, 4, 4, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x).sum().backward()
    assert torch.autograd.gradcheck(F.linear, (x.double(), torch.rand(3, 4).double()))

def test_compiles():
    x = torch.ones(2)
    assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(x).tolist() == [2, 2]

def test_crashes():
    torch.ones(3).tanh()
    os.abort()

def test_never_reached():
    pass
"""


def test_a_suite_that_fails_and_then_crashes_is_replayed_as_far_as_it_got(tmp_path):
    (tmp_path / "test_troubled.py").write_text(TROUBLED)
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "config.yaml").write_text("{replay: {varied_calls: 0}, workers: {count: 1}}")
    options = ["--device=emulated-mps", "--library=ordinary_layers", "--config", tmp_path / "config.yaml"]
    done = auditbot("replay", *options, "--out", tmp_path / "run", "--", tmp_path, GH_TOKEN="not-a-token")
    assert done.returncode == 0, done.stderr
    run = Folder(tmp_path / "run")
    totals = run.run["replay"]
    assert (totals["partial"], totals["tally"]["tests"], totals["tally"]["failed"]) == (True, 4, 1)
    assert "partial: after 4 of 6 tests, pytest died" in done.stderr
    passed = {line["op"] for line in run.journal if line["outcome"] == "pass"}
    assert passed >= {"aten::tanh", "aten::linear", "aten::scaled_dot_product_attention"}
    assert totals["float64"] > 0
    assert run.findings == []


@pytest.mark.parametrize(
    ("argument", "message"), [("-q", "collected no test"), ("--no-such-option", "unrecognized arguments")]
)
def test_a_suite_that_cannot_run_is_bad_input(tmp_path, argument, message):
    with pytest.raises(InputError, match=message):
        record_suite([str(tmp_path), argument], load_config(), tmp_path / "calls")
    assert not was_cut_off([str(tmp_path), argument], tmp_path / "calls")


def test_a_mistyped_replay_leaves_the_folders_runs_where_they_are(tmp_path):
    for place in (tmp_path, tmp_path / "previous"):
        save(sweep(bug(place.name)), place)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    options = ["--device=emulated-mps", "--library=ordinary_layers", "--out", tmp_path]
    done = auditbot("replay", *options, "--", tmp_path / "testz")
    assert (done.returncode, "testz" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in before} == before


INTERRUPTS_ONCE = """
import os, pathlib, signal, time, torch
def test_it():
    if not (seen := pathlib.Path(__file__).with_name("seen")).exists():
        seen.touch()
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    torch.ones(2).neg()
"""


def test_resume_after_a_recording_was_interrupted_keeps_the_earlier_run(tmp_path):
    (tmp_path / "test_it.py").write_text(INTERRUPTS_ONCE)
    earlier = sweep()
    out = save(replace(earlier, run=replace(earlier.run, finished=None)), tmp_path / "out")
    (tmp_path / "config.yaml").write_text("{replay: {varied_calls: 0}, device: emulated-mps}")
    command = ["replay", "--library=ordinary_layers", "--config", tmp_path / "config.yaml", "--out", out]

    def replay(*options):
        return auditbot(*command, *options, "--", tmp_path / "test_it.py").returncode

    assert (replay(), Folder(out).run["id"]) == (130, earlier.run.id)
    assert (replay("--resume"), Folder(out / "previous").run["id"]) == (0, earlier.run.id)


def test_a_suite_that_hangs_is_stopped(tmp_path):
    (tmp_path / "conftest.py").write_text("import time; time.sleep(600)")
    config = load_config()
    config = replace(config, replay=replace(config.replay, stall_s=0.1))
    assert "replay.stall_s" in record_suite([str(tmp_path)], config, tmp_path / "calls")


def test_a_missing_pytest_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    with pytest.raises(InputError, match="pip install pytest"):
        require_pytest()


def test_a_spent_budget_stops_the_recording_and_names_itself(tmp_path):
    (tmp_path / "conftest.py").write_text("import time; time.sleep(600)")
    options = ["--device=emulated-mps", "--library=ordinary_layers", "--out", tmp_path / "run"]
    done = auditbot("replay", *options, "--budget", "1s", "--", tmp_path)
    assert (done.returncode, "half of the budget was spent" in done.stderr) == (3, True)
