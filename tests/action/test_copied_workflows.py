"""The workflows for GitHub's own runners, played step by step in a project's repository."""

import subprocess
import tempfile

import pytest
import yaml

from tests.action.runner_stand_in import ROOT, expand
from tests.action.upstream import BROKEN, HEALTHY, Upstream
from tests.support.sweeping import LIBRARIES

pytestmark = pytest.mark.slow

WRONG = "\ndef shifts(image):\n    return image + image.is_mps\n"
# What a project's own config need not say: the stand-in for its Mac, and how to be quick.
STAND_INS = {
    "devices": {"mps": {"backend": "mac_stand_in:VirtualMac", "work_gb": 0.001}},
    "explain": {"patch_tries": 0},
    "workers": {"count": 1},
    "github": {"write_pause_s": 0},
}


class Project:
    def __init__(self, workflow, github, name):
        self._workflow, self._github, self._upstream = workflow, github, Upstream(workflow)
        self._jobs = yaml.safe_load((ROOT / f"docs/workflows/{name}.yml").read_text())["jobs"]
        workflow.variables["PYTHONPATH"] += f":{LIBRARIES}"

    def scheduled_run(self, source):
        """Commit the library's source, and run each job on a new machine. Return the last."""
        self._upstream.commit("Change it", {"kornia.py": f'__version__ = "1.0"\n{source}'})
        for job in self._jobs.values():
            self._workflow.variables["RUNNER_TOOL_CACHE"] = tempfile.mkdtemp(dir=self._workflow.folder)
            done = [self._step(step) for step in job["steps"]][-1]
            assert done.status == 0, done.log
        return done

    def _step(self, step):
        if "run" in step:
            return subprocess.run(["bash", "-ec", step["run"]], cwd=self._workflow.workspace, check=True)
        if step["uses"].startswith("actions/checkout@"):
            return self._upstream.check_out("main", step["with"]["fetch-depth"])
        inputs = {name: expand(value, {"inputs": {}}) for name, value in step["with"].items()}
        config = self._workflow.workspace / inputs.setdefault("config", "stand-ins.yaml")
        own = yaml.safe_load(config.read_text()) if config.exists() else {}
        config.write_text(yaml.safe_dump(STAND_INS | {"filing": own.get("filing", {}) | {"close_after": 1}}))
        # The stand-in for uv has one torch, and a bisection has tests of its own.
        return self._workflow.job(inputs | {"torch": "stable", "bisect-budget": "0"})

    def marked(self, key):
        return [issue for issue in self._github.world.repository().issues if f" v1 {key}" in issue.body]


@pytest.mark.parametrize(("name", "lane"), [("hosted-mac", "virtual-mps"), ("linux", "emulated-mps")])
def test_a_bug_is_filed_refreshed_and_closed(workflow, github, name, lane):
    project, is_mac = Project(workflow, github, name), name == "hosted-mac"
    others = WRONG * is_mac
    assert project.scheduled_run(f"{BROKEN}{others}").outputs["created"] == "1"
    [issue], [tracker] = project.marked("finding:"), project.marked("tracker")
    assert ("fade" in issue.title, "predicted" in issue.title) == (True, not is_mac)
    assert f"kornia/{lane}/stable" in issue.body
    assert ("a virtual GPU shows it" in tracker.body) == is_mac

    second = "\ndef fade_twice(image):\n    return fade(fade(image[..., :4]))\n"
    assert project.scheduled_run(BROKEN + others + second).outputs["created"] == "0"
    assert "fade_twice" in issue.body

    assert project.scheduled_run(f"{HEALTHY}{others}{second}").outputs["closed"] == "1"
    assert [each.state for each in project.marked("finding:")] == ["closed"]


def test_a_broken_import_is_filed_and_closed_though_each_runner_is_new(workflow, github):
    project = Project(workflow, github, "hosted-mac")
    project.scheduled_run(HEALTHY)
    assert project.scheduled_run(f"{HEALTHY}torch.what_was_removed()\n").outputs["created"] == "1"
    [issue] = project.marked("finding:")
    assert "`import kornia` fails" in issue.title
    assert "cannot be imported, so no op ran" in project.marked("tracker")[0].body
    assert project.scheduled_run(f"{HEALTHY}# It does without that function.\n").outputs["closed"] == "1"
    assert issue.state == "closed"


def test_another_project_is_not_given_kornias_findings(workflow):
    Upstream(workflow).check_out("main")
    job = workflow.job({"mode": "sweep", "kornia": "."})
    assert (job.status, "holds no kornia" in job.summary) == (2, True)
