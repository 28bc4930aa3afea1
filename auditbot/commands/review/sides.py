"""Runs the same cases on both sides of a change."""

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from auditbot.engine.pool.pool import Pool
from auditbot.engine.sweep.stages import SweepStages
from auditbot.protocol.messages import FindCalls
from auditbot.records.cases import Op
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment
from auditbot.terminal import Progress

_FIRST_BATCH, _LARGEST_BATCH = 4, 48  # ops


class Side:
    """One copy of the library, with its workers."""

    def __init__(self, ops: Iterable[Op], environment: Environment, pool: Pool) -> None:
        self.ops, self.environment, self.pool = {op.name: op for op in ops}, environment, pool

    def stages(self, names: Iterable[str]) -> SweepStages:
        ops = [self.ops[name] for name in names if name in self.ops]
        return SweepStages(ops, self.environment, self.pool, self.pool.workers[0].config)

    def find_calls(self, names: Iterable[str]) -> dict[str, Measurement]:
        found: dict[str, Measurement] = {}
        ops = [self.ops[name] for name in names if name in self.ops]
        self.pool.run("Finding calls", ops, lambda op, ask: found.update({op.name: ask(FindCalls(op))}))
        return found


def measure_both(old: Side, new: Side, names: Sequence[str]) -> list[str]:
    """Take the ops in order while the budget lasts, and return those that were begun.

    An op counts only once both sides have run it, so they take turns, in batches that fit the time left.
    """
    started, done, size = time.monotonic(), 0, _FIRST_BATCH
    with Progress("Comparing ops", len(names)) as progress:
        while (batch := names[done : done + size]) and time.monotonic() < new.pool.deadline:
            _share_calls(old, new, batch)
            for side in (old, new):
                side.stages(batch).measure()
            done, now = done + len(batch), time.monotonic()
            fitting = (new.pool.deadline - now) / (now - started) * done
            size = int(max(1, min(fitting / 2, _LARGEST_BATCH)))
            for _ in batch:
                progress.advance()
    return list(names[:done])


def _share_calls(old: Side, new: Side, names: Sequence[str]) -> None:
    """Give both sides the calls of either, in one order. An edited docstring then changes no result."""
    here, there = new.find_calls(names), old.find_calls(names)
    for name in here.keys() & there.keys():
        offered = {call.identity(name).source for call in here[name].calls}
        calls = (*here[name].calls, *(c for c in there[name].calls if c.identity(name).source not in offered))
        for side, found in ((new, here[name]), (old, there[name])):
            side.pool.journal.add(replace(found, calls=calls))
