"""The inputs on which a rewrite is checked, and the values and gradients that a case gives for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from auditbot.protocol.error_kinds import classify_error
from auditbot.records.cases import Case
from auditbot.worker.core import aten
from auditbot.worker.core.bench import CPU, Bench, Prepared
from auditbot.worker.core.tensors import flat_tensors, map_tensors, named_tensors

TIED_VALUES = "tied values"


@dataclass(frozen=True)
class Scenario:
    name: str
    case: Case
    seed: int = 0
    change: Callable[[Tensor], Tensor] | None = None  # applied to each input shaped like the first
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Computed:
    values: dict[str, Tensor]  # on the CPU
    gradients: dict[str, Tensor] | None  # None if the backward pass failed


def through_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an aten call on the CPU, and return its results on the device of its inputs."""
    like = next(tensor for tensor in flat_tensors(args) if not tensor.is_cpu)
    on_cpu, named = map_tensors((args, kwargs), Tensor.cpu)
    return map_tensors(
        op(*on_cpu, **named), lambda out: like.new_empty(out.shape, dtype=out.dtype).copy_(out)
    )


class CpuFallback(aten.Watcher):
    """Lets the unchanged op run although the device lacks a kernel, as the baseline of a workaround."""

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if classify_error(error) != "missing-op":
                raise
            return through_cpu(op, args, kwargs)


def trials(cases: list[Case], seeds: int) -> Iterator[Scenario]:
    base, *others = cases
    yield from (Scenario(f"{seeds} seeds", base, seed) for seed in range(seeds))
    yield from (Scenario("another shape", case) for case in others)
    # Rewrites that agree on random values often part ways on ties and at zero.
    yield Scenario(TIED_VALUES, base, change=lambda tensor: (tensor * 4).round() / 4)
    yield Scenario("one dim fewer", base, change=lambda tensor: tensor[0])
    yield Scenario("one dim more", base, change=lambda tensor: torch.stack([tensor, tensor.flip(-1)]))
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        yield Scenario(str(dtype).removeprefix("torch."), base, dtype=dtype)


def results_of(trial: Scenario, device_type: str, bench: Bench) -> Computed:
    with bench.on(device_type):
        prepared = Prepared(trial.case, device_type, trial.seed)
        leaves = _with_gradients(prepared.variables, trial)
        outputs = dict(named_tensors(prepared.invoke(), "result"))
        values = {name: tensor.detach().to(CPU, copy=True) for name, tensor in outputs.items()}
        try:
            gradients = _gradients(outputs, leaves)
        except (RuntimeError, TypeError):
            gradients = None
    return Computed(values, gradients)


def _with_gradients(variables: dict[str, object], trial: Scenario) -> dict[str, Tensor]:
    """Put the trial's inputs into `variables`, and return the tensors whose gradients are compared."""
    tensors = {name: value for name, value in variables.items() if isinstance(value, Tensor)}
    inputs = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    first_shape = next((tensor.shape for tensor in inputs.values()), None)
    leaves = {}
    for name, tensor in inputs.items():
        changed = trial.change(tensor) if trial.change and tensor.shape == first_shape else tensor
        leaves[name] = changed.to(trial.dtype).detach().requires_grad_()
        variables[name] = leaves[name].clone()  # The op may write to its input.
    if isinstance(module := variables.get("module"), nn.Module):
        if trial.dtype != torch.float32:
            nn.Module.to(module, trial.dtype)
        leaves |= {name: weight for name, weight in module.named_parameters("module") if weight.requires_grad}
    return leaves


def _gradients(outputs: dict[str, Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    differentiable = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if not differentiable or not leaves:
        return {}
    # Unequal weights, since a plain sum hides a gradient that goes to the wrong element.
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(out.shape, generator=generator, device=CPU).to(out) for out in differentiable]
    found = torch.autograd.grad(differentiable, list(leaves.values()), weights, allow_unused=True)
    return {
        name: gradient.to(CPU) for name, gradient in zip(leaves, found, strict=True) if gradient is not None
    }
