"""Which of a kernel's outputs must agree between devices, and when none has to."""

from typing import Any

import torch
from torch import Tensor

from auditbot.worker.core import aten
from auditbot.worker.core.tensors import flat_tensors
from auditbot.worker.judge.values import widened
from auditbot.worker.kernels import ops

# They depend on how a solver pivots, or are for the backward pass alone.
_WORKSPACES = {"LU", "pivots", "info", "reserve", "buffer"}
_SOLVERS = ("linalg", "cholesky", "solve", "inverse", "lu")
# Into integers, they may round either way.
_INTERPOLATE = ("linspace", "logspace", "upsample")
_MAX_CONDITION = 1e4


def is_random(op: Any, arguments: dict[str, Any]) -> bool:
    return aten.is_random(op) or any(value for name, value in arguments.items() if name.startswith("dropout"))


def comparable(op: Any, arguments: dict[str, Any], result: Any) -> dict[str, Tensor]:
    """Return what is unique about a result on the CPU, each under the expression that gives it."""
    if isinstance(result, Tensor):
        outputs = {"result": result}
    elif isinstance(result, list | tuple):
        outputs = {f"result[{i}]": part for i, part in enumerate(result) if isinstance(part, Tensor)}
    else:
        outputs = {} if result is None else {"torch.tensor(result)": torch.tensor(result)}
    if aten.is_decomposition(op):
        return _invariants(aten.short_name(op), flat_tensors(result)) or outputs
    wanted = arguments.get("output_mask") or [name not in _WORKSPACES for name in ops.output_names(op)]
    for index, is_wanted in enumerate(wanted):
        if not is_wanted:
            outputs.pop(f"result[{index}]", None)
    name = aten.short_name(op)
    if (aten.breaks_ties(op) or "max" in name.split("_")) and "backward" not in name:
        return _without_ties(outputs, arguments)
    return outputs


def _invariants(name: str, parts: list[Tensor]) -> dict[str, Tensor]:
    """Factors are unique only up to sign, order or basis. Their values and their product are unique."""
    if "lstsq" in name:
        return {"result[0]": parts[0]}
    if "svd" in name and len(parts) == 3:
        left, values, right = parts
        if not left.numel():
            return {"result[1]": values}
        rank = values.shape[-1]
        product = f"result[0][..., :{rank}] * result[1][..., None, :] @ result[2][..., :{rank}, :]"
        return {"result[1]": values, product: left[..., :rank] * values[..., None, :] @ right[..., :rank, :]}
    if "eigh" in name and len(parts) == 2:
        values, vectors = parts
        if not vectors.numel():
            return {"result[0]": values}
        product = "result[1] * result[0][..., None, :] @ result[1].mH"
        return {"result[0]": values, product: vectors * values[..., None, :] @ vectors.mH}
    if "eig" in name and parts[0].is_complex():
        source = "result" if len(parts) == 1 else "result[0]"
        return {f"torch.view_as_real({source}).sort(-2).values": torch.view_as_real(parts[0]).sort(-2).values}
    if "qr" in name and len(parts) == 2:
        orthogonal, triangle = parts
        if not orthogonal.numel():
            return {"result[1].mH @ result[1]": triangle.mH @ triangle}
        return {
            "result[0] @ result[1]": orthogonal @ triangle,
            "result[0].mH @ result[0]": orthogonal.mH @ orthogonal,
        }
    return {}


def _without_ties(outputs: dict[str, Tensor], arguments: dict[str, Any]) -> dict[str, Tensor]:
    if arguments.get("sorted") is False:
        name, values = next(iter(outputs.items()))
        return {f"{name}.flatten().sort().values": values.flatten().sort().values}
    if arguments.get("stable") or all(output.dtype != torch.int64 for output in outputs.values()):
        return outputs
    source = flat_tensors([*arguments.values()])[0]
    if len(widened(source).unique()) == source.numel():
        return outputs
    # Any of the equal values may be picked. A lone output is the indices; else they follow the values.
    return {
        name: output for name, output in outputs.items() if output.dtype != torch.int64 or name == "result[0]"
    }


def why_unspecified(op: Any, arguments: dict[str, Any], outputs: dict[str, Tensor]) -> str | None:
    """Return why torch promises no particular result for these inputs."""
    name, tensors = aten.short_name(op), flat_tensors([*arguments.values()])
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    first = next(iter(outputs.values()))
    gives_integers = not (first.is_floating_point() or first.is_complex() or first.dtype == torch.bool)
    if not all(tensor.isfinite().all() for tensor in floats) and (gives_integers or not ops.is_pointwise(op)):
        return "an input is not finite"
    if gives_integers and not all(_fits(tensor, first.dtype) for tensor in floats):
        return "a value is out of the integer type's range"
    if gives_integers and any(word in name for word in _INTERPOLATE):
        return "integers may be rounded either way"
    if gives_integers and "pow" in name and any((tensor < 0).any() for tensor in tensors[1:]):
        return "an integer has a negative power"
    if aten.writes_a_place_twice(op, arguments):
        return "an index is written twice"
    is_solver = set(name.split("_")) & set(_SOLVERS) and ("lstsq" in name or not aten.is_decomposition(op))
    if is_solver and floats and _is_near_singular(floats[0]):
        return "the matrix is singular, or nearly"
    return None


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    real, limits = tensor.real.double(), torch.iinfo(dtype)
    return bool(((real >= limits.min) & (real <= float(limits.max))).all())


def _is_near_singular(matrix: Tensor) -> bool:
    if matrix.dim() < 2 or not matrix.numel():
        return False
    return not bool((torch.linalg.cond(widened(matrix)) < _MAX_CONDITION).all())
