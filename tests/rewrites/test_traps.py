"""Ops whose obvious patch breaks another use, in a checkout with a `src` folder and a formatter."""

import shutil
import subprocess
import sys

import pytest

from tests.support.checkouts import git
from tests.support.sweeping import ROOT, config_with_device, environment, sweep

TRAPS = ROOT / "tests/data/patch-traps"
# As a compiled extension does, it needs a file beside the package.
INIT = "import pathlib\n(pathlib.Path(__file__).parents[1] / 'traps.libs').read_text()\n"
# These differ after their patch as they would with any buffer, which the issue says.
AS_ANY_BUFFER = {"Saturate", "Fade", "Smooth"}


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traps")
    shutil.copytree(TRAPS, folder / "src/traps", ignore=shutil.ignore_patterns("use.py"))
    (folder / "src/traps/__init__.py").write_text(INIT)
    (folder / "src/traps.libs").touch()
    (folder / "pyproject.toml").write_text("[tool.ruff]\nline-length = 72\n")
    git("init", folder)
    return folder


@pytest.fixture(scope="module")
def audit(top):
    backend = "auditbot.devices.emulated.device:EmulatedMps"
    config = config_with_device(top, backend, work_gb=0.001, library="traps", sweep={"seeds": 1})
    settings = [f"--setting={name}" for name in ("plain", "strided", "float16")]
    return sweep(
        top / "out", "--config", config, *settings, path=[top / "src"], PATH=shutil.which("git")[:-4]
    )


def fixes(audit):
    return {f["culprit"].rpartition(":")[2]: fix for f in audit.findings for fix in f["evidence"]["fixes"]}


def test_all_that_worked_works_after_the_patches(audit, top, tmp_path):
    def uses():
        command = [sys.executable, "-m", "auditbot.emulate", TRAPS / "use.py"]
        output = subprocess.check_output(command, env=environment(tmp_path / "src"), text=True)
        return dict(line.split(" -> ") for line in output.splitlines())

    shutil.copytree(top / "src", tmp_path / "src")
    before = uses()
    for patch in (audit.path / "fixes").glob("*.patch"):
        git("-C", tmp_path, "apply", "-C0", patch)
    after = uses()
    assert {name for name in before if before[name] != after[name]} == AS_ANY_BUFFER
    assert all(
        "`.half()`" in fixes(audit)[f"{name}.forward"]["rewrite"]["side_effect"] for name in AS_ANY_BUFFER
    )
    patched = (tmp_path / "src/traps/twig.py").read_text()
    assert all(comment in patched for comment in ("# keep this comment", "# and this", "# a comment"))


def test_what_is_safe_still_gets_a_patch(audit):
    safe = {"as_bits", "histogram_edges", "precise", "half_mix", "Shift.forward", "add_grain", "random_flip"}
    assert safe <= fixes(audit).keys()
    assert 'device="cpu"' in fixes(audit)["Offset.__init__"]["rewrite"]["diff"]


def test_paths_start_at_the_top_and_lines_are_wrapped(audit):
    rewrite = fixes(audit)["half_mix"]["rewrite"]
    assert audit.finding("unsupported-dtype", "half_mix")["location"] == f"{rewrite['file']}:half_mix"
    assert rewrite["diff"].startswith("--- a/src/traps/twig.py\n")
    assert max(len(line) - 1 for line in rewrite["diff"].splitlines() if line.startswith("+")) <= 72
