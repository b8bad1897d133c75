"""Reading a tensor at coordinates that another one holds: GridSample, DeformConv and RoiAlign.

The first two are one gather of all the taps, and a weighted sum of them.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import along, unstack, widened
from weldnn.formats.onnx.ops.windows import check_kernel, pad_pairs
from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.activations import clip
from weldnn.graph.core import Value
from weldnn.graph.counts import may_equal
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.regions import RoiAlign, RoiPool
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, require
from weldnn.graph.window import Window

_CUBIC_A = -0.75


def _taps(b: Tracer, at: Value, mode: str, axis: int) -> tuple[Value, Value | None]:
    """The whole positions around each coordinate, laid along an axis of size 1, and their weights."""
    if mode == "nearest":
        return b.map("round", at), None
    offsets = along(b, b.constant([0, 1] if mode == "linear" else [-1, 0, 1, 2], at.dtype), axis, at.rank)
    start = b.map("floor", at)
    d, a = b.map("abs", at - start - offsets), _CUBIC_A
    if mode == "linear":
        return start + offsets, 1 - d
    return start + offsets, b.map("where", d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _reflected(b: Tracer, cells: Value, n: int, about_centres: bool) -> Value:
    period = max(2 * n - 2, 1) if about_centres else 2 * n
    phase = cells - b.map("floor", (cells + 0.5) / period) * period
    return b.map("min", phase, (period if about_centres else period - 1) - phase)


def _index(b: Tracer, cells: Value, n: int) -> Value:
    """The nearest position that exists. The second clip catches whatever NaN was cast to."""
    return clip(b.cast(clip(cells, 0, n - 1), INT64), 0, n - 1)


def _sample(
    b: Tracer, x: Value, coordinates: Sequence[Value], mode: str, padding: str = "zeros", align_corners: bool = False
) -> Value:
    """x (N, C, ...) at P points of each picture, given as pixel coordinates (N, P) for each axis. Gives (N, C, P)."""
    spatial, ones = x.shape[2:], (1,) * (x.rank - 2)
    require(min(spatial) > 0, "the input has no pixels")
    index, inside, weights = b.constant(0, INT64), b.constant(True), list[Value]()
    for axis, (at, n) in enumerate(zip(coordinates, spatial, strict=True), 2):
        cells, weight = _taps(b, b.reshape(at, (at.shape[0], 1, *ones, at.shape[1])), mode, axis)
        inside = b.map("bit_and", inside, b.map("bit_and", cells >= 0, cells < n))
        index = index * n + _index(b, _reflected(b, cells, n, align_corners) if padding == "reflection" else cells, n)
        weights += [] if weight is None else [weight]
    y = b.apply(Gather(-1), b.reshape(x, (*x.shape[:2], *ones, math.prod(spatial))), index)
    y = b.map("where", inside, y, 0) if padding == "zeros" else y
    if weights:
        total = math.prod(weights[1:], start=weights[0])
        y = b.cast(b.reduce(b.cast(y, total.dtype) * total, "sum", range(2, x.rank)), x.dtype)
    return b.reshape(y, (*y.shape[:2], y.shape[-1]))


@converts("GridSample")
def grid_sample(
    b: Tracer,
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    fits = x.rank == grid.rank >= 3 and grid.shape[0] == x.shape[0] and grid.shape[-1] == x.rank - 2
    require(fits, f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")
    units = reversed(unstack(b, b.flatten(widened(b, grid), 1, -2), -1))
    pixels = [
        (u + 1) * ((n - 1) / 2) if align_corners else ((u + 1) * n - 1) * 0.5
        for u, n in zip(units, x.shape[2:], strict=True)
    ]
    y = _sample(b, x, pixels, mode.removeprefix("bi"), padding_mode, align_corners)
    return b.reshape(y, x.shape[:2] + grid.shape[1:-1])


@converts("DeformConv")
def deform_conv(
    b: Tracer,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Samples what each tap sees into channels of its own, which a 1×1 convolution then mixes."""
    check_kernel(w, kernel_shape)
    window = Window.of(w.shape[2:], strides or 1, pad_pairs(x, pads), dilations or 1).resolve(x.shape[2:])
    (batch, channels), rank, output = x.shape[:2], x.rank - 2, window.output(x.shape[2:])
    require(offset_group > 0 and channels % offset_group == 0, f"{offset_group} groups do not divide the channels")
    expected = (batch, offset_group * window.taps * rank, *output)
    require(offsets.shape == expected, f"the offsets must have shape {expected}")
    rows, points = batch * offset_group, window.taps * math.prod(output)
    shifts = unstack(b, b.reshape(widened(b, offsets), (rows, window.taps, rank, math.prod(output))), 2)
    taps, cells = np.indices(window.size).reshape(rank, -1, 1), np.indices(output).reshape(rank, 1, -1)
    pixels = []
    for axis, shift in enumerate(shifts):
        rest = taps[axis] * window.dilations[axis] + cells[axis] * window.strides[axis] - window.pads[axis][0]
        pixels.append(b.flatten(shift + b.constant(rest, shift.dtype)))
    seen = _sample(b, b.reshape(x, (rows, channels // offset_group, *x.shape[2:])), pixels, "linear")
    if mask:
        seen = seen * b.reshape(mask, (rows, 1, points))
    filters = b.reshape(w, (w.shape[0], w.shape[1] * window.taps, *[1] * rank))
    return b.conv(b.reshape(seen, (batch, channels * window.taps, *output)), filters, bias, groups=group)


@converts("RoiAlign")
def roi_align(
    b: Tracer,
    x: Value,
    rois: Value,
    pictures: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    fits = x.rank == 4 and pictures.rank == 1 and may_equal(rois.shape, (*pictures.shape, 4))
    require(fits, "it takes pictures (N, C, H, W), regions (R, 4) and each region's picture (R)")
    require(min(output_height, output_width) > 0, "the output's size must be positive")
    centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    op = RoiAlign((output_height, output_width), spatial_scale, max(sampling_ratio, 0), centred, mode == "max")
    rows = b.concat([b.reshape(b.cast(pictures, FLOAT32), (*pictures.shape, 1)), b.cast(rois, FLOAT32)], 1)
    return b.apply(op, x, rows)


@converts("MaxRoiPool")
def roi_pool(b: Tracer, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape must be a positive height and width")
    require(spatial_scale > 0, "spatial_scale must be positive")
    return b.apply(RoiPool((pooled_shape[0], pooled_shape[1]), spatial_scale), x, rois)
