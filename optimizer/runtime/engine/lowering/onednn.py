"""The oneDNN ops that `--target cpu` writes, each as its layer and then its epilogue."""

from typing import Any

from frostfold.runtime.engine.lowering import elementwise
from frostfold.runtime.engine.lowering.builder import Builder, lowers
from frostfold.runtime.engine.lowering.convolutions import conv, conv_transpose
from frostfold.runtime.engine.lowering.products import linear
from frostfold.runtime.engine.plan.views import View

# oneDNN's ReLU and clamps hide NaNs, so no file of ours holds them.
_ACTIVATIONS = {"swish": "silu", "sigmoid": "sigmoid", "tanh": "tanh", "hardswish": "hardswish"}
_FOREIGN = "its epilogue is not one that frostfold writes"


def _activated(b: Builder, x: View, name: str | None, scalars: Any, algorithm: str | None) -> View:
    if name in (None, "none"):
        return x
    if name == "gelu":
        return elementwise.gelu(b, x, algorithm or "none")
    if name == "leaky_relu":
        return elementwise.leaky_relu(b, x, scalars[0])
    b.require(name in _ACTIVATIONS, _FOREIGN)
    return elementwise.activation(b, _ACTIVATIONS[str(name)], x)


def _combined(b: Builder, x: View, other: View, name: str) -> View:
    b.require(name in ("add", "mul"), _FOREIGN)
    return elementwise.binary(b, name, x, other)


@lowers("_linear_pointwise", "mkldnn")
def linear_pointwise(b: Builder, x: View, weight: View, bias: View | None, *activation: Any) -> View:
    return _activated(b, linear(b, x, weight, bias), *activation)


@lowers("_linear_pointwise.binary", "mkldnn")
def linear_binary(b: Builder, x: View, other: View, weight: View, bias: View | None, name: str) -> View:
    return _combined(b, linear(b, x, weight, bias), other, name)


@lowers("_convolution_pointwise", "mkldnn")
def conv_pointwise(b: Builder, x: View, weight: View, bias: View | None, *rest: Any) -> View:
    padding, stride, dilation, groups, *activation = rest
    return _activated(b, conv(b, x, weight, bias, stride, padding, dilation, groups), *activation)


@lowers("_convolution_pointwise.binary", "mkldnn")
def conv_binary(b: Builder, x: View, other: View, weight: View, bias: View | None, *rest: Any) -> View:
    padding, stride, dilation, groups, name, factor, *activation = rest
    b.require(factor in (None, 1), _FOREIGN)
    result = conv(b, x, weight, bias, stride, padding, dilation, groups)
    return _activated(b, _combined(b, result, other, name), *activation)


@lowers("_convolution_transpose_pointwise", "mkldnn")
def conv_transpose_pointwise(b: Builder, x: View, weight: View, bias: View | None, *rest: Any) -> View:
    padding, extra, stride, dilation, groups, *activation = rest
    return _activated(b, conv_transpose(b, x, weight, bias, stride, padding, extra, groups, dilation), *activation)
