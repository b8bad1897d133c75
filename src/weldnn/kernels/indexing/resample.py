"""Padding, picking by tables and interpolation: each output position reads a few input positions along each axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import BOOL
from weldnn.graph.types import require
from weldnn.kernels.common.access import Epilogue, filled, store, tile
from weldnn.kernels.common.call import Call, Size, Target, Task
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles
from weldnn.kernels.common.window import shifts


class Axis(NamedTuple):
    """An output position reads the input in the same place, at a shift, by a table, or by a table's weighted taps."""

    output: Size | int
    size: Size
    pitch: Size | int
    shifted: bool = False
    tabled: bool = False
    weighted: bool = False
    shift: Size | int = 0
    positions: Tensor | int = 0
    weights: Tensor | int = 0
    taps: int = 1


@triton.jit
def resample(
    schedule: tl.tensor,
    x: tl.tensor,
    out: tl.tuple,
    axes: tl.tuple,
    height: int,
    width: int,
    FILL: tl.constexpr,
    WEIGHTED: tl.constexpr,
    IS_BOOL: tl.constexpr,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The axes are in the frame's order, so the last is the columns."""
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    coordinates: tl.tuple = (c,)
    rest = m
    for i in tl.static_range(len(axes) - 2, -1, -1):
        coordinates = (rest % axes[i].output,) + coordinates
        rest //= axes[i].output
    total = filled(x, 0, BM, BN)
    for tap in tl.range(TAPS, loop_unroll_factor=min(TAPS, 4)):
        places = shifts(tap, axes)
        offset, inside, weight = m * 0, rows, tl.full((1, 1), 1.0, tl.float32)
        for i in tl.static_range(len(axes)):
            at = coordinates[i]
            if axes[i].tabled:
                entry = at * axes[i].taps + places[i]
                if axes[i].weighted:
                    weight = weight * tl.load(axes[i].weights + entry, at < axes[i].output, 0.0)
                at = tl.load(axes[i].positions + entry, at < axes[i].output, -1).to(m.dtype)
                inside = inside & (at >= 0)
            elif axes[i].shifted:
                at = at - axes[i].shift
                inside = inside & (at >= 0) & (at < axes[i].size)
            elif i == len(axes) - 1:
                inside = inside & (at < axes[i].size)
            offset = offset + at * axes[i].pitch
        value = widen(tl.load(x + offset, inside, 0))
        if WEIGHTED:
            total += value * weight
        else:
            total = tl.where(inside, value, tl.full((1, 1), FILL, total.dtype))
    store(out, (total != 0 if IS_BOOL else total,), m, c, rows, columns)


@dataclass(frozen=True)
class Resample(Task[Tile]):
    x: Tensor
    axes: tuple[Axis, ...]
    fill: float
    out: Epilogue

    def check_limits(self) -> None:
        longest = max((axis.size.value for axis in self.axes if axis.tabled), default=0)
        require(longest <= 1 << 31, f"a table of int32 cannot pick from an axis of {longest}")

    def configs(self, target: Target) -> Sequence[Tile]:
        return tiles(self.out.frame.height, self.out.width, target, 256)

    def call(self, config: Tile) -> Call:
        return tiled(
            resample,
            self.out,
            config,
            x=self.x,
            axes=self.axes,
            FILL=self.fill,
            WEIGHTED=any(axis.weighted for axis in self.axes),
            IS_BOOL=self.x.element is BOOL,
            TAPS=math.prod(axis.taps for axis in self.axes),
        )
