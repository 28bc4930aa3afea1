"""Runs a pytest session on the emulated device, and ends it with the failures by cause."""

import os
import sys
from collections import defaultdict
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest

from auditbot.errors import InputError
from auditbot.pytest_plugin.causes import FailureCause, cause_of, summary_of
from auditbot.pytest_plugin.known_failures import KnownFailures
from auditbot.terminal import plain

_KNOWN = "a known failure on the emulated MPS"


def start(config: pytest.Config) -> None:
    options, known = config.known_args_namespace, None
    if options.known_failures is not None:
        path = config.invocation_params.dir / Path(options.known_failures).expanduser()
        try:
            known = KnownFailures(path, updating=options.update_known_failures)
        except InputError as error:
            raise pytest.UsageError(plain(str(error))) from None
    config.pluginmanager.register(_Emulation(config, known))


class _Emulation:
    def __init__(self, config: pytest.Config, known: KnownFailures | None) -> None:
        # Bad input is refused before the wait for torch.
        from auditbot.devices.emulated.device import EmulatedMps
        from auditbot.pytest_plugin.unsupported import Unsupported

        self._config, self._known = config, known
        self._test_files: set[Path] = set()
        self._unsupported = Unsupported(self._test_files)
        self._passed: set[str] = set()
        self._failed: set[str] = set()
        self._tests_by_cause: dict[FailureCause, dict[str, str]] = defaultdict(dict)
        self._closing_lines: list[str] = []

        device, stack = EmulatedMps(), ExitStack()
        config.add_cleanup(stack.close)
        device.start()
        stack.enter_context(device.active())
        stack.enter_context(self._unsupported.intercepting())

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        # pytest-xdist sends `sys.platform` to its main process, and cannot send the emulator's subclass.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "platform", str(sys.platform))
            yield

    def pytest_report_header(self) -> str:
        return "mps: emulated on the CPU by auditbot"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, object, object]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        if type(collector).__name__ != "DoctestModule":  # That is the library's own file.
            self._test_files.add(collector.path)
        with self._unsupported.during("collection"):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._unsupported.during("test"):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Outermost, to see what xfail marks made of the result.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.failed:
            return report
        error = call.excinfo and call.excinfo.value
        if error and (reason := self._unsupported.reason_for(error)):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}")
            return report
        is_listed = self._known is not None and self._known.holds(self._names(item.nodeid))
        if error and not is_listed:
            # Plain values, since pytest-xdist sends a report's attributes to the main process.
            cause, detail = cause_of(error, self._test_files)
            vars(report)["mps_cause"] = (tuple(cause), detail)
        if is_listed or (self._known and self._known.updating):
            report.outcome, report.wasxfail = "skipped", _KNOWN
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or getattr(report, "wasxfail", None) == _KNOWN:
            self._failed.add(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)
        if hasattr(report, "mps_cause"):
            cause, detail = report.mps_cause
            self._tests_by_cause[FailureCause(*cause)].setdefault(self._names(report.nodeid)[0], detail)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._known or hasattr(self._config, "workerinput") or self._config.option.collectonly:
            return
        passed = [self._names(test) for test in self._passed - self._failed]
        try:
            self._closing_lines = self._known.settle(passed, [self._names(test) for test in self._failed])
        except InputError as error:
            self._closing_lines, session.exitstatus = [str(error)], pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # After pytest's own list, which can be long.
    def pytest_terminal_summary(self) -> Generator[None, None, None]:
        yield
        terminal = self._config.get_terminal_writer()
        sections = {
            "failures on the emulated MPS, by cause": summary_of(self._tests_by_cause),
            "known failures": self._closing_lines,
        }
        for title, lines in sections.items():
            if lines:
                terminal.sep("=", title)
                terminal.line(plain("\n".join(lines)))

    def _names(self, test: str) -> tuple[str, str]:
        """Return a test's id as pytest prints it, and from the root folder, which arguments can move."""
        file, separator, rest = test.partition("::")
        printed = os.path.relpath(self._config.rootpath / file, self._config.invocation_params.dir)
        return printed + separator + rest, test
