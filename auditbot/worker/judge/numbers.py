"""Are these numbers wrong, or does rounding explain them?

This is the only place that compares numbers. `kernels.py` and `outputs.py` choose what to
compare, for one aten call and for a whole case.
"""

from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from auditbot.config.schema import ValuesConfig
from auditbot.records.verdicts import PASS, Difference, Reason, Verdict, differs, undecided
from auditbot.worker.tensors import widened

NOISY_RUNS = 3
# The rounding that a dtype explains, as a share of a result's largest value. Integers have none.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# In half precision the CPU's own error is near a hundredth, so a hundred times it would allow anything.
_HALF_ERROR_FACTOR = 4
# An error past this share of the largest value is never the same, however badly the CPU does.
_CEILING = 0.05

# For two runs on one device, as before and after an edit. Only the dtype's tolerance applies.
ON_ONE_DEVICE = ValuesConfig(error_factor=1, min_error=0, min_wrong_share=0, input_noise=0)


# Half a pixel in a thousand. For coordinates and matrices, where the call was given float32 ones.
HALF_A_PIXEL = ValuesConfig(error_factor=100, min_error=5e-4, min_wrong_share=0.05, input_noise=1e-6)


def half_limits(dtype: torch.dtype, *, for_geometry: bool = False) -> ValuesConfig:
    """Return the limits for a whole call in half precision, which rounds at every step, against float32.

    Coordinates must be as exact as rounding the inputs lets them be. An image may be off by much more.
    """
    noise = torch.finfo(dtype).eps / 2
    least = HALF_A_PIXEL.min_error + 2 * noise if for_geometry else 0.25
    return ValuesConfig(error_factor=10, min_error=least, min_wrong_share=0.05, input_noise=noise)


class NotComparable(Exception):
    """The runs that a verdict needs cannot be had. Its text says why."""


def judge(
    name: str,
    found: Tensor,
    expected: Tensor,
    limits: ValuesConfig,
    other_runs: Callable[[], Sequence[Tensor]] | None = None,
    must_hold: Tensor | None = None,
) -> Verdict:
    """Judge the output called `name` against the CPU's.

    `other_runs` gives that output from a run in float64, then from runs with noise on the inputs.
    They show how far rounding moves it. Without them, one element out of tolerance is wrong.
    `must_hold` marks differing elements that count however small their error is.
    """
    must_hold = must_hold if must_hold is not None and must_hold.any() else None
    if must_hold is None and is_close(found, expected, limits):
        return PASS
    try:
        reference, *noisy = other_runs() if other_runs else [expected]
    except NotComparable as why:
        return undecided(Reason.NOT_JUDGED, str(why))
    limits = limits if other_runs else replace(limits, min_wrong_share=0)
    return _weigh(name, found, [expected, *noisy], reference, limits, must_hold)


def _weigh(
    name: str,
    found: Tensor,
    runs: list[Tensor],
    reference: Tensor,
    limits: ValuesConfig,
    must_hold: Tensor | None,
) -> Verdict:
    """Weigh the device's distance from the reference against that of the CPU's `runs`."""
    expected = runs[0]
    if any(run.shape != reference.shape for run in runs):
        return undecided(Reason.ROUNDING, "it decides even their shape")
    cpu_errors = [_errors(run, reference) for run in runs]
    cpu_error, scale = max(map(_largest, cpu_errors)), scale_of(reference)
    if cpu_error == torch.inf:
        return undecided(Reason.ROUNDING, "it decides which of them are finite")
    if not _has_form_of(found, expected):
        return differs(Difference(name, None, cpu_error, scale, 1.0))

    errors = _errors(found, reference)
    least_share = limits.min_wrong_share
    if _is_exact(expected.dtype):
        # An integer has no small error. Where rounding moves some, many more must differ.
        close = allowed = 0.0
        least_share = max(least_share, limits.error_factor * max(_share(run > 0) for run in cpu_errors))
    else:
        # A result that should be zero has no scale of its own. Rounding moves it by all that it is.
        is_zero = scale <= 10 * cpu_error or not scale
        least = max(10 * limits.input_noise * is_zero, torch.finfo(expected.dtype).tiny)
        close = max(tolerance(expected.dtype, limits) * _scale_at_stake(found, expected), least)
        allowed = max(close, _error_factor(expected.dtype, limits) * cpu_error)
    wrong = errors > allowed
    if allowed and errors.numel() and float(reference.abs().median()) < allowed:
        # A few large values must not excuse the rest, so the typical error is weighed too.
        typical = max(float(run.median()) for run in cpu_errors) * limits.error_factor
        gross = errors > (reference.abs() / 2).clamp(min=max(typical, 10 * limits.input_noise))
        wrong = wrong | gross if len(runs) > 1 and _share(gross) > 0.5 else wrong
    if wrong.any() and _share(wrong) >= least_share:
        return _wrong(name, _largest(errors), cpu_error, scale, wrong)
    if must_hold is not None:
        steady = must_hold & torch.stack([run == reference.to(run.dtype) for run in runs]).all(0)
        if steady.any():
            return _wrong(name, _largest(errors[steady]), _largest(cpu_errors[0][steady]), scale, steady)
    if _largest(errors) <= max(close, min(allowed, _CEILING * scale)):
        return PASS
    return undecided(
        Reason.ROUNDING, "a few may sit on a threshold" if wrong.any() else "it moves them as much"
    )


def judge_exactly(name: str, found: Tensor, expected: Tensor) -> Verdict:
    """Judge an output in which no arithmetic had a part, such as the values that indices pick."""
    if not _has_form_of(found, expected):
        return differs(Difference(name, None, 0, scale_of(expected), 1.0))
    errors = _errors(found, expected)
    return _wrong(name, _largest(errors), 0, scale_of(expected), errors > 0) if errors.any() else PASS


def is_close(found: Tensor, expected: Tensor, limits: ValuesConfig) -> bool:
    """Tell whether every element is within the tolerance. It spares most results the other runs."""
    if not _has_form_of(found, expected):
        return False
    if torch.equal(found, expected):
        return True
    allowed = tolerance(expected.dtype, limits) * _scale_at_stake(found, expected)
    return largest_difference(found, expected) <= allowed


def _scale_at_stake(found: Tensor, expected: Tensor) -> float:
    """Return the largest value. Past 1, one that both have exactly does not count: it may be a mask."""
    scale = scale_of(expected)
    return scale if scale <= 1 else max(scale_of(expected[found != expected]), 1)


def tolerance(dtype: torch.dtype, limits: ValuesConfig) -> float:
    if _is_exact(dtype):
        return 0
    real = dtype.to_real()
    return max(TOLERANCE.get(real) or torch.finfo(real).eps, limits.min_error)


def with_noise(tensor: Tensor, limits: ValuesConfig, generator: torch.Generator) -> Tensor:
    """Return a tensor moved by about as much as rounding moves it."""
    if _is_exact(tensor.dtype):
        return tensor.clone()
    size = max(limits.input_noise, torch.finfo(tensor.dtype).eps / 2)
    step = size * torch.randn(tensor.shape, generator=generator, device="cpu")
    return (widened(tensor) * (1 + step.double())).to(tensor.dtype)


def largest_difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    is_equal = found.dtype == expected.dtype and torch.equal(found, expected)  # which is far quicker to tell
    return 0.0 if is_equal else _largest(_errors(found, expected))


def scale_of(tensor: Tensor) -> float:
    return _largest(
        (tensor.abs() if tensor.is_complex() else tensor).double().abs().nan_to_num(nan=0, posinf=0)
    )


def explain(found: Difference, beside: str = "the CPU is off by") -> str:
    if found.expected:
        return f"{found.output} is {found.found}, and should be {found.expected}"
    if found.device_error is None:
        return f"{found.output} has another shape or dtype than it should, or NaN or inf in other places"
    return (
        f"{found.output} is off by up to {found.device_error:.3g} in {found.wrong_share:.0%} of its values; "
        f"{beside} {found.cpu_error:.3g}, and the largest value is {found.scale:.3g}"
    )


def _wrong(name: str, error: float, cpu_error: float, scale: float, elements: Tensor) -> Verdict:
    size = None if error == torch.inf else error
    return differs(Difference(name, size, cpu_error, scale, _share(elements)))


def _has_form_of(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and found.dtype == expected.dtype


def _is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _error_factor(dtype: torch.dtype, limits: ValuesConfig) -> float:
    return (
        limits.error_factor if dtype.to_real().itemsize > 2 else min(limits.error_factor, _HALF_ERROR_FACTOR)
    )


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return absolute errors: none where both are NaN or the same infinity, endless where one is."""
    if _is_exact(found.dtype):  # Past 2^53, float64 cannot tell neighbours apart.
        return (found.double() - expected.double()).abs().clamp(min=1) * (found != expected)
    found, expected = widened(found), widened(expected)
    agree = (found == expected) | (found.isnan() & expected.isnan())
    return (found - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(agree, 0)


def _largest(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _share(marked: Tensor) -> float:
    return float(marked.sum()) / max(marked.numel(), 1)
