"""Resizing. Every mode comes down to tables of source positions and weights, one pair for each axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.types import INT32, Array, Shape, TensorType, Unsupported, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


def _along(table: Array, axis: int, rank: int) -> Array:
    return table.reshape(-1, *[1] * (rank - axis - 1))


def _resized(x: TensorType, axes: tuple[int, ...], tables: tuple[TensorType, ...]) -> TensorType:
    sizes = {axis: table.shape[0] for axis, table in zip(axes, tables, strict=True)}
    return x.with_shape(sizes.get(axis, n) for axis, n in enumerate(x.shape))


@dataclass(frozen=True)
class Take(Primitive):
    """Picks positions along each axis by a constant int32 table. Position -1 gives `fill`."""

    axes: tuple[int, ...]
    fill: float = 0

    def infer(self, x: TensorType, *tables: TensorType) -> TensorType:
        return _resized(x, self.axes, tables)

    def reference(self, x: Array, *tables: Array) -> Array:
        for axis, table in zip(self.axes, tables, strict=True):
            x = np.where(_along(table < 0, axis, x.ndim), x.dtype.type(self.fill), x.take(table, axis))
        return x


@dataclass(frozen=True)
class Interpolate(Primitive):
    """Weighted sums along each axis. The inputs after x are constant (size, taps) tables: positions, then weights."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType, *tables: TensorType) -> TensorType:
        require(x.dtype.kind == "f", f"cannot interpolate {x.dtype}")
        return _resized(x, self.axes, tables[: len(self.axes)])

    def reference(self, x: Array, *tables: Array) -> Array:
        for axis, positions, weights in zip(self.axes, tables, tables[len(self.axes) :], strict=False):
            taps = zip(positions.T, weights.T.astype(x.dtype), strict=True)
            x = np.asarray(sum(x.take(p, axis) * _along(w, axis, x.ndim) for p, w in taps))
        return x


@dataclass(frozen=True)
class Resize(Composite):
    """Resizes the last axes to `sizes`, by `scales`, or to `sizes` with the coordinates of `scales`."""

    sizes: Shape | None = None
    scales: tuple[float, ...] | None = None
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def expand(self, b: Tracer, x: Value) -> Value:
        given = self.sizes or self.scales or ()
        require(0 < len(given) <= x.rank, f"resizing takes sizes or scales for 1 to {x.rank} axes")
        require(min(given) > 0, f"sizes and scales must be positive, not {given}")
        sources = {}
        for i, axis in enumerate(range(x.rank - len(given), x.rank)):
            n = x.shape[axis]
            size = self.sizes[i] if self.sizes else math.floor(n * given[i])
            if n or size:
                require(n and size, f"cannot resize axis {axis} from {n} to {size}")
                scale = self.scales[i] if self.scales else size / n
                sources[axis] = self.source_positions(n, size, scale), scale
        return self.sample(b, x, sources)

    def source_positions(self, n: int, size: int, scale: float) -> Array:
        """Where each of `size` output positions lies among the `n` of the input."""
        at = np.arange(size, dtype=np.float64)
        match self.coordinates:
            case "asymmetric":
                return at / scale
            case "align_corners":
                return at * (n - 1) / (size - 1) if size > 1 else at
            case "pytorch_half_pixel" if size == 1:
                return at
            case "half_pixel" | "pytorch_half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return n / 2 * (1 - size / (n * scale)) + (at + 0.5) / scale - 0.5
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
        raise Unsupported(f"there is no coordinate mode {self.coordinates!r}")

    def sample(self, b: Tracer, x: Value, sources: dict[int, tuple[Array, float]]) -> Value:
        """Reads `x` at these positions, given with the scale of each axis."""
        require(self.mode in ("nearest", "linear", "cubic"), f"mode {self.mode!r} is none of nearest, linear, cubic")
        sources = {a: s for a, s in sources.items() if not np.array_equal(s[0], np.arange(x.shape[a]))}
        if not sources:
            return x
        if self.mode != "nearest":
            taps = [self._taps(at, x.shape[axis], scale) for axis, (at, scale) in sources.items()]
            tables = [b.constant(p, INT32) for p, _ in taps] + [b.constant(w, np.float32) for _, w in taps]
            return b.apply(Interpolate(tuple(sources)), x, *tables)
        picks = {axis: self.nearest(at).clip(0, x.shape[axis] - 1) for axis, (at, _) in sources.items()}
        factors = tuple(len(picks[axis]) // n if axis in picks else 1 for axis, n in enumerate(x.shape))
        if all(np.array_equal(p, np.arange(x.shape[axis]).repeat(factors[axis])) for axis, p in picks.items()):
            return b.apply(Repeat(factors), x)
        return b.apply(Take(tuple(picks)), x, *(b.constant(p, INT32) for p in picks.values()))

    def nearest(self, at: Array) -> Array:
        at = at.round(9)  # A position that is a tie in exact arithmetic must stay one.
        match self.rounding:
            case "floor":
                return np.floor(at)
            case "ceil":
                return np.ceil(at)
            case "round_prefer_floor":
                return np.ceil(at - 0.5)
            case "round_prefer_ceil":
                return np.floor(at + 0.5)
        raise Unsupported(f"there is no rounding mode {self.rounding!r}")

    def _taps(self, at: Array, n: int, scale: float) -> tuple[Array, Array]:
        shrink = min(scale, 1) if self.antialias else 1
        reach = math.ceil((1 if self.mode == "linear" else 2) / shrink)
        positions = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        d, a = np.abs(positions - at[:, None]) * shrink, self.cubic_a
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            weights = np.select([d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
        if self.exclude_outside:
            weights = weights * ((positions >= 0) & (positions < n))
        total = weights.sum(1, keepdims=True)
        return positions.clip(0, n - 1), weights / np.where(total == 0, 1, total)
