"""A configuration's tiles, and what it takes of shared memory and registers.

A tile is a box of pixels. With a *halo*, the box is loaded once with the pixels round it, and each tap starts its
product at another row. Along the inner axis that leaves rows which belong to no result. At a stride, the taps that lie
a stride apart share a box.
"""

import functools
import itertools
import math
from typing import NamedTuple

from weldnn.graph.elements import Element
from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common.call import cdiv
from weldnn.kernels.conv.problem import WgmmaConfig
from weldnn.kernels.conv.wgmma.kernel import PRODUCERS


class Memory(NamedTuple):
    """Bytes of shared memory. It holds the pixels' stages, the filters', the parts of split sums, and the barriers."""

    box: int
    pitch: int
    """Between the pixels' stages."""
    filters: int
    """In a stage."""
    parts: int
    barriers: int
    size: int


def order_of(rank: int) -> tuple[int, ...]:
    """The axes of a box, from the outermost. That is the last but one, so that its halo lies between no results."""
    return (rank - 2, *range(rank - 2), rank - 1) if rank > 1 else (0,)


@functools.lru_cache(maxsize=1024)
def sharing(window: Window, rank: int, halo: int) -> Shape:
    """Along each axis of a box, how many taps share it."""
    counts = [1] * rank
    for axis in range(max(rank - 2, 1), rank - 2 + halo):
        size, stride = window.size[axis - 1], window.strides[axis - 1]
        if size % stride == 0 and 1 in (stride, window.dilations[axis - 1]):
            counts[axis] = size // stride
    return tuple(counts)


@functools.lru_cache(maxsize=1024)
def margins(window: Window, rank: int, halo: int) -> Shape:
    dilations = (1, *window.dilations)
    return tuple((taps - 1) * dilations[axis] for axis, taps in enumerate(sharing(window, rank, halo)))


def held(window: Window, box: Shape, halo: int) -> Shape:
    """A box with its halo."""
    return tuple([n + margin for n, margin in zip(box, margins(window, len(box), halo), strict=True)])


@functools.lru_cache(maxsize=4096)
def shared_taps(window: Window, box: Shape, halo: int) -> tuple[tuple[int, int], ...]:
    """Those that share a box: how far each lies from the first among the weights' taps, and among the box's rows."""
    sides, order, taps = held(window, box, halo), order_of(len(box)), []
    for places in itertools.product(*map(range, sharing(window, len(box), halo))):
        tap = row = 0
        for axis, place in enumerate(places[1:], 1):
            tap += place * window.strides[axis - 1] * math.prod(window.size[axis:])
            row += place * window.dilations[axis - 1] * math.prod(sides[i] for i in order[order.index(axis) + 1 :])
        taps.append((tap, row))
    return tuple(taps)


@functools.lru_cache(maxsize=4096)
def memory_of(window: Window, config: WgmmaConfig, element: Element, values: int) -> Memory:
    """The rows past a box are read too, and give no result. Barriers come in pairs, of 16 bytes."""
    depth = config.depth * element.size
    box, filters = math.prod(held(window, config.box, config.halo)) * depth, config.columns * depth
    pitch = cdiv(box, 1024) * 1024
    parts = config.stages * pitch + config.filter_stages * filters
    owned = cdiv(4 * config.groups, config.split_k) * (config.split_k > 1)
    last_row = config.rows + shared_taps(window, config.box, config.halo)[-1][1]
    end = parts + owned * config.split_k * 64 * config.blocks * config.columns * values
    end = max(end, (config.stages - 1) * pitch + last_row * depth)
    pairs = config.stages + (1 if config.resident else config.filter_stages) + 4 * config.groups + config.teams
    return Memory(box, pitch, filters, parts, end, end + 16 * pairs)


def registers_of(config: WgmmaConfig, values: int) -> tuple[int, int]:
    """Those that a thread starts with, and those that one which computes then trades up to, or 0."""
    groups = config.groups * config.teams
    even = min(512 // (config.together * (groups + 1)), 255) & -8
    traded = min((even * (groups + 1) - PRODUCERS.value) // groups, 255) & -8
    return even, traded * (even < traded and even < config.blocks * (config.columns // 2 * values + 32) + 56)


def ahead(config: WgmmaConfig, values: int, by_column: int, residuals: tuple[int, ...], run: int) -> int:
    """For how many runs the registers hold the epilogue's operands: those by column, and residuals of these sizes."""
    spare = max(registers_of(config, values)) - config.blocks * (config.columns // 2 * values + 2 * run + 8) - 32
    each = run * (by_column + config.blocks * sum(residuals) / 2)
    return max(1, min(config.columns // (4 * run), int(spare / max(each, 1))))


def tiles_of(sizes: Shape, width: int, config: WgmmaConfig) -> int:
    """A pair counts as one."""
    return cdiv(math.prod(map(cdiv, sizes, config.box)), 1 + config.paired) * cdiv(width, config.columns)
