"""Quantised layers become products of whole numbers, with their scales and zero points in the epilogue.

Those are ordinary float operators at first, so that the rewrites of convolutions apply. `narrow.py` then gives them
their 8-bit operands.
"""

import math

import numpy as np

from weldnn.graph.constant import remembered
from weldnn.graph.core import Graph, Value
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.shape import Expand
from weldnn.graph.types import FLOAT32, FP8, INT8, INT32, UINT8, Array, Shape
from weldnn.passes.eight_bits import coded, decoded, factored, parameters
from weldnn.passes.rewrite import Rewriter, operands, producer

Product = Conv | ConvTranspose | MatMul


def has_eight_bits(graph: Graph) -> bool:
    return any(
        isinstance(node.op, Quantize | Dequantize) or (isinstance(node.op, Product) and node.inputs[0].dtype == INT32)
        for node in graph.nodes
    )


def is_depthwise(op: Product, x: Value) -> bool:
    return isinstance(op, Conv) and op.groups == x.shape[1] > 1


def is_stem(op: Product, x: Value) -> bool:
    """So few channels load faster as floats, which hold their whole numbers and sums exactly."""
    return not isinstance(op, MatMul) and x.shape[1] <= 4 and x.dtype == FLOAT32


def _depth_axes(op: Product, w: Value) -> tuple[int, ...]:
    """The axes of the weights that one filter spans."""
    return (w.rank - 2,) if isinstance(op, MatMul) else (int(isinstance(op, Conv)), *range(2, w.rank))


def _by_filter(b: Rewriter, op: Product, term: Value, rank: int) -> Value:
    """What has the weights' axes and one number for each filter, to broadcast with the result."""
    return term if isinstance(op, MatMul) else b.reshape(term, (-1, *[1] * (rank - 2)))


def _extremes(op: Product, w: Value) -> list[Array]:
    """Each filter's least and greatest number."""
    assert w.constant
    axes = _depth_axes(op, w)
    if not (known := remembered(_extremes, w.constant.key, axes)):
        known[:] = w.constant.array.min(axes, keepdims=True), w.constant.array.max(axes, keepdims=True)
    return known


def _offset_form(b: Rewriter, x: Value, constant_along: Shape) -> tuple[Value, Value] | None:
    """A tensor of whole numbers as int8 plus an offset, which must not vary along these axes."""
    x, zero = terms if (terms := operands(x, "sub")) and terms[0].shape == x.shape else (x, b.constant(0, x.dtype))
    found, sizes = coded(b, x), (1,) * (x.rank - zero.rank) + zero.shape
    if not found or found.scale != 1 or any(sizes[axis] > 1 for axis in constant_along):
        return None
    return decoded(b, found.q) if x.dtype == FLOAT32 else b.cast(found.q, INT32), -(zero + found.zero)


def _centred(b: Rewriter, op: Product, w: Value) -> tuple[Value, Value] | None:
    """Weights as int8 plus an offset for each filter."""
    if not w.constant:
        return _offset_form(b, w, _depth_axes(op, w))
    low, high = (extreme.astype(np.float64) for extreme in _extremes(op, w))
    offset = b.constant(np.maximum(high - 127, 0) + np.minimum(low + 128, 0), w.dtype)
    return (w if _is_zero(offset) else w - offset, offset) if (high - low).max() <= 255 else None


def _is_zero(x: Value) -> bool:
    return x.constant is not None and x.constant.peak == 0


def _ones(b: Rewriter, like: Value, shape: Shape) -> Value:
    return b.apply(Expand(shape), b.constant(1, like.dtype))


def _of_ones(b: Rewriter, op: Product, x: Value, w: Value) -> Value:
    """What the product gives for an input of ones. Where a window meets the padding, that is less."""
    if isinstance(op, ConvTranspose):
        return b.apply(op, _ones(b, w, (1, *x.shape[1:])), w)
    if isinstance(op, MatMul) or not (any(map(any, op.window.pads)) or any(op.window.overhang)):
        return _by_filter(b, op, b.reduce(w, "sum", _depth_axes(op, w)), x.rank)
    inside = np.stack(list(op.window.slide(np.ones(x.shape[2:], w.dtype), 0)))
    taps = b.reshape(b.reduce(w, "sum", [1]), (w.shape[0], len(inside)))
    return b.reshape(b.matmul(taps, b.constant(inside.reshape(len(inside), -1))), (w.shape[0], *inside.shape[1:]))


def _expanded(b: Rewriter, op: Product, x: Value, w: Value) -> Value | None:
    """A product of whole numbers as one of int8, and the terms that their offsets add."""
    left = _offset_form(b, x, (x.rank - 1,) if isinstance(op, MatMul) else tuple(range(x.rank)))
    if not left or not (right := _centred(b, op, w)):
        return None
    if is_depthwise(op, x) and w.constant and w.constant.peak <= 256 and math.prod(w.shape[1:]) <= 512:
        right = w, b.constant(0, w.dtype)  # Its kernel takes floats as weights, and these sums are exact in them.
    term = None if _is_zero(left[1]) else _of_ones(b, op, x, w) * left[1]  # First, to join the product's launch.
    y = b.apply(op, left[0], right[0])
    if not _is_zero(right[1]):
        y = y + b.apply(op, left[0], _ones(b, w, w.shape)) * _by_filter(b, op, right[1], x.rank)
    return y + term if term else y


def _weights(b: Rewriter, op: Product, w: Value, is_fp8: bool) -> tuple[Value, Value] | None:
    """Quantised weights without their scales, and each filter's scale."""
    if found := coded(b, w):
        fits = (found.q.dtype.name == FP8) == is_fp8
        return (decoded(b, found.q, 1, found.zero), b.constant(found.scale, FLOAT32)) if fits else None
    if not (parts := factored(b, w.constant)) or not (parts[2].name == FP8 if is_fp8 else parts[2] in (INT8, UINT8)):
        return None
    low, high = _extremes(op, parts[1])
    return (parts[0], _by_filter(b, op, b.constant(low), w.rank)) if np.array_equal(low, high) else None


def _scaled(y: Value, factor: Value) -> Value:
    """QLinearConv and its kind multiply whole numbers, and scale later."""
    return y if factor.constant and (factor.constant.array == 1).all() else y * factor


def product(b: Rewriter, op: Product, inputs: tuple[Value, ...]) -> Value | None:
    x, w = inputs
    if not x.type.size or not w.type.size or (isinstance(op, Conv) and op.phases):
        return None
    if x.dtype == INT32:
        return _expanded(b, op, x, w)
    if not (found := coded(b, x)) or (isinstance(op, ConvTranspose) and (op.groups > 1 or not w.constant)):
        return None
    whole, is_fp8 = decoded(b, found.q, 1, found.zero), found.q.dtype.name == FP8
    if is_depthwise(op, x):
        return _scaled(b.apply(op, whole, w), b.constant(found.scale, FLOAT32))
    depth = math.prod(w.shape[axis] for axis in _depth_axes(op, w))
    if depth >= 1 << 17 or not (weights := _weights(b, op, w, is_fp8)):  # Any deeper, int32 could overflow.
        return None
    y = b.apply(op, whole, weights[0]) if is_fp8 or is_stem(op, x) else _expanded(b, op, whole, weights[0])
    return y and _scaled(y, weights[1] * found.scale)


def read_eight_bits(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """Each reader dequantises for itself, in its own launch, so that the floats are never stored."""

    def again(x: Value) -> Value | None:
        if x.dtype == FLOAT32 and (found := coded(b, x)):
            return decoded(b, *found)
        return (source := producer(x, Dequantize)) and b.apply(source[0], *source[1])

    own = list(map(again, inputs))
    return b.apply(op, *[one or x for one, x in zip(own, inputs, strict=True)]) if any(own) else None


def quantize_again(b: Rewriter, op: Quantize, inputs: tuple[Value, ...]) -> Value | None:
    """Quantising what was just dequantised in the same way changes nothing."""
    if not (found := coded(b, inputs[0])):
        return None
    if op.dtype == found.q.dtype and parameters(op.dtype, *inputs) == found[1:]:
        return found.q
    return b.apply(op, decoded(b, *found), *inputs[1:])


RULES = (product, read_eight_bits, quantize_again)
