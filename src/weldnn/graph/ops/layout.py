"""Channels last, for models that have them so. The graph's windows take channels first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.graph.core import Value
from weldnn.graph.ops.shape import Transpose
from weldnn.graph.types import TensorType, require


@dataclass(frozen=True)
class MoveChannels(Transpose):
    """A transpose that a reader put beside a window. `passes/channels_last.py` makes such transposes cancel."""

    def bind(self, types: Sequence[TensorType]) -> MoveChannels:
        return self


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_first(x: Value) -> Value:
    require(x.rank >= 4, f"the input must be batch, 2 or 3 spatial axes and channels, not of rank {x.rank}")
    return x.builder.apply(MoveChannels(to_first(x.rank)), x)


def channels_last(x: Value) -> Value:
    return x.builder.apply(MoveChannels(to_last(x.rank)), x)
