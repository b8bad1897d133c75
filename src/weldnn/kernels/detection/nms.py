"""Greedy non-maximum suppression, with one program for each row of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import I32
from weldnn.graph.ops.detection import Suppress
from weldnn.graph.types import require
from weldnn.kernels.common.access import Epilogue, Reader, read, store
from weldnn.kernels.common.call import Call, Real, Scratch, Size, Target, Task
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor


@triton.jit
def overlap_of(these: tl.tuple, those: tl.tuple) -> tl.tensor:
    """Intersection over union, which is 0 for a box without area."""
    left, top, right, bottom = these
    x1, y1, x2, y2 = those
    width = tl.minimum(right, x2) - tl.maximum(left, x1)
    height = tl.minimum(bottom, y2) - tl.maximum(top, y1)
    areas = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)
    ratio = tl.math.div_rn(width * height, areas - width * height)
    return tl.where((width > 0) & (height > 0) & (ratio > 0), ratio, 0.0)


@triton.jit
def _worse(worst: tl.tensor, tile: tl.tuple, box: tl.tensor) -> tl.tensor:
    """Raises `worst` to each box's intersection over union with the one that `box` points to."""
    return tl.maximum(worst, overlap_of(tile, (tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3))))


@triton.jit
def suppress(
    schedule: tl.tensor,
    boxes: tl.tensor,
    candidates: tl.tuple,
    out: tl.tuple,
    chosen: tl.tensor,
    length: int,
    limit: int,
    overlap: float,
    eta: float,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of boxes stays in registers, and a loop step keeps one of them.

    If a row is longer than a tile, `chosen` lists the boxes kept so far, for the later tiles to compare with.
    """
    row = begin(schedule)
    m = row + tl.zeros((1, 1), row.dtype)
    own = boxes + row * length * 4
    count, threshold = row * 0, overlap
    for start in range(0, length, BLOCK):
        c = (start + row * 0 + tl.arange(0, BLOCK))[None, :]
        free = read(candidates, m, c, m >= 0, c < length) != 0
        at = own + c * 4
        tile = (
            tl.load(at, free, 0.0),
            tl.load(at + 1, free, 0.0),
            tl.load(at + 2, free, 0.0),
            tl.load(at + 3, free, 0.0),
        )
        worst, kept = tl.full((1, BLOCK), float("-inf"), tl.float32), tl.zeros((1, BLOCK), tl.int1)
        best = tl.min(tl.where(free, c, length))
        if chosen is not None:
            tl.debug_barrier()  # One thread wrote the list, and all read it.
            for earlier in range(tl.where((best < length) & (count < limit), count, 0)):
                worst = _worse(worst, tile, own + tl.load(chosen + row * limit + earlier).to(row.dtype) * 4)
            best = tl.min(tl.where(free & (worst <= threshold), c, length))
        while (best < length) & (count < limit):
            if chosen is not None:
                tl.store(chosen + row * limit + count, best)
            kept |= c == best
            count += 1
            worst = _worse(worst, tile, own + best * 4)
            threshold = tl.where(threshold > 0.5, threshold * eta, threshold)
            best = tl.min(tl.where(free & (c > best) & (worst <= threshold), c, length))
        store(out, (kept,), m, c, m >= 0, c < length)


class Block(NamedTuple):
    boxes: int
    warps: int


@dataclass(frozen=True)
class Suppression(Task[Block]):
    tunable: ClassVar[bool] = False
    op: Suppress
    boxes: Tensor
    """Dense, in float32."""
    candidates: Tensor
    out: Epilogue

    def check_limits(self) -> None:
        require(self.out.frame.width < 1 << 31, f"the GPU suppresses fewer than 2³¹ boxes, not {self.out.frame.width}")

    def configs(self, target: Target) -> Sequence[Block]:
        # Within one warp, finding the next box needs no barrier.
        return [Block(128, 1) if self.out.frame.width <= 128 else Block(512, 4)]

    def call(self, config: Block) -> Call:
        rows, length = self.out.frame.height, self.out.frame.width
        limit = length if self.op.limit is None else min(self.op.limit, length)
        arguments = {
            "boxes": self.boxes,
            "candidates": Reader(self.candidates, self.out.frame),
            "out": self.out,
            "chosen": Scratch(I32, max(1, rows * limit)) if length > config.boxes else None,
            "length": Size(length),
            "limit": Size(limit),
            "overlap": Real(self.op.overlap),
            "eta": Real(self.op.eta),
            "BLOCK": config.boxes,
        }
        return Call(suppress, (rows,), arguments, config.warps)
