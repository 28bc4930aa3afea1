"""A finding's test fails, its patch makes the test pass, and a patch that does harm is rejected."""

import ast
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace

from auditbot.config.loading import load_config
from auditbot.engine.process import Source, Worker, run_job
from auditbot.protocol.messages import Probe, Recheck, VerifyPatch
from auditbot.records.cases import Case, Placement, Shape
from auditbot.records.explanations import Edit, Rewrite
from auditbot.runs import folder
from tests.support.sweeping import auditbot, config_with_device, environment, needs_a_missing_kernel, sweep

LIBRARY = '''\
import os

import torch
from torch import Tensor, nn


class Gain(nn.Module):
    """
    >>> Gain(torch.linspace(-1, 1, 8) / 3)(torch.rand(2, 3, 8, 8))
    """

    def __init__(self, gain: Tensor, bias: Tensor | None = None):
        super().__init__()
        assert gain.shape == (8,)
        self.gain = gain  # one for each column
        self.bias = bias

    def forward(self, image: Tensor):
        return image * self.gain + (0 if self.bias is None else self.bias)


def ramp(image: Tensor):
    steps = torch.arange(image.shape[-1])
    return image * steps


def weighted(image: Tensor, weight: Tensor):
    """
    Args:
        weight: on any device.

    >>> weighted(torch.rand(2, 3, 8, 8), torch.rand(8))
    """
    return image * weight


def mixed(image: Tensor):
    return image @ torch.eye(image.shape[-1], device=image.device)


def flat(image: Tensor):
    rows = image.view(-1)
    return rows.view(1, -1) * 2


def shuffled(image: Tensor):
    if image.numel() > 10**9:
        return torch.channel_shuffle(image[:1], 1)
    return torch.channel_shuffle(image, 1)'''
RUNS_ITS_TESTS = """\
import runpy, sys
for path in sys.argv[1:]:
    [test] = (value for name, value in runpy.run_path(path).items() if name.startswith("test_"))
    try:
        test()
    except RuntimeError:
        print("fails")
    else:
        print("passes")
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A package with Windows line ends and no last one, which a careless diff would not fit."""
    place = tmp_path_factory.mktemp("patches")
    (place / "mendable").mkdir()
    (place / "mendable/__init__.py").write_text(LIBRARY, newline="\r\n")
    return place


@pytest.fixture(scope="module")
def config(home):
    return config_with_device(home, "auditbot.devices.emulated.device:EmulatedMps", library="mendable")


@pytest.fixture(scope="module")
def audit(home, config):
    settings = [f"--setting={name}" for name in ("plain", "strided", "float16")]
    return sweep(home / "out", "--config", config, *settings, path=[home])


def fix_of(audit, kind, culprit):
    [fix] = audit.finding(kind, culprit)["evidence"]["fixes"]
    return fix


def test_the_tests_fail_and_pass_once_git_has_applied_the_patches(audit, home, tmp_path):
    tests, patches = (sorted((audit.path / "fixes").glob(pattern)) for pattern in ("test_*.py", "*.patch"))
    assert len(tests) == len(patches) >= 5
    assert (home / "mendable/__init__.py").read_text() == LIBRARY
    shutil.copytree(home / "mendable", tmp_path / "mendable")
    (tmp_path / "run.py").write_text(RUNS_ITS_TESTS)

    def outcomes():
        command = [sys.executable, "-m", "auditbot.emulate", tmp_path / "run.py", *tests]
        return subprocess.check_output(command, env=environment(tmp_path), text=True).split()

    assert outcomes() == ["fails"] * len(tests)
    for patch in patches:
        subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True, capture_output=True)
    assert outcomes() == ["passes"] * len(tests)


def test_the_test_of_a_python_number_checks_its_value(config, tmp_path):
    source = "import torch\n\ndef moment(image: torch.Tensor):\n    return (image * {}).mean().item()\n"
    (tmp_path / "mendable.py").write_text(source.format("torch.arange(image.shape[-1])"))
    audit = sweep(tmp_path / "out", "--config", config, "--setting=plain", path=[tmp_path])
    [test] = (audit.path / "fixes").glob("test_*.py")

    def output_with(factor):
        (tmp_path / "mendable.py").write_text(source.format(factor))
        command = [sys.executable, "-m", "pytest", "--emulate-mps", test]
        return subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True).stdout

    assert "1 passed" in output_with("2")
    assert "Scalars are not close" in output_with("(2 if image.is_mps else 1)")


def test_a_patch_keeps_the_numbers_that_a_seed_gave(config, tmp_path):
    source = "import torch\n\ndef noise(image: torch.Tensor):\n    return torch.rand(image.shape[-1])\n"
    (tmp_path / "mendable.py").write_text(source)
    audit = sweep(tmp_path / "out", "--config", config, "--setting=plain", path=[tmp_path])
    [fix] = audit.finding("device-placement", "noise")["evidence"]["fixes"]
    assert "+    return torch.rand(image.shape[-1]).to(image.device)" in fix["rewrite"]["diff"]


def test_the_constructor_is_named_and_edited_while_the_culprit_stays(audit):
    finding = audit.finding("device-placement", "Gain.forward")
    assert finding["evidence"]["stray"]["frame"]["function"] == "mendable:Gain.__init__"
    diff = fix_of(audit, "device-placement", "Gain.forward")["rewrite"]["diff"]
    assert 'self.register_buffer("bias", bias, persistent=False)' in diff
    assert "Gain(torch.randn(8))" in finding["repro"]
    assert auditbot("triage", "--dry-run", "--run", audit.path, "--out", audit.path).returncode == 0
    [draft] = (
        text for path in (audit.path / "drafts").iterdir() if "def test_gain" in (text := path.read_text())
    )
    assert (
        draft.index("`Gain.__init__`") < draft.index("RuntimeError") < draft.index(f"{finding['id']}.patch")
    )


def test_a_factory_gets_its_device_and_a_view_that_works_is_listed(audit):
    assert "[-1], device=image.device)" in fix_of(audit, "device-placement", "ramp")["rewrite"]["diff"]
    assert [frame["source"] for frame in fix_of(audit, "crash", "flat")["left"]] == [
        "return rows.view(1, -1) * 2"
    ]


def test_a_factory_gets_its_dtype_and_a_side_argument_is_moved(audit):
    assert "dtype=image.dtype)" in fix_of(audit, "unsupported-dtype", "mixed")["rewrite"]["diff"]
    assert (
        "+    weight = weight.to(image.device)"
        in fix_of(audit, "device-placement", "weighted")["rewrite"]["diff"]
    )


@needs_a_missing_kernel
def test_a_detour_covers_the_branch_that_did_not_run_and_only_mps(audit):
    assert fix_of(audit, "missing-op", "shuffled")["rewrite"]["diff"].count('"cpu" if image.is_mps') == 2


def test_stale_files_go_and_a_persons_stay(audit, tmp_path):
    (tmp_path / "fixes").mkdir()
    for name in ("0123456789abcdef.patch", "test_mine.py"):
        (tmp_path / "fixes" / name).touch()
    findings = folder.read_findings(audit.path / "findings.json")
    folder.write_fixes(tmp_path, [replace(finding, id="../escaped") for finding in findings])
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["test_mine.py"]


@pytest.fixture(scope="module")
def worker(home, config):
    with closing(Worker(load_config(config), Source(home))) as started:
        yield started


def replacing(old, new):
    [node] = (node for node in ast.walk(ast.parse(LIBRARY)) if ast.get_source_segment(LIBRARY, node) == old)
    return Edit(node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, new)


KEEPS = "self.gain = gain"
BUFFER = 'self.register_buffer("gain", gain, persistent=False)'
USES = "image * self.gain"
MOVED = "image * self.gain.to(image.device)"
SHUFFLES = "torch.channel_shuffle(image, 1)"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (USES, f"os.abort() or {MOVED}", "SIGABRT"),
        (USES, f"-{MOVED}", "the values differ"),
        (USES, "image.detach() * self.gain.to(image.device)", "the gradients differ"),
        (USES, "self.gain * image", "then shows device-placement"),
        (USES, f"({MOVED}).cpu()", "comes back on the CPU"),
        (KEEPS, 'self.register_buffer("gain", gain)', "changes the state dict"),
        (KEEPS, BUFFER, "changes the state dict"),  # It drops a gain that is a Parameter.
        (SHUFFLES, "torch.channel_shuffle(image.cpu(), 1).to(image.device)", "misses another call"),
        (USES, MOVED, None),
    ],
)
def test_planted_patches(worker, old, new, reason):
    setup = "image = torch.rand(2, 8).to(device)\nmodule = mendable.Gain(torch.rand(8)).to(device)"
    case = Case(
        op="mendable.Gain",
        placement=Placement.TO,
        shape=Shape.BASE,
        imports="import torch\nimport mendable",
        setup=setup,
        invocation="module(image)",
    )
    function = {KEEPS: "Gain.__init__", USES: "Gain.forward", SHUFFLES: "shuffled"}[old]
    edits = (replacing(old, new),)
    cause = "device-placement mendable:Gain.forward"
    job = VerifyPatch(
        case,
        rewrite=Rewrite(
            summary="", function=f"mendable:{function}", file="mendable/__init__.py", edits=edits, diff=""
        ),
        kind="missing-op" if old == SHUFFLES else "device-placement",
        cause=cause,
        test=None,
        small_cases=[case],
        affected=[case],
        rechecks=[Recheck(Probe(case, seeds=1), [cause])],
        known=[cause],
    )
    measured = run_job(worker, job, timeout_s=60)
    assert (measured.fix is None) == bool(reason), measured.reason
    assert (reason or "") in (measured.reason or "")
