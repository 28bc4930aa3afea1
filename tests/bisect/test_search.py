"""The search and the commits that it runs over. No worker starts here."""

import random
from types import SimpleNamespace

import pytest

from auditbot.commands.bisect import MANY_SKIPPED, Search, narrowed
from auditbot.commands.bisect.histories import CommitEnds, CommitHistory
from auditbot.commands.bisect.steps import OutOfTime, Target
from auditbot.records.changes import BisectStep
from auditbot.records.findings import Finding
from tests.support.checkouts import git


@pytest.mark.parametrize("share_skipped", [0, 0.3, 0.9])
def test_the_range_holds_the_change_and_is_as_narrow_as_skips_allow(share_skipped):
    chance = random.Random(0)
    for _ in range(200):
        steps = list(range(chance.randint(2, 70)))
        first, tried = chance.choice(steps[1:]), []
        broken = {step for step in steps[1:-1] if chance.random() < share_skipped}

        def is_new(step, untried, first=first, broken=broken, tried=tried):
            tried.append(step)
            return None if step in broken else step >= first

        left = narrowed(steps, is_new)
        assert left[0] < first <= left[-1]
        assert not broken & {left[0], left[-1]}
        assert broken >= set(left[1:-1]) or len(broken.intersection(left, tried)) >= MANY_SKIPPED
        assert len(tried) == len(set(tried))
        assert broken or len(tried) <= (len(steps) - 2).bit_length()


def test_a_long_run_of_skipped_steps_is_bounded_and_not_walked_through():
    tried = []

    def is_new(step, untried):
        tried.append(step)
        return False if step <= 100 else True if step >= 900 else None

    left = narrowed(range(1000), is_new)
    assert (left[0], left[-1]) == (100, 900)
    assert len(tried) < 30


def bisected(old, new, steps_in_time=99):
    """Each commit's `lib/state.py` holds the outcome that a worker would have there."""
    history, asked = CommitHistory(CommitEnds(old, new), "lib"), []

    def outcome(target, step):
        asked.append(step)
        if len(asked) > steps_in_time:
            raise OutOfTime
        with history.source(step) as source:
            return BisectStep(step, (source.library / "lib/state.py").read_text())

    steps = SimpleNamespace(
        history=history,
        ends=(history.steps[0], history.steps[-1]),
        outcome=outcome,
        is_late=lambda: len(asked) > steps_in_time,
        close=lambda: None,
        config=SimpleNamespace(device="mps"),
    )
    finding = Finding(id="1", kind="crash", owner="library", device="mps", subjects=("lib.op",))
    return Search(Target(finding=finding, op="lib.op"), steps).run()


def merge(branch):
    git("checkout", "-q", "main")
    git("merge", "-q", "--no-ff", "-m", "Merge", branch)


def test_it_goes_on_into_the_branch_that_a_merge_brings(commit):
    commit("Start", __init__="", state="absent")
    git("checkout", "-q", "-b", "side")
    before, culprit, _ = commit("One"), commit("Two", state="present"), commit("Three")
    git("checkout", "-q", "main")
    old = commit("After the branch left", other="")
    commit("Later")
    merge("side")
    found = bisected(old, commit("Last"))
    assert (found.last_old, found.first_new, found.exact, found.subject) == (before, culprit, True, "Two")


def test_a_merge_is_the_answer_when_its_branch_is_clean(commit):
    old = commit("Start", __init__="", state="absent")
    git("checkout", "-q", "-b", "side")
    commit("One", other="")
    git("checkout", "-q", "main")
    before = commit("Two")
    git("merge", "-q", "--no-ff", "--no-commit", "side")
    merged = commit("Merge", state="present")
    found = bisected(old, "HEAD")
    assert (found.last_old, found.first_new, found.exact) == (before, merged, True)


def test_the_old_end_may_lie_on_a_merged_branch(commit):
    commit("Start", __init__="", state="present")
    git("checkout", "-q", "-b", "side")
    old, fix = commit("One"), commit("Two", state="absent")
    merge("side")
    found = bisected(old, "main")
    assert (found.change, found.last_old, found.first_new) == ("goes", old, fix)


def test_a_missing_op_counts_as_clean_only_if_an_end_lacks_it_too(commit):
    states = ("no-op", "absent", "no-op", "present")
    hashes = [commit(state, __init__="", state=state) for state in states]
    born = bisected(hashes[0], hashes[3])
    assert (born.last_old, born.exact) == (hashes[2], True)
    assert "no such op" in born.notes[0]
    hidden = bisected(hashes[1], hashes[3])
    assert (hidden.last_old, hidden.exact, hidden.skipped) == (hashes[1], False, (hashes[2],))


def test_at_the_deadline_the_answer_is_the_range_that_is_left(commit):
    hashes = [commit("A", __init__="", state="absent" if n < 7 else "present") for n in range(9)]
    found = bisected(hashes[0], hashes[8], steps_in_time=3)
    assert (found.last_old, found.candidates, found.skipped) == (hashes[4], tuple(hashes[5:]), ())
    assert not found.exact
    assert "time ran out" in found.notes[0]
