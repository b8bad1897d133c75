"""A depthwise convolution and the 1x1 convolution after it; with the 1x1 before it too, an inverted residual.

A program takes its pixels through the wide channels a block at a time, and stores none of those. It works the expansion
out again for each tap, which pays where the windows overlap little.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.types import Shape
from weldnn.kernels.common.access import store
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, cdiv
from weldnn.kernels.common.intrinsics import begin, decode, dot, load_numbers, no_sums, release
from weldnn.kernels.common.tensor import traffic_of
from weldnn.kernels.common.window import origins, shifts, window_axes
from weldnn.kernels.conv.costs import COSTS
from weldnn.kernels.conv.dense import (
    Columns,
    Filters,
    FusedConfig,
    Layers,
    all_columns,
    columns_of,
    filters_of,
    handed_on,
    load_filters,
    side,
)
from weldnn.kernels.conv.depthwise import Depthwise
from weldnn.kernels.conv.problem import ConvProblem


class Expansion(NamedTuple):
    filters: Filters
    columns: Columns


@triton.jit
def separable(
    schedule: tl.tensor,
    x: tl.tensor,
    picture: int,
    axes: tl.tuple,
    expansion: tl.tuple,
    expanded: tl.tuple,
    w: tl.tensor,
    tap_pitch: int,
    readable: int,
    zero: float,
    columns: tl.tuple,
    filtered: tl.tuple,
    projection: tl.tuple,
    results: tl.tuple,
    out: tl.tuple,
    pixels: int,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """`expanded`, `filtered` and `out` are the three layers' epilogues. `w` is float32, (taps, channels)."""
    m = (begin(schedule) * BM + tl.arange(0, BM))[:, None]
    rows = m < pixels
    n, starts = origins(m, axes)
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        places, inside, at = shifts(tap, axes), rows, x + n * picture
        for i in tl.static_range(len(axes)):
            position = starts[i] + places[i] * axes[i].dilation
            inside, at = inside & (position.to(tl.uint32) < axes[i].size), at + position * axes[i].pitch
        if expansion is None:
            taps = taps + ((inside, at),)
        else:
            k = tl.arange(0, expansion.filters.depth)[None, :]
            taps = taps + ((inside, tl.load(at + k, inside & (k < expansion.filters.channels), 0.0)),)

    total, across = no_sums(BM, results.block, ELEMENT), tl.arange(0, results.block)[None, :]
    for block in range((columns.number + columns.block - 1) // columns.block):
        c = block * columns.block + tl.arange(0, columns.block)[None, :]
        sums = tl.zeros((BM, columns.block), tl.float32)
        if expansion is not None:
            filters = load_filters(expansion.filters, 0, c)
        for tap in tl.static_range(TAPS):
            if expansion is None:
                value = load_numbers(taps[tap][1] + c, taps[tap][0] & (c < readable), zero)
            else:
                wide = dot(taps[tap][1], filters, no_sums(BM, columns.block, ELEMENT), ELEMENT)
                value = decode(handed_on(expanded, (wide,), m, c, rows, rows, expansion.columns), zero)
                value = tl.where(taps[tap][0], value, 0.0)
            sums += value * tl.load(w + tap * tap_pitch + c, c < readable, 0.0)
        tile = handed_on(filtered, (sums,), m, c, rows, rows, columns)
        total = dot(tile, load_filters(projection, block * columns.block, across), total, ELEMENT)
    release(schedule)
    store(out, (total,), m, across, rows, across < results.width)


@dataclass(frozen=True)
class Separable(Layers):
    expansion: ConvProblem | None
    depthwise: Depthwise
    projection: ConvProblem

    @cached_property
    def _sides(self) -> tuple[int, int]:
        """The expansion's depth and the projection's columns."""
        element = self.projection.element
        depth = side(self.expansion.operands[0].channels, element) if self.expansion else 0
        return depth, side(self.projection.width, element)

    def traffic(self, config: FusedConfig) -> float:
        return self._bytes

    @cached_property
    def _bytes(self) -> int:
        return traffic_of((self.expansion or self.depthwise, self.projection.out))

    def together(self, config: FusedConfig, target: Target) -> int:
        (depth, last), size, threads = self._sides, self.projection.element.size, 32 * config.warps
        held = self.depthwise.window.taps * depth * size
        registers = 64 + config.rows * (last + 3 * config.columns) / threads
        shared = config.rows * (held + config.columns * size) + config.stages * config.columns * (depth + last) * size
        return int(min(target.shared_memory / shared, 65536 / (registers * threads))) if registers < 256 else 0

    def tiles(self, target: Target) -> Iterator[FusedConfig]:
        element, channels = self.projection.element, self.depthwise.out.frame.width
        for (rows, warps), columns in itertools.product(
            ((16, 4), (32, 4), (64, 4), (128, 4), (128, 8)), (16, 32, 64, 128)
        ):
            config = FusedConfig(rows, columns, warps, 2)
            wasted = cdiv(channels, columns) * columns > 1.35 * channels and columns > element.least_depth
            if columns >= element.least_depth and rows * columns >= 256 * warps and not wasted:
                yield config

    def grid(self, config: FusedConfig) -> Shape:
        return (cdiv(self.projection.pixels, config.rows),)

    def times(self, config: FusedConfig) -> tuple[Sequence[float], float]:
        (depth, last), taps = self._sides, self.depthwise.window.taps
        blocks = cdiv(self.depthwise.out.frame.width, config.columns)
        cells = config.rows * blocks * config.columns
        busy = cells * taps / 1e3 * (COSTS.separable_expanded_tap if depth else COSTS.separable_tap)
        busy += cells * (taps * depth + last) / 1e6 * COSTS.separable_products
        waiting = blocks * COSTS.separable_block
        return [busy * (1 + COSTS.separable_few_rows * (config.rows < 64))], COSTS.separable_wave + waiting

    def call(self, config: FusedConfig) -> Call:
        first, middle, last = self.expansion, self.depthwise, self.projection
        x, channels = first.operands[0].x if first else middle.x, middle.out.frame.width
        columns = columns_of(channels, channels, config.columns)
        arguments = {
            "x": x,
            "picture": Aligned(x.layout.strides[0]),
            "axes": window_axes(middle.window, x.shape[2:], x.layout.strides[2:]),
            "expansion": first and Expansion(filters_of(first.operands[0], self._sides[0]), columns),
            "expanded": first and first.out,
            "w": middle.w,
            "tap_pitch": Aligned(middle.w.width),
            "readable": Aligned(min(middle.x.width, middle.w.width)),
            "zero": Real(middle.zero) if middle.zero else 0.0,
            "columns": columns,
            "filtered": middle.out,
            "projection": filters_of(last.operands[0], config.columns),
            "results": all_columns(last),
            "out": last.out,
            "pixels": Size(last.pixels),
            "TAPS": middle.window.taps,
            "BM": config.rows,
            "ELEMENT": last.element,
        }
        return Call(separable, self.grid(config), arguments, config.warps, config.stages)

    @property
    def flops(self) -> int:
        return self.depthwise.flops + self.projection.flops + (self.expansion.flops if self.expansion else 0)
