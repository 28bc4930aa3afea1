"""The first step."""

import ast
import subprocess
import sys

import click
import pytest

from auditbot.action.workflow import DEVICES, NAMES, read_inputs
from auditbot.cli import sweep
from auditbot.config import load_config
from auditbot.errors import InputError
from tests.action.runner_stand_in import ACTION, ROOT


@pytest.fixture
def read(tmp_path):
    def read(**given):
        given = {"dry_run": "true"} | given
        variables = {f"INPUT_{name.upper()}": value for name, value in given.items()}
        return read_inputs(variables | {"GITHUB_WORKSPACE": str(tmp_path)})

    return read


def test_every_mistake_fails_the_first_step_by_name_and_stays_text(workflow):
    names = [name for name in NAMES if name != "token"]
    job = workflow.job(dict.fromkeys(names, "$(touch x)\n::warning::`touch x`") | {"dry_run": "true"})
    assert (job.failed_step, job.status) == (ACTION["runs"]["steps"][0]["name"], 2)
    [annotation] = job.log.splitlines()
    assert annotation.startswith("::error ")
    for name in names:
        assert f"The input {name} cannot be '$(touch x)" in annotation
    assert "There is no input 'dry_run'. Did you mean dry-run?" in annotation
    assert not (workflow.workspace / "x").exists()
    assert not (ROOT / "x").exists()
    assert workflow.uv_calls == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"mode": "swep"}, "Did you mean sweep?"),
        ({"device": "mpss"}, "Did you mean mps?"),
        ({"torch": "nigthly"}, "Did you mean nightly?"),
        ({"torch": "2.1"}, "a whole version"),  # what YAML makes of 2.10
        ({"torch": "nightly", "device": "cuda"}, "has no CUDA"),
        ({"kornia": "--index-url=x"}, "input kornia"),
        ({"config": "x" * 5000}, "no such file"),
        ({"dry_run": "yes"}, "input dry-run"),
        ({"dry_run": ""}, "input dry-run"),
        ({"dry_run": "false"}, "input token"),
        ({"dry_run": "false", "repository": ""}, "input repository"),
        ({"replay": "tests"}, "the folder of a checkout"),
        ({"artifact": "../up"}, "input artifact"),
    ],
)
def test_a_mistake_comes_with_its_remedy(read, given, words):
    with pytest.raises(InputError) as refusal:
        read(**given)
    assert words in str(refusal.value)


def test_case_and_spaces_are_forgiven_and_empty_means_the_default(read):
    inputs = read(mode="Sweep", torch=" Nightly ", dry_run="False", select=" *a\n\n*b\n", kornia="")
    assert (inputs.mode, inputs.torch, inputs.dry_run) == ("sweep", "nightly", False)
    assert (inputs.select, inputs.kornia) == (["*a", "*b"], "latest")


def test_paths_are_relative_to_the_workspace_and_a_config_can_add_a_device(read, tmp_path):
    (tmp_path / "kornia").mkdir()
    (tmp_path / "kornia/pyproject.toml").touch()
    (tmp_path / "c.yaml").write_text("devices: {xpu: {}}")
    inputs = read(kornia="kornia", config="c.yaml", device="xpu")
    assert (inputs.kornia, inputs.config) == (str(tmp_path / "kornia"), str(tmp_path / "c.yaml"))
    with pytest.raises(InputError, match="input device"):
        read(config="c.yaml", device="xp")


@pytest.mark.parametrize("name", ["budget", "shard"])
@pytest.mark.parametrize("text", ["90", "1h 30M", "0.5h", "0m", "2d", "m", "1/2", "0/2", "3/2", "1/"])
def test_it_accepts_what_the_command_line_accepts(read, name, text):
    def accepts(call):
        try:
            call()
        except (InputError, click.BadParameter):
            return False
        return True

    by_the_command = accepts(lambda: sweep.make_context("sweep", [f"--{name}={text}"]))
    assert accepts(lambda: read(**{name: text})) == by_the_command


def test_it_knows_the_shipped_devices():
    assert set(DEVICES) == {"auto", *load_config().devices}


def test_it_needs_only_the_standard_library_of_python_3_9():
    listing = (
        "import sys, auditbot.action.__main__\n"
        "for name, module in sys.modules.items(): name.startswith('auditbot') and print(module.__file__)"
    )
    done = subprocess.run([sys.executable, "-S", "-c", listing], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for path in done.stdout.splitlines():
        ast.parse((ROOT / path).read_text(), feature_version=(3, 9))
