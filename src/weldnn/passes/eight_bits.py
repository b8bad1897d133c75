"""Finding the 8-bit tensors and weights behind a graph's floats."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.core import Node, Value
from weldnn.graph.op import Primitive
from weldnn.graph.ops.pointwise import Cast
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Concat, Expand, Pad, View
from weldnn.graph.types import FLOAT32, FP8, INT8, INT32, UINT8, DType
from weldnn.passes.rewrite import Rewriter, function_of

FURTHEST = 32
"""How many nodes a search goes back."""


class Coded(NamedTuple):
    """`(q - zero) * scale`, where q is int8 or fp8."""

    q: Value
    scale: float
    zero: int


def number(value: Value) -> float | None:
    """A constant's one element."""
    return value.constant.array.item() if value.constant and value.type.size == 1 else None


def parameters(dtype: DType, x: Value, scale: Value, zero: Value) -> tuple[float, int] | None:
    """The scale and zero point of a whole tensor, as its signed form has them."""
    step, origin = number(scale), number(zero)
    if step is None or origin is None or not 0 < step < np.inf or max(scale.rank, zero.rank) > x.rank:
        return None
    origin -= 128 * (dtype == UINT8)
    fits = origin == 0 if dtype.name == FP8 else dtype in (INT8, UINT8) and origin in range(-128, 128)
    return (step, int(origin)) if fits else None


def decoded(b: Rewriter, q: Value, scale: float | Value = 1, zero: float = 0) -> Value:
    factor = scale if isinstance(scale, Value) else b.constant(scale, FLOAT32)
    return b.apply(Dequantize(), q, factor, b.constant(zero, FLOAT32))


def selected(node: Node, dtype: DType) -> tuple[Value, ...]:
    """The inputs of a node whose result only has their elements, and which can select among this type too."""
    match node.op:
        case View() | Concat():
            return node.inputs
        case MaxPool(window, "") if all(max(pads) < taps for pads, taps in zip(window.pads, window.size, strict=True)):
            return node.inputs
        case Pad(value=0) | Take(fill=0) if dtype.name != FP8:
            return node.inputs[:1]
    return ()


def reselected(b: Rewriter, node: Node, parts: list[Value], fill: int) -> Value:
    """Such a node on other tensors, in which zero is this number."""
    op = node.op
    op = replace(op, value=fill) if isinstance(op, Pad) else replace(op, fill=fill) if isinstance(op, Take) else op
    with b.layer(*node.names, origin=node.origin):
        return b.apply(op, *parts, *node.inputs[len(parts) :])


def coded(b: Rewriter, x: Value, depth: int = FURTHEST) -> Coded | None:
    """The 8-bit tensor that x stands for. What selects from the floats on the way is repeated on the 8 bits."""
    if (coded, x) not in b.made:
        b.made[coded, x] = _coded(b, x.node, depth) if x.node and depth and x.dtype in (FLOAT32, INT32) else None
    return b.made[coded, x]


def _coded(b: Rewriter, node: Node, depth: int) -> Coded | None:
    source = node.inputs[0]
    if isinstance(node.op, Dequantize):
        found = parameters(source.dtype, *node.inputs)
        return found and Coded(signed(b, source), *found)
    if node.op == Cast(INT32) and source.dtype in (INT8, UINT8):
        return Coded(signed(b, source), 1, -128 * (source.dtype == UINT8))
    if not (inputs := selected(node, INT8)) or not (first := coded(b, source, depth - 1)):
        return None
    parts = [part for x in inputs if (part := coded(b, x, depth - 1))]
    alike = all((part.q.dtype, *part[1:]) == (first.q.dtype, *first[1:]) for part in parts)
    if len(parts) < len(inputs) or not alike or not selected(node, first.q.dtype):
        return None
    return first._replace(q=reselected(b, node, [part.q for part in parts], first.zero))


def signed(b: Rewriter, q: Value, depth: int = FURTHEST) -> Value:
    """The tensor cores get int8, so uint8 is stored less 128, from where it is made."""
    if q.dtype != UINT8:
        return q
    if (signed, q) not in b.made:
        if (node := q.node) and isinstance(node.op, Quantize):
            with b.layer(*node.names, origin=node.origin):
                made = b.apply(Quantize(INT8), *node.inputs[:2], node.inputs[2] - 128)
        elif node and depth and (inputs := selected(node, INT8)):
            made = reselected(b, node, [signed(b, x, depth - 1) for x in inputs], -128)
        else:
            made = b.map("bit_xor", b.cast(q, INT8), -128)
        b.made[signed, q] = made
    return b.made[signed, q]


def factored(b: Rewriter, w: Constant | None) -> tuple[Value, Value, DType] | None:
    """Dequantised weights as their whole numbers and their scales, both float32 of their shape; and the file's type."""
    if not w or not w.dequantized:
        return None
    op, inputs = w.dequantized
    assert isinstance(op, Primitive)
    if isinstance(op, Dequantize):
        q, scale, zero = map(b.wrap, inputs)
        return b.apply(op, q, b.constant(1.0), zero), b.apply(Expand(w.type.shape), scale), q.dtype
    if isinstance(op, View) and (found := factored(b, inputs[0])):
        return b.apply(op, found[0]), b.apply(op, found[1]), found[2]
    if function_of(op) == "mul" and inputs[0].type == w.type and (found := factored(b, inputs[0])):
        return found[0], found[1] * b.wrap(inputs[1]), found[2]
    return None
