"""`pytest --emulate-mps`: runs a session on the emulated device, and ends it with the failures by cause."""

import functools
import inspect
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

import pytest
import torch
import torch.utils.dlpack

from auditbot.config import load_config
from auditbot.devices.emulated.device import EmulatedMps
from auditbot.devices.emulated.tensor import DeviceTensor
from auditbot.errors import InputError
from auditbot.protocol.error_kinds import classify_error, describe, first_line, named_kernel
from auditbot.protocol.library_source import LibrarySource
from auditbot.reading import read_text
from auditbot.records.base import MB, Frame
from auditbot.records.verdicts import Reason
from auditbot.runs.folder import replace_file
from auditbot.terminal import plain

Names = tuple[str, ...]  # the spellings of one test's id; the first is the one to write

_MAX_BYTES = 64 * MB
_HEADING = "# Tests that are expected to fail under `pytest --emulate-mps`."
_ENTRY = re.compile(
    r"""(?!FAILED\ |ERROR\ |-\ )  # pasted from pytest's summary, or from a list
    (?P<test>[^:"'{\x00-\x1f]+ :: [^\[\x00-\x1f]+? (\[.*?\](@\S+)?)?)  # file::name[parameters]@xdist_group
    (\s+\#.*)?""",
    re.VERBOSE,
)
_KNOWN = "a known failure on the emulated MPS"
_TOOLS = {"torch", "numpy", "auditbot", "pytest", "_pytest", "pluggy", *sys.stdlib_module_names}
_IN_TESTS = "the tests' own code"
_Phase = Literal["collection", "test"]

_COMPILERS = (
    ("TorchScript", torch.jit, ("script", "trace", "trace_module", "load")),
    ("torch.compile", torch, ("compile",)),
    ("torch.export", torch.export, ("export",)),
)
_DLPACK = (
    (torch, "to_dlpack"),
    (torch.utils.dlpack, "to_dlpack"),
    (DeviceTensor, "__dlpack__"),
    (DeviceTensor, "__dlpack_device__"),
)
# There are other ways into these, which show only in a traceback.
_TRACERS = {
    "torch.jit.": "TorchScript",
    "torch._dynamo.convert_frame": "torch.compile",
    "torch.export.": "torch.export",
    "torch.onnx.": "ONNX export",
}
# torch's words when a call gets past the emulator: a question for Metal, or a move in another thread.
_NEEDS_METAL = re.compile(r"without MPS backend|not linked with support for mps")


class KnownFailures:
    """The file of tests that are expected to fail: one id a line, and comments after #."""

    def __init__(self, path: Path, *, updating: bool) -> None:
        self._path, self.updating = path, updating
        exists = os.path.lexists(path)
        if not exists and not updating:
            raise InputError(f"{path} does not exist. Check the path, or add --update-known-failures.")
        if updating and not os.access(path.parent, os.W_OK):
            raise InputError(self._cannot_write())
        lines = read_text(path, _MAX_BYTES).rstrip().split("\n") if exists else [_HEADING]
        self._lines = [(line, self._test_on(line.strip(), number)) for number, line in enumerate(lines, 1)]
        self._tests = {test for _, test in self._lines if test}

    def holds(self, names: Names) -> bool:
        return not self._tests.isdisjoint(names)

    def settle(self, passed: Collection[Names], failed: Collection[Names]) -> list[str]:
        """Update the file if that was asked for, and return what to tell of it."""
        mended = self._tests & {name for names in passed for name in names}
        still_failing = self._tests & {name for names in failed for name in names}
        counts = f"{len(still_failing)} still fail, {len(mended)} now pass"
        if others := len(self._tests - mended - still_failing):
            counts += f", {others} did not run or were skipped"
        lines = [f"{self._path}: {counts}.", *(f"now passes: {test}" for test in sorted(mended))]
        if self.updating:
            new = sorted(names[0] for names in failed if not self.holds(names))
            self._write([line for line, test in self._lines if test not in mended] + new)
            listed = len(self._tests - mended) + len(new)
            lines.append(f"Added {len(new)} and removed {len(mended)}, so it now lists {listed}.")
        elif mended:
            lines.append("Remove those with --update-known-failures.")
        return lines

    def _test_on(self, line: str, number: int) -> str | None:
        if not line or line.startswith("#"):
            return None
        if entry := _ENTRY.fullmatch(line):
            return entry["test"]
        raise InputError(
            f"{self._path}, line {number}: {line[:80]!r} is not a test's id, such as "
            "tests/test_a.py::test_b[mps]. Correct it, or delete the file and add --update-known-failures."
        )

    def _write(self, lines: list[str]) -> None:
        try:
            replace_file(self._path.resolve(), "".join(f"{line}\n" for line in lines))
        except InputError:
            raise InputError(self._cannot_write()) from None

    def _cannot_write(self) -> str:
        return f"Cannot write {self._path}. Check that its folder exists, is writable and has room."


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
        self._config, self._known = config, known
        self._test_files: set[Path] = set()
        self._unsupported = _Unsupported(self._test_files)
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
            cause, detail = _cause_of(error, self._test_files)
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


class FailureCause(NamedTuple):
    """Failed tests are grouped as findings are: by the kind of error, and the function or kernel to blame."""

    kind: str
    culprit: str
    error: str = ""  # Without its numbers. It tells apart the causes that have no function to blame.


def _is_test_code(frame: FrameType, test_files: Collection[Path]) -> bool:
    path = Path(frame.f_code.co_filename)
    return path in test_files or path.name == "conftest.py"


@functools.cache
def _checks() -> tuple[str, ...]:
    """Return the names of functions that only check their arguments, and so are never to blame."""
    return tuple(name for library in load_config().libraries.values() for name in library.checks)


def _project_frames(error: BaseException) -> list[tuple[FrameType, LibrarySource, Frame]]:
    """Return the frames of the tests and the libraries that they call, innermost first."""
    frames = []
    for live, line in traceback.walk_tb(error.__traceback__):
        module, path = str(live.f_globals.get("__name__")), Path(live.f_code.co_filename)
        if module.partition(".")[0] not in _TOOLS and path.is_file():
            depth = module.count(".") + (path.stem == "__init__")
            source = LibrarySource(str([path, *path.parents][: depth + 1][-1]), _checks())
            frames.append((live, source, source.frame_of(live.f_code, line)))
    return frames[::-1]


def _cause_of(error: BaseException, test_files: Collection[Path]) -> tuple[FailureCause, str]:
    """Return the cause, and a line that gives its place and its error."""
    kind, text = str(classify_error(error)), first_line(error)
    frames = _project_frames(error)
    live, _, frame = next(
        (step for step in frames if not step[1].is_check(step[2].function)), (None, None, None)
    )
    detail = f"{frame.file}:{frame.line}: {text}" if frame else text
    if kind == "missing-op" and (kernel := named_kernel(describe(error))):
        return FailureCause(kind, kernel), detail
    if live and frame and not _is_test_code(live, test_files):
        return FailureCause(kind, frame.function), detail
    if kind == "crash" and isinstance(error, AssertionError):
        # What a test asserts is its own, so only its parameters share a cause.
        return FailureCause("wrong-result", frame.function if frame else _IN_TESTS), detail
    return FailureCause(kind, _IN_TESTS, re.sub(r"\d+", "", text)), detail


def _summary_of(tests_by_cause: Mapping[FailureCause, Mapping[str, str]]) -> list[str]:
    """Return three lines for each cause, the commonest first. Each test comes with its detail."""
    lines = []
    for cause, tests in sorted(tests_by_cause.items(), key=lambda pair: (-len(pair[1]), pair[0])):
        example = min(tests)
        lines += [
            f"{len(tests):>5}  {cause.kind} in {cause.culprit}",
            f"       {tests[example]}",
            f"       {example}" + (f" and {len(tests) - 1} more" if len(tests) > 1 else ""),
        ]
    return lines


def _reason(feature: str) -> str:
    return f"the emulated MPS device cannot do {feature}"


class _Unsupported:
    """Skips the tests that ask for what the emulator cannot do, so that they neither pass nor fail."""

    def __init__(self, test_files: Collection[Path]) -> None:
        self._test_files = test_files
        self._phase: _Phase | None = None

    @contextmanager
    def during(self, phase: _Phase) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = None

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            for feature, owner, names in _COMPILERS:
                for name in filter(functools.partial(hasattr, owner), names):
                    patch.setattr(owner, name, self._compiler(feature, getattr(owner, name)))
            for holder, name in _DLPACK:
                patch.setattr(holder, name, self._exporter(getattr(holder, name)), raising=False)
            yield

    def reason_for(self, error: BaseException) -> str | None:
        """Return why an error is the emulator's own, if it is."""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for prefix, feature in _TRACERS.items():
                if str(frame.f_globals.get("__name__")).startswith(prefix):
                    return _reason(feature)
        kind = classify_error(error)
        if kind == Reason.NOT_EMULATED or _NEEDS_METAL.search(first_line(error)):
            return _reason(f"this: {first_line(error)}")
        raised_in = _project_frames(error)[:1]
        if kind == "crash" and any(source.tests_exact_type(frame) for _, source, frame in raised_in):
            return _reason("`type(x) is Tensor`: its tensors are a subclass")
        return None

    def _skip(self, feature: str) -> None:
        __tracebackhide__ = True  # The skip is reported at the caller's line.
        if self._phase:  # pytest can skip nothing while it loads a conftest.py or starts the session.
            pytest.skip(_reason(feature), allow_module_level=True)

    def _compiler(self, feature: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            importing = self._importing()
            if importing == "library" and feature == "TorchScript":
                return original(*args, **kwargs)  # Scripting is off, so its helpers run as Python.
            if self._phase == "test" and not importing:
                self._skip(feature)
            if not args:  # A decorator with options.
                return compile_ if original.__name__ == "compile" else original(**kwargs)
            if inspect.isclass(args[0]) or not callable(args[0]):
                return original(*args, **kwargs)
            return self._skipping_when_called(feature, args[0])

        return compile_

    def _skipping_when_called(self, feature: str, target: Callable[..., Any]) -> Callable[..., Any]:
        """What is compiled outside a test costs only the tests that use it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._importing() != "library":
                self._skip(feature)
            return target(*args, **kwargs)

        if isinstance(target, torch.nn.Module):
            return _Compiled(target, call)
        return functools.wraps(target)(call)

    def _exporter(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def export(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if isinstance(tensor, DeviceTensor):
                self._skip("DLPack")
            return original(tensor, *args, **kwargs)

        return export

    def _importing(self) -> Literal["library", "tests"] | None:
        """Return whose file is being imported, if one is."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            if code.co_name == "pytest_cmdline_main":  # What called pytest is no part of the run.
                break
            if code.co_name == "<module>" and not code.co_filename.startswith("<"):  # as a doctest's does
                return "tests" if _is_test_code(frame, self._test_files) else "library"
        return None


class _Compiled(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.forward = module, forward
