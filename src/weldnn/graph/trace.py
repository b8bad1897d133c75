"""Making a graph concrete: typing it, expanding its composites and folding its constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from weldnn.errors import ModelError
from weldnn.graph.builder import Builder, Operand
from weldnn.graph.constant import Constant, remembered
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Composite, Op, Primitive, as_tuple
from weldnn.graph.ops.pointwise import Cast
from weldnn.graph.ops.shape import Concat, Pad, Reshape, View
from weldnn.graph.types import Array, Shape, TensorSpec, TensorType, Unsupported, require, require_rank

MAX_ELEMENTS = 1 << 36
"""No tensor may have more. It is far above any GPU's memory, and stops a damaged file from asking for it."""


_constant_of, _key_of = attrgetter("constant"), attrgetter("constant.key")


class DataDependentShape(Exception):
    """A shape depends on the input's values. The answer is the one output of `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Tracer(Builder):
    """A builder whose values have types. It holds primitives only, and none whose inputs are all constant."""

    def __init__(self, answers: Iterable[Array] = ()) -> None:
        super().__init__()
        self._answers, self._answered = iter(answers), dict[Value, Array]()

    def typed_input(self, spec: TensorSpec, shape: Shape) -> Value:
        self._graph.specs[spec.name] = spec
        value = self._graph.inputs[spec.name] = Value(self, spec.name, TensorType(spec.dtype, shape))
        return value

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        data = np.asarray(array, dtype)
        return self.wrap(Constant.of(data.astype(np.float32) if dtype is None and data.dtype == np.float64 else data))

    def known(self, value: Value) -> Array:
        """The contents of a value that a shape depends on. One that is not constant takes the next answer."""
        if value.constant is not None:
            return value.constant.array
        if value not in self._answered:
            answer = next(self._answers, None)
            if answer is None:
                raise DataDependentShape(self.build({"answer": value}).pruned())
            self._answered[value] = answer
        return self._answered[value]

    def apply_many(self, op: Op, inputs: Iterable[Operand | None], count: int) -> tuple[Value, ...]:
        values = self._values(inputs)
        if isinstance(op, Composite):
            return as_tuple(op.expand(self, *values))
        assert isinstance(op, Primitive)
        require(None not in values, "an input is missing")
        if all(map(_constant_of, values)):
            return self._fold(op, values)
        op, types = _infer(op, values)
        if _changes_nothing(op, values):
            return values
        if 0 in types[0].shape and all(type.size == 0 for type in types):
            return tuple(self.constant(np.empty(type.shape, type.dtype), type.dtype) for type in types)
        if isinstance(op, Reshape) and values[0].node and isinstance(values[0].node.op, Reshape):
            return self.apply_many(op, values[0].node.inputs, 1)
        return self._append(op, values, tuple([Value(self, "", type) for type in types]))

    def _fold(self, op: Primitive, values: tuple[Value, ...]) -> tuple[Value, ...]:
        """Each input shape folds the same constants, so the outcome is remembered."""
        constants = [*map(_constant_of, values)]
        if not (known := remembered(op, *map(_key_of, values))):
            op, types = _infer(op, values)
            results = [] if _changes_nothing(op, values) else Constant.fold(op, constants, types)
            known[:] = op, [result.record for result in results]
        op, records = known
        folded = []
        for index, (type, key, array) in enumerate(records):
            recipe = (op, constants, index) if array is None else None
            folded.append(Value(self, "", type, Constant(type, key, array, recipe)))
        return tuple(folded) or values

    def once(
        self, function: Callable[..., Sequence[Value]], inputs: Sequence[Value | None], *options: Hashable
    ) -> Sequence[Value]:
        """`function(self, *inputs, *options)`. If it folds to small constants, a later input shape skips its steps."""
        if not all(value.constant for value in inputs if value):
            return function(self, *inputs, *options)
        if known := remembered(function, options, *[value and _key_of(value) for value in inputs]):
            return [self.wrap(Constant(*record)) for record in known]
        results = function(self, *inputs, *options)
        records = [value.constant.record for value in results if value.constant]
        if len(records) == len(results) and all(array is not None for _, _, array in records):
            known[:] = records
        return results

    def repeat(self, node: Node, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        """Applies another graph's node to values of this one."""
        typed = node.outputs and node.outputs[0]._type and not isinstance(node.op, Reshape)
        if typed and not all(value and value.constant for value in inputs):  # Nothing is left to work out.
            self._names, self._origin = node.names, node.origin
            return self._append(node.op, self._values(inputs), tuple(Value(self, "", old.type) for old in node.outputs))
        outer, self._names, self._origin = (self._names, self._origin), node.names, node.origin
        try:
            outputs = self.apply_many(node.op, inputs, len(node.outputs))
            if len(outputs) < len(node.outputs):
                raise Unsupported(f"it gives {len(outputs)} outputs, not {len(node.outputs)}")
        except Unsupported as reason:
            types = ", ".join(str(value.type) for value in inputs if value)
            raise ModelError(f"{node.describe()}{' on ' + types if types else ''}: {reason}") from None
        finally:
            self._names, self._origin = outer
        return outputs[: len(node.outputs)]


def _infer(op: Primitive, inputs: tuple[Value, ...]) -> tuple[Primitive, tuple[TensorType, ...]]:
    """The bound operator, and the types of its results."""
    given = [value.type for value in inputs]
    op = op.bind(given)
    types = as_tuple(op.infer(*given))
    for type in types:
        if type.size > MAX_ELEMENTS:
            raise Unsupported(f"a result of {type} is over the limit of {MAX_ELEMENTS} elements")
        require_rank(len(type.shape))
    return op, types


def _changes_nothing(op: Primitive, inputs: tuple[Value, ...]) -> bool:
    match op:
        case View():
            return op.changes_nothing(inputs[0].type)
        case Cast():
            return op.dtype == inputs[0].dtype
        case Pad():
            return not any(map(any, op.pads))
        case Concat():
            return len(inputs) == 1
    return False


class Copy(dict[Value | None, Value]):
    """A graph's values as a tracer has repeated them."""

    def __init__(self, tracer: Tracer, graph: Graph, shapes: Mapping[str, Shape] | None = None) -> None:
        """Starts with the graph's inputs, at these shapes or else their own."""
        self.tracer = tracer
        for name, value in graph.inputs.items():
            self[value] = tracer.typed_input(graph.specs[name], shapes[name] if shapes else value.shape)

    def __missing__(self, value: Value | None) -> Value | None:
        if value is None:
            return None
        if value.constant is None:
            raise KeyError(value)
        copy = self[value] = self.tracer.wrap(value.constant)
        return copy

    def has(self, value: Value | None) -> bool:
        return value is None or value.constant is not None or value in self

    def record(self, originals: Iterable[Value], copies: Iterable[Value]) -> None:
        for original, copy in zip(originals, copies, strict=True):
            if copy is not None:
                self[original] = copy
                copy.name = copy.name or original.name
                copy.fits_half |= original.fits_half

    def finish(self, graph: Graph) -> Graph:
        outputs = {name: self[value] for name, value in graph.outputs.items()}
        tensors = {name: self[value] for name, value in graph.tensors.items() if value in self}
        return replace(self.tracer.build(outputs, graph.metadata), tensors=tensors).pruned()


def specialize(graph: Graph, shapes: Mapping[str, Shape], answers: Iterable[Array] = ()) -> Graph:
    """The concrete graph for these input shapes. One error lists every node that fails on inputs that did not.

    Raises `DataDependentShape` where a shape depends on values; call again with its answer after the earlier ones.
    """
    tracer = Tracer(answers)
    copy, failures = Copy(tracer, graph, shapes), []
    for node in graph.pruned().nodes:
        if all(map(copy.has, node.inputs)):
            try:
                copy.record(node.outputs, tracer.repeat(node, [copy[value] for value in node.inputs]))
            except ModelError as error:
                failures.append(str(error))
    if failures:
        raise ModelError("\n".join(failures))
    return copy.finish(graph)


class ShapedBuilder(Builder):
    """A builder that follows the graph at its declared input shapes, for formats whose weights' shapes are implied.

    The graph stays free. A node that fails at the declared shapes raises `Unsupported` as it is added.
    """

    _copies = False

    def __init__(self) -> None:
        super().__init__()
        self._copy = Copy(Tracer(), self._graph)

    def type_of(self, value: Value) -> TensorType:
        if not self._copy.has(value):
            spec = self._graph.specs[value.name]
            assert spec.declared is not None
            self._copy[value] = self._copy.tracer.typed_input(spec, spec.declared)
        return self._copy[value].type

    def _append(self, op: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> tuple[Value, ...]:
        for value in filter(None, inputs):
            self.type_of(value)
        results = self._copy.tracer.apply_many(op, [self._copy[value] for value in inputs], len(outputs))
        self._copy.record(outputs, results[: len(outputs)])
        return super()._append(op, inputs, outputs)
