"""Runs triage week after week against the stand-in. Import `story` into a conftest to use it."""

import functools
import json
import os
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from auditbot.cli import main
from auditbot.commands.triage import TriageRequest, run_triage
from auditbot.config import load_config
from auditbot.github import client
from auditbot.render.templates import Templates
from tests.support.github import sweeps
from tests.support.github.server import StandIn
from tests.support.github.world import HOME, TOKEN

_shipped_templates = functools.cache(Templates)


class Story:
    def __init__(self, github, folder):
        self.github, self.folder, self.out = github, folder, folder / "out"
        self.day = 0
        self.config_path = folder / "config.yaml"
        self._settings = {"filing": {}, "github": {}}
        self.configure("github", write_pause_s=0, max_wait_s=0)

    @property
    def world(self):
        return self.github.world

    def configure(self, section="filing", **settings):
        self._settings[section] |= settings
        self.config_path.write_text(json.dumps(self._settings))

    def measure(self, *findings, days_later=7, **how):
        """Return the folder of a new sweep."""
        self.day += days_later
        made = sweeps.sweep(*findings, day=self.day, **how)
        return sweeps.save(made, self.folder / f"{made.run.id}-{(how.get('shard') or [0])[0]}")

    def triage(self, *runs, **request):
        """Run once. The log then holds only this run's requests."""
        self.github.log.clear()
        self.world.searches = 0  # A minute has passed.
        request = TriageRequest(runs=runs, **{"repository": HOME} | request)
        self.result = run_triage(request, load_config(self.config_path), self.out)
        return self.result

    def sweep(self, *findings, **how):
        """Sweep, triage, and return the actions by rank."""
        self.last_run = self.measure(*findings, **how)
        return [decision.action for decision in self.triage(self.last_run).plan.decisions]

    def sweeps(self, count, *findings, **how):
        return [action for _ in range(count) for action in self.sweep(*findings, **how)]

    def arguments(self, *more):
        return ["triage", "--config", str(self.config_path), "--out", str(self.out), *map(str, more)]

    def cli(self, *arguments):
        self.github.log.clear()
        return CliRunner().invoke(main, self.arguments(*arguments), catch_exceptions=False)

    @property
    def decision(self):
        (decision,) = self.result.plan.decisions
        return decision

    def _marked(self, key):
        issues = self.world.repository().issues
        own = [i for i in issues if i.author == self.world.login and f" v1 {key}" in (i.body or "")]
        return [issue for issue in own if key == "finding:" or not issue.gone]

    @property
    def issues(self):
        """Return the issues that the bot filed for findings."""
        return self._marked("finding:")

    @property
    def issue(self):
        (issue,) = self.issues
        return issue

    @property
    def tracker(self):
        (tracker,) = self._marked("tracker")
        return tracker

    @property
    def torch_tracker(self):
        (tracker,) = self._marked("torch-tracker")
        return tracker

    def section(self, heading):
        return self.tracker.body.replace("\r\n", "\n").partition(f"## {heading}")[2].partition("\n## ")[0]

    @property
    def held(self):
        """Return the tracker's rows that a tick would file."""
        return [line for line in self.tracker.body.splitlines() if "**held:**" in line]

    def line(self, words):
        """Return the tracker's one row that has these words."""
        (line,) = [
            line for line in self.tracker.body.splitlines() if line.startswith("- [") and words in line
        ]
        return line

    def writes_to(self, issue):
        return [write for write in self.github.writes if str(issue.number) in write.path.split("/")]


@pytest.fixture
def waits(monkeypatch):
    """Stop the client's clock, and return the seconds of each sleep that it asks for."""
    asked = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=asked.append, time=client.time.time))
    return asked


@pytest.fixture
def story(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GH_", "GITHUB_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # so that no `gh` is found
    # Compiling the shipped templates would be most of each run.
    monkeypatch.setattr(
        "auditbot.render.selftest.Templates",
        lambda folder: Templates(folder) if folder else _shipped_templates(),
    )
    with StandIn() as github:
        monkeypatch.setenv("GITHUB_API_URL", github.url)
        monkeypatch.setenv("GH_TOKEN", TOKEN)
        yield Story(github, tmp_path)
