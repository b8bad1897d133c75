"""Converters, one family of operators a module. Importing a module enters its converters in the table."""

from weldnn.formats.tensorflow.ops import (  # noqa: F401
    detection,
    indexing,
    linear,
    opencv,
    pointwise,
    shapes,
    windows,
)
