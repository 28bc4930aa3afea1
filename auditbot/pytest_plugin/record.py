"""The plugin that `replay` and `--calls-from` load with `-p`. Nothing registers it.

It imports torch late, because a conftest.py may set variables that torch reads as it loads.
"""

import os
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from auditbot.protocol import recorded
from auditbot.protocol.isolation import refuse_other_hosts
from auditbot.protocol.library_source import LibrarySource, root_of
from auditbot.records.base import to_json
from auditbot.records.replays import TALLY, Tally
from auditbot.runs.folder import replace_file

# A test's other parameters are left out after this many in a row have made no new call.
_MAX_BARREN = 4


def pytest_addoption() -> None:
    refuse_other_hosts()  # The first hook to run, and so before any conftest.py, which may download.


def pytest_configure(config: pytest.Config) -> None:
    if text := os.environ.get(recorded.SETTINGS_VARIABLE):
        config.pluginmanager.register(_RecordingKernels(msgspec.json.decode(text, type=recorded.Settings)))
    elif recorded.FOLDER_VARIABLE in os.environ:
        config.pluginmanager.register(_RecordingOps())


class _RecordingKernels:
    def __init__(self, settings: recorded.Settings) -> None:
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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed += report.failed and report.when != "teardown"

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


class _RecordingOps:
    def __init__(self) -> None:
        from auditbot.worker.catalog.suites import SuiteRecorder

        self._recorder = SuiteRecorder()
        self._barren: Counter[str] = Counter()  # by test function

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self._recorder.watching():  # A test's parameters may be objects that are built now.
            return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._recorder.tell(recorded.Collected(len(items)))
        begun = set(self._recorder.brief.begun)
        items[:] = [item for item in items if item.nodeid not in begun]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        function, before = item.nodeid.partition("[")[0], self._recorder.news
        self._recorder.tell(recorded.Begun(item.nodeid))
        if self._barren[function] >= _MAX_BARREN:
            item.add_marker(pytest.mark.skip(reason="its other parameters made no new call"))
            return (yield)
        with self._recorder.watching():
            outcome = yield
        has_news = self._recorder.news > before
        self._barren[function] = 0 if has_news else self._barren[function] + self._has_run
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown":  # One that is skipped, or fails, says nothing about the next.
            self._has_run = report.when == "call" and report.passed
