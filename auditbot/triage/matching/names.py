"""One name in its many spellings."""

import re
from collections.abc import Iterable
from functools import cached_property

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def key_of(name: str) -> str:
    """Return what `max_pool2d`, `MaxPool2d` and "max pool 2d" have in common."""
    return "".join(words_in(name))


class Spellings:
    """Some names, found in a text in any letter case and with any separator between their words."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(dict.fromkeys(name for name in names if key_of(name)))
        self.keys = {key_of(name) for name in self.names}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.names, key=len, reverse=True)
        choices = "|".join("[ _.-]?".join(words_in(name)) for name in longest_first) or "(?!)"
        return re.compile(rf"(?<!\w)_{{0,2}}({choices})(?:_out)?(?:_mps|_cuda)?_{{0,2}}(?!\w)", re.IGNORECASE)
