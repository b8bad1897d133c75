"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.ops.quantize import limits
from weldnn.graph.types import FP8, INT64, Array, Shape, TensorType, require
from weldnn.graph.window import Window

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

BAD_UNPOOL_INDEX = "an unpooling index is negative or past the end of the output"


def lowest(dtype: np.dtype) -> float:
    """What nothing of this type is less than."""
    if dtype.name == FP8:
        return limits(dtype)[0]
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def _plane_starts(shape: Shape) -> Array:
    """The flat index of each plane's first element, to broadcast against the tensor."""
    return (np.arange(shape[0] * shape[1]) * math.prod(shape[2:])).reshape(shape[:2] + (1,) * (len(shape) - 2))


@dataclass(frozen=True)
class Pool(Primitive):
    window: Window

    def bind(self, types: Sequence[TensorType]) -> Pool:
        return replace(self, window=self.window.resolve(types[0].shape[2:]))

    def pooled(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[:2] + self.window.output(x.shape[2:]))


@dataclass(frozen=True)
class MaxPool(Pool):
    """Padding never wins, the first maximum does, and NaN is the greatest. A window of padding alone has index -1."""

    indices: str = ""
    """"plane" adds each maximum's position in its channel's plane as a second output, "flat" in the whole tensor."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.dtype.kind in "fiu" or x.dtype.name == FP8, f"cannot pool {x.dtype}")
        y = self.pooled(x)
        return (y, TensorType(INT64, y.shape)) if self.indices else (y,)

    def reference(self, x: Array) -> tuple[Array, ...]:
        taps = self.window.slide(x, lowest(x.dtype))
        best = next(taps).copy()
        if not self.indices:
            for tap in taps:
                np.maximum(best, tap, out=best)
            return (best,)
        positions = self.window.slide(np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), -1)
        where = np.broadcast_to(next(positions), best.shape)
        for tap, position in zip(taps, positions, strict=True):
            wins = (position >= 0) & ((where < 0) | ((best == best) & ~(tap <= best)))
            best, where = np.where(wins, tap, best), np.where(wins, position, where)
        return best, np.where(where < 0, -1, where + (_plane_starts(x.shape) if self.indices == "flat" else 0))

    def __str__(self) -> str:
        return f"max pool {self.window}" + (" with indices" if self.indices else "")


@dataclass(frozen=True)
class AveragePool(Pool):
    count_padding: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind == "f", f"cannot average {x.dtype}")
        return self.pooled(x)

    def counts(self, spatial: Shape) -> Array:
        """How many cells each output position averages."""
        window, cells = self.window, np.ones(spatial, np.int32)
        if self.count_padding:
            window, cells = (
                replace(window, pads=((0, 0),) * len(spatial)),
                np.pad(cells, window.pads, constant_values=1),
            )
        return np.asarray(sum(window.slide(cells, 0)))

    def reference(self, x: Array) -> Array:
        return sum(self.window.slide(x, 0)) / self.counts(x.shape[2:]).astype(x.dtype)

    def __str__(self) -> str:
        return f"average pool {self.window}"


@dataclass(frozen=True)
class MaxUnpool(Primitive):
    """Writes each value at its index and zero elsewhere. Among equal indices the last wins."""

    window: Window
    """The pooling that is undone. It gives the default output size."""
    spatial: Shape | None = None
    flat: bool = False
    """Whether indices count through the whole tensor, or through one channel's plane."""

    def bind(self, types: Sequence[TensorType]) -> MaxUnpool:
        require(not self.window.same, "unpooling takes explicit padding")
        w = self.window.per_axis(types[0].rank - 2)
        axes = zip(types[0].shape[2:], w.strides, w.spans, w.pads, strict=True)
        default = tuple((n - 1) * stride + span - sum(pads) for n, stride, span, pads in axes)
        return replace(self, window=w, spatial=self.spatial or default)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
        require(x.shape == indices.shape, f"the values have shape {x.shape} and the indices {indices.shape}")
        spatial = self.spatial or ()
        require(len(spatial) == x.rank - 2 and min(spatial) > 0, f"cannot unpool {x.shape} to size {spatial}")
        return x.with_shape(x.shape[:2] + spatial)

    def reference(self, x: Array, indices: Array) -> Array:
        y = np.zeros(x.shape[:2] + (self.spatial or ()), x.dtype)
        limit = y.size if self.flat else math.prod(y.shape[2:])
        require(((indices >= 0) & (indices < limit)).all(), BAD_UNPOOL_INDEX)
        targets = indices.astype(np.int64) + (0 if self.flat else _plane_starts(y.shape))
        y.reshape(-1)[targets.ravel()] = x.ravel()
        return y

    def __str__(self) -> str:
        return f"max unpool {self.window}"


@dataclass(frozen=True)
class UnpoolLike(Composite):
    """Unpools to the spatial size of a third input."""

    window: Window

    def expand(self, b: Tracer, x: Value, indices: Value, like: Value) -> Value:
        return b.apply(MaxUnpool(self.window, like.shape[2:]), x, indices)


@dataclass(frozen=True)
class GlobalPool(Composite):
    kind: str = "mean"

    def expand(self, b: Tracer, x: Value) -> Value:
        require(x.rank >= 3, f"global pooling needs spatial axes, and the input has rank {x.rank}")
        return b.reduce(x, self.kind, range(2, x.rank))
