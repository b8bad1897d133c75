"""1x1 convolutions of pixels that a kernel already holds, and what the kernels that fuse layers share."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import Element
from weldnn.graph.types import Shape
from weldnn.kernels.common.access import fetch, pass_on
from weldnn.kernels.common.call import Aligned, Size, Target, Task, power_of_two
from weldnn.kernels.common.intrinsics import zeroed
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.conv.costs import in_waves
from weldnn.kernels.conv.problem import ConvProblem, Operand

RANKED = 8
"""How many of the estimate's best configurations are timed."""


class Filters(NamedTuple):
    w: Tensor
    kilobytes: Size
    channels: Aligned
    number: Size
    depth: int
    """The channels, as the side of a tile."""
    ragged: bool
    """Whether a tile runs past the channels."""


class Columns(NamedTuple):
    """A result's channels."""

    number: Aligned
    width: Aligned
    """With the padding that is stored."""
    block: int
    ragged: bool


def side(channels: int, element: Element) -> int:
    """Of the least tile that holds these channels, and can be multiplied."""
    return max(power_of_two(channels), element.least_depth)


def filters_of(operand: Operand, depth: int) -> Filters:
    sizes = Size(operand.kilobytes), Aligned(operand.channels), Size(operand.w.shape[0])
    return Filters(operand.w, *sizes, depth, operand.channels % depth != 0)


def columns_of(count: int, width: int, block: int) -> Columns:
    return Columns(Aligned(count), Aligned(width), block, count % block != 0)


def all_columns(problem: ConvProblem) -> Columns:
    return columns_of(problem.filters, problem.width, side(problem.width, problem.element))


@triton.jit
def load_filters(filters: tl.tuple, first: int, c: tl.tensor) -> tl.tensor:
    """The channels from `first` on, down, by the filters `c`, across. Filters past the last repeat it."""
    k = first + tl.arange(0, filters.depth)[:, None]
    pointers = filters.w + tl.minimum(c, filters.number - 1) * filters.channels + k
    return tl.load(pointers, k < filters.channels, 0.0) if filters.ragged else tl.load(pointers)


@triton.jit
def handed_on(
    out: tl.tuple, values: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, stored: tl.tensor, of: tl.tuple
) -> tl.tensor:
    """Applies an epilogue, storing some rows, and gives the next layer's input, with zeros past the last channel."""
    x = pass_on(out, values, fetch(out, m, c, rows, c < of.width), m, c, stored, c < of.width)
    return zeroed(x, c < of.number) if of.ragged else x


class FusedConfig(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    spread: int = 1
    """What the kernel has each program do of the work on its pixels."""


class Layers(Task[FusedConfig]):
    """Several layers in one launch. They can also run apart, so it may have no configuration that fits."""

    @abstractmethod
    def tiles(self, target: Target) -> Iterable[FusedConfig]: ...

    @abstractmethod
    def together(self, config: FusedConfig, target: Target) -> int:
        """How many programs fit on an SM."""

    @abstractmethod
    def grid(self, config: FusedConfig) -> Shape: ...

    @abstractmethod
    def times(self, config: FusedConfig) -> tuple[Sequence[float], float]:
        """The microseconds for which a program keeps some units of its SM busy, and those for which it waits."""

    @abstractmethod
    def traffic(self, config: FusedConfig) -> float: ...

    def microseconds(self, config: FusedConfig, target: Target) -> float:
        programs, together = math.prod(self.grid(config)), self.together(config, target)
        return in_waves(programs, together, *self.times(config), self.traffic(config), target)

    def configs(self, target: Target) -> Sequence[FusedConfig]:
        if target not in (known := self.__dict__.setdefault("_configs", {})):
            fitting = {config for config in self.tiles(target) if self.together(config, target)}
            known[target] = sorted(fitting, key=lambda config: (self.microseconds(config, target), config))[:RANKED]
        return known[target]

    def estimate(self, target: Target) -> float:
        return self.microseconds(self.untuned(target), target)

    def usual(self, target: Target) -> Sequence[FusedConfig]:
        return self.configs(target)[:1]
