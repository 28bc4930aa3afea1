"""What a bisection moves along: the library's commits, or torch's versions."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from auditbot.records.bisections import Bisection


class Line(Protocol):
    over: Literal["commits", "torch"]
    steps: list[str]  # oldest first, with both ends
    library_folder: Path | None  # on the search path at every step

    def label(self, step: str) -> str:
        """Return a step's name for people."""

    def opened(self, step: str) -> AbstractContextManager[Path | None]:
        """Give what goes first on a worker's search path. Raise AuditError if the step cannot be had."""

    def inside(self, last_old: str, first_new: str) -> list[str]:
        """Return finer steps that lie between two neighbours, or nothing."""

    def described(self, bisection: Bisection) -> Bisection:
        """Add what else is known of the answer."""
