"""Max unpooling.

Where windows do not overlap and each index lies in its own window, as after pooling, each window is written in one
pass. Any other indices take three more: a plain scatter would race where they are equal, and the last must win.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import triton
import triton.language as tl

from weldnn.graph.ops.pool import BAD_UNPOOL_INDEX, MaxUnpool
from weldnn.graph.types import Shape, require
from weldnn.kernels.common.access import Epilogue, Frame, Reader, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Fault, Size, Target, Task, Written, cdiv
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.layout import channels_last
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiles
from weldnn.kernels.common.window import origins, shifts, window_axes

_MOST_TAPS = 27
"""Unpooling by windows repeats its epilogue for each tap."""


@triton.jit
def unpool_windows(
    schedule: tl.tensor,
    x: tl.tuple,
    indices: tl.tuple,
    out: tl.tuple,
    strays: tl.tensor,
    axes: tl.tuple,
    channels: int,
    plane: int,
    height: int,
    width: int,
    FLAT: tl.constexpr,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The tile is of the pooled tensor. `strays`, if given, gets for each program whether an index was elsewhere."""
    index = begin(schedule)
    m, c, rows, columns = tile(index, height, width, BM, BN)
    n, starts = origins(m, axes)
    value = widen(read(x, m, c, rows, c < channels))
    where = read(indices, m, c, rows, c < channels)
    if FLAT:
        where -= (n * channels + c).to(tl.int64) * plane
    found = ~(rows & (c < channels))
    for tap in tl.static_range(TAPS):
        places = shifts(tap, axes)
        position, inside = m * 0, rows
        for i in tl.static_range(len(axes)):
            position = position * axes[i].size + starts[i] + places[i]
            inside &= starts[i] + places[i] < axes[i].size
        here = inside & (where == position)
        found |= here
        store(out, (tl.where(here, value, 0),), n * plane + position, c, inside, columns)
    if strays is not None:
        tl.store(strays + index, tl.max((~found).to(tl.int32)))


@triton.jit
def any_set(schedule: tl.tensor, flags: tl.tensor, result: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    begin(schedule)
    seen = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        seen |= tl.load(flags + at, at < count, 0)
    tl.store(result, tl.max(seen))


@triton.jit
def unpool_anywhere(
    schedule: tl.tensor,
    x: tl.tuple,
    indices: tl.tuple,
    out: tl.tuple,
    winners: tl.tensor,
    needed: tl.tensor,
    fault: tl.tensor,
    channels: int,
    pooled: int,
    plane: int,
    total: int,
    height: int,
    width: int,
    STAGE: tl.constexpr,
    FLAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """`winners` is a dense tensor of the output's shape: for each element, the last value that lands on it, or -1."""
    first = begin(schedule)
    count = (height + BM - 1) // BM * ((width + BN - 1) // BN)
    if needed is not None:
        count *= tl.load(needed)
    for index in range(first, count, tl.num_programs(0)):
        m, c, rows, columns = tile(index + first * 0, height, width, BM, BN)
        live = rows & (c < channels)
        if STAGE == "scatter":
            where = read(indices, m, c, rows, c < channels).to(tl.int64)
            own = m // pooled * channels + c
            good = (where >= 0) & (where < (total if FLAT else plane))
            target = where if FLAT else own.to(tl.int64) * plane + where
            source = (own * pooled + m % pooled).to(winners.dtype.element_ty)
            tl.atomic_max(winners + target, source, live & good, sem="relaxed")
            tl.store(fault + where * 0, 1, live & ~good)
        else:
            at = winners + (m // plane * channels + c) * plane + m % plane
            if STAGE == "clear":
                tl.store(at, -1, live)
            else:
                source = tl.load(at, live, -1)
                own = source // pooled
                value = read(x, own // channels * pooled + source % pooled, own % channels, source >= 0, source >= 0)
                store(out, (widen(value),), m, c, rows, columns)


@dataclass(frozen=True)
class _Unpooling(Task[Tile]):
    op: MaxUnpool
    x: Tensor
    indices: Tensor
    out: Epilogue

    @property
    def frame(self) -> Frame:
        return Frame.of(self.x.shape, channels_last(len(self.x.shape)))

    def _arguments(self, config: Tile) -> dict[str, object]:
        return {
            "x": Reader(self.x, self.frame),
            "indices": Reader(self.indices, self.frame),
            "out": self.out,
            "channels": Aligned(self.x.shape[1]),
            "plane": Size(math.prod(self.out.frame.shape[2:])),
            "width": Aligned(self.out.width),
            "FLAT": self.op.flat,
            "BM": config.rows,
            "BN": config.columns,
        }


def windows_tile(op: MaxUnpool, pooled: Shape) -> bool:
    """Whether every output element lies in exactly one window, and the windows are small."""
    w = op.window
    covered = all(n * k >= size for n, k, size in zip(pooled[2:], w.size, op.spatial or (), strict=True))
    return covered and w.size == w.strides == w.spans and not any(map(any, w.pads)) and w.taps <= _MOST_TAPS


@dataclass(frozen=True)
class UnpoolWindows(_Unpooling):
    strays: Tensor | None = None

    def check_limits(self) -> None:
        require(windows_tile(self.op, self.x.shape), f"windows of {self.op.window.size} do not tile the output")

    def configs(self, target: Target) -> Sequence[Tile]:
        found = sorted(tiles(self.frame.height, self.out.width, target, 64), key=lambda t: t.rows * t.columns != 1024)
        return found[:1]

    def programs(self, config: Tile) -> int:
        return cdiv(self.frame.height, config.rows) * cdiv(self.out.width, config.columns)

    def call(self, config: Tile) -> Call:
        spatial, window = self.out.frame.shape[2:], self.op.window
        overhang = tuple(n * k - size for n, k, size in zip(self.x.shape[2:], window.size, spatial, strict=True))
        arguments = self._arguments(config) | {
            "strays": self.strays and Written(self.strays),
            "axes": window_axes(replace(window, overhang=overhang), spatial, (0,) * len(spatial)),
            "height": Size(self.frame.height),
            "TAPS": self.op.window.taps,
        }
        return Call(unpool_windows, (self.programs(config),), arguments, config.warps)


@dataclass(frozen=True)
class AnySet(Task[tuple[()]]):
    tunable: ClassVar[bool] = False
    flags: Tensor
    result: Tensor

    def call(self, config: tuple[()]) -> Call:
        arguments = {"flags": self.flags, "result": Written(self.result), "count": Aligned(self.flags.shape[0])}
        return Call(any_set, (1,), arguments | {"BLOCK": 16384}, 32)


@dataclass(frozen=True)
class UnpoolAnywhere(_Unpooling):
    tunable: ClassVar[bool] = False
    stage: Literal["clear", "scatter", "gather"]
    winners: Tensor
    needed: Tensor | None
    """If given and 0, there is nothing to do."""

    def configs(self, target: Target) -> Sequence[Tile]:
        return tiles(self.out.frame.height, self.out.width, target, 32)[:1]

    def call(self, config: Tile) -> Call:
        height = self.frame.height if self.stage == "scatter" else self.out.frame.height
        arguments = self._arguments(config) | {
            "winners": self.winners if self.stage == "gather" else Written(self.winners),
            "needed": self.needed,
            "fault": Fault(BAD_UNPOOL_INDEX) if self.stage == "scatter" else None,
            "pooled": Size(math.prod(self.x.shape[2:])),
            "total": Size(math.prod(self.out.frame.shape)),
            "height": Size(height),
            "STAGE": self.stage,
        }
        if self.stage != "gather":
            arguments |= {"x": None, "out": None}
        programs = cdiv(height, config.rows) * cdiv(self.out.width, config.columns)
        return Call(unpool_anywhere, (min(programs, 512),), arguments, config.warps)
