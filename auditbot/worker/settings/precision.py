"""The settings float16, bfloat16 and autocast."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator

import torch
from msgspec.structs import replace

from auditbot.protocol.messages import TrySetting
from auditbot.records.cases import Case
from auditbot.records.measurements import WIDER_DTYPE, Fault, is_about_nan
from auditbot.records.verdicts import Reason, Unknown
from auditbot.worker.bench import Bench
from auditbot.worker.judge.numbers import HALF_A_PIXEL, half_limits
from auditbot.worker.judge.results import Result
from auditbot.worker.settings.inputs import STRIP, real_values, risky_inputs, special_inputs
from auditbot.worker.settings.lines import Lines, Moved
from auditbot.worker.settings.ranges import Step, steps_in_half
from auditbot.worker.settings.rules import Observed, SettingRules, Variant

_LAYERS = ("aten::convolution", "aten::addmm")
_CASTS = {torch.float16: ".half()", torch.bfloat16: ".bfloat16()"}


def cast(
    lines: Lines, dtype: torch.dtype, chosen: Callable[[Moved], bool] = lambda _: True, then: str = ""
) -> Case:
    """Return the case with its floating inputs and its module in a half dtype, or only the chosen ones."""
    case = lines.written(
        lambda m: _CASTS[dtype] + then if (m.is_float or m.tensor is None) and chosen(m) else None
    )
    return case if then else replace(case, invocation=case.invocation.replace("torch.float32", str(dtype)))


class _Precision(SettingRules):
    named_by = re.compile(r"float16|half[- ]precision|autocast", re.IGNORECASE)

    def located(self, variant: Variant, fault: Fault, bench: Bench) -> Fault | Unknown:
        """Add the kernel at which half precision first fails."""
        reference = variant.write_reference(variant.plain)
        in_half, narrowing = steps_in_half(variant.write(variant.plain), reference, variant.dtype, bench)
        rounding: Step | None = None
        if fault.difference and variant.limits == HALF_A_PIXEL:
            if any(step.kernel in _LAYERS for step in in_half):
                return Unknown(Reason.ROUNDING, "it has learned layers, for which half precision is meant")
            if not (rounding := max(narrowing, key=lambda step: step.largest, default=None)):
                return Unknown(Reason.ROUNDING, "it computes with a half argument, and narrows no other")
        elif variant.plain.name == STRIP and not is_about_nan(fault.error):
            exact = 2 / torch.finfo(variant.dtype).eps
            rounding = next((step for step in (*narrowing, *in_half) if step.largest > exact), None)
        if rounding:
            return replace(fault, frames=rounding.frames, trouble=rounding.as_trouble())
        found = super().located(variant, fault, bench)
        if isinstance(found, Unknown) or not found.frames:
            return found
        # The line that gives the NaN is often healthy, and divides by what vanished above it.
        before = (s for s in in_half if s.how and s.frames[-1].function == found.frames[-1].function)
        first = min(
            before, key=lambda step: ("overflows", "vanishes", "swallows").index(step.how), default=None
        )
        return replace(found, frames=first.frames, trouble=first.as_trouble()) if first else found


class HalfPrecision(_Precision):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        # bfloat16 has the range of float32, so only its few digits can trouble it.
        is_float16 = self._dtype == torch.float16
        yield from map(
            self._variant, special_inputs(lines, job, None if is_float16 else ["a nearly flat input"])
        )
        for real in real_values(lines):
            yield self._variant(real, is_geometry=real.is_geometry)
            yield from self._one_half_argument(real) if real.is_geometry and not is_float16 else ()
        for risky in risky_inputs(lines, job, bench):
            if is_float16 or risky.name == STRIP:
                yield self._variant(risky, is_geometry=risky.is_geometry)
            if (
                not is_float16
                and risky.name == STRIP
                and any(m.role and m.role.position for m in risky.moved)
            ):
                variant = self._variant(risky, lambda m, of=risky: m.tensor is None or of.is_like_main(m))  # type: ignore[misc]
                yield dataclasses.replace(variant, twist="beside float32 coordinates", may_be_refused=True)
        yield from self._one_float32_argument(lines) if is_float16 else ()
        labels = [m for m in lines.moved if m.role and m.role.label and m.parameter.startswith("target")]
        if is_float16 and labels:  # Under autocast a model's predictions are half, and its targets are not.
            variant = self._variant(lines, lambda m: m not in labels)
            write_before = functools.partial(cast, dtype=self._dtype)
            yield dataclasses.replace(variant, twist="float32 targets", write_before=write_before)

    def _variant(
        self, plain: Lines, chosen: Callable[[Moved], bool] = lambda _: True, *, is_geometry: bool = False
    ) -> Variant:
        write = functools.partial(cast, dtype=self._dtype, chosen=chosen)
        return Variant(
            plain=plain,
            write=write,
            write_reference=functools.partial(write, then=".float()"),
            dtype=self._dtype,
            limits=half_limits(self._dtype, for_geometry=is_geometry),
        )

    def _one_half_argument(self, lines: Lines) -> Iterator[Variant]:
        """Such as a calibration that was cast with its model, beside float32 points."""
        is_alone = sum(m.is_float for m in lines.moved) < 2
        for half in (m for m in lines.moved if m.role and not m.role.is_many and not is_alone):
            variant = self._variant(lines, functools.partial(operator.is_, half))
            twist = f"and only `{half.parameter}` in half precision"
            yield dataclasses.replace(variant, twist=twist, limits=HALF_A_PIXEL, may_be_refused=True)

    def _one_float32_argument(self, lines: Lines) -> Iterator[Variant]:
        """Such as a kernel beside a half image."""
        image = lines.main
        for side in lines.side_arguments if image and len(image.shape) > 3 else ():
            if image and side.is_float and side.shape[-2:] != image.shape[-2:]:
                yield dataclasses.replace(
                    self._variant(lines, lambda m, name=side.name: m.name != name),  # type: ignore[misc]
                    twist=f"`{side.name}` in float32",
                    side_argument=side.name,
                    write_before=functools.partial(cast, dtype=self._dtype),
                )

    def judge(self, variant: Variant, found: Result, compare: Callable[[], Observed]) -> Observed:
        dtypes = {name: tensor.dtype for name, tensor in found.tensors.items() if tensor.is_floating_point()}
        if variant.limits == HALF_A_PIXEL and variant.dtype in dtypes.values():
            return Observed(
                doubt=Unknown(Reason.NOT_APPLICABLE, "the result takes the half argument's dtype")
            )
        observed = compare()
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


class Autocast(_Precision):
    def variants(self, lines: Lines, job: TrySetting, bench: Bench) -> Iterator[Variant]:
        names = ["zeros", "a nearly flat input", "two nearly equal inputs", "points in pixels"]
        for plain in special_inputs(lines, job, names):
            yield _under_autocast(plain, torch.float16)
        yield _under_autocast(lines, torch.bfloat16)
        for real in real_values(lines):
            yield from (_under_autocast(real, dtype, is_geometry=real.is_geometry) for dtype in _CASTS)
        for risky in risky_inputs(lines, job, bench):
            yield _under_autocast(risky, torch.float16, is_geometry=risky.is_geometry)


def _under_autocast(plain: Lines, dtype: torch.dtype, *, is_geometry: bool = False) -> Variant:
    return Variant(
        plain=plain,
        write=lambda lines: replace(lines.written(), context=f"torch.autocast(device, dtype={dtype})"),
        twist="" if dtype == torch.float16 else "and " * bool(plain.name) + "`dtype=torch.bfloat16`",
        dtype=dtype,
        limits=HALF_A_PIXEL if is_geometry else half_limits(dtype),
    )
