"""Cutting boxes out of maps. A tile's rows are the cells of the boxes, and its columns the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.ops import regions
from weldnn.graph.ops.regions import BAD_EXTENT, BAD_PICTURE, FromBoxes, RoiAlign, RoiPool
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, Frame, Reader, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Fault, Real, Size, Target, Task
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.layout import channels_last
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles

FAR, MOST_SAMPLES = tl.constexpr(regions.FAR), tl.constexpr(regions.MOST_SAMPLES)


class Geometry(NamedTuple):
    pictures: Size
    channels: Aligned
    height: Size
    width: Size
    cells_down: Size
    cells_across: Size
    columns: int
    """Of a box's row."""


@triton.jit
def _bounded(x: tl.tensor, low: float, high: float) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), low), high)


@triton.jit
def _corner(at: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return _bounded(tl.load(at, rows, 0.0), -FAR, FAR)


@triton.jit
def _box(boxes: tl.tensor, fault: tl.tensor, g: tl.tuple, m: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """For each cell: whether it may be read, its picture, and its box's x1, y1, x2, y2."""
    at = boxes + m // (g.cells_down * g.cells_across) * g.columns
    picture = tl.load(at, rows, 0.0)
    good = (picture >= 0) & (picture < g.pictures)
    tl.store(fault + m * 0, 1, rows & ~good)
    at += g.columns - 4
    corners = _corner(at, rows), _corner(at + 1, rows), _corner(at + 2, rows), _corner(at + 3, rows)
    return rows & good, tl.where(good, picture, 0.0).to(m.dtype), corners


@triton.jit
def _pixel(x: tl.tensor, scale: float) -> tl.tensor:
    scaled = _bounded(x * scale, -FAR, FAR)
    return tl.floor(tl.abs(scaled) + 0.5) * tl.where(scaled < 0, -1.0, 1.0)


@triton.jit
def _extent(first: tl.tensor, last: tl.tensor, cell: tl.tensor, cells: int, size: int) -> tl.tuple:
    """A cell's first pixel along one axis, and how many it has."""
    pitch = tl.math.div_rn(tl.maximum(last - first + 1, 1.0), (cell * 0 + cells).to(tl.float32))
    start = _bounded(tl.floor(cell.to(tl.float32) * pitch) + first, 0.0, size * 1.0).to(cell.dtype)
    stop = _bounded(tl.ceil((cell + 1).to(tl.float32) * pitch) + first, 0.0, size * 1.0).to(cell.dtype)
    return start, stop - start


@triton.jit
def roi_pool(
    schedule: tl.tensor,
    x: tl.tuple,
    boxes: tl.tensor,
    out: tl.tuple,
    fault: tl.tensor,
    g: tl.tuple,
    scale: float,
    height: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    live, picture, corners = _box(boxes, fault, g, m, rows)
    i, j = m // g.cells_across % g.cells_down, m % g.cells_across
    left, across = _extent(_pixel(corners[0], scale), _pixel(corners[2], scale), j, g.cells_across, g.width)
    top, down = _extent(_pixel(corners[1], scale), _pixel(corners[3], scale), i, g.cells_down, g.height)
    live &= (down > 0) & (across > 0)
    best = tl.full((BM, BN), float("-inf"), tl.float32)
    most_down, most_across = tl.max(tl.where(live, down, 0)), tl.max(tl.where(live, across, 0))
    for dy in range(most_down):
        for dx in range(most_across):
            inside = live & (down > dy) & (across > dx)
            value = widen(read(x, (picture * g.height + top + dy) * g.width + left + dx, c, inside, c < g.channels))
            best = tl.where(inside, scalar.max(best, value), best)
    store(out, (tl.where(live, best, 0.0),), m, c, rows, columns)


@triton.jit
def _between(first: tl.tensor, last: tl.tensor, cell: tl.tensor, cells: int, size: int) -> tl.tuple:
    """The two pixels that a sample lies between along one axis, and how far it is from the first."""
    gaps = (cell * 0 + cells - 1).to(tl.float32)
    part = tl.where(gaps > 0, tl.math.div_rn(cell.to(tl.float32), gaps), 0.5)
    at = _bounded((first + (last - first) * part) * (size - 1), 0.0, (size - 1) * 1.0)
    near = tl.minimum(at.to(cell.dtype), size - 1)
    return near, tl.minimum(near + 1, size - 1), at - near.to(tl.float32)


@triton.jit
def _blend(x: tl.tuple, line: tl.tensor, sample: tl.tuple, c: tl.tensor, live: tl.tensor, channels: int) -> tl.tensor:
    near = widen(read(x, line + sample[0], c, live, c < channels))
    return near + (widen(read(x, line + sample[1], c, live, c < channels)) - near) * sample[2]


@triton.jit
def crop_and_resize(
    schedule: tl.tensor,
    x: tl.tuple,
    boxes: tl.tensor,
    out: tl.tuple,
    fault: tl.tensor,
    g: tl.tuple,
    height: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    live, picture, corners = _box(boxes, fault, g, m, rows)
    across = _between(corners[0], corners[2], m % g.cells_across, g.cells_across, g.width)
    above, below, part = _between(corners[1], corners[3], m // g.cells_across % g.cells_down, g.cells_down, g.height)
    upper = _blend(x, (picture * g.height + above) * g.width, across, c, live, g.channels)
    lower = _blend(x, (picture * g.height + below) * g.width, across, c, live, g.channels)
    store(out, (upper + (lower - upper) * part,), m, c, rows, columns)


@triton.jit
def _grid(first: tl.tensor, last: tl.tensor, cell: tl.tensor, cells: int, a: tl.tuple) -> tl.tuple:
    """Along one axis: where a cell starts, its length, and how many samples it has."""
    start = first * a.scale - a.shift
    pitch = tl.math.div_rn(tl.maximum(last * a.scale - a.shift - start, a.least), (cell * 0 + cells).to(tl.float32))
    count = tl.where(a.samples > 0, a.samples * 1.0, _bounded(tl.ceil(pitch), 0.0, MOST_SAMPLES + 1.0))
    return start + cell.to(tl.float32) * pitch, pitch, count


@triton.jit
def _taps(grid: tl.tuple, sample: int, size: int, like: tl.tensor) -> tl.tuple:
    """The two pixels that a sample lies between along one axis, and their weights."""
    start, pitch, count = grid
    at = start + tl.math.div_rn((sample + 0.5) * pitch, tl.maximum(count, 1.0))
    within = tl.where((at >= -1) & (at <= size), 1.0, 0.0)
    at = _bounded(at, 0.0, (size - 1) * 1.0)
    near = tl.minimum(at.to(like.dtype), size - 1)
    part = at - near.to(tl.float32)
    return near, tl.minimum(near + 1, size - 1), (1 - part) * within, part * within


@triton.jit
def roi_align(
    schedule: tl.tensor,
    x: tl.tuple,
    boxes: tl.tensor,
    out: tl.tuple,
    fault: tl.tensor,
    too_large: tl.tensor,
    g: tl.tuple,
    a: tl.tuple,
    height: int,
    width: int,
    LARGEST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    live, picture, corners = _box(boxes, fault, g, m, rows)
    across = _grid(corners[0], corners[2], m % g.cells_across, g.cells_across, a)
    down = _grid(corners[1], corners[3], m // g.cells_across % g.cells_down, g.cells_down, a)
    fits = tl.maximum(down[2], across[2]) <= MOST_SAMPLES
    tl.store(too_large + m * 0, 1, live & ~fits)
    live &= fits & (down[2] > 0) & (across[2] > 0)
    total = tl.full((BM, BN), float("-inf") if LARGEST else 0.0, tl.float32)
    most_down = tl.max(tl.where(live, down[2], 0.0).to(tl.int32))
    most_across = tl.max(tl.where(live, across[2], 0.0).to(tl.int32))
    for dy in range(most_down):
        lines = _taps(down, dy, g.height, m)
        for dx in range(most_across):
            places, used = _taps(across, dx, g.width, m), live & (down[2] > dy) & (across[2] > dx)
            for i in tl.static_range(2):
                for j in tl.static_range(2):
                    pixel = (picture * g.height + lines[i]) * g.width + places[j]
                    tap = widen(read(x, pixel, c, used, c < g.channels)) * (lines[2 + i] * places[2 + j])
                    if LARGEST:
                        total = tl.where(used, scalar.max(total, tap), total)
                    else:
                        total += tap
    if not LARGEST:
        total *= 1 / (down[2] * across[2])
    store(out, (tl.where(live, total, 0.0),), m, c, rows, columns)


class Alignment(NamedTuple):
    scale: Real
    shift: Real
    least: Real
    """Of a box's sides."""
    samples: Size


@dataclass(frozen=True)
class RoiCrop(Task[Tile]):
    tunable: ClassVar[bool] = False
    op: FromBoxes
    x: Tensor
    boxes: Tensor
    """Dense, in float32."""
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        return tiles(self.out.frame.height, self.out.width, target, 256)[:1]

    def call(self, config: Tile) -> Call:
        pictures, channels, *plane = self.x.shape
        sizes = map(Size, (*plane, *self.op.size))
        arguments = {
            "x": Reader(self.x, Frame.of(self.x.shape, channels_last(4))),
            "boxes": self.boxes,
            "fault": Fault(BAD_PICTURE),
            "g": Geometry._make([Size(pictures), Aligned(channels), *sizes, self.op.columns]),
        }
        if isinstance(self.op, RoiPool):
            return tiled(roi_pool, self.out, config, scale=Real(self.op.scale), **arguments)
        if isinstance(op := self.op, RoiAlign):
            a = Alignment(Real(op.scale), Real(0.5 * op.centred), Real(-3e38 if op.centred else 1.0), Size(op.samples))
            return tiled(roi_align, self.out, config, a=a, too_large=Fault(BAD_EXTENT), LARGEST=op.largest, **arguments)
        return tiled(crop_and_resize, self.out, config, **arguments)
