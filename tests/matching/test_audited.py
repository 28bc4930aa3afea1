"""The date of the audited code, as a findings file gives it."""

import json
from datetime import UTC, datetime

import pytest

from auditbot.errors import InputError
from auditbot.runs.folder import read_findings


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
