"""Groups failed tests as findings are grouped: by the kind of error, and the function or kernel to blame."""

import functools
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from auditbot.config import load_config
from auditbot.protocol.error_kinds import classify_error, describe, first_line, named_kernel
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.base import Frame

_TOOLS = {"torch", "numpy", "auditbot", "pytest", "_pytest", "pluggy", *sys.stdlib_module_names}
_IN_TESTS = "the tests' own code"


class FailureCause(NamedTuple):
    kind: str
    culprit: str
    error: str = ""  # Without its numbers. It tells apart the causes that have no function to blame.


def is_test_code(frame: FrameType, test_files: Collection[Path]) -> bool:
    path = Path(frame.f_code.co_filename)
    return path in test_files or path.name == "conftest.py"


@functools.cache
def _checks() -> tuple[str, ...]:
    """Return the names of functions that only check their arguments, and so are never to blame."""
    return tuple(name for library in load_config().libraries.values() for name in library.checks)


def project_frames(error: BaseException) -> list[tuple[FrameType, LibrarySource, Frame]]:
    """Return the frames of the tests and the libraries that they call, innermost first."""
    frames = []
    for live, line in traceback.walk_tb(error.__traceback__):
        module, path = str(live.f_globals.get("__name__")), Path(live.f_code.co_filename)
        if module.partition(".")[0] not in _TOOLS and path.is_file():
            depth = module.count(".") + (path.stem == "__init__")
            source = LibrarySource(str([path, *path.parents][: depth + 1][-1]), _checks())
            frames.append((live, source, source.frame_of(live.f_code, line)))
    return frames[::-1]


def cause_of(error: BaseException, test_files: Collection[Path]) -> tuple[FailureCause, str]:
    """Return the cause, and a line that gives its place and its error."""
    kind, text = str(classify_error(error)), first_line(error)
    frames = project_frames(error)
    live, _, frame = next(
        (step for step in frames if not step[1].is_check(step[2].function)), (None, None, None)
    )
    detail = f"{frame.file}:{frame.line}: {text}" if frame else text
    if kind == "missing-op" and (kernel := named_kernel(describe(error))):
        return FailureCause(kind, kernel), detail
    if live and frame and not is_test_code(live, test_files):
        return FailureCause(kind, frame.function), detail
    if kind == "crash" and isinstance(error, AssertionError):
        # What a test asserts is its own, so only its parameters share a cause.
        return FailureCause("wrong-result", frame.function if frame else _IN_TESTS), detail
    return FailureCause(kind, _IN_TESTS, re.sub(r"\d+", "", text)), detail


def summary_of(tests_by_cause: Mapping[FailureCause, Mapping[str, str]]) -> list[str]:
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
