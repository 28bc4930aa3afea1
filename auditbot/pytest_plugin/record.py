"""The pytest plugin. `auditbot replay` loads it with `-p`; nothing registers it."""

import os
import sys
from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from auditbot.engine.recording import SETTINGS_VARIABLE, Settings
from auditbot.protocol.isolation import refuse_other_hosts
from auditbot.protocol.library_source import LibrarySource, root_of
from auditbot.records.base import to_json
from auditbot.records.replays import TALLY, Tally
from auditbot.runs.folder import replace_file


def pytest_addoption() -> None:
    # The first hook to run, and so before any conftest.py, which may download.
    if SETTINGS_VARIABLE in os.environ:
        refuse_other_hosts()


def pytest_configure(config: pytest.Config) -> None:
    if text := os.environ.get(SETTINGS_VARIABLE):
        config.pluginmanager.register(_Recording(msgspec.json.decode(text, type=Settings)))


class _Recording:
    def __init__(self, settings: Settings) -> None:
        # torch is imported this late because a conftest.py may set variables that it reads as it loads.
        from auditbot.worker.recorder import Recorder, intercept_composites

        limits, processes = settings.limits, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
        share = replace(
            limits,
            max_signatures=limits.max_signatures // processes,
            max_disk_mb=limits.max_disk_mb / processes,
        )
        name = f"process{os.getpid()}"
        self._package = settings.library.partition(".")[0]
        self._tally_path = Path(settings.folder, f"{name}{TALLY}")
        self._recorder = Recorder(Path(settings.folder), name, share)
        self._interception = intercept_composites(self._recorder.on_composite)
        self._collected = self._tests = self._failed = 0
        self._root: str | None = None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected = len(session.items)
        self._save_tally()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._recorder.test = item.nodeid
        if not self._root and (package := sys.modules.get(self._package)):
            self._root = root_of(package)
            self._recorder.source = LibrarySource(self._root, ())
        try:
            with self._recorder:
                return (yield)
        finally:
            self._tests += 1
            self._save_tally()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._failed += report.failed and report.when != "teardown"
        return report

    def pytest_unconfigure(self) -> None:
        self._recorder.close()

    def _save_tally(self) -> None:
        tally = Tally(
            collected=self._collected,
            tests=self._tests,
            failed=self._failed,
            calls=self._recorder.calls,
            left_out=self._recorder.left_out,
            uncounted_calls=self._recorder.uncounted_calls,
            library_root=self._root,
        )
        replace_file(self._tally_path, to_json(tally).decode())
