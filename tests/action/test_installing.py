"""Installing a nightly, with a stand-in for uv."""

import pytest

from auditbot.action.programs import make_environment
from auditbot.errors import AuditError


@pytest.fixture
def install(workflow, monkeypatch):
    for name, value in workflow.variables.items():
        monkeypatch.setenv(name, value)
    return lambda torch: make_environment(workflow.folder / "environment", torch, "latest")


def test_only_torch_comes_from_the_nightly_index(install, workflow, monkeypatch):
    monkeypatch.setenv("NIGHTLY_ON_THE_INDEX", "2.15.0.dev20260913")
    install("nightly")
    _, nightly, the_rest = (set(call["arguments"]) for call in workflow.uv_calls)
    assert {"--no-deps", "--prerelease=allow"} <= nightly - the_rest


def test_a_nightly_that_is_not_there_may_have_expired(install):
    with pytest.raises(AuditError, match="keeps a nightly for about 60 days"):
        install("9.9.9.dev20200101")
