"""The table of elementwise functions, on vectors of fp32. Each treats NaNs and infinities as torch does.

The polynomials are weighted fits at Chebyshev nodes, good to about one rounding error of fp32.
"""

import math
import operator
from collections.abc import Callable, Sequence

from frostfold.runtime.engine.native.language import (
    FLOAT,
    HALF,
    INT16,
    INT32,
    Operand,
    Value,
    fma,
    larger,
    math_function,
    select,
    smaller,
)

#: Adding this rounds a float to an integer, and leaves that integer in its low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.00139336435, 0.00836317557, 0.041666465, 0.16666577, 0.5)
# (2^r - 1) / r for |r| <= 1/2
_EXP2 = (0.00132647239, 0.00967151287, 0.0555073375, 0.240222421, 0.693146978)
# log2(erfc(x / sqrt 2)) / x for x up to 6. Times x, it then stays between -28 and -127 until 12.
_LOG2_TAIL = (1.93889438e-06, 8.06712384e-06, -0.000644602491, 0.00777388857, -0.053016307, -0.459030344, -1.1511258)
# log(erfc(z)) / z for z up to 4.2. Beyond, it keeps falling.
_LOG_ERFC = (
    *(-2.82422833e-05, 0.000284751052, -0.00096150037, -0.000641574089),
    *(0.0196658072, -0.102952589, -0.636591665, -1.12838062),
)
# erf(z) / z in z^2, for |z| <= 1
_ERF = (7.88249711e-05, -0.000801885499, 0.00518931194, -0.0268543288, 0.112835975, -0.376126269, 1.12837917)
# atanh(s) / s in s^2, for |s| <= 0.172
_ATANH = (0.149642197, 0.199873468, 0.333334084, 1.0)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result: Value = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = fma(result, x, coefficient)
    return result


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """n and m for which exp(x) = 2^n (1 + m)."""
    shifted = fma(x, _LOG2_E, ROUNDER)
    whole = shifted - ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    exponent = (shifted.cast("bitcast", INT32) << 10) >> 10
    return exponent, fma(_polynomial(rest, _EXP), rest * rest, rest)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).cast("bitcast", FLOAT)


def exp(x: Value) -> Value:
    exponent, excess = _exp_parts(smaller(larger(x, -104.0), 89.0))
    half = exponent >> 1  # in two steps, to reach denormals and the largest floats
    return (excess + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)


def _exp2(x: Value) -> Value:
    """For x from -127, which gives zero, up to zero. Faster than `exp`, but without denormals."""
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    return fma(_polynomial(rest, _EXP2), rest, 1.0) * (shifted.cast("bitcast", INT32) << 23).cast("bitcast", FLOAT)


def exp_of_negative(x: Value) -> Value:
    return _exp2(larger(x * _LOG2_E, -127.0))


def _one_plus_exp(x: Value) -> Value:
    exponent, excess = _exp_parts(_clamp(x, -88.0, 89.0))
    return fma(excess + 1.0, _power_of_two(exponent), 1.0)


def expm1(x: Value) -> Operand:
    return math_function("copysign", select(abs(x) < 0.34, _exp_parts(x)[1], exp(x) - 1.0), x)


def log(x: Value) -> Operand:
    is_denormal = x < 2.0**-126
    bits = select(is_denormal, x * 2.0**23, x).cast("bitcast", INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # from the bits of sqrt(1/2), so that the mantissa is near 1
    mantissa = (bits - (exponent << 23)).cast("bitcast", FLOAT)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    whole = exponent.cast("sitofp", FLOAT) - select(is_denormal, 23.0, 0.0)
    result = fma(whole, _LN2_HIGH, fma(whole, _LN2_LOW, 2.0 * ratio * _polynomial(ratio * ratio, _ATANH)))
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Value) -> Operand:
    """The quotient makes up for the rounding of 1 + x."""
    total = x + 1.0
    return select(total.equals(1.0) | total.equals(math.inf), x, log(total) * (x / (total - 1.0)))


def sigmoid(x: Value) -> Value:
    return 1.0 / _one_plus_exp(-x)


def tanh(x: Value) -> Value:
    excess = expm1(smaller(abs(x), 10.0) * 2.0)
    return math_function("copysign", excess / (excess + 2.0), x)


def erf(x: Value) -> Operand:
    far = math_function("copysign", 1.0 - exp_of_negative(abs(x) * _polynomial(abs(x), _LOG_ERFC)), x)
    return select(abs(x) < 1.0, x * _polynomial(x * x, _ERF), far)


def gelu(x: Value) -> Operand:
    """ReLU, less |x| times the normal distribution's tail. Minus infinity gives a NaN, as in torch."""
    size = smaller(abs(x), 12.0)
    tail = _exp2(fma(_polynomial(size, _LOG2_TAIL), size, -1.0))
    return fma(-size, tail, select(x < 0.0, x * 0.0, x))


def gelu_tanh(x: Value) -> Value:
    """(1 + tanh(u)) / 2 = sigmoid(2u)"""
    scale = -2 * math.sqrt(2 / math.pi)
    return x / _one_plus_exp(x * fma(x * x, 0.044715 * scale, scale))


def _clamp(x: Value, low: Operand, high: Operand) -> Operand:
    return smaller(larger(x, low), high)


def maximum(one: Value, other: Value) -> Operand:
    return select(other.is_nan(), other, larger(one, other))


def minimum(one: Value, other: Value) -> Operand:
    return select(other.is_nan(), other, smaller(one, other))


def to_bf16(x: Value) -> Value:
    """The 16 bits, rounded to nearest even."""
    bits = x.cast("bitcast", INT32)
    rounded: Value = select(x.is_nan(), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded.cast("trunc", INT16)


def from_bf16(bits: Value) -> Value:
    return (bits.cast("zext", INT32) << 16).cast("bitcast", FLOAT)


def _truth(test: Callable[..., Value]) -> Callable[..., Operand]:
    return lambda *operands: select(test(*operands), 1.0, 0.0)


FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": fma,
    "neg": operator.neg,
    "abs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "clamp_min": larger,
    "clamp_max": smaller,
    "sqrt": lambda x: math_function("sqrt", x),
    "rsqrt": lambda x: 1.0 / math_function("sqrt", x),
    "reciprocal": lambda x: 1.0 / x,
    "square": lambda x: x * x,
    "floor": lambda x: math_function("floor", x),
    "ceil": lambda x: math_function("ceil", x),
    "trunc": lambda x: math_function("trunc", x),
    "round": lambda x: math_function("nearbyint", x),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "erf": erf,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: larger(x, 0.0),
    "relu6": lambda x: _clamp(x, 0.0, 6.0),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": lambda x: x / _one_plus_exp(-x),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "hardsigmoid": lambda x: _clamp(x + 3.0, 0.0, 6.0) / 6.0,
    "hardswish": lambda x: x * _clamp(x + 3.0, 0.0, 6.0) / 6.0,
    "lt": _truth(operator.lt),
    "le": _truth(operator.le),
    "gt": _truth(operator.gt),
    "ge": _truth(operator.ge),
    "eq": _truth(Value.equals),
    "ne": _truth(lambda one, other: ~one.equals(other)),
    "where": lambda truth, one, other: select(truth.equals(0.0), other, one),
    "round_to_bf16": lambda x: from_bf16(to_bf16(x)),
    "round_to_fp16": lambda x: x.cast("fptrunc", HALF).cast("fpext", FLOAT),
}
