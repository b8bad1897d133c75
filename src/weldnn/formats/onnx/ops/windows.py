"""Convolution and pooling."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import integers, widened
from weldnn.formats.onnx.ops.reductions import p_norm
from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool
from weldnn.graph.ops.resample import Take
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT32, require
from weldnn.graph.window import Padding, Window

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
_MAX_CELLS = 1 << 26


def pad_pairs(x: Value, pads: Ints) -> list[tuple[int, int]]:
    """ONNX lists every axis's start, then every axis's end."""
    rank = x.rank - 2
    require(rank >= 1, f"the input must be batch, channels and spatial axes, not rank {x.rank}")
    require(len(pads) in (0, 2 * rank), f"pads has {len(pads)} entries for {rank} spatial axes")
    return list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank


def _padding(x: Value, auto_pad: str, pads: Ints) -> Padding:
    return pad_pairs(x, pads) if auto_pad in ("NOTSET", "") else auto_pad


def check_kernel(w: Value, kernel_shape: Ints) -> None:
    require(kernel_shape in ((), w.shape[2:]), f"kernel_shape is {kernel_shape}, and the weights have {w.shape[2:]}")


@converts("Conv")
def conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_kernel(w, kernel_shape)
    padding = _padding(x, auto_pad, pads)
    return b.conv(x, w, bias, stride=strides or 1, padding=padding, dilation=dilations or 1, groups=group)


@converts("ConvTranspose")
def conv_transpose(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_kernel(w, kernel_shape)
    require(auto_pad in ("NOTSET", "") or not any(pads), "it takes either auto_pad or pads")
    require(min(output_padding, default=0) >= 0, "output_padding must not be negative")
    rank, crops = x.rank - 2, []
    window = Window.of(w.shape[2:], strides or 1, pad_pairs(x, pads), dilations or 1).per_axis(rank)
    extras = output_padding or (0,) * rank
    require(len(extras) == rank, f"output_padding has {len(extras)} entries for {rank} spatial axes")
    require(len(output_shape) in (0, rank, x.rank), f"output_shape has {len(output_shape)} entries for {rank} axes")
    for axis, n in enumerate(x.shape[2:]):
        before, after = window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else n * window.strides[axis]
            total = (n - 1) * window.strides[axis] + window.spans[axis] + extras[axis] - size
            before = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            after = total - before
        crops.append((before, after - extras[axis]))
    return b.conv_transpose(x, w, bias, stride=window.strides, padding=crops, dilation=window.dilations, groups=group)


@converts("MaxPool", outputs=2)
def max_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: bool = False,
    strides: Ints = (),
    outputs: int,
) -> tuple[Value, ...]:
    window = Window.of(kernel_shape, strides or 1, _padding(x, auto_pad, pads), dilations or 1, ceil_mode)
    results = b.apply_many(MaxPool(window, "flat" if outputs == 2 else ""), [x], outputs)
    if outputs < 2 or not storage_order:
        return results
    rest, column_major = results[1], b.constant(0, results[1].dtype)
    for n in reversed(x.shape[2:]):
        rest, column_major = rest / n, column_major * n + (rest - rest / n * n)
    return results[0], rest * math.prod(x.shape[2:]) + column_major


@converts("AveragePool")
def average_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = Window.of(kernel_shape, strides or 1, _padding(x, auto_pad, pads), dilations or 1, ceil_mode)
    return b.apply(AveragePool(window, count_include_pad), x)


@converts("LpPool")
def lp_pool(
    b: Tracer,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = Window.of(kernel_shape, strides or 1, _padding(x, auto_pad, pads), dilations or 1, ceil_mode)
    pool, powers = AveragePool(window.resolve(x.shape[2:]), True), b.map("pow", b.map("abs", widened(b, x)), p)
    total = b.apply(pool, powers) * b.constant(pool.counts(x.shape[2:]), powers.dtype)
    return b.cast(b.map("pow", total, 1 / p), x.dtype)


@converts("MaxUnpool")
def max_unpool(
    b: Tracer,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    shape = tuple(integers(b, output_shape))
    require(shape[:2] in ((), x.shape[:2]), f"output_shape {shape} changes the batch or the channels")
    window = Window.of(kernel_shape, strides or 1, pad_pairs(x, pads))
    return b.apply(MaxUnpool(window, shape[2:] or None, flat=True), x, indices)


converts("GlobalAveragePool")(lambda b, x: b.global_pool(x, "mean"))
converts("GlobalMaxPool")(lambda b, x: b.global_pool(x, "max"))


@converts("GlobalLpPool")
def global_lp_pool(b: Tracer, x: Value, *, p: int = 2) -> Value:
    return b.cast(p_norm(b, widened(b, x), p, range(2, x.rank)), x.dtype)


@converts("Col2Im")
def columns_to_image(
    b: Tracer,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Along one axis after another, each pixel gathers the cells that lie on it, and sums them."""
    sizes, block = integers(b, image_shape), integers(b, block_shape)
    rank = len(sizes)
    pads, strides, dilations = pads or (0,) * 2 * rank, strides or (1,) * rank, dilations or (1,) * rank
    require(len(block) == len(strides) == len(dilations) == len(pads) / 2 == rank, f"each list must suit {rank} axes")
    require(
        min((*sizes, *block, *strides, *dilations)) > 0 <= min(pads), "a size is not positive, or a pad is negative"
    )
    require(max(sizes) * max(block) <= _MAX_CELLS, f"a side times a block's is over the limit of {_MAX_CELLS}")
    axes = list(zip(sizes, block, strides, dilations, pads, pads[rank:], strict=False))
    places = [(n + before + after - (k - 1) * d - 1) // s + 1 for n, k, s, d, before, after in axes]
    fits = x.rank == 3 and min(places) > 0 and x.shape[1] % math.prod(block) == 0 and x.shape[2] == math.prod(places)
    require(fits, f"the input must be batch, channels times {math.prod(block)} cells, and {math.prod(places)} blocks")
    cells = b.reshape(x, (x.shape[0] * (x.shape[1] // math.prod(block)), *block, *places))
    y = b.transpose(cells, (0, *(1 + axis + rank * part for axis in range(rank) for part in (0, 1))))
    for axis, ((n, k, s, d, before, _), count) in enumerate(zip(axes, places, strict=True), 1):
        place, rest = np.divmod(np.arange(n)[:, None] + before - np.arange(k) * d, s)
        table = np.sort(np.where((rest == 0) & (place >= 0) & (place < count), np.arange(k) * count + place, -1))
        table = table[:, -max((table >= 0).sum(1).max(), 1) :]
        y = b.apply(Take((axis,)), b.flatten(y, axis, axis + 1), b.constant(table.ravel(), INT32))
        if table.shape[1] > 1:
            y = b.reduce(b.reshape(y, (*y.shape[:axis], *table.shape, *y.shape[axis + 1 :])), "sum", [axis + 1], False)
    return b.reshape(y, (x.shape[0], x.shape[1] // math.prod(block), *sizes))
