"""Elementwise ops. Each becomes a kernel of its own here, and fusion joins them afterwards."""

import math
from collections.abc import Callable
from typing import Any

import torch

from frostfold.runtime.engine.lowering.builder import FLOATS, Builder, lowers
from frostfold.runtime.engine.plan.expressions import Count, Expression, Literal, apply, rounded_to
from frostfold.runtime.engine.plan.sizes import Polynomial, Size
from frostfold.runtime.engine.plan.views import View

_UNARY = (
    "neg abs sqrt rsqrt reciprocal square floor ceil trunc round exp expm1 log log1p erf tanh sigmoid relu relu6 silu "
    "mish hardsigmoid hardswish"
)
_POWERS: dict[float, Callable[[Expression], Expression]] = {
    1: lambda x: x,
    2: lambda x: apply("square", x),
    3: lambda x: apply("mul", apply("square", x), x),
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: apply("reciprocal", x),
    -2: lambda x: apply("reciprocal", apply("square", x)),
}


def _number(b: Builder, given: Any, dtype: torch.dtype) -> Expression:
    """A tensor or a Python number, as an operand of an op whose result has this dtype."""
    if isinstance(given, View):
        return given if given.dtype in (dtype, torch.bool) else rounded_to(given, dtype)
    b.require(isinstance(given, (int, float, Polynomial)), "it computes with a complex number")
    return Count(given) if isinstance(given, Polynomial) else Literal.of(given)


def _converted(b: Builder, given: Any, dtype: torch.dtype) -> Expression:
    """An operand that torch converts to the dtype first. It raises if a number overflows."""
    if isinstance(given, View):
        return _number(b, given, dtype)
    b.require(isinstance(given, (int, float)), "it compares with a dynamic size")
    b.require(not torch.finfo(dtype).max < abs(given) < math.inf, "a number overflows its dtype")
    return rounded_to(Literal.of(given), dtype)


def _result(b: Builder, expression: Expression, *operands: Any) -> View:
    """In the sizes that the operands broadcast to."""
    shapes = [operand.sizes for operand in operands if isinstance(operand, View)]
    sizes: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            sizes[dim] = shape[dim] if sizes[dim] == 1 else sizes[dim]
    return b.compute(expression, sizes, b.dtype)


def _arithmetic(b: Builder, formula: Callable[..., Expression], *operands: Any) -> View:
    b.require_floats()
    return _result(b, formula(*(_number(b, operand, b.dtype) for operand in operands)), *operands)


def activation(b: Builder, name: str, x: View) -> View:
    return _arithmetic(b, lambda value: apply(name, value), x)


def binary(b: Builder, name: str, left: Any, right: Any, factor: Any = 1) -> View:
    b.require_floats()
    if name in ("add", "sub"):  # in half precision, torch rounds a number before adding it
        left, right = (_rounded_number(each, b.dtype) for each in (left, right))
    if name in ("mul", "div") and isinstance(right, View) and right.rank == 0:  # but it multiplies by one in fp32
        return _result(b, apply(name, _number(b, left, b.dtype), right), left, right)
    if factor == 1:
        return _arithmetic(b, lambda x, y: apply(name, x, y), left, right)
    b.require(isinstance(factor, (int, float)), "its factor is dynamic")
    signed = -factor if name == "sub" else factor
    return _arithmetic(b, lambda x, y, alpha: apply("fma", y, alpha, x), left, right, signed)


def _rounded_number(given: Any, dtype: torch.dtype) -> Any:
    return float(torch.tensor(float(given), device="cpu").to(dtype)) if isinstance(given, (int, float)) else given


def _register_functions() -> None:
    for name in _UNARY.split():
        lowers(name)(lambda b, x, name=name: activation(b, name, x))
    for name in ("mul", "div"):
        lowers(f"{name}.Tensor {name}.Scalar")(lambda b, x, y, name=name: binary(b, name, x, y))
    for name in ("maximum", "minimum"):
        lowers(name)(lambda b, x, y, name=name: binary(b, name, x, y))
    for name in ("add", "sub"):
        lowers(f"{name}.Tensor {name}.Scalar")(lambda b, x, y, alpha, name=name: binary(b, name, x, y, alpha))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        lowers(f"{name}.Tensor {name}.Scalar")(lambda b, x, y, name=name: _compare(b, name, x, y))
    for name, overloads in (("minimum", "logical_and __and__.Tensor"), ("maximum", "logical_or __or__.Tensor")):
        lowers(overloads)(lambda b, x, y, name=name: _logical(b, apply(name, x, y), x, y))


@lowers("rsub.Scalar rsub.Tensor")
def rsub(b: Builder, x: View, other: Any, factor: Any) -> View:
    return binary(b, "sub", other, x, factor)


@lowers("addcmul")
def addcmul(b: Builder, x: View, left: View, right: View, factor: Any) -> View:
    def formula(base: Expression, one: Expression, other: Expression, value: Expression) -> Expression:
        return apply("add", base, apply("mul", one if factor == 1 else apply("mul", value, one), other))

    return _arithmetic(b, formula, x, left, right, factor)


@lowers("pow.Tensor_Scalar")
def power(b: Builder, x: View, exponent: Any) -> View:
    b.require(exponent in _POWERS, "its exponent is not a small one")
    b.require(abs(exponent) != 0.5 or b.dtype != torch.float16, "torch takes no square root for it in fp16")
    return _arithmetic(b, _POWERS[exponent], x)


@lowers("gelu")
def gelu(b: Builder, x: View, approximation: str) -> View:
    return activation(b, "gelu_tanh" if approximation == "tanh" else "gelu", x)


@lowers("leaky_relu")
def leaky_relu(b: Builder, x: View, slope: Any) -> View:
    return _arithmetic(b, lambda v, k: apply("where", apply("gt", v, 0), v, apply("mul", v, k)), x, slope)


@lowers("prelu")
def prelu(b: Builder, x: View, slopes: View) -> View:
    b.require(x.rank > 1 and slopes.rank == 1, "it has no channels")
    return leaky_relu(b, x, per_channel(slopes, x.rank))


def per_channel(vector: View, rank: int) -> View:
    """Shaped to broadcast along the second of so many dimensions."""
    for _ in range(rank - 2):
        vector = vector.insert(-1)
    return vector


@lowers("elu")
def elu(b: Builder, x: View, alpha: float, scale: float, input_scale: float) -> View:
    def formula(value: Expression) -> Expression:
        below = apply("mul", apply("expm1", apply("mul", value, input_scale)), alpha * scale)
        return apply("where", apply("gt", value, 0), apply("mul", value, scale), below)

    return _arithmetic(b, formula, x)


@lowers("softplus")
def softplus(b: Builder, x: View, beta: float, threshold: float) -> View:
    def formula(value: Expression) -> Expression:
        scaled = apply("mul", value, beta)
        smooth = apply("div", apply("log1p", apply("exp", scaled)), beta)
        return apply("where", apply("gt", scaled, threshold), value, smooth)

    return _arithmetic(b, formula, x)


@lowers("glu")
def glu(b: Builder, x: View, dim: int) -> View:
    half = x.sizes[b.dimension(dim, x.rank)] // 2
    b.require_equal(2 * half, x.sizes[dim])
    halves = x.narrow(dim, 0, half), x.narrow(dim, half, half)
    return _arithmetic(b, lambda value, gate: apply("mul", value, apply("sigmoid", gate)), *halves)


@lowers("clamp clip hardtanh clamp_min")
def clamp(b: Builder, x: View, low: Any, high: Any = None) -> View:
    b.require_floats(x)
    value: Expression = x
    for function, bound in (("clamp_min", low), ("clamp_max", high)):
        if bound is not None:
            value = apply(function, value, _converted(b, bound, b.dtype))
            b.require(not math.isnan(bound), "a bound is a NaN")
    return _result(b, value, x)


@lowers("clamp_max")
def clamp_max(b: Builder, x: View, high: Any) -> View:
    return clamp(b, x, None, high)


def _compare(b: Builder, name: str, x: View, other: Any) -> View:
    is_alike = not isinstance(other, View) or other.dtype == x.dtype
    b.require(x.dtype in FLOATS and is_alike, "it does not compare floats of one dtype")
    return _result(b, apply(name, x, _converted(b, other, x.dtype)), x, other)


def _logical(b: Builder, expression: Expression, *flags: View) -> View:
    b.require(all(flag.dtype == torch.bool for flag in flags), "its operands are not flags")
    return _result(b, expression, *flags)


@lowers("logical_not bitwise_not")
def logical_not(b: Builder, x: View) -> View:
    return _logical(b, apply("eq", x, 0), x)


@lowers("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def where(b: Builder, condition: View, one: Any, other: Any) -> View:
    b.require_floats()
    b.require(condition.dtype == torch.bool, "its condition is not a flag")
    options = (_converted(b, each, b.dtype) for each in (one, other))
    return _result(b, apply("where", condition, *options), condition, one, other)


@lowers("masked_fill.Scalar")
def masked_fill(b: Builder, x: View, mask: View, value: Any) -> View:
    return where(b, mask, value, x)


@lowers("to.dtype to.device to.dtype_layout _to_copy type_as")
def cast(b: Builder, x: View, *options: Any) -> View:
    b.require(all(each.type == "cpu" for each in options if isinstance(each, torch.device)), "it leaves the CPU")
    if x.dtype == b.dtype:
        return x
    b.require(b.dtype == torch.float32 or x.dtype in (*FLOATS, torch.bool), "it would round twice")
    return _result(b, apply("ne", x, 0) if b.dtype == torch.bool else x, x)


_register_functions()
