"""Checks a case's values, with the guards that keep rounding and chance from becoming findings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from auditbot.records.cases import Case
from auditbot.records.measurements import Difference
from auditbot.worker.core import aten
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.core.tensors import flat_tensors, map_tensors, named_tensors
from auditbot.worker.judge.compare import as_set, difference, is_close

NOISY_RUNS = 3


class NotComparable(Exception):
    """The values differ for a reason that is no fault."""


@dataclass(frozen=True)
class Outputs:
    tensors: dict[str, Tensor]  # on the CPU: the result, and the inputs as the call left them
    random_state: Tensor
    used_device: bool

    def drew_the_same_as(self, other: "Outputs") -> bool:
        return torch.equal(self.random_state, other.random_state)


def outputs_of(
    case: Case, device_type: str, seed: int, bench: Bench, adjust: Callable[[Prepared], None] | None = None
) -> Outputs:
    with bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        if adjust:
            adjust(prepared)
        result = prepared.invoke()
        held = {name: value for name, value in prepared.variables.items() if not name.startswith("__")}
        found = dict(named_tensors(result, "result"))
        found |= {name: value for name, value in held.items() if isinstance(value, Tensor)}
        reachable = [*found.values(), *(tensor for _, tensor in named_tensors(held, "", depth=6))]
        # Copy first, cast later: on some releases a copy from MPS into float64 writes nothing.
        tensors = {name: tensor.detach().cpu() for name, tensor in found.items() if not tensor.is_sparse}
        return Outputs(tensors, torch.get_rng_state(), any(not tensor.is_cpu for tensor in reachable))


def wrong_values(case: Case, seed: int, cpu: Outputs, device: Outputs, bench: Bench) -> Difference | None:
    """Return how the device's values are wrong, if they are."""
    limits = bench.config.values
    if not device.drew_the_same_as(cpu) or device.tensors.keys() != cpu.tensors.keys():
        raise NotComparable
    suspects = [
        name for name, tensor in cpu.tensors.items() if not is_close(device.tensors[name], tensor, limits)
    ]
    if not suspects:
        return None
    if not case.trusted:
        raise NotComparable
    with _Ambiguities() as ambiguous:
        bench.run(case, bench.device.type, seed)
    if ambiguous.draws_on_device and not bench.device.predicted:
        raise NotComparable
    reference, *noisy = _reference_and_noisy_runs(case, seed, cpu, bench)
    for name in suspects:
        runs = [run.tensors[name] for run in (device, reference, cpu, *noisy)]
        found = difference(name, runs[0], runs[2:], runs[1], limits)
        if found and ambiguous.order:
            sets = [as_set(run) for run in runs]
            found = difference(name, sets[0], sets[2:], sets[1], limits) and found
        if found and ambiguous.open_choice:
            raise NotComparable
        if found:
            return found
    return None


class _Ambiguities(aten.Watcher):
    """Notes the kernels whose results may rightly differ between devices."""

    draws_on_device = order = open_choice = False

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.draws_on_device |= aten.is_random(op) and any(
            not tensor.is_cpu for tensor in flat_tensors(result)
        )
        self.order |= aten.breaks_ties(op)
        self.open_choice = (
            self.open_choice
            or aten.is_decomposition(op)
            or aten.writes_a_place_twice(op, aten.named_arguments(op, args, kwargs))
            or (aten.breaks_ties(op) and _chose_another_of_equals(op, args, kwargs, result))
        )
        return result


def _chose_another_of_equals(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Tell whether the CPU, given the same input, finds the same values at other indices."""
    on_cpu, named = map_tensors((args, kwargs), lambda tensor: tensor.to(CPU, copy=True))
    pairs = zip(flat_tensors(result), flat_tensors(op(*on_cpu, **named)), strict=True)
    differing = {ours.dtype for ours, theirs in pairs if not torch.equal(ours.cpu(), theirs)}
    return differing == {torch.int64}


def _reference_and_noisy_runs(case: Case, seed: int, cpu: Outputs, bench: Bench) -> list[Outputs]:
    noise = torch.Generator().manual_seed(seed)

    def shaken(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        step = bench.config.values.input_noise * torch.randn(tensor.shape, generator=noise, device=CPU)
        return tensor * (1 + step.to(tensor.dtype))

    def add_noise(prepared: Prepared) -> None:
        prepared.variables.update(map_tensors(prepared.variables, shaken))

    try:
        runs = [_in_float64(case, seed, bench)]
        runs += [outputs_of(case, CPU, seed, bench, add_noise) for _ in range(NOISY_RUNS)]
    except CASE_ERRORS:
        raise NotComparable from None
    if not all(run.drew_the_same_as(cpu) and run.tensors.keys() == cpu.tensors.keys() for run in runs):
        raise NotComparable
    return runs


def widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _in_float64(case: Case, seed: int, bench: Bench) -> Outputs:
    def widen(prepared: Prepared) -> None:
        prepared.variables.update(map_tensors(prepared.variables, widened))
        if isinstance(module := prepared.variables.get("module"), nn.Module):
            module.double()

    def widen_constants_too(prepared: Prepared) -> None:
        widen(prepared)
        torch.set_default_dtype(torch.float64)

    try:
        return outputs_of(case, CPU, seed, bench, widen)
    except CASE_ERRORS:  # Only as a second choice, since it changes what random functions draw.
        return outputs_of(case, CPU, seed, bench, widen_constants_too)
