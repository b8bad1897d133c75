"""Softmax and normalisation of groups that fit in registers: one pass through memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from weldnn.graph.ops.reduce import Normalize, Softmax
from weldnn.graph.types import require
from weldnn.kernels.common.access import Epilogue, Reader, fetch, finish, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Real, Target, Task, power_of_two
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tiles import Tile, tiled
from weldnn.kernels.reduction.reduce import contiguous_rows, normalizing_factor

_LARGEST_TILE = 1 << 16


@triton.jit
def rowwise(
    schedule: tl.tensor,
    x: tl.tuple,
    out: tl.tuple,
    eps: tl.tuple,
    height: int,
    width: int,
    KIND: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, c, rows, columns = tile(begin(schedule), height, BN, BM, BN)
    columns = c < width
    value = widen(read(x, m, c, rows, columns))
    operands = fetch(out, m, c, rows, columns)
    if KIND == "softmax" or KIND == "log softmax":
        value = tl.where(columns, value, float("-inf"))
        value -= tl.max(value, 1, keep_dims=True)
        powers = tl.exp(value)
        total = tl.sum(powers, 1, keep_dims=True)
        value = powers * (1.0 / total) if KIND == "softmax" else value - tl.log(total)
    else:
        # Distances from the first element are exact for a constant, and small however far the group is from zero.
        value = tl.where(columns, value - widen(read(x, m, m * 0, rows, rows)), 0.0)
        value = tl.where(columns, value - tl.sum(value, 1, keep_dims=True) / width, 0.0)
        if KIND == "standardize":
            value *= normalizing_factor(tl.sum(value * value, 1, keep_dims=True) / width, eps)
    finish(out, (value,), operands, m, c, rows, columns)


@triton.jit
def softmax_mean(
    schedule: tl.tensor,
    x: tl.tuple,
    bins: tl.tuple,
    out: tl.tuple,
    height: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, c, rows, columns = tile(begin(schedule), height, BN, BM, BN)
    columns = c < width
    value = tl.where(columns, widen(read(x, m, c, rows, columns)), float("-inf"))
    powers = tl.exp(value - tl.max(value, 1, keep_dims=True))
    total = tl.sum(powers * read(bins, m, c, rows, columns), 1, keep_dims=True)
    store(out, (total / tl.sum(powers, 1, keep_dims=True),), m, m * 0, rows, rows)


def _tiles(x: Reader, target: Target) -> list[Tile]:
    height, columns = power_of_two(x.frame.height), power_of_two(x.frame.width)
    least = min(power_of_two(contiguous_rows(x)), 8)
    sizes = [_LARGEST_TILE] if target.interpreted else [2048, 1024, 4096, 8192]
    counts = dict.fromkeys(min(max(size // columns, least), height, _LARGEST_TILE // columns) for size in sizes)
    return [Tile(rows, columns, min(max(rows * columns // 512, 1), 16)) for rows in counts]


@dataclass(frozen=True)
class RowwiseMean(Task[Tile]):
    x: Reader
    bins: Reader
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        return _tiles(self.x, target)

    def call(self, config: Tile) -> Call:
        return tiled(softmax_mean, self.out, config, x=self.x, bins=self.bins, width=Aligned(self.x.frame.width))


@dataclass(frozen=True)
class Rowwise(Task[Tile]):
    op: Softmax | Normalize
    x: Reader
    out: Epilogue

    def check_limits(self) -> None:
        require(self.x.frame.width <= _LARGEST_TILE, f"a group of {self.x.frame.width} does not fit in registers")

    def configs(self, target: Target) -> Sequence[Tile]:
        return _tiles(self.x, target)

    def call(self, config: Tile) -> Call:
        if isinstance(self.op, Softmax):
            kind, eps = "log softmax" if self.op.log else "softmax", None
        else:
            kind, eps = "standardize" if self.op.variance else "centre", (Real(self.op.eps), Real(self.op.eps_outside))
        return tiled(rowwise, self.out, config, x=self.x, eps=eps, KIND=kind)
