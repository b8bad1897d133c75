"""Windows, upsampling and normalisation along counted axes. The host checks what they assume of the counts."""

import math
from typing import Any

import numpy as np

from weldnn.graph.counts import Size, Undecided, maximum, minimum
from weldnn.graph.op import Primitive
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.pool import AveragePool, MaxPool, lowest
from weldnn.graph.ops.reduce import Normalize, Reduce
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32
from weldnn.graph.window import Window
from weldnn.stages import padding
from weldnn.stages.padding import Padded, filled

_STEM_CHANNELS = 4
"""On so few, a kernel may read the next pixel too, with weights of zero."""


def apply(b: Tracer, op: Primitive, inputs: list[Padded]) -> list[Padded]:
    """As `padding.apply`, for a tracer that can assume."""
    x, *others = inputs
    rule: Any = _RULES.get(type(op))
    along = range(2, len(x.shape)) if hasattr(op, "window") else range(len(x.shape))
    if not rule or set(along).isdisjoint(x.counted):
        return padding.apply(b, op, inputs)
    if any(other.counted for other in others) or (hasattr(op, "window") and 1 in x.counted):
        raise Undecided
    bound = op.bind([y.value.type for y in inputs])
    return [padding.at_capacity(b, rule(b, op, bound, x, *(other.value for other in others)))]


def _spatial(x: Padded) -> range:
    return range(2, len(x.shape))


def _slid(b: Tracer, given: Window, window: Window, x: Padded) -> list[Size]:
    """The spatial sizes of the result. `window` is the given one as it resolves at the capacities."""
    sizes = []
    for n, span, stride, (before, after) in zip(x.shape[2:], window.spans, window.strides, window.pads, strict=True):
        b.assume(n - 1)
        last = maximum(n + (-1 if given.same else before - 1), 0) // stride
        if given.same:  # With a stride, the padding depends on the size, and a plan has one padding.
            total = maximum(last * stride + span - n, 0)
            b.assume_equal(total // 2 if given.same == "same" else total - total // 2, before)
        elif given.ceil and after >= span:
            raise Undecided
        else:
            b.assume(room := n + before + after - span + (stride - 1) * given.ceil)
            last = minimum(maximum(room, 0) // stride, last) if given.ceil else maximum(room, 0) // stride
        sizes.append(last + 1)
    return sizes


def _conv(b: Tracer, given: Conv, op: Conv, x: Padded, w: Any) -> Padded:
    stays = op.window.taps == 1 and not any(map(any, op.window.pads)) and x.shape[1] > _STEM_CHANNELS
    y = b.apply(op, x.value if stays else filled(b, x, _spatial(x), 0), w)
    return Padded(y, (x.shape[0], y.shape[1], *_slid(b, given.window, op.window, x)))


def _conv_transpose(b: Tracer, given: ConvTranspose, op: ConvTranspose, x: Padded, w: Any) -> Padded:
    y, window, sizes = b.apply(op, filled(b, x, _spatial(x), 0), w), op.window, []
    for n, stride, span, pads in zip(x.shape[2:], window.strides, window.spans, window.pads, strict=True):
        sizes.append((n - 1) * stride + span - sum(pads))
        b.assume(n - 1)
        b.assume(sizes[-1] - 1)
    return Padded(y, (x.shape[0], y.shape[1], *(maximum(size, 1) for size in sizes)))


def _overhangs(given: Window, window: Window) -> bool:
    return given.ceil or bool(given.same) or any(map(any, window.pads))


def _max_pool(b: Tracer, given: MaxPool, op: MaxPool, x: Padded) -> Padded:
    if op.indices:
        raise Undecided
    source = filled(b, x, _spatial(x), lowest(x.value.dtype)) if _overhangs(given.window, op.window) else x.value
    return Padded(b.apply(op, source), (*x.shape[:2], *_slid(b, given.window, op.window, x)))


def _average_pool(b: Tracer, given: AveragePool, op: AveragePool, x: Padded) -> Padded:
    shape = (*x.shape[:2], *_slid(b, given.window, op.window, x))
    if not _overhangs(given.window, op.window):
        return Padded(b.apply(op, x.value), shape)
    counts_padding = op.count_padding and (given.window.same or any(map(any, op.window.pads)))
    if counts_padding and given.window.ceil:
        raise Undecided
    y = b.apply(op, filled(b, x, _spatial(x), 0))
    if counts_padding:
        return Padded(y, shape)
    plane = Padded(b.constant(np.ones((1, 1, *x.value.shape[2:])), y.dtype), (1, 1, *x.shape[2:]))
    return Padded(y / b.apply(op, filled(b, plane, _spatial(x), 0)), shape)  # By the share of cells in use.


def _repeat(b: Tracer, given: Repeat, op: Repeat, x: Padded) -> Padded:
    return Padded(b.apply(op, x.value), tuple(map(math.prod, zip(x.shape, op.factors, strict=True))))


def _normalize(b: Tracer, given: Normalize, op: Normalize, x: Padded) -> Padded:
    if set(op.axes).isdisjoint(x.counted):
        return Padded(b.apply(op, x.value), x.shape)

    def mean(value: Any) -> Any:
        return padding.apply(b, Reduce(op.axes, "mean"), [x._replace(value=value)])[0].value

    y = first = b.cast(x.value, np.promote_types(x.value.dtype, FLOAT32))
    for axis in op.axes:  # Measured from a group's first element, a constant group gives zeros.
        first = b.slice(first, axis, 0, 1)
    y -= first
    y -= mean(y)
    if op.variance:
        deviation = b.map("sqrt", mean(y * y) + op.eps) + op.eps_outside
        y *= b.map("where", b.map("equal", deviation, 0), 0, 1 / deviation)
    return Padded(b.cast(y, x.value.dtype), x.shape)


_RULES = {
    Conv: _conv,
    ConvTranspose: _conv_transpose,
    MaxPool: _max_pool,
    AveragePool: _average_pool,
    Repeat: _repeat,
    Normalize: _normalize,
}
