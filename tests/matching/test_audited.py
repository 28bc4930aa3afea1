"""The date of the audited code, as a findings file gives it and as the matcher uses it."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from auditbot.config import load_config
from auditbot.errors import InputError
from auditbot.records.findings import Finding
from auditbot.records.issues import Issue
from auditbot.runs.folder import read_findings
from auditbot.triage.matcher import Matcher


def read(tmp_path, audited):
    finding = {"id": "f", "kind": "crash", "owner": "library", "device": "mps", "subjects": []}
    path = tmp_path / "findings.json"
    path.write_text(json.dumps({"findings": [finding | {"audited": audited}]}))
    return read_findings(path)[0].audited


@pytest.mark.parametrize("given", ["2026-05-19", "2026-05-19T00:00:00", "2026-05-19T02:00:00+02:00"])
def test_a_date_needs_no_time_and_no_zone(tmp_path, given):
    assert read(tmp_path, given) == datetime(2026, 5, 19, tzinfo=UTC)


def test_other_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="audited"):
        read(tmp_path, "last May")


AUDITED = datetime(2026, 5, 19, tzinfo=UTC)
BEFORE, AFTER = AUDITED - timedelta(days=1), AUDITED + timedelta(days=1)
LOOP = Finding(
    id="loop",
    kind="launch-bound",
    owner="library",
    device="mps",
    subjects=("kornia.fill_holes",),
    location="kornia/holes.py:_flood",
    audited=AUDITED,
)
CLOSED = Issue(repository="kornia/kornia", number=1, title="Vectorize `_flood`", state="closed")
MERGED = replace(CLOSED, is_pull_request=True, merged=True)


def answer(finding, issue, closed_at):
    return Matcher([replace(issue, closed_at=closed_at)], load_config(), "kornia").match(finding).kind


@pytest.mark.parametrize(
    ("closed_at", "kind"),
    [(BEFORE, "new"), (BEFORE.replace(tzinfo=None), "new"), (AFTER, "duplicate"), (None, "duplicate")],
)
def test_a_change_that_is_in_the_audited_code_is_history(closed_at, kind):
    assert answer(LOOP, MERGED, closed_at) == kind


def test_without_a_date_no_change_is_history():
    assert answer(replace(LOOP, audited=None), MERGED, BEFORE) == "duplicate"


def test_an_old_issue_is_still_a_report():
    assert answer(LOOP, CLOSED, BEFORE) == "duplicate"


def test_an_old_issue_in_words_alone_still_holds_it():
    assert answer(LOOP, replace(CLOSED, title="fill_holes is slow"), BEFORE) == "possible"


def test_a_hint_that_was_closed_before_the_audit_holds_nothing():
    doubtful = replace(CLOSED, title="thin_edges is slow", body="`fill_holes` is affected too.")
    assert (answer(LOOP, doubtful, BEFORE), answer(LOOP, doubtful, AFTER)) == ("new", "possible")


def test_the_librarys_date_does_not_date_torch():
    kernel = replace(LOOP, kind="slow-path", owner="torch", aten_op="aten::cumsum")
    change = replace(MERGED, repository="pytorch/pytorch", title="[MPS] Speed up torch.cumsum")
    assert answer(kernel, change, BEFORE) == "duplicate"
