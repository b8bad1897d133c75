"""The scalar functions that all pointwise work is made of. `kernels/common/scalar.py` has them for the GPU."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from weldnn.graph.types import Array


@dataclass(frozen=True)
class Function:
    arity: int
    kinds: str
    """The NumPy kinds of operand that it takes: float, signed, unsigned, bool."""
    reference: Callable[..., Array]
    predicate: bool = False


def _div(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@functools.cache
def _erf_table() -> Array:
    return np.array([math.erf(i / 256) for i in range(6 * 256 + 1)])


def _erf(x: Array) -> Array:
    """NumPy has none: a Taylor step from the nearest tabulated point, good to 1e-14."""
    a = np.minimum(np.abs(x, dtype=np.float64), 6)
    index = np.rint(np.nan_to_num(a) * 256).astype(np.intp)
    p = index / 256
    h = a - p
    series = h * (1 + h * (-p + h * ((2 * p * p - 1) / 3 + h * p * (3 - 2 * p * p) / 6)))
    return np.copysign(_erf_table()[index] + 2 / math.sqrt(math.pi) * np.exp(-p * p) * series, x).astype(x.dtype)


FUNCTIONS = {
    "add": Function(2, "fiu", np.add),
    "sub": Function(2, "fiu", np.subtract),
    "mul": Function(2, "fiu", np.multiply),
    "div": Function(2, "fiu", _div),
    "pow": Function(2, "f", np.power),
    "fmod": Function(2, "f", np.fmod),
    "max": Function(2, "fiu", np.maximum),
    "min": Function(2, "fiu", np.minimum),
    "neg": Function(1, "fi", np.negative),
    "abs": Function(1, "fiu", np.abs),
    "floor": Function(1, "f", np.floor),
    "ceil": Function(1, "f", np.ceil),
    "round": Function(1, "f", np.rint),
    "sqrt": Function(1, "f", np.sqrt),
    "exp": Function(1, "f", np.exp),
    "log": Function(1, "f", np.log),
    "sin": Function(1, "f", np.sin),
    "cos": Function(1, "f", np.cos),
    "atan": Function(1, "f", np.arctan),
    "erf": Function(1, "f", _erf),
    "tanh": Function(1, "f", np.tanh),
    "sigmoid": Function(1, "f", _sigmoid),
    "softplus": Function(1, "f", _softplus),
    "swish": Function(1, "f", lambda x: x * _sigmoid(x)),
    "mish": Function(1, "f", lambda x: x * np.tanh(_softplus(x))),
    "equal": Function(2, "fiub", np.equal, predicate=True),
    "less": Function(2, "fiu", np.less, predicate=True),
    "less_equal": Function(2, "fiu", np.less_equal, predicate=True),
    "bit_and": Function(2, "iub", np.bitwise_and),
    "bit_or": Function(2, "iub", np.bitwise_or),
    "bit_xor": Function(2, "iub", np.bitwise_xor),
    "bit_not": Function(1, "iub", np.invert),
    "where": Function(3, "fiub", np.where),
}
