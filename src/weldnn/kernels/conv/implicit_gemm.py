"""Convolution in one to three dimensions as an implicit matrix product: pixels by filters, over taps and channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.types import Unsupported
from weldnn.graph.window import MOST_MASKED_TAPS
from weldnn.kernels.common.access import fetch, finish
from weldnn.kernels.common.call import Aligned, Call, Size, Target, Task, cdiv
from weldnn.kernels.common.intrinsics import dot, prefetch, program, release, wait
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.window import Axis, check_axes, origins, shifts, window_axes
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.problem import ConvConfig, ConvProblem, Operand
from weldnn.kernels.conv.search import Extents, candidates, untuned, usual
from weldnn.kernels.conv.split_k import share, split_k_of, store_partial, sum_partials


class Source(NamedTuple):
    """An `Operand` as the kernel takes it."""

    x: Tensor
    w: Tensor
    kilobytes: Size
    """Of the weights."""
    picture: Size
    """The stride between pictures; with no axes, between pixels."""
    axes: tuple[Axis, ...]
    channels: Size
    taps: int
    padded: bool
    whole: bool
    """Whether each step of the loop lies within one tap."""
    ragged: bool
    """Whether the loop's last step runs past the depth."""


@triton.jit
def _locate(source: tl.tuple, m: tl.tensor) -> tl.tuple:
    """Where each pixel's window starts, and a bit for each tap of each axis that lies in the padding."""
    picture, starts = origins(m, source.axes)
    start = picture * source.picture
    outside = tl.zeros(m.shape, tl.int32)
    for i in tl.static_range(len(starts)):
        start += starts[i] * source.axes[i].pitch
        if source.padded:
            for tap in tl.static_range(source.axes[i].taps - 1, -1, -1):
                at = (starts[i] + tap * source.axes[i].dilation).to(tl.uint32)
                outside = (outside << 1) | (at >= source.axes[i].size).to(tl.int32)
    return start, outside


@triton.jit
def _tap(source: tl.tuple, tap: tl.tensor) -> tl.tuple:
    """A tap's offset from its window's start, and its bits among those of `_locate`."""
    places = shifts(tap, source.axes)
    offset = tap * 0
    bits = tap * 0
    for i in tl.static_range(len(places)):
        offset += places[i] * (source.axes[i].dilation * source.axes[i].pitch)
        if source.padded:
            bits = (bits << source.axes[i].taps) | (1 << places[i])
    return offset, bits


@triton.jit
def _accumulate(
    total: tl.tensor,
    source: tl.tuple,
    located: tl.tuple,
    group: tl.tensor,
    n: tl.tensor,
    split_k: tl.tuple,
    BK: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    depth = source.taps * source.channels
    steps = (depth + BK - 1) // BK
    first = group * 0
    if split_k is not None:
        skipped, steps = share(split_k, steps)
        first += skipped
    pixels = source.x + group * source.channels + located[0]
    filters = source.w + n * depth
    for j in range(steps):
        step = first + j
        k = step * BK + tl.arange(0, BK)
        if source.taps == 1:
            offset, bits = k[None, :], -1
        elif source.whole:
            per_tap = source.channels // BK
            offset, bits = _tap(source, step // per_tap)
            offset += (step % per_tap * BK + tl.arange(0, BK))[None, :]
        else:
            offset, bits = _tap(source, k[None, :] // source.channels)
            offset += k[None, :] % source.channels
        if source.padded and source.ragged:
            a = tl.load(pixels + offset, ((located[1] & bits) == 0) & (k[None, :] < depth), 0.0)
        elif source.padded:
            a = tl.load(pixels + offset, (located[1] & bits) == 0, 0.0)
        elif source.ragged:
            a = tl.load(pixels + offset, k[None, :] < depth, 0.0)
        else:
            a = tl.load(pixels + offset)
        if source.ragged:
            b = tl.load(filters + k[:, None], k[:, None] < depth, 0.0)
        else:
            b = tl.load(filters + k[:, None])
        total = dot(b.T, a.T, total, ELEMENT) if SWAP_AB else dot(a, b, total, ELEMENT)
    return total


@triton.jit
def conv(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    pixels: int,
    filters: int,
    width: int,
    groups: int,
    split_k: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    EARLY: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """`filters` and `width`, which adds the output's padding, count within one group."""
    index = program(schedule)
    across = (width + BN - 1) // BN
    group = index // across % groups
    m = (index // (across * groups) * BM + tl.arange(0, BM))[:, None]
    n = (index % across * BN + tl.arange(0, BN))[None, :]
    c, rows, columns = group * width + n, m < pixels, n < width
    # Rows and columns past the edge repeat the last one, so that loads need no mask for them.
    n = group * filters + tl.minimum(n, filters - 1)
    located: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        prefetch(schedule, sources[i].w, sources[i].kilobytes)
        located = located + (_locate(sources[i], tl.minimum(m, pixels - 1)),)
    wait(schedule)
    if EARLY:
        operands = fetch(out, m, c, rows, columns)
    total = tl.zeros((BN, BM) if SWAP_AB else (BM, BN), tl.float32)
    for i in tl.static_range(len(sources)):
        total = _accumulate(total, sources[i], located[i], group, n, split_k, BK, SWAP_AB, ELEMENT)
    release(schedule)
    if SWAP_AB:
        total = total.T

    last = True
    if split_k is not None:
        last, sums = store_partial(split_k, index, total, rows)
    if last:
        if split_k is not None:
            total = sum_partials(split_k, sums, rows)
        if EARLY:
            finish(out, (total,), operands, m, c, rows, columns)
        else:
            finish(out, (total,), fetch(out, m, c, rows, columns), m, c, rows, columns)


def _source(operand: Operand, config: ConvConfig) -> Source:
    x, flat = operand.x, operand.pixel_pitch
    return Source(
        x=x,
        w=operand.w,
        kilobytes=Size(operand.kilobytes),
        picture=Aligned(x.layout.strides[0] if flat is None else flat),
        axes=window_axes(operand.window, x.shape[2:], x.layout.strides[2:], False) if flat is None else (),
        channels=Aligned(operand.channels),
        taps=operand.window.taps,
        padded=any(map(any, operand.window.pads)),
        whole=operand.window.taps == 1 or operand.channels % config.depth == 0,
        ragged=operand.depth % config.depth != 0,
    )


@dataclass(frozen=True)
class Convolution(Task[ConvConfig]):
    problem: ConvProblem

    def check_limits(self) -> None:
        for operand in self.problem.operands:
            window = operand.window
            if not window.is_maskable:
                raise Unsupported(f"the sides of a padded window {window.size} add up to over {MOST_MASKED_TAPS}")
            if operand.pixel_pitch is None:
                check_axes(window, operand.x.shape[2:])

    def configs(self, target: Target) -> Sequence[ConvConfig]:
        return candidates(Extents.of(self.problem), target)

    def untuned(self, target: Target) -> ConvConfig:
        return untuned(Extents.of(self.problem), target)

    def usual(self, target: Target) -> Sequence[ConvConfig]:
        return usual(Extents.of(self.problem), target)

    def call(self, config: ConvConfig) -> Call:
        p = self.problem
        if config.box:
            return tma.call(p, config)
        tiles = cdiv(p.pixels, config.rows) * cdiv(p.width, config.columns) * p.groups
        arguments = {
            "split_k": split_k_of(config, tiles),
            "sources": tuple(_source(operand, config) for operand in p.operands),
            "out": p.out,
            "pixels": Aligned(p.pixels) if p.stores_along_pixels else Size(p.pixels),
            "filters": Size(p.filters),
            "width": Aligned(p.width),
            "groups": Size(p.groups) if p.groups > 1 else 1,
            "BM": config.rows,
            "BN": config.columns,
            "BK": config.depth,
            "EARLY": config.early,
            "SWAP_AB": config.swap_ab,
            "ELEMENT": p.element,
        }
        return Call(conv, (tiles, config.split_k), arguments, config.warps, config.stages, config.cached)

    @property
    def flops(self) -> int:
        return self.problem.flops
