"""Choosing among candidates: the best few by value, and boxes that no better box overlaps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.types import BOOL, INT64, Array, TensorType, normalize_axis, require


@dataclass(frozen=True)
class TopK(Primitive):
    """The `k` largest or smallest values along an axis, in order, and their positions.

    Among equal values the lower position comes first. NaN is the greatest.
    """

    axis: int
    k: int
    largest: bool = True

    exact_inputs = (0,)

    def bind(self, types: Sequence[TensorType]) -> TopK:
        return replace(self, axis=normalize_axis(self.axis, types[0].rank))

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        require(x.dtype.kind in "fiu", f"cannot rank {x.dtype}")
        require(0 <= self.k <= x.shape[self.axis], f"cannot take {self.k} of {x.shape[self.axis]} elements")
        values = x.with_shape(self.k if axis == self.axis else n for axis, n in enumerate(x.shape))
        return values, TensorType(INT64, values.shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.largest:  # Negating would misplace NaN and wrap integers, so sort the mirror image and mirror back.
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        order = order.take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, order, self.axis), order

    def __str__(self) -> str:
        return f"{'largest' if self.largest else 'smallest'} {self.k} along {self.axis}"


@dataclass(frozen=True)
class Suppress(Primitive):
    """Greedy non-maximum suppression in each row of boxes (..., n, 4), given best first as x1, y1, x2, y2.

    A mask (..., n) says which boxes are candidates, and the result is the mask of those kept. A candidate is dropped
    if its intersection over union with a box kept earlier is above `overlap`. A box without area overlaps nothing.
    """

    overlap: float
    limit: int | None = None
    """The most boxes that a row keeps."""
    eta: float = 1.0
    """While `overlap` is above 0.5, each box kept multiplies it by this."""

    exact_inputs = (0,)

    def infer(self, boxes: TensorType, candidates: TensorType) -> TensorType:
        require(boxes.dtype.kind == "f" and candidates.dtype == BOOL, "suppression takes float boxes and a mask")
        fits = candidates.rank > 0 and boxes.shape == (*candidates.shape, 4)
        require(fits, f"boxes of shape {boxes.shape} do not match a mask of shape {candidates.shape}")
        require(0 < self.eta <= 1, f"eta must be above 0 and at most 1, not {self.eta}")
        require(self.limit is None or self.limit >= 0, f"cannot keep {self.limit} boxes")
        return candidates

    def reference(self, boxes: Array, candidates: Array) -> Array:
        kept = np.zeros(candidates.shape, BOOL)
        for row in np.ndindex(candidates.shape[:-1]):
            positions = np.flatnonzero(candidates[row])
            kept[row][positions[self._choose(boxes[row][positions])]] = True
        return kept

    def _choose(self, boxes: Array) -> list[int]:
        low, high = boxes[:, :2], boxes[:, 2:]
        areas = (high - low).prod(1)
        worst, threshold = np.zeros(len(boxes), boxes.dtype), np.float32(self.overlap)
        chosen: list[int] = []
        for i in range(len(boxes)):
            if len(chosen) == self.limit:
                break
            if chosen and worst[i] > threshold:
                continue
            chosen.append(i)
            sides = np.minimum(high[i:], high[i]) - np.maximum(low[i:], low[i])
            shared = sides.prod(1)
            ratio = np.where((sides > 0).all(1), shared / (areas[i:] + areas[i] - shared), 0)
            worst[i:] = np.fmax(worst[i:], ratio)
            if threshold > 0.5:
                threshold *= np.float32(self.eta)
        return chosen

    def __str__(self) -> str:
        return f"suppress overlaps above {self.overlap:g}"
