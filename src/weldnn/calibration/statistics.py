"""What is measured of a tensor. The device reduces each plane to a few numbers, and the host gathers those."""

from collections.abc import Mapping

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.fused import Moments
from weldnn.graph.ops.reduce import Normalize, Reduce
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, FLOAT64, Array

PARTS = "low", "high", "first", "offset", "factor"
MOST_PLANES = 64
"""How many of a channel's extremes are kept on each side, so that memory does not grow with the data."""


def reductions(b: Tracer, x: Value, axis: int | None) -> dict[str, Value]:
    """Each of `PARTS`, for every picture and every position on the channels' axis. A matrix counts as one picture."""
    axes = tuple(a for a in range(x.rank > 2, x.rank) if a != (1 if axis is None else axis))
    extremes = [b.cast(b.apply(Reduce(axes, kind), x), FLOAT32) for kind in ("min", "max")]
    return dict(zip(PARTS, [*extremes, *b.apply_many(Moments(Normalize(axes)), [x], 3)], strict=True))


class Statistics:
    """Of one tensor, by channel."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        """Of the elements of one channel."""
        self._sums = np.zeros((2, channels))
        self._extremes: list[Array] = []
        self._is_sorted = False

    def add(self, parts: Mapping[str, Array], size: int) -> None:
        """`size` is the tensor's."""
        channels = self._sums.shape[1]
        low, high, first, offset, factor = (parts[name].reshape(-1, channels) for name in PARTS)
        mean = first.astype(FLOAT64) + offset
        variance = np.divide(1, np.square(factor, dtype=FLOAT64), out=np.zeros_like(mean), where=factor != 0)
        self._sums += np.stack([mean.sum(0), (variance + mean * mean).sum(0)]) * (size / mean.size)
        self.count += size // channels
        self._extremes.append(np.stack([-low, high]))
        self._is_sorted = False
        if sum(planes.shape[1] for planes in self._extremes) > 4 * MOST_PLANES:
            self._extremes = [self.extremes]

    @property
    def channels(self) -> int:
        return self._sums.shape[1]

    @property
    def extremes(self) -> Array:
        """How far planes reach below 0 and above it, as (2, planes, channels), with the farthest first."""
        if not self._is_sorted:
            planes = np.maximum(np.concatenate(self._extremes, axis=1), 0)
            self._extremes, self._is_sorted = [np.sort(planes, axis=1)[:, : -MOST_PLANES - 1 : -1].copy()], True
        return self._extremes[0]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._sums).all() and np.isfinite(self.extremes).all())

    @property
    def mean(self) -> Array:
        return self._sums[0] / self.count

    @property
    def square(self) -> Array:
        """The mean square."""
        return self._sums[1] / self.count

    @property
    def variance(self) -> Array:
        return np.maximum(self.square - self.mean**2, 0)
