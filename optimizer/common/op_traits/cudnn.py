"""The traits of cuDNN's fused kernels, which a file may hold. Torch keeps them among ATen's ops."""

from frostfold.common.op_traits.trait import OpTable, Trait

CUDNN = OpTable(
    "aten",
    {Trait.LIBRARY_LAYER: "cudnn_convolution_relu cudnn_convolution_add_relu"},
    kernel_prefixes="cudnn_ miopen_",
)
