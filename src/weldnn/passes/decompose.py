"""Rewrites that turn what has no kernel of its own into what has."""

import math
from typing import TypeVar

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.fused import Moments
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool, Pool
from weldnn.graph.ops.reduce import AlongAxes, Normalize, Reduce, Softmax
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Pad
from weldnn.graph.types import FLOAT32, INT32
from weldnn.graph.window import MOST_MASKED_TAPS, Window
from weldnn.passes.rewrite import Rewriter

T = TypeVar("T")
_Reading = Conv | ConvTranspose | MatMul | Reduce | Pad | Pool | MaxUnpool


def take(b: Rewriter, x: Value, tables: dict[int, np.ndarray]) -> Value:
    return b.apply(Take(tuple(tables)), x, *(b.constant(table, INT32) for table in tables.values()))


def empty_input(b: Rewriter, op: _Reading, inputs: tuple[Value, ...]) -> tuple[Value, ...] | None:
    """A result that depends on no element, such as a sum over an empty axis, is a constant."""
    if 0 in inputs[0].shape:
        return b.apply_many(op, [b.constant(np.zeros(x.shape), x.dtype) for x in inputs], 1)
    return None


def transposed_conv(b: Rewriter, op: ConvTranspose, inputs: tuple[Value, ...]) -> Value | None:
    """Each of a stride's phases is an ordinary convolution with some of the taps."""
    x, w = inputs
    window, rank, groups = op.window, x.rank - 2, op.groups
    tables, pads, split = {}, [], list[int]()
    for axis, size in enumerate(op.infer(x.type, w.type).shape[2:]):
        stride, dilation, crop = window.strides[axis], window.dilations[axis], window.pads[axis][0]
        # Output `stride * q + phase` reads input `q + shift` through the tap at `phase + crop - stride * shift`.
        shifts = np.arange(-((window.spans[axis] - 1 - crop) // stride), (stride - 1 + crop) // stride + 1)
        at = np.arange(stride)[:, None] + crop - stride * shifts
        tables[2 + axis] = np.where(
            (at >= 0) & (at < window.spans[axis]) & (at % dilation == 0), at // dilation, -1
        ).ravel()
        pads.append((-int(shifts[0]), -(-size // stride) + int(shifts[-1]) - x.shape[2 + axis]))
        split += stride, len(shifts)
    filters = b.reshape(take(b, w, tables), (groups, w.shape[0] // groups, w.shape[1], *split))
    phase_axes, tap_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = b.transpose(filters, (0, *phase_axes, 2, 1, *tap_axes))
    filters = b.reshape(filters, (-1, w.shape[0] // groups, *split[1::2]))
    if min(map(min, pads)) < 0:  # The cropped result does not reach every input.
        x, pads = (
            b.pad(x, [(0, 0), (0, 0), *((max(p, 0), max(q, 0)) for p, q in pads)]),
            [(min(p, 0), min(q, 0)) for p, q in pads],
        )
        for axis, (before, after) in enumerate(pads, 2):
            x = b.slice(x, axis, -before, after or None)
        pads = [(0, 0)] * rank
    phases = window.strides if max(window.strides) > 1 else ()
    if sum(split[1::2]) > MOST_MASKED_TAPS:
        x, pads = b.pad(x, [(0, 0), (0, 0), *pads]), [(0, 0)] * rank
    y = b.apply(Conv(Window(pads=tuple(pads)), groups, phases), x, filters)
    for axis, size in enumerate(op.infer(inputs[0].type, w.type).shape[2:], 2):
        y = b.slice(y, axis, 0, size)
    return y


def long_padded_window(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    if op.window.is_maskable:
        return None
    if op.groups == inputs[0].shape[1] > 1:  # The depthwise kernel has no such limit.
        return None
    x = b.pad(inputs[0], [(0, 0), (0, 0), *op.window.pads])
    return b.apply(
        Conv(Window(strides=op.window.strides, dilations=op.window.dilations), op.groups, op.phases), x, inputs[1]
    )


def padding_by_table(b: Rewriter, op: Pad, inputs: tuple[Value, ...]) -> Value | None:
    if op.mode == "constant":
        return None
    sizes = inputs[0].shape
    padded = {axis: pair for axis, pair in enumerate(op.pads) if any(pair)}
    return take(b, inputs[0], {a: Pad((pair,), op.mode).reference(np.arange(sizes[a])) for a, pair in padded.items()})


def whole_plane_pool(b: Rewriter, op: MaxPool | AveragePool, inputs: tuple[Value, ...]) -> Value | None:
    if isinstance(op, MaxPool) and op.indices:
        return None
    window = op.window
    if (
        window.size != inputs[0].shape[2:]
        or any(map(any, window.pads))
        or any(window.overhang)
        or window.spans != window.size
    ):
        return None
    return b.global_pool(inputs[0], "max" if isinstance(op, MaxPool) else "mean")


def large_max_pool(b: Rewriter, op: MaxPool, inputs: tuple[Value, ...]) -> Value | None:
    """One axis at a time, where the windows are large and overlap."""
    if op.indices or op.window.taps <= 25 * math.prod(op.window.strides):
        return None
    x, window = inputs[0], op.window
    for axis in range(x.rank - 2):
        size, strides, dilations = (_only(axis, n, 1) for n in (window.size, window.strides, window.dilations))
        pads, overhang = _only(axis, window.pads, (0, 0)), _only(axis, window.overhang, 0)
        x = b.apply(MaxPool(Window(size, strides, dilations, pads, overhang=overhang)), x)
    return x


def _only(axis: int, values: tuple[T, ...], neutral: T) -> tuple[T, ...]:
    return tuple(value if i == axis else neutral for i, value in enumerate(values))


def _fits_in_registers(op: AlongAxes, x: Value) -> bool:
    """Long groups need their elements side by side, as the last axis usually has them."""
    return math.prod(x.shape[axis] for axis in op.axes) <= (16384 if op.axes == (x.rank - 1,) else 1024)


def large_normalization(b: Rewriter, op: Normalize, inputs: tuple[Value, ...]) -> Value | None:
    if _fits_in_registers(op, inputs[0]):
        return None
    first, offset, factor = b.apply_many(Moments(op), inputs, 3)
    centred = b.cast(inputs[0], FLOAT32) - first - offset
    return b.cast(centred * factor if op.variance else centred, inputs[0].dtype)


def large_softmax(b: Rewriter, op: Softmax, inputs: tuple[Value, ...]) -> Value | None:
    if _fits_in_registers(op, inputs[0]):
        return None
    x = b.cast(inputs[0], FLOAT32)
    shifted = x - b.reduce(x, "max", op.axes)
    powers = b.map("exp", shifted)
    total = b.reduce(powers, "sum", op.axes)
    return b.cast(shifted - b.map("log", total) if op.log else powers / total, inputs[0].dtype)


def small_power(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    if op.function != "pow" or not (exponent := inputs[1].constant) or exponent.type.size != 1:
        return None
    x = inputs[0]
    if x.rank < exponent.type.rank:
        return None
    match exponent.array.item():
        case 2:
            return x * x
        case 3:
            return x * x * x
        case -1:
            return 1 / x
    return None


RULES = (
    empty_input,
    transposed_conv,
    long_padded_window,
    padding_by_table,
    whole_plane_pool,
    large_max_pool,
    large_normalization,
    large_softmax,
    small_power,
)
