"""Arithmetic, comparisons, activations, casts and quantisation."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from weldnn.formats.onnx.ops import pointwise as onnx
from weldnn.formats.onnx.ops.common import along, number
from weldnn.formats.tensorflow.table import MOST_OUTPUTS, converts
from weldnn.graph import activations
from weldnn.graph.core import Value
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, require

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Sin", "Cos")},
    **{name: name.lower() for name in ("Atan", "Erf", "Tanh", "Sigmoid", "Softplus")},
    "Rint": "round",
    "LogicalNot": "bit_not",
    "Invert": "bit_not",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less")},
    "AddV2": "add",
    "RealDiv": "div",
    "TruncateDiv": "div",
    "Maximum": "max",
    "Minimum": "min",
    "LessEqual": "less_equal",
    "LogicalAnd": "bit_and",
    "LogicalOr": "bit_or",
    **{f"Bitwise{name}": f"bit_{name.lower()}" for name in ("And", "Or", "Xor")},
}


def _unary(function: str) -> Callable[..., Value]:
    return lambda b, x: b.map(function, x)


def _binary(function: str) -> Callable[..., Value]:
    return lambda b, x, y: b.map(function, x, y)


for _op_type, _function in _UNARY.items():
    converts(_op_type)(_unary(_function))
for _op_type, _function in _BINARY.items():
    converts(_op_type)(_binary(_function))

converts("AddN")(lambda b, *inputs: functools.reduce(Value.__add__, inputs))
converts("Greater")(lambda b, x, y: x > y)
converts("GreaterEqual")(lambda b, x, y: x >= y)
converts("NotEqual")(lambda b, x, y: b.map("bit_not", b.map("equal", x, y)))
converts("SelectV2")(lambda b, condition, x, y: b.map("where", condition, x, y))
converts("ClipByValue")(lambda b, x, floor, ceiling: b.map("max", b.map("min", x, ceiling), floor))
converts("Square")(lambda b, x: x * x)
converts("SquaredDifference")(lambda b, x, y: (difference := x - y) * difference)
converts("Rsqrt")(lambda b, x: 1 / b.map("sqrt", x))
converts("Reciprocal", "Inv")(lambda b, x: 1 / x)
converts("DivNoNan")(lambda b, x, y: b.map("where", b.map("equal", y, 0), 0, x / y))
converts("Log1p")(lambda b, x: b.map("log", x + 1))
converts("Erfc")(lambda b, x: 1 - b.map("erf", x))
converts("Tan")(lambda b, x: b.map("sin", x) / b.map("cos", x))
converts("IsNan")(lambda b, x: b.map("bit_not", b.map("equal", x, x)))
converts("IsFinite")(lambda b, x: b.map("abs", x) < math.inf)
converts("Pow")(lambda b, x, y: onnx.power(b, x, y))
converts("Sign")(lambda b, x: onnx.sign(b, x))
converts("FloorMod")(lambda b, x, y: onnx.modulo(b, x, y))
converts("Relu")(lambda b, x: activations.relu(x))
converts("Relu6")(lambda b, x: activations.clip(x))
converts("Elu")(lambda b, x: onnx.elu(b, x))
converts("Selu")(lambda b, x: onnx.selu(b, x))
converts("Softsign")(lambda b, x: x / (1 + b.map("abs", x)))
converts("HardSwish")(lambda b, x: activations.hard_swish(x))
converts("Prelu")(lambda b, x, slope: b.map("where", x < 0, x * slope, x))


@converts("LeakyRelu")
def leaky_relu(b: Tracer, x: Value, *, alpha: float = 0.2) -> Value:
    return activations.relu(x, alpha)


@converts("Gelu")
def gelu(b: Tracer, x: Value, *, approximate: bool = False) -> Value:
    return activations.gelu(x, approximate)


@converts("FloorDiv")
def floor_div(b: Tracer, x: Value, y: Value) -> Value:
    return b.map("floor", x / y) if x.dtype.kind == "f" else (x - onnx.modulo(b, x, y)) / y


@converts("Atan2")
def atan2(b: Tracer, y: Value, x: Value) -> Value:
    angle = b.map("where", b.map("equal", y, 0), y, b.map("atan", y / x))
    return b.map("where", x < 0, b.map("where", y < 0, angle - math.pi, angle + math.pi), angle)


@converts("Select")
def select(b: Tracer, condition: Value, x: Value, y: Value) -> Value:
    """A condition of one axis chooses among rows."""
    return b.map("where", along(b, condition, 0, x.rank) if condition.rank == 1 < x.rank else condition, x, y)


@converts("Cast")
def cast(b: Tracer, x: Value, *, DstT: str, Truncate: Literal[0] = 0) -> Value:
    require(DstT in np.sctypeDict and np.dtype(DstT).kind in "fiub", f"type {DstT} is not supported")
    return b.cast(x, DstT)


@converts("BiasAdd", "BiasAddV1")
def bias_add(b: Tracer, x: Value, bias: Value, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Value:
    return b.affine(x, None, bias, 1 if data_format == "NCHW" else -1)


def _setting(b: Tracer, value: Value) -> np.float32:
    return np.float32(number(b, value))


def _rounded(x: Any) -> Any:
    """Ties go away from zero."""
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


@converts("Dequantize")
def dequantize(
    b: Tracer,
    q: Value,
    low: Value,
    high: Value,
    *,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: Literal[-1] = -1,
) -> Value:
    """Weights that were stored in 8 bits to make the file smaller. The layers that read them compute in floats."""
    require(q.dtype.kind in "iu", f"cannot dequantise {q.dtype}")
    least, most, limits = _setting(b, low), _setting(b, high), np.iinfo(q.dtype)
    x, step = b.cast(q, FLOAT32), (most - least) / (limits.max - limits.min)
    if mode == "SCALED":
        return x * max(most / limits.max, least / (limits.min + narrow_range) if limits.min else -math.inf)
    return (x - limits.min) * step + (_rounded(least / step) * step if mode == "MIN_FIRST" and step else least)


def _fake_quant(b: Tracer, x: Value, low: np.ndarray, high: np.ndarray, bits: int, narrow: bool) -> Value:
    require(2 <= bits <= 16 and (low <= high).all(), f"cannot quantise to {bits} bits from {low} to {high}")
    first, last = np.float32(narrow), np.float32(2**bits - 1)
    step = np.where(low == high, 1, (high - low) / (last - first))
    zero = _rounded(np.clip(first - low / step, first, last))
    floor, ceiling = (b.constant(np.where(low == high, 0, (n - zero) * step), x.dtype) for n in (first, last))
    steps = (b.map("min", b.map("max", x, floor), ceiling) - floor) * b.constant(1 / step, x.dtype)
    return b.map("floor", steps + 0.5) * b.constant(step, x.dtype) + floor


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(b: Tracer, x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Value:
    require(max(low.type.size, high.type.size) <= MOST_OUTPUTS << 8, "it has too many ranges")
    return _fake_quant(b, x, b.known(low), b.known(high), num_bits, narrow_range)


@converts("FakeQuantWithMinMaxArgs")
def fake_quant_by_attributes(
    b: Tracer, x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    return _fake_quant(b, x, np.array(min, FLOAT32), np.array(max, FLOAT32), num_bits, narrow_range)
