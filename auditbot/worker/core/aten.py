"""Watching aten calls. Outside the emulator, this is the one user of torch's private dispatch API."""

import functools
import operator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# They allocate, or only relabel memory.
_NO_WORK = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "resize_", "set_", "is_same_size", "_assert_tensor_metadata"),
}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "prod", "linalg_vector_norm"}
# Their factors are unique only up to order, sign or basis.
_DECOMPOSITIONS = ("svd", "eig", "qr", "lstsq")
# Which of equal values they pick is left open.
_BREAK_TIES = ("sort", "topk", "unique", "kthvalue", "median", "mode", "argm", "with_indices")


class Watcher(TorchDispatchMode):
    """A context in which every aten call goes through `on_call`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports dynamo, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.on_call(op, args, kwargs or {})

    def on_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@functools.cache
def kernel_name(op: Any) -> str:
    """Return "aten::sum" for any overload of it."""
    return str(op._schema.name)


@functools.cache
def short_name(op: Any) -> str:
    return kernel_name(op).partition("::")[2]


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def overload_path(op: Any) -> str:
    """Return "aten.sum.dim_IntList", as it stands under `torch.ops`."""
    return str(op)


@functools.cache
def is_reduction(op: Any) -> bool:
    return short_name(op) in _REDUCTIONS


@functools.cache
def does_work(op: Any) -> bool:
    return not (op.is_view or torch.Tag.inplace_view in op.tags or short_name(op) in _NO_WORK)


def is_random(op: Any) -> bool:
    # Attention and RNNs carry the tag for their dropout alone.
    has_dropout = any(argument.name.startswith("dropout") for argument in op._schema.arguments)
    return torch.Tag.nondeterministic_seeded in op.tags and not has_dropout


def is_decomposition(op: Any) -> bool:
    return any(word.startswith(_DECOMPOSITIONS) for word in short_name(op).split("_"))


def breaks_ties(op: Any) -> bool:
    returns_indices = any(output.name == "indices" for output in op._schema.returns)
    return returns_indices or any(word in short_name(op) for word in _BREAK_TIES)


def writes_a_place_twice(op: Any, arguments: dict[str, Any]) -> bool:
    """Tell whether a write by index has duplicate indices. Which value stays is then left open."""
    name = short_name(op).strip("_")
    if arguments.get("accumulate") or arguments.get("reduce") or "accumulate" in name:
        return False
    if "index_put" in name and arguments["values"].numel() > 1:
        indices = [None if index is None else index.cpu() for index in arguments["indices"]]
        hits = torch.ops.aten.index_put(
            _blank(arguments["self"]), indices, torch.ones((), device="cpu"), True
        )
    elif name == "scatter" and "src" in arguments:
        index = arguments["index"].cpu().long()
        hits = _blank(arguments["self"]).scatter_add(arguments["dim"], index, _blank(index) + 1)
    elif name in ("index_copy", "put"):  # `put` counts from the end too.
        hits = (arguments["index"].cpu() % max(arguments["self"].numel(), 1)).unique(return_counts=True)[1]
    elif name == "as_strided_scatter":
        size, stride = arguments["size"], arguments["stride"]
        places = torch.arange(sum(map(operator.mul, size, stride)) + 1, device="cpu")
        hits = places.as_strided(size, stride).unique(return_counts=True)[1]
    elif name in ("max_unpool2d", "max_unpool3d"):
        planes = arguments["indices"].cpu().flatten(-len(arguments["output_size"]))
        return bool((planes.sort().values.diff() == 0).any())
    else:
        return False
    return bool((hits > 1).any())


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, device="cpu")  # A case may have set another default device.
