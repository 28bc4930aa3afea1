"""The terminal: results, notes and progress. Text from a library, an error or an issue stays text on it."""

import io
import re
import sys
import threading
import time

from rich import progress as bars
from rich.console import Console

# Control characters, and those that reorder text; a tab and a line feed are harmless.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# What a GitHub runner would take for a command in a job's log.
_RUNNER_COMMAND = re.compile(r"^([ \t]*:)(:)|(#)(#\[)", re.MULTILINE)
_LINE_EVERY_S = 30
# So much must be done before the time left is estimated. One item may cost a thousand times another.
_TELLING_SHARE_BY_COST, _TELLING_SHARE_BY_COUNT = 0.05, 0.4


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # An ASCII log must not fail on × or µ.
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(text: str) -> str:
    text = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return _RUNNER_COMMAND.sub(lambda found: " ".join(filter(None, found.groups())), text)


def say(text: str) -> None:
    """Print a result."""
    console().print(plain(text))


def note(text: str) -> None:
    """Print progress or a warning, apart from the results."""
    console(stderr=True).print(plain(text))


class Progress:
    def __init__(self, title: str, total: int, cost: float | None = None, *, is_shown: bool = True) -> None:
        """`cost` is that of all items together, if it is known what each will cost."""
        self._title, self._total, self._done, self._is_shown = title, total, 0, is_shown
        self._cost, self._cost_done = cost or total, 0.0
        self._telling_share = _TELLING_SHARE_BY_COST if cost else _TELLING_SHARE_BY_COUNT
        self._lock = threading.Lock()
        self._started, self._has_ended = time.monotonic(), threading.Event()
        self._bar = bars.Progress(
            bars.TextColumn(title, markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=console(stderr=True),
            refresh_per_second=2,
            transient=True,
            disable=not (is_shown and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        else:
            threading.Thread(target=self._print_now_and_then, daemon=True).start()
        return self

    def _print_now_and_then(self) -> None:
        """A log has no bar. It gets lines, also while one slow case keeps the count from moving."""
        while not self._has_ended.wait(_LINE_EVERY_S):
            self._print_line()

    def advance(self, cost: float = 1) -> None:
        with self._lock:
            self._done += 1
            self._cost_done += cost
            self._bar.update(self._task, advance=1, description=self._time_left())

    def _time_left(self) -> str:
        share = self._cost_done / (self._cost or 1)
        if share < self._telling_share or self._done >= self._total:
            return ""
        minutes = (time.monotonic() - self._started) * (1 - share) / share / 60
        return f"about {round(minutes)} min left" if minutes >= 1 else "under a minute left"

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if not self._bar.disable:
            self._bar.stop()
        if self._total:
            self._print_line()

    def _print_line(self) -> None:
        if self._is_shown:
            done = f"{self._title}: {self._done}/{self._total} in {time.monotonic() - self._started:.0f} s"
            note(", ".join(filter(None, (done, self._time_left()))))
