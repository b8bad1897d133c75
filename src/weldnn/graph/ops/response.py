"""Dividing elements by the size of their neighbours."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.types import require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class LocalResponse(Composite):
    """`x / (bias + alpha * mean(x²)) ^ beta`, over `size` neighbouring channels or a square of that side in a plane."""

    size: int
    alpha: float
    beta: float
    bias: float = 1.0
    across_channels: bool = True

    def expand(self, b: Tracer, x: Value) -> Value:
        require(x.rank >= 2 and self.size > 0, f"cannot normalise {x.shape} over {self.size} neighbours")
        before, after = (self.size - 1) // 2, self.size // 2
        if self.across_channels:
            # The squares come after the padding, so that they stay in registers.
            padded = b.pad(x, [(0, 0), (before, after), *[(0, 0)] * (x.rank - 2)])
            neighbours = (b.slice(padded, 1, start, start + x.shape[1]) for start in range(self.size))
            energy = functools.reduce(operator.add, (y * y for y in neighbours)) * (self.alpha / self.size)
        else:
            energy = b.average_pool(
                x * x * self.alpha, self.size, stride=1, padding=[(before, after)], count_padding=True
            )
        return x * b.map("pow", energy + self.bias, -self.beta)


@dataclass(frozen=True)
class UnitLength(Composite):
    """`x / sqrt(sum(x²) + eps)` over these axes."""

    axes: tuple[int, ...]
    eps: float = 0.0

    def expand(self, b: Tracer, x: Value) -> Value:
        require(self.eps >= 0, "eps must not be negative")
        return x / b.map("sqrt", b.reduce(x * x, "sum", self.axes) + self.eps)
