"""A fault at every request: the next run always ends where a clean run would have."""

import copy
import subprocess
import sys
import threading

import pytest
import requests

from auditbot.errors import AuditError
from tests.support.github.routes import error
from tests.support.github.sweeps import bug, missing_kernel, slow
from tests.support.github.world import HOME

FIXED, BACK, CHANGED, NOT_FIXED = (bug(name) for name in ("Fixed", "Back", "Changed", "NotFixed"))
NEW = [bug(f"New{n}") for n in range(3)]


@pytest.fixture
def busy_week(story):
    """Return a run that creates, holds, updates, closes, reopens and comments, and the world before it."""
    story.configure(max_new=4)
    story.sweep(FIXED, BACK, CHANGED, NOT_FIXED, missing_kernel())
    story.sweep(FIXED, CHANGED, NOT_FIXED, passing=[BACK], unrun=[missing_kernel()])
    story.sweeps(2, CHANGED, NOT_FIXED, passing=[BACK, FIXED], unrun=[missing_kernel()])
    next(issue for issue in story.issues if "NotFixed" in issue.title).close()
    story.configure(max_new=2)
    findings = (BACK, CHANGED, NOT_FIXED, *NEW, slow("Dilate"), missing_kernel())
    return story.measure(*findings, passing=[FIXED], version="0.9.0"), copy.deepcopy(story.world)


def run_with_502(story, run, due, *, after):
    # A read is tried three times, and all of them fail.
    story.github.fail(due, error(502, "Bad Gateway"), after=after, times=3)
    story.triage(run)


def run_with_timeout(story, run, due):
    arrived, send = threading.Event(), requests.adapters.HTTPAdapter.send

    def impatient(adapter, request, **options):
        if arrived.is_set() or not due(None):
            return send(adapter, request, **options)
        try:
            return send(adapter, request, **options | {"timeout": (30, 0.02)})
        finally:
            arrived.wait(30)

    story.github.fail(due, "hang", after=True, action=arrived.set)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests.adapters.HTTPAdapter, "send", impatient)
        story.triage(run)


def run_and_get_killed(story, run, due):
    story.github.fail(due, "hang", after=True, action=lambda: process.kill())
    command = [sys.executable, "-m", "auditbot", *story.arguments("--run", run, "--repo", HOME)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    assert process.wait() < 0


FAULTS = {
    "502 before": lambda *arguments: run_with_502(*arguments, after=False),
    "502 after": lambda *arguments: run_with_502(*arguments, after=True),
    "timeout": run_with_timeout,
    "killed": run_and_get_killed,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_request_is_mended_by_the_next_run(story, busy_week, fault):
    run, before = busy_week
    counts = story.triage(run).counts
    assert counts == {"create": 2, "hold": 2, "update": 2, "close": 1, "reopen": 1, "list": 1}
    clean, request_count = story.world.repositories, len(story.github.log)

    # A killed run is a process of its own, which takes seconds. Only a write can leave it half done.
    writes = [place for place, (request, _) in enumerate(story.github.log) if request.verb != "GET"]
    for position in writes if fault == "killed" else range(request_count):
        story.github.world = copy.deepcopy(before)
        story.github.log.clear()
        try:
            FAULTS[fault](story, run, lambda request, position=position: len(story.github.log) >= position)
        except AuditError as failure:
            assert failure.exit_status == 3  # noqa: PT017 - a read that is tried again need not fail
        assert story.github.faults.pop().fired
        story.triage(run)
        assert story.world.repositories == clean, f"request {position}"


@pytest.mark.parametrize("title", ["New0", "tracking issue", "PyTorch team"])
def test_a_first_run_whose_create_is_answered_with_502_creates_nothing_twice(story, title):
    story.github.fail(
        lambda request: title in (request.data or {}).get("title", ""), error(502, ""), after=True
    )
    run = story.measure(NEW[0], missing_kernel())
    with pytest.raises(AuditError):
        story.triage(run)
    story.triage(run)
    assert len(story.world.repository().issues) == 3
    assert f"#{story.issue.number}" in story.tracker.body


def test_a_close_that_is_finished_by_next_weeks_sweep_comments_once(story):
    story.sweep(FIXED)
    story.sweeps(2, passing=[FIXED])
    story.github.fail("PATCH", error(502, "Bad Gateway"))
    with pytest.raises(AuditError, match="next run finishes"):
        story.sweep(passing=[FIXED])
    assert story.sweep(passing=[FIXED]) == ["close"]
    assert len(story.issue.comments) == 1
