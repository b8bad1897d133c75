"""Quantised operators. Each is the float operator between `Dequantize` and `Quantize`, or exact in int32."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from weldnn.formats.onnx.ops import linear, pointwise, recurrent, windows
from weldnn.formats.onnx.ops.common import along, channels_first, channels_last_again
from weldnn.formats.onnx.ops.microsoft import multi_head_attention
from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, FP8, INT32, DType, normalize_axis, require

UINT8 = np.dtype(np.uint8)


def _spread(b: Tracer, term: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, which is for the tensor, for each position of an axis or for each block of it."""
    if term.type.size == 1:
        return b.reshape(term, ())
    axis = normalize_axis(axis, x.rank)
    if block_size:
        repeated = b.apply(Repeat(tuple(block_size if i == axis else 1 for i in range(x.rank))), term)
        return b.slice(repeated, axis, 0, x.shape[axis])
    if term.rank == x.rank > 1:  # A batch of matrices may have terms for each row or column of each.
        return term
    require(term.shape == (b.size(x, axis),), f"a term of shape {term.shape} does not suit axis {axis}")
    return along(b, term, axis, x.rank)


def _terms(b: Tracer, x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> list[Value]:
    return [_spread(b, b.cast(term, FLOAT32), x, axis, block_size) for term in (scale, zero or b.constant(0.0))]


def real(b: Tracer, x: Value, scale: Value, zero: Value | None, axis: int = 1, block_size: int = 0) -> Value:
    """The float32 numbers that a quantised tensor stands for."""
    require(zero is None or zero.dtype == x.dtype, f"the tensor is {x.dtype}, and its zero point is not")
    return b.apply(Dequantize(), x, *_terms(b, x, scale, zero, axis, block_size))


def _result(b: Tracer, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """Without a zero point, a result has its operand's type."""
    return b.apply(Quantize((zero or like).dtype), y, *_terms(b, y, scale, zero, -2, 0))


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Value:
    """The division is in float32, as onnxruntime's is, unless `precision` asks for another."""
    dtype = zero.dtype if zero else UINT8 if output_dtype is None else output_dtype
    require(output_dtype is None or output_dtype == dtype, f"the zero point is {dtype}, not {output_dtype}")
    require(dtype.name == FP8 or (dtype.kind in "iu" and dtype.itemsize <= 2), f"cannot quantise to {dtype}")
    require(saturate or dtype.name != FP8, "quantising to float8 without saturation is not supported")
    scale, zero = _terms(b, x, scale, zero, axis, block_size)
    if precision is not None and precision != FLOAT32:
        x, scale = b.cast(x, precision) / b.cast(scale, precision), b.constant(1, FLOAT32)
    return b.apply(Quantize(dtype), b.cast(x, FLOAT32), scale, zero)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    return b.cast(real(b, x, scale, zero, axis, block_size), scale.dtype if output_dtype is None else output_dtype)


@converts("DynamicQuantizeLinear", outputs=3)
def dynamic_quantize(b: Tracer, x: Value) -> tuple[Value, Value, Value]:
    """The range includes 0. A tensor of zeros gets a scale of 1, as in onnxruntime."""
    low, high = (b.map(kind, b.reduce(x, kind), 0) for kind in ("min", "max"))
    scale = b.map("where", b.map("equal", low, high), 1, (high - low) / 255)
    zero = b.activation(b.map("round", -low / scale), "clip", floor=0, ceiling=255)
    return b.apply(Quantize(UINT8), x, scale, zero), b.reshape(scale, ()), b.reshape(b.cast(zero, UINT8), ())


def _centred(b: Tracer, x: Value, zero: Value | None, axis: int) -> Value:
    require(x.dtype.kind in "iu" and x.dtype.itemsize == 1, f"it takes int8 or uint8, not {x.dtype}")
    wide = b.cast(x, INT32)
    return wide if zero is None else wide - _spread(b, b.cast(zero, INT32), x, axis)


@converts("ConvInteger", wraps=windows.conv)
def conv_integer(
    b: Tracer, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    return windows.conv(b, _centred(b, x, x_zero, 1), _centred(b, w, w_zero, 0), **attributes)


@converts("MatMulInteger")
def matmul_integer(b: Tracer, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    return linear.matmul(b, _centred(b, x, x_zero, -2), _centred(b, w, w_zero, -1))


def _steps(b: Tracer, x: Value, zero: Value | None, axis: int = 1) -> Value:
    """A product takes whole numbers, whose sums are exact, and its scales come after it, in onnxruntime's order.

    Scaling first would round a few ties the other way, and later layers make that several steps.
    """
    return real(b, x, b.constant(1.0), zero, axis)


def _requantized(b: Tracer, y: Value, factor: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """`factor` is the product of the operands' scales."""
    return _result(b, y * (factor / _spread(b, b.cast(scale, FLOAT32), y, -2)), b.constant(1.0), zero, like)


def _with_bias(b: Tracer, y: Value, bias: Value | None, axis: int) -> Value:
    """As a difference, which keeps the scale after it from being folded into the weights."""
    return y - (_spread(b, -b.cast(bias, FLOAT32), y, axis) if bias else 0)


def _factor(b: Tracer, y: Value, x_scale: Value, w_scale: Value, axis: int) -> Value:
    return _spread(b, b.cast(x_scale, FLOAT32), y, -2) * _spread(b, b.cast(w_scale, FLOAT32), y, axis)


@converts("QLinearConv", "com.microsoft.QLinearConv", wraps=windows.conv)
def conv(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Value:
    operands = _steps(b, channels_first(b, x, channels_last), x_zero), _steps(b, w, w_zero, 0)
    y = _with_bias(b, windows.conv(b, *operands, **attributes), bias, 1)
    y = _requantized(b, y, _factor(b, y, x_scale, w_scale, 1), scale, zero, x)
    return channels_last_again(b, y, channels_last)


@converts("QLinearMatMul")
def matmul(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    y = _with_bias(b, linear.matmul(b, _steps(b, x, x_zero, -2), _steps(b, w, w_zero, -1)), None, -1)
    return _requantized(b, y, _factor(b, y, x_scale, w_scale, -1), scale, zero, x)


@converts("com.microsoft.QGemm")
def gemm(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`alpha` scales the bias too. Without a scale for it, the result stays float."""
    y = linear.gemm(b, _steps(b, x, x_zero), _steps(b, w, w_zero, int(not transB)), transA=transA, transB=transB)
    y = _with_bias(b, y, bias, -1)
    factor = _factor(b, y, x_scale * alpha, w_scale, -1)
    return y * factor if scale is None else _requantized(b, y, factor, scale, zero, x)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    b: Tracer,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = b.cast(matmul_integer(b, x, w, x_zero, w_zero), FLOAT32) * (b.cast(x_scale, FLOAT32) * b.cast(w_scale, FLOAT32))
    return b.affine(b.cast(y, x_scale.dtype), None, bias, -1)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    b: Tracer, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    q, scale, zero = dynamic_quantize(b, x)
    return matmul_to_float(b, q, w, scale, w_scale, zero, w_zero, bias)


def _binary(
    function: str,
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    return _result(b, b.map(function, real(b, x, x_scale, x_zero), real(b, y, y_scale, y_zero)), scale, zero, x)


converts("com.microsoft.QLinearAdd")(functools.partial(_binary, "add"))
converts("com.microsoft.QLinearMul")(functools.partial(_binary, "mul"))


def _unary(
    function: Callable[..., Value],
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    **attributes: Any,
) -> Value:
    return _result(b, function(b, real(b, x, x_scale, x_zero), **attributes), scale, zero, x)


def _pool(
    function: Callable[..., Value],
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: bool = False,
    **attributes: Any,
) -> Value:
    y = _unary(function, b, channels_first(b, x, channels_last), x_scale, x_zero, scale, zero, **attributes)
    return channels_last_again(b, y, channels_last)


def _mean(b: Tracer, x: Value, *, axes: Ints, keepdims: bool) -> Value:
    return b.reduce(x, "mean", axes or None, keepdims)


for _name, _form, _function in (
    ("Sigmoid", _unary, lambda b, x: b.map("sigmoid", x)),
    ("LeakyRelu", _unary, pointwise.leaky_relu),
    ("ReduceMean", _unary, _mean),
    ("AveragePool", _pool, windows.average_pool),
    ("GlobalAveragePool", _pool, lambda b, x: b.global_pool(x, "mean")),
):
    converts(f"com.microsoft.QLinear{_name}", wraps=_function)(functools.partial(_form, _function))


@converts("com.microsoft.QLinearSoftmax")
def softmax(
    b: Tracer, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    """The node states the opset of the Softmax that it stands for. Before 13, that takes all axes from `axis` on."""
    axis = normalize_axis(axis, x.rank)
    y = b.apply(Softmax(tuple(range(axis, x.rank)) if opset < 13 else (axis,)), real(b, x, x_scale, x_zero))
    return _result(b, y, scale, zero, x)


@converts("com.microsoft.QLinearConcat")
def concat(b: Tracer, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    require(len(inputs) % 3 == 0, "each part takes a scale and a zero point")
    parts = [real(b, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]  # type: ignore[arg-type]
    return _result(b, b.concat(parts, axis), scale, zero, zero)


@converts("com.microsoft.QLinearWhere")
def where(
    b: Tracer,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    chosen = b.map("where", condition, real(b, x, x_scale, x_zero), real(b, y, y_scale, y_zero))
    return _result(b, chosen, scale, zero, x)


@converts("com.microsoft.QAttention", wraps=multi_head_attention)
def attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    q, k, v = b.split(matmul_to_float(b, x, w, x_scale, w_scale, x_zero, w_zero, bias), 3, -1)
    return multi_head_attention(b, q, k, v, None, mask, **attributes)


@converts("com.microsoft.DynamicQuantizeLSTM", outputs=3, wraps=recurrent.lstm)
def lstm(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Only the weights are quantised. onnxruntime also rounds the input, and the state at each step."""

    def weights(q: Value, *terms: Value) -> Value:
        scale, zero = (b.reshape(term, (q.shape[0], 1, -1)) for term in terms)
        return b.transpose(real(b, q, scale, zero), (0, 2, 1))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.lstm(b, x, w, r, bias, lengths, initial_h, initial_c, peepholes, **attributes)


def _unpacked(b: Tracer, packed: Value, rows: int, bits: int) -> Value:
    """Each byte's fields, from the lowest on."""
    fields = b.reshape(packed, (rows, -1, 1)) / b.constant(1 << np.arange(0, 8, bits), UINT8)
    return b.flatten(b.map("bit_and", fields, (1 << bits) - 1))


@converts("com.microsoft.MatMulNBits")
def matmul_in_blocks(
    b: Tracer,
    x: Value,
    w: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
) -> Value:
    """Only the weights are quantised. `accuracy_level` would allow the input to be rounded."""
    require(order is None, "reordered weights (g_idx) are not supported")
    scales = b.reshape(scales, (N, -1))
    if zeros is None:
        zeros = b.constant(1 << bits - 1)
    else:
        zeros = _unpacked(b, zeros, N, bits) if zeros.dtype == UINT8 else b.reshape(zeros, (N, -1))
        zeros = b.slice(zeros, 1, 0, scales.shape[1])
    steps = b.slice(_unpacked(b, w, N, bits), 1, 0, K)
    weights = b.apply(Dequantize(), steps, *_terms(b, steps, scales, zeros, 1, block_size))
    return b.affine(linear.matmul(b, x, b.transpose(b.cast(weights, x.dtype), (1, 0))), None, bias, -1)
