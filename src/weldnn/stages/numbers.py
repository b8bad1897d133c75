"""Shape arithmetic on small tensors of integers, some of which are counts."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.graph import counts
from weldnn.graph.counts import Undecided
from weldnn.graph.op import Primitive
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Concat, View
from weldnn.graph.types import INT64, Array, TensorType

MOST_NUMBERS = 16
"""In a tensor that is followed number by number."""


def _quotient(a: Any, b: Any) -> Any:
    if (exact := counts.divided(a, b)) is not None:
        return exact
    if a >= 0 and b > 0:
        return a // b
    raise Undecided


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "min": counts.minimum,
    "max": counts.maximum,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
}
_COMBINERS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


def is_small(type: TensorType) -> bool:
    return type.dtype.kind in "ib" and not counts.counts_in(type.shape) and type.size <= MOST_NUMBERS


def compute(op: Primitive, operands: Sequence[Array], result: TensorType) -> Array | None:
    """The result as an array of objects, if it can be told from such arrays."""
    try:
        numbers = _compute(op, operands, result)
    except (Undecided, IndexError, TypeError):
        return None
    if numbers is None:
        return None
    numbers = np.asarray(numbers, object).reshape(result.shape)
    if result.dtype.kind == "b":
        return None if counts.counts_in(numbers.flat) else numbers
    limits = np.iinfo(result.dtype)  # A count in int64 is taken not to overflow.
    checked = [n for n in numbers.flat if result.dtype != INT64 or not isinstance(n, counts.Count)]
    return numbers if all(limits.min <= end <= limits.max for n in checked for end in counts.bounds(n)) else None


def _compute(op: Primitive, operands: Sequence[Array], result: TensorType) -> Any:
    match op:
        case Map(function) if function in _FUNCTIONS:
            columns = [x.flat for x in np.broadcast_arrays(*operands)]
            return list(map(_FUNCTIONS[function], *columns))
        case Cast() if result.dtype.kind == "i":
            return operands[0]
        case Reduce(kind=kind) if kind in _COMBINERS and result.size == 1:
            return functools.reduce(_FUNCTIONS[_COMBINERS[kind]], operands[0].flat)
        case View() | Concat():
            return op.reference(*operands)
        case Take(axes=(axis,)) | Gather(axis=axis) if operands[0].ndim == 1:
            picks = operands[1].astype(INT64)
            return None if isinstance(op, Take) and picks.min() < 0 else operands[0].take(picks, axis)
    return None
