"""Making a graph concrete: typing it, expanding its composites and folding its constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from weldnn.errors import ModelError
from weldnn.graph.builder import Builder, Operand
from weldnn.graph.constant import Constant, remembered
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.counts import Size, Undecided
from weldnn.graph.op import Composite, Op, Primitive, as_tuple
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.quantize import Dequantize
from weldnn.graph.ops.sequence import TensorList, as_tensors, item_specs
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

    assumes = False
    """Whether the host knows the counts before a run, and can check what is assumed of them."""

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

    def sizes(self, value: Value) -> list[Size] | None:
        """A small tensor's integers, if some are counts. Only the tracer of `weldnn.stages` has those."""
        return None

    def count(self, value: Value, most: int) -> Size:
        """The one integer of a tensor, from 0 to `most`, as the size of an axis."""
        return int(self.known(value).item())

    def assume(self, size: Size) -> None:
        """The graph is only for runs in which this is not negative."""
        raise Undecided

    def assume_equal(self, a: Size, b: Size) -> None:
        self.assume(a - b)
        self.assume(b - a)

    def size(self, value: Value, axis: int) -> int:
        """One size of a value. A composite that reads sizes only so is expanded again only when one of them changes."""
        return value.shape[axis]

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
            folded.append(Value(self, "", type, constant := Constant(type, key, array, recipe)))
            if isinstance(op, Dequantize) or (constants and constants[0].dequantized and isinstance(op, View | Map)):
                constant.dequantized = op, constants
        return tuple(folded) or values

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
        case Map():
            return False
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
            if (spec := graph.specs[name]).is_sequence and shapes:
                items = [tracer.typed_input(item, shapes[item.name]) for item in item_specs(spec, shapes)]
                self[value] = TensorList(tracer, items)
            else:
                self[value] = tracer.typed_input(spec, shapes[name] if shapes else value.shape)
                self[value].inherit(value)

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
                copy.inherit(original)

    def finish(self, graph: Graph) -> Graph:
        outputs = as_tensors({name: self[value] for name, value in graph.outputs.items()}, graph.output_specs)
        tensors = {name: self[value] for name, value in graph.tensors.items() if value in self}
        built = replace(self.tracer._graph, outputs=outputs, tensors=tensors, metadata=dict(graph.metadata))
        return built.pruned()  # Not `build`: empty sequences leave no output.


class _Sizeless(Value):
    """A tensor of which a composite can learn the type of element and the rank. Its shape raises `TypeError`."""

    __slots__ = ("rank",)
    rank: int


class _Expansion(NamedTuple):
    """What a composite did without knowing its inputs' sizes, and so would do at any.

    Values are numbered through the inputs, the constants and the steps' results.
    """

    constants: list[Constant]
    steps: list[tuple[Op, list[int]]]
    sizes: list[tuple[int, int, int]]
    """The sizes that it did ask for: a value, an axis and the answer."""
    results: list[int]

    def replay(self, tracer: Tracer, inputs: list[Any]) -> list[Value] | None:
        values = [*inputs, *map(tracer.wrap, self.constants)]
        for op, operands in self.steps:
            values += tracer.apply_many(op, [*map(values.__getitem__, operands)], 1)
        for number, axis, size in self.sizes:
            if values[number].shape[axis] != size:
                return None
        return [*map(values.__getitem__, self.results)]


class _Recorder(Tracer):
    """Expands a composite on sizeless values, while another tracer follows with the real types."""

    def __init__(self) -> None:
        super().__init__()
        self._follower, self._typed = Tracer(), dict[Value, Value]()
        self._steps: list[tuple[Op, tuple[Value, ...], tuple[Value, ...]]] = []
        self._sizes: list[tuple[Value, int, int]] = []

    def record(self, node: Node, given: Sequence[Value | None]) -> _Expansion:
        inputs = [x and self._disguised(x, bool(x.constant)) for x in given]
        results = self.apply_many(node.op, inputs, len(node.outputs))[: len(node.outputs)]
        require(len(results) == len(node.outputs) and None not in results, "an output is missing")
        require(TensorList not in map(type, results), "a sequence is no step's result")
        made = [value for _, _, outputs in self._steps for value in outputs]
        used = dict.fromkeys([*(value for _, operands, _ in self._steps for value in operands), *results])
        others = {*inputs, *made}
        constants = {value: value.constant for value in used if value.constant and value not in others}
        numbers = {value: number for number, value in enumerate([*inputs, *constants, *made])}
        steps = [(op, [numbers[value] for value in operands]) for op, operands, _ in self._steps]
        sizes = [(numbers[value], axis, size) for value, axis, size in self._sizes]
        return _Expansion([*constants.values()], steps, sizes, [numbers[value] for value in results])

    def known(self, value: Value) -> Array:
        require(value.constant, "it depends on the input's values")
        return super().known(value)

    def size(self, value: Value, axis: int) -> int:
        if value.constant:
            return value.shape[axis]
        self._sizes.append((value, axis, size := self._typed[value].shape[axis]))
        return size

    def apply_many(self, op: Op, inputs: Iterable[Operand | None], count: int) -> tuple[Value, ...]:
        values = self._values(inputs)
        if isinstance(op, Composite) or None in values:
            return super().apply_many(op, values, count)
        typed = tuple(self._follower.wrap(x.constant) if x.constant else self._typed[x] for x in values)
        results, folds = self._follower.apply_many(op, typed, count), all(x.constant for x in values)
        if results == typed and (folds or isinstance(op, Cast)):
            return values
        outputs = tuple(self._disguised(result, folds) for result in results)
        if not (folds and all(x.constant and x.constant.is_computed for x in outputs)):
            self._steps.append((op, values, outputs))  # Kept as a constant, folded weights would stay on the host.
        return outputs

    def _disguised(self, typed: Value, is_constant: bool) -> Value:
        if is_constant and typed.constant:
            return self.wrap(typed.constant)
        value = _Sizeless(self)
        value.dtype, value.rank = typed.dtype, typed.rank
        self._typed[value] = typed if typed._builder() is self._follower else Value(self._follower, "", typed.type)
        return value


def _replayed(tracer: Tracer, node: Node, inputs: list[Value]) -> list[Value] | None:
    """A composite's outputs from its recorded expansion, if it has one. That is made when a second shape comes."""
    kinds = [x and (x.constant.key if x.constant else (x.dtype, len(x.shape))) for x in inputs]
    earlier, expansion = node.expansion
    if kinds != earlier or not isinstance(node.op, Composite):
        node.expansion = kinds, None
        return None
    tracer._names, tracer._origin = node.names, node.origin
    try:
        if expansion is None:
            node.expansion = kinds, False
            node.expansion = kinds, (expansion := _Recorder().record(node, inputs))
        return expansion.replay(tracer, inputs) if expansion else None
    except (TypeError, Unsupported):  # It needs sizes. Or it fails, and expanding it will say why.
        return None


def specialize(graph: Graph, shapes: Mapping[str, Shape], answers: Iterable[Array] = ()) -> Graph:
    """The concrete graph for these input shapes. One error lists every node that fails on inputs that did not.

    Raises `DataDependentShape` where a shape depends on values; call again with its answer after the earlier ones.
    """
    tracer = Tracer(answers)
    copy, failures = Copy(tracer, graph, shapes), list[str]()
    for node in graph.pruned().nodes:
        if not failures or all(map(copy.has, node.inputs)):
            inputs = [*map(copy.__getitem__, node.inputs)]
            try:
                copy.record(node.outputs, _replayed(tracer, node, inputs) or tracer.repeat(node, inputs))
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
