"""Lists families of ATen ops, by base name: what capture and analysis need to know beyond an op's schema."""

from math import inf


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def base_name(name: str) -> str:
    """Returns `add` for `add`, `add_` and `_foreach_add_`."""
    return name.removeprefix("_foreach_").removesuffix("_")


def divisor_position(base: str) -> int:
    """Returns the position of the divisor among the arguments of an op in DIVISIONS."""
    return {"reciprocal": 0, "addcdiv": 2}.get(base, 1)


# Each output element is a copy of an input element, of a scalar argument, or 0.
MOVES = _names("""
    clone copy _to_copy to contiguous reshape flatten cat stack _chunk_cat split_with_sizes_copy repeat roll flip
    index index_select gather take masked_select embedding constant_pad_nd reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d triu tril diag_embed slice_backward select_backward diagonal_backward
    slice_scatter select_scatter as_strided_scatter masked_scatter index_copy index_fill masked_fill where
    fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor
    pixel_shuffle pixel_unshuffle im2col _pack_padded_sequence upsample_nearest1d upsample_nearest2d
    upsample_nearest3d max_pool2d_with_indices max_pool3d_with_indices
""")
# No output is larger than the largest input or scalar argument.
SHRINKS = MOVES | _names("neg abs relu clamp clamp_min clamp_max hardtanh threshold_backward silu gelu tanh sin")
CASTS = _names("_to_copy to")
# These may leave some elements of an operand out.
SELECTS = _names("index index_select gather take masked_select embedding where masked_fill index_put triu tril")
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# The first argument gives only a shape, or only a destination.
TAKES_SHAPE = _names("""
    zeros_like ones_like full_like rand_like randn_like randint_like empty_like
    new_zeros new_ones new_full new_empty new_empty_strided
""")
OVERWRITES = _names("copy fill zero normal uniform bernoulli random exponential geometric cauchy log_normal")
# The second argument only selects among the gradient's elements, so its own infinities go nowhere.
IGNORES_SECOND = _names("""
    threshold_backward hardtanh_backward leaky_relu_backward nll_loss_backward nll_loss2d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward reflection_pad1d_backward
    reflection_pad2d_backward
""")
BATCH_NORMS = _names("""
    native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit batch_norm
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
""")
STATISTICS = ("running_mean", "running_var")  # the arguments by which any form of batch norm is known
READS_STATISTICS = _names("_native_batch_norm_legit_no_training _batch_norm_no_update instance_norm")
# Arguments that an op writes, although its schema does not say so: the statistics, if it has a momentum; and the
# generator that cuDNN's recurrent layers keep for their dropout.
MOMENTUMS = ("momentum", "exponential_average_factor")
HIDDEN_GENERATOR, SEEDS_HIDDEN_GENERATOR = "dropout_state", "_cudnn_init_dropout_state"
MATMULS = _names("mm bmm mv dot addmm baddbmm addmv addbmm matmul linear")
SOFTMAXES = _names("_softmax _log_softmax _safe_softmax softmax log_softmax _masked_softmax")
EXPONENTIALS = _names("exp exp2 expm1 cosh sinh")
LOGS = _names("log log2 log10 log1p")
DIVISIONS = _names("div true_divide floor_divide remainder fmod addcdiv reciprocal")
# Infinite at a finite argument. `pow` is, too, where its base is 0.
POLES = DIVISIONS | LOGS | _names("rsqrt atanh logit logit_backward xlogy special_xlog1py lgamma digamma polygamma")
POLES |= _names("erfinv special_ndtri")
# An infinity from finite operands can only be an overflow, unless it is a pole.
GROWS = MATMULS | DIVISIONS | EXPONENTIALS | _names("pow mul add sub addcmul lerp ldexp sum prod cumsum cumprod")
HAS_A_LOG_FORM = EXPONENTIALS | _names("pow prod cumprod")
# The slope of these is infinite somewhere. That of the others is finite, but is worked out from a square.
STEEP = POLES | _names("sqrt pow acos asin acosh")
DIVIDES_BY_SIZE = _names("angle atan2 hypot")
# The lowest and the highest first argument.
DOMAINS = {
    **dict.fromkeys(_names("sqrt rsqrt log log2 log10"), (0.0, inf)),
    **dict.fromkeys(_names("acos asin atanh erfinv"), (-1.0, 1.0)),
    **{"pow": (0.0, inf), "log1p": (-1.0, inf), "acosh": (1.0, inf), "logit": (0.0, 1.0)},
}
DETERMINANTS = _names("_linalg_slogdet")
SUMS = _names("sum nansum count_nonzero nll_loss_forward nll_loss2d_forward")
SIZES = _names("pow sqrt abs dot linalg_vector_norm")
READS = _names("_local_scalar_dense item is_nonzero equal allclose")
EIGEN = _names("_linalg_eigh linalg_eig _linalg_svd")
VARIANCES = _names("var std var_mean std_mean")
AVERAGES = VARIANCES | _names("mean nanmean median mse_loss smooth_l1_loss huber_loss")
UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
PICKS_TARGET = _names("nll_loss_forward nll_loss2d_forward nll_loss nll_loss_nd cross_entropy_loss")
CTC = _names("_ctc_loss _cudnn_ctc_loss ctc_loss")
# How a stored mask is applied.
APPLIES_MASK = _names("add sub baddbmm minimum maximum min max mul")
# Never 0 on paper, so a 0 from one of these was rounded.
POSITIVE = _names("sigmoid exp softplus _softmax _safe_softmax softmax")
KEEPS_ZERO = _names("clone _to_copy sqrt abs neg sum mean pow rsub gather index index_select linalg_vector_norm")
ADDS_EPS = _names("add clamp clamp_min")
# A NaN anywhere in an operand is sure to show in the result.
KEEPS_NAN = _names("add sub mul div neg mm bmm sum mean clone rsqrt sqrt silu gelu silu_backward slice_backward")
CLAMPS = _names("clamp clamp_min clamp_max hardtanh minimum maximum")
FINITENESS_TESTS = _names("isinf isnan isposinf isneginf isfinite eq ne")

ATTENTION = _names("""
    scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable
""")
ATTENTION_BACKWARD = frozenset(f"{name}_backward" for name in ATTENTION)
# The same with the heads laid out otherwise, or with the projections inside.
_PACKED_ATTENTION = _names("_flash_attention_forward _efficient_attention_forward _cudnn_attention_forward")
WHOLE_ATTENTION = _names("_native_multi_head_attention _transformer_encoder_layer_fwd")
# -inf is an ordinary input to these, harmful only when it fills a row.
NORMALISES_ROWS = SOFTMAXES | ATTENTION | _PACKED_ATTENTION | WHOLE_ATTENTION
TAKES_MASK = NORMALISES_ROWS | ATTENTION_BACKWARD | _names("_log_softmax_backward_data _ctc_loss_backward")
# Their outputs after the first are notes for their own backward pass, with infinities and unwritten padding in them.
LEAVES_NOTES = ATTENTION | _PACKED_ATTENTION | CTC
AUXILIARY_ARGUMENTS = _names("logsumexp log_alpha")
FUSED_OPTIMIZERS = _names("_fused_adam _fused_adamw _fused_adagrad _fused_sgd")
# On a GPU these assert on their operands' values, and a failed assert takes the device down.
ASSERTS = _names("binary_cross_entropy multinomial _assert_async poisson bernoulli normal")
INDEXES = _names("""
    index index_put _index_put_impl index_select index_add index_copy index_fill gather scatter scatter_add
    scatter_reduce take embedding _embedding_bag nll_loss_forward nll_loss2d_forward
""")

# For `axes.py`: beside the pointwise ops, these keep each element in its place; those keep each sample apart.
KEEPS_POSITIONS = _names("native_dropout tril triu bernoulli _prelu_kernel log_sigmoid_forward rrelu_with_noise")
KEEPS_POSITIONS |= _names("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
CONVOLUTIONS = _names("convolution _convolution conv1d conv2d conv3d")
PER_SAMPLE = _names("""
    native_group_norm max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d reflection_pad1d
    reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle pixel_unshuffle im2col grid_sampler_2d repeat
""")
LAYER_NORMS = _names("native_layer_norm layer_norm _fused_rms_norm")
RECURRENT = _names("mkldnn_rnn_layer _cudnn_rnn miopen_rnn")

# A NaN in one operand, times a gradient of 0, is still a NaN in the gradient of another.
MULTIPLIES = (
    MATMULS | CONVOLUTIONS | LAYER_NORMS | BATCH_NORMS | RECURRENT | ATTENTION | _names("mul native_group_norm")
)
MULTIPLIES |= _names("convolution_backward")
# For `compare`. These return positions, stair steps or decisions; KINKS have one in their second argument.
RANKS = _names("argmax argmin max min topk sort kthvalue median nanmedian")
STAIRS = _names("round floor ceil trunc floor_divide sign sgn heaviside")
DECIDES = _names("gt ge lt le eq ne bucketize searchsorted")
KINKS = _names("hardtanh_backward leaky_relu_backward _prelu_kernel_backward hardsigmoid_backward hardswish_backward")
UNIQUES = _names("_unique _unique2 unique_dim unique_consecutive")

# What CUDA autocast runs in the low-precision format, and what it keeps in fp32.
AUTOCAST_NARROW = MATMULS | CONVOLUTIONS | RECURRENT | ATTENTION | _PACKED_ATTENTION | {"_prelu_kernel"}
AUTOCAST_NARROW |= {"_native_multi_head_attention"}
AUTOCAST_WIDE = LOGS | PICKS_TARGET | (SOFTMAXES - {"_safe_softmax"})
AUTOCAST_WIDE |= _names("""
    exp expm1 pow reciprocal rsqrt acos asin cosh sinh tan erfinv softplus native_layer_norm layer_norm
    native_group_norm group_norm norm linalg_vector_norm renorm sum prod cumsum cumprod logsumexp dist _cdist_forward
    _euclidean_dist _pdist_forward mse_loss smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
""")
