"""What the parent asks a worker before any case: about the device, the library and the machine."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from auditbot.engine.pool.process import Worker
from auditbot.errors import AuditError
from auditbot.protocol import messages
from auditbot.terminal import note

R = TypeVar("R", bound=messages.Message)


def survey_with(worker: Worker) -> messages.Surveyed:
    """Settle the worker's device, then describe the environment and list the public ops."""
    chosen = worker.start().device
    if worker.config.device != chosen:
        for line in worker.log.splitlines():
            if line.startswith(messages.PASSED_OVER):
                note(line)
        worker.config = replace(worker.config, device=chosen)
        if worker.config.devices[chosen].variables:
            worker.close()  # The next worker starts with the device's variables.
    return ask_for(messages.Surveyed, worker, messages.Survey())


def warnings_about_the_copy(worker: Worker) -> Iterator[str]:
    """Say when the copy of the library in use may not be the one that the user means to measure."""
    root = Path(worker.start().library_root)
    for part in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        if not Path(part).exists():
            yield f"{part} is on PYTHONPATH, but does not exist. The copy in use is {root}."
    for place in (Path(), Path("src")):
        if (place / root.name / "__init__.py").is_file() and (place / root.name).resolve() != root.resolve():
            yield f"The copy in use is {root}, not the checkout here. For that one, set PYTHONPATH={place}"


def ask_for(reply_type: type[R], worker: Worker, request: messages.Request) -> R:
    reply = worker.ask(request, worker.config.workers.start_timeout_s)
    if not isinstance(reply, reply_type):
        raise AuditError(
            f"A worker died while it examined {worker.config.library} and the device; it printed: "
            f"{worker.last_line}. Check that each module of the library can be imported."
        )
    return reply
