"""What the parent asks a worker before any case: about the device, the library and the machine."""

from typing import TypeVar

from msgspec.structs import replace

from auditbot.errors import AuditError
from auditbot.terminal import note
from auditbot.workers import messages
from auditbot.workers.process import Worker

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
            worker.close()  # It started without them.
    return ask_for(messages.Surveyed, worker, messages.Survey())


def ask_for(reply_type: type[R], worker: Worker, request: messages.Request) -> R:
    reply = worker.ask(request, worker.config.workers.start_timeout_s)
    if not isinstance(reply, reply_type):
        raise AuditError(
            f"A worker died while it examined {worker.config.library} and the device; it printed: "
            f"{worker.last_words}. Check that each module of the library can be imported."
        )
    return reply
