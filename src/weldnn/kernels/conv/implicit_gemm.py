"""Convolution in one to three dimensions as an implicit matrix product: pixels by filters, over taps and channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import triton
import triton.language as tl

from weldnn.graph.types import Unsupported
from weldnn.graph.window import MOST_MASKED_TAPS
from weldnn.kernels.common.access import Epilogue, fetch, oriented
from weldnn.kernels.common.call import Aligned, Call, Size, Target, Task, cdiv
from weldnn.kernels.common.intrinsics import no_sums, prefetch, program, release, wait
from weldnn.kernels.common.window import check_axes
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.choice import Config, candidates, microseconds, untuned, usual
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import ConvProblem, WgmmaConfig
from weldnn.kernels.conv.sources import accumulate, locate, source_of
from weldnn.kernels.conv.split_k import complete, split_k_of
from weldnn.kernels.conv.wgmma import call as wgmma


@triton.jit
def conv(
    schedule: tl.tensor,
    sources: tl.tuple,
    before: tl.tuple,
    out: tl.tuple,
    pixels: int,
    filters: int,
    width: int,
    groups: int,
    split_k: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    APART: tl.constexpr,
    EARLY: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """`filters` and `width`, which adds the output's padding, count within one group."""
    index = program(schedule)
    across = (width + BN - 1) // BN
    group = index // across % groups
    m = index // (across * groups) * BM + tl.arange(0, BM)
    n = index % across * BN + tl.arange(0, BN)
    down, along = oriented(m, SWAP_AB), oriented(n, not SWAP_AB)
    c, rows, columns = group * width + along, down < pixels, along < width
    # Rows and columns past the edge repeat the last one, so that loads need no mask for them.
    n = group * filters + tl.minimum(n[None, :], filters - 1)
    located: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        prefetch(schedule, sources[i].w, sources[i].kilobytes)
        located = located + (locate(sources[i], tl.minimum(m[:, None], pixels - 1)),)
    wait(schedule)
    cells = (down, rows, fetch(out, down, c, rows, columns)) if EARLY else (down, rows)
    totals: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        if i == 0 or APART:
            total = no_sums(BN if SWAP_AB else BM, BM if SWAP_AB else BN, ELEMENT)
        total = accumulate(total, sources[i], before, located[i], group, n, split_k, BK, SWAP_AB, ELEMENT)
        if i == len(sources) - 1 or APART:
            totals = totals + (total,)
    release(schedule)
    complete(totals, cells, c, columns, out, index, split_k)


@dataclass(frozen=True)
class Convolution(Task[Config]):
    problem: ConvProblem

    @cached_property
    def _extents(self) -> Extents:
        return Extents.of(self.problem)

    @property
    def out(self) -> Epilogue:
        return self.problem.out

    def check_limits(self) -> None:
        for operand in self.problem.operands:
            window = operand.window
            if not window.is_maskable:
                raise Unsupported(f"the sides of a padded window {window.size} add up to over {MOST_MASKED_TAPS}")
            if operand.pixel_pitch is None:
                check_axes(window, operand.x.shape[2:])

    def configs(self, target: Target) -> Sequence[Config]:
        return candidates(self._extents, target)

    def untuned(self, target: Target) -> Config:
        return untuned(self._extents, target)

    def usual(self, target: Target) -> Sequence[Config]:
        return usual(self._extents, target)

    def estimate(self, target: Target) -> float:
        return microseconds(self._extents, self.untuned(target), target)

    def call(self, config: Config) -> Call:
        p = self.problem
        if isinstance(config, WgmmaConfig):
            return wgmma.call(p, self._extents, config)
        if config.box:
            return tma.call(p, config)
        tiles = cdiv(p.pixels, config.rows) * cdiv(p.width, config.columns) * p.groups
        arguments = {
            "split_k": split_k_of(config, tiles, p.element),
            "sources": tuple(source_of(operand, config.depth, in_memory=not p.before) for operand in p.operands),
            "before": p.before,
            "out": p.out,
            "pixels": Aligned(p.pixels) if p.stores_along_pixels else Size(p.pixels),
            "filters": Size(p.filters),
            "width": Aligned(p.width),
            "groups": Size(p.groups) if p.groups > 1 else 1,
            "BM": config.rows,
            "BN": config.columns,
            "BK": config.depth,
            "APART": p.apart,
            "EARLY": config.early,
            "SWAP_AB": config.swap_ab,
            "ELEMENT": p.element,
        }
        return Call(conv, (tiles, config.split_k), arguments, config.warps, config.stages, config.cached)

    @property
    def flops(self) -> int:
        return self.problem.flops
