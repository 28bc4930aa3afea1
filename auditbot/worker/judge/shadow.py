"""Repeats each of the device's aten calls on the CPU, from the device's own inputs.

That finds the kernel that raises or goes wrong. It also finds the kernels that may rightly give
another result, such as a decomposition or a tie, and follows which tensors depend on them.
"""

from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from auditbot.protocol import aten_facts
from auditbot.protocol.error_kinds import describe
from auditbot.protocol.messages import Running
from auditbot.records.base import Frame, error_gist
from auditbot.records.cases import Case
from auditbot.records.kinds import Kind
from auditbot.records.verdicts import PASS, Difference
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge.kernels import KernelRun, judge_kernel, run_on_cpu
from auditbot.worker.judge.numbers import is_close
from auditbot.worker.judge.results import reachable_tensors
from auditbot.worker.kernel_cases import kernel_case
from auditbot.worker.tensors import flat_tensors, map_tensors
from auditbot.worker.trace import Lineage, LiveCall, Trace, all_on_cpu


class Freedom(IntEnum):
    """How far a tensor may rightly differ between devices."""

    NONE = 0
    ORDER = 1  # its values may stand in another order
    ANY = 2


@dataclass(frozen=True)
class BadKernel:
    name: str
    frames: tuple[Frame, ...]
    alone: Case | None
    error: str = ""  # what it raised, without the numbers
    difference: Difference | None = None


class Shadow:
    def __init__(self, case: Case, bench: Bench) -> None:
        self._case, self._bench = case, bench
        self.raised: BadKernel | None = None  # the last that raised where the CPU did not
        self.wrong: BadKernel | None = None  # the first
        self.outputs: dict[str, Tensor] | None = None  # of the case, if it ran to its end
        self._lineage = Lineage[Freedom]()
        # Once Python has read a value, all that is computed afterwards may depend on it.
        self._read_by_python = Freedom.NONE

    def kernel_showing(self, kind: Kind) -> BadKernel | None:
        return self.wrong if kind == "wrong-result" else self.raised

    def freedom_of(self, tensor: Tensor) -> Freedom:
        return self._lineage.node(tensor).mark or Freedom.NONE

    def freedom_of_part(self, name: str) -> Freedom:
        """A part of the result that is no tensor may depend on all that Python has read."""
        if self.outputs is None:
            return Freedom.ANY
        return self.freedom_of(self.outputs[name]) if name in self.outputs else self._read_by_python

    def on_call(self, call: LiveCall) -> None:
        name, arguments = call.name, call.arguments
        inputs = flat_tensors([*arguments.values()])
        inherited = max([self._read_by_python, *map(self.freedom_of, inputs)])
        uses_device = call.does_work and not all_on_cpu(inputs)
        is_free = uses_device and self._beside_the_cpu(call)
        result = call.run()
        if call.does_work and (not call.outputs or (uses_device and call.outputs[0].is_cpu)):
            self._read_by_python = inherited
        # The emulator draws the CPU's random numbers.
        draws_its_own = not self._bench.device.predicted and aten.is_random(call.op, arguments)
        for index, output in enumerate(call.outputs):
            part = "result" if isinstance(result, Tensor) else f"result[{index}]"
            is_factor = part not in aten_facts.DECOMPOSITIONS.get(name, (part,))
            is_draw = draws_its_own and not output.is_cpu
            # Where a tie went another way, the values are the same and only their places differ.
            is_choice = is_free and (name not in aten_facts.RETURN_PLACES or output is call.outputs[-1])
            # Rounding can swap the places of two close values, but sorted values stay sorted.
            is_sorted = name in aten_facts.RETURN_PLACES and index == 0 and arguments.get("sorted", True)
            may_swap = name in aten_facts.ORDERING and not is_sorted
            own = Freedom.ANY if is_factor or is_draw or is_choice else Freedom(may_swap)
            self._lineage.node(output).mark = max(inherited, own)

    def _beside_the_cpu(self, call: LiveCall) -> bool:
        """Run a call on both sides, and tell whether the results differ without the device being wrong."""
        device, limits = self._bench.device, self._bench.config.values
        on_cpu = map_tensors(call.arguments, lambda tensor: tensor.detach().to(CPU, copy=True))
        on_cpu |= {"device": torch.device(CPU)} if on_cpu.get("device") else {}
        try:
            with torch.random.fork_rng([], enabled=aten.is_random(call.op, on_cpu), device_type=CPU):
                cpu = run_on_cpu(call.op, on_cpu, Tensor.clone)
        except NotImplementedError:  # Only the device has this kernel, so its errors are torch's.
            cpu = None
        except Exception:  # The call is invalid, so the kernel is not to blame for what happens.
            return False
        self._bench.announce(Running(device.type, call.kernel))
        try:
            call.run()
            device.synchronize()
        except Exception as error:
            self.raised = self._bad(call, error=error_gist(describe(error)))
            raise
        finally:
            self._bench.announce(Running(device.type, None))
        if cpu is None:
            return False
        found = KernelRun(map_tensors(call.run(), Tensor.cpu))
        verdict = judge_kernel(call.op, on_cpu, KernelRun(cpu.result), found, limits)
        if verdict.wrong:
            self.wrong = self.wrong or self._bad(call, difference=verdict.wrong)
            return False
        if call.name in aten_facts.RETURN_PLACES:
            return not is_close(flat_tensors(found.result)[-1], flat_tensors(cpu.result)[-1], limits)
        return verdict != PASS

    def _bad(self, call: LiveCall, **evidence: Any) -> BadKernel:
        alone = None
        with suppress(RuntimeError):  # After a fault, the device may not give its values back.
            alone = kernel_case(self._case, call.op, call.arguments)
        return BadKernel(call.kernel, self._bench.source.stack(), alone, **evidence)


def shadowed(case: Case, seed: int, bench: Bench) -> Shadow:
    shadow = Shadow(case, bench)
    with suppress(*CASE_ERRORS), bench.on(bench.device.type), Trace(shadow.on_call):
        prepared = Prepared(case, bench.device.type, seed)
        shadow.outputs = reachable_tensors(prepared, prepared.invoke())
    return shadow
