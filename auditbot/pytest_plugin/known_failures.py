"""The file of tests that are expected to fail on the emulator."""

import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from auditbot.errors import InputError
from auditbot.reading import read_text
from auditbot.records.base import MB
from auditbot.runs.folder import replace_file

Names = tuple[str, ...]  # the spellings of one test's id; the first is the one to write

_MAX_BYTES = 64 * MB
_HEADING = "# Tests that are expected to fail under `pytest --emulate-mps`."
_CANNOT_WRITE = "Cannot write {}. Check that its folder exists, is writable and has room."
_ENTRY = re.compile(
    r"""(?!FAILED\ |ERROR\ |-\ )  # pasted from pytest's summary, or from a list
    (?P<test>[^:"'{\x00-\x1f]+ :: [^\[\x00-\x1f]+? (\[.*?\](@\S+)?)?)  # file::name[parameters]@xdist_group
    (\s+\#.*)?""",
    re.VERBOSE,
)


class KnownFailures:
    """It has one id a line, and comments after #."""

    def __init__(self, path: Path, *, updating: bool) -> None:
        self._path, self.updating = path, updating
        exists = os.path.lexists(path)
        if not exists and not updating:
            raise InputError(f"{path} does not exist. Check the path, or add --update-known-failures.")
        if updating and not os.access(path.parent, os.W_OK):
            raise InputError(_CANNOT_WRITE.format(path))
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
            new = sorted(_line_for(names[0]) for names in failed if not self.holds(names))
            self._write([line for line, test in self._lines if test not in mended] + new)
            listed = len(self._tests - mended) + len(new)
            lines.append(f"Added {len(new)} and removed {len(mended)}, so it now lists {listed}.")
        elif mended:
            lines.append("Remove those with --update-known-failures.")
        return lines

    def _test_on(self, line: str, number: int) -> str | None:
        if not line or line.startswith("#"):
            return None
        if test := _test_in(line):
            return test
        raise InputError(
            f"{self._path}, line {number}: {line[:80]!r} is not a test's id, such as "
            "tests/test_a.py::test_b[mps]. Correct it, or delete the file and add --update-known-failures."
        )

    def _write(self, lines: list[str]) -> None:
        try:
            replace_file(self._path.resolve(), "".join(f"{line}\n" for line in lines))
        except InputError:
            raise InputError(_CANNOT_WRITE.format(self._path)) from None


def _test_in(line: str) -> str | None:
    """Return the id on a line, without its comment. An id may stand in quotes, as a string of JSON."""
    if line.startswith('"'):
        with suppress(ValueError):
            test, end = json.JSONDecoder().raw_decode(line)
            return str(test) if re.fullmatch(r"(\s+#.*)?", line[end:]) else None
    if not (entry := _ENTRY.fullmatch(line)):
        return None
    comment = line.removeprefix(entry["test"])
    closes_the_id = comment.endswith("]") and comment.count("]") > comment.count("[") and "[" in entry["test"]
    return line if closes_the_id else entry["test"]


def _line_for(test: str) -> str:
    is_plain = test.isprintable() and "#" not in test and _test_in(test.strip()) == test
    return test if is_plain else json.dumps(test)
