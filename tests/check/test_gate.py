"""`check --against` as the gate for a fix, in a git checkout."""

import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace

from auditbot.commands.check import check_ops, describe, exit_status, other_checkout
from auditbot.config import load_config
from auditbot.config.loading import SweepRequest
from auditbot.errors import AuditError, InputError
from auditbot.records.cases import Setting
from tests.support.checkouts import files_in, git

BEFORE = """
import torch

def mended(image):
    return image + torch.ones(image.shape[-1])

def flipped(image):
    return image + torch.ones(image.shape[-1])

def option(image, invert: bool = False):
    return 1 - image if invert else image * 2

def narrowed(image, invert: bool = False):
    return 1 - image if invert else image * 2

def wrong_there(image):
    return image * (2 if image.is_cpu else 3)

def deliberate(image):
    return image + torch.ones(image.shape[-1])
"""
AFTER = """
import torch

def mended(image):
    return image + torch.ones(image.shape[-1], device=image.device)

def flipped(image):
    return image - torch.ones(image.shape[-1], device=image.device)

def option(image, invert: bool = False):
    return 1 + image if invert else image * 2

def narrowed(image, invert: bool = False):
    return 1 - imag if invert else image * 2

def wrong_there(image):
    return image * 2

def new(image):
    return image * 2

def deliberate(image):
    return image + torch.ones(image.shape[-1])
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    source = tmp_path / "a checkout" / "src" / "tints" / "__init__.py"
    source.parent.mkdir(parents=True)
    source.write_text(BEFORE)
    monkeypatch.chdir(tmp_path / "a checkout")
    git("init")
    git("add", ".")
    git("commit", "-m", "Before")
    source.write_text(AFTER)
    return Path.cwd()


def test_only_a_true_fix_passes_and_the_checkout_is_untouched(checkout, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "workers: {count: 1}\n"
        "devices: {emulated-mps: {work_gb: 0.001}}  # so no large shapes\n"
        "accepted: [{op: '*.deliberate', reason: it is meant}]"
    )
    request = SweepRequest(device="emulated-mps", library="tints", settings=(Setting.PLAIN,))
    statuses = {
        "mended": 0,
        "wrong_there": 0,
        "deliberate": 0,
        "flipped": 1,
        "option": 1,
        "narrowed": 1,
        "new": 3,
    }
    before = files_in(checkout)
    checked = dict(
        zip(statuses, check_ops(list(statuses), request, load_config(config), "HEAD"), strict=True)
    )
    assert files_in(checkout) == before
    assert {name: status(each) for name, each in checked.items()} == statuses
    assert [name for name, each in checked.items() if each.findings] == ["deliberate"]
    assert status(*checked.values()) == 1

    commit = git("rev-parse", "HEAD")[:8]
    assert f"at {commit}`, to `unknown at {commit} with uncommitted edits`" in describe(checked["mended"])
    assert "| base | fails → " in describe(checked["flipped"])
    assert "here it raises `NameError" in describe(checked["narrowed"])
    assert "accepted: `it is meant`" in describe(checked["deliberate"])

    unaccepted = dataclasses.replace(checked["deliberate"], accepted={})
    in_torch = [replace(finding, owner="torch") for finding in unaccepted.findings]
    assert status(unaccepted) == 1
    assert status(dataclasses.replace(unaccepted, findings=in_torch)) == 0


def status(*checked):
    try:
        return exit_status(checked)
    except AuditError as error:
        return error.exit_status


@pytest.mark.parametrize(
    ("against", "library", "message"),
    [
        ("mian", "tints", "no git ref here"),
        ("--all", "tints", "no git ref here"),
        ("x" * 5000, "tints", "no git ref here"),
        ("", "tints", "is empty"),
        ("HEAD", "kornia", "holds no kornia package. Run this in a checkout"),
    ],
    ids=["typo", "option", "long", "empty", "other library"],
)
def test_a_bad_ref_is_refused(checkout, against, library, message):
    with pytest.raises(InputError, match=message), other_checkout(against, library):
        pass
