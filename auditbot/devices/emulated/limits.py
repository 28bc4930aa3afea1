"""What MPS refuses inside kernels that it has. torch's kernel table records none of this.

The sources are the error texts in torch's macOS wheels, and its own list of expected failures.
tests/devices/test_opinfo.py compares the emulator with that list.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch import Tensor

_MAX_RANK = 16
_THREADGROUP_BYTES = 32768
_RELEASE = Version(torch.__version__).base_version
# In these releases a copy into float64 on the CPU gives zeros. In later ones it raises.
_COPIES_ZEROS = _RELEASE in SpecifierSet("==2.14.*")
_REFUSES_THE_COPY = _RELEASE in SpecifierSet(">=2.15")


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
_RESIZING = ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
_LIMITS = (
    _Limit(("convolution",), _is_integer, "Convolution is supported only for Floating types"),
    _Limit(
        ("convolution",),
        _is_half_and_transposed_in_3d,
        "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS",
    ),
    _Limit(_RESIZING, _has(torch.uint8), "This resizing is not implemented for Byte on MPS"),
    _Limit(("index_reduce",), _has(torch.int64), "index_reduce for MPS does not support torch.long dtype"),
    _Limit(
        ("linalg_inv_ex", "linalg_qr", "renorm"),
        _has(torch.complex64),
        "This op is not supported for complex types on MPS",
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
_BY_NAME: dict[str, list[_Limit]] = {}
for _limit in _LIMITS:
    for _name in _limit.names if _RELEASE in SpecifierSet(_limit.torch) else ():
        _BY_NAME.setdefault(_name, []).append(_limit)


def check_arguments(name: str, args: Any) -> None:
    for limit in _BY_NAME.get(name, ()):
        if limit.applies(*args):
            if not limit.falls_back:
                raise RuntimeError(limit.text)
            warnings.warn(limit.text, stacklevel=1)


def check_rank(result: Tensor) -> None:
    if result.dim() > _MAX_RANK:
        raise RuntimeError(f"MPS supports tensors with dimensions <= {_MAX_RANK}, but got {result.dim()}.")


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
    if not args or not getattr(args[0], "is_mps", False):
        return
    if function is torch.nn.functional.linear and _is_integer(args[0]):
        raise RuntimeError("MPS device does not support linear for non-float inputs")
    # With gradients, torch takes its general path, which has dropout.
    if function is torch.nn.functional.scaled_dot_product_attention and _RELEASE in SpecifierSet(">=2.16"):
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args[:3])
        if (args[4] if len(args) > 4 else kwargs.get("dropout_p")) and not needs_gradients:
            raise RuntimeError("scaled_dot_product_attention for MPS does not support dropout.")


CHECKED_FUNCTIONS = (torch.nn.functional.linear, torch.nn.functional.scaled_dot_product_attention)
