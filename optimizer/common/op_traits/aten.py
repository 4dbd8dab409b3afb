"""The traits of torch's own ops."""

from frostfold.common.op_traits.trait import OpTable, Trait

_PERMUTES = "permute transpose t numpy_T mT swapaxes swapdims movedim moveaxis"
_VIEWS = (
    f"{_PERMUTES} view _unsafe_view squeeze unsqueeze unflatten slice select narrow expand expand_as broadcast_to "
    "split split_with_sizes tensor_split hsplit vsplit dsplit chunk unbind alias detach diagonal linalg_diagonal unfold"
)
_RESHAPES = "view view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze ravel"
_DROPOUTS = (
    "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_ "
    "feature_alpha_dropout feature_alpha_dropout_"
)
_SPARSE_CONSTRUCTORS = (
    "sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor "
    "sparse_compressed_tensor _sparse_coo_tensor_unsafe _sparse_csr_tensor_unsafe _sparse_csc_tensor_unsafe "
    "_sparse_bsr_tensor_unsafe _sparse_bsc_tensor_unsafe _sparse_compressed_tensor_unsafe "
    "_sparse_coo_tensor_with_dims_and_tensors to_sparse to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc "
    "sparse_mask"
)
_MATMULS = "linear matmul mm bmm addmm"
_CONVS = "conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d conv_transpose3d"
_NORMS = "layer_norm rms_norm batch_norm group_norm"
_ACTIVATIONS = "relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid"
_POOLS = (
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"
)
_MOVES = (
    "clone contiguous repeat tile repeat_interleave roll flip pad constant_pad_nd tril triu "
    "embedding index index_select gather pixel_shuffle channel_shuffle upsample_nearest2d"
)
_STATISTICS = "running_mean running_var"
_OBSERVER_STATE = "running_min running_max scale zero_point"

ATEN = OpTable(
    "aten",
    {
        Trait.VIEW: _VIEWS,
        Trait.PERMUTE: _PERMUTES,
        Trait.RESHAPE: _RESHAPES,
        Trait.MAY_VIEW: (
            "to type_as contiguous positive pin_memory lift_fresh as_strided _reshape_alias slice_inverse real imag "
            "view_as_real view_as_complex conj _conj _neg_view resolve_conj resolve_neg adjoint mH matrix_H "
            "coalesce values _values indices _indices crow_indices col_indices ccol_indices row_indices "
            "_sparse_broadcast_to _nested_get_values _nested_view_from_buffer _nested_view_from_jagged "
            "_autocast_to_full_precision _autocast_to_reduced_precision _fw_primal _make_dual _unpack_dual"
        ),
        Trait.UNDECLARED_ALIAS: (
            f"{_DROPOUTS} {_SPARSE_CONSTRUCTORS} _unsafe_view unsafe_split unsafe_chunk unsafe_split_with_sizes "
            "broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d sum_to_size cartesian_prod to_dense lift "
            "data dequantize conj_physical flatten_dense_tensors unflatten_dense_tensors"
        ),
        Trait.FRESH: (
            f"linear matmul conv1d conv2d conv3d {_NORMS} softmax scaled_dot_product_attention "
            "__and__ __or__ __xor__ where sym_size"
        ),
        Trait.SPARSE: _SPARSE_CONSTRUCTORS,
        Trait.CAST: "to _to_copy type_as",
        Trait.WRITES_NOTHING: "detach_ requires_grad_",
        Trait.UPDATES_STATISTICS_IN_TRAINING: (
            "batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm instance_norm "
            "_native_batch_norm_legit"
        ),
        Trait.DROPOUT: _DROPOUTS,
        Trait.UNINITIALIZED: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        Trait.EXTERNAL_EFFECT: "from_file save _print _make_dep_token",
        Trait.FALLIBLE: (
            "index index_select index_add index_copy index_fill index_put index_reduce gather take take_along_dim "
            "scatter scatter_add scatter_reduce masked_scatter embedding embedding_bag _embedding_bag one_hot "
            "inverse cholesky cholesky_solve cholesky_inverse"
        ),
        Trait.READS_STORAGE: (
            "as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias _reshape_alias_copy set_ set "
            "sym_stride stride sym_storage_offset storage_offset is_contiguous sym_is_contiguous is_set_to "
            "resize resize_as"
        ),
        Trait.READS_METADATA_OF_FIRST: (
            "sym_size sym_numel _assert_tensor_metadata zeros_like ones_like full_like empty_like rand_like "
            "randn_like new_zeros new_ones new_full new_empty"
        ),
        Trait.READS_METADATA_OF_SECOND: "reshape_as view_as expand_as type_as",
        Trait.ONE_DTYPE: f"{_MATMULS} {_CONVS} _weight_int4pack_mm_for_cpu",
        Trait.DTYPE_OF_FIRST: (
            f"{_VIEWS} {_RESHAPES} {_MOVES} {_NORMS} {_ACTIVATIONS} {_POOLS} {_DROPOUTS} neg masked_fill mean "
            "softmax log_softmax scaled_dot_product_attention upsample_bilinear2d"
        ),
        Trait.SETS_LAYOUT: "linear mm addmm bmm embedding layer_norm contiguous",
        Trait.NEEDS_STRIDES: "view_as_complex view_as_complex_copy",
        # In channels-last, it takes the variance as E[x^2] - E[x]^2, which is noise where the mean is large.
        Trait.IMPRECISE_IN_CHANNELS_LAST: "group_norm native_group_norm",
        Trait.ELEMENTWISE: f"{_ACTIVATIONS} masked_fill threshold clamp clip __and__ __or__ __xor__",
        Trait.MATMUL: _MATMULS,
        Trait.KEEPS_FINITE: (
            f"{_MATMULS} {_CONVS} {_ACTIVATIONS} {_POOLS} {_MOVES} add sub rsub mul neg abs cat concat stack where "
            "sum clamp sigmoid tanh sin cos softmax _softmax arange max_pool2d_with_indices upsample_bilinear2d "
            "scaled_dot_product_attention"
        ),
        Trait.STEP: (
            "floor ceil round trunc fix frac sign sgn signbit heaviside floor_divide remainder fmod threshold "
            "hardshrink bucketize searchsorted histc histogram histogramdd nonzero nonzero_static argwhere "
            "count_nonzero is_nonzero any all isin equal copysign unique_consecutive unique_dim _unique _unique2 mode "
            "logical_not logical_and logical_or logical_xor "
            "quantize_per_tensor quantize_per_channel fake_quantize_per_tensor_affine fake_quantize_per_channel_affine"
        ),
        Trait.COMPARISON: "eq ne lt le gt ge not_equal less less_equal greater greater_equal",
    },
    written_arguments={
        "batch_norm_update_stats": _STATISTICS,
        "batch_norm_gather_stats": _STATISTICS,
        "batch_norm_gather_stats_with_counts": _STATISTICS,
        "_batch_norm_with_update": _STATISTICS,
        "fused_moving_avg_obs_fake_quant": _OBSERVER_STATE,
        "_fused_moving_avg_obs_fq_helper": _OBSERVER_STATE,
        "rrelu_with_noise": "noise",
        "rrelu_with_noise_": "noise",
    },
)
PRIMS = OpTable("prims")
QUANTIZED = OpTable("quantized_decomposed", {Trait.STEP: "quantize_per_tensor quantize_per_channel"})
