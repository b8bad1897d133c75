"""Gathers, scatters, and operators that select elements by a mask."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import along, full, number, positions, stack, unstack
from weldnn.formats.onnx.ops.shapes import take_range
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.counts import at_most, capacity, counts_in, maximum, may_equal, same
from weldnn.graph.ops.detection import TopK
from weldnn.graph.ops.index import BAD_INDEX, CumSum, Gather, Scatter, TruePositions
from weldnn.graph.ops.resample import Take
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, FLOAT32, INT32, INT64, Array, Shape, normalize_axis, require

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
MAX_KEY = 256
"""The most elements in an item of Unique, which sorts once for each."""


def _checked(b: Tracer, indices: Value, size: int) -> Value:
    """Constant indices are checked now, since a run would blame the input and lazy folding would name no node."""
    require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
    if indices.constant and not counts_in([size]):
        picks = b.known(indices)
        require(((picks >= -size) & (picks < size)).all(), f"{BAD_INDEX}, which has size {size}")
    return indices


@converts("Gather")
def gather(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(axis, x.rank)
    if _checked(b, indices, x.shape[axis]).constant and not counts_in([x.shape[axis]]):
        y = _take(b, x, axis, b.known(indices).ravel().astype(INT64))
    else:
        y = b.apply(Gather(axis), x, along(b, indices, axis, x.rank))
    return b.reshape(y, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _take(b: Tracer, x: Value, axis: int, picks: Array) -> Value:
    picks = np.where(picks < 0, picks + x.shape[axis], picks)
    if not len(picks):
        return b.slice(x, axis, 0, 0)
    step = int(picks[1] - picks[0]) if len(picks) > 1 else 1
    if step and (np.diff(picks) == step).all():
        return take_range(b, x, axis, range(picks[0], picks[-1] + step, step))
    return b.apply(Take((axis,)), x, b.constant(picks, INT32))


@converts("GatherElements")
def gather_elements(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis(axis, x.rank)
    require(x.rank == indices.rank, "the data and the indices must have one rank")
    for other, n in enumerate(indices.shape):
        if other != axis:
            require(not at_most(x.shape[other] + 1, n), f"the indices are larger than the data on axis {other}")
            x = b.slice(x, other, 0, n)
    return b.apply(Gather(axis), x, _checked(b, indices, x.shape[axis]))


def _flat_indices(b: Tracer, indices: Value, sizes: Shape) -> Value:
    """Turns tuples on the last axis into positions among `sizes`. A tuple out of range stays out of range."""
    require(indices.shape[-1] == len(sizes) > 0, f"tuples of {indices.shape[-1]} indices do not suit the data")
    parts = unstack(b, b.cast(indices, INT64), -1)
    if len(parts) == 1:
        return parts[0]
    flat, valid = b.constant(0, INT64), b.constant(True)
    for part, n in zip(parts, sizes, strict=True):
        valid = b.map("bit_and", valid, b.map("bit_and", part >= -n, part < n))
        flat = flat * n + b.map("where", part < 0, part + n, part)
    return b.map("where", valid, flat, math.prod(sizes))


@converts("GatherND")
def gather_nd(b: Tracer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    require(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims {batch_dims} leaves no axis to index")
    end = batch_dims + indices.shape[-1]
    indexed, rest = x.shape[batch_dims:end], x.shape[end:]
    flat = _flat_indices(b, indices, indexed)
    rows = b.reshape(x, (*x.shape[:batch_dims], math.prod(indexed), math.prod(rest)))
    picks = b.reshape(flat, (*flat.shape[:batch_dims], math.prod(flat.shape[batch_dims:]), 1))
    y = b.apply(Gather(batch_dims), rows, _checked(b, picks, math.prod(indexed)))
    return b.reshape(y, y.shape[:batch_dims] + flat.shape[batch_dims:] + rest)


@converts("Scatter", "ScatterElements")
def scatter_elements(
    b: Tracer, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    require(may_equal(indices.shape, updates.shape), "the indices and the updates must have one shape")
    return _scatter(b, normalize_axis(axis, x.rank), reduction, x, indices, updates)


@converts("ScatterND")
def scatter_nd(b: Tracer, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    require(indices.rank > 0, "the indices must have an axis")
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    flat = _flat_indices(b, indices, indexed)
    require(may_equal(updates.shape, flat.shape + rest), f"the updates must have shape {flat.shape + rest}")
    count, width = flat.type.size, math.prod(rest)
    rows = b.reshape(x, (math.prod(indexed), width))
    y = _scatter(b, 0, reduction, rows, b.reshape(flat, (count, 1)), b.reshape(updates, (count, width)))
    return b.reshape(y, x.shape)


def _scatter(b: Tracer, axis: int, reduction: str, x: Value, indices: Value, updates: Value) -> Value:
    if same(updates.type.size, 0):
        return x
    if reduction == "mean":  # What was there counts too, and integers round down.
        terms = _scatter(b, axis, "add", full(b, x.shape, 1, INT32), indices, full(b, updates.shape, 1, INT32))
        wide = np.promote_types(x.dtype, FLOAT32) if x.dtype.kind == "f" else INT64
        total = _scatter(b, axis, "add", b.cast(x, wide), indices, b.cast(updates, wide))
        terms = b.cast(terms, wide)
        return b.cast(
            (b.map("where", total < 0, total - terms + 1, total) if wide == INT64 else total) / terms, x.dtype
        )
    op = Scatter(axis, "" if reduction == "none" else reduction)
    return b.apply(op, x, _checked(b, indices, x.shape[axis]), updates)


def true_positions(b: Tracer, mask: Value, most: int | None = None) -> Value:
    """The flat positions of the elements that are not zero. Their number is a count, of at most `most`."""
    flags = b.reshape(b.cast(mask, BOOL), [mask.type.size])
    if flags.constant or same(mask.type.size, 0):
        return b.constant(np.flatnonzero(b.known(flags)) if flags.constant else [], INT64)
    room = capacity(mask.type.size) if most is None else min(most, capacity(mask.type.size))
    found, count = b.apply_many(TruePositions(room), [flags], 2)
    return b.slice(found, 0, 0, b.count(count, room))


def coordinates(b: Tracer, flat: Value, shape: Shape) -> list[Value]:
    """The position on each axis of a shape, from positions in all of it."""
    found: list[Value] = []
    for n in reversed(shape[1:]):
        outer = flat / maximum(n, 1)
        found, flat = [flat - outer * n, *found], outer
    return [flat, *found]


@converts("NonZero")
def non_zero(b: Tracer, x: Value) -> Value:
    return stack(b, coordinates(b, true_positions(b, x), x.shape), 0)


@converts("Compress")
def compress(b: Tracer, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    rows = b.reshape(x, [x.type.size]) if axis is None else x
    return gather(b, rows, true_positions(b, condition), axis=axis or 0)


@converts("OneHot")
def one_hot(b: Tracer, indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    count, axis = int(number(b, depth)), normalize_axis(axis, indices.rank + 1)
    require(count > 0 and values.shape == (2,), "it takes a positive depth and two values")
    picks = stack(b, [b.cast(indices, INT64)], axis)
    if opset >= 11:  # Before, a negative index is out of range, and so is nowhere on.
        picks = b.map("where", picks < 0, picks + count, picks)
    hot = b.map("equal", picks, positions(b, count, axis, picks.rank))
    off, on = unstack(b, values, 0)
    return b.map("where", hot, on, off)


@converts("ReverseSequence")
def reverse_sequence(
    b: Tracer, x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    require(x.rank >= 2 and batch_axis != time_axis, "the input needs a batch axis and a time axis")
    time = positions(b, x.shape[time_axis], time_axis, x.rank)
    ends = along(b, b.cast(lengths, INT64), batch_axis, x.rank)
    return b.apply(Gather(time_axis), x, b.map("where", time < ends, ends - 1 - time, time))


@converts("Unique", outputs=4)
def unique(b: Tracer, x: Value, *, axis: int | None = None, sorted: bool = True) -> list[Value]:
    """The distinct items, where each first is, which of them each item is, and how often each occurs."""
    x, axis = (b.reshape(x, [x.type.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))
    count = int(x.shape[axis])
    if not count:
        return [x, *[b.constant([], INT64)] * 3]
    keys = b.reshape(b.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank))), (count, -1))
    require(keys.shape[1] <= MAX_KEY, f"items of {keys.shape[1]} elements are over the limit of {MAX_KEY}")
    keys, order = b.cast(keys, INT32) if x.dtype == BOOL else keys, positions(b, count)
    for column in reversed(unstack(b, keys, 1)):  # Sorting is stable, so the first column decides last.
        order = gather(b, order, b.apply_many(TopK(0, count, largest=False), [gather(b, column, order)], 2)[1])
    ranked, zeros = gather(b, keys, order), b.constant(np.zeros(count), INT64)
    alike = b.cast(b.map("equal", b.slice(ranked, 0, 1, None), b.slice(ranked, 0, 0, -1)), INT64)
    is_new = b.pad(1 - b.reduce(alike, "min", [1], False), [(1, 0)], value=1)
    firsts = gather(b, order, true_positions(b, is_new))
    which = b.apply(Scatter(0), zeros, order, b.apply(CumSum(0), is_new) - 1)
    if not sorted:
        is_first = b.apply(Scatter(0), zeros, order, is_new)
        which = gather(b, b.apply(CumSum(0), is_first) - 1, gather(b, firsts, which))
        firsts = true_positions(b, is_first)
    counts = gather(b, b.apply(Scatter(0, "add"), zeros, which, zeros + 1), gather(b, which, firsts))
    return [gather(b, x, firsts, axis=axis), firsts, which, counts]
