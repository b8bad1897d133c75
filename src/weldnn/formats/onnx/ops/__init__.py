"""Converters, one family of ONNX operators a module. Importing a module enters its converters in the table."""

from weldnn.formats.onnx.ops import (  # noqa: F401
    algebra,
    attention,
    defined,
    detection,
    indexing,
    legacy,
    linear,
    microsoft,
    norms,
    pointwise,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    windows,
)
