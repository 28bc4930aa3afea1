"""`pytest --emulate-mps`: runs a session on the emulated device, and ends it with the failures by cause."""

import functools
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Generator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest

from auditbot.config import load_config
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.errors import InputError
from auditbot.protocol.error_kinds import classify_error, describe, first_line, named_kernel
from auditbot.protocol.library_source import LibrarySource
from auditbot.pytest_plugin.known_failures import KnownFailures
from auditbot.pytest_plugin.unsupported import Unsupported, is_project_code, is_test_code
from auditbot.records.base import Frame
from auditbot.terminal import plain

_KNOWN = "a known failure on the emulated MPS"
_IN_TESTS = "the tests' own code"

# Failed tests are grouped as findings are: by the kind of error, and the function or kernel to blame.
# The third part is the error without its numbers. It tells apart the causes that have no function to blame.
FailureCause = tuple[str, str, str]


class Emulation:
    def __init__(self, config: pytest.Config) -> None:
        options = config.known_args_namespace
        self._config, self._known = config, None
        if options.known_failures is not None:
            path = config.invocation_params.dir / Path(options.known_failures).expanduser()
            try:
                self._known = KnownFailures(path, updating=options.update_known_failures)
            except InputError as error:
                raise pytest.UsageError(plain(str(error))) from None
        self._test_files: set[Path] = set()
        self._unsupported = Unsupported(self._test_files)
        self._passed: set[str] = set()
        self._failed: set[str] = set()
        self._tests_by_cause: dict[FailureCause, dict[str, str]] = defaultdict(dict)
        self._closing_lines: list[str] = []

        device, stack = EmulatedMps(has_own_stream=True), ExitStack()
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
            vars(report)["mps_cause"] = _cause_of(error, self._test_files)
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
            self._tests_by_cause[cause].setdefault(self._names(report.nodeid)[0], detail)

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
            "failures on the emulated MPS, by cause": _summary_of(self._tests_by_cause),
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


@functools.cache
def _checks() -> tuple[str, ...]:
    """Return the names of functions that only check their arguments, and so are never to blame."""
    return tuple(name for library in load_config().libraries.values() for name in library.checks)


def _culprit_of(error: BaseException, test_files: Collection[Path]) -> tuple[Frame | None, bool]:
    """Return the innermost frame of a test or a library that is no check, and whether it is a library's."""
    for live, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, path = str(live.f_globals.get("__name__")), Path(live.f_code.co_filename)
        if is_project_code(live):
            depth = module.count(".") + (path.stem == "__init__")
            source = LibrarySource(str([path, *path.parents][: depth + 1][-1]), _checks())
            frame = source.frame_of(live.f_code, line)
            if not source.is_check(frame.function):
                return frame, not is_test_code(live, test_files)
    return None, False


def _cause_of(error: BaseException, test_files: Collection[Path]) -> tuple[FailureCause, str]:
    """Return the cause, and a line that gives its place and its error."""
    kind, text = str(classify_error(error)), first_line(error)
    frame, is_in_a_library = _culprit_of(error, test_files)
    detail = f"{frame.place}: {text}" if frame else text
    if kind == "missing-op" and (kernel := named_kernel(describe(error))):
        return (kind, kernel, ""), detail
    if frame and is_in_a_library:
        return (kind, frame.function, ""), detail
    if kind == "crash" and isinstance(error, AssertionError):
        # What a test asserts is its own, so only its parameters share a cause.
        return ("wrong-result", frame.function if frame else _IN_TESTS, ""), detail
    return (kind, _IN_TESTS, re.sub(r"\d+", "", text)), detail


def _summary_of(tests_by_cause: Mapping[FailureCause, Mapping[str, str]]) -> list[str]:
    """Return three lines for each cause, the commonest first. Each test comes with its detail."""
    lines = []
    in_order = sorted(tests_by_cause.items(), key=lambda pair: (-len(pair[1]), pair[0]))
    for (kind, culprit, _), tests in in_order:
        example = min(tests)
        lines += [
            f"{len(tests):>5}  {kind} in {culprit}",
            f"       {tests[example]}",
            f"       {example}" + (f" and {len(tests) - 1} more" if len(tests) > 1 else ""),
        ]
    return lines
