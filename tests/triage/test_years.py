"""Years of weekly sweeps, with everything that the library, GitHub and a maintainer can do to the bot.

The maintainer deletes no issue that the tracker does not list yet, and the tracker only while another
issue is open and none is deleted; docs/lifecycle.md says why.

CI plays one seed. `AUDITBOT_TEST_SEEDS=20 pytest tests/triage/test_years.py` plays twenty.
"""

import os
import random
import re
from collections import Counter
from dataclasses import dataclass

import pytest

from auditbot.errors import AuditError
from tests.support.github.routes import error
from tests.support.github.sweeps import bug
from tests.support.github.world import BOT, PERSON

WEEKS = 104
KINDS = ("device-placement", "crash", "unsupported-dtype", "wrong-result")
NOTE = "\n\nA maintainer's note."


@dataclass
class Bug:
    op: str  # no other bug has it, so it tells whose an issue or a row is
    kind: str
    share: float  # of the sweeps that show it
    nightly_only: bool
    renames: int = 0
    fixed: bool = False

    @property
    def finding(self):
        return bug(self.op, culprit=f"culprit{self.op[2:-1]}_{self.renames}", kind=self.kind)


def op_in(text):
    return re.search(r"Op\d+x", text)[0]


class Years:
    def __init__(self, story, seed):
        self.story, self.random = story, random.Random(seed)
        self.bugs = []
        self.release, self.torch, self.sweeps_nightlies = 0, 13, False
        self.may_file = Counter()  # by op, beyond its first issue
        self.states = {}  # by issue number, the state in which a person left it
        self.titles = {}  # by issue number, for those that a person edited
        self.ticks = set()  # markers of the rows that a person ticked as done
        self.tracker_is_current = False

    def chance(self, share):
        return self.random.random() < share

    def some(self, items, share):
        return [self.random.choice(items)] if items and self.chance(share) else []

    @property
    def tracker(self):
        issues = self.story.world.repository().issues
        return next((i for i in issues if " v1 tracker" in i.body and not i.gone), None)

    def issues(self, state):
        return [issue for issue in self.story.issues if issue.state == state and not issue.gone]

    def the_code_changes(self):
        if self.chance(0.35):
            share = self.random.choice((1, 1, 1, 0.25))
            self.bugs.append(Bug(f"Op{len(self.bugs)}x", self.random.choice(KINDS), share, self.chance(0.2)))
        for changed in self.some([b for b in self.bugs if not b.fixed], 0.3):
            changed.fixed = True
        for changed in self.some([b for b in self.bugs if b.fixed], 0.1):
            changed.fixed = False
        for changed in self.some([b for b in self.bugs if not b.fixed], 0.25):
            changed.renames += 1
        self.release += self.chance(0.25)
        self.torch += self.random.choices((0, 1, -1), (20, 2, 1))[0]
        self.sweeps_nightlies ^= self.chance(0.08)

    def people_act_on_issues(self):
        for issue in self.some(self.issues("open"), 0.12):
            self.states[issue.number] = issue.close(self.random.choice(("completed", "not_planned"))).state
        for issue in self.some(self.issues("closed"), 0.06):
            issue.reopen()
            self.states[issue.number] = issue.state
        for issue in self.some([i for i in self.issues("open") if i.number not in self.states], 0.04):
            issue.close("not_planned", by=BOT)  # as actions/stale does
        for issue in self.some(self.issues("open"), 0.1):
            issue.title = self.titles[issue.number] = "A better title"
            issue.edit_in_browser(issue.body + NOTE)
        for issue in self.some(self.issues("open"), 0.04):
            issue.locked = True
        # Nothing can remember an issue that vanishes before any run has written it into the tracker.
        for issue in self.some(self.issues("open") + self.issues("closed"), 0.07 * self.tracker_is_current):
            issue.gone = self.random.choice(("deleted", "acme/other#1"))

    def people_act_on_the_tracker(self):
        if (tracker := self.tracker) is None:
            return
        for line in self.some([line for line in tracker.body.splitlines() if line.startswith("- [ ]")], 0.2):
            tracker.tick(line)
            if "auditbot:file" in line:
                self.may_file[op_in(line)] += 1
            else:
                self.ticks.add(line[line.index("<!--") :])
        # Only the tracker remembers a deleted issue.
        if self.chance(0.015) and self.issues("open") and not any(i.gone for i in self.story.issues):
            tracker.gone, self.tracker_is_current = "deleted", False
            self.ticks.clear()

    def sweep(self, *, nightly=False, release=None, faults=0.15):
        story = self.story
        shown = [b for b in self.bugs if not b.fixed and nightly >= b.nightly_only and self.chance(b.share)]
        run = story.measure(
            *(b.finding for b in shown),
            passing=[b.finding for b in self.bugs if b not in shown],
            version=f"1.{self.release if release is None else release}",
            torch=f"2.99.0.dev{20260000 + story.day}" if nightly else f"2.{self.torch}.0",
            days_later=0 if nightly or release is not None else 7,
        )
        if self.chance(faults):
            position = self.random.randrange(16)
            reply, after = error(502, "Bad Gateway"), self.chance(0.5)
            story.github.fail(lambda _: len(story.github.log) >= position, reply, after=after, times=3)
        try:
            halted = story.triage(run).plan.halted
        except AuditError as failure:
            assert "with 502" in str(failure)  # noqa: PT017 - most runs do not fail
            halted, self.tracker_is_current = True, False
        story.github.faults.clear()
        self.check_that_nothing_is_filed_twice()
        self.check_that_nothing_is_undone()
        if not halted:
            self.tracker_is_current = True
            self.check_that_all_are_visible(shown)

    def check_that_nothing_is_filed_twice(self):
        for op, count in Counter(op_in(issue.body) for issue in self.story.issues).items():
            assert count <= 1 + self.may_file[op], op
        for issue in self.story.issues:
            closings = [text for _, text in issue.comments if "is closing it" in text]
            assert len(closings) <= 1 + issue.events.count((BOT, "reopened"))

    def check_that_nothing_is_undone(self):
        for issue in self.story.issues:
            assert issue.state == self.states.get(issue.number, issue.state), issue.events
            assert issue.title == self.titles.get(issue.number, issue.title)
            assert issue.body.endswith(NOTE.strip()) == (issue.number in self.titles)
        body = self.tracker.body if self.tracker else ""
        self.ticks = {marker for marker in self.ticks if marker in body}  # A tick goes with its row.
        for marker in self.ticks:
            assert re.search(rf"^- \[x\] .*{marker}", body, re.MULTILINE)

    def check_that_all_are_visible(self, shown):
        # The bot's own tick, which says "fixed", is the only one without a marker.
        rows = re.findall(r"^- \[.\] .*<!-- auditbot:", self.tracker.body, re.MULTILINE)
        failing = [row for row in rows if "still fails" in row or not re.search("fix|passed in", row)]
        assert {b.op for b in shown} <= set(map(op_in, failing))


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUDITBOT_TEST_SEEDS", "1"))))
def test_years_of_sweeps_lose_no_bug_file_none_twice_and_undo_nothing(story, seed):
    years = Years(story, seed)
    for _ in range(WEEKS):
        years.the_code_changes()
        years.people_act_on_issues()
        years.people_act_on_the_tracker()
        years.sweep()
        if years.sweeps_nightlies:
            years.sweep(nightly=True)
        if years.release and years.chance(0.03):
            years.sweep(release=years.release - 1)

    for left in years.bugs:
        left.fixed = True
    for _ in range(12):
        years.sweep(faults=0)
    assert len(story.issues) > 10
    assert [i.number for i in years.issues("open") if (PERSON, "reopened") not in i.events] == []
    assert "still fails" not in years.tracker.body
    assert "**held:**" not in years.tracker.body
