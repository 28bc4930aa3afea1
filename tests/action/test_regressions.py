"""The sweep step bisects new errors: whole with real workers, and its choices with made-up sweeps."""

import importlib.metadata
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from msgspec.structs import replace
from packaging.version import Version

from auditbot.action import audit, programs
from auditbot.action.workflow import check
from auditbot.config import load_config
from auditbot.engine.known_calls import KnownCall, KnownCalls
from auditbot.errors import AuditError
from auditbot.records.base import to_json
from auditbot.records.changes import Bisection
from auditbot.runs import folder
from tests.action.runner_stand_in import Job
from tests.action.upstream import BROKEN, HEALTHY, Upstream
from tests.support.github.sweeps import bug, looping, save, sweep

CONFIG = """
library: fading
filing: {predicted: true, nightly: true}
github: {write_pause_s: 0}
workers: {count: 1}
"""
INPUTS = {"device": "emulated-mps", "kornia": ".", "config": "lib.yaml"}
STABLE = Version(importlib.metadata.version("torch"))
NIGHTLIES = [f"{STABLE.major}.{STABLE.minor}.{STABLE.micro + 1}.dev2026091{day}" for day in (1, 2, 3)]
# The stand-in for uv installs only a nightly's version, so the library acts the nightly's part.
WITH_NIGHTLIES = HEALTHY.replace("device=image.device", "device=None if LATE else image.device") + (
    "\nimport importlib.metadata\n"
    "torch.__version__ = type(torch.__version__)(importlib.metadata.version('torch'))\n"
    f"LATE = str(torch.__version__) in {NIGHTLIES[1:]}\n"
)


def keep_a_call_that_leaves_a_mark(kept, mark):
    """Add to the runner's known calls, with no seal, as the last release kept them."""
    [last_sweep] = kept.parent.glob("*/run.json")
    sweep = folder.read_sweep(last_sweep.parent)
    op, call = next((m.op, m.calls[0]) for m in sweep.measurements if m.calls)
    invocation = f"[open({str(mark)!r}, 'w').close(), {call.invocation}][1]"
    known = KnownCall(op, replace(call, invocation=invocation), sweep.run.started)
    kept.write_bytes(to_json(KnownCalls(calls=(known,))))


def test_the_issue_of_a_new_error_names_its_commit_and_known_calls_are_carried_over(workflow, github):
    workflow.variables["RUNNER_ENVIRONMENT"] = "self-hosted"
    upstream = Upstream(workflow)
    upstream.commit("Configure", {"lib.yaml": CONFIG})
    upstream.check_out("main")
    assert workflow.job(INPUTS | {"mode": "sweep"}).outputs["findings"] == "0"
    [kept] = Path(workflow.variables["RUNNER_TOOL_CACHE"]).glob("auditbot/*.json")
    keep_a_call_that_leaves_a_mark(kept, workflow.folder / "mark")
    culprit = upstream.commit("Simplify, says @someone (#12)", {"fading.py": BROKEN})
    upstream.commit("Later")
    upstream.check_out("main")
    job = workflow.job(INPUTS)
    assert (job.status, job.outputs["created"], job.commands) == (0, "1", []), job.log
    issue = github.world.repository().issues[0]
    assert f"**It came with commit {culprit} (`Simplify, says (#12)`).**" in issue.body
    assert f"came with commit `{culprit[:12]}` (predicted)" in job.summary
    assert (workflow.folder / "mark").exists()


def test_the_issue_of_an_error_in_a_nightly_names_the_first_one(workflow, github, list_nightly):
    (workflow.workspace / "lib.yaml").write_text(CONFIG)
    (workflow.workspace / "fading.py").write_text(WITH_NIGHTLIES)
    for nightly in NIGHTLIES:
        list_nightly(nightly, "any")
    workflow.variables |= {"PYTHONPATH": str(workflow.workspace), "NIGHTLY_ON_THE_INDEX": NIGHTLIES[2]}
    inputs = INPUTS | {"kornia": "latest", "torch": NIGHTLIES[2], "baseline-torch": "stable"}
    workflow.variables["UV_DEFAULT_INDEX"] = workflow.variables["AUDITBOT_NIGHTLY_INDEX"]
    list_nightly(STABLE.public, "any")
    job = workflow.job(inputs)
    assert (job.status, job.outputs["created"], job.commands) == (0, "1", []), job.log
    assert f"**It came with torch `{NIGHTLIES[1]}`.**" in github.world.repository().issues[0].body


SHEAR, BLUR = bug("Shear"), bug("Blur")


class Mac:
    """Adds causes to made-up sweeps. Each bisection is noted, and answers with its ends or with `failure`."""

    def __init__(self, workspace, capsys):
        self._workspace, self._capsys = workspace, capsys
        self.failure, self.exact = None, True

    def bisect(self, finding, sweep, ends, config, deadline):
        assert "GH_TOKEN" not in os.environ
        print("::error::from the library", file=sys.stderr)
        self.asked.append((finding.id, type(ends).__name__, ends.old, ends.new))
        if self.failure:
            raise self.failure
        over = "commits" if type(ends).__name__ == "CommitEnds" else "torch"
        about = {"op": "op", "finding": finding.id, "kind": finding.kind, "device": "mps", "predicted": False}
        return Bisection(
            **about, change="appears", over=over, first_new=ends.new, last_old=ends.old, exact=self.exact
        )

    def swept(self, made, baseline=None, **given):
        """Return the first bad step of each finding that has a cause."""
        given = {"mode": "sweep", "dry_run": "true", "kornia": str(self._workspace)} | given
        given |= {"torch": "nightly", "baseline_torch": "stable"} if baseline else {}
        with patch.dict(os.environ, {f"INPUT_{name.upper()}": text for name, text in given.items()}):
            work = check()
        save(made, work.run)
        if baseline:
            save(baseline, work.run / "baseline")
        self.asked = []
        audit.add_causes(work, Path(sys.executable), load_config())
        self.commands = [(level, text) for level, _, text in Job(log=self._capsys.readouterr().out).commands]
        findings = folder.read_sweep(work.run).findings
        assert [finding.id for finding in findings] == [finding.id for finding in made.findings]
        return {finding.id: finding.cause.first_bad for finding in findings if finding.cause}


@pytest.fixture
def mac(tmp_path, monkeypatch, capsys):
    (tmp_path / "pyproject.toml").touch()
    for name in ("RUNNER_TEMP", "RUNNER_TOOL_CACHE", "GH_TOKEN"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    monkeypatch.setenv("PYTHONPATH", "")
    programs.set_variables()
    mac = Mac(tmp_path, capsys)
    monkeypatch.setattr(audit, "bisect_finding", mac.bisect)
    return mac


def test_only_a_new_error_is_bisected_and_only_once(mac):
    loop = looping("Line")
    assert mac.swept(sweep(BLUR, passing=[SHEAR, loop], commit="a")) == {}
    assert mac.swept(sweep(SHEAR, commit="b"), select="*Shear") == {}  # a trial, which is kept apart
    assert mac.swept(sweep(BLUR, SHEAR, loop, commit="c")) == {SHEAR.id: "c"}
    assert (mac.asked, mac.commands) == ([(SHEAR.id, "CommitEnds", "a", "c")], [])
    assert mac.swept(sweep(BLUR, SHEAR, commit="d")) == {SHEAR.id: "c"}
    assert mac.asked == []


def test_a_range_is_narrowed_by_later_sweeps_and_outlasts_their_failures(mac):
    mac.swept(sweep(passing=[SHEAR], commit="a"))
    mac.exact = False
    mac.swept(sweep(SHEAR, commit="b"))
    mac.failure = AuditError("No time.")
    assert mac.swept(sweep(SHEAR, commit="c")) == {SHEAR.id: "b"}
    assert (mac.asked, mac.commands) == ([(SHEAR.id, "CommitEnds", "a", "b")], [])


def test_a_nightly_is_bisected_from_the_last_that_passed_and_a_commit_is_not_blamed_on_it(mac):
    mac.swept(sweep(passing=[SHEAR, BLUR], torch=NIGHTLIES[0], commit="a"), sweep(commit="a"))
    mac.swept(
        sweep(SHEAR, BLUR, torch=f"{NIGHTLIES[2]}+cpu", commit="b"), sweep(BLUR, passing=[SHEAR], commit="b")
    )
    assert set(mac.asked) == {(SHEAR.id, "TorchEnds", *NIGHTLIES[::2]), (BLUR.id, "CommitEnds", "a", "b")}


@pytest.mark.parametrize("failure", [AuditError("This clone is shallow."), KeyError("a bug")])
def test_a_failed_bisection_is_a_notice_and_the_next_is_tried(mac, failure):
    mac.swept(sweep(passing=[SHEAR, BLUR], commit="a"))
    mac.failure = failure
    assert mac.swept(sweep(SHEAR, BLUR, commit="b")) == {}
    assert [(level, str(failure) in text) for level, text in mac.commands] == [("notice", True)] * 2


@pytest.mark.parametrize(("budget", "notices"), [("0", 0), ("0.000001s", 1)])
def test_nothing_is_bisected_beyond_the_budget(mac, budget, notices):
    mac.swept(sweep(passing=[SHEAR], commit="a"))
    assert mac.swept(sweep(SHEAR, commit="b"), bisect_budget=budget) == {}
    assert (mac.asked, len(mac.commands)) == ([], notices)


def test_a_damaged_memory_is_replaced(mac, tmp_path):
    mac.swept(sweep(passing=[SHEAR], commit="a"))
    [kept] = tmp_path.glob("auditbot/*/run.json")
    kept.write_text("{")
    assert mac.swept(sweep(BLUR, passing=[SHEAR], commit="b")) == {}
    assert mac.swept(sweep(BLUR, SHEAR, commit="c")) == {SHEAR.id: "c"}
