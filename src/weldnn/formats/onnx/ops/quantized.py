"""Quantisation to whole numbers and back. What lies between the two runs in floats."""

import numpy as np

from weldnn.formats.onnx.ops.common import along, as_float
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import DType, normalize_axis, require


def _spread(b: Tracer, term: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point, which is for the tensor, for each position of an axis or for each block of it."""
    if term.type.size == 1:
        return b.reshape(term, ())
    axis = normalize_axis(axis, x.rank)
    if not block_size:
        require(term.shape == (x.shape[axis],), f"a term of shape {term.shape} does not suit axis {axis}")
        return along(b, term, axis, x.rank)
    repeated = b.apply(Repeat(tuple(block_size if i == axis else 1 for i in range(x.rank))), term)
    return b.slice(repeated, axis, 0, x.shape[axis])


@converts("QuantizeLinear")
def quantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Value:
    """`saturate` concerns only the 8-bit floats."""
    dtype = zero.dtype if zero else np.dtype(np.uint8) if output_dtype is None else output_dtype
    require(output_dtype is None or output_dtype == dtype, f"the zero point is {dtype}, not {output_dtype}")
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"cannot quantise to {dtype}")
    working = scale.dtype if precision is None else precision
    y = as_float(b, b.map("round", b.cast(x, working) / b.cast(_spread(b, scale, x, axis, block_size), working)))
    if zero:
        y = y + b.cast(_spread(b, zero, x, axis, block_size), y.dtype)
    return b.cast(b.activation(y, "clip", floor=np.iinfo(dtype).min, ceiling=np.iinfo(dtype).max), dtype)


@converts("DequantizeLinear")
def dequantize(
    b: Tracer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    y = b.cast(x, np.float32)
    if zero:
        y = y - b.cast(_spread(b, zero, x, axis, block_size), y.dtype)
    y = y * b.cast(_spread(b, scale, x, axis, block_size), y.dtype)
    return b.cast(y, scale.dtype if output_dtype is None else output_dtype)
