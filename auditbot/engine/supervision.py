"""Runs a job in a worker, and makes a measurement of whatever becomes of it."""

import signal
import time

from msgspec.structs import replace

from auditbot.engine.process import Death, Worker
from auditbot.protocol import messages
from auditbot.protocol.error_kinds import MAX_ERROR_CHARACTERS, classify_death, silent_gpu_fault
from auditbot.protocol.library_source import LibrarySource
from auditbot.records.cases import Shape
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.verdicts import Reason

# At a large shape, launches alone can make a device a hundred times slower than the CPU.
_PATIENCE_WHEN_SCALED = 10
_LOG_LINES = 12
_HANGS = "The call hangs"
# No fault in a kernel sends these. A person, a service manager or the system's memory guard does.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def run_job(
    worker: Worker,
    job: messages.Job,
    timeout_s: float,
    deadline: float = float("inf"),
    *,
    is_retry: bool = False,
) -> Measurement:
    """`deadline` is the end of the sweep's budget, on the monotonic clock."""
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        return messages.unknown(job, Reason.OUT_OF_TIME)
    reply = worker.ask(job, min(timeout_s, left_s))
    if isinstance(reply, Death):
        if reply.cause == "memory" and reply.had_leftovers:
            return run_job(worker, job, timeout_s, deadline)  # In a fresh process, with no leftovers.
        if reply.cause == "timeout" and left_s < timeout_s:
            return messages.unknown(job, Reason.OUT_OF_TIME)
        return _after_death(reply, worker, job, timeout_s)
    assert isinstance(reply, messages.Measured)
    measurement = _after_reply(reply, worker, job)
    if measurement.code == Reason.MACHINE and not is_retry:  # Another process may have upset the GPU.
        return run_job(worker, job, timeout_s, deadline, is_retry=True)
    return measurement


def _after_reply(reply: messages.Measured, worker: Worker, job: messages.Job) -> Measurement:
    measurement = reply.measurement
    trouble = silent_gpu_fault(worker.log)
    if trouble and isinstance(reason := classify_death(worker.log), Reason):
        measurement = messages.unknown(job, reason, trouble)  # Metal gives its reason on the next lines.
    if measurement.code in (Reason.MACHINE, Reason.OUT_OF_MEMORY):
        worker.stop()  # After such a fault, Metal may ignore all further work of the process.
        return measurement
    if not reply.device_is_healthy:
        trouble = trouble or "afterwards the device fails a calculation with a known answer"
    if not trouble:
        return measurement
    worker.stop()  # Nothing that this process computes can be trusted any more.
    if any(fault.kind == "crash" for fault in measurement.faults) or (
        measurement.outcome == "unknown" and not measurement.ran_to_its_end
    ):
        return measurement
    if isinstance(job, messages.TrySetting):  # It is unknown which of its variants did it.
        return messages.unknown(job, Reason.OTHER, trouble)
    return _failure(job, Fault(kind="crash", error=trouble, log=_excerpt(worker.log)))


def _after_death(death: Death, worker: Worker, job: messages.Job, timeout_s: float) -> Measurement:
    assert worker.ready
    kind = classify_death(worker.log)
    if death.cause == "memory":
        return messages.unknown(job, Reason.OUT_OF_MEMORY, "the worker outgrew its limit, and was killed")
    if death.cause == "exit" and -death.status in _FROM_OUTSIDE:
        return messages.unknown(job, Reason.KILLED, _exit_text(death.status))
    on_device = death.running is not None and death.running.device_type != "cpu"
    if death.cause == "exit":
        error = f"The process died: {_exit_text(death.status)}"
    elif on_device and death.seconds_in_last > _hang_ratio(job, worker) * death.seconds_on_cpu:
        error = _HANGS
    else:
        return messages.unknown(job, Reason.OVER_BUDGET, f"no result in {timeout_s:g} s")
    if isinstance(kind, Reason) or not on_device:
        return messages.unknown(job, kind if isinstance(kind, Reason) else Reason.FAILS_ON_CPU, error)
    source = LibrarySource(worker.ready.library_root, worker.config.for_library(worker.config.library).checks)
    frames = source.printed_frames(worker.log)[::-1]  # faulthandler prints the innermost first.
    kernel = death.running.kernel if death.running else None
    fault = Fault(
        kind="crash",
        error=error,
        aten_op=kernel,
        in_kernel=kernel is not None,
        fatal=True,
        case=death.trying.case if death.trying else None,
        minor=death.trying.minor if death.trying else None,
        frames=frames,
        culprit=source.innermost_culprit(frames),
        log=f"No result in {timeout_s:g} s." if death.cause == "timeout" else _excerpt(worker.log),
    )
    return _failure(job, fault)


def _hang_ratio(job: messages.Job, worker: Worker) -> float:
    is_scaled = isinstance(job, messages.CaseJob) and job.case.shape != Shape.BASE
    return worker.config.sweep.hang_ratio * (_PATIENCE_WHEN_SCALED if is_scaled else 1)


def _failure(job: messages.Job, fault: Fault) -> Measurement:
    # Only these have run the case on the CPU first.
    if not isinstance(job, messages.Probe | messages.TrySetting | messages.Replay):
        return messages.unknown(job, Reason.TIMED_OUT if fault.error == _HANGS else Reason.OTHER, fault.error)
    if isinstance(job, messages.CaseJob) and not job.case.trusted:
        return messages.unknown(job, Reason.UNTRUSTED_GUESS, fault.error)
    return replace(messages.answer_to(job), on_device=True).with_faults([fault])


def _exit_text(status: int) -> str:
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def _excerpt(log: str) -> str | None:
    """Return the end of stderr without the Python stack, which has local paths."""
    own = log.partition("\nStack (most recent call first)")[0].partition("\nCurrent thread ")[0]
    return "\n".join(own.strip().splitlines()[-_LOG_LINES:])[-MAX_ERROR_CHARACTERS:] or None
