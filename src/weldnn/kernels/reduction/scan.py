"""Running sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from weldnn.kernels.common.access import Epilogue, Reader, read, store
from weldnn.kernels.common.call import Aligned, Call, Size, Target, Task, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tiles import Tile


@triton.jit
def running_sum(
    schedule: tl.tensor, x: tl.tuple, out: tl.tuple, height: int, width: int, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    """A program goes along its rows from end to end."""
    index = begin(schedule)
    m = (index * BM + tl.arange(0, BM))[:, None]
    rows = m < height
    carried = widen(tl.zeros((BM, 1), x[1].dtype.element_ty))
    for first in range(0, width, BN):
        c = (first + tl.arange(0, BN).to(index.dtype))[None, :]
        value = widen(read(x, m, c, rows, c < width))
        store(out, ((carried + tl.cumsum(value, 1)).to(value.dtype),), m, c, rows, c < width)
        carried = (carried + tl.sum(value, 1, keep_dims=True)).to(value.dtype)


@dataclass(frozen=True)
class RunningSum(Task[Tile]):
    x: Reader
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        columns = min(power_of_two(self.x.frame.width), 1024)
        size = 1 << 16 if target.interpreted else 1024
        return [Tile(min(size // columns, power_of_two(self.x.frame.height)), columns, 4)]

    def call(self, config: Tile) -> Call:
        height, width = self.x.frame.height, self.x.frame.width
        arguments = {"x": self.x, "out": self.out, "height": Size(height), "width": Aligned(width)}
        tile = {"BM": config.rows, "BN": config.columns}
        return Call(running_sum, (cdiv(height, config.rows),), arguments | tile, config.warps)
