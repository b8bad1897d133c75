"""Arguments in the forms that OpenCV's bindings take, and results in the forms that they give."""

from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array

Scalar = tuple[float, ...]
Size = tuple[int, int]
"""Width and height."""


def as_array(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value.get() if type(value).__name__ == "UMat" else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiub":
        found = "None, as from a picture that could not be read" if value is None else type(value).__name__
        raise InputError(f"{name} must be an array of numbers, not {found}")
    return array


def as_number(value: Any, name: str) -> float:
    array = as_array(value, name)
    if array.size != 1:
        raise InputError(f"{name} must be one number, not {value!r}")
    return float(array.item())


def as_scalar(value: Any, name: str) -> Scalar:
    """One number for each of four channels. Those left out are 0, so a lone number is for the first alone."""
    numbers = [] if value is None else as_array(value, name).astype(float).ravel().tolist()
    if len(numbers) > 4:
        raise InputError(f"{name} takes at most 4 numbers, not {len(numbers)}")
    return (*numbers, *[0.0] * (4 - len(numbers)))


def as_size(value: Any, name: str = "size") -> Size:
    """(0, 0) stands for none."""
    sizes = as_array((0, 0) if value is None else value, name)
    if sizes.shape != (2,) or sizes.dtype.kind not in "iu" or not (sizes.min() > 0 or not sizes.any()):
        raise InputError(f"{name} must be a width and a height that are positive whole numbers, not {value!r}")
    return int(sizes[0]), int(sizes[1])


def vector(values: Any, dtype: type) -> Any:
    """OpenCV gives an empty tuple in place of an empty array."""
    return np.asarray(values, dtype) if len(values) else ()
