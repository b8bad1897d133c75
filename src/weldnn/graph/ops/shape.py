"""Operators that rearrange elements without computing anything."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.types import Array, Shape, TensorType, broadcast, normalize_axis, require, require_value

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class View(Primitive):
    """An operator that a GPU plan carries out by changing strides. One that keeps every element in place is dropped."""

    def changes_nothing(self, x: TensorType) -> bool:
        return self.infer(x) == x


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape
    """One size may be -1, for whatever is left."""

    def bind(self, types: Sequence[TensorType]) -> Reshape:
        if self.shape.count(-1) != 1:
            return self
        rest = -math.prod(self.shape)
        require(rest > 0 and types[0].size % rest == 0, f"cannot reshape {types[0].shape} to {self.shape}")
        return Reshape(tuple(types[0].size // rest if n == -1 else n for n in self.shape))

    def infer(self, x: TensorType) -> TensorType:
        fits = math.prod(self.shape) == x.size and min(self.shape, default=0) >= 0
        require(fits, f"cannot reshape {x.shape} to {self.shape}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def bind(self, types: Sequence[TensorType]) -> Transpose:
        return Transpose(tuple(normalize_axis(axis, types[0].rank) for axis in self.order))

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{self.order} is not an order of {x.rank} axes")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)

    def changes_nothing(self, x: TensorType) -> bool:
        return self.order == tuple(range(x.rank))


@dataclass(frozen=True)
class Slice(View):
    """Python's `start:stop:step` on one axis."""

    axis: int
    start: int | None
    stop: int | None
    step: int = 1

    def bind(self, types: Sequence[TensorType]) -> Slice:
        require(self.step != 0, "a slice's step must not be 0")
        return Slice(normalize_axis(self.axis, types[0].rank), self.start, self.stop, self.step)

    def picks(self, shape: Shape) -> range:
        return range(shape[self.axis])[self.start : self.stop : self.step]

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(len(self.picks(x.shape)) if axis == self.axis else n for axis, n in enumerate(x.shape))

    def reference(self, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop, self.step),)]

    def changes_nothing(self, x: TensorType) -> bool:
        return self.picks(x.shape) == range(x.shape[self.axis])


@dataclass(frozen=True)
class Expand(View):
    """Broadcasts against a shape."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(broadcast(x.shape, self.shape))

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, broadcast(x.shape, self.shape))


@dataclass(frozen=True)
class Repeat(View):
    """Repeats each element along every axis: nearest-neighbour upsampling by whole factors."""

    factors: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.factors) == x.rank and min(self.factors) > 0, f"cannot repeat {x.shape} by {self.factors}")
        return x.with_shape(n * factor for n, factor in zip(x.shape, self.factors, strict=True))

    def reference(self, x: Array) -> Array:
        for axis, factor in reversed(list(enumerate(self.factors))):
            x = x.repeat(factor, axis) if factor > 1 else x
        return x


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def bind(self, types: Sequence[TensorType]) -> Concat:
        require(types, "there is nothing to concatenate")
        return Concat(normalize_axis(self.axis, types[0].rank))

    def infer(self, *parts: TensorType) -> TensorType:
        rests = {(t.dtype, t.rank, t.shape[: self.axis], t.shape[self.axis + 1 :]) for t in parts}
        require(len(rests) == 1, f"the inputs must have one type and differ only along axis {self.axis}")
        total = sum(t.shape[self.axis] for t in parts)
        return parts[0].with_shape(total if axis == self.axis else n for axis, n in enumerate(parts[0].shape))

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Primitive):
    pads: tuple[tuple[int, int], ...]
    """Cells before and after every axis."""
    mode: str = "constant"
    value: float = 0

    def infer(self, x: TensorType) -> TensorType:
        require(self.mode in ("constant", "reflect", "edge", "wrap"), f"there is no padding mode {self.mode!r}")
        require(len(self.pads) == x.rank, f"{len(self.pads)} pairs of pads for a tensor of rank {x.rank}")
        require(all(min(pair) >= 0 for pair in self.pads), f"pads must not be negative, not {self.pads}")
        require_value(self.value, x.dtype)
        empty = any(n == 0 and any(pair) for n, pair in zip(x.shape, self.pads, strict=True))
        require(self.mode == "constant" or not empty, f"an empty axis cannot be padded in mode {self.mode!r}")
        return x.with_shape(n + sum(pair) for n, pair in zip(x.shape, self.pads, strict=True))

    def reference(self, x: Array) -> Array:
        mode: Any = self.mode
        return np.pad(x, self.pads, constant_values=self.value) if mode == "constant" else np.pad(x, self.pads, mode)


@dataclass(frozen=True)
class Flatten(Composite):
    """Merges the axes from `first` to `last`, both included."""

    first: int = 1
    last: int = -1

    def expand(self, b: Tracer, x: Value) -> Value:
        first, end = normalize_axis(self.first, x.rank), normalize_axis(self.last, x.rank) + 1
        require(first < end, f"axis {self.first} comes after axis {self.last}")
        return b.reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))


@dataclass(frozen=True)
class Split(Composite):
    axis: int
    parts: int | Shape
    """A number of equal parts, or their sizes."""

    def expand(self, b: Tracer, x: Value) -> list[Value]:
        total = x.shape[normalize_axis(self.axis, x.rank)]
        sizes = (total // self.parts,) * self.parts if isinstance(self.parts, int) else self.parts
        require(sum(sizes) == total and min(sizes) >= 0, f"cannot split {total} elements into {self.parts} parts")
        ends = np.cumsum(sizes).tolist()
        return [b.slice(x, self.axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]
