"""Converters, one family of ONNX operators a module. Importing a module enters its converters in the table."""

from weldnn.formats.onnx.ops import indexing, linear, norms, pointwise, reductions, resize, shapes, windows

__all__ = ["indexing", "linear", "norms", "pointwise", "reductions", "resize", "shapes", "windows"]
