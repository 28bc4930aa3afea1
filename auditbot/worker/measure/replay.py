"""A worker's side of replay: one recorded call, on the CPU and then on the device."""

from pathlib import Path

from msgspec.structs import replace

from auditbot.protocol import error_kinds
from auditbot.protocol.messages import Replay, TimeCall, WriteCall, unknown
from auditbot.records.cases import Case
from auditbot.records.measurements import Fault, Measurement
from auditbot.records.reasons import Reason
from auditbot.worker.core.bench import CPU, Bench, Prepared
from auditbot.worker.core.tensors import map_tensors
from auditbot.worker.judge.compare import explain
from auditbot.worker.judge.judging import KernelRun, run_on_cpu, wrong_output
from auditbot.worker.judge.values import NotComparable
from auditbot.worker.kernels import ops
from auditbot.worker.kernels.operands import Operands
from auditbot.worker.kernels.script import as_case
from auditbot.worker.measure.timing import time_case


def answer(job: Replay | TimeCall | WriteCall, bench: Bench) -> Measurement:
    if isinstance(job, Replay):
        return _replay(job, bench)
    done = Measurement(op=job.call.kernel, step="replay", outcome="pass", replayed=job.replayed)
    if isinstance(job, WriteCall):
        return replace(done, case=as_case(job.call, job.before, Path(job.folder)))
    return replace(done, timing=time_case(as_case(job.call, (), Path(job.folder)), bench))


def _replay(job: Replay, bench: Bench) -> Measurement:
    bench.announce(CPU, None)
    inputs = Operands(job.call, Path(job.folder))
    try:
        cpu = run_on_cpu(inputs)
    except Exception as error:
        return unknown(job, f"{Reason.FAILS_ON_CPU}: {error_kinds.first_line(error)}")
    ran = Measurement(
        op=job.call.kernel, step="replay", outcome="pass", replayed=job.replayed, on_device=True
    )
    with bench.catching_fallbacks() as fallbacks:
        try:
            device = _run_on_device(inputs, job.script, bench)
        except Exception as error:
            text = error_kinds.describe(error)
            kind = error_kinds.classify(text)
            # The suite ran on the CPU, so the library may place or cast this call otherwise on a device.
            if kind != "missing-op" and kind != "crash":
                return unknown(job, f"{kind}: {error_kinds.first_line(error)}")
            named = error_kinds.named_kernel(text) if kind == "missing-op" else None
            return replace(ran, outcome="fail", faults=(Fault(kind=kind, error=text, aten_op=named),))
    faults = [
        Fault(kind="missing-op", error=warning, aten_op=error_kinds.named_kernel(warning), fallback=True)
        for warning in fallbacks.values()
    ]
    bench.announce(CPU, None)
    try:
        if wrong := wrong_output(inputs, cpu, device, bench.config.values):
            faults.append(Fault(kind="wrong-result", error=explain(wrong), difference=wrong))
        ran = replace(ran, values_checked=True)
    except NotComparable as reason:
        ran = replace(ran, outcome="unknown", reason=f"the values differ, but {reason}")
    return replace(ran, outcome="fail", reason=None, faults=tuple(faults)) if faults else ran


def _run_on_device(inputs: Operands, script: Case | None, bench: Bench) -> KernelRun:
    device_type = bench.device.type
    with bench.on(device_type):
        if script:
            prepared = Prepared(script, device_type, 0)
            result = prepared.invoke()
            tensors = [prepared.variables[f"x{index}"] for index in range(len(inputs.call.operands))]
        else:
            tensors = inputs.tensors(device_type)
            result = ops.resolve(inputs.call)(**inputs.arguments(tensors, device_type))
        bench.device.synchronize()
        run: KernelRun = map_tensors((result, tensors), lambda tensor: tensor.cpu())
        return run
