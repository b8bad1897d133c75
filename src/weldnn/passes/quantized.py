"""Quantised layers become products of 8-bit tensors, with their scales in the epilogue."""

from weldnn.graph.core import Value
from weldnn.graph.ops.quantize import Dequantize, Quantize, Saturate
from weldnn.graph.types import FP8
from weldnn.passes.rewrite import Rewriter


def spell_quantize(b: Rewriter, op: Quantize, inputs: tuple[Value, ...]) -> Value:
    x, scale, zero = inputs
    return b.apply(Saturate(op.dtype), (x / scale if op.dtype.name == FP8 else b.map("round", x / scale)) + zero)


def spell_dequantize(b: Rewriter, op: Dequantize, inputs: tuple[Value, ...]) -> Value:
    return (b.cast(inputs[0], "float32") - inputs[2]) * inputs[1]


RULES = (spell_quantize, spell_dequantize)
