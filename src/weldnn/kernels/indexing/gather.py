"""Reading along one axis at positions that a tensor holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import triton
import triton.language as tl

from weldnn.graph.elements import BOOL
from weldnn.graph.ops.index import BAD_INDEX
from weldnn.kernels.common.access import Epilogue, Reader, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Fault, Size, Target, Task
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles


@triton.jit
def gather(
    schedule: tl.tensor,
    x: tl.tuple,
    indices: tl.tuple,
    out: tl.tuple,
    fault: tl.tensor,
    size: int,
    picks: int,
    inner: int,
    height: int,
    width: int,
    WHOLE_ROWS: tl.constexpr,
    IS_BOOL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The axis has `size` elements in x and `picks` in the result.

    Rows `inner` apart are neighbours along it; without `inner`, it is the columns.
    """
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    if WHOLE_ROWS:  # One index serves a row, which can then be loaded in wide pieces.
        live = rows
        index = read(indices, m, tl.zeros((1, 1), tl.int32), rows, rows)
    else:
        live = rows & columns
        index = read(indices, m, c, rows, columns)
    at = index.to(tl.int64)
    if index.dtype.is_int_signed():
        at = tl.where(at < 0, at + size, at)
    good = (at >= 0) & (at < size)
    tl.store(fault + at * 0, 1, live & ~good)
    at = at.to(m.dtype)
    if inner is None:
        value = read(x, m, at, live & good, columns)
    else:
        value = read(x, (m // inner // picks * size + at) * inner + m % inner, c, live & good, columns)
    store(out, (value != 0 if IS_BOOL else widen(value),), m, c, rows, columns)


@dataclass(frozen=True)
class Gathering(Task[Tile]):
    tunable: ClassVar[bool] = False
    axis: int
    x: Tensor
    indices: Tensor
    out: Epilogue
    reason: str = BAD_INDEX

    def configs(self, target: Target) -> Sequence[Tile]:
        return tiles(self.out.frame.height, self.out.width, target)[:1]

    def call(self, config: Tile) -> Call:
        frame, size = self.out.frame, self.x.shape[self.axis]
        source = replace(frame, shape=(*frame.shape[: self.axis], size, *frame.shape[self.axis + 1 :]))
        inner = None
        if self.axis in frame.rows:
            inner = Size(math.prod(frame.shape[axis] for axis in frame.rows[frame.rows.index(self.axis) + 1 :]))
        return tiled(
            gather,
            self.out,
            config,
            x=Reader(self.x, source),
            indices=Reader(self.indices, frame),
            fault=Fault(self.reason),
            size=Aligned(size) if inner is None else Size(size),
            picks=Size(frame.shape[self.axis]),
            inner=inner,
            WHOLE_ROWS=self.indices.shape[frame.columns[0]] == 1,
            IS_BOOL=self.x.element is BOOL,
        )
