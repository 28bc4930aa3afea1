"""The model-labelled sample of real issues."""

import json
import random
from pathlib import Path

import pytest

from auditbot.records.findings import FindingsFile
from auditbot.records.issue_files import read_issues
from auditbot.records.reading import read_json
from auditbot.triage.matching import Matcher

SAMPLE = Path(__file__).parents[1] / "data/dedupe"
ISSUES = read_issues(SAMPLE / "issues.json", None)
FINDINGS = read_json(SAMPLE / "findings.json", FindingsFile, remedy="").findings
EXPECTED = json.loads((SAMPLE / "expected.json").read_text(encoding="utf-8"))


def answers(issues):
    matcher = Matcher(issues, torch_repository="pytorch/pytorch")
    return {finding.id: matcher.match(finding) for finding in FINDINGS}


@pytest.fixture(scope="module")
def matches():
    return answers(ISSUES)


def test_nine_in_ten_are_exact(matches):
    inexact = [
        name
        for name, match in matches.items()
        if match.kind != ("duplicate" if EXPECTED[name]["duplicate_of"] else "new")
    ]
    assert len(inexact) <= 0.1 * len(FINDINGS), inexact


def test_no_duplicate_is_called_new(matches):
    assert not [
        name for name, match in matches.items() if match.kind == "new" and EXPECTED[name]["duplicate_of"]
    ]


def test_no_link_is_wrong(matches):
    for name, match in matches.items():
        if match.kind == "duplicate":
            assert {issue.reference for issue in match.issues} <= set(EXPECTED[name]["duplicate_of"]), name


def test_the_order_of_issues_and_repeats_change_nothing(matches):
    assert answers(random.Random(0).sample(ISSUES * 2, 2 * len(ISSUES))) == matches
