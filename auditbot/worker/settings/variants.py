"""Rewrites the lines of a plain case for a setting, and for the inputs on which settings tend to fail."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import nn

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case, Setting
from auditbot.worker.bench import CPU, Bench, Prepared
from auditbot.worker.settings.lines import MOVE, Change, Lines, Moved
from auditbot.worker.tensors import named_tensors

_MAX_OUTPUTS = 4
_SMALL = 64  # elements of a side argument
_CASTS = {torch.float16: ".half()", torch.bfloat16: ".bfloat16()"}


@dataclass(frozen=True)
class Way:
    """One way to run a call in a setting."""

    plain: Lines  # the same input in the plain call, which must pass and be finite
    write: Callable[[Lines], Case]
    inputs: str | None = None  # for people; None for the call's own
    dtype: torch.dtype = torch.float32  # the narrowest that its results may have
    is_side_argument: bool = False
    # What gives the values that it is judged against. It must work on the device, as `before` must.
    write_reference: Callable[[Lines], Case] = Lines.written
    write_before: Callable[[Lines], Case] = Lines.written


def ways(job: TrySetting, bench: Bench) -> Iterator[Way]:
    """Yield the call on its own input first."""
    return _SETTINGS[job.case.setting](Lines.of(job.case), job, bench)


def _special(
    lines: Lines, job: TrySetting, names: Sequence[str] | None = None
) -> Iterator[tuple[str | None, Lines]]:
    """Yield the call's own input, then each special one that applies to it."""
    yield None, lines
    if not job.special_inputs:
        return
    edits = _special_inputs(lines)
    for name in names or edits:
        if (changed := lines.with_values(edits[name])).values != lines.values:
            yield name, changed
    if job.wide and not names:
        yield "a width past 2,048", Lines.of(replace(job.wide, setting=job.case.setting))


def _special_inputs(lines: Lines) -> dict[str, Change]:
    first = lines.main

    def images(template: str) -> Change:
        # A flat image or a zero vector is ordinary. Points or a matrix of one value are just invalid.
        shape = first.shape if first else ()
        is_ordinary = shape[-1] > 8 if len(shape) > 2 else math.prod(shape) <= 8
        return lambda m: template.format(shape=shape) if is_ordinary and lines.is_like_main(m) else None

    def identity(m: Moved) -> str | None:
        is_matrix = m.is_float and len(m.shape) in (2, 3) and m.shape[-2] <= m.shape[-1] <= 4
        return f"torch.eye{m.shape[-2:]}.repeat{(*m.shape[:-2], 1, 1)}" if is_matrix else None

    def near_the_first(m: Moved) -> str | None:
        if not first or not lines.is_like_main(m) or sum(map(lines.is_like_main, lines.moved)) < 2:
            return None
        ramp = f"torch.rand({m.shape}, generator=torch.Generator().manual_seed(0)) / 4"
        return ramp if m.name == first.name else f"{ramp} + 0.002"

    def in_pixels(m: Moved) -> str | None:
        are_points = lines.is_like_main(m) and len(m.shape) == 3 and m.shape[1] > 4 and m.shape[2] == 2
        # A matrix beside them would have to be in pixels too.
        are_alone = all(len(other.shape) < 3 or lines.is_like_main(other) for other in lines.moved)
        return (
            f"({m.source}) * 500" if are_points and are_alone and m.source.startswith("torch.rand(") else None
        )

    def large_labels(m: Moved) -> str | None:
        return f"({m.source}) * 3000" if m.tensor is not None and m.tensor.dtype == torch.int64 else None

    return {
        "zeros": images("torch.zeros({shape})"),
        "a flat input": images("torch.full({shape}, 0.5)"),
        "a nearly flat input": images("0.8 + 0.02 * torch.rand({shape})"),
        "an identity matrix": identity,
        "two nearly equal inputs": near_the_first,
        "points in pixels": in_pixels,
        "large labels": large_labels,
    }


def _cast(lines: Lines, dtype: torch.dtype, only: Callable[[Moved], bool] = lambda _: True) -> Case:
    case = lines.written(lambda m: _CASTS[dtype] if (m.is_float or m.tensor is None) and only(m) else None)
    return replace(case, invocation=case.invocation.replace("dtype=torch.float32", f"dtype={dtype}"))


def _half(dtype: torch.dtype, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    # bfloat16 has the range of float32, so only what cancels can trouble it.
    names = None if dtype == torch.float16 else ["a nearly flat input"]
    for name, plain in _special(lines, job, names):
        yield Way(plain, functools.partial(_cast, dtype=dtype), name, dtype)
    has_image = lines.main and len(lines.main.shape) > 3
    for side in _sides(lines) if has_image and dtype == torch.float16 else ():
        if side.is_float and side.shape[-2:] != lines.main.shape[-2:]:  # type: ignore[union-attr]
            write = functools.partial(_cast, dtype=dtype, only=lambda m, side=side: m.name != side.name)  # type: ignore[misc]
            before = functools.partial(_cast, dtype=dtype)
            yield Way(lines, write, f"`{side.name}` in float32", dtype, True, write_before=before)


def _autocast(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    def write(plain: Lines) -> Case:
        return replace(plain.written(), context="torch.autocast(device, dtype=torch.float16)")

    for name, plain in _special(
        lines, job, ["zeros", "a nearly flat input", "two nearly equal inputs", "points in pixels"]
    ):
        yield Way(plain, write, name, torch.float16)


def _backward(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    gradients = _gradients_of(_needing_gradients(lines, ""), bench)

    def write(cast: str, plain: Lines) -> Case:
        case = _needing_gradients(plain, cast)
        return replace(case, setup=f"{case.setup}\n{case.statement('output')}", invocation=gradients)

    if not gradients:
        return
    wide, half = functools.partial(write, ""), functools.partial(write, ".half()")
    for name, plain in _special(lines, job, ["zeros", "a flat input", "an identity matrix"]):
        yield Way(plain, wide, name, write_reference=wide)
        if not name or job.special_inputs:
            before = functools.partial(_cast, dtype=torch.float16)
            yield Way(plain, half, f"{name or 'its input'} in float16", torch.float16, False, wide, before)


def _needing_gradients(lines: Lines, cast: str) -> Case:
    return lines.written(lambda m: f"{cast}.requires_grad_()" if m.is_float else cast * (m.tensor is None))


def _gradients_of(case: Case, bench: Bench) -> str | None:
    """Return the expression for the gradients of a call's outputs, or None if it has none."""
    with bench.on(CPU):
        try:
            prepared = Prepared(case, CPU, 0)
            inputs = [
                pair
                for name, value in prepared.variables.items()
                if name[0] != "_"
                for pair in named_tensors(value, name, 2)
            ]
            leaves = [
                name
                for name, tensor in inputs
                if tensor.requires_grad and tensor.is_leaf and name[:7] != "module."
            ]
            outputs = named_tensors(prepared.invoke(), "output")
        except (
            RuntimeError
        ) as error:  # An op may write to its input. Any other error is the setting's to show.
            return None if "leaf Variable" in str(error) else "output"
        sums = [
            f"{name}.float().sum()"
            for name, t in outputs
            if t.grad_fn and t.is_floating_point() and _is_expression(name)
        ]
    module = prepared.variables.get("module")
    if not leaves and isinstance(module, nn.Module) and any(p.requires_grad for p in module.parameters()):
        leaves = ["*(p for p in module.parameters() if p.requires_grad)"]
    if not sums or not leaves:
        return None
    return f"torch.autograd.grad({' + '.join(sums[:_MAX_OUTPUTS])}, [{', '.join(leaves)}], allow_unused=True)"


def _is_expression(name: str) -> bool:
    return not any(part[:1].isdigit() for part in name.split("."))


def _strided(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    def swapping(swap: str, rank: int) -> Callable[[Lines], Case]:
        return lambda plain: plain.written(
            lambda m: f"{swap}.contiguous(){swap}" if len(m.shape) >= rank else None
        )

    yield Way(lines, swapping(".mT", 2))
    if job.special_inputs and lines.main and len(lines.main.shape) > 2:
        yield Way(lines, swapping(".transpose(0, 1)", 3), "the first two axes swapped")
        clips = lines.with_values(
            lambda m: f"torch.stack([{m.source}] * 2)" if lines.is_like_main(m) else None
        )
        yield Way(clips, swapping(".transpose(0, 1)", 3), "one more leading axis, swapped with the next")


def _channels_last(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    formats = {
        4: ".contiguous(memory_format=torch.channels_last)",
        5: ".contiguous(memory_format=torch.channels_last_3d)",
    }
    yield Way(lines, lambda plain: plain.written(lambda m: formats.get(len(m.shape))))


def _sides(lines: Lines) -> list[Moved]:
    """Return the call's tensors, without the first argument: the op works on that one."""
    first = re.match(r"(?!module\.)[\w.]+\((\w+)", lines.case.invocation)
    return [m for m in lines.moved if m.tensor is not None and m.name not in ("module", first and first[1])]


def _side_arguments(lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Way]:
    def leaving(name: str, cast: str) -> Callable[[Lines], Case]:
        return lambda plain: plain.written(move=lambda m: cast if m.name == name else MOVE)

    for side in _sides(lines):
        is_small = 0 < math.prod(side.shape) <= _SMALL and len(side.shape) <= 2
        has_more = any(len(other.shape) > len(side.shape) for other in lines.moved)
        if is_small and (has_more or "device=" in job.case.invocation):
            on_cpu = leaving(side.name, "")
            yield Way(lines, on_cpu, f"`{side.name}` on the CPU", is_side_argument=True)
            if side.is_float:
                name = f"`{side.name}` on the CPU in float64"
                yield Way(
                    lines, leaving(side.name, ".double()"), name, is_side_argument=True, write_before=on_cpu
                )


_SETTINGS: dict[Setting, Callable[[Lines, TrySetting, Bench], Iterator[Way]]] = {
    Setting.FLOAT16: functools.partial(_half, torch.float16),
    Setting.BFLOAT16: functools.partial(_half, torch.bfloat16),
    Setting.AUTOCAST: _autocast,
    Setting.BACKWARD: _backward,
    Setting.STRIDED: _strided,
    Setting.CHANNELS_LAST: _channels_last,
    Setting.SIDE_ARGUMENTS: _side_arguments,
}
