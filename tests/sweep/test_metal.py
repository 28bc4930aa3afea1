"""What a Mac's errors and a broken import are taken for."""

import json

import pytest

from tests.support.sweeping import auditbot, config_with_device, sweep

KERNELS = ("erf", "sinh", "cosh", "tan", "expm1", "atan", "asinh")
LIBRARY = """
import torch

def multiplies(image):
    planes = image[:, 0, :4, :4]
    return _add_product(planes, torch.ones(planes.shape))

def _add_product(planes, other):
    return torch.baddbmm(planes, planes, other)

def widens_on_the_way(image):
    return image.to("cpu", torch.float64).float().to(image.device)
""" + "".join(f"def uses_{name}(image): return image.{name}()\n" for name in KERNELS)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metal")
    (folder / "on_metal.py").write_text(LIBRARY)
    config = config_with_device(folder, "planted_devices:Metal", library="on_metal")
    return sweep(folder / "out", "--config", config, "--setting", "plain", path=[folder])


@pytest.mark.parametrize(
    ("kernel", "code"),
    [("erf", "out-of-memory"), ("atan", "out-of-memory"), *((k, "machine") for k in ("sinh", "cosh", "tan"))],
)
def test_metals_own_reasons_are_unknown(audit, kernel, code):
    probes = [m for m in audit.journal if m["op"] == f"on_metal.uses_{kernel}" and m["step"] == "probe"]
    assert {(m["outcome"], m["code"]) for m in probes} == {("unknown", code)}


def test_only_a_hang_is_torchs_crash_and_the_librarys_bugs_are_its_own(audit):
    assert {(f["kind"], f["owner"], f["culprit"].rpartition(":")[2]) for f in audit.findings} == {
        ("crash", "torch", "expm1"),
        ("device-placement", "library", "multiplies"),
        ("unsupported-dtype", "library", "widens_on_the_way"),
        ("missing-op", "library", "uses_asinh"),
        ("missing-op", "torch", "asinh"),
    }


def test_in_a_setting_the_arguments_decide_and_a_death_on_a_side_argument_is_minor(tmp_path):
    (tmp_path / "halves.py").write_text(
        "import torch\n"
        "def in_half(image):\n"
        "    planes = image[:, 0, :4, :4]\n"
        "    other = planes if image.dtype == torch.float32 else planes.cpu()\n"
        "    return torch.baddbmm(planes, planes, other)\n"
        "def angle(image, mean):\n"
        "    return torch.atan2(image + 1, mean[:, None, None])\n"
    )
    config = config_with_device(tmp_path, "planted_devices:Metal", library="halves")
    audit = sweep(tmp_path / "out", "--config", config, "--setting", "float16", path=[tmp_path])
    assert {(f["kind"], f["owner"], f["tracker_only"]) for f in audit.findings} == {
        ("device-placement", "library", False),
        ("crash", "torch", True),
    }


MIXES = """
import os, torch
def mixes(image):
    return (image @ torch.eye(image.shape[-1], device=image.device)) + image.view(-1)[0]
def dies_in_half(image):
    if image.is_mps and image.dtype == torch.float16:
        os.abort()
    return _in_float32(image).view(-1)
def _in_float32(image):
    return image.add_(torch.mm(image[0, 0], torch.eye(image.shape[-1], device=image.device)).sum())
"""


def test_an_abort_keeps_the_cpus_diagnosis_and_hides_no_other_family(tmp_path):
    (tmp_path / "mixing.py").write_text(MIXES)

    def findings(device):
        config = config_with_device(
            tmp_path, f"planted_devices:{device}", library="mixing", explain={"patch_tries": 0}
        )
        settings = ("--setting=float16", "--setting=strided")
        return sweep(tmp_path / device, "--config", config, *settings, path=[tmp_path]).findings

    raising, aborting = findings("EmulatedMps"), findings("AbortsOnMixedDtypes")
    assert {(f["id"], f["error"]) for f in aborting} == {(f["id"], f["error"]) for f in raising}
    assert {(f["kind"], *f["settings"], *f["subjects"]) for f in aborting} == {
        ("unsupported-dtype", "float16", "mixing.mixes"),
        ("crash", "strided", "mixing.mixes"),
        ("crash", "float16", "mixing.dies_in_half"),
        ("crash", "strided", "mixing.dies_in_half"),
    }
    [mixed] = (f["evidence"]["fault"] for f in aborting if f["kind"] == "unsupported-dtype")
    assert "different datatype" in mixed["log"]


@pytest.mark.parametrize(("device", "kinds"), [("LacksAShader", ["crash"]), ("VirtualAndLacksAShader", [])])
def test_a_shader_that_does_not_compile_is_excused_only_on_a_virtual_gpu(tmp_path, device, kinds):
    (tmp_path / "shaded.py").write_text("def erf(image): return image.erf()\ndef same(image): return image")
    config = config_with_device(tmp_path, f"planted_devices:{device}", work_gb=0.001, library="shaded")
    audit = sweep(tmp_path / "out", "--config", config, "--setting=plain", path=[tmp_path])
    assert [finding["kind"] for finding in audit.findings] == kinds


WORKS = "import torch\ndef double(image): return image * 2\n"


def test_an_import_that_used_to_work_is_a_crash_which_passes_once_it_works_again(tmp_path):
    def swept(source, out):
        (tmp_path / "fragile.py").write_text(source)
        options = ("--device", "emulated-mps", "--library", "fragile", "--setting", "plain", "--out", out)
        return auditbot("triage", "--dry-run", *options, path=[tmp_path])

    out, broken = tmp_path / "out", f"{WORKS}torch.jit.what_was_removed()\n"
    assert swept(broken, out).returncode == 2  # Nothing shows that it ever worked.
    assert swept(WORKS, out / "baseline").returncode == 0
    assert swept(f"import not_installed\n{WORKS}", out).returncode == 2
    done = swept(broken, out)
    assert done.returncode == 0, done.stderr
    [finding] = json.loads((out / "findings.json").read_text())["findings"]
    assert (finding["kind"], finding["location"]) == ("crash", "fragile.py:<module>")
    assert "import fragile" in finding["repro"]
    [draft] = (path.read_text() for path in (out / "drafts").glob("crash-*"))
    assert "`import fragile` fails with torch" in draft
    assert "torch.jit.what_was_removed()" in draft

    for old, new, key in ((out / "baseline", out, "new"), (out, out / "baseline", "fixed")):
        auditbot("compare", old, new, "--out", tmp_path)
        assert json.loads((tmp_path / "compare.json").read_text())[key] == [finding["id"]]
