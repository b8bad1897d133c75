"""A convolution's main loop with pointers: over taps and channels, for a tile of pixels by filters."""

from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.kernels.common.access import fetch, pass_on
from weldnn.kernels.common.call import Aligned, Size
from weldnn.kernels.common.intrinsics import dot, zeroed
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.window import Axis, origins, shifts, window_axes
from weldnn.kernels.conv.problem import Operand
from weldnn.kernels.conv.split_k import share


class Source(NamedTuple):
    """An `Operand` as the kernel takes it."""

    x: Tensor | int
    """0 if the kernel makes the pixels itself."""
    w: Tensor
    kilobytes: Size
    """Of the weights."""
    picture: Size | int
    """The stride between pictures; with no axes, between pixels."""
    axes: tuple[Axis, ...]
    channels: Size | int
    taps: int
    padded: bool
    whole: bool
    """Whether each step of the loop lies within one tap."""
    ragged: bool
    """Whether the loop's last step runs past the depth."""


@triton.jit
def locate(source: tl.tuple, m: tl.tensor) -> tl.tuple:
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
    """A tap's offset from its window's start, and its bits among those of `locate`."""
    places = shifts(tap, source.axes)
    offset = tap * 0
    bits = tap * 0
    for i in tl.static_range(len(places)):
        offset += places[i] * (source.axes[i].dilation * source.axes[i].pitch)
        if source.padded:
            bits = (bits << source.axes[i].taps) | (1 << places[i])
    return offset, bits


@triton.jit
def _made(
    before: tl.tuple, source: tl.tuple, pixels: tl.tensor, offset: tl.tensor, deep: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The pixels as an epilogue gives them. They are a matrix, or a picture with its channels padded to four."""
    if len(source.axes) == 0:
        m, c, rows = pixels, offset, pixels >= 0
    else:
        m, c, rows = (pixels + offset) >> 2, offset & 3, inside & deep
    columns = c < before[len(before) - 1]
    a = pass_on(before, (rows,), fetch(before, m, c, rows, columns), m, c, rows, columns)
    return zeroed(a, columns if len(source.axes) == 0 else rows & columns)


@triton.jit
def accumulate(
    total: tl.tensor,
    source: tl.tuple,
    before: tl.tuple,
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
        if before is not None:
            a = _made(before, source, pixels, offset, k[None, :] < depth, (located[1] & bits) == 0)
        elif source.padded and source.ragged:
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


def source_of(operand: Operand, depth: int, in_memory: bool = True, fixed: bool = False) -> Source:
    """With `fixed`, the channels and the window's steps are compiled in."""
    x, flat = operand.x, operand.pixel_pitch
    return Source(
        x=x if in_memory else 0,
        w=operand.w,
        kilobytes=Size(operand.kilobytes),
        picture=Aligned(x.layout.strides[0] if flat is None else flat) if in_memory or flat is None else 1,
        axes=window_axes(operand.window, x.shape[2:], x.layout.strides[2:], fixed) if flat is None else (),
        channels=operand.channels if fixed else Aligned(operand.channels),
        taps=operand.window.taps,
        padded=any(map(any, operand.window.pads)),
        whole=operand.window.taps == 1 or operand.channels % depth == 0,
        ragged=operand.depth % depth != 0,
    )
