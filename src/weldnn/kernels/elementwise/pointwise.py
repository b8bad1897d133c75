"""The kernel that is only an epilogue: eltwise operations, activations, casts and copies between layouts."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from weldnn.kernels.common.access import Epilogue, Frame, store, tile
from weldnn.kernels.common.call import Call, Target, Task
from weldnn.kernels.common.intrinsics import begin
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.common.tiles import Tile, tiled, tiles, transposes


def frame_for(outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> Frame:
    """Columns along the outputs' innermost axes, as many of them as every tensor has in one run."""
    leader = max(outputs, key=lambda tensor: tensor.padded_to)
    shape, rows = leader.shape, list(leader.layout.order)
    layouts = [tensor.layout.broadcast(shape) for tensor in (*outputs, *operands)]
    columns = [rows.pop(rows.index(1) if leader.padded_to else -1)] if rows else []
    while rows and not leader.padded_to and all(len(layout.modes([rows[-1], *columns])) <= 1 for layout in layouts):
        columns.insert(0, rows.pop())
    # An operand that is contiguous along another axis is read well if the rows count through that one fastest.
    across = [layout.order[-1] for layout in layouts if rows and 0 not in (layout.strides[a] for a in columns)]
    if fastest := [axis for axis in across if axis in rows and shape[axis] > 1]:
        rows.append(rows.pop(rows.index(fastest[0])))
    return Frame(shape, tuple(rows), tuple(columns))


@triton.jit
def pointwise(schedule: tl.tensor, out: tl.tuple, height: int, width: int, BM: tl.constexpr, BN: tl.constexpr) -> None:
    m, c, rows, columns = tile(begin(schedule), height, width, BM, BN)
    store(out, (rows,), m, c, rows, columns)


@dataclass(frozen=True)
class Pointwise(Task[Tile]):
    out: Epilogue

    def configs(self, target: Target) -> Sequence[Tile]:
        found = tiles(self.out.frame.height, self.out.width, target, 32 if transposes(self.out) else 4096)
        is_large = self.out.frame.height * self.out.width > 16384 * target.sms
        return found[::-1] if is_large and self.out.by_column > 2 else found  # A thread's rows share those operands.

    def call(self, config: Tile) -> Call:
        return tiled(pointwise, self.out, config)
