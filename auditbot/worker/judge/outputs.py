"""Judges the outputs of a whole case on the device, against the CPU's."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from auditbot.config.schema import ValuesConfig
from auditbot.records.cases import Case
from auditbot.records.verdicts import Difference, Reason, Unknown
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.judge.shadow import Freedom, Shadow, shadowed
from auditbot.worker.judge.numbers import (
    NOISY_RUNS,
    ON_ONE_DEVICE,
    SAME,
    NotComparable,
    Verdict,
    is_close,
    judge,
    judge_exactly,
    largest_difference,
    not_judged,
    with_noise,
    worst,
)
from auditbot.worker.tensors import map_tensors, named_tensors, widened

_FEW = 64  # elements. So few integers are sizes, and so few parameters are no learnt weights.


@dataclass(frozen=True)
class Outputs:
    tensors: dict[str, Tensor]  # copied to the CPU, as `Prepared.outputs` names them
    random_state: Tensor
    used_device: bool
    has_weights: bool
    keeps_cpu_tensors: bool  # the module does
    on_cpu: tuple[str, ...]  # the floating results, and the large others, that were there already

    @property
    def results(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if name.startswith("result") and t.numel()}

    @functools.cached_property
    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self.results.values())

    def drew_the_same_as(self, other: "Outputs") -> bool:
        return torch.equal(self.random_state, other.random_state)

    def differing_from(self, other: "Outputs", limits: ValuesConfig) -> list[str] | None:
        """Return the names of the outputs that are not close, or None if the two have other parts."""
        if self.tensors.keys() != other.tensors.keys():
            return None
        return [
            name for name, tensor in other.tensors.items() if not is_close(self.tensors[name], tensor, limits)
        ]


def outputs_of(
    case: Case, device_type: str, seed: int, bench: Bench, adjust: Callable[[Prepared], None] | None = None
) -> Outputs:
    with bench.on(device_type):
        prepared = Prepared(case, device_type, seed)
        if adjust:
            adjust(prepared)
        result = prepared.invoke()
        found = prepared.outputs(result)
        held = {name: value for name, value in prepared.variables.items() if not name.startswith("__")}
        reachable = itertools.chain(found.items(), named_tensors(held, "", depth=6))
        # Copy first, cast later: in torch 2.14 a copy from MPS into float64 gives zeros.
        tensors = {name: tensor.detach().cpu() for name, tensor in found.items() if not tensor.is_sparse}
        module = prepared.variables.get("module")
        return Outputs(
            tensors,
            torch.get_rng_state(),
            used_device=any(not tensor.is_cpu for _, tensor in reachable),
            keeps_cpu_tensors=any(t.is_cpu and t.dim() for _, t in named_tensors(module, "", depth=3)),
            has_weights=isinstance(module, nn.Module) and any(p.numel() > _FEW for p in module.parameters()),
            on_cpu=tuple(
                name
                for name, tensor in named_tensors(None if result is module else result, "result", depth=2)
                if tensor.is_cpu and tensor.numel() > (0 if tensor.is_floating_point() else _FEW)
            ),
        )


def judge_outputs(case: Case, seed: int, cpu: Outputs, device: Outputs, bench: Bench) -> Verdict:
    limits = bench.config.values
    differing = device.differing_from(cpu, limits)
    if differing is None:
        return not_judged("the device returns other parts than the CPU")
    if not differing:
        return SAME
    if not device.drew_the_same_as(cpu):
        return Verdict(unknown=Unknown(Reason.RANDOM_VALUES))
    if case.random_weights:
        return Verdict(unknown=Unknown(Reason.RANDOM_VALUES, "its weights are random"))
    if not case.trusted:
        return not_judged("the call is a guess that may be invalid")
    other_runs = functools.cache(lambda: _other_runs(case, seed, cpu, bench))
    shadow = functools.cache(lambda: shadowed(case, seed, bench))
    return worst(
        _judge_output(name, device.tensors[name], cpu.tensors[name], limits, other_runs, shadow)
        for name in differing
    )


def _judge_output(
    name: str,
    found: Tensor,
    expected: Tensor,
    limits: ValuesConfig,
    other_runs: Callable[[], list[dict[str, Tensor]]],
    shadow: Callable[[], Shadow],
) -> Verdict:
    def judge_as(arrange: Callable[[Tensor], Tensor]) -> Verdict:
        return judge(
            name,
            arrange(found),
            arrange(expected),
            limits,
            lambda: [arrange(run[name]) for run in other_runs()],
        )

    verdict = judge_as(lambda tensor: tensor)
    if verdict == SAME:
        return verdict
    if shadow().wrong:  # Nothing excuses a kernel that is wrong on its own inputs.
        return verdict if verdict.wrong else judge_exactly(name, found, expected)
    freedom = shadow().outputs.get(name, Freedom.ANY)
    if freedom == Freedom.ANY:
        return not_judged(f"{name} depends on a choice that torch leaves open, such as a sign or a tie")
    if freedom == Freedom.ORDER and not (as_sets := judge_as(_in_order)).wrong:
        return as_sets
    return verdict


def _in_order(tensor: Tensor) -> Tensor:
    return (
        (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten().sort().values
    )


def _other_runs(case: Case, seed: int, cpu: Outputs, bench: Bench) -> list[dict[str, Tensor]]:
    """Return the outputs of a run in float64, then of runs with noise on the inputs."""
    generator = torch.Generator().manual_seed(seed)
    noisy = functools.partial(with_noise, limits=bench.config.values, generator=generator)

    def add_noise(prepared: Prepared) -> None:
        prepared.variables.update(map_tensors(prepared.variables, noisy))

    try:
        runs = [_in_float64(case, seed, bench)]
        runs += [outputs_of(case, CPU, seed, bench, add_noise) for _ in range(NOISY_RUNS)]
    except CASE_ERRORS:
        raise NotComparable("the call fails in float64, or with noise on its inputs") from None
    if not all(run.drew_the_same_as(cpu) and run.tensors.keys() == cpu.tensors.keys() for run in runs):
        raise NotComparable("the call takes another path in float64, or with noise on its inputs")
    return [run.tensors for run in runs]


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


def judge_edit(old: dict[str, Tensor], new: dict[str, Tensor] | None) -> tuple[Verdict, float | None]:
    """Judge what edited code gives against what it gave before, and return the largest difference too."""
    if new is None or new.keys() != old.keys():
        return Verdict(Difference("result", None, 0, 0, 1.0)), None
    verdict = worst(judge(name, new[name], old[name], ON_ONE_DEVICE) for name in old)
    return verdict, max((largest_difference(new[name], old[name]) for name in old), default=None)
