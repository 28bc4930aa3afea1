"""The pytest plugin of `--calls-from`, which loads it with `-p`. Nothing registers it."""

from collections import Counter
from collections.abc import Generator

import pytest

from auditbot.protocol import recorded
from auditbot.protocol.isolation import refuse_other_hosts

# A test's other parameters are left out after this many in a row have made no new call.
_MAX_BARREN = 4


def pytest_addoption() -> None:
    refuse_other_hosts()  # The first hook to run, and so before any conftest.py, which may download.


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_RecordingCalls())


class _RecordingCalls:
    def __init__(self) -> None:
        # torch is imported this late because a conftest.py may set variables that it reads as it loads.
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
