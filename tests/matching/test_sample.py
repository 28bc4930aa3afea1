"""The model-labelled sets of findings and issues.

The rules are fitted to all of them, so they guard against regressions and measure no accuracy. `dedupe`
has real issues of kornia and PyTorch, with their prose rewritten. `dedupe-second` is model-written:
about half follows real reports, and the rest, with all numbers, is invented. So is all of the others.
"""

import json
import random
from pathlib import Path

import pytest

from auditbot.config import load_config
from auditbot.github.issues import read_issues
from auditbot.reading import read_json
from auditbot.records.findings import FindingsFile
from auditbot.triage.matcher import Matcher

CONFIG = load_config()


class Sample:
    def __init__(self, folder):
        self.issues = read_issues(folder / "issues.json", None)
        self.findings = read_json(folder / "findings.json", FindingsFile, remedy="").findings
        expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
        self.duplicates = {name: set(answer["duplicate_of"]) for name, answer in expected.items()}
        self.matches = self.answers(self.issues)

    def answers(self, issues):
        matcher = Matcher(issues, CONFIG, "kornia")
        return {finding.id: matcher.match(finding) for finding in self.findings}


@pytest.fixture(scope="module", params=["dedupe", "dedupe-second", "dedupe-terse", "dedupe-prose"])
def sample(request):
    return Sample(Path(__file__).parents[1] / "data" / request.param)


def test_more_are_exact_than_if_every_answer_were_new(sample):
    labels = {name: "duplicate" if issues else "new" for name, issues in sample.duplicates.items()}
    exact = sum(match.kind == labels[name] for name, match in sample.matches.items())
    assert exact > list(labels.values()).count("new")


def test_no_duplicate_is_called_new(sample):
    missed = {
        name for name, match in sample.matches.items() if match.kind == "new" and sample.duplicates[name]
    }
    assert not missed


def test_no_link_is_wrong(sample):
    for name, match in sample.matches.items():
        if match.kind == "duplicate":
            assert {issue.reference for issue in match.issues} <= sample.duplicates[name], name


def test_the_order_of_issues_and_repeats_change_nothing(sample):
    shuffled = random.Random(0).sample(sample.issues * 2, 2 * len(sample.issues))
    assert sample.answers(shuffled) == sample.matches
