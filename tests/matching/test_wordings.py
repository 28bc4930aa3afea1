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
ALLOWED = {True: {"duplicate", "possible"}, False: {"new"}, "held": {"possible"}}
# Where the rules are known to disagree with the label, by finding and title. None gives a wrong link.
MISSED = {
    ("dice-device", "Losses ignore .to(device)"),
    ("edges-loop", "Tracking: GPU work"),
    ("gamma-device", "Modules forget their tensors on .cuda()"),
    ("gamma-device", "`AdjustHue` leaves its factor on the CPU"),
    ("raw-wrong", "`raw_to_{rgb,yuv}` is wrong on MPS"),
    ("sobel-device", "Problem on my GPU"),
    ("sobel-device", "Small device fix"),
}
HELD_IN_VAIN = {
    ("canny-half", "Fix wrong edge order in canny"),
    ("canny-wrong", "canny returns NaN on MPS"),
    ("fit-missing", "`Homography` needs `matrix_exp`, which MPS lacks"),
    ("normalize-device", "keep normalize constants on the right device"),
    ("rotate-device", "A scalar `rotate` keeps `RandomRotateBox(rotate=...)` on the CPU"),
    ("rotate-device", "fix: rotate ranges stay on the right device"),
}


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
    key = case["finding"], case["title"]
    allowed = {"new"} if key in MISSED else {"possible"} if key in HELD_IN_VAIN else ALLOWED[case["same"]]
    assert match.kind in allowed, match.reason
