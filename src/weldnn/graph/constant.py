"""Constants, folded lazily.

A constant's key says how it was made. Planning a new input shape repeats the folding of batch norms and the like, but
arrives at the same keys, so weights that are on the device already are neither computed nor uploaded again.
"""

from __future__ import annotations

import functools
import hashlib
import math
import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from weldnn.graph.op import Primitive, as_tuple
from weldnn.graph.types import FLOAT16, FLOAT32, Array, TensorType

SMALL = 4096
"""Constants of at most this many elements are folded at once and keyed by content."""


Recipe = tuple[Primitive, Sequence["Constant"], int]
"""An operator, its inputs, and which of its results."""


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"|".join(parts), digest_size=16).hexdigest()


@functools.lru_cache(maxsize=4096)
def _peaks_by_axis(key: str) -> dict[int | None, Array]:
    """What is known of a constant's magnitudes, so that a new input shape need not fold and read it again."""
    return {}


@functools.lru_cache(maxsize=4096)
def remembered(*cause: Hashable) -> list[Any]:
    """A place for what follows from some constants, whose keys are part of the cause. It is empty at first.

    Only plain data and small arrays go there, so that no model's weights outlive it.
    """
    return []


class Constant:
    def __init__(self, type: TensorType, key: str, array: Array | None = None, recipe: Recipe | None = None) -> None:
        self.type, self.key, self._array, self._recipe = type, key, array, recipe
        self.dequantized: tuple[Primitive, Sequence[Constant]] | None = None
        """If it comes from quantised numbers: the operator and inputs that made it, kept for the 8-bit products."""

    @classmethod
    def of(cls, array: Array, *, by_content: bool = True) -> Constant:
        """Wraps an array. A model's weights are made once, so they need not be hashed to be recognised."""
        type = TensorType(array.dtype, array.shape)
        if by_content or array.size <= SMALL:
            return cls(type, _digest(array.dtype.str.encode(), str(array.shape).encode(), array.tobytes()), array)
        return cls(type, uuid.uuid4().hex, array)

    @classmethod
    def fold(cls, op: Primitive, inputs: Sequence[Constant], types: Sequence[TensorType]) -> list[Constant]:
        results = []
        for index, type in enumerate(types):
            key = _digest(f"{op!r} {index}".encode(), *(c.key.encode() for c in inputs))
            results.append(result := cls(type, key, recipe=(op, inputs, index)))
            if type.size <= SMALL and all(c.type.size <= SMALL and c._array is not None for c in inputs):
                result._compute()
        return results

    @property
    def is_computed(self) -> bool:
        return self._array is not None

    @property
    def record(self) -> tuple[TensorType, str, Array | None]:
        """What may be `remembered` of it: the arguments that make it again, without the array of a large one."""
        is_small = self.type.size <= SMALL  # It is copied, since a view would hold all of a file's bytes.
        return self.type, self.key, self._array.copy() if is_small and self._array is not None else None

    @property
    def array(self) -> Array:
        pending = [self]
        while self._array is None:
            recipe = pending[-1]._recipe
            missing = [c for c in recipe[1] if c._array is None] if recipe else []
            if missing:
                pending += missing
            else:
                pending.pop()._compute()
        return self._array

    def peaks(self, axis: int | None) -> Array:
        """The largest magnitude at each position along an axis, or of all. NaN counts as infinite."""
        known = _peaks_by_axis(self.key)
        if axis not in known:
            shape = (1, 1) if axis is None else (math.prod(self.type.shape[:axis]), self.type.shape[axis])
            sizes = np.abs(self.array, dtype=np.promote_types(self.type.dtype, FLOAT32))
            sizes = sizes.reshape(*shape, self.type.size // max(math.prod(shape), 1))
            peaks = (sizes[0] if len(sizes) == 1 else sizes.max(0, initial=0)).max(1, initial=0)
            known[axis] = np.where(np.isnan(peaks), np.inf, peaks)
        return known[axis]

    @property
    def peak(self) -> float:
        return float(self.peaks(None).item())

    def _compute(self) -> None:
        if recipe := self._recipe:
            op, inputs, index = recipe
            arrays = [c.array.astype(FLOAT32) if c.type.dtype == FLOAT16 else c.array for c in inputs]
            with np.errstate(all="ignore"):
                self._array = np.asarray(as_tuple(op.reference(*arrays))[index], self.type.dtype)
            self._recipe = None
