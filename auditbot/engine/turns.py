"""The order in which sweeps take the ops when a budget is too short for all of them.

Each op has a turn to be checked and, on a real GPU, a later one to be timed. A sweep works through one
queue of turns, and the next sweep starts with those that it did not reach.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from auditbot.records.base import Record
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import Reason

# An op is checked again before it is timed, so a long row of them could use up the budget untimed.
_OPS_A_PART = 50


class Turn(Record, array_like=True):
    op: str
    is_timed: bool


def in_turn(ops: Collection[str], earlier: Sequence[Turn], *, is_timed: bool) -> list[Turn]:
    """Return this sweep's queue. New ops come first."""
    places = {turn: place for place, turn in enumerate(earlier)}
    turns = (Turn(op, timed) for timed in (False, True)[: 1 + is_timed] for op in ops)
    return sorted(turns, key=lambda turn: places.get(turn, len(places) if turn.is_timed else -1))


def rounds(queue: Sequence[Turn], *, in_parts: bool) -> Iterator[tuple[list[str], bool]]:
    """Yield the ops that run together, and whether they are timed too."""
    for is_timed, turns in itertools.groupby(queue, lambda turn: turn.is_timed):
        ops = [turn.op for turn in turns]
        size = _OPS_A_PART if is_timed and in_parts else len(ops)
        yield from ((ops[start : start + size], is_timed) for start in range(0, len(ops), size))


def unfinished(measurements: Iterable[Measurement]) -> set[Turn]:
    """Return the turns that the budget cut short or never reached. A patch is not waited for."""
    cut = [m for m in measurements if m.code == Reason.OUT_OF_TIME and m.step not in ("propose", "verify")]
    unchecked = {Turn(m.op, is_timed=False) for m in cut if m.step not in ("time", "attribute")}
    return unchecked | {Turn(m.op, is_timed=True) for m in cut}


def next_queue(queue: Sequence[Turn], measurements: Sequence[Measurement]) -> tuple[Turn, ...]:
    """An op that came first and was still cut short goes to the back, so that it cannot block the others."""
    left, begun = unfinished(measurements), {m.op for m in measurements if m.code != Reason.OUT_OF_TIME}
    too_slow = {turn for turn in itertools.takewhile(left.__contains__, queue) if turn.op in begun}
    return tuple(sorted(queue, key=lambda turn: turn not in left or turn in too_slow)) if left else ()
