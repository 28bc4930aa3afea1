"""Which aten ops have an MPS kernel, and what those kernels refuse.

The first comes from the table that the installed torch was built from. The second comes from the error texts
in torch's macOS wheels and from its list of expected failures, which tests/devices/test_opinfo.py compares.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import torch
import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor

from auditbot.reading import YAML_LOADER

__tracebackhide__ = True  # A traceback ends at the line that called torch, as on a Mac.

# explicit and implicit are torch's two kinds of composite: the answer lies with what they call.
Support = Literal["native", "explicit", "implicit", "missing"]

_EXPLICIT_KEYS = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}

# Facts that neither the table nor torch's tags record. Names are aten ops without their overload.

# Registered to run on the CPU, with a warning, whatever PYTORCH_ENABLE_MPS_FALLBACK says:
# each for as long as the kernel beside it is missing.
FALLBACKS = {"embedding_renorm_": "embedding_renorm_", "linalg_svd": "_linalg_svd.U"}

# Registered for MPS from Python in macOS builds alone, so the dispatcher here cannot show them.
PYTHON_KERNELS = {"native_group_norm", "native_group_norm_backward"}

# Written in C++ in terms of other ops, which may lack a kernel. Their body runs on device tensors.
CALL_OTHER_KERNELS = {
    "affine_grid_generator",
    "block_diag",
    "cholesky_solve",
    "cummax",
    "cummin",
    "frexp",
    "index_fill",
    "kthvalue",
    "linalg_lstsq",
    "linalg_pinv",
    "logcumsumexp",
    "logspace",
    "masked_scatter",
    "median",
    "nanmedian",
    "put",
}

# Not tagged pointwise, yet they too take a 0-d CPU tensor beside device tensors.
TAKE_CPU_SCALARS = {
    *("__and__", "__or__", "__xor__", "__lshift__", "__rshift__"),
    *("eq_", "ne_", "lt_", "le_", "gt_", "ge_"),
    *("fill", "fill_", "index_fill", "index_fill_", "masked_fill", "masked_fill_", "where"),
    *("complex", "floor_divide", "floor_divide_", "linspace", "logspace", "polar", "rsub"),
}

# Their second argument holds indices, which may be on the CPU.
INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}

# They move data between devices, or read nothing but shapes.
CROSS_DEVICES = {"_to_copy", "copy_", "copy", "is_same_size", "_has_compatible_shallow_copy_type"}

# Its second argument and its second result are lengths, which live on the CPU.
PACKS_SEQUENCES = "_pack_padded_sequence"

# In half precision a GPU sums these in float32, and the CPU's own half kernels are slow or less exact.
SUM_IN_FLOAT32 = {
    *("convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm"),
    *("grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
}
# MPS has no half kernels for linear algebra. These belong to it without the word "linalg" in their name.
LINEAR_ALGEBRA = {
    "cholesky",
    "cholesky_inverse",
    "_cholesky_solve_helper",
    "geqrf",
    "ormqr",
    "triangular_solve",
}

CHECKED_WHOLE = (torch.nn.functional.linear, torch.nn.functional.scaled_dot_product_attention)
_MAX_RANK = 16
_THREADGROUP_BYTES = 32768
_RELEASE = Version(torch.__version__).base_version
# In these releases a copy into float64 on the CPU gives zeros. In later ones it raises.
_COPIES_ZEROS = _RELEASE in SpecifierSet("==2.14.*")
_REFUSES_THE_COPY = _RELEASE in SpecifierSet(">=2.15")


@functools.cache
def entries() -> dict[str, str]:
    """Return each overload's YAML text. Parsing them all would slow every worker's start."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    return {text.partition("(")[0]: f"- func: {text}" for text in table.split("\n- func: ")[1:]}


@functools.cache
def support(overload: str) -> tuple[Support, str]:
    """Return how MPS serves an overload such as "add.Tensor", and the name that its error would give."""
    if overload not in entries():
        return "explicit", overload  # Generated variants forward to a listed one.
    entry = _parsed(overload)
    keys = _dispatch_keys(entry)
    delegate = entry.get("structured_delegate")
    if "MPS" in keys or _is_registered_from_python(overload):
        return "native", overload
    if delegate and "MPS" in _dispatch_keys(_parsed(delegate)):
        return "native", overload
    if keys & _EXPLICIT_KEYS:
        return "explicit", overload
    if delegate:
        return support(delegate)
    names_no_kernel = not entry.keys() & {"dispatch", "structured", "ufunc_inner_loop"}
    return "implicit" if names_no_kernel or "CompositeImplicitAutograd" in keys else "missing", overload


def falls_back(name: str) -> bool:
    return name in FALLBACKS and support(FALLBACKS[name])[0] == "missing"


def _parsed(overload: str) -> dict[str, Any]:
    [entry] = yaml.load(entries()[overload], YAML_LOADER)
    return dict(entry)


def _dispatch_keys(entry: dict[str, Any]) -> set[str]:
    return {key.strip() for keys in entry.get("dispatch") or () for key in keys.split(",")}


def _is_registered_from_python(overload: str) -> bool:
    # The MPS key also has the emulator's own kernels, for ops that take a device, and on a Mac the fallbacks.
    return overload in PYTHON_KERNELS or (
        not takes_device(overload)
        and overload not in FALLBACKS
        and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", "MPS")
    )


def op_of(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def takes_device(overload: str) -> bool:
    return "Device? device" in entries()[overload].partition("\n")[0]


@dataclass(frozen=True)
class _Limit:
    names: tuple[str, ...]  # of aten ops
    applies: Callable[..., object]  # to the call's positional arguments
    text: str
    torch: str = ""  # the releases that have it; all by default
    falls_back: bool = False  # it warns and goes on


def _is_integer(tensor: Tensor, *_: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _has(dtype: torch.dtype) -> Callable[..., bool]:
    return lambda tensor, *_: tensor.dtype == dtype


def _does_not_divide(image: Tensor, size: list[int]) -> bool:
    return any(max(pair) % min(pair) for pair in zip(image.shape[-2:], size, strict=True) if all(pair))


def _is_half_and_transposed_in_3d(image: Tensor, *others: Any) -> bool:
    return image.dim() == 5 and others[5] and image.dtype in (torch.float16, torch.bfloat16)


def _is_past_threadgroup(copies: int) -> Callable[..., bool]:
    return lambda m, *_: copies * m.shape[-2:].numel() * m.element_size() > _THREADGROUP_BYTES


_TOO_LARGE = "matrix too large to stage in MPS threadgroup memory; falling back to CPU."
_NO_BYTES = "This resizing is not implemented for Byte on MPS"
_NO_COMPLEX = "This op is not supported for complex types on MPS"
_LIMITS = (
    _Limit(("convolution",), _is_integer, "Convolution is supported only for Floating types"),
    _Limit(
        ("convolution",),
        _is_half_and_transposed_in_3d,
        "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
    ),
    _Limit(("upsample_bicubic2d",), _has(torch.uint8), _NO_BYTES),
    _Limit(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), _has(torch.uint8), _NO_BYTES, "<2.16"),
    _Limit(("index_reduce",), _has(torch.int64), "index_reduce for MPS does not support torch.long dtype"),
    _Limit(("linalg_qr", "renorm"), _has(torch.complex64), _NO_COMPLEX),
    _Limit(("linalg_inv_ex",), _has(torch.complex64), _NO_COMPLEX, "<2.16"),
    _Limit(
        ("linalg_qr",), lambda m, *_: min(m.shape[-2:]) > 512, f"linalg_qr: {_TOO_LARGE}", "==2.13.*", True
    ),
    _Limit(
        ("grid_sampler_3d",),
        lambda image, grid, mode, *_: mode == 2,
        "grid_sampler_3d: Unsupported Bicubic interpolation",
    ),
    _Limit(
        ("_adaptive_avg_pool2d",),
        _does_not_divide,
        "Adaptive pool MPS: input sizes must be divisible by output sizes.",
        "<2.16",
    ),
    _Limit(("_linalg_svd",), _is_past_threadgroup(1), f"linalg.svd: {_TOO_LARGE}", ">=2.14", True),
    _Limit(("_linalg_eigh",), _is_past_threadgroup(2), f"linalg.eigh: {_TOO_LARGE}", ">=2.14", True),
)


@functools.cache
def _limits_of(name: str) -> list[_Limit]:
    return [limit for limit in _LIMITS if name in limit.names and _RELEASE in SpecifierSet(limit.torch)]


def check_arguments(name: str, args: Any) -> None:
    for limit in _limits_of(name):
        if limit.applies(*args):
            if not limit.falls_back:
                raise RuntimeError(limit.text)
            warnings.warn(limit.text, stacklevel=1)


def check_rank(result: Tensor) -> None:
    if result.dim() > _MAX_RANK:
        raise RuntimeError(f"MPS supports tensors with dimensions <= {_MAX_RANK}, but got {result.dim()}.")


def narrowed(name: str, result: Any, args: Any) -> Any:
    """Return a result in the dtype that MPS gives, where the CPU's kernel would widen it to float64."""
    if name == "bincount" and result.dtype == torch.float64:
        return result.to(args[1].dtype if args[1].is_floating_point() else torch.int32)
    return result


def copied_to_host(result: Tensor) -> Tensor:
    """Return what a copy from the device gives. Metal does the cast, and it has no float64."""
    if result.dtype in (torch.float64, torch.complex128) and result.numel():
        if _REFUSES_THE_COPY:
            raise RuntimeError("Undefined type Double")
        if _COPIES_ZEROS:
            result.zero_()
    return result


def check_call(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse what only a whole function of torch's shows, since it reaches aten in parts."""
    if function not in CHECKED_WHOLE or not args or not getattr(args[0], "is_mps", False):
        return
    if function is torch.nn.functional.linear and _is_integer(args[0]):
        raise RuntimeError("MPS device does not support linear for non-float inputs")
    # With gradients, torch takes its general path, which has dropout.
    if function is torch.nn.functional.scaled_dot_product_attention and _RELEASE in SpecifierSet(">=2.13"):
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args[:3])
        if (args[4] if len(args) > 4 else kwargs.get("dropout_p")) and not needs_gradients:
            raise RuntimeError("scaled_dot_product_attention for MPS does not support dropout.")
