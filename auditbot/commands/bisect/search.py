"""Narrows a line of steps down to the first that is like the new end."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal

Side = Literal["old", "new"]

# With this many skipped steps in the range, those between them are not tried. Only its edges are found.
MANY_SKIPPED = 8


class OutOfTime(Exception):
    """The deadline came before a step had an outcome."""


def narrowed(steps: Sequence[str], side_of: Callable[[str, int], Side | None]) -> list[str]:
    """Return the steps from the last old one to the first new one. Those between are unknown.

    `side_of` gets a step, and how many are left to try. It returns None to skip it.
    """
    left, skipped = list(steps), set[str]()
    while True:
        # Broken steps come in runs, so the middle of the longest untried stretch is the best try.
        stretches = [list(run) for skip, run in groupby(left[1:-1], skipped.__contains__) if not skip]
        if len(skipped.intersection(left)) >= MANY_SKIPPED:
            stretches = [run for run in stretches if run[0] == left[1] or run[-1] == left[-2]]
        if not stretches:
            return left
        longest = max(stretches, key=len)
        step = longest[len(longest) // 2]
        try:
            side = side_of(step, sum(map(len, stretches)))
        except OutOfTime:
            return left
        if side is None:
            skipped.add(step)
        else:
            left = left[left.index(step) :] if side == "old" else left[: left.index(step) + 1]
