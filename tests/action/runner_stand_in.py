"""Runs the steps of action.yml as a runner would. Scripts are real; artifacts are folders."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import yaml

from tests.support.github.world import HOME, TOKEN

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")


def evaluate(expression, context):
    """Understands only what action.yml and the workflows use. What is not set is empty."""
    for operator, combine in (
        ("||", lambda a, b: a or b),
        ("&&", lambda a, b: a and b),
        ("!=", lambda a, b: a != b),
        ("==", lambda a, b: a == b),
    ):
        left, found, right = expression.partition(operator)
        if found:
            return combine(evaluate(left, context), evaluate(right, context))
    term = expression.strip()
    if term.startswith("'") or term == "false":
        return term.strip("'")
    if term in ("always()", "toJSON(inputs)"):
        return term == "always()" or json.dumps(context["inputs"])
    assert re.fullmatch(r"(inputs|steps|github|matrix)[\w.-]+", term), term
    value = context
    for name in term.split("."):
        value = value.get(name, {})
    return value or ""


def expand(text, context):
    return _EXPRESSION.sub(lambda found: evaluate(found[1], context), str(text))


@dataclass
class Job:
    outputs: dict = field(default_factory=dict)
    summary: str = ""
    log: str = ""
    failed_step: str | None = None
    status: int = 0

    @property
    def run_folder(self):
        return Path(self.outputs["run-folder"])

    @property
    def commands(self):
        """Return the workflow commands in the log as a runner reads them: name, properties and text."""
        commands, resume = [], None
        for name, properties, text in re.findall(r"^\s*::([\w-]+)(?: (.*?))?::(.*)$", self.log, re.MULTILINE):
            if resume:
                resume = None if name == resume else resume
            elif name == "stop-commands":
                resume = text
            else:
                pairs = (pair.split("=", 1) for pair in properties.split(",") if pair)
                commands.append((name, {key: unquote(value) for key, value in pairs}, unquote(text)))
        return commands


class Workflow:
    """One workflow run: its jobs share the artifacts and the workspace."""

    def __init__(self, folder, api_url):
        self.folder = folder
        self.workspace, self.artifacts, tools = (folder / name for name in ("work space", "artifacts", "bin"))
        for made in (self.workspace, self.artifacts, tools):
            made.mkdir()
        for name, script in (("python3", ""), ("uv", f'"{Path(__file__).with_name("uv_stand_in.py")}"')):
            (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {script} "$@"\n')
            (tools / name).chmod(0o755)
        (tools / "touch").symlink_to(shutil.which("touch"))  # so that an injected command would work
        (tools / "git").symlink_to(shutil.which("git"))
        self._bash = shutil.which("bash")
        self.variables = {
            "PATH": str(tools),  # with no `gh`
            "HOME": str(folder),
            "CI": "true",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": api_url,
            "GITHUB_REPOSITORY": HOME,
            "GITHUB_RUN_ID": "4242",
            "GITHUB_SERVER_URL": "https://github.test",
            "GITHUB_WORKSPACE": str(self.workspace),
            "RUNNER_ENVIRONMENT": "github-hosted",
            "AUDITBOT_NIGHTLY_INDEX": f"{api_url}/whl/nightly/cpu",
            "UV_DEFAULT_INDEX": f"{api_url}/simple",
            "RUNNER_TOOL_CACHE": str(folder),
            "UV_LOG": str(folder / "uv.jsonl"),
        }
        self.variables |= {
            k: v for k, v in os.environ.items() if k.startswith(("AUDITBOT_TEST", "LD_", "OPENBLAS", "OMP"))
        }
        (self.workspace / "quick.yaml").write_text("github: {write_pause_s: 0, max_wait_s: 0}")

    @property
    def uv_calls(self):
        log = Path(self.variables["UV_LOG"])
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

    def job(self, inputs, *, during_sweep=None):
        job, temp = Job(), Path(tempfile.mkdtemp(dir=self.folder, prefix="runner temp"))
        context = {"github": {"repository": HOME, "token": TOKEN}, "steps": {}}
        defaults = {name: expand(spec["default"], context) for name, spec in ACTION["inputs"].items()}
        context["inputs"] = defaults | inputs
        for step in ACTION["runs"]["steps"]:
            condition = step.get("if", "always()")
            if (job.status and "always()" not in step.get("if", "")) or not evaluate(condition, context):
                continue
            if "uses" in step:
                self._use(step["uses"], {key: expand(value, context) for key, value in step["with"].items()})
                continue
            meanwhile = during_sweep if step.get("id") == "sweep" else None
            context["steps"][step.get("id")] = {"outputs": self._run(step, context, temp, job, meanwhile)}
        job.outputs = {name: expand(spec["value"], context) for name, spec in ACTION["outputs"].items()}
        return job

    def _run(self, step, context, temp, job, meanwhile):
        script, outputs, summary = temp / "step.sh", temp / "outputs", temp / "summary"
        script.write_text(expand(step["run"], context))
        outputs.write_text("")
        summary.write_text("")
        own = {"RUNNER_TEMP": str(temp), "GITHUB_OUTPUT": str(outputs), "GITHUB_STEP_SUMMARY": str(summary)}
        with subprocess.Popen(
            [self._bash, "--noprofile", "--norc", "-e", "-o", "pipefail", script],
            cwd=self.workspace,
            env=self.variables | own | {name: expand(value, context) for name, value in step["env"].items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            if meanwhile:
                meanwhile(process)
            job.log += process.stdout.read()
        job.summary += summary.read_text()
        if process.returncode:
            job.failed_step, job.status = step["name"], process.returncode
        found = re.findall(r"^([\w-]+)<<(\w+)\n(.*?)\n\2$", outputs.read_text(), re.MULTILINE | re.DOTALL)
        return {name: value for name, _, value in found}

    def _use(self, action, given):
        cache = self.folder / "cache"
        if action.startswith("actions/cache/save@") and Path(given["path"]).exists():
            shutil.copytree(given["path"], cache / given["key"], dirs_exist_ok=True)
        if action.startswith("actions/cache/restore@"):
            for entry in cache.glob(f"{given['restore-keys']}*"):
                shutil.copytree(entry, given["path"], dirs_exist_ok=True)
        if action.startswith("actions/upload-artifact@") and any(Path(given["path"]).iterdir()):
            shutil.rmtree(self.artifacts / given["name"], ignore_errors=True)
            shutil.copytree(given["path"], self.artifacts / given["name"])
        if action.startswith("actions/download-artifact@"):
            found = list(self.artifacts.glob(given["pattern"]))
            for artifact in found:
                target = Path(given["path"], artifact.name if len(found) > 1 else "")
                shutil.copytree(artifact, target, symlinks=True)
