"""Installing a nightly, with a stand-in for uv."""

from datetime import UTC, datetime, timedelta

import pytest

from auditbot.action.programs import make_environment
from auditbot.errors import AuditError


@pytest.fixture
def install(workflow, monkeypatch):
    for name, value in workflow.variables.items():
        monkeypatch.setenv(name, value)
    return lambda torch: make_environment(workflow.folder / "environment", torch, "latest")


@pytest.mark.parametrize(("days", "warns"), [(1, False), (20, True)])
def test_only_torch_comes_from_the_nightly_index_and_an_old_one_is_a_warning(
    install, workflow, monkeypatch, capsys, days, warns
):
    monkeypatch.setenv("NIGHTLY_ON_THE_INDEX", f"2.15.0.dev{datetime.now(UTC) - timedelta(days=days):%Y%m%d}")
    install("nightly")
    _, nightly, the_rest = (set(call["arguments"]) for call in workflow.uv_calls)
    assert {"--no-deps", "--prerelease=allow"} <= nightly - the_rest
    assert ("::warning" in capsys.readouterr().out) == warns


def test_a_nightly_that_is_not_there_may_have_expired(install):
    with pytest.raises(AuditError, match="keeps a nightly for about 60 days"):
        install("9.9.9.dev20200101")
