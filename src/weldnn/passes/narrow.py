"""Products of whole numbers get their 8-bit operands, and their epilogues as few steps as can be."""

import numpy as np

from weldnn.graph.constant import remembered
from weldnn.graph.core import Node, Value
from weldnn.graph.ops.conv import Conv, MatMul
from weldnn.graph.ops.fused import PRODUCTS, Narrow
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import AveragePool
from weldnn.graph.ops.quantize import Dequantize, Quantize, Saturate, limits
from weldnn.graph.ops.shape import Concat, Repeat, Reshape, Transpose, View
from weldnn.graph.types import FLOAT32, FP8, INT8, INT32, DType
from weldnn.passes.eight_bits import FURTHEST, coded, decoded, number, parameters, reselected, selected
from weldnn.passes.quantized import is_depthwise, is_stem
from weldnn.passes.rewrite import Rewriter, function_of, producer


def _narrow_weights(b: Rewriter, w: Value, dtype: DType) -> Value | None:
    """The weights in this type, if it holds them exactly."""
    if not w.constant:
        return found.q if (found := coded(b, w)) and (found.q.dtype, *found[1:]) == (dtype, 1, 0) else None
    if not (known := remembered(_narrow_weights, w.constant.key, dtype)):
        with np.errstate(invalid="ignore"):
            known[:] = [np.array_equal(w.constant.array.astype(dtype).astype(w.dtype), w.constant.array)]
    return b.cast(w, dtype) if known[0] else None


def narrow_product(b: Rewriter, op: Conv | MatMul, inputs: tuple[Value, ...]) -> Value | None:
    x, w = inputs
    if not (found := coded(b, x)) or found.scale != 1:
        return None
    if is_depthwise(op, x):
        return b.cast(b.apply(Narrow((op,), FLOAT32, found.zero), found.q, b.cast(w, FLOAT32)), x.dtype)
    if found.zero or is_stem(op, x) or not (weights := _narrow_weights(b, w, found.q.dtype)):
        return None
    return b.cast(b.apply(Narrow((op,), INT32 if found.q.dtype == INT8 else FLOAT32), found.q, weights), x.dtype)


def narrow_pool(b: Rewriter, op: AveragePool, inputs: tuple[Value, ...]) -> Value | None:
    found = coded(b, inputs[0])
    return found and b.apply(Narrow((op,), FLOAT32, found.zero), found.q) * found.scale


def _chain(b: Rewriter, x: Value) -> list[Node]:
    """The nodes that make x and nothing else: a plain 8-bit convolution, then pointwise steps with constants."""
    nodes: list[Node] = []
    while x.node and b.readers[x] <= 1 and len(nodes) < 8:
        nodes.insert(0, node := x.node)
        if isinstance(node.op, Narrow):
            conv, *others = node.op.of
            return nodes if not others and isinstance(conv, Conv) and conv.groups == 1 and not conv.phases else []
        varying = [value for value in node.inputs if not value.constant]
        if not isinstance(node.op, Map | Cast) or len(varying) != 1 or varying[0].shape != x.shape:
            break
        (x,) = varying
    return []


def pair_of_convs(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """A projection shortcut shares the launch of the convolution that it is added to. Their scales keep them apart."""
    if op.function != "add" or inputs[0].shape != inputs[1].shape:
        return None
    if not (first := _chain(b, inputs[0])) or not (second := _chain(b, inputs[1])):
        return None
    one, other = first[0], second[0]
    assert isinstance(one.op, Narrow) and isinstance(other.op, Narrow)
    if one.inputs[0].dtype != other.inputs[0].dtype:
        return None
    with b.layer(*dict.fromkeys(one.names + other.names), origin=one.origin):
        sums = list(b.apply_many(Narrow(one.op.of + other.op.of, one.op.dtype), one.inputs + other.inputs, 2))
    for index, nodes in enumerate((first, second)):
        for node in nodes[1:]:
            with b.layer(*node.names, origin=node.origin):
                sums[index] = b.apply(node.op, *(value if value.constant else sums[index] for value in node.inputs))
    return sums[0] + sums[1]


def _follows_product(x: Value, depth: int = 10) -> bool:
    """Whether x is a pointwise function of a long sum, whose last bits are a matter of order anyway."""
    if not (node := x.node) or not isinstance(node.op, Map | Cast):
        return node is not None and isinstance(node.op, PRODUCTS)
    return depth > 0 and any(_follows_product(value, depth - 1) for value in node.inputs)


def _affine(b: Rewriter, x: Value, factor: Value, shift: Value, depth: int = 8) -> Value:
    """`x * factor + shift`, with the two moved into the constants that x was made with."""
    node = x.node
    if node and isinstance(node.op, Dequantize) and node.inputs[1].constant:
        x, factor = b.apply(node.op, node.inputs[0], node.inputs[1] * factor, node.inputs[2]), b.constant(1.0)
    elif node and depth and b.readers[x] <= 1 and (function := function_of(node.op)) in ("add", "mul", "max", "min"):
        y, other = sorted(node.inputs, key=lambda value: bool(value.constant))
        b.absorb(x)
        if function == "add" and other.constant:
            return _affine(b, y, factor, shift + other * factor, depth - 1)
        if function == "add":
            y, other = (y, other) if _follows_product(y) else (other, y)
            if found := coded(b, other):  # Its zero point joins the bias too.
                other, shift = decoded(b, found.q, found.scale), shift - factor * (found.zero * found.scale)
            elif (source := producer(other, Dequantize)) and all(term.constant for term in source[1][1:]):
                q, scale, zero = source[1]
                other, shift = decoded(b, q, scale), shift - factor * zero * scale
            return _affine(b, y, factor, shift, depth - 1) + _affine(b, other, factor, b.constant(0.0), depth - 1)
        if function == "mul" and other.constant:
            return _affine(b, y, factor * other, shift, depth - 1)
        if function != "mul" and other.constant and factor.constant and (factor.constant.array > 0).all():
            bound = shift if number(other) == 0 and not other.rank else other * factor + shift
            return b.map(function, _affine(b, y, factor, shift, depth - 1), bound)
    x = x if number(factor) == 1 and factor.rank <= x.rank else x * factor
    return x if number(shift) == 0 and shift.rank <= x.rank else x + shift


def _unclipped(x: Value, dtype: DType) -> Value:
    """Without the bounds at its end that saturating sets anyway."""
    low, high = limits(dtype)
    while x.node and (function := function_of(x.node.op)) in ("max", "min"):
        y, bound = x.node.inputs[0], number(x.node.inputs[1])
        if bound is None or y.shape != x.shape or (bound > low if function == "max" else bound < high):
            break
        x = y
    return x


def _is_computed(x: Value) -> bool:
    """Whether a launch makes it. A view of the model's input has none to join."""
    while x.node and isinstance(x.node.op, View):
        x = x.node.inputs[0]
    return x.node is not None


def _joins_producers(b: Rewriter, q: Value) -> bool:
    """Whether q only moves results about, so that a change of scale is better made where those are computed."""
    moves = q.node is not None and isinstance(q.node.op, Repeat | Reshape | Transpose | Concat)
    return moves and b.readers[q] <= 1 and _is_computed(q)


def _rounded(b: Rewriter, op: Quantize, x: Value, scale: Value, zero: Value, depth: int = FURTHEST) -> Value:
    node, found = x.node, parameters(op.dtype, x, scale, zero)
    inputs = selected(node, op.dtype) if node and found and depth and b.readers[x] <= 1 else ()
    if node and any(map(_is_computed, inputs)):  # It then joins the producers' epilogues.
        parts = [_rounded(b, op, part, b.reshape(scale, ()), b.reshape(zero, ()), depth - 1) for part in inputs]
        return reselected(b, node, parts, int(number(zero) or 0))
    if found and found[0] != 1 and _follows_product(x):  # With a scale of 1, the file has spelled out its own order.
        return b.apply(Saturate(op.dtype), _unclipped(_affine(b, x, 1 / scale, zero), op.dtype))
    if (source := producer(x, Dequantize)) and found:
        if source[1][0].dtype == op.dtype and parameters(op.dtype, *source[1]) == found:
            return source[1][0]
        q, *terms = source[1]
        if depth and _joins_producers(b, q) and q.node and parameters(q.dtype, q, *terms):
            terms, scale, zero = [b.reshape(term, ()) for term in terms], b.reshape(scale, ()), b.reshape(zero, ())
            parts = [_rounded(b, op, b.apply(Dequantize(), p, *terms), scale, zero, depth - 1) for p in q.node.inputs]
            return reselected(b, q.node, parts, 0)
        x = b.apply(Dequantize(), *source[1])
    x = x if found and found[0] == 1 else x / scale
    return b.apply(Saturate(op.dtype), (x if op.dtype.name == FP8 else b.map("round", x)) + zero)


def rounding(b: Rewriter, op: Quantize, inputs: tuple[Value, ...]) -> Value:
    """After a product, the result's scale and zero point join those of the operands, and the bias."""
    x, scale, zero = inputs
    return _rounded(b, op, x, scale, zero)


def merge_constants(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """The bias joins what the zero points add."""
    x, shift = inputs[0], inputs[-1]
    if op.function != "add" or not shift.constant or x.dtype != FLOAT32 or not _chain(b, x):
        return None
    return _affine(b, x, b.constant(1.0), shift)


PRODUCT_RULES = (narrow_product, narrow_pool, pair_of_convs)
EPILOGUE_RULES = (rounding, merge_constants)
