"""What several families of converters share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from weldnn.graph.core import Value
from weldnn.graph.counts import Size, capacity, may_equal
from weldnn.graph.ops.shape import Expand
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT16, FLOAT32, require


def integers(b: Tracer, value: Value | None) -> list[int]:
    """The contents of an input that a shape depends on. An absent one is empty."""
    if value is None:
        return []
    require(value.dtype.kind in "iu", f"sizes, axes and positions must be integers, not {value.dtype}")
    return b.known(value).ravel().tolist()


def sizes_in(b: Tracer, value: Value | None) -> list[Size]:
    """The same for an operator that takes counts among them."""
    return integers(b, value) if value is None or (sizes := b.sizes(value)) is None else sizes


def number(b: Tracer, value: Value | None, default: float = 0) -> float:
    """The contents of an input with one element that the plan depends on."""
    if value is None:
        return default
    require(value.type.size == 1, f"an input of shape {value.shape} stands where one number is expected")
    return b.known(value).item()


def widened(b: Tracer, x: Value) -> Value:
    """Half precision as float32, for steps whose constants or intermediate results it cannot hold."""
    return b.cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def as_float(b: Tracer, x: Value) -> Value:
    """Integers as the narrowest float that holds them, and floats widened."""
    return b.cast(x, np.promote_types(x.dtype, FLOAT32))


def broadcast_to(b: Tracer, x: Value, shape: Sequence[int]) -> Value:
    y = b.apply(Expand(tuple(shape)), x)
    require(may_equal(y.shape, shape), f"shape {x.shape} does not broadcast to {tuple(shape)}")
    return y


def full(b: Tracer, shape: Sequence[int], value: float, dtype: DTypeLike) -> Value:
    return broadcast_to(b, b.constant(value, dtype), shape)


def along(b: Tracer, x: Value, axis: int, rank: int) -> Value:
    """All the elements on one axis of a tensor of this rank, to broadcast along the others."""
    return b.reshape(x, [x.type.size if i == axis else 1 for i in range(rank)])


def positions(b: Tracer, size: Size, axis: int = 0, rank: int = 1, dtype: DTypeLike = np.int64) -> Value:
    return along(b, b.slice(b.constant(np.arange(capacity(size)), dtype), 0, 0, size), axis, rank)


def channels_first(b: Tracer, x: Value, are_last: bool = True) -> Value:
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1))) if are_last else x


def channels_last_again(b: Tracer, x: Value, were_last: bool = True) -> Value:
    return b.transpose(x, (0, *range(2, x.rank), 1)) if were_last else x


def flipped(b: Tracer, x: Value, axis: int) -> Value:
    return b.slice(x, axis, None, None, -1)


def unstack(b: Tracer, x: Value, axis: int) -> list[Value]:
    """Each position of an axis, without that axis."""
    rest = [n for other, n in enumerate(x.shape) if other != axis % x.rank]
    return [b.reshape(b.slice(x, axis, i, i + 1), rest) for i in range(x.shape[axis])]


def stack(b: Tracer, parts: Sequence[Value], axis: int) -> Value:
    """The inverse of `unstack`. The axis is not negative."""
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)
