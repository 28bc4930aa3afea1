"""Judges one tensor from the device against a float64 reference and the CPU's own error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from auditbot.config.schema import ValuesConfig
from auditbot.records.measurements import Difference


def is_close(device: Tensor, cpu: Tensor, limits: ValuesConfig) -> bool:
    """A quick test that spares most results the float64 run."""
    if device.shape != cpu.shape or device.dtype != cpu.dtype:
        return False
    if torch.equal(device, cpu):
        return True
    return bool(_errors(device, cpu).max() <= limits.min_error * scale_of(cpu))


def difference(
    name: str, device: Tensor, cpu: Sequence[Tensor], reference: Tensor, limits: ValuesConfig
) -> Difference | None:
    """Return how the device is wrong, if it is. `cpu` has a plain run, then runs on noisy inputs."""
    if any(run.shape != reference.shape for run in cpu):
        return None  # Even the shape hangs on rounding.
    scale = scale_of(reference)
    cpu_error = max(_largest(_errors(run, reference)) for run in cpu)
    if cpu_error == float("inf"):
        return None
    if device.shape != reference.shape or device.dtype != cpu[0].dtype:
        return Difference(name, None, cpu_error, scale, 1.0)
    errors = _errors(device, reference)
    # The last term is for a result that should be zero, and has no scale of its own.
    allowed = max(limits.error_factor * cpu_error, limits.min_error * scale, 10 * limits.input_noise)
    wrong_share = float((errors > allowed).sum()) / max(errors.numel(), 1)
    if wrong_share == 0 or wrong_share < limits.min_wrong_share:
        return None
    largest = _largest(errors)
    return Difference(name, None if largest == float("inf") else largest, cpu_error, scale, wrong_share)


def largest_difference(found: Tensor, expected: Tensor) -> float:
    return _largest(_errors(found, expected)) if found.shape == expected.shape else float("inf")


def as_set(tensor: Tensor) -> Tensor:
    """Return a tensor's values in an order of their own."""
    return _wide(tensor).flatten().sort().values


def _wide(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()).double() if tensor.is_complex() else tensor.double()


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return absolute errors: none where both are NaN or the same infinity, endless where one is."""
    found, expected = _wide(found), _wide(expected)
    agree = (found == expected) | (found.isnan() & expected.isnan())
    return (found - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(agree, 0)


def scale_of(tensor: Tensor) -> float:
    return _largest(_wide(tensor).abs().nan_to_num(nan=0, posinf=0))


def _largest(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def explain(found: Difference) -> str:
    if found.device_error is None:
        return f"{found.output} differs from the CPU's in its shape, its dtype, or where it is not finite"
    return (
        f"{found.output} is off by up to {found.device_error:.3g} in {found.wrong_share:.0%} of its values; "
        f"the CPU is off by {found.cpu_error:.3g}, and the largest value is {found.scale:.3g}"
    )
