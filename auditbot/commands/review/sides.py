"""Runs the same cases on both sides of a change."""

import re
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
from auditbot.engine.pool.process import Worker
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
        _check_modules(*surveys)
        skip, sides = config.for_library(config.library).skip, []
        for worker, survey in zip(workers, surveys, strict=True):
            pool = stack.enter_context(closing(Pool(worker, Journal(None))))
            pool.at_once = max(1, len(pool.workers) // 2)
            sides.append(
                Side((op for op in survey.ops if not any(map(op.matches, skip))), survey.environment, pool)
            )
        yield sides[0], sides[1]


def _survey(worker: Worker, name: str) -> Surveyed:
    try:
        return survey_with(worker)
    except InputError as error:
        if not (
            cause := re.match(r"Cannot import the library \S+ (.*)\. Check the name", str(error), re.DOTALL)
        ):
            raise
        raise InputError(
            f"{worker.config.library} cannot be imported {name}: {cause[1]}. "
            "Mend that, install what it needs, or choose another base."
        ) from None


def _check_modules(old: Surveyed, new: Surveyed) -> None:
    for module, error in new.broken_modules.items():
        if module not in old.broken_modules:
            raise InputError(
                f"{module} cannot be imported in this checkout: {error}. Mend that, or install what it needs."
            )
        note(f"Note: {module} cannot be imported on either side, so its ops are left out: {error}")


def former_names(old: Side, new: Side) -> dict[str, list[str]]:
    """Return for each added op the vanished ones that it may be, since ops are renamed and moved."""

    def marks(op: Op) -> set[str]:
        return {
            op.name,
            *op.aliases,
            op.definition,
            op.name.rpartition(".")[2],
            op.location.partition(":")[0],
        }

    vanished = [op for name, op in old.ops.items() if name not in new.ops]
    added = (op for name, op in new.ops.items() if name not in old.ops)
    return {op.name: [other.name for other in vanished if marks(op) & marks(other)] for op in added}


def measure_both(old: Side, new: Side, names: Sequence[str]) -> list[str]:
    """Take the ops in order while the budget lasts, and return those that were begun.

    An op counts only once both sides have run it, so they keep in step, a few ops at a time.
    """
    formers = former_names(old, new)
    done, size = 0, _OPS_A_WORKER * new.pool.at_once
    with Progress("Comparing ops", len(names)) as progress:
        while (batch := names[done : done + size]) and time.monotonic() < new.pool.deadline:
            with_formers = (each for name in batch for each in (name, *formers.get(name, ())))
            _measure_batch(old, new, list(dict.fromkeys(with_formers)))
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
