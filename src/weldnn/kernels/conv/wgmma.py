"""Convolution with specialised warps, for compute capability 9.0.

One thread has TMA bring pixels into a ring of stages, and another filters. That one waits for no other launch, and if all
the filters fit it brings them once. Teams of warpgroups take the program's tiles in turn, so one stores while the next
multiplies. Their results go from registers to memory, with no barrier.

A tile is a box of pixels. With a *halo*, the box is loaded once with the pixels round it, and each tap starts its product at
another row. Along the inner axis that leaves rows which belong to no result.
"""

import functools
import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon

from weldnn.graph.elements import Element
from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common import hopper
from weldnn.kernels.common.access import fetch, finish
from weldnn.kernels.common.call import Aligned, Call, Size, TensorMap, cdiv
from weldnn.kernels.common.intrinsics import BACKWARDS, prefetch, release, start, wait
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.window import shifts
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.problem import ConvProblem, Operand, WgmmaConfig

_PRODUCERS = tl.constexpr(40)
"""The registers that a thread keeps if it only starts copies."""


class Reach(NamedTuple):
    pad: Size | int
    dilation: Size | int
    taps: int
    """Those that each take a box of their own."""
    step: int
    pitch: int
    """Among the weights' taps."""


class Source(NamedTuple):
    x: TensorMap
    w: TensorMap
    weights: Tensor
    kilobytes: Size
    axes: tuple[Reach, ...]
    channels: Size
    boxes: int
    """For each block of channels."""


class Side(NamedTuple):
    """An axis of the output."""

    size: Size
    pitch: Size | int
    """In pixels."""
    box: int
    held: int
    """With the halo."""


class Ring(NamedTuple):
    start: int
    stages: int
    pitch: int
    size: int
    """The bytes that a stage waits for."""
    barriers: int
    """Each stage has one for being full, and one for being free."""


class Memory(NamedTuple):
    """Where things lie in shared memory."""

    pixels: Ring
    filters: Ring
    parts: int
    """Of split sums."""
    merged: int
    turns: int
    size: int


class Tiling(NamedTuple):
    sides: tuple[Side, ...]
    tiles: Size
    """A pair counts as one."""
    width: Aligned
    taps: tuple[int, ...]
    """Those that share a box."""
    offsets: tuple[tuple[int, int], ...]
    """For each, the bytes from a stage's start to its pixels, and to its filters if they stay."""
    blocks: int
    columns: int
    depth: int
    size: int
    """Of an element."""
    run: int
    """The neighbouring filters that a thread holds."""
    ahead: int
    """For how many runs the epilogue's operands are in flight."""
    groups: int
    teams: int
    constant: bool
    """Whether the weights are, and so need no wait."""
    resident: bool
    pair: int
    split_k: int


@triton.jit
def _next(ring: tl.tuple, stage: tl.tensor, phase: tl.tensor) -> tl.tuple:
    wraps = stage == ring.stages - 1
    return tl.where(wraps, 0, stage + 1), tl.where(wraps, phase ^ 1, phase)


@triton.jit
def _share(source: tl.tuple, tiling: tl.tuple) -> tl.tuple:
    """This program's first step, and the one after its last."""
    steps = (source.boxes * ((source.channels + tiling.depth - 1) // tiling.depth) + tl.program_id(0) * 0).to(tl.int32)
    part = tl.program_id(1) & 7 if tiling.split_k > 1 else steps * 0
    return part * steps // tiling.split_k, (part + 1) * steps // tiling.split_k


@triton.jit
def _step(source: tl.tuple, tiling: tl.tuple, step: tl.tensor) -> tl.tuple:
    """Its box's place in the window, and its first channel."""
    per_box = (source.channels + tiling.depth - 1) // tiling.depth
    box = (step & 0x7FFFFFFF) // per_box if source.boxes > 1 else step * 0
    return shifts(box, source.axes), (step - box * per_box) * tiling.depth


@triton.jit
def _locate(schedule: tl.tensor, tiling: tl.tuple, index: tl.tensor) -> tl.tuple:
    """A tile's corner, and its first filter."""
    index = tl.where((schedule & BACKWARDS) != 0, tiling.tiles - 1 - index, index) & 0x7FFFFFFF
    across = (tiling.width + tiling.columns - 1) // tiling.columns
    rest = index // across * tiling.pair + tl.program_id(0) % tiling.pair
    corner: tl.tuple = ()
    for i in tl.static_range(len(tiling.sides) - 1, -1, -1):
        along = (tiling.sides[i].size + tiling.sides[i].box - 1) // tiling.sides[i].box
        corner = ((rest % along if i > 0 else rest) * tiling.sides[i].box,) + corner
        rest = rest // along
    return corner, index % across * tiling.columns


@triton.jit
def _bring_pixels(
    schedule: tl.tensor, sources: tl.tuple, tiling: tl.tuple, ring: tl.tuple, memory: tl.tensor, mine: tl.tuple
) -> None:
    stage, phase = memory * 0, memory * 0 + 1
    for index in range(mine[0], tiling.tiles, mine[1]):
        corner = _locate(schedule, tiling, index)[0]
        for i in tl.static_range(len(sources)):
            share = _share(sources[i], tiling)
            for step in range(share[0], share[1]):
                places, channel = _step(sources[i], tiling, step)
                at: tl.tuple = ()
                for j in tl.static_range(len(places)):
                    first = corner[j] * sources[i].axes[j].step - sources[i].axes[j].pad
                    at = at + (first + places[j] * sources[i].axes[j].dilation,)
                full = memory + ring.barriers + 16 * stage
                hopper.wait_for(full + 8, phase)
                hopper.expect(full, ring.size)
                if index == mine[0] and step == share[0]:
                    wait(schedule)
                hopper.copy(memory + ring.start + stage * ring.pitch, sources[i].x, at + (channel,), full, 1)
                stage, phase = _next(ring, stage, phase)
    release(schedule)


@triton.jit
def _bring_filters(
    schedule: tl.tensor, sources: tl.tuple, tiling: tl.tuple, ring: tl.tuple, memory: tl.tensor, mine: tl.tuple
) -> None:
    """A pair of programs each bring half of them, for both."""
    stage, phase, half = memory * 0, memory * 0 + 1, tl.program_id(0) % tiling.pair
    full = memory + ring.barriers
    if tiling.resident:
        hopper.expect(full, _steps(sources, tiling) * (len(tiling.taps) * ring.size))
    for index in range(mine[0], mine[0] + 1 if tiling.resident else tiling.tiles, mine[1]):
        n = _locate(schedule, tiling, index)[1] + half * (tiling.columns // 2)
        for i in tl.static_range(len(sources)):
            share = _share(sources[i], tiling)
            for step in range(share[0], share[1]):
                places, channel = _step(sources[i], tiling, step)
                for j in tl.static_range(len(places)):
                    channel += places[j] * sources[i].axes[j].pitch * sources[i].channels
                for j in tl.static_range(len(tiling.taps)):
                    if not tiling.resident:
                        full = memory + ring.barriers + 16 * stage
                        hopper.wait_for(full + 8, phase)
                        hopper.expect(full, ring.size)
                    # Past the last channel the input reads as zeros, so it does no harm to run into the next tap.
                    k = channel + tiling.taps[j] * sources[i].channels
                    corner = (n // (4 * tiling.run), 0, 0, 0, k) if tiling.run > 2 else (n, k)
                    to = memory + ring.start + stage * ring.pitch + half * (ring.size // 2)
                    hopper.copy(to, sources[i].w, corner, full, tiling.pair)
                    stage, phase = _next(ring, stage, phase)
    if tiling.pair > 1:  # The other's warps arrive at this one's barriers to the end.
        for _ in range(ring.stages):
            hopper.wait_for(memory + ring.barriers + 16 * stage + 8, phase)
            stage, phase = _next(ring, stage, phase)


@triton.jit
def _steps(sources: tl.tuple, tiling: tl.tuple) -> tl.tensor:
    steps = 0
    for i in tl.static_range(len(sources)):
        share = _share(sources[i], tiling)
        steps += share[1] - share[0]
    return steps


@triton.jit
def _multiply(
    sources: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    memory: tl.tensor,
    group: tl.tensor,
    turn: tl.tensor,
    APART: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """The program's tile number `turn`. A stage is freed one product late, so that the tensor cores never wait."""
    pixels, filters, team = layout.pixels, layout.filters, turn % tiling.teams
    before = turn * _steps(sources, tiling) & 0x7FFFFFFF
    stage, phase = before % pixels.stages, before // pixels.stages & 1
    before = 0 * turn if tiling.resident else before * len(tiling.taps) & 0x7FFFFFFF
    place, parity = before % filters.stages, before // filters.stages & 1
    rows = memory + pixels.start + group * (64 * tiling.blocks * tiling.depth * tiling.size)
    used_pixels, used_filters = turn * 0, turn * 0
    if tiling.teams > 1:
        hopper.wait_for(memory + layout.turns + 16 * team, (turn // tiling.teams & 1) ^ (team == 0).to(tl.int32))
    for i in tl.static_range(len(sources)):
        share = _share(sources[i], tiling)
        for _ in range(share[0], share[1]):
            full = memory + pixels.barriers + 16 * stage
            hopper.wait_for(full, phase)
            for j in tl.static_range(1 if tiling.resident else len(tiling.taps)):
                if not tiling.resident:
                    hopper.wait_for(memory + filters.barriers + 16 * place, parity)
                hopper.multiply(
                    i * APART * tiling.blocks * tiling.columns // 2,
                    rows + stage * pixels.pitch,
                    memory + filters.start + place * filters.pitch,
                    tiling.offsets if tiling.resident else ((tiling.offsets[j][0], 0),),
                    (tiling.blocks, tiling.columns, tiling.depth * tiling.size),
                    ELEMENT,
                )
                hopper.wait_for_products(1)
                if j == 0:
                    hopper.arrive(used_pixels, 1, used_pixels != 0)
                if tiling.resident:
                    place += len(tiling.taps)
                else:
                    hopper.arrive(used_filters, tiling.pair, used_filters != 0)
                    used_filters = memory + filters.barriers + 16 * place + 8
                    place, parity = _next(filters, place, parity)
            used_pixels = full + 8
            stage, phase = _next(pixels, stage, phase)
    if tiling.teams > 1:
        hopper.arrive(memory + layout.turns + 16 * ((team + 1) % tiling.teams), 1, 1)
    hopper.wait_for_products(0)
    hopper.arrive(used_pixels, 1, used_pixels != 0)
    if not tiling.resident:
        hopper.arrive(used_filters, tiling.pair, used_filters != 0)


@triton.jit
def _pixels(tiling: tl.tuple, corner: tl.tuple, group: tl.tensor, warp: tl.tensor) -> tl.tuple:
    """Those of a warp's rows, and their mask."""
    row = hopper.places(16 * tiling.blocks, 0, tiling.run)
    row = (group * tiling.blocks + row // 16) * 64 + warp % 4 * 16 + row % 16
    m, rows = row * 0, row >= 0
    for i in tl.static_range(len(corner) - 1, -1, -1):
        within = row % tiling.sides[i].held if i > 0 else row
        m += (corner[i] + within) * tiling.sides[i].pitch
        rows &= within < tl.minimum(tiling.sides[i].size - corner[i], tiling.sides[i].box)
        row = row // tiling.sides[i].held
    return m, rows


@triton.jit
def _compute(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    memory: tl.tensor,
    mine: tl.tuple,
    warp: tl.tensor,
    APART: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """Of split sums, each warp's go to one program of the cluster, which adds them up in order and stores them."""
    RUNS: tl.constexpr = tiling.columns // (4 * tiling.run)
    EACH: tl.constexpr = tiling.blocks * tiling.columns // 2
    SUMS: tl.constexpr = EACH * (len(sources) if APART else 1)
    team, group = warp // (4 * tiling.groups), warp // 4 % tiling.groups
    owns = warp % tiling.split_k == tl.program_id(1) if tiling.split_k > 1 else warp >= 0
    turn = team
    for index in range(mine[0] + team * mine[1], tiling.tiles, tiling.teams * mine[1]):
        corner, n = _locate(schedule, tiling, index)
        m, rows = _pixels(tiling, corner, group, warp)
        c, rows = n + hopper.places(4 * tiling.run, 1, tiling.run), rows & owns
        hopper.clear_sums(SUMS)
        merged = memory + layout.merged + 16 * warp
        if tiling.split_k > 1 and hopper.elected() != 0:
            hopper.expect(merged, tiling.split_k * SUMS * 128)
        wait(schedule)
        operands: tl.tuple = ()
        for j in tl.static_range(tiling.ahead):
            operands = operands + (fetch(out, m, c + 4 * tiling.run * j, rows, c + 4 * tiling.run * j < tiling.width),)
        if tiling.resident:
            hopper.wait_for(memory + layout.filters.barriers, 0)
        _multiply(sources, tiling, layout, memory, group, turn, APART, ELEMENT)
        if tiling.split_k > 1:
            parts = memory + layout.parts + warp // tiling.split_k * (tiling.split_k * SUMS * 128)
            hopper.send_sums(SUMS, parts + tl.program_id(1) * (SUMS * 128), merged, warp % tiling.split_k)
        if tiling.split_k == 1 or hopper.warp() % tiling.split_k == tl.program_id(1):
            if tiling.split_k > 1:
                hopper.wait_for(merged, 0)
                hopper.gather_sums(SUMS, parts, tiling.split_k, ELEMENT)
            _store(out, tiling, operands, m, c, rows, RUNS, EACH, SUMS, ELEMENT)
        turn += tiling.teams


@triton.jit
def _store(
    out: tl.tuple,
    tiling: tl.tuple,
    operands: tl.tuple,
    m: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    RUNS: tl.constexpr,
    EACH: tl.constexpr,
    SUMS: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    for j in tl.static_range(RUNS):
        values: tl.tuple = ()
        for first in tl.static_range(2 * tiling.run * j, SUMS, EACH):
            values = values + (hopper.sums_of(first, tiling.blocks, tiling.columns, tiling.run, ELEMENT),)
        here = c + 4 * tiling.run * j
        finish(out, values, operands[j], m, here, rows, here < tiling.width)
        if j + tiling.ahead < RUNS:
            later = here + 4 * tiling.run * tiling.ahead
            operands = operands + (fetch(out, m, later, rows, later < tiling.width),)


@gluon.jit
def conv_wgmma(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    CLUSTER: tl.tuple,
    REGISTERS: tl.constexpr,
    TRADED: tl.constexpr,
    APART: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """A thread starts with `REGISTERS`. If `TRADED` is not 0, those that compute then have so many."""
    WARPS: tl.constexpr = 4 * tiling.groups
    SUMS: tl.constexpr = tiling.blocks * tiling.columns // 2 * (len(sources) if APART else 1)
    memory = hopper.claim(layout.size, REGISTERS, SUMS)
    start(schedule)
    warp = hopper.warp()
    mine = tl.program_id(0) // tiling.pair, tl.num_programs(0) // tiling.pair
    if warp == 0:
        hopper.prepare(memory + layout.pixels.barriers, layout.pixels.stages, 1, WARPS)
        hopper.prepare(memory + layout.turns, tiling.teams, WARPS, WARPS)
    if warp == 1:
        hopper.prepare(memory + layout.filters.barriers, 1 if tiling.resident else layout.filters.stages, 1, WARPS * tiling.pair)
        if tiling.split_k > 1:
            hopper.prepare(memory + layout.merged, WARPS, 1, 1)
    if warp == 2:
        for i in tl.static_range(len(sources)):
            hopper.fetch_map(sources[i].x)
            hopper.fetch_map(sources[i].w)
    hopper.meet(tiling.pair * tiling.split_k > 1)

    # Asked anew, or the compiler would copy what warps must do together into each one's branch above.
    if hopper.warp() < WARPS * tiling.teams:
        if TRADED:
            hopper.trade_registers(TRADED, True)
        _compute(schedule, sources, out, tiling, layout, memory, mine, hopper.warp() & 31, APART, ELEMENT)
    else:
        if TRADED:
            hopper.trade_registers(_PRODUCERS, False)
        warp = hopper.warp()
        if warp == WARPS * tiling.teams:
            if not tiling.resident:
                for i in tl.static_range(len(sources)):
                    prefetch(schedule, sources[i].weights, sources[i].kilobytes)
            if hopper.elected() != 0:
                _bring_pixels(schedule, sources, tiling, layout.pixels, memory, mine)
        elif warp == WARPS * tiling.teams + 1 and hopper.elected() != 0:
            if not tiling.constant:
                wait(schedule)
            _bring_filters(schedule, sources, tiling, layout.filters, memory, mine)


def order_of(rank: int) -> tuple[int, ...]:
    """The axes of a box, from the outermost. That is the last but one, so that its halo lies between no results."""
    return (rank - 2, *range(rank - 2), rank - 1) if rank > 1 else (0,)


def _shared_axes(rank: int, halo: int) -> range:
    return range(rank - 2, rank - 2 + halo)


@functools.lru_cache(maxsize=4096)
def held(window: Window, box: Shape, halo: int) -> Shape:
    """A box with its halo."""
    reach = (0, *((taps - 1) * dilation for taps, dilation in zip(window.size, window.dilations, strict=True)))
    return tuple(n + (reach[axis] if axis in _shared_axes(len(box), halo) else 0) for axis, n in enumerate(box))


def _pitches(sides: Shape, order: Shape) -> dict[int, int]:
    return {axis: math.prod(sides[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}


@functools.lru_cache(maxsize=4096)
def rows_of(window: Window, box: Shape, halo: int) -> int:
    """Those of the product, up to the last pixel's."""
    pitches = _pitches(held(window, box, halo), order_of(len(box)))
    return 1 + sum((n - 1) * pitches[axis] for axis, n in enumerate(box))


@functools.lru_cache(maxsize=4096)
def shared_taps(window: Window, box: Shape, halo: int) -> tuple[tuple[int, int], ...]:
    """Those that share a box: each one's number among the weights' taps, and the row that it starts at."""
    if not halo:
        return ((0, 0),)
    size, dilations, axes = (1, *window.size), (1, *window.dilations), _shared_axes(len(box), halo)
    among, rows = _pitches(size, tuple(range(len(box)))), _pitches(held(window, box, halo), order_of(len(box)))
    places = (dict(zip(axes, one, strict=True)) for one in itertools.product(*(range(size[axis]) for axis in axes)))
    return tuple(
        (sum(at[axis] * among[axis] for axis in axes), sum(at[axis] * dilations[axis] * rows[axis] for axis in axes))
        for at in places
    )


@functools.lru_cache(maxsize=4096)
def memory_of(window: Window, config: WgmmaConfig, element: Element, sums: int) -> Memory:
    """The rows past a box are read too, and give no result."""
    depth, taps = config.depth * element.size, shared_taps(window, config.box, config.halo)
    pixels, filters = math.prod(held(window, config.box, config.halo)) * depth, config.columns * depth
    pitch = cdiv(pixels, 1024) * 1024
    parts = config.stages * pitch + config.filter_stages * filters
    owned = cdiv(4 * config.groups, config.split_k) * (config.split_k > 1)
    end = parts + owned * config.split_k * 64 * config.blocks * config.columns * sums
    end = max(end, (config.stages - 1) * pitch + (config.rows + taps[-1][1]) * depth)
    merged = end + 16 * (config.stages + (1 if config.resident else config.filter_stages))
    return Memory(
        Ring(0, config.stages, pitch, pixels, end),
        Ring(config.stages * pitch, config.filter_stages, filters, filters, end + 16 * config.stages),
        parts,
        merged,
        merged + 64 * config.groups,
        merged + 64 * config.groups + 16 * config.teams,
    )


def registers_of(config: WgmmaConfig, sums: int) -> tuple[int, int]:
    """Those that a thread starts with, and those that one which computes then trades up to, or 0."""
    groups = config.groups * config.teams
    even = min(512 // (config.together * (groups + 1)), 255) & -8
    traded = min((even * (groups + 1) - _PRODUCERS.value) // groups, 255) & -8
    return even, traded * (even < traded and even < config.blocks * (config.columns // 2 * sums + 32) + 56)


def _run(problem: ConvProblem, config: WgmmaConfig) -> int:
    """So many that a thread's loads and stores take 16 bytes, where the filters can be taken in that order."""
    sizes = *problem.out.residuals, *(tensor.element.size for tensor in problem.out.stored)
    whole = math.gcd(problem.filters, config.columns // (1 + config.paired), 64 // max(sizes))
    return 2 if problem.out.scatters else max(whole // 4, 2)


def _ahead(problem: ConvProblem, config: WgmmaConfig, run: int) -> int:
    out, spare = problem.out, max(registers_of(config, problem.out.values))
    spare -= config.blocks * (config.columns // 2 * out.values + 2 * run + 8) + 32
    by_column = sum(isinstance(x, Tensor) for x in out.operands) - len(out.residuals)
    each = run * (by_column + config.blocks * sum(out.residuals) / 2)
    return max(1, min(config.columns // (4 * run), int(spare / max(each, 1))))


def _source(operand: Operand, config: WgmmaConfig, pixels: int, run: int) -> Source:
    w, window, rank = operand.w, operand.window, len(config.box)
    order, box = order_of(rank), held(window, config.box, config.halo)
    shape, strides, steps = tma.geometry(operand, pixels, rank)
    axes = [Reach(0, 1, 1, 1, 0)]
    for axis in range(1, rank):
        taps = 1 if axis in _shared_axes(rank, config.halo) else window.size[axis - 1]
        sizes = Size(window.pads[axis - 1][0]), Size(window.dilations[axis - 1])
        axes.append(Reach(*sizes, taps, steps[axis], math.prod(window.size[axis:])))

    def ordered(values: Shape, last: int) -> Shape:
        return (*(values[axis] for axis in order), last)

    skips = ordered(steps, 1) if max(steps) > 1 else ()
    x = TensorMap(operand.x, ordered(shape, operand.channels), ordered(strides, 1), ordered(box, config.depth), skips)
    count, columns, depth = w.shape[0], config.columns // (1 + config.paired), operand.depth
    filters = TensorMap(w, (count, depth), (depth, 1), (columns, config.depth))
    if run > 2:  # In the order that `sums_of` asks for.
        inner, pitches = (run // 2, 4, 2), (4 * run * depth, 2 * depth, run * depth, depth, 1)
        filters = TensorMap(w, (count // (4 * run), *inner, depth), pitches, (columns // (4 * run), *inner, config.depth))
    return Source(
        x=x,
        w=filters,
        weights=w,
        kilobytes=Size(operand.kilobytes),
        axes=tuple(axes[axis] for axis in order),
        channels=Size(operand.channels),
        boxes=math.prod(axis.taps for axis in axes),
    )


def tiles_of(sizes: Shape, width: int, config: WgmmaConfig) -> int:
    """A pair counts as one."""
    return cdiv(math.prod(map(cdiv, sizes, config.box)), 1 + config.paired) * cdiv(width, config.columns)


def call(problem: ConvProblem, config: WgmmaConfig) -> Call:
    sizes, window, element = tma.sizes(problem), problem.operands[0].window, problem.element
    memory, run = memory_of(window, config, element, problem.out.values), _run(problem, config)
    taps, sides = shared_taps(window, config.box, config.halo), held(window, config.box, config.halo)
    tiles, pair, last = tiles_of(sizes, problem.width, config), 1 + config.paired, len(sizes) - 1
    registers, traded = registers_of(config, problem.out.values)
    tiling = Tiling(
        sides=tuple(
            Side(Size(sizes[i]), Size(math.prod(sizes[i + 1 :])) if i < last else 1, config.box[i], sides[i])
            for i in order_of(len(sizes))
        ),
        tiles=Size(tiles),
        width=Aligned(problem.width),
        taps=tuple(tap for tap, _ in taps),
        offsets=tuple((row * config.depth * element.size, i * memory.filters.pitch) for i, (_, row) in enumerate(taps)),
        blocks=config.blocks,
        columns=config.columns,
        depth=config.depth,
        size=element.size,
        run=run,
        ahead=_ahead(problem, config, run),
        groups=config.groups,
        teams=config.teams,
        constant=all(operand.w.storage.kind == "constant" for operand in problem.operands),
        resident=config.resident,
        pair=pair,
        split_k=config.split_k,
    )
    arguments = {
        "sources": tuple(_source(operand, config, problem.pixels, run) for operand in problem.operands),
        "out": problem.out,
        "tiling": tiling,
        "layout": memory,
        "CLUSTER": (pair, config.split_k),
        "REGISTERS": registers,
        "TRADED": traded,
        "APART": problem.apart,
        "ELEMENT": element,
    }
    programs = min(config.programs or tiles, tiles)
    assert programs == tiles or (config.split_k == 1 and not (config.resident and programs % cdiv(problem.width, config.columns)))
    warps = 4 * config.groups * config.teams + (4 if traded else 2)
    return Call(conv_wgmma, (programs * pair, config.split_k), arguments, warps)
