"""The traits of the oneDNN kernels that the CPU target writes into a file."""

from frostfold.common.op_traits.trait import OpTable, Trait

_CONVS = "_convolution_pointwise _convolution_transpose_pointwise"
_KERNELS = f"_linear_pointwise {_CONVS}"

ONEDNN = OpTable(
    "mkldnn",
    {
        Trait.CHECKED_DTYPE: _KERNELS,
        Trait.SETS_LAYOUT: _KERNELS,
        Trait.LIBRARY_LAYER: _KERNELS,
        Trait.CHANNELS_LAST_RESULT: _CONVS,
        Trait.KEEPS_FINITE: _KERNELS,
    },
    kernel_prefixes="mkldnn. mkl. mkldnn_ mkl_",
    epilogue_arguments="attr binary_attr unary_attr",
    epilogue_names={"swish": "silu"},
    when_missing=(
        "The program was optimized with --target cpu for oneDNN, which this build of torch lacks. "
        "Optimize the original export on this machine, or with --target portable."
    ),
)
