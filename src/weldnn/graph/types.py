"""Tensor types: concrete ones, and the partly free ones that a model declares."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
FreeShape = tuple[int | str | None, ...]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
FP8, BFLOAT16 = "float8_e4m3fn", "bfloat16"
"""By their names in ml_dtypes, which only a model that uses them imports. Arithmetic takes neither."""

HALF_TINY, HALF_MAX = 2.0**-14, 65504.0
"""The range in which float16 has all its digits."""

MAX_RANK = 32
"""The most axes that a tensor may have. NumPy broadcasts no more."""


class Unsupported(ValueError):
    """A plain reason why an operator cannot be applied. Whoever catches it adds the node's identity."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def dtype_named(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.name == BFLOAT16


def is_float(dtype: DType) -> bool:
    """For what callers give and get, which may be bfloat16."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def real(value: Any, what: str) -> float:
    """A caller's argument that must be one number."""
    if not isinstance(value, int | float | np.integer | np.floating):
        raise Unsupported(f"{what} must be a number, not {value!r}")
    return float(value)


def whole(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, int | np.integer) and not real(value, what).is_integer():
        raise Unsupported(f"{what} must be a whole number, not {value!r}")
    return int(value)


def several(values: Any, what: str) -> tuple[Any, ...]:
    if type(values) is not tuple and not np.iterable(values):
        raise Unsupported(f"{what} must be a sequence, not {values!r}")
    return tuple(values)


def require_value(value: float, dtype: DType) -> None:
    """Checks that a type has this number. Floats take any, and round it."""
    if dtype.kind != "f":
        within = dtype.kind == "b" or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        require(within and float(value).is_integer(), f"{value} is not a value of type {dtype}")


def fits_half(peak: float) -> bool:
    """Whether float16 suits a tensor whose largest magnitude is this."""
    return peak == 0 or HALF_TINY <= abs(peak) <= HALF_MAX


def normalize_axis(axis: int, rank: int) -> int:
    axis = whole(axis, "an axis")
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted, non-negative axes. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = sorted(normalize_axis(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"axes {found} name one axis twice")
    return tuple(found)


def require_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"a tensor with {rank} axes is over the limit of {MAX_RANK}")


@functools.lru_cache(maxsize=1024)
def broadcast(*shapes: Shape) -> Shape:
    require_rank(max(map(len, shapes), default=0))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Unsupported(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_shape(self, shape: Iterable[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(map(int, shape)))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the model states it. A free size is its name or None; an unknown rank is shape None."""

    name: str
    dtype: DType
    shape: FreeShape | None
    declared: Shape | None = None
    """The concrete shape that the model's file suggests, where it has one."""
    is_sequence: bool = False
    """Whether it is a list of tensors of this type, which may have any shapes."""

    def __post_init__(self) -> None:
        if self.declared is None and self.shape is not None and all(isinstance(n, int) for n in self.shape):
            object.__setattr__(self, "declared", self.shape)

    def __str__(self) -> str:
        if self.is_sequence:
            return f"{self.name}: list of {self.dtype}"
        sizes = "..." if self.shape is None else ",".join("?" if n is None else str(n) for n in self.shape)
        return f"{self.name}: {self.dtype}[{sizes}]"


RUN = TensorSpec(":run", INT64, (1, 1))
"""The hidden input of a model that draws random numbers: how many runs came before. `Net` counts, and else it is 0."""


def stated(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """The inputs that a caller gives."""
    return {name: spec for name, spec in specs.items() if name != RUN.name}
