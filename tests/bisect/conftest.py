import os
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from auditbot.cli import main
from tests.bisect.index import Index
from tests.support.checkouts import git


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """An empty repository as the current folder. Its library is to be `lib`. PYTHONPATH cannot name it."""
    (tmp_path / "config.yaml").write_text("library: lib\ndevice: emulated-mps\n")
    (tmp_path / "check:out").mkdir()
    monkeypatch.chdir(tmp_path / "check:out")
    git("init", "-q", "-b", "main")
    return Path.cwd()


@pytest.fixture
def commit(checkout):
    def commit(message, **modules):
        """Write modules of `lib`, or remove those given as None. Return the commit's hash."""
        (checkout / "lib").mkdir(exist_ok=True)
        for name, source in modules.items():
            path = checkout / "lib" / f"{name}.py"
            path.unlink() if source is None else path.write_text(textwrap.dedent(source))
        git("add", "-A")
        git("commit", "-q", "--allow-empty", "-m", message)
        return git("rev-parse", "HEAD").strip()

    return commit


@pytest.fixture
def options(tmp_path):
    return ["--config", str(tmp_path / "config.yaml"), "--out", str(tmp_path / "out")]


@pytest.fixture
def bisect(options):
    return lambda *arguments: CliRunner().invoke(
        main, ["bisect", *arguments, *options], catch_exceptions=False
    )


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """Every address that a bisection can ask is on this host."""
    for name in [name for name in os.environ if name.startswith(("UV_", "GH_", "GITHUB_"))]:
        monkeypatch.delenv(name)
    with Index() as index:
        variables = {
            "AUDITBOT_NIGHTLY_INDEX": f"{index.url}/nightly",
            "UV_DEFAULT_INDEX": f"{index.url}/releases",
            "UV_NO_CONFIG": "1",
            "GITHUB_API_URL": f"{index.url}/api",
            "GH_TOKEN": "a-token",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield index
