"""Masks and maps at their pictures' own resolution. Each element of the result looks up the rectangle that it is in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.ops.heads import WORD, Paste
from weldnn.kernels.common.call import Call, Real, Size, Target, Task, Written, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor


@triton.jit
def _between(pixel: tl.tensor, scale: tl.tensor, offset: tl.tensor, size: int) -> tl.tuple:
    """The two cells of the map round a pixel, and the second's weight."""
    at = tl.minimum(tl.maximum(pixel.to(tl.float32) * scale + offset, 0.0), size - 1.0)
    before = at.to(tl.int32)
    return before, tl.minimum(before + 1, size - 1), at - before.to(tl.float32)


@triton.jit
def _sample(lines: tl.tuple, across: tl.tuple, live: tl.tensor) -> tl.tensor:
    upper, lower, weight = lines
    a, b = tl.load(upper + across[0], live, 0.0), tl.load(upper + across[1], live, 0.0)
    c, d = tl.load(lower + across[0], live, 0.0), tl.load(lower + across[1], live, 0.0)
    above, below = a + (b - a) * across[2], c + (d - c) * across[2]
    return above + (below - above) * weight


@triton.jit
def paste(
    schedule: tl.tensor,
    maps: tl.tensor,
    places: tl.tensor,
    frames: tl.tensor,
    out: tl.tensor,
    length: int,
    rectangles: int,
    steps: int,
    height: int,
    width: int,
    boundary: float,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = begin(schedule) * BLOCK + tl.arange(0, BLOCK)
    which, step = at * 0, (steps * 0 + 1) << (steps - 1)
    for _ in range(steps):  # The last that starts here or before.
        inside = which + step < rectangles
        which = tl.where(inside & (tl.load(places + (which + step) * 6 + 1, inside, 0) <= at), which + step, which)
        step = step >> 1
    place, frame = places + which * 6, frames + which * 4
    own, columns = at - tl.load(place + 1).to(at.dtype), tl.load(place + 4).to(at.dtype)
    pitch = tl.maximum((columns + PIXELS - 1) // PIXELS, 1)
    y, x = own // pitch, own % pitch * PIXELS
    live = (at < length) & (y < tl.load(place + 5)) & (x < columns)
    down = _between(y + tl.load(place + 3).to(at.dtype), tl.load(frame + 1), tl.load(frame + 3), height)
    source = maps + tl.load(place) * height * width
    lines = source + down[0] * width, source + down[1] * width, down[2]
    left, scale, offset = x + tl.load(place + 2).to(at.dtype), tl.load(frame), tl.load(frame + 2)
    if PIXELS == 1:
        result = _sample(lines, _between(left, scale, offset, width), live)
    else:
        result = tl.zeros((BLOCK,), tl.int32)
        for bit in range(tl.max(tl.where(live, PIXELS, 0))):
            above = _sample(lines, _between(left + bit, scale, offset, width), live) > boundary
            result |= (above & live & (x + bit < columns)).to(tl.int32) << bit
    tl.store(out + at, result, at < length)


class Block(NamedTuple):
    elements: int


@dataclass(frozen=True)
class Pasting(Task[Block]):
    """Its tensors are dense."""

    tunable: ClassVar[bool] = False
    op: Paste
    maps: Tensor
    places: Tensor
    frames: Tensor
    out: Tensor

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(min(power_of_two(self.op.length), 1 << 15) if target.interpreted else 128)]

    def call(self, config: Block) -> Call:
        arguments = {
            "maps": self.maps,
            "places": self.places,
            "frames": self.frames,
            "out": Written(self.out),
            "length": Size(self.op.length),
            "rectangles": Size(self.places.shape[0]),
            "steps": Size(self.places.shape[0].bit_length()),
            "height": Size(self.maps.shape[1]),
            "width": Size(self.maps.shape[2]),
            "boundary": Real(self.op.boundary or 0),
            "PIXELS": 1 if self.op.boundary is None else WORD,
            "BLOCK": config.elements,
        }
        return Call(paste, (cdiv(self.op.length, config.elements),), arguments)
