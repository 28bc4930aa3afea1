"""The process of `auditbot trace`. It runs the user's program, and saves what that meets on the device."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.config import Config
from auditbot.devices.base import Device, intercepting_fallbacks
from auditbot.emulate import print_without_the_emulator, run_program
from auditbot.errors import AuditError
from auditbot.protocol import error_kinds
from auditbot.protocol.aten_facts import release_with
from auditbot.protocol.library_source import ProgramSource
from auditbot.protocol.messages import Ending, TraceRequest, TraceResult
from auditbot.records.base import Frame, short_hash, to_json
from auditbot.records.cases import Placement, Shape
from auditbot.records.explanations import Stray, Traced
from auditbot.records.findings import Evidence, Finding
from auditbot.records.kinds import Kind
from auditbot.records.measurements import Fault
from auditbot.records.verdicts import Reason
from auditbot.worker.measure.costs import Costs
from auditbot.worker.measure.counts import hidden_reads
from auditbot.worker.measure.mending import Mending, mendable_kind
from auditbot.worker.session import open_device
from auditbot.worker.tensors import flat_tensors
from auditbot.worker.trace import Lineage, LiveCall

_GAPS = (Reason.NOT_EMULATED, Reason.MACHINE)  # of the emulator
_LOADS_A_BATCH = "enumerate(DataLoader)"  # what a DataLoader tells torch's profiler


class ProgramWatch(Mending):
    """Mends each error, notes it once for its line, and counts the costs."""

    def __init__(self, device: Device, config: Config, saved_in: Path) -> None:
        self.source = ProgramSource(Path(torch.__file__).parent)
        super().__init__(device.type, self.source)
        self._device, self._saved_in, self._pid = device, saved_in, os.getpid()
        self.costs = Costs(device, self.source, config)
        self._errors: dict[tuple[Kind, Frame], Evidence] = {}
        self._made_at = Lineage[Frame](lambda tensor: tensor.is_cpu, keeps_parents=False)
        self._mended_at = Lineage[Frame](keeps_parents=False)  # the mend that a tensor was computed from
        self._last_mend: Frame | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads := hidden_reads(function, args):
            self.costs.add_reads(reads)
        if args and isinstance(args[0], str) and args[0].startswith(_LOADS_A_BATCH):
            self.costs.add_batch()
        return super().__torch_function__(function, types, args, kwargs)

    def on_call(self, call: LiveCall) -> None:
        if self.is_mending or os.getpid() != self._pid:  # A DataLoader's worker is a fork.
            super().on_call(call)
            return
        self.costs.count(call, super().on_call)
        if call.does_work or call.is_from_data or not call.inputs:
            self._made_at.follow(call, lambda _: self.source.running_frame())
            if self._last_mend:
                self._mended_at.follow(call, lambda _: None)

    def on_error(self, kind: Kind, error: Exception, operands: list[Tensor]) -> None:
        frames = self.source.stack()
        self._last_mend = frames[-1] if frames else None
        self.note(kind, error_kinds.describe(error), frames, operands)

    def on_mended(self, result: Any) -> None:
        for node in self._mended_at.nodes(flat_tensors(result)):
            node.mark = self._last_mend

    def on_fallback(self, warning: str) -> None:
        self.note("missing-op", warning, self.source.stack(), [])

    def note(self, kind: Kind, text: str, frames: tuple[Frame, ...], operands: list[Tensor]) -> None:
        frame = frames[-1] if frames else Frame(":torch", "torch", 0, "")
        if (known := self._errors.get((kind, frame))) and known.traced:
            self._errors[kind, frame] = replace(
                known, traced=replace(known.traced, times=known.traced.times + 1)
            )
            return
        kernel = error_kinds.named_kernel(text)
        fault = Fault(kind=kind, error=text, aten_op=kernel, frames=frames, culprit=frame)
        # torch reads its switch as it loads, which here is before the program can set it.
        is_switched = kernel is not None and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1"
        fault = replace(fault, fallback=is_switched or error_kinds.is_fallback(text))
        # Most kernels take a CPU scalar, so a larger tensor is the likelier cause.
        made_at = self._made_at.first_mark(sorted(operands, key=lambda tensor: not tensor.dim()))
        stray = Stray(made_at, "made") if made_at and kind != "missing-op" else None
        twins = (line for (_, line), other in self._errors.items() if stray and other.stray == stray)
        follows = next(twins, None) or self._mended_at.first_mark(operands)
        traced = Traced(
            frame=frame,
            own_line=self.source.own_line_behind(frame, frames),
            times=1,
            follows=follows if kind != "missing-op" and follows != frame else None,
            newer_torch=release_with(fault.kernel, torch.__version__) if self._device.type == "mps" else None,
        )
        self._errors[kind, frame] = replace(_evidence(traced), fault=fault, stray=stray)
        self.save("died")  # The process may end with no chance to save.

    def save(self, ending: Ending) -> None:
        lines = self.costs.lines()
        loops = (_evidence(line) for line in lines if line.times)
        result = TraceResult(
            ending=ending,
            device=self._device.type,
            predicted=self._device.predicted,
            findings=tuple(map(self._finding, (*self._errors.values(), *loops))),
            lines=tuple(lines),
            total=self.costs.total(),
        )
        if os.getpid() == self._pid:
            self._saved_in.write_bytes(to_json(result))

    def _finding(self, evidence: Evidence) -> Finding:
        assert evidence.traced
        fault, frame = evidence.fault, evidence.traced.frame
        kind = fault.kind if fault else "launch-bound"
        return Finding(
            id=short_hash(f"{kind}\n{frame.file}\n{frame.line}"),
            kind=kind,
            owner="library",
            device=self._device.type,
            subjects=(evidence.op,),
            aten_op=fault.aten_op if fault else None,
            location=frame.location,
            error=fault.error if fault else None,
            predicted=self._device.predicted,
            culprit=frame.function,
            evidence=evidence,
        )

    def run(self, request: TraceRequest) -> Ending:
        try:
            with ExitStack() as stack:
                for context in self._contexts():
                    stack.enter_context(context)
                run_program(request.target, request.arguments, is_module=request.is_module)
        except SystemExit as ended:
            if isinstance(ended.code, str):
                print(ended.code, file=sys.stderr)
            return "failed" if ended.code else "finished"
        except KeyboardInterrupt:
            return "interrupted"
        except Exception as error:
            if isinstance(error, click.UsageError) and not self.source.raised_through(error):
                raise
            print_without_the_emulator(type(error), error, error.__traceback__)
            return self._after(error)
        return "finished"

    def _contexts(self) -> Iterator[Any]:
        yield self._device.active()
        yield self._device.watching_syncs(lambda: setattr(self.costs, "has_waited", True))
        yield intercepting_fallbacks(self.on_fallback)
        yield torch.autograd.set_multithreading_enabled(False)  # So a backward pass has the user's stack.
        yield self

    def _after(self, error: Exception) -> Ending:
        """An error that could not be mended may still be the device's, as that of a library's own check."""
        if self._device.predicted and error_kinds.classify_error(error) in _GAPS:
            return "not-emulated"
        frames = tuple(frame for _, frame in self.source.raised_through(error))
        is_a_check = any(map(self.source.compares_devices, frames[-1:]))
        kind = "device-placement" if is_a_check else mendable_kind(error)
        names_the_device = self._device.type in str(error).lower()
        if not kind or (kind != "device-placement" and not names_the_device):
            return "failed"
        self.note(kind, error_kinds.describe(error), frames, [])
        return "stopped"


def _evidence(traced: Traced) -> Evidence:
    op = traced.frame.function.replace(":", ".")
    return Evidence(op=op, placement=Placement.FUNCTION, shape=Shape.BASE, traced=traced)


def main(path: Path) -> None:
    """The file holds the request, and then the result."""
    request = msgspec.json.decode(path.read_bytes(), type=TraceRequest)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code has no lines, and its kernels are hidden.
    try:
        _, device, _ = open_device(request.config, for_a_program=True)
        watch = ProgramWatch(device, request.config, path)
        watch.save("died")
        watch.save(watch.run(request))
    except (AuditError, click.UsageError) as error:
        status = error.exit_status if isinstance(error, AuditError) else error.exit_code
        path.write_bytes(to_json(TraceResult(ending="refused", refusal=str(error), exit_status=status)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
