"""The Action, the workflows and the manual agree with each other, and keep their promises."""

import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from auditbot.action.workflow import NAMES, read_inputs
from tests.action.runner_stand_in import ACTION, ROOT, expand

MANUAL = (ROOT / "docs/action.md").read_text()
TO_COPY = {path.stem: yaml.safe_load(path.read_text()) for path in (ROOT / "docs/workflows").glob("*.yml")}
AUDIT, CI = (yaml.safe_load((ROOT / f".github/workflows/{name}.yml").read_text()) for name in ("audit", "ci"))
audits = pytest.mark.parametrize("audit", [TO_COPY["audit"], AUDIT], ids=["to copy", "our own"])


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Holds what audit.yml checks out."""
    [path] = [step["with"]["path"] for step in AUDIT["jobs"]["sweep"]["steps"] if "path" in step["with"]]
    (tmp_path / path).mkdir()
    (tmp_path / path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)


def inputs_of(job, **dispatched):
    """Return what the first step makes of a job's inputs."""
    [step] = [step for step in job["steps"] if step.get("uses") in ("./", "OWNER/auditbot@COMMIT")]
    context = {
        "inputs": dispatched,
        "matrix": {"shard": "1/1"},
        "github": {"repository": "a/b", "token": "t"},
    }
    given = {name: spec["default"] for name, spec in ACTION["inputs"].items()} | step["with"]
    context["inputs"] = {name: expand(value, context) for name, value in given.items()}
    return read_inputs({k: expand(v, context) for k, v in ACTION["runs"]["steps"][0]["env"].items()})


@audits
def test_the_schedule_files_stable_and_a_nightly_is_compared_with_it(audit):
    sweep, file = audit["jobs"]["sweep"], audit["jobs"]["file"]
    weekly, nightly = inputs_of(sweep), inputs_of(sweep, torch="nightly")
    assert (weekly.mode, weekly.device, weekly.torch, weekly.baseline_torch) == ("sweep", "mps", "stable", "")
    assert (nightly.torch, nightly.baseline_torch) == ("nightly", "stable")
    assert inputs_of(sweep, torch="stable") == weekly
    exact = inputs_of(sweep, torch="2.15.0.dev20260913")
    assert (exact.torch, exact.baseline_torch) == ("2.15.0.dev20260913", "stable")
    assert "options" not in audit[True]["workflow_dispatch"]["inputs"]["torch"]
    assert (inputs_of(file).mode, inputs_of(file).dry_run) == ("file", False)
    assert inputs_of(file, **{"dry-run": "true"}).dry_run


def test_the_weekly_audit_replays_kornias_tests_and_has_the_history_to_bisect():
    assert inputs_of(AUDIT["jobs"]["sweep"]).replay[0] == "tests"
    [checkout] = [step["with"] for step in AUDIT["jobs"]["sweep"]["steps"] if "path" in step["with"]]
    assert checkout["fetch-depth"] == 0


@audits
def test_the_mac_holds_no_write_permission_and_no_credentials(audit):
    sweep, file = audit["jobs"]["sweep"], audit["jobs"]["file"]
    assert set(audit[True]) == {"schedule", "workflow_dispatch"}  # YAML reads `on` as true.
    assert audit["permissions"] == {}
    assert "write" not in sweep.get("permissions", {}).values()
    assert "secrets" not in str(sweep)
    assert "self-hosted" not in file["runs-on"]
    assert file["permissions"]["issues"] == "write"
    assert audit["concurrency"]
    assert all(job["timeout-minutes"] for job in (sweep, file))


def test_pull_requests_reach_no_self_hosted_runner_and_file_nothing():
    assert "self-hosted" not in str(CI)
    assert "write" not in str([job["permissions"] for job in CI["jobs"].values()])
    assert inputs_of(CI["jobs"]["mps"]).mode == "sweep"


def test_the_review_to_copy_can_write_nothing_and_leaves_no_token_in_the_checkout():
    review = TO_COPY["review"]
    [job] = review["jobs"].values()
    assert review[True] == "pull_request"
    assert (review["permissions"], job.get("permissions")) == ({"contents": "read"}, None)
    assert job["steps"][0]["with"]["persist-credentials"] is False


def test_inputs_reach_scripts_only_through_env_and_the_token_reaches_no_sweep_or_review():
    scripts = [step for step in ACTION["runs"]["steps"] if "run" in step]
    assert not [step["name"] for step in scripts if "${{" in step["run"]]
    with_the_token = [step["id"] for step in scripts if re.search(r"token|\(inputs\)", str(step))]
    assert with_the_token == ["check", "file", "poll"]


@pytest.mark.parametrize("section", ["Inputs", "Outputs"])
def test_the_manual_lists_exactly_the_actions_surface(section):
    table = MANUAL.partition(f"## {section}\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_cells)) == set(ACTION[section.lower()])


def test_the_first_step_knows_every_input():
    assert set(NAMES) == set(ACTION["inputs"])


def test_the_pins_cover_every_dependency_but_those_for_measuring():
    lines = (ROOT / "auditbot/action/requirements.txt").read_text().splitlines()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", "\n".join(lines), re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        if needed.name in ("torch", "kornia", "numpy", "ruff"):
            assert needed.name not in pins
        else:
            assert pins.get(needed.name.lower(), "0") in needed.specifier, f"{needed}: run `make pins`"
