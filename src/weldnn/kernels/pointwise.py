"""The kernel that is only an epilogue: eltwise operations, activations, casts and copies between layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.kernels.access import Epilogue, Frame, store, tile
from weldnn.kernels.call import Aligned, Call, Size, Target, Task, cdiv, power_of_two
from weldnn.kernels.intrinsics import begin
from weldnn.kernels.tensor import Tensor


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def tile_width(width: int, most: int) -> int:
    """A power of two that covers `width` in one tile, or in several with little waste."""
    fits = min(power_of_two(width), most)
    while fits > 32 and cdiv(width, fits) * fits > 1.15 * width:
        fits //= 2
    return fits


def tiles(height: int, width: int, target: Target, widest: int = 4096) -> list[Tile]:
    """Candidates for a kernel that is bound by memory. A small tensor takes small tiles, to spread over the GPU."""
    if target.interpreted:
        columns = min(power_of_two(width), 1 << 16)
        return [Tile(min(power_of_two(height), (1 << 16) // columns), columns, 4)]
    shapes = [(1024, 4), (2048, 4), (512, 2), (4096, 8), (256, 2)]
    if height * width > 4096 * target.processors:
        shapes = [(1024, 4), (2048, 4), (4096, 8), (4096, 4)]
    widths = (tile_width(width, min(size, max(widest, size // power_of_two(height)))) for size, _ in shapes)
    return [Tile(size // columns, columns, warps) for (size, warps), columns in zip(shapes, widths, strict=True)]


def _transposes(out: Epilogue) -> bool:
    """Whether a tensor that varies along the columns is contiguous along the rows."""
    modes = (out.frame.modes(tensor.layout) for tensor in out.tensors)
    return any(rows and rows[-1].stride == 1 and any(mode.stride for mode in columns) for rows, columns in modes)


def tiled(function: triton.JITFunction, out: Epilogue, config: Tile, **arguments: object) -> Call:
    """The call of a kernel with one program for each tile of its epilogue's frame."""
    height, width = out.frame.height, out.width
    common = {"out": out, "height": Aligned(height), "width": Aligned(width), "BM": config.rows, "BN": config.columns}
    if not _transposes(out):
        common["height"] = Size(height)
    return Call(function, (cdiv(height, config.rows) * cdiv(width, config.columns),), common | arguments, config.warps)


def frame_for(outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> Frame:
    """Columns along the outputs' innermost axes, as many of them as every tensor has in one run."""
    leader = max(outputs, key=lambda tensor: tensor.lanes)
    shape, rows = leader.shape, list(leader.layout.order)
    layouts = [tensor.layout.broadcast(shape) for tensor in (*outputs, *operands)]
    columns = [rows.pop(rows.index(1) if leader.lanes else -1)] if rows else []
    while rows and not leader.lanes and all(len(layout.modes([rows[-1], *columns])) <= 1 for layout in layouts):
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
        return tiles(self.out.frame.height, self.out.width, target, 32 if _transposes(self.out) else 4096)

    def call(self, config: Tile) -> Call:
        return tiled(pointwise, self.out, config)
