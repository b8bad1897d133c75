"""The batched product of two tensors of any layout. A product with constant weights runs as a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import Element
from weldnn.kernels.common.access import Epilogue, Reader, filled, read, store, tile
from weldnn.kernels.common.call import Aligned, Call, Target, Task, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin, dot, narrow, no_sums, release, widen


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int


@triton.jit
def matmul(
    schedule: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    height: int,
    width: int,
    depth: int,
    CONVERT: tl.constexpr,
    ELEMENT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Every frame's rows count through the batch and then the matrix's rows."""
    index = begin(schedule)
    tiles = (height + BM - 1) // BM * ((width + BN - 1) // BN)
    matrix = index // tiles
    m, c, rows, columns = tile(index % tiles, height, width, BM, BN)
    m += matrix * height
    total = filled(a[1], 0, BM, BN) if BK == 1 else no_sums(BM, BN, ELEMENT)
    for first in range(0, depth, BK):
        k = first + tl.arange(0, BK).to(index.dtype)
        left = read(a, m, k[None, :], rows, k[None, :] < depth)
        right = read(b, matrix * depth + k[:, None], c, k[:, None] < depth, columns)
        if CONVERT:
            left, right = narrow(widen(left), ELEMENT), narrow(widen(right), ELEMENT)
        total = total + left * right if BK == 1 else dot(left, right, total, ELEMENT)
    release(schedule)
    store(out, (total,), m, c, rows, columns)


@dataclass(frozen=True)
class MatrixProduct(Task[Config]):
    a: Reader
    b: Reader
    out: Epilogue
    element: Element
    on_tensor_cores: bool = True
    """They take no integers but int8 with sums in int32. Others are multiplied one step of the depth at a time."""

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.out.frame.shape[-2], self.out.frame.width, self.a.frame.width

    def _programs(self, config: Config) -> int:
        height, width, _ = self._sizes
        return self.out.frame.height // height * cdiv(height, config.rows) * cdiv(width, config.columns)

    def configs(self, target: Target) -> Sequence[Config]:
        depth = 64 // self.element.size
        shapes = [(128, 128, depth, 8), (64, 64, 2 * depth, 4), (64, 32, 2 * depth, 4), (32, 32, 2 * depth, 4)]
        if not target.tensor_cores:
            shapes = [(64, 64, 16, 4), (64, 32, 16, 4), (32, 32, 16, 4)]
        configs = []
        for *most, warps in [(256, 256, 256, 4)] if target.interpreted else shapes:
            rows, columns, depth = (
                min(max(power_of_two(n), 16), limit) for n, limit in zip(self._sizes, most, strict=True)
            )
            depth = max(depth, self.element.least_depth) if self.on_tensor_cores else 1
            configs.append(Config(rows, columns, depth, warps if rows * columns > 8192 else 4))
        return sorted(dict.fromkeys(configs), key=lambda config: -min(self._programs(config), 2 * target.sms))

    def call(self, config: Config) -> Call:
        arguments = dict(zip(("height", "width", "depth"), map(Aligned, self._sizes), strict=True)) | {
            "a": self.a,
            "b": self.b,
            "out": self.out,
            "CONVERT": not self.a.tensor.element == self.b.tensor.element == self.element,
            "ELEMENT": self.element,
            "BM": config.rows,
            "BN": config.columns,
            "BK": config.depth,
        }
        return Call(matmul, (self._programs(config),), arguments, config.warps, 3)

    @property
    def flops(self) -> int:
        return 2 * self.out.frame.height * self.out.frame.width * self.a.frame.width
