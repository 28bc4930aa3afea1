"""`auditbot review` in a git checkout, with real workers."""

import functools
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from auditbot.cli import main
from tests.support.checkouts import files_in, git
from tests.support.sweeping import AUDITBOT, Folder, environment, short_names

HELPERS = """
import torch

def _offset(image):
    return torch.ones(image.shape[-1], device=image.device)

def _shift(image):
    return image + _offset(image)

def _broken(image):
    return image + torch.ones(image.shape[-1])

def _on_a_gpu(image):
    return image * 2
"""
OPS = """
import torch
from tints._helpers import _broken, _on_a_gpu, _shift

def near(image):
    return _shift(image)

def far(image):
    return near(image) * 2

def untouched(image):
    return image * 2

def still_broken(image):
    return _broken(image) * 2

def starts_to_call_it(image):
    return image * 2

def mended(image):
    return image + torch.ones(image.shape[-1])

def renamed_helper(image):
    return _before(image)

def _before(image):
    return image + torch.ones(image.shape[-1])

def layout(image):
    return image.reshape(-1)

def branches(image):
    return image * 2 if image.is_cpu else _on_a_gpu(image)

def uncovers(image):
    image = image + torch.ones(image.shape[-1], device="cpu")
    assert image.is_cpu
    return image

def typo(image):
    return image * 2
"""
EDITS = {
    "_helpers.py": {
        "[-1], device=image.device)": "[-1])",
        "return image * 2": "return (image.double() * 2).float()",
    },
    "__init__.py": {
        "_broken(image) * 2": "_broken(image) * 3",
        "starts_to_call_it(image):\n    return image": "starts_to_call_it(image):\n    return _broken(image)",
        "def mended(image):\n    return image + torch.ones(": (
            "def mended(image):\n    return image + image.new_ones("
        ),
        "_before": "_after",
        "reshape(-1)": "view(-1)",
        'torch.ones(image.shape[-1], device="cpu")': "image.new_ones(image.shape[-1])",
        "def typo(image):\n    return image": "def typo(image):\n    return imag",
        "def untouched(image):": (
            "def added(image):\n    return image + torch.ones(image.shape[-1])\n\n"
            "def deliberate(image):\n    return image + torch.ones(image.shape[-1])\n\n"
            'def untouched(image):\n    """Only its docstring changes."""'
        ),
    },
}
CONFIG = """
library: tints
device: emulated-mps
workers: {count: 1}
devices: {emulated-mps: {work_gb: 0.001}}  # so no large shapes
accepted: [{op: "*.deliberate", reason: it is meant}]
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    package = tmp_path / "a checkout" / "src" / "tints"
    package.mkdir(parents=True)
    (package / "_helpers.py").write_text(HELPERS)
    (package / "__init__.py").write_text(OPS)
    (tmp_path / "config.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path / "a checkout")
    git("init", "--initial-branch=main")
    git("add", ".")
    git("commit", "-m", "Before")
    return Path.cwd()


def edit(name):
    path = Path("src/tints", name)
    for old, new in EDITS[name].items():
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


def review(*arguments):
    return CliRunner().invoke(main, ["review", "--config=../config.yaml", "--out=../out", *arguments])


def written(name):
    return json.loads(Path("../out", name).read_text())


def test_a_new_op_is_called_as_its_test_calls_it(checkout):
    with Path("src/tints/__init__.py").open("a") as source:
        source.write("\ndef coded(table, code):\n    assert code == 'x7'\n    return table.double()\n")
    Path("test_coded.py").write_text("import tints, torch\ndef test_it(): tints.coded(torch.rand(9), 'x7')")
    done = review("--calls-from=test_coded.py")
    assert done.exit_code == 1, done.output
    assert "tints.coded(table, 'x7')" in Folder(Path("../out")).finding("unsupported-dtype", "coded")["repro"]


def test_it_reports_only_what_the_branch_and_its_edits_change(checkout):
    git("switch", "--create", "branch")
    edit("_helpers.py")
    git("commit", "--all", "-m", "Edit the helpers")
    git("switch", "main")  # What happened on main since is not the branch's doing.
    Path("src/tints/later.py").write_text("def later(image):\n    return image.double()\n")
    git("add", ".")
    git("commit", "-m", "Go on")
    git("switch", "branch")
    edit("__init__.py")
    before = files_in(checkout)

    done = review()

    assert done.exit_code == 1, done.output
    assert files_in(checkout) == before
    out = Folder(Path("../out"))
    assert {(f["kind"], *f["settings"][:1], *sorted(short_names(f))) for f in out.findings} == {
        ("device-placement", "far", "near"),
        ("device-placement", "starts_to_call_it"),
        ("device-placement", "added"),
        ("unsupported-dtype", "branches"),
        ("crash", "strided", "layout"),
    }
    compared, summary = written("compare.json"), written("review.json")
    assert set(compared["new"]) == {finding["id"] for finding in out.findings}
    assert len(compared["fixed"]) == 1
    assert "| `mended` | device-placement |" in done.stdout.partition("### Fixed")[2]
    accepted, hidden = sorted(compared["unknown"].values())
    assert accepted == "accepted: it is meant"
    assert hidden.startswith("at the base, it fails in another way: RuntimeError: Expected all tensors")
    assert compared["broken"] == ["tints.typo"]
    assert "tints.untouched" not in summary["reviewed"]
    assert summary["reviewed"].index("tints.near") < summary["reviewed"].index("tints.far")

    stray = out.finding("device-placement", "_shift")
    assert summary["places"][stray["id"]] == {"file": "src/tints/_helpers.py", "line": 5}
    assert stray["location"] == "src/tints/_helpers.py:_shift"
    git("apply", "--check", f"../out/fixes/{stray['id']}.patch")
    assert stray["repro"].strip() in done.stdout
    assert "+    return torch.ones(image.shape[-1], device=image.device)" in done.stdout
    assert Path("../out/review.md").read_text().startswith(done.stdout.strip())


def test_a_new_cause_lists_an_op_that_had_another_error(checkout):
    Path("src/tints/__init__.py").write_text(f"{OPS}\ndef failed(image):\n    return near(image).double()\n")
    git("commit", "--all", "-m", "Add an op that fails after it calls the helper")
    edit("_helpers.py")
    assert review().exit_code == 1
    assert Folder(Path("../out")).causes()["device-placement", "_shift"] == {"near", "far", "failed"}


UNCOMPARED = """
import itertools
import torch

_calls = itertools.count(1)

def _stray(image):
    return image + torch.ones(image.shape[-1], device="cpu")

def first(image):
    return _stray(image)

def second(image):
    return _stray(image) * 2

def zeros(image):
    return image * (0 if image.dtype == torch.float16 else 3)

def goes_unsteady(image):
    return image * (2 if image.is_cpu else 4)

def was_unsteady(image):
    return image * next(_calls)

def mended(image):
    return image * (2 if image.is_cpu else 5)
"""
# Only the last one mends a bug in a way that can be checked on both sides, in every op that had it.
BLOCKING_EDITS = {
    'torch.ones(image.shape[-1], device="cpu")': "image.new_ones(image.shape[-1])",
    "_stray(image) * 2": "_stray(image.double())",
    "    return image * (0 if": "    image.argmax()\n    return image * (0 if",
    "next(_calls)": "(2 if image.is_cpu else 6)",
    "(2 if image.is_cpu else 4)": "next(_calls)",
    "(2 if image.is_cpu else 5)": "2",
}


def test_what_was_not_compared_is_neither_fixed_nor_new_and_no_installed_copy_is_taken(
    checkout, tmp_path, monkeypatch
):
    """The checkout and the base are in folders with a colon, which PYTHONPATH cannot hold."""
    monkeypatch.chdir(checkout.rename(tmp_path / "check:out"))
    for name in ("scr:atch", "installed"):
        (tmp_path / name).mkdir()
    (tmp_path / "installed/tints.py").write_text(UNCOMPARED)
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path / "installed")["PYTHONPATH"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scr:atch"))
    path, source = Path("src/tints/__init__.py"), UNCOMPARED
    path.write_text(source)
    git("commit", "--all", "-m", "Add bugs")
    for old, new in BLOCKING_EDITS.items():
        source = source.replace(old, new)
    path.write_text(source)

    done = review()

    assert done.exit_code == 3, done.output
    assert "No op was compared for src/tints/__init__.py:was_unsteady" in done.stderr
    fixed, _, undecided = done.stdout.partition("### Fixed")[2].partition("### Found, but not")
    assert re.findall(r"^\| `(\w+)`", fixed, re.MULTILINE) == ["mended"]
    assert sorted(re.findall(r"^\| `(\w+)`", undecided, re.MULTILINE)) == ["second", "was_unsteady"]


LOOPS = """
import torch

def trimmed(image):
    [image[0, 0, 0, 0] + step for step in range(60)]
    return torch.stack([one[0, 0, 0] * 2 + 1 for one in image])

def loops(image):
    return image[:, 0, 0, 0] * 2 + 1
"""


def test_a_loop_that_only_stands_out_once_other_work_is_gone_is_not_new(checkout):
    Path("../config.yaml").write_text(CONFIG.replace("0.001", "1"))
    path, loop = Path("src/tints/__init__.py"), "torch.stack([one[0, 0, 0] * 2 + 1 for one in image])"
    path.write_text(LOOPS)
    git("commit", "--all", "-m", "Loop")
    path.write_text(LOOPS.replace("range(60)", "range(0)").replace("image[:, 0, 0, 0] * 2 + 1", loop))
    review()
    assert Folder(Path("../out")).causes() == {("launch-bound", "loops"): {"loops"}}
    assert written("compare.json")["unknown"] == {}


TANGLED = {
    "__init__.py": """
import torch
from torch import nn
from tints._bases import Middle

class Leaf(Middle):
    pass

class Warp(nn.Module):
    def forward(self, image):
        return image * 2

    def inverse(self, image):
        return image + torch.ones(image.shape[-1])

def old_name(image):
    return image + torch.ones(image.shape[-1])
"""
    + "".join(
        f"\ndef rare{n}(image):\n    torch.rand({n})\n"
        "    return image + torch.ones(image.shape[-1]) if torch.rand(()) < 0.25 else image\n"
        for n in range(4)
    ),
    "_bases.py": "from tints._root import Root\n\nclass Middle(Root):\n    pass\n",
    "_root.py": "import torch\nclass Root(torch.nn.Module):\n    def forward(self, image): return -image\n",
}


def test_renames_and_other_draws_are_no_news_and_every_worker_has_its_own_side(checkout):
    Path("../config.yaml").write_text(CONFIG.replace("count: 1", "count: 4"))
    for name, source in TANGLED.items():
        Path("src/tints", name).write_text(source)
    Path(".gitignore").write_text("_root.py")  # as if a build wrote it
    git("add", ".")
    git("commit", "-m", "Tangle it")
    stray = "(self, image):\n        return image - torch.ones(image.shape[-1])\n"
    Path("src/tints/_bases.py").write_text(
        "import torch\n" + TANGLED["_bases.py"].replace("pass\n", f"def forward{stray}")
    )
    source = (
        TANGLED["__init__.py"]
        .replace("old_name", "new_name")
        .replace("    torch.rand(", "    torch.rand(1 + ")
    )
    Path("src/tints/__init__.py").write_text(
        source.replace("    def inverse", f"    def blend{stray}\n    def inverse")
    )

    assert review().exit_code == 1
    assert {culprit for _, culprit in Folder(Path("../out")).causes()} == {"Middle.forward", "Warp.blend"}
    assert written("compare.json")["fixed"] == []


def test_a_gradient_that_is_cut_off_is_not_called_fixed(checkout):
    ops = Path("src/tints/__init__.py")
    ops.write_text("def root(image):\n    return (image - image).abs().sqrt() + image\n")
    git("commit", "--all", "-m", "A gradient that is NaN")
    ops.write_text(
        ops.read_text().replace("sqrt()", "sqrt().detach()").replace("+ image", "+ image.detach()")
    )
    done = review("HEAD")
    assert written("compare.json")["fixed"] == [], done.output
    assert "0 fixed" in done.stdout


def test_an_edit_behind_an_and_is_not_taken_to_have_run(checkout):
    ops = Path("src/tints/__init__.py")
    ops.write_text("def fill(image):\n    return image + (isinstance(image, str) and len(image))\n")
    git("commit", "--all", "-m", "Take text too")
    ops.write_text(ops.read_text().replace("len(", "lenx("))
    assert review("HEAD").exit_code == 0
    assert written("review.json")["not_run"] == ["src/tints/__init__.py:fill, line 2"]


MATCHERS = """
def finds_nothing(image):
    scores = image + 1
    return {"scores": scores[scores > 100]}

def reshapes_nothing(image):
    return image[image > 100].reshape(0, 2)
"""


def test_two_empty_results_are_no_pass_but_may_differ(checkout):
    path = Path("src/tints/__init__.py")
    path.write_text(MATCHERS)
    git("commit", "--all", "-m", "Add matchers")
    path.write_text(MATCHERS.replace("image + 1", "image - 1").replace("(0, 2)", "(0, 3)"))

    done = review()

    assert done.exit_code == 3, done.output
    assert written("review.json")["uncompared"] == ["src/tints/__init__.py:finds_nothing"]
    assert written("compare.json")["changed"] == ["tints.reshapes_nothing"]


def test_a_spent_budget_is_no_pass_and_a_sweep_in_the_folder_stays_whole(checkout, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment("src")["PYTHONPATH"])
    arguments = ["sweep", "--config=../config.yaml", "--out=../out", "--setting=strided", "--select=*.near"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    run = files_in(Path("../out"))
    edit("_helpers.py")

    done = review("--run=../out", "--budget=0.001s")
    assert (done.exit_code, written("review/compare.json")["new"]) == (3, [])
    assert "3 ops left out" in done.stdout
    assert written("review/compare.json")["unchecked"] == ["tints.branches", "tints.far", "tints.near"]
    assert files_in(Path("../out")).items() >= run.items()

    Path("src/other.py").touch()
    done = review("--run=../out", "--library=other")
    assert done.exit_code == 2
    assert "is of tints, not of other" in done.stderr


GATED = {
    "__init__.py": """
import json, os, pathlib, time
import torch
from tints._constants import HIGH, Options, Painter
from tints.vendored import gain

def _weight():
    return 16

def _made():
    return _weight()

_WEIGHT = _made()

def reads_what_was_made(image):
    return image * _WEIGHT

class ReadsItsClass(torch.nn.Module):
    high = HIGH

    def forward(self, image):
        return image * self.high

def miscalls(image, twice: bool = False):
    return _kernel(image) * 17 if twice else image * 1

def typo(image):
    return image * 2

def aborts(image):
    return image * 3

def hangs(image):
    return image * 4

def refuses_all(image):
    return image * 5

def refuses_an_option(image, loud: bool = False):
    return image * (7 if loud else 6)

def removed(image):
    return image * 8

def loses_its_gradient(image):
    return image.sin()

def loses_a_part(image):
    return image + image.sqrt()

def _kernel(image):
    return image * 9

def moved(image):
    return _kernel(image)

def left_on_cpu(image):
    return image.cpu() * 10

def reads_a_default(image):
    return image.to(Options().dtype).float()

def reads_a_constant(image):
    return image * HIGH

def paints_on_the_cpu(image):
    return Painter().paint(image) if image.is_cpu else image * 1

def paints_on_mps(image):
    return Painter().paint(image) if image.is_mps else image * 1

def reads_data(image):
    return image * json.loads(pathlib.Path(__file__).with_name("gain.json").read_text())

def uses_a_submodule(image):
    return image * gain()

def rare_branch(image):
    if image.numel() > 10**12:
        return image * 11
    return image * 12

def in_half(image):
    if image.dtype == torch.float16:
        return image * 13.0
    return image * 13

def keeps_its_behaviour(image):
    return image + image

def _unused(image):
    return image * 14
""",
    "_constants.py": """
import dataclasses
import torch

LOW, HIGH = 0, 1

@dataclasses.dataclass
class Options:
    dtype: torch.dtype = torch.float32

class Painter:
    def paint(self, image):
        return image * 1
""",
    "gain.json": "2",
}
GATED_EDITS = {
    "image * 2": "imag * 2",
    "image * 3": "os.abort()",
    "image * 4": "time.sleep(1000)",
    "return image * 5": "raise ValueError('no')",
    "    return image * (7": "    assert not loud\n    return image * (7",
    "def removed(image):\n    return image * 8": "",
    "image.sin()": "image.detach().sin()",
    "image.sqrt()": "image.detach().sqrt()",
    "image * 9": "image * 9 + 0.45",
    "image.cpu() * 10": "image * torch.full(image.shape, 10.0)",
    "image * 11": "image * -11",
    "image * 13.0": "image * 13.5",
    "image + image\n": "2 * image\n",
    "image * 14": "image * 15",
    "return 16": "return 18",
    "_kernel(image) * 17": "_kernel(image, 1) * 17",
    "= 0, 1": "= 0, 2",
    "= torch.float32": "= torch.float64",
    "image):\n        return image * 1": "image):\n        return image * torch.ones(image.shape[-1])",
}


def test_a_review_says_what_is_broken_changed_or_not_checked(checkout, tmp_path):
    Path("../config.yaml").write_text(f"{CONFIG}sweep: {{timeout_s: 8}}")
    vendored = tmp_path / "vendored"
    git("init", vendored)
    (vendored / "__init__.py").write_text("def gain():\n    return 2\n")
    git("-C", vendored, "add", ".")
    git("-C", vendored, "commit", "-m", "Start")
    git("-c", "protocol.file.allow=always", "submodule", "add", vendored, "src/tints/vendored")
    for name, source in GATED.items():
        Path("src/tints", name).write_text(source)
    git("add", ".")
    git("commit", "-m", "Add ops")
    for name, source in GATED.items():
        edits = GATED_EDITS.items()
        Path("src/tints", name).write_text(
            functools.reduce(lambda text, pair: text.replace(*pair), edits, source)
        )
    Path("src/tints/gain.json").write_text("3")
    Path("src/tints/vendored/__init__.py").write_text("def gain():\n    return 3\n")
    git("-C", "src/tints/vendored", "commit", "--all", "-m", "Go on")

    done = review()

    assert done.exit_code == 1, done.output
    compared, summary = written("compare.json"), written("review.json")
    errors = {op.removeprefix("tints."): error for op, error in summary["broken"].items()}
    assert compared["broken"] == sorted(summary["broken"])
    assert errors == {
        "typo": "NameError: name 'imag' is not defined",
        "aborts": "The process died: SIGABRT",
        "hangs": "The call hangs: no result in 8 s",
        "refuses_all": "ValueError: no",
        "miscalls": "TypeError: _kernel() takes 1 positional argument but 2 were given",
    }
    assert all(error in done.stdout for error in errors.values())
    assert {op.removeprefix("tints.") for op in compared["changed"]} == {
        *("refuses_an_option", "removed", "loses_its_gradient", "loses_a_part", "moved"),
        *(
            "reads_a_constant",
            "reads_data",
            "uses_a_submodule",
            "in_half",
            "reads_what_was_made",
            "ReadsItsClass",
        ),
        *("left_on_cpu", "Painter", "paints_on_the_cpu"),  # In float16 these now give float32.
    }
    assert "| `tints.moved` | values | by up to 0.45," in done.stdout
    out = Folder(Path("../out"))
    assert {(f["kind"], *f["settings"][:1], *sorted(short_names(f))) for f in out.findings} >= {
        ("wrong-result", "backward", "loses_its_gradient"),
        ("device-placement", "left_on_cpu"),
        ("unsupported-dtype", "reads_a_default"),
        ("device-placement", "Painter", "paints_on_mps"),
    }
    assert not any("loses_a_part" in short_names(finding) for finding in out.findings)
    assert compared["fixed"] == []
    line = GATED["__init__.py"].splitlines().index("        return image * 11")
    assert set(summary["not_run"]) == {
        "src/tints/__init__.py:_unused",
        f"src/tints/__init__.py:rare_branch, line {line + 1}",
        "src/tints/__init__.py:_weight",  # It runs only on import.
        "src/tints/gain.json",
        # A process that is killed reports no lines.
        "src/tints/__init__.py:aborts",
        "src/tints/__init__.py:hangs",
        "src/tints/__init__.py:miscalls, line 25",  # one side of a conditional expression
    }
    assert "may hide others after it: `tints.Painter`, `tints.left_on_cpu`" in done.stdout


def test_a_changed_result_alone_passes(checkout):
    Path("src/tints/__init__.py").write_text(OPS.replace("near(image) * 2", "near(image) * 3"))
    Path("src/tints/tool.py").write_text("import sys\nif __name__ == '__main__':\n    sys.exit()\n")
    done = review()
    assert (done.exit_code, written("compare.json")["changed"]) == (0, ["tints.far"]), done.output
    assert (written("compare.json")["unchecked"], written("review.json")["not_run"]) == (
        [],
        ["src/tints/tool.py"],
    )


def test_a_name_that_is_a_folder_and_a_branch_is_refused(checkout, monkeypatch):
    git("branch", "src")
    done = CliRunner().invoke(main, ["check", "far", "--config=../config.yaml", "--against=src"])
    assert (done.exit_code, "is ambiguous" in done.stderr) == (2, True), done.output
    monkeypatch.setenv("PYTHONPATH", environment("src")["PYTHONPATH"])
    done = CliRunner().invoke(main, ["check", "far", "--config=../config.yaml", "--against=./src"])
    assert (done.exit_code, "is the copy being checked" in done.stderr) == (2, True), done.output


def test_comments_docstrings_and_other_files_touch_no_op(checkout):
    Path("README.md").write_text("More.")
    Path("src/tints/_helpers.py").write_bytes(
        f'\ufeff"""Helpers."""\n# A comment\n{HELPERS}'.replace("\n", "\r\n").encode()
    )
    done = CliRunner().invoke(main, ["review", "--library=tints", "--device=mps"])  # No worker starts.
    assert done.exit_code == 0
    assert "touch no op" in done.stdout
    assert json.loads(Path("audit/findings.json").read_text())["findings"] == []
    assert "audit" not in git("status", "--porcelain")


def test_bad_input_is_named(checkout, monkeypatch):
    def refusal(*arguments):
        done = review(*arguments)
        assert done.exit_code == 2, done.output
        return done.stderr

    assert "'mian' is no git ref here" in refusal("mian")
    assert "is no git ref here" in refusal("--", "--all")
    assert "holds no kornia package" in refusal("--library=kornia")
    assert "is not a run folder" in refusal("--run=src")
    assert "git tracks files in src" in refusal("--out=src")
    Path("src/tints/extra.py").write_text("from torch import nope")
    assert "tints.extra cannot be imported in this checkout: ImportError" in refusal()
    Path("src/tints/_helpers.py").write_text("import absent")
    assert re.search("In this checkout: Cannot import .* ModuleNotFoundError.* Mend that", refusal())

    git("switch", "--create", "branch")
    git("commit", "--allow-empty", "-m", "More")
    git("clone", "--depth=1", "--no-single-branch", checkout.as_uri(), "../shallow")
    git("branch", "--move", "main", "trunk")
    assert "Name the base" in refusal()
    monkeypatch.chdir("../shallow")
    assert "This clone is shallow" in refusal("origin/main")
    assert "This clone is shallow" in refusal("HEAD~1")
    monkeypatch.chdir("..")
    Path("plain").mkdir()
    monkeypatch.chdir("plain")
    assert "git finds no checkout here" in refusal()


IMPORT_HOOK = """
import importlib.machinery, sys

class EditableInstall:
    def find_spec(name, *_):
        return importlib.machinery.PathFinder.find_spec(name, [{src!r}]) if name == "tints" else None

sys.meta_path.insert(0, EditableInstall)
"""


def test_a_base_that_imports_the_checkout_is_refused(checkout, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(IMPORT_HOOK.format(src=str(checkout / "src")))
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path)["PYTHONPATH"])
    edit("_helpers.py")
    done = review()
    assert done.exit_code == 2
    assert f"Python imports {checkout}/src/tints, and not the copy in" in done.stderr


def test_ctrl_c_leaves_the_checkout_its_index_and_its_stash(checkout, tmp_path):
    edit("__init__.py")
    git("stash")
    edit("_helpers.py")
    git("add", ".")
    before, scratch = files_in(checkout), tmp_path / "scratch"
    scratch.mkdir()
    command = [*AUDITBOT, "review", "--config=../config.yaml", "--out=../out"]
    variables = environment(PATH=os.environ["PATH"], TMPDIR=str(scratch))
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Reviewing")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert files_in(checkout) == before
    assert not list(scratch.iterdir())
