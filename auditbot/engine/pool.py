"""Spreads jobs over workers. Every result goes into the journal, where --resume finds it again."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from auditbot.engine.call_cache import CallCache
from auditbot.engine.process import Worker, run_job
from auditbot.protocol import messages
from auditbot.protocol.isolation import worker_count
from auditbot.protocol.messages import FindCalls, Job
from auditbot.records.base import digest
from auditbot.records.measurements import Measurement
from auditbot.records.verdicts import TRANSIENT, Reason
from auditbot.runs.folder import JOURNAL, journal_line, read_journal, write_text, writing_to
from auditbot.terminal import Progress

T = TypeVar("T")
R = TypeVar("R")
Ask = Callable[[Job], Measurement]  # runs a job, or finds it in the journal

# An unused reserve is spent on more ops if it is at least this share of the budget, and this many seconds.
_WORTH_A_ROUND, _WORTH_A_ROUND_S = 0.05, 10
_LONG_STAGE = 30  # So many items need many fresh workers, which makes preloading pay.


def key_of(job: Job, *, confirms: bool) -> str:
    # A resumed run records again, and must keep the calls that its cases are numbered by.
    return digest((FindCalls(job.op) if isinstance(job, FindCalls) else job, confirms))


class Journal:
    """A run's measurements, with those that an earlier attempt finished. With no folder it is in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / JOURNAL if folder else None
        self._lock = threading.Lock()
        earlier = read_journal(folder) if folder and (folder / JOURNAL).exists() else []
        self._by_key = {entry.key: entry for entry in earlier if entry.code not in TRANSIENT}
        self.forget_what_ran_out_of_time()  # This also drops a last line that was cut off.

    def forget_what_ran_out_of_time(self) -> None:
        """Let those jobs be tried again."""
        self._by_key = {key: m for key, m in self._by_key.items() if m.code != Reason.OUT_OF_TIME}
        if self._path:
            write_text(self._path, "".join(map(journal_line, self._by_key.values())))

    def get(self, key: str) -> Measurement | None:
        return self._by_key.get(key)

    def add(self, measurement: Measurement) -> None:
        with self._lock:
            if self._path:
                with writing_to(self._path.parent), self._path.open("a", encoding="utf-8") as file:
                    file.write(journal_line(measurement))
            self._by_key[measurement.key] = measurement

    def measurements(self) -> list[Measurement]:
        """Return them in an order that does not depend on which worker was faster."""
        with self._lock:
            return sorted(self._by_key.values(), key=lambda entry: (entry.op, entry.key))


class _Aborted(Exception):
    """Ends a task whose pool was aborted."""


class Pool:
    def __init__(self, first: Worker, cache: CallCache) -> None:
        self._cache = cache
        others = (Worker(first.config, first.source) for _ in range(worker_count(first.config) - 1))
        self.workers = [first, *others]
        self.deadline = self._budget_ends = math.inf
        self._budget_s = 0.0  # as it was first set
        self.shows_progress = True
        self.at_once = len(self.workers)  # how many of them `run` uses
        self._timeout_s = first.config.sweep.timeout_s
        self.journal = Journal(None)
        self._busy: set[Worker] = set()  # with a job from `ask`
        self._a_worker_is_free = threading.Condition()
        self._of_this_task = threading.local()
        self._is_aborted = False
        self._can_fork = first.launcher.has_forked
        self.stage_seconds: dict[str, float] = {}

    def set_budget(self, started: float, budget_s: float | None) -> None:
        """`started` is when the budget began, on the monotonic clock."""
        self._budget_ends = started + (budget_s or math.inf)
        self._budget_s = self._budget_s or budget_s or 0
        # A job after the deadline is not run. The rest of the budget is a reserve for confirming.
        self.deadline = self._budget_ends - (budget_s or 0) * self.workers[0].config.sweep.confirm_share

    def share_what_is_left(self) -> bool:
        """If jobs were left out while the reserve was not needed, make it a new budget, and return True."""
        now = time.monotonic()
        was_cut = any(m.code == Reason.OUT_OF_TIME for m in self.journal.measurements())
        if not was_cut or self._budget_ends - now < max(_WORTH_A_ROUND * self._budget_s, _WORTH_A_ROUND_S):
            return False
        self.set_budget(now, self._budget_ends - now)
        self.journal.forget_what_ran_out_of_time()
        return True

    def run(
        self,
        title: str,
        items: Sequence[T],
        task: Callable[[T, Ask], R],
        *,
        confirms: bool = False,
        costs: Mapping[T, float] | None = None,
    ) -> list[R]:
        """Run a task for each item, side by side. If it `confirms`, each gets a fresh process.

        `costs` says how long each item may take beside the others, for the estimate of the time left.
        """
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._confirming if confirms else self.workers[: self.at_once]:
            if items:
                worker.use_for_timing(False)
            if len(items) >= _LONG_STAGE and not worker.preloads and self._can_fork:
                worker.preloads = True
                worker.stop()
            idle.put(worker)

        def run_one(item: T) -> R:
            worker = self._of_this_task.worker = idle.get()
            try:
                if confirms:
                    worker.stop()
                result = task(item, lambda job: self._ask(worker, job, confirms))
                self._count_as_done(progress, costs[item] if costs else 1)
                return result
            finally:
                idle.put(worker)

        with self._stage(title, len(items), sum(costs.values()) if costs else None) as progress:
            return self._in_threads(run_one, items)

    def confirm_now(self, jobs: Sequence[Job]) -> list[Measurement]:
        """From within a task of `run`, run jobs in a fresh process, unless that must wait for other tasks."""
        worker = self._of_this_task.worker
        if len(self._confirming) < self.at_once:
            return []
        if not all(self.journal.get(key_of(job, confirms=True)) for job in jobs):
            worker.stop()
        return [self._ask(worker, job, confirms=True, deadline=self._budget_ends) for job in jobs]

    @property
    def _confirming(self) -> list[Worker]:
        """Two processes on Apple's GPU can fail each other's work, which must not confirm a crash."""
        config = self.workers[0].config
        return self.workers[: self.at_once][: config.devices[config.device].max_workers or None]

    def ask(self, job: Job) -> Measurement:
        """Run one job past the journal, as soon as a worker is free. Any thread may call this."""
        workers = self.workers[: self.at_once]
        with self._a_worker_is_free:
            worker = self._a_worker_is_free.wait_for(lambda: [w for w in workers if w not in self._busy])[0]
            self._busy.add(worker)
        try:
            return run_job(worker, job, self._timeout_s, self.deadline)
        finally:
            with self._a_worker_is_free:
                self._busy.remove(worker)
                self._a_worker_is_free.notify()

    def run_alone(
        self, title: str, items: Sequence[T], task: Callable[[T, Ask], object], *, confirms: bool = False
    ) -> None:
        """Like `run`, but while a task runs no other process works or starts."""
        if not items:
            return
        for worker in self.workers:
            worker.use_for_timing()
        ready = [] if confirms else self.workers[:1]
        for worker in self.workers[len(ready) :]:
            worker.stop()

        def ask(job: Job) -> Measurement:
            is_due = time.monotonic() < self.deadline and not self.journal.get(key_of(job, confirms=confirms))
            if is_due and not ready:  # Fresh workers start side by side, and then wait for their turn.
                ready.extend(self.workers[: len(items) - done])
                self._in_threads(Worker.start, ready)
            return self._ask((ready or self.workers)[0], job, confirms)

        with self._stage(title, len(items)) as progress:
            for done, item in enumerate(items):  # noqa: B007 - `ask` reads it
                task(item, ask)
                if confirms and ready:
                    ready.pop(0).stop()
                self._count_as_done(progress)

    @contextmanager
    def using_the_reserve(self) -> Iterator[None]:
        """Let confirmation use the part of the budget that measuring leaves."""
        deadline, self.deadline = self.deadline, self._budget_ends
        yield
        self.deadline = deadline

    def _count_as_done(self, progress: Progress, cost: float = 1) -> None:
        if time.monotonic() < self.deadline:  # Later, its jobs were cut short or never ran.
            progress.advance(cost)

    @contextmanager
    def _stage(self, title: str, total: int, cost: float | None = None) -> Iterator[Progress]:
        started = time.monotonic()
        with Progress(title, total, cost, is_shown=self.shows_progress) as progress:
            yield progress
        self.stage_seconds[title] = round(self.stage_seconds.get(title, 0) + time.monotonic() - started, 1)

    def _in_threads(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                futures = [threads.submit(work, item) for item in items]
                for future in as_completed(futures):
                    future.result()  # Raise the first error at once.
                return [future.result() for future in futures]
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                self.abort()
                raise

    def abort(self) -> None:
        """End the running jobs, and refuse all later ones. Any thread may call this."""
        self._is_aborted = True
        self.deadline = -math.inf  # for tasks that run jobs on workers of their own
        for worker in self.workers:
            worker.kill()

    def _ask(self, worker: Worker, job: Job, confirms: bool, deadline: float | None = None) -> Measurement:
        deadline = deadline or self.deadline
        key = key_of(job, confirms=confirms)
        if finished := self.journal.get(key):
            return finished
        if self._is_aborted:
            raise _Aborted
        measurement = messages.unknown(job, Reason.OUT_OF_TIME)
        if time.monotonic() < deadline:
            measurement = self._cache.or_run(job, lambda: run_job(worker, job, self._timeout_s, deadline))
        if self._is_aborted:  # We killed its worker, which says nothing about the case.
            raise _Aborted
        measurement = replace(measurement, key=key, confirms=confirms)
        self.journal.add(measurement)
        return measurement

    def leave_out(self, job: Job, code: Reason, detail: str = "", *, same_as: str = "") -> Measurement:
        """Record a job as unknown, without running it."""
        key = key_of(job, confirms=False)
        if not (entry := self.journal.get(key)):
            self.journal.add(entry := replace(messages.unknown(job, code, detail), key=key, same_as=same_as))
        return entry

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
