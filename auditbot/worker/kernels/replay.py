"""A worker's side of replay: one recorded call, on the CPU and then on the device."""

import functools
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.protocol import error_kinds
from auditbot.protocol.messages import Replay, Running, TimeCall, WriteCall, answer_to, unknown
from auditbot.protocol.recording import VALUES
from auditbot.records.cases import Case
from auditbot.records.kinds import KINDS
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.replays import Stored
from auditbot.records.verdicts import Reason
from auditbot.worker import aten
from auditbot.worker.bench import CPU, Bench, Prepared, Refused
from auditbot.worker.judge.kernels import KernelRun, judge_kernel
from auditbot.worker.judge.numbers import explain
from auditbot.worker.kernels.script import argument_sources, constant, script_of
from auditbot.worker.measure.timing import time_case
from auditbot.worker.tensors import map_tensors


def replay_job(job: Replay | TimeCall | WriteCall, bench: Bench) -> Measurement:
    bench.announce(Running(CPU, None))
    read = functools.partial(read_storage, Path(job.folder))
    if isinstance(job, WriteCall):
        return replace(answer_to(job), case=script_of([*job.before, job.call], read))
    if isinstance(job, TimeCall):
        return replace(answer_to(job), timing=time_case(script_of([job.call], read), bench))
    values: list[Tensor] = []

    def by_reference(tensor: Tensor) -> str:
        """Writing megabytes out as text, only to parse them again, would be most of a replay's time."""
        values.append(tensor)
        return f"values[{len(values) - 1}].clone(memory_format=torch.contiguous_format)"

    return _replay(job, job.script or script_of([job.call], read, by_reference), values, bench)


def read_storage(folder: Path, stored: Stored) -> Tensor:
    dtype = constant(stored.dtype)
    size = stored.layout.storage_size * dtype.itemsize
    with (folder / f"{stored.file}{VALUES}").open("rb") as file:
        file.seek(stored.position)
        data = bytearray(file.read(size))
    if len(data) < size:
        raise Refused("its recorded values are cut short")
    return torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)


def _replay(job: Replay, case: Case, values: list[Tensor], bench: Bench) -> Measurement:
    def run(device_type: str) -> KernelRun:
        with bench.on(device_type):
            prepared = Prepared(case, device_type, 0, values=values)
            operands = [prepared.variables[f"x{index}"] for index in range(len(job.call.operands))]
            return KernelRun(*map_tensors((prepared.invoke(), operands), Tensor.cpu))

    try:
        cpu = run(CPU)
    except Exception as error:
        return unknown(job, Reason.FAILS_ON_CPU, error_kinds.first_line(error))
    ran = replace(answer_to(job), on_device=True)
    with bench.catching_fallbacks() as fallbacks:
        try:
            device = run(bench.device.type)
        except Exception as error:
            return _after_error(job, ran, error)
    faults = [
        Fault(kind="missing-op", error=warning, aten_op=error_kinds.named_kernel(warning), fallback=True)
        for warning in fallbacks.values()
    ]
    bench.announce(Running(CPU, None))
    untouched = Prepared(case, CPU, 0, values=values).variables
    arguments = {name: eval(source, untouched) for name, source in argument_sources(job.call).items()}
    verdict = judge_kernel(aten.resolve(job.call), arguments, cpu, device, bench.config.values)
    if verdict.wrong:
        faults.append(Fault(kind="wrong-result", error=explain(verdict.wrong), difference=verdict.wrong))
    return ran.with_faults(faults, verdict.unknown)


def _after_error(job: Replay, ran: Measurement, error: Exception) -> Measurement:
    text = error_kinds.describe(error)
    kind = error_kinds.classify(text)
    if isinstance(kind, Reason):
        return unknown(job, kind, error_kinds.first_line(error))
    # The suite ran on the CPU, so the library may place or cast this call otherwise on a device.
    if not KINDS[kind].may_be_a_kernels:
        return unknown(job, Reason.OTHER, f"{kind}: {error_kinds.first_line(error)}")
    named = error_kinds.named_kernel(text) if kind == "missing-op" else None
    return ran.with_faults([Fault(kind=kind, error=text, aten_op=named)])
