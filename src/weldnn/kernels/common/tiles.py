"""Tiles for kernels that are bound by memory."""

from typing import NamedTuple

import triton

from weldnn.kernels.common.access import Epilogue
from weldnn.kernels.common.call import Aligned, Call, Size, Target, cdiv, power_of_two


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
    if height * width > 4096 * target.sms:
        shapes = [(1024, 4), (2048, 4), (4096, 8), (4096, 4)]
    widths = (tile_width(width, min(size, max(widest, size // power_of_two(height)))) for size, _ in shapes)
    return [Tile(size // columns, columns, warps) for (size, warps), columns in zip(shapes, widths, strict=True)]


def transposes(out: Epilogue) -> bool:
    """Whether a tensor that varies along the columns is contiguous along the rows."""
    modes = (out.frame.modes(tensor.layout) for tensor in out.tensors)
    return any(rows and rows[-1].stride == 1 and any(mode.stride for mode in columns) for rows, columns in modes)


def tiled(function: triton.JITFunction, out: Epilogue, config: Tile, **arguments: object) -> Call:
    """The call of a kernel with one program for each tile of its epilogue's frame."""
    height, width = out.frame.height, out.width
    common = {"out": out, "height": Aligned(height), "width": Aligned(width), "BM": config.rows, "BN": config.columns}
    if not transposes(out):
        common["height"] = Size(height)
    return Call(function, (cdiv(height, config.rows) * cdiv(width, config.columns),), common | arguments, config.warps)
