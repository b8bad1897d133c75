"""The positions at which a mask holds. One launch counts each block's, and the next writes them in order."""

from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl

from weldnn.kernels.common.call import Call, Size, Task, Written
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor

BLOCK = 2048


@triton.jit
def tally(
    schedule: tl.tensor, mask: tl.tensor, tallies: tl.tensor, length: int, pitch: int, BLOCK: tl.constexpr
) -> None:
    block = begin(schedule)
    at = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(tallies + block, tl.sum((tl.load(mask + at * pitch, at < length, 0) != 0).to(tl.int32)))


@triton.jit
def compact(
    schedule: tl.tensor,
    mask: tl.tensor,
    tallies: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    length: int,
    pitch: int,
    capacity: int,
    step: int,
    BLOCK: tl.constexpr,
) -> None:
    """Each program also clears what is left over of its own block of `positions`."""
    block, blocks = begin(schedule), (length + BLOCK - 1) // BLOCK
    before, total = block * 0, block * 0
    for start in range(0, blocks, BLOCK):
        others = start + block * 0 + tl.arange(0, BLOCK)
        theirs = tl.load(tallies + others, others < blocks, 0).to(block.dtype)
        before += tl.sum(tl.where(others < block, theirs, 0))
        total += tl.sum(theirs)
    at = block * BLOCK + tl.arange(0, BLOCK)
    holds = tl.load(mask + at * pitch, at < length, 0) != 0
    place = before + tl.cumsum(holds.to(tl.int32), 0) - 1
    tl.store(positions + place * step, at.to(tl.int64), holds & (place < capacity))
    tl.store(positions + at * step, 0, (at >= total) & (at < capacity))
    if block == 0:
        tl.store(count, tl.minimum(total, capacity).to(tl.int64))


@dataclass(frozen=True)
class Tally(Task[tuple[()]]):
    tunable: ClassVar[bool] = False
    mask: Tensor
    tallies: Tensor

    def call(self, config: tuple[()]) -> Call:
        return Call(tally, self.tallies.shape, {"tallies": Written(self.tallies), **_of_mask(self.mask)})


@dataclass(frozen=True)
class Compact(Task[tuple[()]]):
    tunable: ClassVar[bool] = False
    mask: Tensor
    tallies: Tensor
    positions: Tensor
    count: Tensor

    def call(self, config: tuple[()]) -> Call:
        arguments = {
            "tallies": self.tallies,
            "positions": Written(self.positions),
            "count": Written(self.count),
            "capacity": Size(self.positions.shape[0]),
            "step": Size(self.positions.layout.strides[0]),
        }
        return Call(compact, self.tallies.shape, arguments | _of_mask(self.mask))


def _of_mask(mask: Tensor) -> dict[str, object]:
    return {"mask": mask, "length": Size(mask.shape[0]), "pitch": Size(mask.layout.strides[0]), "BLOCK": BLOCK}
