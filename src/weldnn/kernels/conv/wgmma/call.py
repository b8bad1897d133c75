"""The kernel's arguments. What follows from the box is passed at launch, so that layers and sizes share kernels."""

import functools
import math
from typing import NamedTuple

from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common.access import Epilogue
from weldnn.kernels.common.call import Aligned, Call, Size, TensorMap, cdiv
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import ConvProblem, Operand, WgmmaConfig
from weldnn.kernels.conv.wgmma import geometry
from weldnn.kernels.conv.wgmma.kernel import ONE, conv_wgmma


class Divisor(NamedTuple):
    number: Size | int
    reciprocal: Size | int


@functools.lru_cache(maxsize=1024)
def _divisor(number: int) -> Divisor:
    return Divisor(Size(number), Size(cdiv(ONE.value, number)))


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
    blocks: Divisor
    """Of channels."""
    boxes: int
    """For each of those."""


class Side(NamedTuple):
    """An axis of the output."""

    tiles: Divisor
    held: Divisor
    """The box with its halo."""
    box: Size
    size: Size
    pitch: Size | int
    """In pixels."""


class Ring(NamedTuple):
    stages: Divisor
    size: Size | int
    """The bytes that a stage waits for."""
    barriers: Size
    """Each stage has one for being full, and one for being free."""
    start: Size | int = 0
    pitch: Size | int = 0


class Layout(NamedTuple):
    """Where things lie in shared memory."""

    pixels: Ring
    filters: Ring
    parts: Size
    merged: Size
    """For each warp of a team, the barrier that the parts of its split sums count at."""
    turns: Size
    """For each team, the one at which the team before it lets it multiply."""
    row: int
    """Its bytes. Unless a constant comes last, Triton 3.6 loses those of the rings."""


class Tiling(NamedTuple):
    sides: tuple[Side, ...]
    tiles: Size
    """A pair counts as one."""
    across: Divisor
    width: Aligned
    split_k: Divisor
    taps: tuple[int, ...]
    """Those that share a box."""
    offsets: tuple[Size, ...]
    """For each, the bytes from a stage's start to its pixels."""
    blocks: int
    columns: int
    depth: int
    sums: int
    """The sums that are kept apart for each result."""
    run: int
    """The neighbouring filters that a thread holds."""
    ahead: int
    """For how many runs the epilogue's operands are in flight."""
    steady: bool
    """Whether those are constants, and the same for all of a program's tiles."""
    groups: int
    teams: int
    pair: int
    resident: bool
    constant: bool
    """Whether the weights are, and so need no wait."""


def run_of(problem: ConvProblem, columns: int) -> int:
    """So many that a thread's loads and stores take 16 bytes, where the filters can be taken in that order."""
    sizes = *problem.out.residuals, *(tensor.element.size for tensor in problem.out.stored)
    whole = math.gcd(problem.filters, columns, 64 // max(sizes))
    return 2 if problem.out.scatters else max(whole // 4, 2)


def _is_by_filter(out: Epilogue) -> bool:
    return all(x.storage.kind == "constant" for x in out.operands if isinstance(x, Tensor)) and not out.varies_by_row


def filters_of(operand: Operand, columns: int, step: int, run: int) -> TensorMap:
    """In the order that `hopper.sums_of` asks for."""
    count, depth = operand.w.shape[0], operand.depth
    if run == 2:
        return TensorMap(operand.w, (count, depth), (depth, 1), (columns, step))
    inner, pitches = (run // 2, 4, 2), (4 * run * depth, 2 * depth, run * depth, depth, 1)
    return TensorMap(operand.w, (count // (4 * run), *inner, depth), pitches, (columns // (4 * run), *inner, step))


@functools.lru_cache(maxsize=512)
def _reaches(window: Window, rank: int, halo: int, steps: Shape) -> tuple[tuple[Reach, ...], int]:
    """And how many boxes they make."""
    axes = [Reach(0, 1, 1, 1, 0)]
    for axis, shared in enumerate(geometry.sharing(window, rank, halo)[1:]):
        sizes = Size(window.pads[axis][0]), Size(window.dilations[axis])
        axes.append(Reach(*sizes, window.size[axis] // shared, steps[axis + 1], math.prod(window.size[axis + 1 :])))
    return tuple(axes[axis] for axis in geometry.order_of(rank)), math.prod(axis.taps for axis in axes)


def _source(operand: Operand, config: WgmmaConfig, pixels: int, run: int) -> Source:
    window, rank, channels = operand.window, len(config.box), operand.channels
    order, box = geometry.order_of(rank), geometry.held(window, config.box, config.halo)
    shape, strides, steps = tma.geometry(operand, pixels, rank)
    axes, boxes = _reaches(window, rank, config.halo, steps)

    def ordered(values: Shape, last: int) -> Shape:
        return (*[values[axis] for axis in order], last)

    skips = ordered(steps, 1) if max(steps) > 1 else ()
    return Source(
        x=TensorMap(operand.x, ordered(shape, channels), ordered(strides, 1), ordered(box, config.depth), skips),
        w=filters_of(operand, config.columns // (1 + config.paired), config.depth, run),
        weights=operand.w,
        kilobytes=Size(operand.kilobytes),
        axes=axes,
        channels=Size(channels),
        blocks=_divisor(cdiv(channels, config.depth)),
        boxes=boxes,
    )


def _sides(sizes: Shape, box: Shape, held: Shape) -> tuple[Side, ...]:
    sides = []
    for axis in geometry.order_of(len(sizes)):
        pitch = Size(math.prod(sizes[axis + 1 :])) if axis + 1 < len(sizes) else 1
        sides.append(
            Side(
                _divisor(cdiv(sizes[axis], box[axis])), _divisor(held[axis]), Size(box[axis]), Size(sizes[axis]), pitch
            )
        )
    return tuple(sides)


@functools.lru_cache(maxsize=512)
def _layout(memory: geometry.Memory, config: WgmmaConfig) -> Layout:
    merged = (of_filters := memory.barriers + 16 * config.stages) + 16 * (
        1 if config.resident else config.filter_stages
    )
    pixels = Ring(_divisor(config.stages), Size(memory.box), Size(memory.barriers), pitch=Size(memory.pitch))
    filters = Ring(_divisor(config.filter_stages), memory.filters, Size(of_filters), Size(config.stages * memory.pitch))
    return Layout(
        pixels,
        filters,
        Size(memory.parts),
        Size(merged),
        Size(merged + 64 * config.groups),
        memory.filters // config.columns,
    )


@functools.lru_cache(maxsize=512)
def _tiling(problem: Extents, config: WgmmaConfig, run: int, by_filter: bool, constant: bool) -> Tiling:
    sizes, window = problem.tma_sizes, problem.windows[0]
    taps = geometry.shared_taps(window, config.box, config.halo)
    ahead = geometry.ahead(config, problem.sums, problem.by_column, problem.residuals, run)
    return Tiling(
        sides=_sides(sizes, config.box, geometry.held(window, config.box, config.halo)),
        tiles=Size(geometry.tiles_of(sizes, problem.width, config)),
        across=_divisor(cdiv(problem.width, config.columns)),
        width=Aligned(problem.width),
        split_k=_divisor(config.split_k) if config.may_split else Divisor(1, ONE.value),
        taps=tuple([tap for tap, _ in taps]),
        offsets=tuple([Size(row * config.depth * problem.element.size) for _, row in taps]),
        blocks=config.blocks,
        columns=config.columns,
        depth=config.depth,
        sums=problem.sums,
        run=run,
        ahead=ahead,
        steady=config.resident and 4 * run * ahead == config.columns and by_filter,
        groups=config.groups,
        teams=config.teams,
        pair=1 + config.paired,
        resident=config.resident,
        constant=constant,
    )


def call(problem: ConvProblem, extents: Extents, config: WgmmaConfig) -> Call:
    memory = geometry.memory_of(extents.windows[0], config, extents.element, extents.sums)
    registers, traded = geometry.registers_of(config, extents.sums)
    tiles, pair = geometry.tiles_of(extents.tma_sizes, extents.width, config), 1 + config.paired
    programs, run = min(config.programs or tiles, tiles), run_of(problem, config.columns // pair)
    if programs < tiles:
        assert config.split_k == 1 and not (config.resident and programs % cdiv(extents.width, config.columns))
    constant = all(operand.w.storage.kind == "constant" for operand in problem.operands)
    arguments = {
        "sources": tuple([_source(operand, config, extents.pixels, run) for operand in problem.operands]),
        "out": problem.out,
        "tiling": _tiling(extents, config, run, _is_by_filter(problem.out), constant),
        "layout": _layout(memory, config),
        "REGISTERS": registers,
        "TRADED": traded,
        "ELEMENT": problem.element,
    }
    warps, cluster = 4 * config.groups * config.teams + (4 if traded else 2), (pair, config.split_k)
    grid = programs * pair, config.split_k
    return Call(
        conv_wgmma,
        grid,
        arguments,
        warps,
        shared=max(memory.size, config.claimed),
        cluster=cluster if max(cluster) > 1 else (),
    )
