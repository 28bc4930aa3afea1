"""Facts about torch's kernels that neither its kernel table nor its tags record.

Names are aten ops without their overload.
"""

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
