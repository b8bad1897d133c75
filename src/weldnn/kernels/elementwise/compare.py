"""How far two results are apart, for the tuner. It is measured on the GPU, because they can be large."""

from dataclasses import dataclass
from typing import ClassVar

import triton
import triton.language as tl

from weldnn.kernels.common.call import Call, Size, Task, Written
from weldnn.kernels.common.intrinsics import begin, widen
from weldnn.kernels.common.tensor import Tensor

PROGRAMS = 512


@triton.jit
def compare(
    schedule: tl.tensor, a: tl.tensor, b: tl.tensor, result: tl.tensor, count: int, BLOCK: tl.constexpr
) -> None:
    """Each program gives its largest difference, and the largest finite size in `a`. NaN equals NaN only."""
    index = begin(schedule)
    difference, size = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(index * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        x, y = widen(tl.load(a + at, at < count, 0.0)), widen(tl.load(b + at, at < count, 0.0))
        if x.dtype == tl.int8:
            x, y = x.to(tl.int32), y.to(tl.int32)
        apart = tl.abs((x - y).to(tl.float32))
        apart = tl.where((x == y) | ((x != x) & (y != y)), 0.0, tl.where(apart == apart, apart, float("inf")))
        difference = tl.maximum(difference, apart)
        magnitude = tl.abs(x.to(tl.float32))
        size = tl.maximum(size, tl.where(magnitude < float("inf"), magnitude, 0.0))
    tl.store(result + 2 * index, tl.max(difference))
    tl.store(result + 2 * index + 1, tl.max(size))


@dataclass(frozen=True)
class Comparison(Task[tuple[()]]):
    """Of two dense tensors of one axis. The result is float32, (PROGRAMS, 2)."""

    tunable: ClassVar[bool] = False
    a: Tensor
    b: Tensor
    result: Tensor

    def call(self, config: tuple[()]) -> Call:
        arguments = {"a": self.a, "b": self.b, "result": Written(self.result), "count": Size(self.a.shape[0])}
        return Call(compare, (PROGRAMS,), arguments | {"BLOCK": 4096}, 8)
