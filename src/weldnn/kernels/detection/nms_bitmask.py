"""Greedy non-maximum suppression with no step for each box, for rows that fit one program's registers.

One launch compares all pairs and stores a bit for each. The next starts with every candidate kept, and keeps in each
round those that no better box of the round before overlaps. Round r settles every box at the end of a chain of r
overlaps, so this ends at the greedy result, and for boxes in a picture after a handful of rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.types import require
from weldnn.kernels.common.access import Epilogue, Reader, read, store
from weldnn.kernels.common.call import Call, Real, Size, Target, Task, Written, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.detection.nms import overlap_of

LENGTHS = range(129, 1025)
"""The rows that this is for. One warp goes through a shorter one quickly enough."""


def bits_shape(rows: int, length: int) -> tuple[int, int, int]:
    """Bit j of the int32 at (row, i, w) says that box `32 * w + j` comes before box i and overlaps it too much."""
    return rows, power_of_two(length), power_of_two(length) // 32


@triton.jit
def _corners(boxes: tl.tensor, index: tl.tensor, length: int) -> tl.tuple:
    at, inside = boxes + index * 4, index < length
    return (
        tl.load(at, inside, 0.0),
        tl.load(at + 1, inside, 0.0),
        tl.load(at + 2, inside, 0.0),
        tl.load(at + 3, inside, 0.0),
    )


@triton.jit
def compare_boxes(
    schedule: tl.tensor,
    boxes: tl.tensor,
    bits: tl.tensor,
    length: int,
    overlap: float,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program makes one word for each of a block of boxes."""
    index = begin(schedule)
    line = index // (PLACES // BLOCK)
    row, word, lane = line // (PLACES // 32), line % (PLACES // 32), tl.arange(0, 32)[:, None]
    mine, other = (index % (PLACES // BLOCK) * BLOCK + tl.arange(0, BLOCK))[None, :], word * 32 + lane
    own = boxes + row * length * 4
    beaten = (overlap_of(_corners(own, mine, length), _corners(own, other, length)) > overlap) & (other < mine)
    tl.store(
        bits + (row * PLACES + mine) * (PLACES // 32) + word, tl.sum(beaten.to(tl.int32) << lane, 0, keep_dims=True)
    )


@triton.jit
def settle_boxes(
    schedule: tl.tensor,
    bits: tl.tensor,
    candidates: tl.tuple,
    out: tl.tuple,
    length: int,
    limit: int,
    PLACES: tl.constexpr,
) -> None:
    """The boxes lie 32 to a line, so that a round regroups only its words, and the bits stay in their registers."""
    row = begin(schedule)
    m, c = row + tl.zeros((1, 1), row.dtype), (row * 0 + tl.arange(0, PLACES))[None, :]
    word, lane = tl.arange(0, PLACES // 32), tl.arange(0, 32)[None, :]
    free = (read(candidates, m, c, m >= 0, c < length) != 0).to(tl.int32)
    free = tl.reshape(free, (PLACES // 32, 32))
    box = row * PLACES + word[:, None] * 32 + lane
    rivals = tl.load(bits + box[:, :, None] * (PLACES // 32) + word[None, None, :])
    words, changed = tl.sum(free << lane, 1), tl.max(free)
    while changed != 0:
        beaten = tl.max(((rivals & words[None, None, :]) != 0).to(tl.int32), 2)
        now = tl.sum(tl.where(beaten != 0, 0, free) << lane, 1)
        changed = tl.max((now != words).to(tl.int32))
        words = now
    kept = tl.reshape((words[:, None] >> lane) & 1, (1, PLACES))
    if limit is not None:
        kept = tl.where(tl.cumsum(kept, 1) <= limit, kept, 0)
    store(out, (kept != 0,), m, c, m >= 0, c < length)


class Block(NamedTuple):
    boxes: int
    warps: int


@dataclass(frozen=True)
class CompareBoxes(Task[Block]):
    tunable: ClassVar[bool] = False
    boxes: Tensor
    """Dense, in float32."""
    overlap: float
    bits: Tensor

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(self.bits.shape[1] if target.interpreted else 64, 4)]

    def call(self, config: Block) -> Call:
        rows, places, words = self.bits.shape
        arguments = {
            "boxes": self.boxes,
            "bits": Written(self.bits),
            "length": Size(self.boxes.shape[-2]),
            "overlap": Real(self.overlap),
            "PLACES": places,
            "BLOCK": config.boxes,
        }
        return Call(compare_boxes, (rows * words * cdiv(places, config.boxes),), arguments, config.warps)


@dataclass(frozen=True)
class SettleBoxes(Task[Block]):
    tunable: ClassVar[bool] = False
    bits: Tensor
    candidates: Tensor
    limit: int | None
    out: Epilogue

    def check_limits(self) -> None:
        require(self.out.frame.width in LENGTHS, f"{self.out.frame.width} boxes cannot be suppressed at once")

    def configs(self, target: Target) -> Sequence[Block]:
        return [Block(self.bits.shape[1], self.bits.shape[1] // 64)]

    def call(self, config: Block) -> Call:
        frame = self.out.frame
        arguments = {
            "bits": self.bits,
            "candidates": Reader(self.candidates, frame),
            "out": self.out,
            "length": Size(frame.width),
            "limit": None if self.limit is None or self.limit >= frame.width else Size(self.limit),
            "PLACES": config.boxes,
        }
        return Call(settle_boxes, (frame.height,), arguments, config.warps)
