"""Operators that make, measure or rearrange tensors."""

import itertools
import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import broadcast_to, full, integers, number, positions, sizes_in
from weldnn.formats.onnx.table import ANY_NUMBER, Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.counts import Size, counts_in, maximum, may_equal, minimum, same
from weldnn.graph.ops.shape import Expand
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, FLOAT32, INT64, Array, DType, normalize_axes, normalize_axis, require

MAX_RANGE = 1 << 30
"""The most elements of a Range, which is made on the host."""
_TO_THE_END = 2**31 - 1, 2**63 - 1
"""The ends of a Slice that onnxruntime takes for "all the way", backwards too."""

converts("Size")(lambda b, x: b.constant(x.type.size, INT64))


@converts("Shape")
def shape_of(b: Tracer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.constant(x.shape[start:end], INT64)


def _sizes(b: Tracer, shape: Value) -> list[Size]:
    sizes = sizes_in(b, shape)
    require(all(n >= 0 for n in sizes), f"{sizes} has a negative size")
    return sizes


@converts("ConstantOfShape")
def constant_of_shape(b: Tracer, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), FLOAT32) if value is None else value
    require(fill.size == 1, f"the value must have one element, not {fill.size}")
    return full(b, _sizes(b, shape), fill.item(), fill.dtype)


@converts("Range")
def number_range(b: Tracer, start: Value, limit: Value, delta: Value, *, stash_type: DType = FLOAT32) -> Value:
    if start.dtype == INT64 and start.type.size == limit.type.size == 1 and (step := number(b, delta)) > 0:
        (first,), (end,) = sizes_in(b, start), sizes_in(b, limit)
        if counts_in((first, end)):
            return positions(b, (maximum(end - first, 0) + step - 1) // step) * step + first
    first, end, step = (number(b, value) for value in (start, limit, delta))
    require(step != 0, "delta must not be 0")
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else -((first - end) // step)
    require(count <= MAX_RANGE, f"a range of {count} numbers is over the limit of {MAX_RANGE}")
    return b.constant(first + np.arange(max(count, 0)) * step, start.dtype)


@converts("EyeLike")
def eye_like(b: Tracer, x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    return b.cast(b.map("equal", _diagonals(b, x), k), x.dtype if dtype is None else dtype)


@converts("Trilu")
def triangle(b: Tracer, x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    diagonals, limit = _diagonals(b, x), 0 if k is None else b.reshape(k, ())
    return b.map("where", diagonals >= limit if upper else diagonals <= limit, x, 0)


def _diagonals(b: Tracer, x: Value) -> Value:
    """The number of the diagonal that each element of the last two axes is on."""
    require(x.rank >= 2, f"the input must have rows and columns, not rank {x.rank}")
    return positions(b, x.shape[-1], 1, 2) - positions(b, x.shape[-2], 0, 2)


@converts("Reshape", promoted=("shape",))
def reshape(b: Tracer, x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    sizes = sizes_in(b, shape)
    if allowzero:
        return b.reshape(x, sizes)
    copied = [axis for axis, n in enumerate(sizes) if same(n, 0)]
    require(max(copied, default=-1) < x.rank, f"{sizes} copies a size from beyond the input's {x.rank} axes")
    if same(x.type.size, 0) and sizes.count(-1) == 1:  # An empty batch: find the missing size from the other axes.
        rest = math.prod(n for axis, n in enumerate(x.shape) if axis not in copied)
        sizes[sizes.index(-1)] = rest // -math.prod(filter(None, sizes))
    return b.reshape(x, [x.shape[axis] if axis in copied else n for axis, n in enumerate(sizes)])


@converts("Flatten")
def flatten(b: Tracer, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside a tensor of rank {x.rank}")
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze", promoted=("axes",))
def squeeze(b: Tracer, x: Value, axes: Value | None = None) -> Value:
    dropped = {normalize_axis(axis, x.rank) for axis in integers(b, axes)}
    dropped = dropped or {axis for axis, n in enumerate(x.shape) if n == 1}
    require(all(x.shape[axis] == 1 for axis in dropped), f"axes {sorted(dropped)} do not all have size 1")
    return b.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze", promoted=("axes",))
def unsqueeze(b: Tracer, x: Value, axes: Value) -> Value:
    added, sizes = integers(b, axes), list(x.shape)
    for axis in normalize_axes(added, x.rank + len(added)):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@converts("Transpose")
def transpose(b: Tracer, x: Value, *, perm: Ints = ()) -> Value:
    return b.transpose(x, perm or reversed(range(x.rank)))


@converts("Expand")
def expand(b: Tracer, x: Value, shape: Value) -> Value:
    return b.apply(Expand(tuple(_sizes(b, shape))), x)


@converts("Tile")
def tile(b: Tracer, x: Value, repeats: Value) -> Value:
    counts = _sizes(b, repeats)
    require(len(counts) == x.rank, f"{len(counts)} repeats for a tensor of rank {x.rank}")
    apart, tiled, merged = list[int](), list[int](), list[int]()
    for count, n in zip(counts, x.shape, strict=True):
        needs_axis = not same(count, 1) and not same(n, 1)
        apart += [1, n] if needs_axis else [n]
        tiled += [count, n] if needs_axis else [count * n]
        merged.append(count * n)
    return b.reshape(broadcast_to(b, b.reshape(x, apart), tiled), merged)


@converts("Concat")
def concat(b: Tracer, *inputs: Value, axis: int) -> Value:
    lengths = (x.shape if x.rank == 1 else x.shape[axis:][:1] for x in inputs)
    return b.concat([x for x, n in zip(inputs, lengths, strict=True) if not (n and same(n[0], 0))] or inputs[:1], axis)


@converts("Split", outputs=ANY_NUMBER, promoted=("split",))
def split(
    b: Tracer, x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    if num_outputs is None:
        return split_into(b, x, parts, axis) if (parts := sizes_in(b, sizes)) else b.split(x, outputs, axis)
    require(not integers(b, sizes), "it takes either split or num_outputs")
    require(num_outputs == outputs, f"num_outputs is {num_outputs}, and the node has {outputs}")
    size = -(-x.shape[normalize_axis(axis, x.rank)] // outputs)
    return tuple(b.slice(x, axis, part * size, (part + 1) * size) for part in range(outputs))


def split_into(b: Tracer, x: Value, parts: list[Size], axis: int) -> tuple[Value, ...]:
    total = x.shape[normalize_axis(axis, x.rank)]
    fits = may_equal([sum(parts)], [total]) and all(n >= 0 for n in parts)
    require(fits, f"cannot split {total} elements into {tuple(parts)} parts")
    return tuple(b.slice(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(parts, initial=0)))


@converts("Slice", promoted=("starts", "ends", "axes"))
def slices(
    b: Tracer, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    first, last = sizes_in(b, starts), sizes_in(b, ends)
    chosen, strides = integers(b, axes) or range(len(first)), integers(b, steps) or [1] * len(first)
    require(len(first) == len(last) == len(chosen) == len(strides), "starts, ends, axes and steps differ in length")
    normalize_axes(chosen, x.rank)
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        require(step != 0, "a step must not be 0")
        if step > 0 and counts_in((x.shape[axis], start, end)):
            x = b.slice(x, axis, start, end, step)
            continue
        picks = range(x.shape[axis])[max(start, -x.shape[axis]) : None if end in _TO_THE_END else end : step]
        x = take_range(b, x, axis, picks)
    return x


def take_range(b: Tracer, x: Value, axis: int, picks: range) -> Value:
    """A slice whose numbers lie within the axis, whatever the file used for "to the end"."""
    if len(picks) <= 1:
        return b.slice(x, axis, picks[0], picks[0] + 1) if picks else b.slice(x, axis, 0, 0)
    stop = picks[-1] + (1 if picks.step > 0 else -1)
    return b.slice(x, axis, picks[0], None if stop < 0 else stop, picks.step)


@converts("Pad", promoted=("pads", "value"))
def pad(
    b: Tracer,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    amounts, chosen = sizes_in(b, pads), range(x.rank) if axes is None else integers(b, axes)
    require(len(amounts) == 2 * len(chosen), f"pads has {len(amounts)} entries for {len(chosen)} axes")
    pairs = [(0, 0)] * x.rank
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        pairs[normalize_axis(axis, x.rank)] = before, after
    widths = [(maximum(before, 0), maximum(after, 0)) for before, after in pairs]
    if mode != "constant":
        return b.pad(_cropped(b, x, pairs), widths, mode)
    if value is None or value.type.size == 0 or value.constant:
        return _cropped(b, b.pad(x, widths, value=number(b, value) if value and value.type.size else 0), pairs)
    inside = b.pad(full(b, x.shape, True, BOOL), widths)
    return _cropped(b, b.map("where", inside, b.pad(x, widths), b.reshape(value, ())), pairs)


def _cropped(b: Tracer, x: Value, pads: list[tuple[int, int]]) -> Value:
    """Applies the negative pads."""
    for axis, (before, after) in enumerate(pads):
        start, stop = maximum(-before, 0), x.shape[axis] + minimum(after, 0)
        require(start <= stop, f"pads {before} and {after} remove more than axis {axis} has")
        x = b.slice(x, axis, start, stop)
    return x


BlockOrder = Literal["DCR", "CRD"]


@converts("DepthToSpace")
def depth_to_space(b: Tracer, x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    k = blocksize
    require(x.rank == 4 and k > 0 and x.shape[1] % (k * k) == 0, f"the channels do not make blocks of {k}×{k}")
    n, c, h, w = x.shape[0], x.shape[1] // (k * k), x.shape[2], x.shape[3]
    if mode == "DCR":
        blocks = b.transpose(b.reshape(x, (n, k, k, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.transpose(b.reshape(x, (n, c, k, k, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (n, c, h * k, w * k))


@converts("SpaceToDepth")
def space_to_depth(b: Tracer, x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    k = blocksize
    require(x.rank == 4 and k > 0 and x.shape[2] % k == x.shape[3] % k == 0, f"blocks of {k}×{k} do not tile the input")
    n, c, h, w = x.shape[0], x.shape[1], x.shape[2] // k, x.shape[3] // k
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return b.reshape(b.transpose(b.reshape(x, (n, c, h, k, w, k)), order), (n, c * k * k, h, w))
