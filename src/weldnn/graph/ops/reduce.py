"""Operators that work along whole axes: reductions, softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.ops.pool import lowest
from weldnn.graph.types import FLOAT32, FLOAT64, INT64, Array, TensorType, normalize_axes, normalize_axis, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

REDUCTIONS = ("sum", "mean", "max", "min", "prod", "argmax", "argmin")


def neutral(kind: str, dtype: np.dtype) -> float:
    """The value that a reduction starts from."""
    if kind.endswith("min"):
        return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
    return lowest(dtype) if kind.endswith("max") else int(kind == "prod")


@dataclass(frozen=True)
class AlongAxes(Primitive):
    axes: tuple[int, ...]

    def bind(self, types: Sequence[TensorType]) -> AlongAxes:
        return replace(self, axes=normalize_axes(self.axes, types[0].rank))

    def reduced(self, x: TensorType) -> TensorType:
        return x.with_shape(1 if axis in self.axes else n for axis, n in enumerate(x.shape))


@dataclass(frozen=True)
class Reduce(AlongAxes):
    """Leaves the axes with size 1. The arg kinds take one axis and give the first extreme's position."""

    kind: str

    def infer(self, x: TensorType) -> TensorType:
        require(self.kind in REDUCTIONS, f"reduction {self.kind!r} is none of {', '.join(REDUCTIONS)}")
        kinds = {"mean": "f", "max": "fiub", "min": "fiub"}.get(self.kind, "fiu")
        require(x.dtype.kind in kinds, f"{self.kind} is not defined for {x.dtype}")
        if not self.kind.startswith("arg"):
            return self.reduced(x)
        require(len(self.axes) == 1 and x.shape[self.axes[0]] > 0, f"{self.kind} takes one axis that is not empty")
        return TensorType(INT64, self.reduced(x).shape)

    def reference(self, x: Array) -> Array:
        if self.kind.startswith("arg"):
            return getattr(x, self.kind)(self.axes[0], keepdims=True)
        if self.kind == "mean":
            return x.sum(self.axes, FLOAT64, keepdims=True) / math.prod(x.shape[axis] for axis in self.axes)
        return getattr(x, self.kind)(self.axes, keepdims=True, initial=neutral(self.kind, x.dtype))

    def __str__(self) -> str:
        return f"{self.kind} over {list(self.axes)}"


@dataclass(frozen=True)
class Reduction(Composite):
    """`Reduce` over all axes by default, which can also drop them."""

    kind: str
    axes: tuple[int, ...] | None
    keepdims: bool

    def expand(self, b: Tracer, x: Value) -> Value:
        axes = normalize_axes(self.axes, x.rank)
        y = b.apply(Reduce(axes, self.kind), x)
        return y if self.keepdims else b.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


@dataclass(frozen=True)
class Softmax(AlongAxes):
    log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind == "f", f"softmax is not defined for {x.dtype}")
        return x

    def reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axes, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        total = powers.sum(self.axes, keepdims=True)
        return shifted - np.log(total) if self.log else powers / total

    def __str__(self) -> str:
        return f"{'log ' * self.log}softmax over {list(self.axes)}"


@dataclass(frozen=True)
class SoftmaxMean(AlongAxes):
    """The mean of the second input, which broadcasts, weighted by the softmax of the first. Only a pass makes it."""

    def infer(self, x: TensorType, bins: TensorType) -> TensorType:
        return self.reduced(x)

    def reference(self, x: Array, bins: Array) -> Array:
        return (Softmax(self.axes).reference(x) * bins).sum(self.axes, keepdims=True)

    def __str__(self) -> str:
        return f"softmax mean over {list(self.axes)}"


@dataclass(frozen=True)
class Normalize(AlongAxes):
    """Subtracts the mean over the axes and, with `variance`, divides by `sqrt(var + eps) + eps_outside`."""

    variance: bool = True
    eps: float = 0.0
    eps_outside: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind == "f", f"cannot normalise {x.dtype}")
        require(self.eps >= 0 and self.eps_outside >= 0, "eps must not be negative")
        return x

    def statistics(self, x: Array) -> tuple[Array, Array, Array]:
        """Each group's first element, its mean's distance from that, and the factor that normalises it."""
        first = x[tuple(slice(1 if axis in self.axes else None) for axis in range(x.ndim))]
        offset = (x - first).mean(self.axes, FLOAT64, keepdims=True).astype(x.dtype)
        if not self.variance:
            return first, offset, np.ones_like(offset)
        variance = np.square(x - first - offset, dtype=FLOAT64).mean(self.axes, keepdims=True)
        deviation = np.sqrt(variance + self.eps) + self.eps_outside
        return first, offset, np.where(deviation == 0, 0, 1 / deviation).astype(x.dtype)

    def reference(self, x: Array) -> Array:
        first, offset, factor = self.statistics(x)
        return (x - first - offset) * factor

    def __str__(self) -> str:
        return f"normalize over {list(self.axes)}"


@dataclass(frozen=True)
class NormalizingFactor(Primitive):
    """What a normalisation multiplies each centred group by, and 0 for a constant group. Only a pass makes it."""

    of: Normalize

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(FLOAT32, self.of.reduced(x).shape)

    def reference(self, x: Array) -> Array:
        return self.of.statistics(x)[2] * (np.ptp(x, self.of.axes, keepdims=True) != 0)

    def __str__(self) -> str:
        return f"normalizing factor over {list(self.of.axes)}"


@dataclass(frozen=True)
class MVN(Composite):
    """Normalises the axes from `split_axis` on as one group."""

    split_axis: int = 2
    variance: bool = True
    eps: float = 1e-9
    eps_outside: float = 0.0

    def expand(self, b: Tracer, x: Value) -> Value:
        require(
            -x.rank <= self.split_axis <= x.rank, f"split_axis {self.split_axis} is outside a tensor of rank {x.rank}"
        )
        axes = tuple(range(x.rank)[self.split_axis :])
        return b.apply(Normalize(axes, self.variance, self.eps, self.eps_outside), x)


@dataclass(frozen=True)
class GroupNorm(Composite):
    groups: int
    eps: float = 1e-5

    def expand(self, b: Tracer, x: Value) -> Value:
        channels = x.shape[normalize_axis(1, x.rank)]
        require(
            self.groups > 0 and channels % self.groups == 0, f"{self.groups} groups do not divide {channels} channels"
        )
        grouped = b.reshape(x, (x.shape[0], self.groups, channels // self.groups, *x.shape[2:]))
        return b.reshape(b.mvn(grouped, 2, eps=self.eps), x.shape)
