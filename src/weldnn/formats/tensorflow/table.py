"""The table of TensorFlow's operators, which TensorFlow Lite's are translated into too.

A converter's signature declares its inputs and attributes, as in `formats/onnx/table.py`. Tensors have the model's own
layout: a window moves the channels first and back, and a pass cancels those moves.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from weldnn.errors import ModelError
from weldnn.formats.onnx.ops import common
from weldnn.formats.onnx.table import Attributes, Converter
from weldnn.graph.builder import Builder
from weldnn.graph.core import Graph, Value
from weldnn.graph.counts import Size
from weldnn.graph.op import Composite
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Unsupported, require

F = TypeVar("F", bound=Callable[..., Any])

CONVERTERS: dict[str, Converter] = {}
MOST_OUTPUTS = 1 << 12


def converts(*op_types: str, outputs: int = 1) -> Callable[[F], F]:
    def enter(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function, 1, outputs, ())))
        return function

    return enter


def _few(value: Value) -> Value:
    """A file can state a huge constant in a few bytes."""
    require(value.type.size <= MOST_OUTPUTS, f"a tensor of shape {value.shape} stands where a few numbers are expected")
    return value


def integers(b: Tracer, value: Value) -> list[int]:
    return common.integers(b, _few(value))


def sizes_in(b: Tracer, value: Value) -> list[Size]:
    return common.sizes_in(b, _few(value))


def integer(b: Tracer, value: Value) -> int:
    require(len(found := integers(b, value)) == 1, f"{found} stands where one number is expected")
    return found[0]


@dataclass(frozen=True)
class Operator(Composite):
    """A node that its converter has checked."""

    op_type: str
    attributes: Attributes
    outputs: int

    def expand(self, b: Tracer, *inputs: Value | None) -> Value | Sequence[Value]:
        converter = CONVERTERS[self.op_type]
        asked = {"outputs": self.outputs} if "outputs" in converter.parameters else {}
        try:
            return converter.function(b, *inputs, **dict(self.attributes), **asked)
        except Unsupported:
            raise
        except (ArithmeticError, IndexError, ValueError) as error:  # Converters unpack shapes as they should be.
            raise Unsupported(f"the inputs and attributes do not suit each other: {error}") from None

    def __str__(self) -> str:
        return self.op_type


class OperatorBuilder(Builder):
    """What the two readers have in common."""

    _copies = False

    def __init__(self) -> None:
        super().__init__()
        self._problems: list[str] = []

    def refuse(self, where: str, reason: object) -> Value:
        """Notes a problem, and gives a stand-in so that later nodes are still checked."""
        self._problems.append(f"{where}: {reason}")
        return Value(self)

    def finish(self, outputs: Mapping[str, Value], metadata: Mapping[str, str] | None = None) -> Graph:
        if self._problems:
            raise ModelError("\n".join(self._problems))
        return self.build(outputs, metadata)

    def operator(
        self, op_type: str, inputs: Sequence[Value | None], attributes: dict[str, Any] | None = None, outputs: int = 1
    ) -> tuple[Value, ...]:
        require(op_type in CONVERTERS, "this operator is not supported")
        admitted = CONVERTERS[op_type].check(op_type, 1, inputs, outputs, attributes or {})
        if op_type == "DetectionOutput":  # It needs no shapes, and detectors know a model by the graph's own operator.
            return (CONVERTERS[op_type].function(self, *inputs, **dict(admitted)),)
        return self.apply_many(Operator(op_type, admitted, outputs), inputs, outputs)
