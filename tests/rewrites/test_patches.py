"""A finding's test fails, its patch makes the test pass, and a patch that does harm is rejected."""

import ast
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import pytest
import torch
from msgspec.structs import replace

from auditbot.config.loading import load_config
from auditbot.engine.findings import Symptom
from auditbot.engine.patches import PatchedCopy
from auditbot.engine.process import Source, run_job
from auditbot.engine.sides import Side
from auditbot.engine.verification import Rejected, Verifier
from auditbot.records.causes import Cause
from auditbot.records.explanations import Edit, Patch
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


def moved(points: Tensor, offset: Tensor):
    """
    Args:
        offset: on any device.

    >>> moved(torch.rand(5, 2), torch.rand(2))
    """
    assert points.ndim == 2
    return points + offset


class Tint(nn.Module):
    """
    >>> Tint(torch.rand(8))(torch.rand(2, 3, 8, 8), torch.rand(8))
    """

    def __init__(self, tint: Tensor):
        super().__init__()
        assert tint.shape == (8,)
        self.tint = tint

    def forward(self, image: Tensor, shift: Tensor):
        return self._tinted(image, shift)

    def _tinted(self, image, shift):
        return image * self.tint + shift


def shaded(image: Tensor, shade: Tensor):
    """
    >>> shaded(torch.rand(2, 3, 8, 8), torch.rand(8))
    """
    return image * shade.abs()


class Shade(nn.Module):
    """
    >>> Shade(torch.rand(8))(torch.rand(2, 3, 8, 8))
    """

    def __init__(self, shade: float | Tensor):
        super().__init__()
        self.shade = shade

    def forward(self, image: Tensor):
        return self._shaded(image)

    def _shaded(self, image):
        return shaded(image * 1, torch.as_tensor(self.shade))


def mixed(image: Tensor):
    return image @ torch.eye(image.shape[-1], device=image.device)


def flat(image: Tensor):
    rows = image.view(-1)
    return rows.view(1, -1) * 2


def moment(image: Tensor):
    return (image * torch.arange(image.shape[-1])).mean().item()


def noise(image: Tensor):
    return torch.rand(image.shape[-1])


def fade_(image: Tensor):
    image.mul_(torch.linspace(0, 1, image.shape[-1]))


def silent(image: Tensor):
    assert (image * torch.ones(image.shape[-1])).isfinite().all()


def opaque(image: Tensor):
    shifted = image + torch.ones(image.shape[-1])
    return lambda: shifted


def summed(image: Tensor):
    weights = torch.arange(image.shape[-1], dtype=torch.float64, device=image.device)
    return (image.double() * weights).sum(-1)


def cancels(image: Tensor):
    wide = image.double()
    return ((wide * wide).mean() - wide.mean() ** 2).float()


def spread(values: Tensor):
    """
    >>> spread(torch.randn(7))
    """
    assert values.shape == (7,)
    wide = values.double()
    return ((wide * wide).mean() - wide.mean() ** 2).float()


def tilted(image: Tensor):
    return image * 0.75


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
    except (RuntimeError, TypeError, AssertionError):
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
    settings = [f"--setting={name}" for name in ("plain", "strided", "channels_last", "float16")]
    return sweep(home / "out", "--config", config, *settings, path=[home])


def fix_of(audit, kind, culprit):
    [fix] = audit.finding(kind, culprit)["evidence"]["fixes"]
    return fix


def test_the_tests_fail_and_pass_once_git_has_applied_the_patches(audit, home, tmp_path):
    patches = sorted((audit.path / "fixes").glob("*.patch"))
    tests = [patch.with_name(f"test_{patch.stem}.py") for patch in patches]
    assert len(patches) >= 6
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


def test_the_test_of_a_python_number_checks_its_value(audit, tmp_path):
    test = audit.path / "fixes" / f"test_{audit.finding('device-placement', 'moment')['id']}.py"
    wrong = LIBRARY.replace("torch.arange(image.shape[-1])).mean()", "(2 if image.is_mps else 1)).mean()")
    (tmp_path / "mendable.py").write_text(wrong)
    command = [sys.executable, "-m", "pytest", "--emulate-mps", test]
    done = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert "Scalars are not close" in done.stdout


def test_a_patch_keeps_the_numbers_that_a_seed_gave(audit):
    diff = fix_of(audit, "device-placement", "noise")["rewrite"]["diff"]
    assert "+    return torch.rand(image.shape[-1]).to(image.device)" in diff


def test_the_constructor_is_named_and_edited_while_the_culprit_stays(audit):
    finding = audit.finding("device-placement", "Gain.forward")
    assert finding["evidence"]["stray"]["frame"]["function"] == "mendable:Gain.__init__"
    fix = fix_of(audit, "device-placement", "Gain.forward")
    assert 'self.register_buffer("gain", gain, persistent=False)' in fix["rewrite"]["diff"]
    assert [frame["source"] for frame in fix["left"]] == ["self.bias = bias"]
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


def test_a_minor_fault_in_the_same_function_does_not_reject_a_patch(audit):
    probes = (m["case"] for m in audit.journal if m["op"] == "mendable.Tint" and m.get("faults"))
    assert {"plain", "side-arguments"} <= {case.get("setting", "plain") for case in probes}
    [finding] = (f for f in audit.findings if f["subjects"] == ["mendable.Tint"] and not f["tracker_only"])
    assert finding["evidence"]["fixes"], rejections(audit, "Tint")


def test_a_side_argument_that_raised_may_raise_further_on(audit):
    [finding] = (f for f in audit.findings if "mendable.Shade" in f["subjects"] and not f["tracker_only"])
    [fix] = finding["evidence"]["fixes"]
    assert "shade.abs().to(image.device)" in fix["rewrite"]["diff"]
    assert "`shaded` past another finding" in fix["unchecked"]


def test_a_factory_gets_its_dtype_and_a_side_argument_is_moved(audit):
    assert "dtype=image.dtype)" in fix_of(audit, "unsupported-dtype", "mixed")["rewrite"]["diff"]
    assert (
        "+    weight = weight.to(image.device)"
        in fix_of(audit, "device-placement", "weighted")["rewrite"]["diff"]
    )


def test_a_skipped_setting_that_does_not_apply_does_not_reject_a_patch(audit):
    skipped = (m["case"] for m in audit.journal if m["op"] == "mendable.moved" and m.get("same_as"))
    assert "channels_last" in {case["setting"] for case in skipped}
    fixes = audit.finding("device-placement", "moved")["evidence"]["fixes"]
    assert len(fixes) == 1, rejections(audit, "moved")
    assert "+    offset = offset.to(points.device)" in fixes[0]["rewrite"]["diff"]


@needs_a_missing_kernel
def test_a_detour_is_only_for_mps_and_lists_the_branch_that_did_not_run(audit):
    fix = fix_of(audit, "missing-op", "shuffled")
    assert fix["rewrite"]["diff"].count('torch.device("cpu") if image.is_mps') == 1
    assert [frame["source"] for frame in fix["left"]] == ["return torch.channel_shuffle(image[:1], 1)"]


def test_an_id_cannot_lead_a_file_out_of_the_folder(audit, tmp_path):
    findings = folder.read_findings(audit.path / "findings.json")
    folder.write_fixes(tmp_path, [replace(finding, id="../escaped") for finding in findings])
    assert not list(tmp_path.rglob("*escaped*"))


@pytest.fixture(scope="module")
def verify(audit, home, config):
    """Return what tries a patch on the finding of Gain. Without its test, each other check must hold."""
    findings, measured = folder.read_findings(audit.path / "findings.json"), defaultdict(list)
    for measurement in folder.read_journal(audit.path):
        measured[measurement.op].append(measurement)
    known = {Cause.of_fault(fault) for each in measured.values() for m in each for fault in m.faults}
    [found] = (f for f in findings if f.culprit == "mendable:Gain.forward" and not f.family)
    symptom = Symptom(
        kind=found.kind,
        culprit=found.culprit,
        location=None,
        case=found.evidence.test.case,
        evidence=replace(found.evidence, test=None),
        sightings=found.sightings,
    )
    with ExitStack() as stack:
        side = stack.enter_context(Side(load_config(config), Source(home)))
        copy = PatchedCopy(side.worker, stack)
        verifier = Verifier([symptom], measured, known, side.config, side.environment)

        def verify(old, new, *more_edits, function=""):
            edits = (replacing(old, new), *more_edits)
            patched = copy.unpatched.with_step(
                Patch(summary="", function=function, file="mendable/__init__.py", edits=edits)
            )
            with copy.running(patched, for_timing=False) as worker:
                return verifier.verify(
                    patched.patch, side.run, lambda job: run_job(worker, job, timeout_s=60)
                )

        yield verify


def replacing(old, new):
    [node] = (node for node in ast.walk(ast.parse(LIBRARY)) if ast.get_source_segment(LIBRARY, node) == old)
    return Edit(node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, new)


KEEPS = "self.gain = gain"
BUFFER = 'self.register_buffer("gain", gain, persistent=False)'
USES = "image * self.gain"
MOVED = "image * self.gain.to(image.device)"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (USES, f"os.abort() or {MOVED}", "SIGABRT"),
        (USES, f"-{MOVED}", "the values differ"),
        (USES, "(2 * image - image.detach()) * self.gain.to(image.device)", "the gradients differ"),
        (USES, "image.mul_(self.gain.to(image.device))", "the values differ, in (input|image)"),
        (USES, "self.gain * image", "then shows device-placement"),
        (USES, f"({MOVED}).cpu()", "comes back on the CPU"),
        (KEEPS, 'self.register_buffer("gain", gain)', "Parameters|with the state dict"),
        (KEEPS, BUFFER, "Parameters|with the state dict"),  # It drops a gain that is a Parameter.
    ],
)
def test_a_planted_patch_that_does_harm_is_rejected(verify, old, new, reason):
    with pytest.raises(Rejected, match=reason):
        verify(old, new)


def test_a_sound_patch_passes_on_the_copy_that_held_the_others(verify):
    verified = verify(USES, MOVED)
    assert {"3 seeds", "float16", "the state dict"} <= set(verified.checked)
    assert (verified.value_difference, verified.gradient_difference) == (0, 0)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_function_that_torchscript_compiled_must_still_compile(verify):
    with_a_lambda = replacing("image * 0.75", "(lambda: image * 0.75)()")
    with pytest.raises(Rejected, match="TorchScript no longer compiles"):
        verify(USES, MOVED, with_a_lambda, function="mendable:tilted")


def rejections(audit, op):
    tries = (m for m in audit.journal if (m["op"], m["step"]) == (f"mendable.{op}", "verify"))
    return " ".join(m.get("reason", "") for m in tries)


def test_float32_stands_in_on_mps_only_where_it_is_exact_enough(audit):
    diff = fix_of(audit, "unsupported-dtype", "summed")["rewrite"]["diff"]
    assert diff.count("torch.float32 if image.is_mps else torch.float64") == 2
    for op in ("cancels", "spread"):
        assert not audit.finding("unsupported-dtype", op)["evidence"]["fixes"]
        assert "not within float32's tolerance" in rejections(audit, op)


@pytest.mark.parametrize("op", ["opaque", "silent"])
def test_what_cannot_be_compared_gets_no_patch_and_no_empty_test(audit, op):
    evidence = audit.finding("device-placement", op)["evidence"]
    assert (evidence["fixes"], evidence["test"]) == ([], None)
    assert "cannot be compared" in rejections(audit, op)


def test_an_op_that_only_writes_to_its_input_is_tested_on_that(audit):
    evidence = audit.finding("device-placement", "fade_")["evidence"]
    assert "    return image\n" in evidence["test"]["source"]
    assert "assert_close(result.cpu(), expected" in evidence["test"]["source"]
    assert len(evidence["fixes"]) == 1
