"""Arithmetic, comparisons, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import as_float, full, number, widened
from weldnn.formats.onnx.table import converts
from weldnn.graph import activations
from weldnn.graph.core import Value
from weldnn.graph.counts import same
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, FLOAT32, FLOAT64, FP8, DType, require

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos")},
    **{name: name.lower() for name in ("Atan", "Erf", "Tanh", "Sigmoid", "Softplus", "Mish")},
    **dict.fromkeys(["Not", "BitwiseNot"], "bit_not"),
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less")},
    **{prefix + name: f"bit_{name.lower()}" for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "LessOrEqual": "less_equal",
}


def _unary(function: str) -> Callable[..., Value]:
    return lambda b, x: b.map(function, x)


def _binary(function: str) -> Callable[..., Value]:
    return lambda b, x, y: b.map(function, x, y)


def _variadic(function: str) -> Callable[..., Value]:
    return lambda b, *inputs: functools.reduce(functools.partial(b.map, function), inputs)


for _op_type, _function in _UNARY.items():
    converts(_op_type)(_unary(_function))
for _op_type, _function in _BINARY.items():
    converts(_op_type)(_binary(_function))
for _op_type, _function in ("Sum", "add"), ("Max", "max"), ("Min", "min"):
    converts(_op_type)(_variadic(_function))

converts("Identity", lists=True)(lambda b, x: x)
converts("Greater")(lambda b, x, y: x > y)
converts("GreaterOrEqual")(lambda b, x, y: x >= y)
converts("Where")(lambda b, condition, x, y: b.map("where", condition, x, y))
converts("Reciprocal")(lambda b, x: 1 / x)
converts("Mean")(lambda b, *inputs: functools.reduce(Value.__add__, inputs) / len(inputs))
converts("IsNaN")(lambda b, x: b.map("bit_not", b.map("equal", x, x)))
converts("Relu")(lambda b, x: activations.relu(x))
converts("HardSwish")(lambda b, x: activations.hard_swish(x))
converts("Softsign")(lambda b, x: x / (1 + b.map("abs", x)))

Rounding = Literal["up", "down", "nearest"]


@converts("Cast")
def cast(b: Tracer, x: Value, *, to: DType, saturate: bool = True, round_mode: Rounding = "up") -> Value:
    """`saturate` and `round_mode` concern only the 8-bit floats."""
    if x.dtype.name == FP8 != to.name:
        x = b.apply(Dequantize(), x, b.constant(1.0), b.constant(0.0))
    if to.name != FP8 or x.dtype == to:
        return b.cast(x, to)
    require(saturate, "casting to float8 without saturation is not supported")
    return b.apply(Quantize(to), b.cast(x, FLOAT32), b.constant(1.0), b.constant(-0.0))


@converts("CastLike")
def cast_like(b: Tracer, x: Value, like: Value, *, saturate: bool = True, round_mode: Rounding = "up") -> Value:
    return cast(b, x, to=like.dtype, saturate=saturate)


@converts("Dropout", outputs=2, promoted=("ratio",))
def dropout(
    b: Tracer, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0, opset: int
) -> tuple[Value, Value]:
    require(training is None or (training.constant and not number(b, training)), "training mode is not supported")
    return x, full(b, x.shape, 1, BOOL if opset >= 10 else x.dtype)


@converts("Clip", promoted=("min", "max"))
def clip(b: Tracer, x: Value, floor: Value | None = None, ceiling: Value | None = None, *, opset: int) -> Value:
    if 6 <= opset < 11 and x.dtype in (FLOAT32, FLOAT64):  # There an absent bound has a default.
        limits = np.finfo(FLOAT32)
        floor, ceiling = floor or b.constant(limits.min), ceiling or b.constant(limits.max)
    for function, bound in ("max", floor), ("min", ceiling):
        if bound is not None:
            x = b.map(function, x, b.reshape(b.cast(bound, x.dtype), ()))
    return x


@converts("Sign")
def sign(b: Tracer, x: Value) -> Value:
    positive = b.map("where", x > 0, 1, x)
    return positive if x.dtype.kind == "u" else b.map("where", x < 0, -1, positive)


@converts("IsInf")
def is_inf(b: Tracer, x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    if detect_negative == detect_positive:
        return b.map("equal", b.map("abs", x), math.inf if detect_positive else -1)
    return b.map("equal", x, math.inf if detect_positive else -math.inf)


@converts("Pow")
def power(b: Tracer, x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        if exponent.constant and exponent.type.size == 1 and exponent.rank <= x.rank and number(b, exponent) == 2:
            return x * x
        return b.map("pow", x, b.cast(exponent, x.dtype))
    if exponent.dtype.kind == "f":
        base = as_float(b, x)
        return b.cast(b.map("pow", base, b.cast(exponent, base.dtype)), x.dtype)
    # A negative power of an integer truncates to 0, unless the integer is 1 or -1.
    vanishes = b.map("bit_and", exponent < 0, b.map("abs", x) > 1)
    return b.map("where", vanishes, 0, _integer_power(b, x, b.map("abs", exponent)))


def _integer_power(b: Tracer, x: Value, exponent: Value) -> Value:
    """By squaring, which is exact. Six bits of exponent reach every power that fits in 64 bits."""
    result = b.constant(1, x.dtype)
    vanishes = b.map("bit_and", b.map("equal", x, 0), exponent > 0)
    for bit in range(6):
        result = b.map("where", b.map("bit_and", exponent, 1 << bit) > 0, result * x, result)
        x = x * x
    return b.map("where", vanishes, 0, result)


@converts("Mod")
def modulo(b: Tracer, x: Value, y: Value, *, fmod: bool = False) -> Value:
    rest = b.map("fmod", x, y) if x.dtype.kind == "f" else x - x / y * y
    if fmod or x.dtype.kind == "u":
        return rest
    return b.map("where", b.map("where", y < 0, rest > 0, rest < 0), rest + y, rest)


@converts("BitShift")
def bit_shift(b: Tracer, x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    require(x.dtype.kind in "iu", f"cannot shift {x.dtype}")
    bits, negative = 8 * x.dtype.itemsize, x < 0
    beyond = b.map("bit_or", count < 0, count >= bits)
    y = x if direction == "LEFT" else b.map("where", negative, b.map("bit_not", x), x)
    for step in (1 << bit for bit in range(bits.bit_length() - 1)):
        shifted = y * (1 << step) if direction == "LEFT" else y / (1 << step)
        y = b.map("where", b.map("bit_and", count, step) > 0, shifted, y)
    y = b.map("where", beyond, 0, y)
    return y if direction == "LEFT" else b.map("where", negative, b.map("bit_not", y), y)


@converts("LeakyRelu")
def leaky_relu(b: Tracer, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.relu(x, alpha)


@converts("PRelu")
def parametric_relu(b: Tracer, x: Value, slope: Value, *, opset: int) -> Value:
    """Before opset 7 the slopes go by channel. Later they line up with the last axes, unless only the channels fit."""
    by_channel = slope.type.size > 1 and slope.rank < x.rank - 1
    if by_channel and opset >= 7:  # MXNet's exporter and others kept to the old form.
        by_channel = slope.shape == (b.size(x, 1),) and not same(x.shape[-1], slope.type.size)
    require(not by_channel or slope.rank == 1, f"before opset 7, slopes of shape {slope.shape} have no clear axes")
    return b.map("where", x < 0, b.affine(x, slope, None) if by_channel else x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("where", x > alpha, x, 0)


@converts("HardSigmoid")
def hard_sigmoid(b: Tracer, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@converts("Elu")
def elu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("where", x < 0, _expm1(b, x) * alpha, x)


@converts("Selu")
def rounded_selu(b: Tracer, x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return selu(b, x, alpha=alpha, gamma=gamma)


@converts("Selu", since=6)
def selu(b: Tracer, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return elu(b, x, alpha=alpha) * gamma


@converts("Celu")
def celu(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    require(alpha != 0, "alpha must not be 0")
    return b.map("where", x < 0, _expm1(b, x / alpha) * alpha, x)


@converts("Gelu")
def gelu(b: Tracer, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(x, approximate == "tanh")


@converts("Swish")
def swish(b: Tracer, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x) if alpha == 1 else x * activations.sigmoid(x * alpha)


@converts("Shrink")
def shrink(b: Tracer, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    v = as_float(b, x)
    return b.cast(b.map("where", v < -lambd, v + bias, b.map("where", v > lambd, v - bias, 0)), x.dtype)


def _formula(op_type: str) -> Callable[[Callable[[Tracer, Value], Value]], Callable[[Tracer, Value], Value]]:
    """Enters a function of several steps, which half precision must not round in between."""

    def enter(function: Callable[[Tracer, Value], Value]) -> Callable[[Tracer, Value], Value]:
        converts(op_type)(lambda b, x: b.cast(function(b, widened(b, x)), x.dtype))
        return function

    return enter


@_formula("Expm1")
def _expm1(b: Tracer, x: Value) -> Value:
    t = b.map("tanh", x * 0.5)
    return b.map("where", b.map("abs", x) < 0.5, 2 * t / (1 - t), b.map("exp", x) - 1)


@_formula("Log1p")
def _log1p(b: Tracer, x: Value) -> Value:
    """Near 0, the series of 2 atanh(x / (2 + x)), which does not round x away by adding 1."""
    s = x / (2 + x)
    square, series = s * s, b.constant(0, x.dtype)
    for k in reversed(range(1, 10 if x.dtype.itemsize <= 4 else 20, 2)):
        series = series * square + 1 / k
    return b.map("where", b.map("abs", x) < 0.25, x * (2 * series / (2 + x)), b.map("log", 1 + x))


@_formula("Tan")
def _tan(b: Tracer, x: Value) -> Value:
    return b.map("sin", x) / b.map("cos", x)


@_formula("Asin")
def _asin(b: Tracer, x: Value) -> Value:
    return b.map("atan", x / b.map("sqrt", (1 - x) * (1 + x)))


@_formula("Acos")
def _acos(b: Tracer, x: Value) -> Value:
    return 2 * b.map("atan", b.map("sqrt", (1 - x) / (1 + x)))


@_formula("Cosh")
def _cosh(b: Tracer, x: Value) -> Value:
    root = b.map("exp", b.map("abs", x) * 0.5)  # exp(x) itself overflows before half of it does.
    return root * 0.5 * root + 0.5 / (root * root)


@_formula("Sinh")
def _sinh(b: Tracer, x: Value) -> Value:
    return b.map("tanh", x) * _cosh(b, x)


def _log_of_sum_with_root(b: Tracer, x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, which tends to `log(2 x)` where the square in the excess would overflow."""
    return b.map("where", x > np.finfo(x.dtype).eps ** -0.5, b.map("log", x) + math.log(2), _log1p(b, excess))


@_formula("Asinh")
def _asinh(b: Tracer, x: Value) -> Value:
    a = b.map("abs", x)
    y = _log_of_sum_with_root(b, a, a + a * a / (1 + b.map("sqrt", 1 + a * a)))
    return b.map("where", x < 0, -y, y)


@_formula("Acosh")
def _acosh(b: Tracer, x: Value) -> Value:
    return _log_of_sum_with_root(b, x, x - 1 + b.map("sqrt", x - 1) * b.map("sqrt", x + 1))


@_formula("Atanh")
def _atanh(b: Tracer, x: Value) -> Value:
    return (_log1p(b, x) - _log1p(b, -x)) * 0.5
