"""The settings float16, bfloat16 and autocast."""

import functools
import re
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.records.measurements import WIDER_DTYPE, Fault
from auditbot.worker.bench import Bench
from auditbot.worker.judge.results import Result
from auditbot.worker.settings.lines import Lines
from auditbot.worker.settings.rules import Observed, SettingRules, Variant, with_special_inputs

_CASTS = {torch.float16: ".half()", torch.bfloat16: ".bfloat16()"}
_NAMED_BY = re.compile(r"float16|half[- ]precision|autocast", re.IGNORECASE)


def cast(lines: Lines, dtype: torch.dtype, spared: str | None = None) -> Case:
    """Return the case with its floating inputs and its module in a half dtype, but for one argument."""
    case = lines.written(
        lambda m: _CASTS[dtype] if (m.is_float or m.tensor is None) and m.name != spared else None
    )
    return replace(case, invocation=case.invocation.replace("torch.float32", str(dtype)))


class HalfPrecision(SettingRules):
    named_by = _NAMED_BY

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        dtype, image = self._dtype, lines.main
        write = functools.partial(cast, dtype=dtype)
        # bfloat16 has the range of float32, so only what cancels can trouble it.
        names = None if dtype == torch.float16 else ["a nearly flat input"]
        for name, plain in with_special_inputs(lines, job, names):
            yield Variant(plain=plain, write=write, inputs=name, dtype=dtype)
        if not image or len(image.shape) < 4 or dtype != torch.float16:
            return
        for side in lines.side_arguments:
            if side.is_float and side.shape[-2:] != image.shape[-2:]:
                yield Variant(
                    plain=lines,
                    write=functools.partial(write, spared=side.name),
                    inputs=f"`{side.name}` in float32",
                    dtype=dtype,
                    side_argument=side.name,
                    write_before=write,
                )

    def judge(self, variant: Variant, found: Result, compare: Callable[[], Observed]) -> Observed:
        observed = compare()
        dtypes = {name: tensor.dtype for name, tensor in found.tensors.items() if tensor.is_floating_point()}
        if (
            observed.fault
            or variant.inputs
            or not variant.plain.main
            or {*dtypes.values()} != {torch.float32}
        ):
            return observed
        name = next(iter(dtypes))
        wider = Fault(
            kind="wrong-result",
            error=f"{name} comes back in float32",
            assertion=f"assert {name}.dtype == {self._dtype}",
            minor=WIDER_DTYPE,
        )
        return Observed(wider, observed.doubt)


class Autocast(SettingRules):
    named_by = _NAMED_BY

    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        def write(plain: Lines) -> Case:
            return replace(plain.written(), context="torch.autocast(device, dtype=torch.float16)")

        names = ["zeros", "a nearly flat input", "two nearly equal inputs", "points in pixels"]
        for name, plain in with_special_inputs(lines, job, names):
            yield Variant(plain=plain, write=write, inputs=name, dtype=torch.float16)
