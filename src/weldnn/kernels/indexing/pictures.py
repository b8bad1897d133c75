"""Resizing pictures of any sizes, which a table describes. A program takes some pixels of one picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.ops import preprocessing
from weldnn.graph.ops.preprocessing import ReadPictures
from weldnn.kernels.common.access import Epilogue, store
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, Task, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor

PLANES, SHIFT, SIZE = map(tl.constexpr, (preprocessing.PLANES, preprocessing.SHIFT, preprocessing.SIZE))
COLOURS, SPANS, COLUMNS = map(tl.constexpr, (preprocessing.COLOURS, preprocessing.SPANS, preprocessing.COLUMNS))
UNIT, WEIGHT, HALF = map(tl.constexpr, (1 / preprocessing.ONE, preprocessing.WEIGHT, preprocessing.HALF))


@triton.jit
def _axis(
    row: tl.tensor, position: tl.tensor, AXIS: tl.constexpr, ANTIALIAS: tl.constexpr, CUBIC: tl.constexpr
) -> tl.tuple:
    """Whether the picture covers each position, its size, and the filter: first tap, distance to it, slope, taps."""
    size, start = tl.load(row + SIZE + AXIS).to(tl.int32), tl.load(row + SPANS + 2 * AXIS).to(tl.int32)
    length = tl.load(row + SPANS + 2 * AXIS + 1).to(tl.int32)
    at = position.to(tl.int32) - start
    scale = tl.math.div_rn(size.to(tl.float32), tl.maximum(length, 1).to(tl.float32))
    unit = tl.maximum(scale * ANTIALIAS, 1.0)
    reach = unit * 2 if CUBIC else unit
    centre = (at.to(tl.float32) + 0.5) * scale - 0.5
    first = tl.floor(centre - reach) + 1
    taps = tl.ceil(2 * reach).to(tl.int32)
    return (at >= 0) & (at < length), size, first.to(tl.int32), first - centre, 1 / unit, taps


@triton.jit
def _tap(axis: tl.tuple, tap: tl.tensor, CUBIC: tl.constexpr) -> tl.tuple:
    """A pixel along the axis, and its weight, which is 0 outside the picture."""
    covered, size, first, distance, slope, _ = axis
    at, d = first + tap, tl.abs(distance + tap) * slope
    if CUBIC:
        left = tl.maximum(2 - d, 0.0)
        weight = tl.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (1 - d) * left * left * 0.5)
    else:
        weight = tl.maximum(1 - d, 0.0)
    return at, tl.where(covered & (at >= 0) & (at < size), weight, 0.0)


@triton.jit
def _plane(row: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    at = row + PLANES + 3 * INDEX
    return tl.load(at).to(tl.pointer_type(tl.uint8)), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def _read(plane: tl.tuple, y: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.load(plane[0] + y * plane[1] + x * plane[2], weight != 0, 0).to(tl.float32) * weight


@triton.jit
def _byte(total: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(total / tl.maximum(weights, 1e-20) + HALF), 0.0), 255.0)


@triton.jit
def _fixed_taps(row: tl.tensor, position: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The two pixels round each position, and the second's weight."""
    size, at = tl.load(row + SIZE + AXIS), position - tl.load(row + SPANS + 2 * AXIS)
    length = tl.maximum(tl.load(row + SPANS + 2 * AXIS + 1), 1)
    centre = tl.math.div_rn(((2 * at + 1) * size - length).to(tl.float32), (2 * length).to(tl.float32))
    first = tl.floor(centre)
    weight = ((centre - first) * WEIGHT + 8388608.0).to(tl.int32) - 8388608  # Adding 2²³ rounds ties to even.
    before = first.to(tl.int32)
    return tl.maximum(before, 0), tl.minimum(before + 1, size.to(tl.int32) - 1), weight


@triton.jit
def _line(plane: tl.tuple, y: tl.tensor, x: tl.tuple, shift: tl.tensor, covered: tl.tensor) -> tl.tensor:
    line = plane[0] + (y >> shift) * plane[1]
    left = tl.load(line + (x[0] >> shift) * plane[2], covered, 0).to(tl.int32)
    right = tl.load(line + (x[1] >> shift) * plane[2], covered, 0).to(tl.int32)
    return (left * (WEIGHT - x[2]) + right * x[2]) >> 4


@triton.jit
def _read_fixed(plane: tl.tuple, y: tl.tuple, x: tl.tuple, shift: tl.tensor, covered: tl.tensor) -> tl.tensor:
    upper, lower = _line(plane, y[0], x, shift, covered), _line(plane, y[1], x, shift, covered)
    return (((upper * (WEIGHT - y[2]) >> 16) + (lower * y[2] >> 16) + 2) >> 2).to(tl.float32)


@triton.jit
def read_pictures(
    schedule: tl.tensor,
    table: tl.tensor,
    out: tl.tuple,
    pixels: int,
    across: int,
    width: int,
    fill: float,
    ANTIALIAS: tl.constexpr,
    CUBIC: tl.constexpr,
    ROUNDED: tl.constexpr,
    FIXED_POINT: tl.constexpr,
    BGR: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    index, blocks = begin(schedule), (pixels + BM - 1) // BM
    row, p = table + index // blocks * COLUMNS, (index % blocks * BM + tl.arange(0, BM))[:, None]
    down, along = _axis(row, p // across, 0, ANTIALIAS, CUBIC), _axis(row, p % across, 1, ANTIALIAS, CUBIC)
    first, second, third, shift = _plane(row, 0), _plane(row, 1), _plane(row, 2), tl.load(row + SHIFT).to(tl.int32)
    if FIXED_POINT:
        ys, xs = _fixed_taps(row, p // across, 0), _fixed_taps(row, p % across, 1)
        covered, total = down[0] & along[0], tl.full((BM, 1), 1.0, tl.float32)
        a = _read_fixed(first, ys, xs, 0, covered)
        b, c = _read_fixed(second, ys, xs, shift, covered), _read_fixed(third, ys, xs, shift, covered)
    else:
        a, b = tl.zeros((BM, 1), tl.float32), tl.zeros((BM, 1), tl.float32)
        c, total = tl.zeros((BM, 1), tl.float32), tl.zeros((BM, 1), tl.float32)
        for i in range(down[5]):
            y, y_weight = _tap(down, i, CUBIC)
            first_sum, second_sum, third_sum, weights = a * 0, a * 0, a * 0, a * 0
            for j in range(along[5]):
                x, x_weight = _tap(along, j, CUBIC)
                weight = tl.where(y_weight != 0, x_weight, 0.0)
                first_sum += _read(first, y, x, weight)
                second_sum += _read(second, y >> shift, x >> shift, weight)
                third_sum += _read(third, y >> shift, x >> shift, weight)
                weights += weight
            if ROUNDED:
                first_sum, second_sum = _byte(first_sum, weights), _byte(second_sum, weights)
                third_sum, weights = _byte(third_sum, weights), weights * 0 + 1
            a, b, c = a + first_sum * y_weight, b + second_sum * y_weight, c + third_sum * y_weight
            total += weights * y_weight
        if ROUNDED:
            a, b, c, total = _byte(a, total), _byte(b, total), _byte(c, total), total * 0 + 1
    channel = tl.arange(0, BN)[None, :]
    colour = row + COLOURS + 4 * tl.where(channel < 3, 2 - channel if BGR else channel, 0)
    share = tl.math.div_rn(tl.full((BM, 1), UNIT, tl.float32), tl.maximum(total, 1e-20))
    value = tl.load(colour + 3).to(tl.float32) * UNIT + a * share * tl.load(colour).to(tl.float32)
    value += b * share * tl.load(colour + 1).to(tl.float32) + c * share * tl.load(colour + 2).to(tl.float32)
    value = tl.where(down[0] & along[0], tl.minimum(tl.maximum(value, 0.0), 255.0), fill)
    store(out, (value,), index // blocks * pixels + p, channel, p < pixels, channel < width)


class Block(NamedTuple):
    pixels: int
    warps: int


@dataclass(frozen=True)
class PictureReading(Task[Block]):
    tunable: ClassVar[bool] = False
    op: ReadPictures
    table: Tensor
    """Dense."""
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(power_of_two(self.op.size[0] * self.op.size[1]) if target.interpreted else 256, 4)]

    def call(self, config: Block) -> Call:
        pixels = self.op.size[0] * self.op.size[1]
        arguments = {
            "table": self.table,
            "out": self.out,
            "pixels": Size(pixels),
            "across": Size(self.op.size[1]),
            "width": Aligned(self.out.width),
            "fill": Real(self.op.fill),
            "ANTIALIAS": float(self.op.antialias),
            "CUBIC": self.op.cubic,
            "ROUNDED": self.op.rounded,
            "FIXED_POINT": self.op.in_fixed_point,
            "BGR": self.op.bgr,
            "BM": config.pixels,
            "BN": power_of_two(self.out.width),
        }
        return Call(read_pictures, (self.table.shape[0] * cdiv(pixels, config.pixels),), arguments, config.warps)
