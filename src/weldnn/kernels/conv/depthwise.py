"""Depthwise convolution. A thread slides down several output rows, so that it loads each input row once for them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.window import Window
from weldnn.kernels.common.access import Epilogue, fetch, finish, tile
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, Task, cdiv
from weldnn.kernels.common.intrinsics import load_numbers, prefetch, program, release, spend_registers, wait
from weldnn.kernels.common.tensor import Tensor, traffic_of
from weldnn.kernels.common.tiles import tile_width, tiles
from weldnn.kernels.common.window import UNIT_AXIS, check_axes, window_axes
from weldnn.kernels.conv.costs import at_memory_speed


class Config(NamedTuple):
    rows: int
    columns: int
    warps: int
    run: int
    """Output rows for each thread."""


@triton.jit
def depthwise(
    schedule: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tuple,
    depth: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    picture: int,
    strips: int,
    width: int,
    readable: int,
    tap_pitch: int,
    kilobytes: int,
    zero: float,
    MULTIPLIER: tl.constexpr,
    RUN: tl.constexpr,
    UNROLL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A tile's rows are strips of `RUN` pixels, one below the other. `w` is float32, (taps, channels)."""
    prefetch(schedule, w, kilobytes)
    strip, c, rows, columns = tile(program(schedule), strips, width, BM, BN)
    runs = (down.output + RUN - 1) // RUN
    left, rest = strip % across.output, strip // across.output
    top, plane = rest % runs * RUN, rest // runs
    m = (plane * down.output + top) * across.output + left
    front = plane % depth.output * depth.step - depth.pad
    first = top * down.step - down.pad
    left = left * across.step - across.pad
    start = x + (plane // depth.output * picture + front * depth.pitch + first * down.pitch + left * across.pitch)
    start += c // MULTIPLIER
    weights = tl.broadcast_to(w + c, (BM, BN))
    live = c < readable
    if across.taps > UNROLL and RUN <= 4:  # A wide window. Longer runs are for many pixels.
        spend_registers()
    wait(schedule)

    totals: tl.tuple = ()
    operands: tl.tuple = ()
    for row in tl.static_range(RUN):
        totals = totals + (tl.zeros((BM, BN), tl.float32),)
        operands = operands + (fetch(out, m + row * across.output, c, rows & (top + row < down.output), columns),)
    for tap in tl.range(depth.taps * across.taps, loop_unroll_factor=UNROLL):
        z, s = tap // across.taps, tap % across.taps
        inside = rows & ((left + s * across.dilation).to(tl.uint32) < across.size)
        inside &= (front + z * depth.dilation).to(tl.uint32) < depth.size
        column = start + (z * depth.dilation * depth.pitch + s * across.dilation * across.pitch)
        pixels: tl.tuple = ()
        factors: tl.tuple = ()
        updated: tl.tuple = ()
        for j in tl.static_range((RUN - 1) * down.step + down.taps):
            here = inside & ((first + j * down.dilation).to(tl.uint32) < down.size)
            pixels = pixels + (load_numbers(column + j * down.dilation * down.pitch, here & live, zero),)
        for r in tl.static_range(down.taps):
            factors = factors + (tl.load(weights + ((z * down.taps + r) * across.taps + s) * tap_pitch, live),)
        for row in tl.static_range(RUN):
            total = totals[row]
            for r in tl.static_range(down.taps):
                total += pixels[row * down.step + r] * factors[r]
            updated = updated + (total,)
        totals = updated
    release(schedule)
    for row in tl.static_range(RUN):
        finish(
            out, (totals[row],), operands[row], m + row * across.output, c, rows & (top + row < down.output), columns
        )


@functools.lru_cache(maxsize=512)
def _tiles(width: int, size: int, run: int, sums: int) -> list[Config]:
    configs = []
    for warps, vector, widest in (4, 16 // size, 64), (4, 4, 64), (2, 4, 32), (4, 2, 64):
        columns = tile_width(width, widest)
        if columns > 16 and width % columns and width % 16 == 0:
            columns = math.gcd(width, columns)
        if run * vector <= sums:
            configs.append(Config(32 * warps * vector // columns, columns, warps, run))
    return configs


def _ranked(programs: list[tuple[Config, int]], enough: float) -> list[Config]:
    """Those with enough programs, and if they are few, those with the most."""
    ample = [config for config, count in programs if count >= enough]
    if len(ample) > 5:
        return list(dict.fromkeys(ample[:10]))
    return list(dict.fromkeys(ample + [config for config, _ in sorted(programs, key=lambda pair: pair[1])[:-7:-1]]))


@dataclass(frozen=True)
class Depthwise(Task[Config]):
    x: Tensor
    w: Tensor
    """(1, filters, ...), channels last."""
    window: Window
    out: Epilogue
    zero: int = 0
    """Of an 8-bit input."""

    def check_limits(self) -> None:
        check_axes(self.window, self.x.shape[2:])

    def _strips(self, run: int) -> int:
        height = (1, *self.window.output(self.x.shape[2:]))[-2]
        return self.out.frame.height // height * cdiv(height, run)

    def configs(self, target: Target) -> Sequence[Config]:
        if target.interpreted:
            run = self._runs()[0]
            return [Config(*tiles(self._strips(run), self.out.width, target)[0], run)]
        is_small = self.out.frame.height * self.out.width <= 4096 * target.sms
        ranked = _ranked(self._programs(target), 2 * target.sms)
        return list(dict.fromkeys(self._for_few_pixels(target) + ranked)) if is_small else ranked

    def usual(self, target: Target) -> Sequence[Config]:
        """The choices for 16 times fewer pixels to 16 times more."""
        programs = self._programs(target)
        firsts = [_ranked(programs, 2 * target.sms * 2 ** (n / 4))[0] for n in range(-16, 17)]
        return list(dict.fromkeys(firsts + self._for_few_pixels(target)))

    def estimate(self, target: Target) -> float:
        return at_memory_speed(traffic_of(self), 1.5 + self.flops / (1.1e5 * target.sms))

    def _runs(self) -> list[int]:
        window, output = self.window, (1, *self.window.output(self.x.shape[2:]))
        if not (len(output) > 2 and window.dilations[-2] == 1 and window.size[-2] > window.strides[-2]):
            return [1]
        return [run for run in (4, 2, 7, 8, 1) if cdiv(output[-2], run) * run <= 1.15 * output[-2]]

    def _for_few_pixels(self, target: Target) -> list[Config]:
        """A wide window is then bound by one thread's work, which is least for two rows of two channels."""
        suits = target.arch == 90 and self.window.taps > 9 and 2 in self._runs()
        return _tiles(self.out.width, self.x.element.size, 2, 4) if suits else []

    def _programs(self, target: Target) -> list[tuple[Config, int]]:
        """Each configuration, the best for a large tensor first, with the programs that it takes."""
        width, sums = self.out.width, 16 if target.arch != 90 and self.out.scatters else 32  # More would spill.
        programs = []
        for run in self._runs():
            strips = self._strips(run)
            for config in _tiles(width, self.x.element.size, run, sums):
                programs.append((config, cdiv(strips, config.rows) * cdiv(width, config.columns)))
        if target.arch == 90:  # There, four channels to a thread and long runs were timed to be fastest.
            programs.sort(
                key=lambda pair: (
                    pair[0].run != 7,
                    pair[0].run != 4,
                    pair[0].rows * pair[0].columns != 128 * pair[0].warps,
                )
            )
        return programs

    def call(self, config: Config) -> Call:
        x, width, strips = self.x, self.out.width, self._strips(config.run)
        depth, down, across = (UNIT_AXIS, UNIT_AXIS, *window_axes(self.window, x.shape[2:], x.layout.strides[2:]))[-3:]
        multiplier = self.w.shape[1] // x.shape[1]
        arguments = {
            "x": x,
            "w": self.w,
            "out": self.out,
            "depth": depth,
            "down": down,
            "across": across._replace(pitch=x.layout.strides[-1]),
            "picture": Aligned(x.layout.strides[0]),
            "strips": Size(strips),
            # What follows from the channels is compiled in. It is the same at every input size, and saves a third.
            "width": width,
            "readable": min(x.width * multiplier, self.w.width),
            "tap_pitch": self.w.width,
            "kilobytes": Size(self.w.storage.nbytes >> 10 if self.w.storage.kind == "constant" else 0),
            "zero": Real(self.zero) if self.zero else 0.0,
            "MULTIPLIER": multiplier,
            "RUN": config.run,
            "UNROLL": across.taps if self.window.taps <= 27 else 1,
            "BM": config.rows,
            "BN": config.columns,
        }
        return Call(depthwise, (cdiv(strips, config.rows) * cdiv(width, config.columns),), arguments, config.warps)

    @property
    def flops(self) -> int:
        return 2 * self.out.frame.height * self.out.frame.width * self.window.taps
