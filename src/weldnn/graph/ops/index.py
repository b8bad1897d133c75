"""Reading and writing at positions that a tensor holds, finding such positions, and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.types import BOOL, FLOAT64, INT64, Array, TensorType, broadcast, normalize_axis, require

BAD_INDEX = "an index is outside its axis"

_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class OnAxis(Primitive):
    axis: int

    def bind(self, types: Sequence[TensorType]) -> OnAxis:
        return replace(self, axis=normalize_axis(self.axis, types[0].rank))


def _check_type(x: TensorType, indices: TensorType) -> None:
    require(indices.dtype.kind in "iu", f"indices must be integers, not {indices.dtype}")
    require(x.rank == indices.rank, f"the data has rank {x.rank} and the indices have rank {indices.rank}")


def _checked(indices: Array, size: int, reason: str = BAD_INDEX) -> Array:
    require(indices.size == 0 or (-size <= int(indices.min()) and int(indices.max()) < size), reason)
    return indices.astype(np.intp, copy=False)


@dataclass(frozen=True)
class Gather(OnAxis):
    """`y[i, j, k] = x[i, indices[i, j, k], k]` for axis 1. On the other axes the two inputs broadcast.

    A negative index counts from the end. One outside the axis is a fault.
    """

    reason: str = BAD_INDEX
    """What such a fault means."""

    exact_inputs = (1,)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_type(x, indices)
        return x.with_shape(broadcast((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), indices.shape))

    def reference(self, x: Array, indices: Array) -> Array:
        indices = _checked(indices, x.shape[self.axis], self.reason)
        if all(n == 1 for axis, n in enumerate(indices.shape) if axis != self.axis):  # Whole rows are much quicker.
            return x.take(indices.ravel(), self.axis)
        return np.take_along_axis(x, indices, self.axis)

    def __str__(self) -> str:
        return f"gather on {self.axis}"


@dataclass(frozen=True)
class Scatter(OnAxis):
    """A copy of x with `y[i, indices[i, j, k], k] = updates[i, j, k]` for axis 1, in the order of j.

    The indices broadcast to the updates, which on the other axes are no larger than x. They are read as in `Gather`.
    """

    combine: str = ""
    """The scalar function (add, mul, max or min) that joins an update to what is there. Without one the last wins."""

    exact_inputs = (1,)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_type(x, indices)
        require(not self.combine or self.combine in _COMBINERS, f"cannot scatter with {self.combine!r}")
        require(x.dtype == updates.dtype, "the data and the updates must have one type")
        require(broadcast(indices.shape, updates.shape) == updates.shape, "the indices do not suit the updates")
        sizes = enumerate(zip(updates.shape, x.shape, strict=False))
        fits = updates.rank == x.rank and all(n <= m for axis, (n, m) in sizes if axis != self.axis)
        require(fits, f"updates of shape {updates.shape} do not fit in {x.shape}")
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        places = list[Array](np.indices(updates.shape, sparse=True))
        places[self.axis] = _checked(indices, x.shape[self.axis]) % max(x.shape[self.axis], 1)
        flat = np.broadcast_to(np.ravel_multi_index(places, x.shape), updates.shape).ravel()
        y = x.flatten()
        if self.combine:
            _COMBINERS[self.combine].at(y, flat, updates.ravel())
        else:
            y[flat] = updates.ravel()
        return y.reshape(x.shape)

    def __str__(self) -> str:
        return f"scatter on {self.axis} {self.combine}".rstrip()


@dataclass(frozen=True)
class SortedScatter(OnAxis):
    """`Scatter` as the passes leave it: of x, the indices in rising order, where each of those was, and the updates.

    No index counts from the end, equal ones keep their order, and the updates differ from x only along the axis.
    """

    combine: str = ""

    exact_inputs = (1,)

    def infer(self, x: TensorType, indices: TensorType, sources: TensorType, updates: TensorType) -> TensorType:
        return x

    def reference(self, x: Array, indices: Array, sources: Array, updates: Array) -> Array:
        require(indices.min() >= 0, BAD_INDEX)
        return Scatter(self.axis, self.combine).reference(x, indices, np.take_along_axis(updates, sources, self.axis))

    def __str__(self) -> str:
        return str(Scatter(self.axis, self.combine))


@dataclass(frozen=True)
class CumSum(OnAxis):
    """Each element plus all before it on the axis."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "fiu", f"cannot sum {x.dtype}")
        return x

    def reference(self, x: Array) -> Array:
        return x.cumsum(self.axis, FLOAT64 if x.dtype.kind == "f" else x.dtype)

    def __str__(self) -> str:
        return f"running sum on {self.axis}"


@dataclass(frozen=True)
class TruePositions(Primitive):
    """The first `capacity` positions at which a mask of one axis holds, with zeros after them, and their number."""

    capacity: int

    def infer(self, mask: TensorType) -> tuple[TensorType, TensorType]:
        require(mask.dtype == BOOL and mask.rank == 1, f"{mask} is not a mask of one axis")
        require(0 < self.capacity <= mask.size, f"a mask of {mask.size} cannot give {self.capacity} positions")
        return TensorType(INT64, (self.capacity,)), TensorType(INT64, (1,))

    def reference(self, mask: Array) -> tuple[Array, Array]:
        found = np.flatnonzero(mask)[: self.capacity]
        return np.pad(found, (0, self.capacity - len(found))), np.array([len(found)])

    def __str__(self) -> str:
        return "positions of a mask"
