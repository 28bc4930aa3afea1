"""The two ends of a bisection, as they were given."""

import sys
from dataclasses import dataclass
from pathlib import Path

from auditbot.errors import InputError


@dataclass(frozen=True)
class Ends:
    old: str
    new: str
    checkout: Path = Path()  # of the library
    # It runs the workers, so it has torch and what the library needs. Its version is this Python's.
    python: Path = Path(sys.executable)


class CommitEnds(Ends):
    """Two git refs of the checkout."""


class TorchEnds(Ends):
    """Two releases or nightlies. Where `checkout` holds no library, the one that `python` imports is used."""


def ends_from(old: str | None, new: str | None, old_torch: str | None, new_torch: str | None) -> Ends:
    match old, new, old_torch, new_torch:
        case str(), str(), None, None:
            return CommitEnds(old, new)
        case None, None, str(), str():
            return TorchEnds(old_torch, new_torch)
    both_kinds = (old, new) != (None, None) and (old_torch, new_torch) != (None, None)
    problem = "Only one thing can change at a time." if both_kinds else "A bisection needs two ends."
    raise InputError(f"{problem} Give either --old and --new, or --old-torch and --new-torch.")
