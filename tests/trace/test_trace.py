"""`auditbot trace` on real programs, in real processes. A comment marks each line that must be named."""

import json
import signal
import subprocess
import time

import pytest

from tests.support.sweeping import (
    AUDITBOT,
    WITHOUT_PATCHES,
    auditbot,
    environment,
    needs_a_missing_kernel,
    sweep,
)

PACKAGE = """
import torch

def tint(image):
    return image * torch.ones(3)
"""
PROGRAM = """
import contextlib, os, platform, sys, warnings
import numpy as np, torch, torch.nn.functional as F
from torch import nn
import paints

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(3, 3)]  # made

    def forward(self, x):
        return self.layers[0](x)  # device-placement

def has_float64():
    try:
        torch.zeros(1, dtype=torch.float64, device="mps")
    except TypeError as error:
        if "float64" not in str(error):
            raise
        return False
    return True

def is_available():
    return platform.processor() == "arm"

def pairs(labels):
    total = 0
    for a in labels:  # launch-bound
        for b in labels:
            total += int(a == b)
    return total

def main():
    assert not has_float64()
    with contextlib.suppress(RuntimeError):
        torch.ones(2) + torch.ones(2, device="mps")
        sys.exit("the error was mended")
    net, total = Net().to("mps"), torch.zeros(3)
    data = torch.utils.data.TensorDataset(torch.rand(60, 3))
    for (x,) in torch.utils.data.DataLoader(data, 20, num_workers=1):
        y = net(x.to("mps"))
        y = y * torch.tensor(np.ones(3), device="mps")  # unsupported-dtype
        y = F.channel_shuffle(y[..., None], 1)[..., 0]  # missing-op
        y.sum().backward()
        total += y.detach().sum(0)  # device-placement
        pairs(x[:, 0].to("mps"))
    assert net.layers[0].weight.grad.abs().sum() > 0 and total.is_cpu and total.any()
    y.detach().numpy().sum()  # device-placement
    assert torch.ones(2).cuda().is_mps  # device-placement
    paints.tint(y)  # led there
    torch.Event(device=y.device).synchronize()
    assert is_available() and torch.compile(torch.sin)(y).is_mps
    warnings.warn("its own warning")
    print(sys.argv[1:], os.environ["GREETING"], input(), os.getcwd())

if __name__ == "__main__":
    try:
        main()
    except Exception:
        print("cleaning up")
        raise
"""


def lines_marked(text, mark):
    return [n for n, line in enumerate(text.split("\n"), 1) if line.endswith(f"# {mark}")]


def trace(folder, *arguments, **options):
    command = [*AUDITBOT, "trace", "--device=emulated-mps", *arguments]
    variables = environment(folder / "site-packages", GREETING="hello")
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/paints.py").write_text(PACKAGE)
    (folder / "train.py").write_text(PROGRAM)
    done = trace(folder, "--out=out", "train.py", "--out", "-m", input="typed\n")
    assert done.returncode == 1, done.stderr
    return done, json.loads((folder / "out/findings.json").read_text())["findings"], folder


@needs_a_missing_kernel
def test_one_run_names_each_marked_line_and_no_other(traced):
    _, findings, _ = traced
    found = [(f["kind"], *map(f["evidence"]["traced"]["frame"].get, ("file", "line"))) for f in findings]
    kinds = ("device-placement", "unsupported-dtype", "missing-op")
    errors = sorted((line, kind) for kind in kinds for line in lines_marked(PROGRAM, kind))
    assert found == [
        *((kind, "train.py", line) for line, kind in errors),
        ("device-placement", "paints.py", 5),
        ("launch-bound", "train.py", *lines_marked(PROGRAM, "launch-bound")),
    ]


def test_a_finding_has_its_count_its_origin_and_what_it_may_follow_from(traced):
    _, findings, _ = traced
    first, in_package, loop = (findings[n]["evidence"] for n in (0, -2, -1))
    assert (findings[0]["location"], findings[0]["owner"]) == ("train.py:Net.forward", "library")
    assert first["traced"]["times"] == 3
    assert "follows" not in first["traced"]
    assert [first["stray"]["frame"]["line"]] == lines_marked(PROGRAM, "made")
    assert [in_package["traced"]["own_line"]["line"]] == lines_marked(PROGRAM, "led there")
    assert in_package["traced"]["follows"]["file"] == "train.py"
    assert (loop["traced"]["times"], loop["traced"]["syncs"]) == (3, 3 * 20 * 20)


def test_the_program_keeps_what_is_its_own_and_the_time_is_called_an_estimate(traced):
    done, _, folder = traced
    assert done.stdout.startswith(f"['--out', '-m'] hello typed {folder.resolve()}\n")
    assert "its own warning" in done.stderr
    assert "an estimated" in done.stdout
    assert "measured" not in done.stdout
    assert "total += int(a == b)" in (folder / "out/report.html").read_text()


STRAY = "import os, torch\ntorch.ones(2) + torch.ones(2, device='mps')\n"
CHECK = "import torch\na, b = torch.ones(1), torch.ones(1, device='mps')\nassert a.device == b.device"


@pytest.mark.parametrize(
    ("text", "status", "printed"),
    [
        (STRAY + "torch.ones(2) @ torch.ones(3)", 3, ["run.py:2", 'run.py", line 3', "reason of its own"]),
        (STRAY + "os.abort()", 3, ["run.py:2", "died"]),
        (STRAY + "torch.eye(2, device='mps').to_sparse()", 3, ["run.py:2", "A Mac may"]),
        (CHECK, 1, ["run.py:3", "could not be mended"]),
        ("import torch\ntorch.ones(2).sum()", 0, ["never used MPS"]),
    ],
    ids=["own error", "death", "not emulated", "own check", "no device"],
)
def test_each_ending_keeps_the_findings_and_says_what_happened(tmp_path, text, status, printed):
    (tmp_path / "run.py").write_text(text)
    done = trace(tmp_path, "-m", "run")
    assert done.returncode == status
    assert [words for words in printed if words not in done.stdout + done.stderr] == []
    assert "auditbot/" not in done.stderr.replace(str(tmp_path), "")


def test_a_mended_call_gives_its_named_results_on_the_device(tmp_path):
    program = "import torch\nx = torch.eye(2, device='mps')\nx + torch.max(x.double(), 0).values\n"
    program += "assert torch.linalg.eig(x).eigenvalues.is_mps and torch.linalg.eigh(x)[1].is_mps\n"
    (tmp_path / "run.py").write_text(program)
    done = trace(tmp_path, "run.py")
    assert done.returncode == 1, done.stderr
    assert "device-placement" not in done.stdout


BATCHES = """
import torch
weights = [torch.ones(2, device="mps")] * 3
for batch in torch.utils.data.DataLoader(torch.ones(200, 2)):
    torch._foreach_add_(weights, [batch[0].to("mps")] * 3)
"""


def test_a_loop_over_batches_is_no_finding_and_a_write_to_a_list_of_tensors_is_no_sync(tmp_path):
    (tmp_path / "run.py").write_text(BATCHES)
    done = trace(tmp_path, "run.py")
    assert "No loop is bound by launches" in done.stdout
    assert "201 launches and 200 syncs (200 of them uploads)" in done.stdout


@pytest.mark.parametrize("target", [["absent.py"], ["-m", "absent"]])
def test_a_program_that_is_not_there_is_refused(tmp_path, target):
    done = trace(tmp_path, *target)
    assert (done.returncode, "absent" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_ctrl_c_still_gives_the_report(tmp_path):
    (tmp_path / "run.py").write_text(STRAY + "import time\nopen('ready', 'w')\ntime.sleep(600)")
    command = [*AUDITBOT, "trace", "--device=emulated-mps", "run.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "ready").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "run.py:2" in process.communicate(timeout=60)[0]
    assert process.returncode == 130


LIBRARY = """
import torch

def _shift(image):
    return image + torch.ones(image.shape[-1]{})

def _widen(image):
    return image.double().float()

def restore(image: torch.Tensor):
    return torch.nn.functional.channel_shuffle(_widen(_shift(image)), 1)
"""


@needs_a_missing_kernel
def test_one_sweep_shows_all_errors_of_an_op_and_a_fix_of_the_first_keeps_the_ids_of_the_others(tmp_path):
    def swept(name, fix):
        (tmp_path / name).mkdir()
        (tmp_path / name / "film.py").write_text(LIBRARY.format(fix))
        options = ("--library=film", "--device=emulated-mps", "--setting=plain", *WITHOUT_PATCHES)
        return sweep(tmp_path / name / "out", *options, path=[tmp_path / name])

    def ids(run):
        return {(f["kind"], f["culprit"]): f["id"] for f in run.findings if f["owner"] == "library"}

    broken, fixed = swept("broken", ""), swept("fixed", ", device=image.device")
    assert ids(fixed).keys() == {("unsupported-dtype", "film:_widen"), ("missing-op", "film:restore")}
    assert ids(broken).keys() - ids(fixed).keys() == {("device-placement", "film:_shift")}
    assert ids(fixed).items() < ids(broken).items()
    auditbot("triage", "--dry-run", "--run", broken.path, "--out", tmp_path / "plan")
    [draft] = (tmp_path / "plan/drafts").glob("missing-op*")
    assert "It meets another finding first" in draft.read_text()
