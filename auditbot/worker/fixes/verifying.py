"""Does edited code give the same values and gradients, and is it faster?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from auditbot.protocol.error_kinds import classify_error, describe
from auditbot.records.cases import Case
from auditbot.records.explanations import Fix, Gain, Rewrite
from auditbot.records.verdicts import PASS, Verdict
from auditbot.worker import aten
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared, Refused
from auditbot.worker.fixes.patching import Patch
from auditbot.worker.judge.outputs import judge_edit
from auditbot.worker.judge.results import Part, Result
from auditbot.worker.measure.timing import sampler, timing_conditions
from auditbot.worker.tensors import flat_tensors, map_tensors, named_tensors

TIED_VALUES = "tied values"

NEVER_CHECKED = ("torch.compile", "TorchScript and ONNX export", "other values of the op's arguments")


@dataclass(frozen=True)
class Scenario:
    name: str
    case: Case
    seed: int = 0
    change: Callable[[Tensor], Tensor] | None = None  # applied to each input shaped like the first
    dtype: torch.dtype = torch.float32
    in_objects: bool = False  # also take the gradients of tensors that the case's objects hold

    @property
    def is_float32(self) -> bool:
        return self.dtype == torch.float32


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
    objects = {name: value for name, value in variables.items() if name not in tensors and name[0] != "_"}
    held = (pair for pair in named_tensors(objects, "") if trial.in_objects and pair[1].is_leaf)
    return leaves | {name: tensor for name, tensor in held if tensor.requires_grad}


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


class Rejected(Refused):
    """A rewrite failed a check. Its text says which."""


def verify(rewrite: Rewrite, small_cases: list[Case], timed_case: Case | None, bench: Bench) -> Fix:
    """Return the fix, or raise Rejected. With no `timed_case` it only has to make the op run."""
    patch = Patch(rewrite)
    gains = tuple(_gains(patch, timed_case, bench)) if timed_case else ()
    if timed_case and max(gain.sure_factor for gain in gains) < bench.config.explain.min_gain:
        raise Rejected("it is no faster")
    check = _Check(patch, bench, is_librarys_own=rewrite.default is not None)
    for trial in trials(small_cases, bench.config.sweep.seeds):
        check.run(trial)
    if not check.value_differences:
        raise Rejected("the op returns no tensor to compare")
    if bench.device.predicted:
        check.unchecked.append(f"a real {bench.device.type.upper()} device")
    if not check.gradient_differences:
        check.unchecked.append("gradients")
    return Fix(
        rewrite=rewrite,
        shape=(timed_case or small_cases[0]).shape,
        gains=gains,
        value_difference=max(check.value_differences),
        gradient_difference=max(check.gradient_differences, default=None),
        checked=tuple(name + reservation for name, reservation in check.checked.items()),
        unchecked=(*dict.fromkeys(check.unchecked), *NEVER_CHECKED),
    )


@dataclass
class _Check:
    patch: Patch
    bench: Bench
    is_librarys_own: bool  # one of the op's documented alternatives
    value_differences: list[float] = field(default_factory=list)  # in the float32 trials
    gradient_differences: list[float] = field(default_factory=list)
    checked: dict[str, str] = field(default_factory=dict)  # each trial's name, with any reservation
    unchecked: list[str] = field(default_factory=list)

    def run(self, trial: Scenario) -> None:
        on_cpu = self._original(trial, CPU)
        if on_cpu is None:
            self.unchecked.append(f"{trial.name}, which the op does not take")
            return
        self._compare(trial, CPU, on_cpu)
        self.checked.setdefault(trial.name, "")
        device_type = self.bench.device.type
        if on_device := self._original(trial, device_type):
            self._compare(trial, device_type, on_device)
            return
        with CpuFallback():
            on_device = self._original(trial, device_type)
        if on_device:
            self._compare(trial, device_type, on_device, needs_backward=False)
        elif trial.is_float32:
            raise Rejected(f"with {trial.name} the op fails on {device_type} for another reason too")
        else:
            self.unchecked.append(f"{trial.name} on {device_type.upper()}")

    def _original(self, trial: Scenario, device_type: str) -> Computed | None:
        try:
            return results_of(trial, device_type, self.bench)
        except CASE_ERRORS:
            return None

    def _compare(
        self, trial: Scenario, device_type: str, old: Computed, *, needs_backward: bool = True
    ) -> None:
        where = f"with {trial.name} on {device_type}"
        try:
            with self.patch.applied():
                new = results_of(trial, device_type, self.bench)
        except CASE_ERRORS as error:
            raise Rejected(f"{where} it raises {describe(error):.200}") from None
        values = difference(old.values, new.values, f"{where} the values differ")
        gradients = []
        if new.gradients is None and not needs_backward:
            self.unchecked.append(f"gradients on {device_type.upper()}, whose backward pass fails")
        elif old.gradients is not None:
            try:
                gradients = difference(old.gradients, new.gradients, f"{where} the gradients differ")
            except Rejected:
                # A library's own alternative may give the gradient to another of several equal values.
                if not (self.is_librarys_own and trial.name == TIED_VALUES):
                    raise
                self.checked[trial.name] = " (where the gradients differ: only the values agree)"
                return
        if trial.is_float32:
            self.value_differences += values
            self.gradient_differences += gradients


def judge_tensors(old: dict[str, Tensor], new: dict[str, Tensor] | None) -> tuple[Verdict, float | None]:
    def result(tensors: dict[str, Tensor]) -> Result:
        parts = {name: Part("Tensor", tensor) for name, tensor in tensors.items()}
        return Result(parts, {}, {}, (), torch.empty(0), False, False, False, ())

    return judge_edit(result(old), result(new or {})) if old or new else (PASS, None)


def difference(old: dict[str, Tensor], new: dict[str, Tensor] | None, complaint: str) -> list[float]:
    """Return the largest absolute difference, if there are tensors. Raise Rejected unless they agree."""
    verdict, largest = judge_tensors(old, new)
    if verdict != PASS:
        where = f", by {largest:.3g} in {verdict.wrong.output}" if verdict.wrong and largest else ""
        raise Rejected(complaint + where)
    return [] if largest is None else [largest]


def _gains(patch: Patch, case: Case, bench: Bench) -> Iterator[Gain]:
    limits = bench.config.timing
    for device_type in (bench.device.type, CPU) if bench.device.timed else (CPU,):
        before: list[float] = []
        after: list[float] = []
        with timing_conditions(limits):
            old = sampler(case, device_type, bench)
            try:
                with patch.applied():  # Built anew, since the rewrite may be in its constructor.
                    new = sampler(case, device_type, bench)
                    new()
            except CASE_ERRORS as error:
                raise Rejected(f"on {device_type} it raises {describe(error):.200}") from None
            old()
            while len(before) < limits.min_samples or (
                len(before) < 3 * limits.min_samples and sum(before) + sum(after) < limits.max_s
            ):
                before.append(old())
                with patch.applied():
                    after.append(new())
        yield Gain(device_type, tuple(before), tuple(after))
