"""Progress: a bar on a terminal, plain lines in a log."""

import sys
import threading
import time

from rich import progress as bars

from auditbot.terminal import console, note

_LINE_EVERY_S = 30


class Progress:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._lock = threading.Lock()
        self._started = self._last_line = time.monotonic()
        self._bar = bars.Progress(
            bars.TextColumn(title, markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            console=console(stderr=True),
            refresh_per_second=2,
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(title, total=total)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def advance(self) -> None:
        with self._lock:
            self._done += 1
            self._bar.advance(self._task)
            if self._bar.disable and time.monotonic() - self._last_line > _LINE_EVERY_S:
                self._print_line()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._total:
            self._print_line()

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        note(f"{self._title}: {self._done}/{self._total} in {self._last_line - self._started:.0f} s")
