"""Convolution through the Tensor Memory Accelerator, TMA (compute capability 9.0 and later).

A tile is a box of pixels. Each tap reads that box shifted, and the engine supplies the padding's zeros. Triton's
blocks have sides that are powers of two, so a box with another side is done in parts that share their filters. Such
tiles can fit a picture, or the number of SMs, where the others leave a third of the work idle.

A box of several axes is always the product's second operand. As the first, Triton would pass it through registers,
which is slower and, in release 3.6, gives results that change from run to run.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import FP32
from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common.access import fetch, oriented
from weldnn.kernels.common.call import Aligned, Call, Size, TensorMap, cdiv
from weldnn.kernels.common.intrinsics import BACKWARDS, dot, no_sums, prefetch, release, wait
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.window import shifts
from weldnn.kernels.conv.problem import ConvConfig, ConvProblem, Operand
from weldnn.kernels.conv.split_k import complete, share, split_k_of

LONGEST_SIDE, _LONGEST_STEP = 256, 8
"""The engine's limits on a box, counting the pixels that it skips."""


class Reach(NamedTuple):
    pad: Size | int
    dilation: Size | int
    taps: int
    step: int = 1


class Part(NamedTuple):
    start: tuple[int, ...]
    box: tuple[int, ...]
    pixels: int


class Tiling(NamedTuple):
    sizes: tuple[Size, ...]
    box: tuple[int, ...]
    parts: tuple[Part, ...]
    tiles: Size
    width: Aligned


class Source(NamedTuple):
    x: tuple[TensorMap, ...]
    """For each part."""
    w: TensorMap
    weights: Tensor
    kilobytes: Size
    axes: tuple[Reach, ...]
    """The batch comes first."""
    channels: Size
    taps: int


@triton.jit
def _accumulate(
    totals: tl.tuple,
    source: tl.tuple,
    corners: tl.tuple,
    n: tl.tensor,
    split_k: tl.tuple,
    BK: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tuple:
    per_tap = (source.channels + BK - 1) // BK
    first, steps = n * 0, source.taps * per_tap
    if split_k is not None:
        first, steps = share(split_k, steps)
    for taken in range(steps):
        step = first + taken
        tap = step // per_tap if source.taps > 1 else step * 0
        channel = (step - tap * per_tap) * BK
        places = shifts(tap, source.axes)
        pixels: tl.tuple = ()
        for j in tl.static_range(len(corners)):
            at: tl.tuple = ()
            for i in tl.static_range(len(places)):
                start = corners[j][i] * source.axes[i].step
                at = at + (start + places[i] * source.axes[i].dilation - source.axes[i].pad,)
            pixels = pixels + (source.x[j].load(at + (channel,)),)
        # Past the last channel the input reads as zeros, so it does no harm that the weights run into the next tap.
        filters = source.w.load([n, tap * source.channels + channel])
        updated: tl.tuple = ()
        for j in tl.static_range(len(corners)):
            if SWAP_AB:
                updated = updated + (dot(filters, pixels[j].reshape(totals[j].shape[1], BK).T, totals[j], ELEMENT),)
            else:
                updated = updated + (dot(pixels[j], filters.T, totals[j], ELEMENT),)
        totals = updated
    return totals


@triton.jit
def _place(part: tl.tuple, origin: tl.tuple, sizes: tl.tuple, SWAP_AB: tl.constexpr) -> tl.tuple:
    """A part's corner, and its pixels with their mask."""
    within = oriented(tl.arange(0, part.pixels), SWAP_AB)
    m, rows, pitch = within * 0, within >= 0, 1
    corner: tl.tuple = ()
    for i in tl.static_range(len(sizes) - 1, -1, -1):
        corner = (origin[i] + part.start[i],) + corner
        at = corner[0] + within % part.box[i]
        m, rows = m + at * pitch, rows & (at < sizes[i])
        within, pitch = within // part.box[i], pitch * sizes[i]
    return corner, m, rows


@triton.jit
def _tile(
    index: tl.tensor,
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    split_k: tl.tuple,
    BN: tl.constexpr,
    BK: tl.constexpr,
    APART: tl.constexpr,
    EARLY: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    index = tl.where((schedule & BACKWARDS) != 0, tiling.tiles - 1 - index, index) & 0x7FFFFFFF
    across = (tiling.width + BN - 1) // BN
    n, rest = index % across * BN, index // across
    c = oriented(n + tl.arange(0, BN), not SWAP_AB)
    columns = c < tiling.width
    origin: tl.tuple = ()
    for i in tl.static_range(len(tiling.box) - 1, -1, -1):
        along = (tiling.sizes[i] + tiling.box[i] - 1) // tiling.box[i]
        origin = ((rest % along if i > 0 else rest) * tiling.box[i],) + origin
        rest = rest // along
    corners: tl.tuple = ()
    cells: tl.tuple = ()
    zeros: tl.tuple = ()
    for j in tl.static_range(len(tiling.parts)):
        placed = _place(tiling.parts[j], origin, tiling.sizes, SWAP_AB)
        corners = corners + (placed[0],)
        if EARLY:
            cells = cells + ((placed[1], placed[2], fetch(out, placed[1], c, placed[2], columns)),)
        else:
            cells = cells + ((placed[1], placed[2]),)
        if SWAP_AB:
            zeros = zeros + (no_sums(BN, tiling.parts[j].pixels, ELEMENT),)
        else:
            zeros = zeros + (no_sums(tiling.parts[j].pixels, BN, ELEMENT),)
    totals = zeros
    results: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        totals = _accumulate(zeros if APART else totals, sources[i], corners, n, split_k, BK, SWAP_AB, ELEMENT)
        if i == len(sources) - 1 or APART:
            results = results + (totals,)
    for j in tl.static_range(len(tiling.parts)):
        values: tl.tuple = ()
        for i in tl.static_range(len(results)):
            values = values + (results[i][j],)
        complete(values, cells[j], c, columns, out, index, split_k)


@triton.jit
def conv_tma(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    split_k: tl.tuple,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PERSISTENT: tl.constexpr,
    APART: tl.constexpr,
    EARLY: tl.constexpr,
    SWAP_AB: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    for i in tl.static_range(len(sources)):
        prefetch(schedule, sources[i].weights, sources[i].kilobytes)
    wait(schedule)
    if PERSISTENT:
        for index in tl.range(tl.program_id(0), tiling.tiles, PERSISTENT, flatten=True):
            _tile(index, schedule, sources, out, tiling, None, BN, BK, APART, EARLY, SWAP_AB, ELEMENT)
    else:
        _tile(tl.program_id(0), schedule, sources, out, tiling, split_k, BN, BK, APART, EARLY, SWAP_AB, ELEMENT)
    release(schedule)


@functools.lru_cache(maxsize=1024)
def parts_of(box: tuple[int, ...]) -> tuple[Part, ...]:
    """A box as ones whose sides are powers of two, largest first."""

    def pieces(side: int) -> list[tuple[int, int]]:
        return [(side & -(2 << bit), 1 << bit) for bit in reversed(range(side.bit_length())) if side >> bit & 1]

    spans = (zip(*sides, strict=True) for sides in itertools.product(*map(pieces, box)))
    return tuple(Part(start, part, math.prod(part)) for start, part in spans)


@functools.lru_cache(maxsize=1024)
def steps_of(window: Window) -> tuple[int, ...]:
    """The strides at which the engine skips pixels. One with no tap or padding between them goes into the pitch."""
    axes = zip(window.strides, window.size, window.pads, strict=True)
    return (1, *(stride if taps > 1 or any(pads) else 1 for stride, taps, pads in axes))


def fits(windows: Iterable[Window], box: tuple[int, ...]) -> bool:
    spans = (map(operator.mul, parts_of(box)[0].box, steps_of(window)) for window in windows)
    return max(map(max, spans)) <= LONGEST_SIDE


def suits(problem: ConvProblem) -> bool:
    def operand_suits(operand: Operand) -> bool:
        layout, vector = operand.x.layout, problem.element.vector
        if operand.channels < 16 or operand.channels % vector or layout.alignment(1) % vector:
            return False
        strided = all(modes[-1].stride > 0 for modes in layout.axes if modes)
        return strided and max(steps_of(operand.window)) <= _LONGEST_STEP

    tensors = [*problem.out.tensors, *(tensor for operand in problem.operands for tensor in (operand.x, operand.w))]
    small = all(tensor.storage.nbytes < 1 << 31 for tensor in tensors)
    plain = problem.groups == 1 and problem.element is not FP32 and not problem.before
    return plain and small and all(map(operand_suits, problem.operands))


def sizes(problem: ConvProblem) -> tuple[int, ...]:
    """What the boxes tile: the output's pictures and spatial axes, or all its pixels in a row."""
    if all(operand.pixel_pitch is not None for operand in problem.operands):
        return (problem.pixels,)
    first = problem.operands[0]
    return (first.x.shape[0], *first.window.output(first.x.shape[2:]))


def geometry(operand: Operand, pixels: int, rank: int) -> tuple[Shape, Shape, Shape]:
    """The input's shape, strides and steps as the engine sees them, for boxes of this rank. Channels are left out."""
    if rank == 1:
        return (pixels,), (operand.pixel_pitch or 0,), (1,)
    x, steps = operand.x, steps_of(operand.window)
    folded = [stride // step for stride, step in zip((1, *operand.window.strides), steps, strict=True)]
    pitches = (x.layout.strides[0], *x.layout.strides[2:])
    strides = [pitch * step or operand.channels for pitch, step in zip(pitches, folded, strict=True)]
    return tuple(map(cdiv, (x.shape[0], *x.shape[2:]), folded)), tuple(strides), steps


def _source(operand: Operand, config: ConvConfig, pixels: int) -> Source:
    x, w, window = operand.x, operand.w, operand.window
    axes, (shape, strides, steps) = [Reach(0, 1, 1)], geometry(operand, pixels, len(config.box))
    if len(config.box) > 1:
        reaches = zip(window.pads, window.dilations, window.size, steps[1:], strict=True)
        axes += [Reach(Size(pads[0]), Size(dilation), taps, step) for pads, dilation, taps, step in reaches]
    steps = (*steps, 1) if max(steps) > 1 else ()
    return Source(
        x=tuple(
            TensorMap(x, (*shape, operand.channels), (*strides, 1), (*part.box, config.depth), steps)
            for part in parts_of(config.box)
        ),
        w=TensorMap(w, (w.shape[0], operand.depth), (operand.depth, 1), (config.columns, config.depth)),
        weights=w,
        kilobytes=Size(operand.kilobytes),
        axes=tuple(axes),
        channels=Aligned(operand.channels),
        taps=window.taps,
    )


def call(problem: ConvProblem, config: ConvConfig) -> Call:
    extents, parts = sizes(problem), parts_of(config.box)
    tiles = math.prod(map(cdiv, extents, config.box)) * cdiv(problem.width, config.columns)
    assert config.split_k == 1 or (len(parts) == 1 and not config.persistent)
    arguments = {
        "split_k": split_k_of(config, tiles, problem.element),
        "sources": tuple(_source(operand, config, problem.pixels) for operand in problem.operands),
        "out": problem.out,
        "tiling": Tiling(tuple(map(Size, extents)), config.box, parts, Size(tiles), Aligned(problem.width)),
        "BN": config.columns,
        "BK": config.depth,
        "PERSISTENT": config.persistent,
        "APART": problem.apart,
        "EARLY": config.early,
        "SWAP_AB": config.swap_ab or len(config.box) > 1,
        "ELEMENT": problem.element,
    }
    return Call(
        conv_tma, (min(config.persistent or tiles, tiles), config.split_k), arguments, config.warps, config.stages
    )
