"""Operators that make, measure or rearrange tensors."""

import itertools
import math
from typing import Literal

from weldnn.formats.onnx.ops import shapes as onnx
from weldnn.formats.onnx.ops.common import broadcast_to, flipped, full, number, stack, unstack
from weldnn.formats.onnx.table import Ints
from weldnn.formats.tensorflow.table import MOST_OUTPUTS, converts, integer, integers, sizes_in
from weldnn.graph.core import Value
from weldnn.graph.counts import Size, same
from weldnn.graph.ops.layout import channels_first, channels_last
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT32, broadcast, normalize_axis, require

IndexType = Literal["int32", "int64"]
Layout = Literal["NHWC", "NCHW"]

converts("Rank")(lambda b, x: b.constant(x.rank, INT32))
converts("ZerosLike")(lambda b, x: full(b, x.shape, 0, x.dtype))
converts("OnesLike")(lambda b, x: full(b, x.shape, 1, x.dtype))
converts("Fill")(lambda b, shape, value: broadcast_to(b, b.reshape(value, ()), _sizes(b, shape)))
converts("BroadcastTo")(lambda b, x, shape: broadcast_to(b, x, _sizes(b, shape)))
converts("BroadcastArgs")(lambda b, x, y: b.constant(broadcast(*(tuple(_sizes(b, s)) for s in (x, y))), x.dtype))
converts("Range")(lambda b, start, limit, delta: onnx.number_range(b, start, limit, delta))
converts("Tile")(lambda b, x, repeats: onnx.tile(b, x, b.constant(_sizes(b, repeats), "int64")))
converts("Transpose")(lambda b, x, order: b.transpose(x, integers(b, order)))
converts("ExpandDims")(lambda b, x, axis: stack(b, [x], normalize_axis(integer(b, axis), x.rank + 1)))
converts("Concat")(lambda b, axis, *parts: b.concat(parts, integer(b, axis)))
converts("ConcatV2")(lambda b, *inputs: b.concat(inputs[:-1], integer(b, inputs[-1])))


def _sizes(b: Tracer, shape: Value) -> list[Size]:
    sizes = sizes_in(b, shape)
    require(all(n >= 0 for n in sizes), f"{sizes} has a negative size")
    return sizes


@converts("Shape", "ShapeN", outputs=MOST_OUTPUTS)
def shapes(b: Tracer, *inputs: Value, out_type: IndexType = "int32") -> list[Value]:
    return [b.constant(x.shape, out_type) for x in inputs]


@converts("Size")
def size(b: Tracer, x: Value, *, out_type: IndexType = "int32") -> Value:
    return b.constant(x.type.size, out_type)


@converts("Reshape")
def reshape(b: Tracer, x: Value, shape: Value) -> Value:
    """In OpenCV's text graphs, 0 keeps an axis. TensorFlow takes it only for an empty tensor."""
    sizes = sizes_in(b, shape)
    if any(same(n, 0) for n in sizes) and x.type.size:
        sizes = [x.shape[axis] if same(n, 0) else n for axis, n in enumerate(sizes)]
    return b.reshape(x, sizes)


@converts("Squeeze")
def squeeze(b: Tracer, x: Value, *, squeeze_dims: Ints = ()) -> Value:
    return onnx.squeeze(b, x, b.constant(squeeze_dims, INT32))


@converts("Pack")
def pack(b: Tracer, *parts: Value, axis: int = 0) -> Value:
    return stack(b, parts, normalize_axis(axis, parts[0].rank + 1))


@converts("Unpack", outputs=MOST_OUTPUTS)
def unpack(b: Tracer, x: Value, *, axis: int = 0, outputs: int) -> list[Value]:
    require(x.shape[normalize_axis(axis, x.rank)] == outputs, f"axis {axis} does not have {outputs} parts")
    return unstack(b, x, axis)


@converts("Split", outputs=MOST_OUTPUTS)
def split(b: Tracer, axis: Value, x: Value, *, outputs: int) -> tuple[Value, ...]:
    return b.split(x, outputs, integer(b, axis))


@converts("SplitV", outputs=MOST_OUTPUTS)
def split_by_sizes(b: Tracer, x: Value, sizes: Value, axis: Value) -> tuple[Value, ...]:
    parts, along = sizes_in(b, sizes), normalize_axis(integer(b, axis), x.rank)
    return onnx.split_into(b, x, [x.shape[along] - sum(parts) - 1 if same(n, -1) else n for n in parts], along)


@converts("ReverseV2")
def reverse(b: Tracer, x: Value, axes: Value) -> Value:
    for axis in integers(b, axes):
        x = flipped(b, x, axis)
    return x


@converts("Slice")
def slice_by_sizes(b: Tracer, x: Value, begin: Value, size: Value) -> Value:
    for axis, (n, start, length) in enumerate(zip(x.shape, sizes_in(b, begin), sizes_in(b, size), strict=True)):
        stop = n if same(length, -1) else start + length
        require(0 <= start <= stop <= n, f"{start} to {stop} is outside axis {axis}")
        x = b.slice(x, axis, start, stop)
    return x


@converts("StridedSlice")
def strided_slice(
    b: Tracer,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """NumPy's indexing. With TensorFlow Lite's `offset`, the ends count from the starts."""
    entries = list(zip(sizes_in(b, begin), sizes_in(b, end), integers(b, strides), strict=True))
    indexed = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(entries)))
    require(indexed <= x.rank and ellipsis_mask.bit_count() <= 1, f"the index does not suit {x.rank} axes")
    axis, shape = 0, list[Size]()
    for i, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> i & 1:
            shape += x.shape[axis : (axis := axis + x.rank - indexed)]
        elif new_axis_mask >> i & 1:
            shape.append(1)
        elif shrink_axis_mask >> i & 1:
            at = 0 if begin_mask >> i & 1 else start
            require(-x.shape[axis] <= at < x.shape[axis], f"position {at} is outside axis {axis}")
            x, axis = b.slice(x, axis, at, at + 1 or None), axis + 1
        else:
            stop = None if end_mask >> i & 1 else start + stop if offset else stop
            x = b.slice(x, axis, None if begin_mask >> i & 1 else start, stop, step)
            shape.append(x.shape[axis])
            axis += 1
    return b.reshape(x, (*shape, *x.shape[axis:]))


def pairs_in(b: Tracer, pads: Value) -> list[tuple[Size, Size]]:
    amounts = sizes_in(b, pads)
    return list(zip(amounts[::2], amounts[1::2], strict=True))


@converts("Pad", "PadV2")
def pad(b: Tracer, x: Value, pads: Value, value: Value | None = None) -> Value:
    return b.pad(x, pairs_in(b, pads), value=number(b, value))


@converts("MirrorPad")
def mirror_pad(b: Tracer, x: Value, pads: Value, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Value:
    pairs = pairs_in(b, pads)
    fits = all(max(pair) <= n - (mode == "REFLECT") for pair, n in zip(pairs, x.shape, strict=True))
    require(fits, f"pads {pairs} are more than the input can mirror")
    if mode == "REFLECT" or max(map(max, pairs)) <= 1:
        return b.pad(x, pairs, "reflect" if mode == "REFLECT" else "edge")
    for axis, (n, (before, after)) in enumerate(zip(x.shape, pairs, strict=True)):
        ends = [flipped(b, b.slice(x, axis, *span), axis) for span in ((0, before), (n - after, n))]
        x = b.concat([ends[0], x, ends[1]], axis) if before or after else x
    return x


@converts("DepthToSpace")
def depth_to_space(b: Tracer, x: Value, *, block_size: int, data_format: Layout = "NHWC") -> Value:
    y = onnx.depth_to_space(b, x if data_format == "NCHW" else channels_first(x), blocksize=block_size)
    return y if data_format == "NCHW" else channels_last(y)


@converts("SpaceToDepth")
def space_to_depth(b: Tracer, x: Value, *, block_size: int, data_format: Layout = "NHWC") -> Value:
    y = onnx.space_to_depth(b, x if data_format == "NCHW" else channels_first(x), blocksize=block_size)
    return y if data_format == "NCHW" else channels_last(y)


@converts("SpaceToBatchND")
def space_to_batch(b: Tracer, x: Value, block_shape: Value, pads: Value) -> Value:
    blocks = integers(b, block_shape)
    end, rest = len(blocks) + 1, x.shape[len(blocks) + 1 :]
    x = b.pad(x, [(0, 0), *pairs_in(b, pads), *[(0, 0)] * len(rest)])
    sizes = [n // block for n, block in zip(x.shape[1:end], blocks, strict=True)]
    apart = b.reshape(x, (x.shape[0], *itertools.chain(*zip(sizes, blocks, strict=True)), *rest))
    order = (*range(2, 2 * end, 2), 0, *range(1, 2 * end - 1, 2), *range(2 * end - 1, apart.rank))
    return b.reshape(b.transpose(apart, order), (x.shape[0] * math.prod(blocks), *sizes, *rest))


@converts("BatchToSpaceND")
def batch_to_space(b: Tracer, x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = integers(b, block_shape)
    count, batch = len(blocks), x.shape[0] // math.prod(blocks)
    apart = b.reshape(x, (*blocks, batch, *x.shape[1:]))
    order = (count, *itertools.chain(*((count + 1 + i, i) for i in range(count))), *range(2 * count + 1, apart.rank))
    sizes = [n * block for n, block in zip(x.shape[1 : count + 1], blocks, strict=True)]
    y = b.reshape(b.transpose(apart, order), (batch, *sizes, *x.shape[count + 1 :]))
    for axis, (n, (before, after)) in enumerate(zip(sizes, pairs_in(b, crops), strict=True), 1):
        require(0 <= before <= n - after <= n, f"cannot crop {before} and {after} from {n}")
        y = b.slice(y, axis, before, n - after)
    return y
