"""TopK as a merge sort that drops whatever falls behind the k-th place.

One launch sorts short runs of each row, and each further one merges groups of runs. Both work out every element's
place by counting those ahead of it, so no program waits for another and equal values keep their order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import I32, I64, Element
from weldnn.kernels.common.access import Epilogue, Reader, read, store
from weldnn.kernels.common.call import Call, Size, Target, Task, Written, cdiv
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tensor import Tensor

RUN = 128
"""The most elements that are sorted by comparing all pairs."""
GROUP = 16
"""How many runs one merge joins."""


@dataclass(frozen=True)
class Runs:
    """Sorted runs between launches: (rows, runs, places) of keys, and of the positions that they came from."""

    keys: Tensor
    positions: Tensor
    span: int
    """How many of a row's elements each run has the best of."""


class _RunsArgument(NamedTuple):
    keys: Tensor | Written
    positions: Tensor | Written
    per_row: Size
    places: Size


def _argument(runs: Runs | Epilogue, written: bool) -> _RunsArgument | None:
    if isinstance(runs, Epilogue):
        return None
    keys, positions = (Written(tensor) if written else tensor for tensor in (runs.keys, runs.positions))
    return _RunsArgument(keys, positions, *map(Size, runs.keys.shape[1:]))


def key_element(element: Element) -> Element:
    return I64 if element.size == 8 or element.dtype == "uint32" else I32


@triton.jit
def _key(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """A signed integer that is greater for a value that comes earlier. Both zeros have one key, and so have all NaN."""
    if x.dtype.is_floating():
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        key = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, 0 - size, size))
    elif x.dtype == tl.uint64:
        key = x.to(tl.int64, bitcast=True) ^ tl.full((1, 1), -(2**63), tl.int64)
    elif x.dtype == tl.int64 or x.dtype == tl.uint32:
        key = x.to(tl.int64)
    else:
        key = x.to(tl.int32)
    if not LARGEST:
        key = key ^ -1
    return key


@triton.jit
def _keep(
    runs: tl.tuple, m: tl.tensor, run: tl.tensor, place: tl.tensor, key: tl.tensor, source: tl.tensor, live: tl.tensor
) -> None:
    at = (m * runs.per_row + run) * runs.places + place
    tl.store(runs.keys + at, key, live & (place < runs.places))
    tl.store(runs.positions + at, source, live & (place < runs.places))


@triton.jit
def sort_runs(
    schedule: tl.tensor,
    x: tl.tuple,
    target: tl.tuple,
    out: tl.tuple,
    height: int,
    length: int,
    k: int,
    LARGEST: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row of the tile is one run. The results go to `target`, or to `out` if a row is a single run."""
    index = (begin(schedule) * BLOCK + tl.arange(0, BLOCK))[:, None]
    count = (length + SPAN - 1) // SPAN
    m, run, lane = index // count, index % count, tl.arange(0, SPAN)[None, :]
    c = run * SPAN + lane
    rows, columns = m < height, c < length
    value = widen(read(x, m, c, rows, columns))
    key = _key(value, LARGEST)
    mine, other = key[:, :, None], key[:, None, :]
    ahead = (other > mine) | ((other == mine) & (lane[:, None, :] < lane[:, :, None]))
    place = tl.sum((ahead & columns[:, None, :]).to(tl.int32), 2).to(m.dtype)
    if out is None:
        _keep(target, m, run, place, key, c, rows & columns)
    else:
        store(out, (value, c.to(tl.int64)), m, place, rows, columns & (place < k))


@triton.jit
def merge_runs(
    schedule: tl.tensor,
    x: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    out: tl.tuple,
    height: int,
    length: int,
    k: int,
    span: int,
    steps: int,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row of the tile is one element, and each column bisects one run of that element's group."""
    index = (begin(schedule) * BLOCK + tl.arange(0, BLOCK))[:, None]
    slot, run, m = (
        index % source.places,
        index // source.places % source.per_row,
        index // source.places // source.per_row,
    )
    live = (m < height) & (slot < length - run * span)
    key, c = tl.load(source.keys + index, live, 0), tl.load(source.positions + index, live, 0).to(m.dtype)
    other = run // GROUP * GROUP + tl.arange(0, GROUP)[None, :]
    searched = live & (other < source.per_row) & (other != run)
    filled = tl.where(searched, tl.minimum(source.places, length - other * span), 0)
    start = (m * source.per_row + other) * source.places
    ahead, step = filled * 0, (steps * 0 + 1) << (steps - 1)
    for _ in range(steps):
        inside = ahead + step <= filled
        rival = tl.load(source.keys + start + ahead + step - 1, inside, 0)
        ahead = tl.where(inside & ((rival > key) | ((rival == key) & (other < run))), ahead + step, ahead)
        step = step >> 1
    place = slot + tl.sum(ahead, 1)[:, None]
    if out is None:
        _keep(target, m, run // GROUP, place, key, c, live)
    else:
        chosen = live & (place < k)
        store(out, (widen(read(x, m, c, chosen, chosen)), c.to(tl.int64)), m, place, chosen, chosen)


class Block(NamedTuple):
    rows: int


@dataclass(frozen=True)
class _Ranking(Task[Block]):
    tunable: ClassVar[bool] = False
    x: Reader
    k: int
    result: Runs | Epilogue

    def _arguments(self, config: Block) -> dict[str, object]:
        return {
            "x": self.x,
            "target": _argument(self.result, written=True),
            "out": self.result if isinstance(self.result, Epilogue) else None,
            "height": Size(self.x.frame.height),
            "length": Size(self.x.frame.width),
            "k": Size(self.k),
            "BLOCK": config.rows,
        }


@dataclass(frozen=True)
class SortRuns(_Ranking):
    span: int
    largest: bool

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(32 if target.interpreted else max(1, 4096 // self.span**2))]

    def call(self, config: Block) -> Call:
        runs = self.x.frame.height * cdiv(self.x.frame.width, self.span)
        arguments = self._arguments(config) | {"LARGEST": self.largest, "SPAN": self.span}
        return Call(sort_runs, (cdiv(runs, config.rows),), arguments, 8 if self.span == RUN else 4)


@dataclass(frozen=True)
class MergeRuns(_Ranking):
    source: Runs

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(4096 if target.interpreted else 32)]

    def call(self, config: Block) -> Call:
        rows, runs, places = self.source.keys.shape
        arguments = self._arguments(config) | {
            "source": _argument(self.source, written=False),
            "span": Size(self.source.span),
            "steps": Size(places.bit_length()),
            "GROUP": GROUP,
        }
        if isinstance(self.result, Runs):
            arguments["x"] = None
        return Call(merge_runs, (cdiv(rows * runs * places, config.rows),), arguments)
