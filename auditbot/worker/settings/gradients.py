"""Finds gradients that are lost, and the line at which one is lost or stops being finite."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from auditbot.protocol import aten_facts
from auditbot.records.base import Frame
from auditbot.records.cases import Case
from auditbot.worker.bench import CASE_ERRORS, CPU, Bench, Prepared
from auditbot.worker.tensors import flat_tensors, named_tensors

# Of an input's largest value. It is less than one step of an 8-bit image, and far more than rounding.
_STEP = 1e-3
_MAX_BEND = 0.05  # by which the changes to either side of the input may differ
_READS = (Tensor.item, Tensor.tolist, Tensor.__float__)


def lost_gradients(case: Case, bench: Bench) -> Iterator[tuple[str, list[str]]]:
    """Yield each input whose gradient is absent or zero, with the outputs that vary smoothly with it.

    It goes by the CPU. Inputs that require a gradient in `case` are tried.
    """
    with suppress(*CASE_ERRORS):
        with bench.on(CPU):
            prepared = Prepared(case, CPU, 0)
            inputs = {
                n: v for n, v in prepared.variables.items() if isinstance(v, Tensor) and v.requires_grad
            }
            output = prepared.invoke()
            if any(tensor.dtype == torch.int64 for _, tensor in named_tensors(output, "")):
                return  # An op that returns indices makes a choice, and nobody trains through its scores.
            outputs = _floats_in(output)
            # The weights are unequal, since a softmax has no gradient for its plain sum.
            losses = [(t * torch.rand_like(t)).sum() for t in outputs.values() if t.requires_grad]
            gradients = torch.autograd.grad(losses, [*inputs.values()], allow_unused=True) if losses else ()
        reached = {name for name, g in zip(inputs, gradients, strict=False) if g is not None and g.any()}
        for name in (name for name in inputs if name not in reached):
            below, above = (_outputs_beside(case, name, step, bench) for step in (-_STEP, _STEP))
            if smooth := [
                key for key, t in outputs.items() if _is_smooth(below[key], t.detach(), above[key])
            ]:
                yield name, smooth


def _floats_in(output: object) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named_tensors(output, "output") if tensor.is_floating_point()}


def _outputs_beside(case: Case, name: str, step: float, bench: Bench) -> dict[str, Tensor]:
    with bench.on(CPU):
        prepared = Prepared(case, CPU, 0)
        values = prepared.variables[name].data
        direction = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
        values += step * float(values.abs().max()) * direction
        return {key: tensor.detach() for key, tensor in _floats_in(prepared.invoke()).items()}


def _is_smooth(below: Tensor, middle: Tensor, above: Tensor) -> bool:
    """A result that moves in steps, as a rounded one does, changes unlike on the two sides."""
    if not below.shape == middle.shape == above.shape:
        return False
    rise, bend = (above - middle).norm(), (above - 2 * middle + below).norm()
    return bool(rise > _STEP / 100 * middle.norm() and bend < _MAX_BEND * rise)


def where_it_is_lost(case: Case, name: str, bench: Bench) -> tuple[Frame, ...]:
    """Return the stack at which an input's values first go on without their gradient."""
    cuts: list[tuple[bool, tuple[Frame, ...]]] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            called = getattr(function, "__name__", "")
            # `zeros_like` and `new_ones` take only the form of a tensor, and `to` that of its second.
            sources = flat_tensors(args[:1] if called in ("to", "type_as", "expand_as") else args)
            if (
                any(t.requires_grad for t in sources)
                and "_like" not in called
                and not called.startswith("new_")
            ):
                is_cut = any(t.is_floating_point() and not t.requires_grad for t in flat_tensors(result))
                if is_cut or function in _READS:
                    cuts.append((not is_cut, bench.source.stack()))
            return result

    with suppress(*CASE_ERRORS), bench.on(CPU):
        prepared = Prepared(case, CPU, 0)
        for other, value in prepared.variables.items():
            if other != name and isinstance(value, Tensor | torch.nn.Module):
                value.requires_grad_(False)
        with Watch():
            prepared.invoke()
    return min(cuts, key=lambda cut: cut[0], default=(False, ()))[1]  # A read is often only a check.


def origin_in_backward(case: Case, bench: Bench) -> tuple[tuple[Frame, ...], bool]:
    """Return the forward line whose gradient raises or stops being finite, and if it decomposes a matrix.

    torch's anomaly mode keeps that line on each node, and warns of it when the node raises.
    """
    recording, texts = warnings.catch_warnings(record=True, action="always"), []
    anomalies = torch.autograd.set_detect_anomaly(True, check_nan=False)
    with recording as said, suppress(*CASE_ERRORS), anomalies, bench.on(bench.device.type):
        prepared = Prepared(case, bench.device.type, 0)
        origins = _watch_nodes([tensor for _, tensor in named_tensors(prepared.variables["output"], "", 8)])
        prepared.invoke()
        # A leaf's node has no successor. An inf that a later node masks never reaches one.
        reached = (origin for node, origin in origins.items() if not node.next_functions)
        texts += [node.name() + "\n" + "".join(node.metadata["traceback_"]) for node in reached]  # type: ignore[index]
    for text in (*texts, *(str(warning.message) for warning in said or ())):
        if frames := bench.source.printed_frames(text):
            functions = (f"{name.title().replace('_', '')}Backward" for name in aten_facts.DECOMPOSITIONS)
            return frames, any(function in text for function in functions)
    return (), False


def _watch_nodes(outputs: Sequence[Tensor]) -> dict[Node, Node]:
    """Return what a backward pass fills: each node that gets NaN or inf, with the node that first made it."""
    origins: dict[Node, Node] = {}

    def note(node: Node, gradients: Sequence[Tensor | None], _: object) -> None:
        for (following, _), gradient in zip(node.next_functions, gradients, strict=False):
            if following and gradient is not None and not gradient.isfinite().all():
                origins.setdefault(following, origins.get(node, node))

    waiting, seen = {tensor.grad_fn for tensor in outputs}, set[Node | None]()
    while waiting := waiting - seen - {None}:
        seen |= waiting
        for node in filter(None, waiting):
            node.register_hook(functools.partial(note, node))
        waiting = {following for node in filter(None, waiting) for following, _ in node.next_functions}
    return origins
