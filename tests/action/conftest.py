import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.action.runner_stand_in import Workflow
from tests.support.github.server import StandIn
from tests.support.github.story import story

__all__ = ["story"]


@pytest.fixture
def github():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def workflow(tmp_path, github):
    return Workflow(tmp_path, github.url)


@pytest.fixture
def list_nightly(workflow):
    """Serve an index of nightlies on the loopback, and return what adds one."""
    page = workflow.folder / "index/torch/index.html"
    page.parent.mkdir(parents=True)

    def list_nightly(version, platform="macosx_14_0_arm64"):
        with page.open("a") as file:
            file.write(f'<a href="torch-{version}-py3-none-{platform}.whl">torch</a>')

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=page.parents[1])) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        workflow.variables["AUDITBOT_NIGHTLY_INDEX"] = f"http://127.0.0.1:{server.server_port}"
        yield list_nightly
        server.shutdown()
