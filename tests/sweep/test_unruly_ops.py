"""Ops and machines that misbehave around a case. None of it may hide a finding or make one up."""

import signal
import subprocess
import sys

import pytest

from tests.support.sweeping import AUDITBOT, auditbot, config_with_device, environment, sweep
from tests.sweep.test_resume import wait_until

UNRULY = r"""
import os, sys, torch

def forks(image):
    if not os.fork():
        sys.exit(0)
    os.wait()
    return image + 1

def later_bug(image):
    return image + torch.ones(image.shape[-1])

def odd_text(image):
    if not image.is_cpu:
        raise ValueError("cannot open \udcff.png")
    return image

def full_disk(image):
    if not image.is_cpu:
        raise OSError(28, "No space left on device")
    return image

def full_disk_in_other_words(image):
    try:
        return full_disk(image)
    except OSError as error:
        raise RuntimeError("could not write the cache") from error

def sorts_backwards(image):
    return image.flatten().sort(descending=not image.is_cpu).values

def none_on_the_device(image):
    return (image if image.is_cpu else None) * 3.0

def wrong_beside_a_decomposition(image):
    return image.cosh(), torch.linalg.qr(image[0, 0, :4, :4].cpu())[0].to(image.device)

def wrong_branch_beside_a_tie(image):
    return image + (0 if image.is_cpu else 1), torch.zeros_like(image).flatten().topk(8).indices

def depends_on_a_tie(image):
    return image.flatten()[torch.zeros_like(image).flatten().topk(8).indices]
"""


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    (folder / "unruly.py").write_text(UNRULY)
    config = config_with_device(folder, "planted_devices:BrokenKernels")
    return sweep(
        folder / "out", "--library", "unruly", "--config", config, "--setting", "plain", path=[folder]
    )


def codes(audit, op):
    return {
        line.get("code") for line in audit.journal if (line["op"], line["step"]) == (f"unruly.{op}", "probe")
    } - {"not-applicable"}


def test_exactly_the_real_faults_are_found(audit):
    assert audit.causes() == {
        ("device-placement", "later_bug"): {"later_bug"},
        ("crash", "odd_text"): {"odd_text"},
        ("crash", "none_on_the_device"): {"none_on_the_device"},
        ("wrong-result", "sorts_backwards"): {"sorts_backwards"},
        ("slow-path", "sorts_backwards"): {"sorts_backwards"},  # A large sort is a suspect on MPS.
        ("wrong-result", "cosh"): {"wrong_beside_a_decomposition"},
        ("wrong-result", "wrong_branch_beside_a_tie"): {"wrong_branch_beside_a_tie"},
    }


def test_a_forked_helper_answers_no_job(audit):
    assert "unruly.forks" in audit.run["exercised"]
    assert all(line["op"] == line["case"]["op"] for line in audit.journal if "case" in line)


def test_a_lone_surrogate_does_not_kill_the_worker(audit):
    assert audit.finding("crash", "odd_text")["error"] == "ValueError: cannot open ?.png"


def test_what_was_not_judged_did_not_pass(audit):
    assert codes(audit, "full_disk") == codes(audit, "full_disk_in_other_words") == {"machine"}
    assert codes(audit, "depends_on_a_tie") == {"open-choice"}


@pytest.mark.parametrize(("device", "status"), [("mps", 1), ("cpu", 0)])
def test_a_reproducer_of_wrong_values_asserts(audit, tmp_path, device, status):
    repro = audit.finding("wrong-result", "wrong_branch_beside_a_tie")["repro"]
    (tmp_path / "repro.py").write_text(repro.replace('"mps"', f'"{device}"'))
    command = [sys.executable, "-m", "auditbot.emulate", tmp_path / "repro.py"]
    done = subprocess.run(command, env=environment(audit.path.parent), capture_output=True, text=True)
    assert (done.returncode, "AssertionError" in done.stderr) == (status, bool(status))


def test_a_default_dtype_that_the_library_sets_at_import_is_kept(tmp_path):
    (tmp_path / "precise.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\n"
        "def lift(image): return image + torch.ones(1, device=image.device)\n"
        "def bend(image): return image.cosh()\n"
    )
    config = config_with_device(tmp_path, "planted_devices:BrokenKernels")
    audit = sweep(
        tmp_path / "out", "--library", "precise", "--config", config, "--setting", "plain", path=[tmp_path]
    )
    assert audit.causes() == {("unsupported-dtype", "lift"): {"lift"}, ("wrong-result", "cosh"): {"bend"}}
    assert "precise" not in audit.finding("wrong-result", "cosh")["repro"]


def test_a_count_does_not_spend_its_time_on_the_import_of_dynamo(tmp_path):
    (tmp_path / "cold.py").write_text(
        "import sys, torch\n"
        "def by_rows(image):\n"
        "    rows = torch.stack([row.neg() for row in image[0, 0]])\n"
        "    assert 'torch._dynamo' not in sys.modules\n"
        "    return rows\n"
    )
    audit = sweep(tmp_path / "out", "--library", "cold", "--setting", "plain", path=[tmp_path])
    assert audit.causes() == {("launch-bound", "by_rows"): {"by_rows"}}


def test_a_worker_that_is_killed_from_outside_is_unknown_and_resume_tries_again(tmp_path):
    mark = tmp_path / "killed"
    (tmp_path / "victim.py").write_text(
        "import os\n"
        "def widen(image):\n"
        f"    if not image.is_cpu and not os.path.exists({str(mark)!r}):\n"
        f"        open({str(mark)!r}, 'w').close()\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return image.double()\n"
    )
    options = ("--library", "victim", "--device", "emulated-mps")
    said = auditbot("sweep", "--out", tmp_path / "out", *options, path=[tmp_path]).stderr
    assert "Something else killed the workers of 1 ops" in said
    resumed = sweep(tmp_path / "out", *options, "--resume", path=[tmp_path])
    assert resumed.causes() == {("unsupported-dtype", "widen"): {"widen"}}
    assert resumed.run["notes"] == []


def test_a_killed_sweep_leaves_nothing_in_the_temp_folder(tmp_path):
    temp, started = tmp_path / "temp", tmp_path / "started"
    temp.mkdir()
    (tmp_path / "stuck.py").write_text(
        f"import time\ndef wait(image):\n    open({str(started)!r}, 'w').close()\n    time.sleep(600)\n"
    )
    command = [
        *AUDITBOT,
        "sweep",
        "--out",
        tmp_path / "out",
        "--library",
        "stuck",
        "--device",
        "emulated-mps",
    ]
    with subprocess.Popen(command, env=environment(tmp_path, TMPDIR=str(temp))) as parent:
        wait_until(started.exists)
        assert any(temp.iterdir())
        parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(temp.iterdir()))
