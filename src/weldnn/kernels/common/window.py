"""A sliding window's geometry, as kernels take it."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.types import Shape, require
from weldnn.graph.window import Window
from weldnn.kernels.common.call import Aligned, Size


class Axis(NamedTuple):
    """One spatial axis."""

    output: Size | int
    size: Size | int
    pitch: Size | int
    """The input's stride in memory."""
    step: Size | int
    pad: Size | int
    dilation: Size | int
    taps: int


UNIT_AXIS = Axis(1, 1, 0, 1, 0, 1, 1)


@functools.lru_cache(maxsize=512)
def check_axes(window: Window, spatial: Shape) -> None:
    """Kernels tell padding from input by comparing positions as 32-bit numbers."""
    for size, pads, overhang in zip(spatial, window.pads, window.overhang, strict=True):
        padded = size + sum(pads) + overhang
        require(padded < 1 << 31, f"a window on the GPU slides along fewer than 2³¹ positions, not {padded}")


@functools.lru_cache(maxsize=512)
def window_axes(window: Window, spatial: Shape, pitches: Shape, fixed_steps: bool = True) -> tuple[Axis, ...]:
    """With `fixed_steps`, the window's strides and dilations are compiled in."""
    step = int if fixed_steps else Size
    axes = zip(window.output(spatial), spatial, pitches, window.strides, window.pads, window.dilations, strict=True)
    return tuple(
        Axis(Size(output), Size(size), Aligned(pitch), step(stride), Size(pads[0]), step(dilation), taps)
        for (output, size, pitch, stride, pads, dilation), taps in zip(axes, window.size, strict=True)
    )


@triton.jit
def origins(m: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """For output pixels `m`: their pictures, and along each axis where their windows start."""
    starts: tl.tuple = ()
    for i in tl.static_range(len(axes) - 1, -1, -1):
        starts = (m % axes[i].output * axes[i].step - axes[i].pad,) + starts
        m = m // axes[i].output
    return m, starts


@triton.jit
def shifts(tap: tl.tensor, axes: tl.tuple) -> tl.tuple:
    """A tap's place in the window along each axis."""
    places: tl.tuple = ()
    for i in tl.static_range(len(axes) - 1, 0, -1):
        places = (tap % axes[i].taps,) + places
        tap = tap // axes[i].taps
    return (tap,) + places
