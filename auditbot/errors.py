"""The errors that a user sees. Each message names the cause and the way forward."""

from collections.abc import Iterable
from difflib import get_close_matches


class AuditError(Exception):
    """The audit could not be done: no device, nothing ran, or GitHub failed."""

    exit_status = 3


class InputError(AuditError):
    """Bad usage, config or input."""

    exit_status = 2


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence with the nearest choices, led by a space, or nothing if none is near."""
    by_folded = {choice.lower(): choice for choice in choices}
    nearest = [by_folded[match] for match in get_close_matches(word.lower(), by_folded, cutoff=cutoff)]
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""
