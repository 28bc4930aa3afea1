"""The MPS kernels that torch 2.13.0 lacks and the newest torch has, without their overloads.

The source is `torchgen/packaged/ATen/native/native_functions.yaml` in the wheels of 2.13.0 and 2.16.0,
as `devices/emulated/kernels.py` reads it. `make test-newest` checks the list.
"""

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
