"""A normalisation in one launch. Each program reads its group twice, and the second time finds it in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.ops.reduce import Normalize
from weldnn.kernels.common.access import Epilogue, Reader, fetch, finish
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, Task, power_of_two
from weldnn.kernels.common.intrinsics import program
from weldnn.kernels.reduction.reduce import moments


class Config(NamedTuple):
    columns: int
    warps: int


@triton.jit
def two_pass_norm(
    schedule: tl.tensor,
    x: tl.tuple,
    statistics: tl.tuple,
    out: tl.tuple,
    eps: tl.tuple,
    height: int,
    length: int,
    BN: tl.constexpr,
) -> None:
    """`out` has x and what `statistics` stored among its operands."""
    moments(schedule, x, statistics, None, None, eps, height, length, 1, False, 1, BN)
    tl.debug_barrier()
    m = (program(schedule) + tl.arange(0, 1))[:, None]
    rows, steps = m < height, (length + 2 * BN - 1) // (2 * BN)
    for step in range(steps):  # From the end, which was read last.
        c = ((steps - 1 - step) * 2 * BN + tl.arange(0, BN))[None, :]
        first, second = fetch(out, m, c, rows, c < length), fetch(out, m, c + BN, rows, c + BN < length)
        finish(out, (rows,), first, m, c, rows, c < length)
        finish(out, (rows,), second, m, c + BN, rows, c + BN < length)


@dataclass(frozen=True)
class TwoPassNorm(Task[Config]):
    op: Normalize
    x: Reader
    statistics: Epilogue
    out: Epilogue
    """In x's frame."""

    def configs(self, target: Target) -> Sequence[Config]:
        most = max(power_of_two(self.x.frame.width) // 4, 256)
        widths = dict.fromkeys(min(columns, most) for columns in (8192, 4096, 2048))
        return [Config(columns, columns // 256) for columns in widths]

    def call(self, config: Config) -> Call:
        frame = self.x.frame
        arguments = {
            "x": self.x,
            "statistics": self.statistics,
            "out": self.out,
            "eps": (Real(self.op.eps), Real(self.op.eps_outside)),
            "height": Size(frame.height),
            "length": Aligned(frame.width),
            "BN": config.columns,
        }
        return Call(two_pass_norm, (frame.height,), arguments, config.warps)
