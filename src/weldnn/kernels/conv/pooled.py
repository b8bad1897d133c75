"""A network's stem: a convolution of few channels, and the max pooling that halves its result.

A program walks down the picture with all the weights at hand. A step loads the input rows that one stride passes, and
one product gives their share of each of the four results whose windows they lie in. So no row is loaded twice.

The even and the odd columns are worked out apart, so that a pooled pixel's two lie in the same place of two tiles. A
window of three also takes its neighbour's first, so a tile then yields one pixel less than it holds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import triton
import triton.language as tl

from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, fetch, pass_on, store
from weldnn.kernels.common.call import Call, Size, Target, cdiv
from weldnn.kernels.common.intrinsics import dot, narrow, no_sums, program, release, saturate, wait, widen
from weldnn.kernels.common.tensor import traffic_of
from weldnn.kernels.conv.costs import COSTS
from weldnn.kernels.conv.dense import FusedConfig, Layers, columns_of, side
from weldnn.kernels.conv.problem import ConvProblem
from weldnn.kernels.conv.sources import source_of

_DEEPEST = 32
"""The most elements in one row of the convolution's window."""
_WHOLE = tl.constexpr(1536.0)
"""Near this, float16 has just the whole numbers."""


@triton.jit
def _quarters(x: tl.tensor) -> tl.tuple:
    """Of the columns. Each thread has its own part of all four, so nothing moves."""
    even, odd = x.reshape(x.shape[0], 2, 2, x.shape[1] // 4).permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def held(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Rounded as it would be stored, and in float16 where that holds it, which takes half the registers."""
    if STORED == "i8":
        return (x + _WHOLE).to(tl.float16)
    elif STORED == "fp16" or STORED == "fp8":
        return widen(narrow(x, STORED)).to(tl.float16)
    else:
        return widen(narrow(x, STORED))


@triton.jit
def released(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """What `held` gave, as an epilogue takes it."""
    return saturate(widen(x) - _WHOLE, tl.int8, -128, 127) if STORED == "i8" else widen(x)


@triton.jit
def conv_pool(
    schedule: tl.tensor,
    source: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    inner: tl.tuple,
    columns: tl.tuple,
    out: tl.tuple,
    height: int,
    width: int,
    run: int,
    WINDOW: tl.constexpr,
    PADS: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
    STORED: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """`inner` is the convolution's epilogue, less its rounding to `STORED`. A program gives `run` pooled rows."""
    YIELD: tl.constexpr = BM + 2 - WINDOW
    index = program(schedule)
    tiles, strips = (width + YIELD - 1) // YIELD, (height + run - 1) // run
    picture, top = index // (tiles * strips), index // tiles % strips * run
    place = tl.arange(0, BM)[:, None]
    left = index % tiles * YIELD + place
    c = tl.program_id(1) * columns.block + tl.arange(0, columns.block)[None, :]
    k, depth = tl.arange(0, down.step * BK), across.taps * source.channels
    pixel = k // source.channels % (BK // source.channels)  # In this order, Triton sees the runs that share a mask.
    n = tl.arange(0, 4 * columns.block)[None, :]
    tap = n // columns.block * down.step + k[:, None] // BK
    which = tl.minimum(tl.program_id(1) * columns.block + n % columns.block, columns.number - 1)
    inside = (tap < down.taps) & (pixel[:, None] < across.taps)
    filters = tl.load(source.w + (which * down.taps + tap) * depth + k[:, None] % BK, inside, 0.0)
    wait(schedule)

    kept, live = (place < YIELD) & (left < width), c < columns.width
    operands = fetch(inner, left, c, kept, live)
    lowest = held(tl.full((BM, columns.block), float("-inf"), tl.float32), STORED)
    even, odd = lowest, lowest
    LAG: tl.constexpr = (down.taps - 1) // down.step
    pending: tl.tuple = ()
    for _ in tl.static_range(2 * LAG):
        pending = pending + (no_sums(BM, columns.block, ELEMENT),)
    for step in range(-LAG, 2 * tl.minimum(run, height - top) + WINDOW - 2):
        row = 2 * top - PADS // 2 + step
        y = (row + LAG) * down.step - down.pad + k[None, :] // BK
        values: tl.tuple = ()
        later: tl.tuple = ()
        for phase in tl.static_range(2):
            column = 2 * left - PADS % 2 + phase
            first, along = column * across.step - across.pad, k[None, :] % BK
            here = (pixel[None, :] < across.taps) & ((first + pixel[None, :]).to(tl.uint32) < across.size)
            pixels = source.x + (picture * source.picture + y * down.pitch + first * source.channels + along)
            a = tl.load(pixels, here & (y.to(tl.uint32) < down.size), 0.0)
            shares = _quarters(dot(a, filters, no_sums(BM, 4 * columns.block, ELEMENT), ELEMENT))
            sums: tl.tuple = (shares[0],)
            for i in tl.static_range(LAG):
                sums = sums + (pending[phase * LAG + i] + shares[i + 1],)
                later = later + (sums[i],)
            real = (column.to(tl.uint32) < across.output) & (row.to(tl.uint32) < down.output) & (step >= 0)
            value = held(pass_on(inner, (sums[LAG],), operands, left, c, kept, live), STORED)
            values = values + (tl.where(real, value, lowest),)
        pending = later
        even, odd = scalar.max(even, values[0]), scalar.max(odd, values[1])
        if (step >= WINDOW - 1) & ((step - WINDOW) % 2 != 0):
            result = scalar.max(even, odd)
            if WINDOW == 3:
                neighbours = tl.broadcast_to(tl.minimum(place + 1, BM - 1), even.shape)
                result = scalar.max(result, tl.gather(even, neighbours, 0))
            pooled = released(result, STORED)
            store(out, (pooled,), (picture * height + top + (step + 1 - WINDOW) // 2) * width + left, c, kept, live)
            if WINDOW == 3:
                even, odd = values[0], values[1]
            else:
                even, odd = lowest, lowest
    release(schedule)


def suits(conv: ConvProblem, pool: Window) -> bool:
    operand, *others = conv.operands
    window, x = operand.window, operand.x
    if others or conv.groups > 1 or len(window.size) != 2 or not conv.element.is_half or max(window.dilations) > 1:
        return False
    in_a_row = x.layout.strides[3] == operand.channels in (4, 8, 16) and window.size[1] * operand.channels <= _DEEPEST
    halves = pool.size in ((2, 2), (3, 3)) and pool.strides == (2, 2) and pool.dilations == (1, 1)
    short = window.strides[0] <= 2 and window.strides[0] < window.size[0] <= 4 * window.strides[0]
    return in_a_row and short and halves and all(before <= 1 for before, _ in pool.pads)


@dataclass(frozen=True)
class PooledConvolution(Layers):
    conv: ConvProblem
    pool: Window
    out: Epilogue
    stored: str
    """The type of element that the convolution's result would have been stored in."""

    @property
    def _depth(self) -> int:
        """Of one row of the window."""
        operand = self.conv.operands[0]
        return side(operand.window.size[1] * operand.channels, self.conv.element)

    def grid(self, config: FusedConfig) -> Shape:
        batch, _, height, width = self.out.frame.shape
        tiles = cdiv(width, config.rows + 2 - self.pool.size[0])
        return batch * cdiv(height, config.spread) * tiles, cdiv(self.out.width, config.columns)

    def traffic(self, config: FusedConfig) -> float:
        return self._bytes

    @cached_property
    def _bytes(self) -> int:
        return traffic_of((self.conv, self.out))

    def together(self, config: FusedConfig, target: Target) -> int:
        shared = (
            self.conv.operands[0].window.strides[0]
            * self._depth
            * 4
            * (config.rows * config.stages + 2 * config.columns)
        )
        return min(target.shared_memory // (shared + 4096), 2 + (config.columns < 32))

    def tiles(self, target: Target) -> Iterator[FusedConfig]:
        height = self.out.frame.shape[2]
        for columns, stages in (32, 3), (32, 4), (16, 4):
            config = FusedConfig(64, min(columns, side(self.out.width, self.conv.element)), 4, stages, height)
            if columns == 16 or (target.arch == 90 and self.stored not in ("bf16", "fp32")):  # Others would spill.
                room = target.sms * self.together(config, target) // math.prod(self.grid(config))
                yield config._replace(spread=cdiv(height, max(room, 1)))

    def times(self, config: FusedConfig) -> tuple[Sequence[float], float]:
        window = self.conv.operands[0].window
        steps = 2 * config.spread + self.pool.size[0] - 2 + (window.size[0] - 1) // window.strides[0]
        products = 8 * config.rows * (window.strides[0] * self._depth + 16) * config.columns
        return [steps * products / 1e6 * COSTS.pooled_products], COSTS.pooled_wave + steps * COSTS.pooled_step

    def call(self, config: FusedConfig) -> Call:
        (top, _), (left, _) = self.pool.pads
        source = source_of(self.conv.operands[0], self._depth, fixed=True)
        arguments = {
            "source": source._replace(axes=()),
            "down": source.axes[0],
            "across": source.axes[1],
            "inner": self.conv.out,
            "columns": columns_of(self.conv.filters, self.out.width, config.columns),
            "out": self.out,
            "height": Size(self.out.frame.shape[2]),
            "width": Size(self.out.frame.shape[3]),
            "run": Size(config.spread),
            "WINDOW": self.pool.size[0],
            "PADS": 2 * top + left,
            "BM": config.rows,
            "BK": self._depth,
            "STORED": self.stored,
            "ELEMENT": self.conv.element,
        }
        return Call(conv_pool, self.grid(config), arguments, config.warps, config.stages, cached=True)

    @property
    def flops(self) -> int:
        return self.conv.flops
