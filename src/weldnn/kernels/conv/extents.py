"""A convolution as the searches for its configuration see it."""

from typing import NamedTuple

from weldnn.graph.elements import Element
from weldnn.graph.window import Window
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.problem import ConvProblem


class Extents(NamedTuple):
    """All that the choice for a problem depends on. Layers that agree in it share one search."""

    pixels: int
    width: int
    groups: int
    element: Element
    windows: tuple[Window, ...]
    channels: tuple[int, ...]
    depths: tuple[int, ...]
    residuals: tuple[int, ...]
    scatters: bool
    sums: int
    """How many it keeps apart for each result."""
    by_column: int
    effort: int
    """The epilogue's instructions for each result, roughly."""
    traffic: int
    made: bool
    """Whether the pixels are worked out as they are loaded."""
    tma_sizes: tuple[int, ...]
    """Empty if TMA does not suit it."""

    @classmethod
    def of(cls, problem: ConvProblem) -> "Extents":
        out, sizes = problem.out, tma.sizes(problem) if tma.suits(problem) else ()
        windows, channels, depths = zip(*[(x.window, x.channels, x.depth) for x in problem.operands], strict=True)
        traffic = sum([x.nbytes for x in out.tensors] + [x.x.nbytes + x.w.nbytes for x in problem.operands])
        common = problem.pixels, problem.width, problem.groups, problem.element
        of_operands = windows, channels, depths
        of_epilogue = out.residuals, out.scatters, out.values, out.by_column, out.effort
        return cls._make((*common, *of_operands, *of_epilogue, traffic, bool(problem.before), sizes))
