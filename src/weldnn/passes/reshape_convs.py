"""Rewrites that give convolutions shapes that suit the tensor cores."""

import math
from dataclasses import replace

import numpy as np

from weldnn.graph.core import Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.fused import ConvSum
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.shape import Expand, Repeat
from weldnn.graph.types import FLOAT32, HALF_MAX
from weldnn.graph.window import MOST_MASKED_TAPS, Window
from weldnn.passes.decompose import take
from weldnn.passes.half_range import image, interval_of
from weldnn.passes.rewrite import Rewriter, function_of, operands, overflows, peak, producer

_LONGEST_GATE = 8
_MOST_GATED_WEIGHTS = 1 << 19
"""Writing more takes longer than the launch that it saves."""
_MOST_PICKED_WEIGHTS = 1 << 28
"""Working out the filters of each phase takes memory that grows with the fourth power of an upsampling's factor."""


def _plain(op: Op, inputs: tuple[Value, ...]) -> Conv | None:
    if isinstance(op, Conv) and op.groups == 1 and not op.phases and inputs[1].constant and inputs[0].type.size:
        return op if max(op.window.dilations) == 1 and inputs[0].dtype.kind == "f" else None
    return None


def _by_phase(b: Rewriter, w: Value, tables: list[np.ndarray]) -> Value:
    """Filters (*phases, K) from a (phases, taps, terms) table for each axis: a new tap sums its terms' taps."""
    rank = len(tables)
    picked = take(b, w, {2 + axis: table.ravel() for axis, table in enumerate(tables)})
    picked = b.reshape(picked, (*w.shape[:2], *(n for table in tables for n in table.shape)))
    summed = b.reduce(picked, "sum", range(4, 4 + 3 * rank, 3), keepdims=False)
    filters = b.transpose(summed, (*range(2, 2 + 2 * rank, 2), 0, 1, *range(3, 3 + 2 * rank, 2)))
    return b.reshape(filters, (-1, *filters.shape[rank + 1 :]))


def conv_of_upsampled(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """A convolution of repeated pixels works on the small picture, with a set of filters for each phase."""
    if not (found := producer(inputs[0], Repeat)) or not (conv := _plain(op, inputs)):
        return None
    repeat, (x,) = found
    window, factors = conv.window, repeat.factors[2:]
    keeps_size = all(sum(pads) == size - 1 for pads, size in zip(window.pads, window.size, strict=True))
    if repeat.factors[:2] != (1, 1) or max(window.strides) > 1 or not keeps_size or window.taps == 1:
        return None
    tables, pads = [], []
    for size, (before, _), factor in zip(window.size, window.pads, factors, strict=True):
        shifts = np.arange(-before // factor, (factor + size - 2 - before) // factor + 1)
        taps = shifts[:, None] * factor + np.arange(factor) + before - np.arange(factor)[:, None, None]
        tables.append(np.where((taps >= 0) & (taps < size), taps, -1))
        pads.append((-int(shifts[0]), int(shifts[-1])))
    w = inputs[1]
    if math.prod((*w.shape[:2], *(table.size for table in tables))) > _MOST_PICKED_WEIGHTS:
        return None
    if peak(w) * math.prod(map(min, factors, window.size)) > HALF_MAX:  # So many taps are added up.
        return None
    b.absorb(inputs[0])
    return b.apply(Conv(Window(pads=tuple(pads)), phases=factors), x, _by_phase(b, w, tables))


def few_filters(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """A tile is 16 or more filters wide, and loads each pixel once for every tap.

    With few filters and many taps, a block of output pixels shares one wider window.
    """
    (x, w), window = inputs, op.window
    if (w.shape[0] >= 32 and w.shape[1] > 4) or not _plain(op, inputs):
        return None
    output = window.output(x.shape[2:])
    if math.prod(output) * x.shape[0] < 1 << 15:
        return None
    phases = [1] * len(output)
    for _ in range(2):
        for axis in reversed(range(len(output))):
            doubled, stride = 2 * phases[axis], window.strides[axis]
            worthwhile = (doubled - 1) * stride < window.size[axis] - 1 and output[axis] % doubled == 0
            if worthwhile and 2 * math.prod(phases) * w.shape[0] <= 64:
                phases[axis] = doubled
    tables = []
    for size, stride, count in zip(window.size, window.strides, phases, strict=True):
        taps = np.arange(size + (count - 1) * stride) - stride * np.arange(count)[:, None]
        tables.append(np.where((taps >= 0) & (taps < size), taps, -1)[..., None])
    if max(phases) == 1 or sum(table.shape[1] for table in tables) > MOST_MASKED_TAPS:
        return None
    strides = tuple(stride * count for stride, count in zip(window.strides, phases, strict=True))
    return b.apply(Conv(replace(window, strides=strides), phases=tuple(phases)), x, _by_phase(b, w, tables))


def narrow_groups(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """Groups of a few channels are merged, with block-diagonal weights, until they fill a tile."""
    if op.groups == 1 or op.phases or not inputs[1].constant:
        return None
    x, w = inputs
    channels, filters = w.shape[1], w.shape[0] // op.groups
    fitting = [n for n in range(2, 33) if op.groups % n == 0 and n * max(channels, filters) <= 32]
    if channels == 1 or not fitting:
        return None
    merged = max(fitting, key=lambda n: (n * channels % 8 == 0, n))
    blocks = b.reshape(w, (-1, merged, filters, 1, channels * op.window.taps))
    diagonal = b.map("where", np.eye(merged, dtype=bool).reshape(merged, 1, merged, 1), blocks, 0)
    return b.apply(replace(op, groups=op.groups // merged), x, b.reshape(diagonal, (w.shape[0], -1, *w.shape[2:])))


def _biased_conv(b: Rewriter, x: Value) -> tuple[Conv, tuple[Value, ...], list[Value]] | None:
    biases = []
    if b.readers[x] <= 1 and (terms := operands(x, "add")) and terms[1].constant and terms[0].shape == x.shape:
        x, biases = terms[0], [terms[1]]
    found = b.sole(x, Conv)
    fits = found and _plain(*found) and found[1][1].shape[1] > 4 and found[0].window.is_maskable
    return (*found, biases) if found and fits else None


def sum_of_convs(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """A projection shortcut becomes extra depth of the convolution that it is added to."""
    if op.function != "add" or inputs[0].shape != inputs[1].shape:
        return None
    if not (first := _biased_conv(b, inputs[0])) or not (second := _biased_conv(b, inputs[1])):
        return None
    if overflows(inputs[0], sum(map(peak, biases := first[2] + second[2]))):
        return None
    b.absorb(inputs[1])
    b.absorb(inputs[0])
    y = b.apply(ConvSum(first[0], second[0]), *first[1], *second[1])
    return y + sum(biases[1:], biases[0]) if biases else y


def _gate(b: Rewriter, x: Value) -> list[Node] | None:
    """The nodes that make x and nothing else: a convolution of one pixel, then pointwise steps with constants."""
    nodes: list[Node] = []
    while x.node and b.readers[x] <= 1 and len(nodes) < _LONGEST_GATE:
        nodes.insert(0, node := x.node)
        if _plain(node.op, node.inputs):
            return nodes if node.inputs[0].type.size == node.inputs[0].shape[1] else None
        varying = [value for value in node.inputs if not value.constant]
        if not isinstance(node.op, Map) or len(varying) != 1 or varying[0].shape != x.shape:
            break
        (x,) = varying
    return None


def _is_at_most_one(steps: list[Node]) -> bool:
    """Whether a gate's pointwise steps keep it within ±1, whatever they are given."""
    interval = -HALF_MAX, HALF_MAX
    for node in steps:
        interval = image(node, [interval_of(x.constant) if x.constant else interval for x in node.inputs])
    return max(map(abs, interval)) < 1.001


def gate_in_weights(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """For one picture, squeeze-and-excite's gate multiplies the next 1x1 convolution's weights, and not its input.

    The gate is computed once for each filter, so that the multiplication is its own epilogue.
    """
    if not (conv := _plain(op, inputs)) or conv.window.taps > 1 or b.readers[inputs[0]] > 1:
        return None
    if not (product := inputs[0].node) or function_of(product.op) != "mul":
        return None
    (gate, x), w = sorted(product.inputs, key=lambda value: value.type.size), inputs[1]
    if gate.shape != (1, *w.shape[1:]) or x.shape != inputs[0].shape or x.shape[0] != 1:
        return None
    if not w.constant or not 0 < w.type.size <= _MOST_GATED_WEIGHTS or not (nodes := _gate(b, gate)):
        return None
    if not (x.fits_half and _is_at_most_one(nodes[1:])):
        return None
    y = b.apply(Expand((w.shape[0], *nodes[0].inputs[0].shape[1:])), nodes[0].inputs[0])
    for node in nodes:
        with b.layer(*node.names, origin=node.origin):
            y = b.apply(node.op, *(value if value.constant else y for value in node.inputs))
    # Each filter is brought near the top of half precision's range, so that a small gate leaves it inside.
    powers = np.frexp(w.constant.peaks(0).reshape(-1, *[1] * (w.rank - 1)))[1] - 15
    with b.layer(*product.names, origin=product.origin):
        y = y * b.constant(np.ldexp(w.constant.array, -powers), w.dtype)
    restored = b.cast(b.apply(conv, x, y), FLOAT32) * b.constant(np.ldexp(1.0, powers).swapaxes(0, 1), FLOAT32)
    return b.cast(restored, w.dtype)


RULES = (conv_of_upsampled, few_filters, narrow_groups, sum_of_convs, gate_in_weights)
