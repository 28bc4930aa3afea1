"""Checks a rewrite on the real call: values, gradients, and time. One that fails is dropped."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from auditbot.protocol.error_kinds import describe
from auditbot.records.cases import Case
from auditbot.records.explanations import Fix, Gain, Rewrite
from auditbot.worker.core.bench import CASE_ERRORS, CPU, Bench, Refused
from auditbot.worker.fixes.patching import Patch
from auditbot.worker.fixes.trials import TIED_VALUES, Computed, CpuFallback, Scenario, results_of, trials
from auditbot.worker.judge.outputs import judge_edit
from auditbot.worker.judge.verdicts import SAME
from auditbot.worker.measure.timing import sampler, timing_conditions

_NEVER_CHECKED = ("torch.compile", "TorchScript and ONNX export", "other values of the op's arguments")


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
        unchecked=(*dict.fromkeys(check.unchecked), *_NEVER_CHECKED),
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
        elif trial.dtype == torch.float32:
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
        values = _difference(old.values, new.values, f"{where} the values differ")
        gradients = []
        if new.gradients is None and not needs_backward:
            self.unchecked.append(f"gradients on {device_type.upper()}, whose backward pass fails")
        elif old.gradients is not None:
            try:
                gradients = _difference(old.gradients, new.gradients, f"{where} the gradients differ")
            except Rejected:
                # A library's own alternative may give the gradient to another of several equal values.
                if not (self.is_librarys_own and trial.name == TIED_VALUES):
                    raise
                self.checked[trial.name] = " (where the gradients differ: only the values agree)"
                return
        if trial.dtype == torch.float32:
            self.value_differences += values
            self.gradient_differences += gradients


def _difference(old: dict[str, Tensor], new: dict[str, Tensor] | None, complaint: str) -> list[float]:
    """Return the largest absolute difference, if there are tensors. Raise Rejected unless they agree."""
    verdict, largest = judge_edit(old, new)
    if verdict != SAME:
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
