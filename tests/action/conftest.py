import pytest

from tests.action.runner_stand_in import Workflow
from tests.support.github.server import StandIn


@pytest.fixture
def github():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def workflow(tmp_path, github):
    return Workflow(tmp_path, github.url)
