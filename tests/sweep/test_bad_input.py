"""Each mistake gets one message and its exit status, and an earlier run stays where it is."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.protocol.isolation import suite_environment, withheld_variables, worker_environment
from auditbot.runs import folder
from tests.support.sweeping import auditbot, sweep

EMULATED = ("--device", "emulated-mps")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--library", "no_such_library"), "Cannot import the library no_such_library"),
        (("--library", "../kornia"), "no import name"),
        (("--library", "planted", "--select", "*.brigthen"), "Did you mean '*.brighten'"),
        (("--library", "planted", "--select", "*.blend", "--select", "zzz"), "'zzz' matches none"),
        (("--library", "planted", "--select", "planted"), "Did you mean 'planted.*'"),
        (("--device", "emulated"), "Did you mean emulated-mps"),
        (("--budget", "soon"), "like 90s, 30m"),
        (("--timeout", "0"), "no length of time"),
        (("--shard", "3/2"), "I from 1 to N"),
        (("--config", "absent.yaml"), "Cannot read absent.yaml"),
    ],
)
def test_bad_usage_is_exit_2(tmp_path, arguments, message):
    (tmp_path / "results.jsonl").write_text('{"op": "earlier", "step": "probe", "outcome": "pass"}\n')
    done = auditbot("sweep", "--out", tmp_path, *EMULATED, *arguments)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["results.jsonl"]


def test_an_out_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = auditbot("sweep", "--out", tmp_path / "file" / "out")
    assert done.returncode == 2
    assert "Choose another --out" in done.stderr


def test_two_sweeps_cannot_share_a_folder(tmp_path):
    with folder.locked(tmp_path):
        done = auditbot("sweep", "--out", tmp_path)
    assert done.returncode == 2
    assert "Another sweep" in done.stderr


def test_an_absent_device_is_exit_3(tmp_path):
    absent = "cuda" if torch.backends.mps.is_available() else "mps"
    done = auditbot("sweep", "--out", tmp_path, "--device", absent)
    assert done.returncode == 3
    assert f"The device {absent} cannot be used" in done.stderr


def test_workers_get_no_token_and_leave_no_files(tmp_path):
    (tmp_path / "nosy.py").write_text(
        "import os\n"
        "def tell(image):\n"
        "    raise ValueError([name for name, value in os.environ.items() if value == 'planted-value'])\n"
        "def litter(image):\n"
        "    open('litter.txt', 'w').close()\n"
        "    return image + 1\n"
    )
    config = tmp_path / "config.yaml"
    config.write_text("device: emulated-mps\nworkers: {pass_variables: [WANTED, GH_TOKEN]}")
    given = dict.fromkeys(
        ("GH_TOKEN", "GITHUB_TOKEN", "PYTORCH_ENABLE_MPS_FALLBACK", "WANTED"), "planted-value"
    )
    audit = sweep(tmp_path / "out", "--library", "nosy", "--config", config, path=[tmp_path], **given)
    assert audit.run["skipped"]["nosy.tell"].endswith("ValueError: ['WANTED']")
    assert audit.run["exercised"] == ["nosy.litter"]
    assert not [*tmp_path.rglob("litter.txt"), *Path.cwd().glob("litter.txt")]


def test_what_a_config_says_in_vain_is_noted(tmp_path):
    (tmp_path / "shades.py").write_text("def darken(image):\n    return image[:, 2] / 2\n")
    recipes = {
        "*.darken": ["op(torch.rand(2, 3))", "op(torch.rand(2, 1))", "op()(image)"],
        "*.darkne": ["op(image)"],
    }
    config = tmp_path / "config.yaml"
    libraries = {"shades": {"recipes": recipes}, "shdaes": {}}
    config.write_text(json.dumps({"device": "emulated-mps", "libraries": libraries}))
    audit = sweep(tmp_path / "out", "--library", "shades", "--config", config, path=[tmp_path])
    library, name, recipe = audit.run["notes"]
    assert library.endswith("libraries.shdaes is not used. Did you mean shades?")
    assert name.endswith("'*.darkne' matches no public op. Did you mean '*.darken'?")
    assert recipe.startswith("The recipe 'op(torch.rand(2, 1))' is not used for shades.darken: IndexError")
    assert recipe in auditbot("check", "shades.darken", "--config", config, path=[tmp_path]).stderr


def test_help_and_the_parent_of_a_sweep_import_no_torch():
    check = "import sys, auditbot.cli, auditbot.commands.sweep; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *((name, False) for name in ("TOKENIZERS_PARALLELISM", "KEYBOARD")),
        *((name, True) for name in ("OPENAI_API_KEY", "HF_TOKEN", "DJANGO_SECRETKEY", "vaultTokenFile")),
    ],
)
def test_workers_and_recorded_suites_agree_on_what_a_secret_is(monkeypatch, name, is_secret):
    monkeypatch.setenv(name, "value")
    config = load_config()
    config = replace(config, workers=replace(config.workers, pass_variables=(name,)))
    assert (name in worker_environment(config, Path()), name in suite_environment()) == (not is_secret,) * 2
    assert withheld_variables(config) == [name] * is_secret
