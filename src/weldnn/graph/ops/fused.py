"""Operators that only the passes make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.graph.core import Node, Value
from weldnn.graph.op import Op, Primitive, as_tuple
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import AveragePool
from weldnn.graph.ops.quantize import Dequantize
from weldnn.graph.ops.recurrent import Recurrent
from weldnn.graph.ops.reduce import Normalize
from weldnn.graph.types import FLOAT32, Array, DType, TensorType

Pointwise = Map | Cast | Dequantize


@dataclass(frozen=True)
class Step:
    op: Pointwise
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Fused(Primitive):
    """An anchor, or none, and an epilogue of pointwise steps on tensors of one shape: the work of one launch.

    The first `arity` inputs are the anchor's. Steps and results refer to registers, which are numbered through the
    anchor's outputs, the other inputs and the steps' own results.
    """

    anchor: Primitive | None
    arity: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def registers(self, inputs: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """Every register, where `apply(op, *operands)` gives an operator's results."""
        registers = [*(as_tuple(apply(self.anchor, *inputs[: self.arity])) if self.anchor else ())]
        registers += inputs[self.arity :]
        for step in self.steps:
            registers.append(apply(step.op, *(registers[index] for index in step.operands)))
        return registers

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        registers = self.registers(inputs, lambda op, *types: op.infer(*types))
        return tuple(registers[index] for index in self.results)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        floats = np.result_type(FLOAT32, *(x.dtype for x in inputs if x.dtype.kind == "f"))

        def apply(op: Primitive, *operands: Array) -> Any:
            result: Any = op.reference(*operands)
            return result.astype(floats) if isinstance(op, Cast) and op.dtype.kind == "f" else result

        registers = self.registers(inputs, apply)
        return tuple(registers[index] for index in self.results)

    def __str__(self) -> str:
        steps = f"[{', '.join(str(step.op) for step in self.steps)}]" if self.steps else ""
        return f"{self.anchor or 'pointwise'} {steps}".strip()


@dataclass(frozen=True)
class ConvSum(Primitive):
    """The sum of two convolutions, as one with the depth of both. The inputs are x, w, x, w."""

    first: Conv
    second: Conv

    def infer(self, x: TensorType, w: TensorType, *second: TensorType) -> TensorType:
        return self.first.infer(x, w)

    def reference(self, x: Array, w: Array, *second: Array) -> Array:
        return self.first.reference(x, w) + self.second.reference(*second)

    def __str__(self) -> str:
        return f"{self.first} + {self.second}"


@dataclass(frozen=True)
class Narrow(Primitive):
    """Operators that read int8 or fp8 as the numbers that they hold, less `zero`. Each gives one result in `dtype`.

    The inputs are those of each in turn.
    """

    of: tuple[Conv | MatMul | AveragePool, ...]
    dtype: DType
    zero: int = 0

    def _each(self, inputs: Sequence[Any]) -> list[tuple[Any, Sequence[Any]]]:
        return [(op, inputs[2 * index : 2 * index + 2]) for index, op in enumerate(self.of)]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        floats = [TensorType(FLOAT32, x.shape) for x in inputs]
        return tuple(TensorType(self.dtype, op.infer(*types).shape) for op, types in self._each(floats))

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        wide = [x.astype(np.float64) for x in inputs]
        return tuple(op.reference(x - self.zero, *rest).astype(self.dtype) for op, (x, *rest) in self._each(wide))

    def __str__(self) -> str:
        return " and ".join(map(str, self.of))


PRODUCTS = (Conv, ConvTranspose, ConvSum, Narrow, MatMul, Attention, Recurrent)
"""The operators that run on the tensor cores."""


@dataclass(frozen=True)
class Moments(Primitive):
    """A normalisation's statistics, in float32. Applying them is pointwise."""

    of: Normalize

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, self.of.reduced(x).shape),) * 3

    def reference(self, x: Array) -> tuple[Array, ...]:
        return self.of.statistics(x)

    def __str__(self) -> str:
        return f"moments over {list(self.of.axes)}"


def anchor_of(node: Node) -> tuple[Op | None, tuple[Value, ...]]:
    """A node's operator without its epilogue, and that operator's inputs."""
    if isinstance(node.op, Fused):
        return node.op.anchor, node.inputs[: node.op.arity]
    return node.op, node.inputs
