"""Skipped settings and cached calls may save time, and change nothing else."""

import json
from datetime import UTC, datetime

import pytest

from auditbot.records.causes import Cause
from auditbot.records.verdicts import PASS
from auditbot.runs.coverage import Coverage
from auditbot.runs.folder import read_sweep
from tests.support.sweeping import Folder, auditbot, config_with_device

EMULATOR = "auditbot.devices.emulated.device:EmulatedMps"
INIT = "from .ops import *\nfrom .other import *\n"
OPS = """
import torch
from torch import nn
from .table import MODES

__all__ = ["brighten", "Brighten", "normalize", "Normalize", "Narrowing", "flatten", "mix", "asks", "rarely"]
__all__ += ["overwrites", "by_mode", "stray", "Few", "Many", "Frozen", "Head", "by_size", "into"]

def brighten(image: torch.Tensor):
    return image * 0.5 + 0.1

class Brighten(nn.Module):
    def forward(self, image: torch.Tensor):
        return brighten(image)

def normalize(image: torch.Tensor, eps=1e-3):
    return image / (image + eps)

class Normalize(nn.Module):
    def forward(self, image: torch.Tensor):
        return normalize(image, 1e-12)

class Narrowing(nn.Module):
    def forward(self, image: torch.Tensor):
        assert image.dtype != torch.bfloat16
        return brighten(image)

def _in_levels(image, levels):
    return (image * levels).round() / levels

class Few(nn.Module):
    def forward(self, image: torch.Tensor):
        return _in_levels(image, 16)

class Many(nn.Module):
    def forward(self, image: torch.Tensor):
        return _in_levels(image, 100000)

class Frozen(nn.Module):
    @torch.no_grad()
    def forward(self, image: torch.Tensor):
        return brighten(image)

class _Halfway(nn.Module):
    def forward(self, image):
        return torch.lerp(image, torch.ones(image.shape, device=image.device), 0.5)

class Head(nn.Sequential):
    ">>> Head()(torch.rand(2, 3, 16, 16))"
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 1), _Halfway())

def _row_products(image):
    return torch.lerp(image @ image.mT, image[..., :1], 0.5)

def by_size(image: torch.Tensor):
    return image * 2 if image.shape[-1] < 3000 else _row_products(image)

def into(image: torch.Tensor):
    out = torch.zeros_like(image)
    torch.mul(image.flatten(), 0.5, out=out.flatten())
    return out

def flatten(image: torch.Tensor):
    return image.view(-1) * 2

def mix(image: torch.Tensor):
    return torch.lerp(image @ image.mT, image, 0.5)

def asks(image: torch.Tensor):
    return image / (0 if torch.is_autocast_enabled(image.device.type) else 1)

def rarely(image: torch.Tensor):
    return image * 2 if image.any() else torch.lerp(image @ image.mT, image, 0.5)

def overwrites(image: torch.Tensor):
    image.reshape(-1).mul_(2)
    return image + 1

def by_mode(image: torch.Tensor, sharp: bool = False):
    return image + MODES[sharp]() if sharp else image * 1

def stray(image: torch.Tensor):
    return image + torch.ones(image.shape[-1])
"""
TABLE = "MODES = {}\n"
OTHER = 'import torch\n__all__ = ["darken"]\ndef darken(image: torch.Tensor):\n    return image / 2\n'


class Library:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache/auditbot/calls"
        (folder / "tints").mkdir()
        self.write(__init__=INIT, ops=OPS, table=TABLE, other=OTHER)

    def write(self, **texts):
        for name, text in texts.items():
            (self.folder / f"tints/{name}.py").write_text(text)

    def sweep(self, name, *options, **config):
        path = config_with_device(
            self.folder, EMULATOR, library="tints", explain={"patch_tries": 0}, **config
        )
        arguments = ("sweep", "--config", path, "--out", self.folder / name, *options)
        done = auditbot(*arguments, path=[self.folder], XDG_CACHE_HOME=str(self.folder / "cache"))
        assert done.returncode == 0, done.stderr
        self.printed = done.stderr
        return Folder(self.folder / name)

    def entries(self):
        """Return by op when its newest entry was written."""
        paths = sorted(self.cache.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        return {json.loads(path.read_text())["found"]["op"]: path.stat().st_mtime_ns for path in paths}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    made = Library(tmp_path_factory.mktemp("tints"))
    made.whole = made.sweep("whole", sweep={"skip_repeats": False}, catalog={"cache": False})
    assert not made.cache.exists()
    made.short = made.sweep("short")
    made.first_printed = made.printed
    return made


def shown_by(run):
    return {finding["id"]: (finding["subjects"], finding["settings"]) for finding in run.findings}


def skipped(run, op):
    return {m["case"]["setting"] for m in run.journal if m["op"] == f"tints.{op}" and m.get("same_as")}


def test_the_findings_are_the_same_with_and_without_skipping(library):
    assert shown_by(library.short) == shown_by(library.whole)
    ops = set().union(*library.short.causes().values())
    assert ops >= {"Normalize", "Narrowing", "flatten", "mix", "asks", "rarely", "overwrites", "stray"}
    assert ops >= {"Many", "Frozen", "Head", "into"}
    assert "autocast" not in skipped(library.short, "by_size")
    assert not any(m.get("same_as") for m in library.whole.journal)


def test_a_skipped_case_is_no_pass_and_says_why(library):
    assert skipped(library.short, "darken") == {"autocast", "strided", "channels_last"}
    # Of a function and the module that forwards to it, the one that comes second is skipped.
    twins = [skipped(library.short, name) >= {"float16", "backward"} for name in ("brighten", "Brighten")]
    assert sorted(twins) == [False, True]
    lines = [m for m in library.short.journal if m.get("same_as")]
    assert {m["outcome"] for m in lines} == {"unknown"}
    assert any("tints.brighten ran the same lines" in m["reason"].lower() for m in lines)


def test_an_error_is_shown_before_the_checks_end(library):
    printed = library.first_printed
    assert printed.index("Confirmed: device-placement in stray") < printed.index("Checking: 19/19")


def test_a_fixed_bug_passes_although_its_setting_is_now_skipped(library):
    library.write(ops=OPS.replace("image.view(-1) * 2", "image.reshape(-1) * 2"))
    fixed = library.sweep("fixed", "--select=*.flatten")
    library.write(ops=OPS)
    assert "strided" in skipped(fixed, "flatten")
    before = read_sweep(library.short.path)
    [finding] = [each for each in before.findings if each.subjects == ("tints.flatten",)]
    for sweep, passes in ((before, False), (read_sweep(fixed.path), True)):
        verdict = Coverage(sweep).verdict_for(Cause.of_finding(finding), "tints.flatten", finding.sightings)
        assert (verdict == PASS) == passes


def test_calls_are_found_again_only_where_their_code_changed_or_their_entry_is_bad(library):
    by_op = {json.loads(path.read_text())["found"]["op"]: path for path in library.cache.iterdir()}
    by_op["tints.mix"].write_text("{")
    forged = by_op["tints.asks"].read_text().replace("tints.asks(", "print(")
    by_op["tints.asks"].write_text(forged)
    started = datetime.now(UTC).timestamp() * 1e9
    assert library.sweep("again").causes() == library.whole.causes()
    assert {op for op, written in library.entries().items() if written > started} == {
        "tints.mix",
        "tints.asks",
    }

    started = datetime.now(UTC).timestamp() * 1e9
    library.write(table="import torch\nMODES = {True: lambda: torch.ones(32)}\n")
    edited = library.sweep("edited", "--setting=plain", "--select=*.by_mode", "--select=*.darken")
    assert ("device-placement", "by_mode") in edited.causes()
    assert library.entries()["tints.darken"] < started


def test_calls_are_found_again_when_a_new_module_fills_a_table(library):
    plugin = "import torch\nfrom .table import MODES\nMODES[True] = lambda: torch.ones(32)\n"
    options = ("--setting=plain", "--select=*.by_mode")
    library.write(table=TABLE, plugin="", other=f"{OTHER}from . import plugin\n")
    assert library.sweep("unfilled", *options).findings == []
    library.write(plugin=plugin)
    assert ("device-placement", "by_mode") in library.sweep("filled", *options).causes()
