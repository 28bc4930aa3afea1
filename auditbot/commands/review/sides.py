"""Runs the same cases on both sides of a change."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from auditbot.commands.checkouts import for_workers
from auditbot.config import Config
from auditbot.engine.pool.journal import Journal
from auditbot.engine.pool.pool import Pool
from auditbot.engine.pool.process import ImportFailed, Worker
from auditbot.engine.running import survey_with
from auditbot.engine.sweep.stages import SweepStages
from auditbot.errors import AuditError, InputError
from auditbot.protocol.messages import FindCalls, Surveyed
from auditbot.records.cases import Op
from auditbot.records.measurements import Measurement
from auditbot.records.runs import Environment
from auditbot.terminal import Progress, note

_OPS_A_WORKER = 4  # in one batch
_NAMES = ("at the base", "in this checkout")

T = TypeVar("T")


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


@contextmanager
def opened_sides(old: Path, new: Path, config: Config) -> Iterator[tuple[Side, Side]]:
    """Each path holds a copy of the library."""
    with for_workers(), ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(config, place))) for place in (old, new)]
        with ThreadPoolExecutor() as threads:
            surveys = list(threads.map(_survey, workers, _NAMES))
        if len({survey.environment.device for survey in surveys}) > 1:
            raise AuditError("The two sides chose different devices. Name one with --device.")
        skip, sides = config.for_library(config.library).skip, []
        for name, worker, survey in zip(_NAMES, workers, surveys, strict=True):
            for module, error in survey.broken_modules.items():
                note(f"Note: {module} cannot be imported {name}, so its ops are left out: {error}")
            pool = stack.enter_context(closing(Pool(worker, Journal(None))))
            pool.at_once = max(1, len(pool.workers) // 2)
            sides.append(
                Side((op for op in survey.ops if not any(map(op.matches, skip))), survey.environment, pool)
            )
        yield sides[0], sides[1]


def _survey(worker: Worker, name: str) -> Surveyed:
    try:
        return survey_with(worker)
    except ImportFailed as failure:
        raise InputError(
            f"{worker.config.library} cannot be imported {name}: {failure.how.fault.error}. Mend that, "
            "or use a torch and a base with which both sides import."
        ) from None


def measure_both(old: Side, new: Side, names: Sequence[str]) -> list[str]:
    """Take the ops in order while the budget lasts, and return those that were begun.

    An op counts only once both sides have run it, so they keep in step, a few ops at a time.
    """
    done, size = 0, _OPS_A_WORKER * new.pool.at_once
    with Progress("Comparing ops", len(names)) as progress:
        while (batch := names[done : done + size]) and time.monotonic() < new.pool.deadline:
            _measure_batch(old, new, batch)
            done += len(batch)
            for _ in batch:
                progress.advance()
    return list(names[:done])


def _on_both(old: Side, new: Side, work: Callable[[Side], T]) -> list[T]:
    """Work on both sides at once, unless the device allows only one worker."""
    with ThreadPoolExecutor(min(2, len(new.pool.workers))) as threads:
        try:
            return list(threads.map(work, (old, new)))
        except BaseException:
            old.pool.abort()
            new.pool.abort()
            raise


def _measure_batch(old: Side, new: Side, names: Sequence[str]) -> None:
    """Give both sides the calls of either, in one order. An edited docstring then changes no result."""
    there, here = _on_both(old, new, lambda side: side.find_calls(names))
    for name in here.keys() & there.keys():
        offered = {call.identity(name).source for call in here[name].calls}
        calls = (*here[name].calls, *(c for c in there[name].calls if c.identity(name).source not in offered))
        for side, found in ((new, here[name]), (old, there[name])):
            side.pool.journal.add(replace(found, calls=calls))
    _on_both(old, new, lambda side: side.stages(names).measure())
