"""The kernel's arguments. What follows from the box is passed at launch, so that layers and input sizes share kernels."""

import math
from typing import NamedTuple

from weldnn.graph.types import Shape
from weldnn.kernels.common.call import Aligned, Call, Size, TensorMap, cdiv
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.problem import ConvProblem, Operand, WgmmaConfig
from weldnn.kernels.conv.wgmma import geometry
from weldnn.kernels.conv.wgmma.kernel import conv_wgmma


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
    blocks: Size
    """Of channels."""
    boxes: int
    """For each of those."""


class Side(NamedTuple):
    """An axis of the output."""

    size: Size
    pitch: Size | int
    """In pixels."""
    tiles: Size
    box: Size
    held: Size
    """With the halo."""


class Ring(NamedTuple):
    stages: Size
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
    across: Size
    width: Aligned
    split_k: Size | int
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


def _ahead(problem: ConvProblem, config: WgmmaConfig, run: int) -> int:
    out, spare = problem.out, max(geometry.registers_of(config, problem.out.values))
    spare -= config.blocks * (config.columns // 2 * out.values + 2 * run + 8) + 32
    by_column = sum(isinstance(x, Tensor) for x in out.operands) - len(residuals := out.residuals)
    each = run * (by_column + config.blocks * sum(residuals) / 2)
    return max(1, min(config.columns // (4 * run), int(spare / max(each, 1))))


def filters_of(operand: Operand, columns: int, step: int, run: int) -> TensorMap:
    """In the order that `hopper.sums_of` asks for."""
    count, depth = operand.w.shape[0], operand.depth
    if run == 2:
        return TensorMap(operand.w, (count, depth), (depth, 1), (columns, step))
    inner, pitches = (run // 2, 4, 2), (4 * run * depth, 2 * depth, run * depth, depth, 1)
    return TensorMap(operand.w, (count // (4 * run), *inner, depth), pitches, (columns // (4 * run), *inner, step))


def _source(operand: Operand, config: WgmmaConfig, pixels: int, run: int) -> Source:
    window, rank = operand.window, len(config.box)
    order, box = geometry.order_of(rank), geometry.held(window, config.box, config.halo)
    shape, strides, steps = tma.geometry(operand, pixels, rank)
    axes = [Reach(0, 1, 1, 1, 0)]
    for axis, shared in enumerate(geometry.sharing(window, rank, config.halo)[1:]):
        sizes = Size(window.pads[axis][0]), Size(window.dilations[axis])
        axes.append(Reach(*sizes, window.size[axis] // shared, steps[axis + 1], math.prod(window.size[axis + 1 :])))

    def ordered(values: Shape, last: int) -> Shape:
        return (*[values[axis] for axis in order], last)

    skips = ordered(steps, 1) if max(steps) > 1 else ()
    x = TensorMap(operand.x, ordered(shape, operand.channels), ordered(strides, 1), ordered(box, config.depth), skips)
    return Source(
        x=x,
        w=filters_of(operand, config.columns // (1 + config.paired), config.depth, run),
        weights=operand.w,
        kilobytes=Size(operand.kilobytes),
        axes=tuple([axes[axis] for axis in order]),
        channels=Size(operand.channels),
        blocks=Size(cdiv(operand.channels, config.depth)),
        boxes=math.prod([axis.taps for axis in axes]),
    )


def _sides(sizes: Shape, box: Shape, held: Shape) -> tuple[Side, ...]:
    sides = []
    for axis in geometry.order_of(len(sizes)):
        pitch = Size(math.prod(sizes[axis + 1 :])) if axis + 1 < len(sizes) else 1
        sides.append(Side(Size(sizes[axis]), pitch, Size(cdiv(sizes[axis], box[axis])), Size(box[axis]), Size(held[axis])))
    return tuple(sides)


def _layout(memory: geometry.Memory, config: WgmmaConfig) -> Layout:
    merged = (of_filters := memory.barriers + 16 * config.stages) + 16 * (1 if config.resident else config.filter_stages)
    pixels = Ring(Size(config.stages), Size(memory.box), Size(memory.barriers), pitch=Size(memory.pitch))
    filters = Ring(Size(config.filter_stages), memory.filters, Size(of_filters), Size(config.stages * memory.pitch))
    return Layout(pixels, filters, Size(memory.parts), Size(merged), Size(merged + 64 * config.groups), memory.filters // config.columns)


def call(problem: ConvProblem, config: WgmmaConfig) -> Call:
    sizes, window, element = tma.sizes(problem), problem.operands[0].window, problem.element
    memory, run = geometry.memory_of(window, config, element, problem.out.values), run_of(problem, config.columns // (1 + config.paired))
    taps, (registers, traded) = geometry.shared_taps(window, config.box, config.halo), geometry.registers_of(config, problem.out.values)
    tiles, pair, across = geometry.tiles_of(sizes, problem.width, config), 1 + config.paired, cdiv(problem.width, config.columns)
    programs = min(config.programs or tiles, tiles)
    assert programs == tiles or (config.split_k == 1 and not (config.resident and programs % across))
    tiling = Tiling(
        sides=_sides(sizes, config.box, geometry.held(window, config.box, config.halo)),
        tiles=Size(tiles),
        across=Size(across),
        width=Aligned(problem.width),
        split_k=Size(config.split_k) if config.may_split else 1,
        taps=tuple([tap for tap, _ in taps]),
        offsets=tuple([Size(row * config.depth * element.size) for _, row in taps]),
        blocks=config.blocks,
        columns=config.columns,
        depth=config.depth,
        sums=problem.out.values,
        run=run,
        ahead=_ahead(problem, config, run),
        groups=config.groups,
        teams=config.teams,
        pair=pair,
        resident=config.resident,
        constant=all(operand.w.storage.kind == "constant" for operand in problem.operands),
    )
    arguments = {
        "sources": tuple([_source(operand, config, problem.pixels, run) for operand in problem.operands]),
        "out": problem.out,
        "tiling": tiling,
        "layout": _layout(memory, config),
        "REGISTERS": registers,
        "TRADED": traded,
        "ELEMENT": element,
    }
    warps, cluster = 4 * config.groups * config.teams + (4 if traded else 2), (pair, config.split_k)
    grid = programs * pair, config.split_k
    return Call(conv_wgmma, grid, arguments, warps, shared=memory.size, cluster=cluster if max(cluster) > 1 else ())
