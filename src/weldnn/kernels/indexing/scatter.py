"""Writing along one axis at positions that a tensor holds.

The positions come sorted, and each element of the result looks its own updates up. So nothing is written twice, and
updates that meet are combined in their own order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import triton
import triton.language as tl

from weldnn.graph.elements import BOOL
from weldnn.graph.ops.index import BAD_INDEX, SortedScatter
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, Reader, read, store, tile
from weldnn.kernels.common.call import Call, Fault, Size, Target, Task
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles


@triton.jit
def _count_below(
    indices: tl.tuple, bound: tl.tensor, line: tl.tensor, c: tl.tensor, live: tl.tensor, picks: int, steps: int
) -> tl.tensor:
    """How many of a line's indices are less than `bound`, found one bit at a time."""
    count = tl.zeros(live.shape, line.dtype)
    for step in range(steps):
        trial = count + (tl.full((1, 1), 1, line.dtype) << (steps - 1 - step))
        exists = live & (trial <= picks)
        count = tl.where(exists & (read(indices, line + trial - 1, c, exists, exists) < bound), trial, count)
    return count


@triton.jit
def _combined(value: tl.tensor, update: tl.tensor, COMBINE: tl.constexpr) -> tl.tensor:
    if COMBINE == "add":
        return value + update
    elif COMBINE == "mul":
        return value * update
    elif COMBINE == "max":
        return scalar.max(value, update)
    else:
        return scalar.min(value, update)


@triton.jit
def scatter(
    schedule: tl.tensor,
    x: tl.tuple,
    indices: tl.tuple,
    sources: tl.tuple,
    updates: tl.tuple,
    out: tl.tuple,
    fault: tl.tensor,
    size: int,
    picks: int,
    steps: int,
    height: int,
    width: int,
    COMBINE: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    IS_BOOL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Rows count through the axis fastest. It has `size` elements in x and `picks`, of `steps` bits, in the others."""
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    if WHOLE_ROWS:  # One search serves a row.
        live, column = rows, tl.zeros((1, 1), tl.int32)
    else:
        live, column = rows & columns, c
    place, line = m % size, m // size * picks
    least, most = read(indices, line, column, live, live), read(indices, line + picks - 1, column, live, live)
    tl.store(fault + least * 0, 1, live & ((least < 0) | (most >= size)))

    value = widen(read(x, m, c, rows, columns))
    end = _count_below(indices, place + 1, line, column, live, picks, steps)
    if COMBINE is None:
        hit = live & (end > 0)
        hit &= read(indices, line + end - 1, column, hit, hit) == place
        source = read(sources, line + end - 1, column, hit, hit).to(m.dtype)
        value = tl.where(hit, widen(read(updates, line + source, c, hit, columns)), value)
    else:
        start = _count_below(indices, place, line, column, live, picks, steps)
        for turn in range(tl.max(end - start)):
            hit = start + turn < end
            source = read(sources, line + start + turn, column, hit, hit).to(m.dtype)
            update = widen(read(updates, line + source, c, hit, columns))
            value = tl.where(hit, _combined(value, update, COMBINE).to(value.dtype), value)
    store(out, (value != 0 if IS_BOOL else value,), m, c, rows, columns)


@dataclass(frozen=True)
class Scattering(Task[Tile]):
    tunable: ClassVar[bool] = False
    op: SortedScatter
    x: Tensor
    indices: Tensor
    sources: Tensor
    updates: Tensor
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        return tiles(self.out.frame.height, self.out.width, target)[:1]

    def call(self, config: Tile) -> Call:
        frame, picks, combine = self.out.frame, self.updates.shape[self.op.axis], self.op.combine
        given = replace(frame, shape=self.updates.shape)
        if self.x.element is BOOL:  # As bytes, a sum of many would wrap round to false.
            combine = {"add": "max"}.get(combine, combine)
        return tiled(
            scatter,
            self.out,
            config,
            x=Reader(self.x, frame),
            indices=Reader(self.indices, given),
            sources=Reader(self.sources, given),
            updates=Reader(self.updates, given),
            fault=Fault(BAD_INDEX),
            size=Size(frame.shape[self.op.axis]),
            picks=Size(picks),
            steps=Size(picks.bit_length()),
            COMBINE=combine or None,
            WHOLE_ROWS=all(self.indices.shape[axis] == 1 for axis in frame.columns),
            IS_BOOL=self.x.element is BOOL,
        )
