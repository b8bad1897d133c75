"""Softmax and normalisation of groups that fit in registers: one pass through memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from weldnn.graph.ops.reduce import Normalize, Softmax
from weldnn.graph.types import require
from weldnn.kernels.common.access import Epilogue, Reader, fetch, finish, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Real, Target, Task, power_of_two
from weldnn.kernels.common.intrinsics import begin, spend_registers, widen
from weldnn.kernels.common.tiles import Tile, tiled
from weldnn.kernels.reduction.reduce import contiguous_rows, normalizing_factor

_LARGEST_TILE = 1 << 16


@triton.jit
def _centred(value: tl.tensor, x: tl.tuple, m: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    """Exact for a constant group, and accurate however far a group is from zero.

    Float32 has the digits to spare for a sum of halves. Anything else is first measured from its first element.
    """
    if x[1].dtype.element_ty.primitive_bitwidth > 16 or value.shape[1] > 8192:
        value = tl.where(columns, value - widen(read(x, m, m * 0, rows, rows)), 0.0)
    mean = tl.math.div_rn(tl.sum(value, 1, keep_dims=True), tl.full((1, 1), width, tl.float32))
    return tl.where(columns, value - mean, 0.0)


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
        value = _centred(value, x, m, rows, columns, width)
        if KIND == "standardize":
            value *= normalizing_factor(tl.sum(value * value, 1, keep_dims=True) / width, eps)
    finish(out, (value,), operands, m, c, rows, columns)


@triton.jit
def row_statistic(
    schedule: tl.tensor,
    x: tl.tuple,
    bins: tl.tuple,
    out: tl.tuple,
    eps: tl.tuple,
    height: int,
    width: int,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The mean of the bins under a row's softmax, or without bins its normalising factor."""
    m, c, rows, columns = tile(begin(schedule), height, BN, BM, BN)
    columns = c < width
    value = widen(read(x, m, c, rows, columns))
    if bins is not None:
        spend_registers()
        value = tl.where(columns, value, float("-inf"))
        powers = tl.exp(value - tl.max(value, 1, keep_dims=True))
        total = tl.sum(powers * read(bins, m, c, rows, columns), 1, keep_dims=True)
        result = total / tl.sum(powers, 1, keep_dims=True)
    else:
        value = _centred(value, x, m, rows, columns, width)
        variance = tl.sum(value * value, 1, keep_dims=True) / width
        result = tl.where(variance == 0, 0.0, normalizing_factor(variance, eps))
    store(out, (result,), m, m * 0, rows, rows)


def _tiles(x: Reader, target: Target) -> list[Tile]:
    height, columns = power_of_two(x.frame.height), power_of_two(x.frame.width)
    least = min(power_of_two(contiguous_rows(x)), 8)
    sizes = [_LARGEST_TILE] if target.interpreted else [2048, 1024, 4096, 8192]
    counts = dict.fromkeys(min(max(size // columns, least), height, _LARGEST_TILE // columns) for size in sizes)
    tiles = [Tile(rows, columns, min(max(rows * columns // 512, 1), 16)) for rows in counts]
    # One warp needs no shared memory to add up a row.
    return [*tiles, Tile(1, columns, 1)] if columns == 1024 and least == 1 and not target.interpreted else tiles


def _eps(op: Normalize) -> tuple[Real, Real]:
    return Real(op.eps), Real(op.eps_outside)


@dataclass(frozen=True)
class RowStatistic(Task[Tile]):
    x: Reader
    of: Reader | Normalize
    """The bins of a softmax's mean, or the normalisation whose factor is wanted."""
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        return _tiles(self.x, target)

    def call(self, config: Tile) -> Call:
        bins, eps = (self.of, None) if isinstance(self.of, Reader) else (None, _eps(self.of))
        return tiled(row_statistic, self.out, config, x=self.x, bins=bins, eps=eps, width=Aligned(self.x.frame.width))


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
            kind, eps = "standardize" if self.op.variance else "centre", _eps(self.op)
        return tiled(rowwise, self.out, config, x=self.x, eps=eps, KIND=kind)
