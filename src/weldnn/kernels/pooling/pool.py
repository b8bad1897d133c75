"""Max pooling, with or without indices, and average pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from weldnn.graph.ops.pool import AveragePool, MaxPool, lowest
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, filled, store, tile
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, Task
from weldnn.kernels.common.intrinsics import load_numbers, program, spend_registers, wait, widen
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles
from weldnn.kernels.common.window import check_axes, origins, shifts, window_axes

_FEW_TAPS = tl.constexpr(9)


@triton.jit
def pool(
    schedule: tl.tensor,
    x: tl.tensor,
    out: tl.tuple,
    axes: tl.tuple,
    ends: tl.tuple,
    picture: int,
    channels: int,
    readable: int,
    plane: int,
    height: int,
    width: int,
    zero: float,
    KIND: tl.constexpr,
    LOWEST: tl.constexpr,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """KIND is "max", "plane" or "flat" (max with those indices), "mean" or "padded mean", which stops at `ends`."""
    m, c, rows, columns = tile(program(schedule), height, width, BM, BN)
    n, starts = origins(m, axes)
    start = x + n * picture + c
    MEAN: tl.constexpr = KIND == "mean" or KIND == "padded mean"
    result = tl.zeros((BM, BN), tl.float32) if MEAN else filled(x, LOWEST, BM, BN)
    where = tl.full((BM, BN), -1, m.dtype)
    count = m * 0
    if TAPS > _FEW_TAPS:
        spend_registers()
    wait(schedule)
    for tap in tl.range(TAPS, loop_unroll_factor=TAPS if TAPS <= 27 else 4):
        places = shifts(tap, axes)
        inside, counted, offset, position = rows, rows, m * 0, m * 0
        for i in tl.static_range(len(axes)):
            at = starts[i] + places[i] * axes[i].dilation
            inside &= at.to(tl.uint32) < axes[i].size
            counted &= at < ends[i]
            offset += at * axes[i].pitch
            position = position * axes[i].size + at
        live = inside & (c < readable)
        value = load_numbers(start + offset, live, zero) if MEAN else widen(tl.load(start + offset, live, 0.0))
        if KIND == "max":
            result = scalar.max(result, tl.where(inside, value, result))
        elif KIND == "plane" or KIND == "flat":
            wins = inside & ((where < 0) | ((result == result) & ~(value <= result)))
            result, where = tl.where(wins, value, result), tl.where(wins, position, where)
        else:
            result += value
            count += (counted if KIND == "padded mean" else inside).to(m.dtype)
    if KIND == "max":
        store(out, (result,), m, c, rows, columns)
    elif KIND == "plane":
        store(out, (result, where.to(tl.int64)), m, c, rows, columns)
    elif KIND == "flat":
        flat = tl.where(where < 0, -1, (n * channels + c).to(tl.int64) * plane + where)
        store(out, (result, flat), m, c, rows, columns)
    else:
        store(out, (result / count.to(tl.float32),), m, c, rows, columns)


@dataclass(frozen=True)
class Pooling(Task[Tile]):
    op: MaxPool | AveragePool
    x: Tensor
    out: Epilogue
    zero: int = 0
    """Of an 8-bit input that is averaged."""

    def check_limits(self) -> None:
        check_axes(self.op.window, self.x.shape[2:])

    def _tiles(self, height: int, target: Target) -> list[Tile]:
        """A wide window is bound by what one thread must do, so there the smallest comes first."""
        found = tiles(height, self.out.width, target, 64)
        return sorted(found, key=lambda t: t.rows * t.columns) if self.op.window.taps > _FEW_TAPS.value else found

    def configs(self, target: Target) -> Sequence[Tile]:
        return self._tiles(self.out.frame.height, target)

    def usual(self, target: Target) -> Sequence[Tile]:
        return [self._tiles(height, target)[0] for height in (1 << 6, 1 << 20)]

    def call(self, config: Tile) -> Call:
        op, x = self.op, self.x
        if isinstance(op, MaxPool):
            kind, start = op.indices or "max", -float("inf") if x.element.is_float else lowest(x.element.dtype)
        else:
            kind, start = "padded mean" if op.count_padding else "mean", 0.0
        return tiled(
            pool,
            self.out,
            config,
            x=x,
            axes=window_axes(op.window, x.shape[2:], x.layout.strides[2:]),
            ends=tuple(Size(n + pads[1]) for n, pads in zip(x.shape[2:], op.window.pads, strict=True)),
            picture=Aligned(x.layout.strides[0]),
            channels=Size(x.shape[1]),
            readable=Aligned(x.width),
            plane=Size(math.prod(x.shape[2:])),
            zero=Real(self.zero) if self.zero else 0.0,
            KIND=kind,
            LOWEST=start,
            TAPS=op.window.taps,
        )
