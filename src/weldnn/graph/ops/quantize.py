"""Quantisation. A quantised layer is `Dequantize` of its operands, the float operator, and `Quantize`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.ops.pointwise import Cast
from weldnn.graph.types import FLOAT32, FP8, Array, DType, TensorType, broadcast, require

_STORED = ("int8", "uint8", "int16", "uint16", FP8)


def limits(dtype: DType) -> tuple[int, int]:
    """Where a type saturates."""
    return (-448, 448) if dtype.name == FP8 else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@dataclass(frozen=True)
class Saturate(Cast):
    """To the nearest value of the type, with ties to even. Among integers, NaN becomes 0."""

    def reference(self, x: Array) -> Array:
        nearest = x if self.dtype.name == FP8 else np.rint(np.where(np.isnan(x), 0, x))
        return np.clip(nearest, *limits(self.dtype)).astype(self.dtype)

    def __str__(self) -> str:
        return f"round to {self.dtype}"


@dataclass(frozen=True)
class Quantize(Primitive):
    """`round(x / scale) + zero`, saturated. The three are float32, and broadcast."""

    dtype: DType

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        require(self.dtype.name in _STORED, f"cannot quantise to {self.dtype}")
        require(x.dtype == scale.dtype == zero.dtype == FLOAT32, "the input, scale and zero point must be float32")
        return TensorType(self.dtype, broadcast(x.shape, scale.shape, zero.shape))

    def reference(self, x: Array, scale: Array, zero: Array) -> Array:
        return Saturate(self.dtype).reference((x / scale if self.dtype.name == FP8 else np.rint(x / scale)) + zero)

    def __str__(self) -> str:
        return f"quantize to {self.dtype}"


@dataclass(frozen=True)
class Dequantize(Primitive):
    """`(q - zero) * scale`. The scale, the zero point and the result are float32, and the zero point is whole."""

    def infer(self, q: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        require(q.dtype.name in (*_STORED, "int32"), f"cannot dequantise {q.dtype}")
        require(scale.dtype == zero.dtype == FLOAT32, "the scale and the zero point must be float32")
        return TensorType(FLOAT32, broadcast(q.shape, scale.shape, zero.shape))

    def reference(self, q: Array, scale: Array, zero: Array) -> Array:
        return (q.astype(scale.dtype) - zero) * scale

    def __str__(self) -> str:
        return "dequantize"
