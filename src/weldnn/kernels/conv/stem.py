"""A network's first convolution with its input's conversion and its max pooling, for compute capability 9.0.

A program writes a tile's input into shared memory, as pairs of pixels of four channels. Eight neighbouring pairs are
then eight rows of a product as they lie, and every tap is the same rows further on, so no window is ever put together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon

from weldnn.graph.elements import Element
from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common import hopper, scalar
from weldnn.kernels.common.access import Epilogue, fetch, pass_on, store
from weldnn.kernels.common.call import Aligned, Call, Size, Target, cdiv
from weldnn.kernels.common.intrinsics import BACKWARDS, release, wait, zeroed
from weldnn.kernels.common.tensor import traffic_of
from weldnn.kernels.conv.costs import COSTS
from weldnn.kernels.conv.dense import FusedConfig, Layers
from weldnn.kernels.conv.pooled import held, released
from weldnn.kernels.conv.problem import ConvProblem
from weldnn.kernels.conv.wgmma.call import filters_of, run_of

_PLANE = tl.constexpr(256 * 64 + 64)
"""Bytes between the results that are held for pooling, from one 32 channels to the next. The rest spreads the banks."""
_MOST_TAPS, _MOST_LOADS = 64, 16


class Side(NamedTuple):
    """An axis. Along the inner one the input counts in pixels, and not in pairs."""

    size: Size
    pad: Size
    results: Size
    pooled: Size
    """The results, if there is no pooling."""
    tiles: Size
    step: int
    box: int
    """The input that a tile takes."""
    tile: int
    kept: int
    """What a tile gives of `pooled`."""
    pool_pad: int


@triton.jit
def _corner(schedule: tl.tensor, down: tl.tuple, across: tl.tuple, index: tl.tensor, tiles: int) -> tl.tuple:
    """A tile's picture, and the first of what it gives along each axis."""
    index = tl.where((schedule & BACKWARDS) != 0, tiles - 1 - index, index) & 0x7FFFFFFF
    rest = index // across.tiles
    return rest // down.tiles, rest % down.tiles * down.kept, index % across.tiles * across.kept


@triton.jit
def _first(side: tl.tuple, corner: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The first of a tile's results."""
    return 2 * corner - side.pool_pad if WINDOW else corner


@triton.jit
def _input(
    down: tl.tuple, across: tl.tuple, corner: tl.tuple, warp: tl.tensor, turn: int, WINDOW: tl.constexpr
) -> tl.tuple:
    """The pixel that a thread takes in a turn: its place in the box, whether that has it, its index and its mask."""
    ROWS: tl.constexpr = 128 // across.box
    thread = warp * 32 + hopper.places(32, 0, 4, 1) & 127
    row, column = thread // across.box + turn * ROWS, thread % across.box
    y = _first(down, corner[1], WINDOW) * down.step - down.pad + row
    x = _first(across, corner[2], WINDOW) * across.step - across.pad + column
    taken = (thread < ROWS * across.box) & (row < down.box)
    inside = taken & (y.to(tl.uint32) < down.size) & (x.to(tl.uint32) < across.size)
    return thread + turn * ROWS * across.box, taken, (corner[0] * down.size + y) * across.size + x & 0x7FFFFFFF, inside


@triton.jit
def _fetch_input(
    before: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    corner: tl.tuple,
    warp: tl.tensor,
    wanted: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    c = hopper.places(4, 1, 4, 1)
    inputs: tl.tuple = ()
    for turn in tl.static_range((down.box - 1) // (128 // across.box) + 1):
        pixel = _input(down, across, corner, warp, turn, WINDOW)
        inputs = inputs + (fetch(before, pixel[2], c, pixel[3] & wanted, c < CHANNELS),)
    return inputs


@triton.jit
def _pool(
    out: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    corner: tl.tuple,
    results: tl.tensor,
    WINDOW: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = 256 // COLUMNS
    c = hopper.places(COLUMNS, 1, 8, COLUMNS // 8)
    for first in range(hopper.warp() * ROWS, down.kept * across.kept, 4 * ROWS):
        place = first + hopper.places(ROWS, 0, 8, COLUMNS // 8) & 255
        row, column = tl.minimum(place // across.kept, down.kept - 1), place % across.kept
        start = results + c // 32 * _PLANE + c % 32 * 2 + (row * across.tile + column) * 128
        highest = hopper.load_halves(start, 8)
        for tap in tl.static_range(1, WINDOW * WINDOW):
            highest = scalar.max(
                highest, hopper.load_halves(start + (tap // WINDOW * across.tile + tap % WINDOW) * 64, 8)
            )
        y, x = corner[1] + row, corner[2] + column
        rows = (place < down.kept * across.kept) & (y < down.pooled) & (x < across.pooled)
        store(
            out, (released(highest, STORED),), (corner[0] * down.pooled + y) * across.pooled + x, c, rows, c < COLUMNS
        )


@gluon.jit
def conv_stem(
    schedule: tl.tensor,
    before: tl.tuple,
    w: tl.tensor,
    inner: tl.tuple,
    out: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    tiles: int,
    width: int,
    TAPS: tl.tuple,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    WINDOW: tl.constexpr,
    STORED: tl.constexpr,
    REGISTERS: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """`TAPS` has each one's bytes into the box. With a `WINDOW` to pool, `inner` is the convolution's epilogue."""
    STEPS: tl.constexpr = (len(TAPS) + 3) // 4
    BOX: tl.constexpr = down.box * across.box * 8
    memory = hopper.claim(REGISTERS, COLUMNS // 2)
    barrier = memory + STEPS * COLUMNS * 64
    if hopper.warp() == 0:
        hopper.prepare(barrier, 1, 1, 1)
    hopper.meet(False)
    if hopper.warp() == 0 and hopper.elected() != 0:
        hopper.expect(barrier, STEPS * COLUMNS * 64)
        for step in tl.static_range(STEPS):
            hopper.copy(
                memory + step * COLUMNS * 64, w, (0, 0, 0, 0, 32 * step) if RUN > 2 else (0, 32 * step), barrier, 1
            )
    corner, warp = _corner(schedule, down, across, tl.program_id(0), tiles), hopper.warp()
    wait(schedule)
    inputs = _fetch_input(before, down, across, corner, warp, tl.program_id(0) < tiles, CHANNELS, WINDOW)
    box, channel = barrier + 128, hopper.places(4, 1, 4, 1)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        corner = _corner(schedule, down, across, index, tiles)
        for turn in tl.static_range(len(inputs)):
            place, taken, m, inside = _input(down, across, corner, warp, turn, WINDOW)
            pixels = pass_on(before, (inside,), inputs[turn], m, channel, inside, channel < CHANNELS)
            hopper.store_halves(box + place * 8, zeroed(pixels, inside & (channel < CHANNELS)), taken, 4)
        hopper.publish()
        following = _corner(schedule, down, across, tl.minimum(index + tl.num_programs(0), tiles - 1), tiles)
        inputs = _fetch_input(
            before, down, across, following, warp, index + tl.num_programs(0) < tiles, CHANNELS, WINDOW
        )
        hopper.wait_for(barrier, 0)
        row = warp * 16 + hopper.places(16, 0, RUN, 4) & 63
        for block in range(down.tile * across.tile // 64):
            top, left = block // (across.tile // 8) * 8, block % (across.tile // 8) * 8
            hopper.clear_sums(COLUMNS // 2)
            start = box + top * (down.step * across.box * 8) + left * 16
            hopper.multiply_windows(start, memory, TAPS, down.step * across.box * 8, COLUMNS, ELEMENT)
            y = _first(down, corner[1], WINDOW) + top + row // 8
            x = _first(across, corner[2], WINDOW) + left + row % 8
            pixel = (corner[0] * down.results + y) * across.results + x
            real = (y.to(tl.uint32) < down.results) & (x.to(tl.uint32) < across.results)
            hopper.wait_for_products(0)
            for j in tl.static_range(COLUMNS // (4 * RUN)):
                c = 4 * RUN * j + hopper.places(4 * RUN, 1, RUN, 4)
                sums = (hopper.sums_of(2 * RUN * j, 1, COLUMNS, RUN, ELEMENT),)
                if WINDOW:
                    value = pass_on(inner, sums, fetch(inner, pixel, c, real, c < COLUMNS), pixel, c, real, c < COLUMNS)
                    at = box + BOX + j * _PLANE + ((top + row // 8) * across.tile + left + row % 8) * 64 + c % 32 * 2
                    hopper.store_halves(at, tl.where(real, held(value, STORED), float("-inf")), row >= 0, 8)
                else:
                    store(out, sums, pixel, c, real, c < width)
        if WINDOW:
            hopper.publish()
            _pool(out, down, across, corner, box + BOX, WINDOW, COLUMNS, STORED)
        else:  # The other warps may still be multiplying this box.
            box = 2 * (barrier + 128) + BOX - box
    release(schedule)


def suits(conv: ConvProblem, target: Target) -> bool:
    """Whether its pixels pass in pairs, and its window moves by one of those."""
    operand, *others = conv.operands
    window = operand.window
    if target.arch != 90 or others or conv.groups > 1 or len(window.size) != 2 or not conv.element.is_half:
        return False
    plain = max(window.dilations) == window.strides[1] == 1 and window.taps <= _MOST_TAPS and not conv.before
    small = max(tensor.storage.nbytes for tensor in (operand.x, *conv.out.tensors)) < 1 << 31
    return plain and small and operand.channels == 8 and conv.width <= 128 and operand.w.storage.kind == "constant"


def pools(conv: ConvProblem, pool: Window, out: Epilogue, stored: Element) -> bool:
    halves = pool.size in ((2, 2), (3, 3)) and pool.strides == (2, 2) and pool.dilations == (1, 1)
    whole = conv.filters == out.width in (32, 64) and not conv.out.frame.split
    return halves and whole and stored.name in ("fp16", "i8", "fp8")


@dataclass(frozen=True)
class Stem(Layers):
    """A configuration's `stages` are the programs on an SM, and its `spread` all the programs."""

    before: Epilogue
    """It passes the pixels."""
    conv: ConvProblem
    out: Epilogue
    pool: Window | None = None
    stored: str = ""
    """With pooling, the type of element that the convolution's result would have been stored in."""

    @cached_property
    def _bytes(self) -> int:
        return traffic_of((self.before, self.out))

    def _side(self, axis: int, tile: int) -> Side:
        (operand,), pixels = self.conv.operands, 1 + axis  # In a pair.
        window, results = operand.window, operand.window.output(operand.x.shape[2:])[axis]
        kept = (tile - self.pool.size[axis]) // 2 + 1 if self.pool else tile
        pooled = self.out.frame.shape[2 + axis] if self.pool else results
        return Side(
            size=Size(operand.x.shape[2 + axis] * pixels),
            pad=Size(window.pads[axis][0] * pixels),
            results=Size(results),
            pooled=Size(pooled),
            tiles=Size(cdiv(pooled, kept)),
            step=window.strides[axis] * pixels,
            box=((tile - 1) * window.strides[axis] + window.size[axis]) * pixels,
            tile=tile,
            kept=kept,
            pool_pad=self.pool.pads[axis][0] if self.pool else 0,
        )

    def _sides(self, rows: int) -> tuple[Side, Side]:
        return self._side(0, 16 if rows == 256 else 8), self._side(1, 8 if rows == 64 else 16)

    def _count(self, rows: int) -> int:
        return self.conv.operands[0].x.shape[0] * math.prod(side.tiles.value for side in self._sides(rows))

    def _shared(self, config: FusedConfig) -> int:
        """compute-sanitizer takes a product's overlapping rows for 2 kB in a row, up to 1 kB more than they span."""
        down, across = self._sides(config.rows)
        box, filters = 8 * down.box * across.box, cdiv(self.conv.operands[0].window.taps, 4) * config.columns * 64
        return filters + 128 + box + (config.columns // 32 * _PLANE.value if self.pool else box + 1024)

    def traffic(self, config: FusedConfig) -> float:
        return self._bytes

    def together(self, config: FusedConfig, target: Target) -> int:
        return config.stages

    def tiles(self, target: Target) -> Iterator[FusedConfig]:
        columns = cdiv(self.out.width, 16) * 16
        for rows in (256,) if self.pool else (64, 128, 256):
            (down, across), count = self._sides(rows), self._count(rows)
            if across.box > 128 or (loads := cdiv(down.box, 128 // across.box)) > _MOST_LOADS:
                continue
            shared = self._shared(FusedConfig(rows, columns, 4, 1)) + 1024
            most = min(512 // (columns // 2 + 4 * loads + 48), 5, (target.shared_memory + 1024) // shared)
            for together in {most, min(most, 2)} - {0}:
                yield FusedConfig(rows, columns, 4, together, min(count, together * target.sms))

    def usual(self, target: Target) -> Sequence[FusedConfig]:
        return self.configs(target)[:3]

    def grid(self, config: FusedConfig) -> Shape:
        return (config.spread,)

    def times(self, config: FusedConfig) -> tuple[Sequence[float], float]:
        (down, across), each = self._sides(config.rows), cdiv(self._count(config.rows), config.spread)
        products = config.rows * self.conv.operands[0].window.taps * (64 + config.columns) / 1e6
        results = config.rows * config.columns * (4 + self.conv.out.effort + 2 * bool(self.pool)) / 1e3
        pixels = down.box * across.box / 1e3 * COSTS.stem_thousand_pixels
        busy = each * products * COSTS.stem_products, each * (pixels + results * COSTS.stem_results)
        return busy, COSTS.stem_wave + each * (COSTS.stem_tile + config.rows / 64 * COSTS.stem_block)

    def call(self, config: FusedConfig) -> Call:
        (down, across), operand = self._sides(config.rows), self.conv.operands[0]
        run, (high, wide) = 8 if self.pool else run_of(self.conv, config.columns), operand.window.size
        arguments = {
            "before": self.before,
            "w": filters_of(operand, config.columns, 32, run),
            "inner": self.conv.out if self.pool else None,
            "out": self.out,
            "down": down,
            "across": across,
            "tiles": Size(self._count(config.rows)),
            "width": Aligned(self.out.width),
            "TAPS": tuple([8 * across.box * y + 16 * x for y in range(high) for x in range(wide)]),
            "CHANNELS": self.before.frame.width,
            "COLUMNS": config.columns,
            "RUN": run,
            "WINDOW": self.pool.size[0] if self.pool else 0,
            "STORED": self.stored,
            "REGISTERS": min(512 // config.stages, 255) & -8,
            "ELEMENT": self.conv.element,
        }
        return Call(conv_stem, self.grid(config), arguments, shared=self._shared(config))

    @property
    def flops(self) -> int:
        return self.conv.flops
