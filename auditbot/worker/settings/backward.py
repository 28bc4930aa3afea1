"""The setting backward: a case whose result is the gradients of a call."""

import functools
import re
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace
from torch import nn

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.records.measurements import NO_GRADIENT, NOT_FINITE, Fault
from auditbot.records.verdicts import Reason, Unknown
from auditbot.worker import documented
from auditbot.worker.bench import CPU, Bench, Prepared
from auditbot.worker.judge.numbers import half_limits
from auditbot.worker.judge.results import Result
from auditbot.worker.settings.gradients import lost_gradients, origin_in_backward, where_it_is_lost
from auditbot.worker.settings.inputs import real_values, special_inputs
from auditbot.worker.settings.lines import Lines
from auditbot.worker.settings.precision import cast
from auditbot.worker.settings.rules import Observed, SettingRules, Variant
from auditbot.worker.tensors import named_tensors

# The weights are unequal, since a plain sum hides a gradient that goes to the wrong element.
_LOSS = "def loss(t):\n    return (t.flatten() * torch.linspace(0.5, 1.5, t.numel(), device=t.device)).sum()"
# For half precision, where only NaN and inf count. Weights can make a gradient too large to fit at all.
_PLAIN_SUM = "def loss(t):\n    return t.float().sum()"


class Backward(SettingRules):
    named_by = re.compile(r"gradient|differentiable", re.IGNORECASE)

    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        if gradients := gradients_of(lines, bench):
            wide = functools.partial(gradient_case, gradients=gradients)
            summed = functools.partial(wide, loss=_PLAIN_SUM)
            for plain in special_inputs(lines, job, ["zeros", "a flat input", "an identity matrix"]):
                yield Variant(plain=plain, write=wide, write_reference=wide)
                yield Variant(
                    plain=plain,
                    write=functools.partial(summed, suffix=".half()"),
                    twist="in float16" if plain.name else "its input in float16",
                    dtype=torch.float16,
                    limits=half_limits(torch.float16),
                    write_reference=summed,
                    write_before=functools.partial(cast, dtype=torch.float16),
                )
            yield from (Variant(plain=real, write=wide, write_reference=wide) for real in real_values(lines))
        if lines.case.random_weights:  # Untrained layers prove no loss.
            return
        for name, outputs in lost_gradients(_needing_gradients(lines, ""), bench):
            if lines.case.random and not (lines.image and name == lines.image.name):
                continue  # Nobody expects a gradient by the bounds of a draw, or through a random search.
            # The last term keeps the call from raising where the result has no gradient at all.
            losses = " + ".join([*(f"loss({output})" for output in outputs), f"0 * {name}.sum()"])
            write = functools.partial(gradient_case, gradients=f"torch.autograd.grad({losses}, {name})[0]")
            yield Variant(plain=lines, write=write, write_reference=write, loses_gradient=name)

    def judge(self, variant: Variant, found: Result, compare: Callable[[], Observed]) -> Observed:
        if variant.loses_gradient and not found.tensors["result"].any():
            error = f"the result varies with {variant.loses_gradient}, {NO_GRADIENT}"
            return Observed(Fault(kind="wrong-result", error=error, assertion="assert result.any()"))
        is_half = variant.dtype != torch.float32
        # In float32 the reference may have the NaN too. An infinite gradient may be the true one.
        if not is_half and (name := next((n for n, t in found.tensors.items() if t.isnan().any()), None)):
            assertion = f"assert not {name}.isnan().any()"
            return Observed(Fault(kind="wrong-result", error=f"a gradient {NOT_FINITE}", assertion=assertion))
        if is_half and found.is_finite:  # A plain sum cannot show that each element is right.
            return Observed(doubt=Unknown(Reason.ROUNDING, "only NaN and inf are looked for in float16"))
        if variant.inputs and found.is_finite:  # Several gradients are right on a kink or a tie.
            return Observed(
                doubt=Unknown(Reason.OPEN_CHOICE, "only NaN and inf are looked for on this input")
            )
        observed = compare()
        if not observed.fault:
            return observed
        if not observed.fault.difference:
            return Observed(replace(observed.fault, error=f"a gradient {NOT_FINITE}"))
        if is_half or variant.inputs:  # A rounded input may cross a kink, and a special one may lie on it.
            return Observed(doubt=Unknown(Reason.NOT_JUDGED, observed.fault.error))
        return observed

    def judge_error(self, variant: Variant, text: str, reference_runs: Callable[[], bool]) -> Observed | None:
        if "does not require grad" not in text:
            return None
        if not variant.inputs and reference_runs():
            return Observed(
                Fault(kind="wrong-result", error="the result has no gradient, though it has on the CPU")
            )
        return Observed(doubt=Unknown(Reason.NOT_APPLICABLE, "on this input the result is a constant"))

    def located(self, variant: Variant, fault: Fault, bench: Bench) -> Fault | Unknown:
        if fault.difference:
            return super().located(variant, fault, bench)
        if name := variant.loses_gradient:
            frames = where_it_is_lost(_needing_gradients(variant.plain, ""), name, bench)
            if documented.has_no_gradient(variant.plain.case, frames, bench):
                return Unknown(Reason.NOT_APPLICABLE, "its documentation says that it gives no gradient")
            return replace(fault, frames=frames)
        frames, is_decomposition = origin_in_backward(variant.write(variant.plain), bench)
        why = "a decomposition has no gradient where two of its values are equal"
        return replace(fault, frames=frames, minor=why if is_decomposition and fault.assertion else None)


def gradient_case(lines: Lines, gradients: str, suffix: str = "", loss: str = _LOSS) -> Case:
    """Return a case that makes the call in its setup, and whose invocation is `gradients`."""
    case = _needing_gradients(lines, suffix)
    return replace(case, setup=f"{case.setup}\n{case.statement('output')}\n{loss}", invocation=gradients)


def _needing_gradients(lines: Lines, suffix: str) -> Case:
    return lines.written(
        lambda m: (
            f"{suffix}.requires_grad_()"
            if m.is_float and not (m.role and m.role.label)
            else suffix * (m.is_float or m.tensor is None)
        )
    )


def gradients_of(lines: Lines, bench: Bench, *, with_weights: bool = False) -> str | None:
    """Return the expression for the gradients of a call's outputs, or None if it has none.

    They are by its inputs. By its module's weights too if `with_weights`, or if no input can have one.
    """
    with bench.on(CPU):
        try:
            prepared = Prepared(_needing_gradients(lines, ""), CPU, 0)
            given = {name: value for name, value in prepared.variables.items() if name[0] != "_"}
            module = given.pop("module", None)
            inputs = (pair for name, value in given.items() for pair in named_tensors(value, name, 2))
            leaves = [name for name, tensor in inputs if tensor.requires_grad and tensor.is_leaf]
            outputs = named_tensors(prepared.invoke(), "output", depth=8)
        except RuntimeError as error:
            # An op may write to its input. Any other error is the setting's to show.
            return None if "leaf Variable" in str(error) else "output"
        losses = [
            f"loss({name}.real) + loss({name}.imag)" if tensor.is_complex() else f"loss({name})"
            for name, tensor in outputs
            if tensor.grad_fn
        ]
    has_weights = isinstance(module, nn.Module) and any(p.requires_grad for p in module.parameters())
    if has_weights and (with_weights or not leaves):
        leaves.append("*(p for p in module.parameters() if p.requires_grad)")
    if not losses or not leaves:
        return None
    return f"torch.autograd.grad({' + '.join(losses)}, [{', '.join(leaves)}], allow_unused=True)"
