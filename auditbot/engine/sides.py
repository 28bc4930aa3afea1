"""A side: some source and an interpreter, on which jobs run.

The installed library, a base commit, a step of a bisection and a patched copy are all sides.
"""

import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from msgspec.structs import replace

from auditbot.config import Config
from auditbot.engine.call_cache import CallCache
from auditbot.engine.pool import Pool
from auditbot.engine.process import INSTALLED, Source, Worker, run_job
from auditbot.engine.recording import Recorded, record_calls
from auditbot.errors import AuditError
from auditbot.protocol import messages
from auditbot.protocol.isolation import is_alone
from auditbot.records.cases import Op
from auditbot.records.causes import name_now
from auditbot.records.measurements import Measurement
from auditbot.terminal import note

R = TypeVar("R", bound=messages.Message)


class Side:
    """Its first worker starts at once, and proves that it imported the source. Use it in a `with`."""

    def __init__(self, config: Config, source: Source = INSTALLED) -> None:
        """Raise ImportFailed if the library's own code raises, and AuditError for any other obstacle."""
        self.worker = Worker(config, source)
        self.recorded = Recorded()
        self._pool: Pool | None = None
        try:
            self._settle_device()
            self.survey = self.ask_for(messages.Surveyed, messages.Survey())
            self.library_root = Path(self.worker.start().library_root)
        except BaseException:
            self.close()
            raise
        self.config, self.environment = self.worker.config, self.survey.environment
        self._cache = CallCache(self.config, self.environment, self.library_root)
        self.ops = {op.name: op for op in self.survey.ops}
        self._aliases = {op.name: op.aliases for op in self.survey.ops}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        (self._pool or self.worker).close()

    @property
    def pool(self) -> Pool:
        """Return its workers, one for each core. Their journal is in memory, unless the caller sets one."""
        self._pool = self._pool or Pool(self.worker, self._cache)
        return self._pool

    def run(self, job: messages.Job, deadline: float = math.inf) -> Measurement:
        """Run one job on the first worker, past the journal."""
        return self._cache.or_run(
            job, lambda: run_job(self.worker, job, self.config.sweep.timeout_s, deadline)
        )

    def record(self, ops: Iterable[Op]) -> None:
        """Take calls of these ops from the config's `calls_from`, in at most half of the time left."""
        now = time.monotonic()
        self.recorded = record_calls(
            self.config, ops, self.library_root, now + (self.pool.deadline - now) / 2
        )

    def finding_calls(self, op: Op) -> messages.FindCalls:
        return messages.FindCalls(op, tuple(self.recorded.drafts.get(op.name, ())))

    def op_now(self, name: str) -> Op | None:
        """Return an op of another side, under the name that it has here."""
        return self.ops.get(name_now(name, self._aliases) or "")

    def ask_for(self, reply_type: type[R], request: messages.Request) -> R:
        config = self.worker.config
        reply = self.worker.ask(request, config.workers.start_timeout_s)
        if not isinstance(reply, reply_type):
            raise AuditError(
                f"A worker died while it examined {config.library} and the device; it printed: "
                f"{self.worker.last_line}. Check that each module of the library can be imported."
            )
        return reply

    def warnings(self) -> Iterator[str]:
        """Say when the copy of the library in use may not be the one that the user means to measure."""
        root = self.library_root
        for part in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
            if not Path(part).exists():
                yield f"{part} is on PYTHONPATH, but does not exist. The copy in use is {root}."
        for place in (Path(), Path("src")):
            package = place / root.name
            if (package / "__init__.py").is_file() and package.resolve() != root.resolve():
                remedy = f"For that one, set PYTHONPATH={place}"
                yield f"The copy in use is {root}, not the checkout here. {remedy}"

    def _settle_device(self) -> None:
        """Put the device that `auto` chose into the config, so that every later worker takes it."""
        worker = self.worker
        ready = worker.start()
        chosen = ready.device
        if worker.config.device != chosen:
            for name, problem in ready.passed_over.items():
                note(f"Passed over {name}: {problem}")
            worker.config = replace(worker.config, device=chosen)
            if worker.config.devices[chosen].variables or is_alone(worker.config):
                worker.close()  # The next worker starts with the device's variables, and its threads.
            worker.limit_memory()
