"""Real workers on the commits of a small library."""

import json
import math
import os
import shutil
import signal
import subprocess
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from auditbot.commands.bisect import bisect_finding, choose
from auditbot.commands.bisect.histories import CommitEnds, CommitHistory
from auditbot.commands.bisect.steps import Steps, target_of
from auditbot.commands.sweep import run_sweep
from auditbot.config import load_config
from auditbot.config.loading import SweepRequest
from auditbot.errors import AuditError, InputError
from auditbot.records.cases import Setting
from auditbot.records.causes import Cause
from tests.support.checkouts import files_in, git
from tests.support.sweeping import AUDITBOT, config_with_device, environment

CLEAN = "import torch\ndef shift(image):\n    return image + torch.ones(1, device=image.device)\n"
FAULTY = CLEAN.replace(", device=image.device", "")


def test_it_follows_a_moved_op_skips_and_resumes_and_leaves_the_checkout_alone(
    commit, bisect, options, checkout, tmp_path
):
    old = commit("Start", __init__="", early=CLEAN)
    last_old = commit("Still clean")
    broken = commit("Do not import", __init__="import absent_package")
    first_new = commit("Move it, and \x1b[31mbreak it", __init__="", early=None, late=FAULTY)
    (checkout / "lib/late.py").write_text("stashed")
    git("stash", "-q")
    (checkout / "lib/late.py").write_text("staged")
    git("add", "-A")
    (checkout / "lib/late.py").write_text("edited")
    before, scratch = files_in(checkout), tmp_path / "scr:atch"
    scratch.mkdir()

    arguments = ["shift", "--old", old, "--new", "HEAD"]
    with subprocess.Popen(
        [*AUDITBOT, "bisect", *arguments, *options],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        assert any(line.startswith("New end") for line in process.stderr)
        while not any(scratch.glob("*/files")) and process.poll() is None:  # Wait for the first step.
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "The same command goes on" in process.stderr.read()
    assert process.returncode == 130
    assert files_in(checkout) == before
    assert not any(scratch.iterdir())

    done = bisect(*arguments)
    assert done.exit_code == 0, done.output
    assert "Sweeping" not in done.stderr
    found = json.loads((tmp_path / "out/bisect.json").read_text())
    assert (found["last_old"], found["skipped"], found["first_new"]) == (last_old, [broken], first_new)
    assert (found["format"], found["change"], found["exact"]) == (1, "appears", False)
    assert "absent_package" in done.stderr
    assert f"The first is one of these:\n  {broken[:8]}" in done.stdout
    assert "predicted" in done.stdout
    assert "\x1b" not in done.output
    assert files_in(checkout) == before

    unknown = bisect(*arguments, "--finding", "0123")
    assert unknown.exit_code == 2
    assert "no finding '0123' at either end" in unknown.stderr
    assert f"{found['finding']}  device-placement" in unknown.stderr


SHOWING = """
    import torch
    def placed(image):
        return image + torch.ones(1)
    def renamed(image):
        return _helper(image)
    def _helper(image):
        return image * torch.ones(1)
    def hidden(image):
        return image + torch.ones(1)
    def shifted(image):
        mask = torch.ones(1)
        return image * mask
    def replaced(image):
        return image + torch.ones(1)
    def invalid(image):
        return image + torch.ones(1)
    def wrong(image):
        return image * (2 if image.is_cpu else 3)
    def viewed(image):
        return image.view(-1) * 2
    def flat(image):
        return image / (image.var() + 1e-10)
    def zeros(image):
        return image * (0 if image.dtype == torch.float16 else 2)
    def unsteady(image):
        return image * (2 if image.is_cpu else 4)
    def chancy(image):
        return image.view(-1) if torch.rand(()) < 2 else image
    def looped(image):
        return torch.stack([row * 2 for row in image.unbind(-2)], -2)
    def twice(image, other: bool = False):
        return _helper(image) if other else image.double()
"""
LATER = """
    import itertools
    import torch
    _calls = itertools.count(1)
    def placed(image):
        return image + 1
    def renamed(image):
        return _other_name(image)
    def _other_name(image):
        return image * torch.ones(1)
    def hidden(image):
        assert image.is_cpu
        return image + torch.ones(1)
    def shifted(image):
        return _masked(image)
    def _masked(image):
        mask = torch.ones(1)
        return image - mask.exp()
    def replaced(image):
        return _scaled(image)
    def _scaled(image):
        scale = torch.ones(1)
        return image * scale
    def invalid(image):
        return imag
    def wrong(image):
        return image * 2
    def viewed(image):
        return image.reshape(-1) * 2
    def flat(image):
        return image * (1 / image.var().item())
    def zeros(image):
        image.argmax()
        return image * (0 if image.dtype == torch.float16 else 2)
    def unsteady(image):
        return image * next(_calls)
    def chancy(image):
        return image.view(-1) if torch.rand(()) < 0.6 else image
    def looped(image):
        return image * 2
    def twice(image, other: bool = False):
        return image * 2
"""


def test_each_kind_of_finding_is_judged_and_never_guessed(commit, checkout, tmp_path, monkeypatch):
    old = commit("Faults", __init__=SHOWING)
    config = load_config(tmp_path / "config.yaml")
    shutil.copytree(checkout / "lib", tmp_path / "installed/lib")  # No step may take this copy.
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path / "installed")["PYTHONPATH"])
    request = SweepRequest(settings=(Setting.PLAIN, Setting.FLOAT16, Setting.STRIDED))
    config = replace(config, workers=replace(config.workers, count=1))
    config = replace(config, explain=replace(config.explain, patch_tries=0))
    sweep = run_sweep(request, config, tmp_path / "run")
    assert len(sweep.run.environment.torch_git_version) == 40
    new = commit("Fixes", __init__=LATER)
    ends = CommitEnds(old, new)

    targets = [target_of(finding, sweep.measurements, config) for finding in sweep.findings]
    with closing(Steps(CommitHistory(ends, "lib"), config, math.inf)) as steps:
        assert {steps.outcome(target, old).state for target in targets} == {"present"}
        later = {(target.op, target.finding.kind): steps.outcome(target, new) for target in targets}
        assert later.pop(("lib.zeros", "wrong-result")).state in ("present", "skipped")
        assert {key: step.state for key, step in later.items()} == {
            ("lib.chancy", "crash"): "skipped",
            ("lib.unsteady", "wrong-result"): "skipped",
            ("lib.placed", "device-placement"): "absent",
            ("lib.renamed", "device-placement"): "present",
            ("lib.hidden", "device-placement"): "skipped",
            ("lib.shifted", "device-placement"): "present",
            ("lib.replaced", "device-placement"): "skipped",
            ("lib.invalid", "device-placement"): "skipped",
            ("lib.wrong", "wrong-result"): "absent",
            ("lib.viewed", "crash"): "absent",
            ("lib.flat", "wrong-result"): "skipped",
            ("lib.looped", "launch-bound"): "absent",
            ("lib.twice", "unsupported-dtype"): "absent",
        }
        assert "fails in another way" in later["lib.hidden", "device-placement"].detail
        assert "fails on the CPU too" in later["lib.invalid", "device-placement"].detail

        for op, words in [
            ("plased", "no public op 'plased'. Did you mean placed"),
            ("twice", "Several findings differ"),
            ("renamed", "The ends do not differ"),
        ]:
            with pytest.raises(InputError, match=words):
                choose(op, None, steps)

    with pytest.raises(AuditError, match="time ran out"):
        bisect_finding(sweep.findings[0], sweep, ends, config, deadline=0)
    with pytest.raises(InputError, match="no case"):
        bisect_finding(replace(sweep.findings[0], evidence=None), sweep, ends, config)


@pytest.mark.slow
def test_a_slow_kernel_is_bisected_by_its_timings(commit, bisect, tmp_path, monkeypatch):
    """The device has a fake clock, by which `histc` is slow."""
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    timing = {"min_samples": 1, "max_samples": 1, "warm_ms": 0}
    config_with_device(tmp_path, "m1_costs:M1", library="lib", timing=timing)
    old = commit("Slow", __init__="def spread(image):\n    return image.histc(8)\n")
    new = commit("Quick", __init__="def spread(image):\n    return image.sum()\n")

    of_torch = Cause("slow-path", "torch", "aten::histc").id("lib")
    done = bisect("spread", "--old", old, "--new", new, "--finding", of_torch)
    assert f"It disappears with {new[:8]}" in done.stdout, done.output
