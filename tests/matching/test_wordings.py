"""One invented report beside one finding, in the many ways that people write."""

from pathlib import Path

import msgspec
import pytest
import yaml

from auditbot.config import load_config
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue
from auditbot.triage.matcher import Matcher

CONFIG = load_config()

DATA = yaml.safe_load((Path(__file__).parents[1] / "data/dedupe/wordings.yaml").read_text(encoding="utf-8"))
EXPECTED = {True: "duplicate", False: "new", "held": "possible"}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("case", DATA["cases"], ids=lambda case: f"{case['finding']}: {case['title']}")
def test_wording(case, line_end):
    finding = msgspec.convert({"id": "f", **DATA["findings"][case["finding"]]}, Finding)
    issue = Issue(
        repository=case.get("repository", "kornia/kornia"),
        number=1,
        title=case["title"],
        body=case["body"].replace("\n", line_end),
        labels=tuple(case.get("labels", ())),
        is_pull_request=case.get("pull", False),
    )
    match = Matcher([issue], CONFIG, "kornia").match(finding)
    assert match.kind == EXPECTED[case["same"]], match.reason
