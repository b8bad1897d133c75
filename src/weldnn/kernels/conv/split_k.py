"""Programs that share one tile's depth, along the grid's second axis. The last to finish adds up their sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import FP32, I32, Element
from weldnn.kernels.common.access import fetch, finish
from weldnn.kernels.common.call import Counters, Scratch, Size
from weldnn.kernels.common.intrinsics import arrives_last
from weldnn.kernels.conv.problem import ConvConfig


class SplitK(NamedTuple):
    sums: Scratch
    counters: Counters
    programs: Size
    together: int
    """How many sums are loaded at a time to be added up."""


def split_k_of(config: ConvConfig, tiles: int, element: Element) -> SplitK | None:
    if config.split_k == 1:
        return None
    area = config.rows * config.columns
    together = min(8, max(2, 128 * config.warps * 32 // area))
    sums = Scratch(FP32 if element.is_float else I32, tiles * config.split_k * area)
    return SplitK(sums, Counters(tiles), Size(config.split_k), together)


@triton.jit
def share(split_k: tl.tuple, steps: int) -> tl.tuple:
    """This program's first step of the loop, and how many it takes."""
    first = tl.program_id(1) * steps // split_k.programs
    return first, ((tl.program_id(1) + 1) * steps // split_k.programs - first).to(tl.int32)


@triton.jit
def _store_partial(split_k: tl.tuple, tile: tl.tensor, total: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Stores this program's sum. Gives whether it was the last, and where the first one's lies."""
    cells = tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    sums = split_k.sums + tile * (split_k.programs * total.numel) + cells
    tl.store(sums + tl.program_id(1) * total.numel, total, rows)
    return arrives_last(split_k.counters + tile, split_k.programs), sums


@triton.jit
def _sum_partials(split_k: tl.tuple, sums: tl.tensor, rows: tl.tensor) -> tl.tensor:
    total = tl.zeros(sums.shape, sums.dtype.element_ty)
    for first in range(0, split_k.programs, split_k.together):
        for i in tl.static_range(split_k.together):
            live = rows & (first + i < split_k.programs)
            total += tl.load(sums + (first + i) * sums.numel, live, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def complete(
    totals: tl.tuple,
    cells: tl.tuple,
    c: tl.tensor,
    columns: tl.tensor,
    out: tl.tuple,
    tile: tl.tensor,
    split_k: tl.tuple,
) -> None:
    """Applies the epilogue. `cells` has the tile's pixels, their mask and, if they were loaded early, its operands."""
    m, rows, last = cells[0], cells[1], True
    if split_k is not None:
        last, sums = _store_partial(split_k, tile, totals[0], rows)
    if last:
        values = totals if split_k is None else (_sum_partials(split_k, sums, rows),)
        finish(out, values, cells[2] if len(cells) > 2 else fetch(out, m, c, rows, columns), m, c, rows, columns)
