"""Rewrites that suit every device: they only take work away."""

from dataclasses import replace

import numpy as np

from weldnn.graph.constant import remembered
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.shape import Pad
from weldnn.graph.types import HALF_MAX, HALF_TINY, broadcast
from weldnn.passes.rewrite import Rewriter, function_of, operands, overflows, peak, producer

_MOST_FOLDED = 32
"""A node takes in no more layers. It carries all their names, so each further one would cost more than the last."""


def _can_fold_into(b: Rewriter, x: Value) -> bool:
    return b.readers[x] <= 1 and x.node is not None and len(x.node.names) < _MOST_FOLDED


def _with_constant(inputs: tuple[Value, ...]) -> tuple[Value, Value] | None:
    """A float tensor and a constant that broadcasts to it, whichever comes first."""
    x, constant = inputs if inputs[1].constant else inputs[::-1]
    fits = constant.constant and x.dtype.kind == "f" and broadcast(x.shape, constant.shape) == x.shape
    return (x, constant) if fits else None


def _per_channel(constant: Value, x: Value, axis: int) -> bool:
    shape = (1,) * (x.rank - constant.rank) + constant.shape
    return all(n == 1 for i, n in enumerate(shape) if i != axis % x.rank)


def _scaled(b: Rewriter, x: Value, scale: Value, biases: int = 4) -> Value | None:
    """`x * scale` with the scale moved into the weights, if x is a product with constant weights plus a few biases."""
    if x.node is None or not _can_fold_into(b, x):
        return None
    op, inputs = x.node.op, x.node.inputs
    if biases and function_of(op) == "add" and (found := _with_constant(inputs)):
        if overflows(x, peak(found[1]) * peak(scale)):
            return None
        product = _scaled(b, found[0], scale, biases - 1)
        return product and product + found[1] * scale
    if not isinstance(op, Conv | ConvTranspose | MatMul) or not inputs[1].constant:
        return None
    source, w = inputs
    if not _per_channel(scale, x, -1 if isinstance(op, MatMul) else 1) or (isinstance(op, Conv) and op.phases):
        return None
    if not _stays_in_range(_filters(b, op, w), scale):
        return None
    b.absorb(x)
    if isinstance(op, MatMul):
        return b.apply(op, source, w * b.reshape(scale, [-1]))
    if isinstance(op, Conv):
        return b.apply(op, source, w * b.reshape(scale, [-1] + [1] * (w.rank - 1)))
    groups = op.groups if scale.type.size > 1 else 1
    grouped = b.reshape(w, (groups, -1, *w.shape[1:])) * b.reshape(scale, [groups, 1, -1] + [1] * (w.rank - 2))
    return b.apply(op, source, b.reshape(grouped, w.shape))


def _filters(b: Rewriter, op: Conv | ConvTranspose | MatMul, w: Value) -> Value:
    """Weights as (outputs, inputs, ...)."""
    if isinstance(op, ConvTranspose):
        grouped = b.reshape(w, (op.groups, w.shape[0] // op.groups, w.shape[1], op.window.taps))
        return b.flatten(b.transpose(grouped, (0, 2, 1, 3)), 0, 1)
    return b.transpose(w, range(w.rank)[::-1]) if isinstance(op, MatMul) else w


def _stays_in_range(filters: Value, scale: Value) -> bool:
    """Whether half precision holds the scaled weights as well as it held them before. An epilogue can apply any scale.

    The weights of the weakest input channel count too, since its values may be the largest.
    """
    assert filters.constant and scale.constant
    if known := remembered(_stays_in_range, filters.constant.key, scale.constant.key):
        return known[0]
    factors, channels = np.abs(scale.constant.array.ravel(), dtype=np.float64), filters.constant.peaks(1)
    with np.errstate(all="ignore"):
        peaks = filters.constant.peaks(0) * factors
        weakest = peaks * channels[channels >= HALF_TINY].min(initial=np.inf) / channels.max(initial=0)
    large_enough = (factors >= 1) | (peaks == 0) | (np.fmin(peaks, weakest) >= 2 * HALF_TINY)
    known[:] = [bool(((peaks <= HALF_MAX) & large_enough).all())]
    return known[0]


def fold_scale(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """The multiplication of a batch norm goes into the weights before it."""
    if (
        op.function == "mul"
        and (found := _with_constant(inputs))
        and found[1].type.size <= max(found[0].shape, default=1)
    ):
        return _scaled(b, *found)
    return None


def merge_shifts(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """A batch norm's shift joins the bias before it."""
    if op.function != "add" or not (outer := _with_constant(inputs)) or not _can_fold_into(b, outer[0]):
        return None
    inner = _with_constant(terms) if (terms := operands(outer[0], "add")) else None
    if not inner or not (inner[0].node and isinstance(inner[0].node.op, Conv | ConvTranspose | MatMul)):
        return None
    if overflows(outer[0], peak(inner[1]) + peak(outer[1])):
        return None
    b.absorb(outer[0])
    return inner[0] + (inner[1] + outer[1])


def fold_padding(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """Zeros round a convolution's input become its own padding."""
    if not (found := producer(inputs[0], Pad)):
        return None
    pad, (x,) = found
    if pad.mode != "constant" or pad.value != 0 or any(map(any, pad.pads[:2])) or x.type.size == 0:
        return None
    pads = tuple((own[0] + more[0], own[1] + more[1]) for own, more in zip(op.window.pads, pad.pads[2:], strict=True))
    return b.apply(replace(op, window=replace(op.window, pads=pads)), x, inputs[1])


def recognise_activation(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """Swish and mish, spelled out, become the functions that compute them with one exponential."""
    if op.function == "mul":
        for x, gate in inputs, inputs[::-1]:
            if operands(gate, "sigmoid") == (x,):
                b.absorb(gate)
                return b.map("swish", x)
            if (inner := operands(gate, "tanh")) and operands(inner[0], "softplus") == (x,):
                b.absorb(gate)
                return b.map("mish", x)
    return None


RULES = (fold_scale, merge_shifts, fold_padding, recognise_activation)
