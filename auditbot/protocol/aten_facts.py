"""Facts about aten ops that their schemas and tags do not record.

Every key is an exact name without its overload, as in "aten::NAME". The source is each op's page
in torch's documentation. What only the emulator needs is in `devices/emulated/kernels.py`.
"""

from packaging.version import Version

# They allocate, or only relabel memory.
NO_WORK = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "resize_", "set_", "is_same_size", "_assert_tensor_metadata"),
}
COPIES = {"_to_copy", "copy_", "copy"}
# The names of arguments that torch takes on the CPU beside tensors on a device.
MAY_BE_ON_CPU = {"indices", "lengths", "batch_sizes", "input_lengths", "target_lengths"}
REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "prod", "linalg_vector_norm"}
SUMS = {"add", "add_", "sub", "sub_", "rsub"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
# What the functions that autocast narrows or refuses come down to. It leaves float32 alone in all others.
AUTOCAST = {
    *(*PRODUCTS, "addbmm", "mv", "addmv", "addr", "dot", "vdot", "_trilinear", "_prelu_kernel"),
    *("convolution", "_convolution", "conv_tbc", "mkldnn_rnn_layer", "binary_cross_entropy"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_native_multi_head_attention"),
    "_transformer_encoder_layer_fwd",
}
INDEX_WRITES = {"index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
# They give Python a value, so the host waits for the device.
READS = {"_local_scalar_dense", "equal", "allclose"}
# With a boolean mask on the device, the host waits to learn how many elements it selects.
TAKE_MASKS = {"index", "index_put", "index_put_"}

_SVD = (
    "result[1]",
    "result[0][..., : result[1].shape[-1]] * result[1][..., None, :]"
    " @ result[2][..., : result[1].shape[-1], :]",
)
_EIGH = ("result[0]", "result[1] * result[0][..., None, :] @ result[1].mH")
_EIGVALS = ("torch.view_as_real(result).sort(-2).values",)
# Factors are unique only up to sign, order or basis. These expressions of them are unique.
DECOMPOSITIONS = {
    "_linalg_svd": _SVD,
    "linalg_svd": _SVD,
    "_linalg_eigh": _EIGH,
    "linalg_eig": ("torch.view_as_real(result[0]).sort(-2).values",),
    "_linalg_eigvals": _EIGVALS,
    "linalg_eigvals": _EIGVALS,
    "linalg_qr": ("result[0] @ result[1]", "result[0].mH @ result[0]", "result[1].mH @ result[1]"),
    "geqrf": ("result[0].triu().mH @ result[0].triu()",),
    "linalg_lstsq": ("result[0]",),
}

# They return the places of some of their input's values, and may name any of several equal ones.
# The number is how many trailing dims a place counts through; 0 is the call's own `dim`.
RETURN_PLACES = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "cummax", "cummin", "sort", "topk"), 0),
    **dict.fromkeys(("kthvalue", "median", "nanmedian", "mode"), 0),
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d", "fractional_max_pool2d"), 2),
    **dict.fromkeys(("max_pool3d_with_indices", "adaptive_max_pool3d", "fractional_max_pool3d"), 3),
}
# They put values in order, and rounding can swap two that are nearly equal.
ORDERING = {"sort", "topk", "_unique", "_unique2", "unique_dim"}
# torch says what they do with equal values, so only rounding, which makes new ties, can change their result.
DEPEND_ON_TIES = {"argmax", "argmin", "unique_consecutive"}
LEAVE_A_CHOICE = {*DECOMPOSITIONS, *ORDERING}
# They turn values into a yes or a no, on which the size of a result may then depend.
SELECT_BY_VALUE = {"gt", "ge", "lt", "le", "eq", "ne", "nonzero", "_local_scalar_dense"}

# Their result means nothing for a matrix that is singular, or nearly.
SOLVERS = {
    *("linalg_inv_ex", "linalg_pinv", "linalg_lstsq", "_linalg_solve_ex", "linalg_solve_triangular"),
    *("triangular_solve", "cholesky", "cholesky_solve", "_cholesky_solve_helper", "cholesky_inverse"),
    *("linalg_cholesky_ex", "linalg_lu", "linalg_lu_factor_ex", "linalg_lu_solve", "lu_unpack"),
    *("linalg_ldl_factor_ex", "linalg_ldl_solve", "_linalg_det", "_linalg_slogdet"),
}
# They compute values between given ones. With an integer dtype, a device may round those up or down.
INTERPOLATING = {
    *("linspace", "logspace", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
}
# They draw numbers in the order of a tensor's memory, so its layout decides which element gets which.
DRAW_IN_MEMORY_ORDER = {"uniform_", "normal_", "bernoulli_", "rand_like", "randn_like", "native_dropout"}
POWERS = {"pow", "pow_"}
# The names of outputs that depend on how a solver pivots, or serve only the backward pass.
WORKSPACE_OUTPUTS = {"LU", "pivots", "info", "reserve", "buffer"}

# Their output grows with the square of their input, so replay does not enlarge them.
GROW_WITH_THE_SQUARE = {"diag_embed", "block_diag"}
# They trust their caller about sizes, so the CPU would accept a resized call that is invalid.
TRUST_SIZES = {"_fft_r2c", "_fft_c2r", "_fft_c2c"}
# Their C++ picks a kernel by device, so the kernel that the CPU got says nothing about another.
PICK_THEIR_KERNEL = {"scaled_dot_product_attention", "linalg_eigvals"}
# Only the CPU is ever sent to these. The last two are the fast paths of torch.nn's transformers.
CPU_ONLY = {
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
    *("_grid_sampler_2d_cpu_fallback", "_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu"),
    *("mkldnn_convolution", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", "to_mkldnn"),
    *("_nnpack_spatial_convolution", "_slow_conv2d_forward", "_slow_conv2d_backward"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
}


def is_backward(name: str) -> bool:
    """torch names the kernel that gives an op's gradients after that op, with this word added."""
    return "backward" in name.split("_")


# The MPS kernels that torch 2.13.0 lacks and the newest torch has. The source is native_functions.yaml
# in the wheels of 2.13.0 and 2.16.0, as the emulator reads it. `make test-newest` checks the list.
NEWEST_TORCH = "2.16"
GAINED_FOR_MPS = {
    *("_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward", "_compute_linear_combination", "_ctc_loss"),
    *("_ctc_loss_backward", "_fused_sdp_choice", "_int_mm", "_linalg_eigh", "_linalg_eigvals"),
    *("_linalg_svd", "_scaled_dot_product_efficient_attention"),
    *("_scaled_dot_product_efficient_attention_backward", "_scaled_grouped_mm_v2", "_scaled_mm_v2"),
    *("_upsample_bicubic2d_aa_backward", "_upsample_bilinear2d_aa_backward", "adaptive_avg_pool3d"),
    *("adaptive_avg_pool3d_backward", "binomial", "frexp", "geqrf", "heaviside", "linalg_eig"),
    *("linalg_eigvals", "linalg_lstsq", "linalg_matrix_exp", "logit_", "logspace", "poisson", "put_"),
    *("record_stream", "segment_reduce", "special_airy_ai", "special_laguerre_polynomial_l"),
    *("special_legendre_polynomial_p", "take"),
}


def release_with(kernel: str, torch_version: str) -> str | None:
    """Return a later torch that has an MPS kernel which this one lacks, if one does."""
    name = kernel.removeprefix("aten::")
    is_older = Version(torch_version).release[:2] < Version(NEWEST_TORCH).release
    return NEWEST_TORCH if is_older and not GAINED_FOR_MPS.isdisjoint((name, f"_{name}")) else None
