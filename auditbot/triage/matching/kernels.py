"""The ways in which people spell an aten kernel."""

import re

# Parts of a kernel's name that its Python function lacks, in the order that they are dropped.
_INTERNAL_PARTS = (
    r"_(?:forward|generator|ex|with_indices|stable|impl|helper|legit\w{0,12})$",
    r"^(?:native|slow|cudnn|mps)_",
    r"^(?:linalg|special|fft)_",
)
_DIMENSION = re.compile(r"_?([123])d(?=_|$)")
# Kernels whose Python function has another name altogether.
_PYTHON_NAMES = {
    r"convolution": ("conv2d", "conv1d", "conv3d"),
    r"batch_norm": ("batch_norm2d", "batch_norm1d", "batch_norm3d"),
    r"inv": ("inverse",),
    r"b?mm|addb?mm|baddbmm": ("matmul",),
    r"[rc]2[rc]": ("fft", "rfft", "irfft", "fft2", "rfft2", "fftn"),
    r"unique\w+": ("unique",),
    r"im2col": ("unfold",),
    r"col2im": ("fold",),
}
# Names that cover a kernel among others.
_FAMILIES = {
    r"upsample_\w+": ("interpolate", "upsample"),
    r"\w+_pad(?:[123]d|_nd)": ("pad",),
    r"conv[123]d": ("conv_transpose2d", "conv_transpose1d", "conv_transpose3d"),
    r"eq|ne|lt|le|gt|ge": ("comparison", "comparisons"),
}
_MODE = re.compile(r"upsample_([a-z]+)|([a-z]+)_pad(?:[123]d|_nd)")
_MODE_LETTERS = 7  # what "reflect" and "reflection" share


def kernel_name(aten_op: str) -> str:
    """Return `linalg_solve_ex` for `aten::_linalg_solve_ex.result`."""
    return (
        aten_op.removeprefix("torch.ops.")
        .removeprefix("aten::")
        .removeprefix("aten.")
        .partition(".")[0]
        .strip("_")
    )


def kernel_spellings(aten_op: str) -> list[str]:
    """Return the names that mean this kernel, its own first."""
    names = [kernel_name(aten_op)]
    for part in _INTERNAL_PARTS:
        names.append(re.sub(part, "", names[-1]))
    plain = names[-1]
    # A kernel that is named for what does the work has a function that is named for the work.
    if (verb := _DIMENSION.sub("", plain)).endswith("ler"):
        names.append(verb.removesuffix("r"))
    names += _looked_up(_PYTHON_NAMES, plain)
    return list(dict.fromkeys(filter(None, names)))


def kernel_families(aten_op: str) -> list[str]:
    """Return the names that may mean this kernel or one like it."""
    forward, is_backward, _ = kernel_name(aten_op).partition("_backward")
    names = kernel_spellings(forward)
    if is_backward or not names:
        return names
    plain = names[-1]
    return [name for name in (*_looked_up(_FAMILIES, plain), _DIMENSION.sub("", plain)) if name != plain]


def mode_of(aten_op: str) -> str | None:
    """Return how the argument begins that picks this kernel from its family, as in `mode="reflect"`."""
    found = _MODE.match(kernel_name(aten_op))
    return (found[1] or found[2])[:_MODE_LETTERS] if found else None


def dimension_of(aten_op: str) -> str | None:
    found = _DIMENSION.search(kernel_name(aten_op))
    return found[1] if found else None


def _looked_up(table: dict[str, tuple[str, ...]], name: str) -> list[str]:
    return [other for pattern, others in table.items() if re.fullmatch(pattern, name) for other in others]
