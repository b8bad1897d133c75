"""Reading lists of nodes: a model's graph, its subgraphs, and the bodies of functions."""

from __future__ import annotations

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats import custom
from weldnn.formats.onnx import control, table
from weldnn.formats.onnx.protos import attribute_value, is_message, text
from weldnn.formats.onnx.tensors import FOUR_BITS, Tensors
from weldnn.formats.onnx.upgrade import upgrade
from weldnn.graph.builder import Builder, check_node_count
from weldnn.graph.constant import Constant
from weldnn.graph.core import Node, Value
from weldnn.graph.ops.control import Body, ForEach, Step
from weldnn.graph.ops.pointwise import Cast
from weldnn.graph.types import FLOAT32, RUN, Array, DType, TensorSpec, Unsupported, is_bfloat16, require

if TYPE_CHECKING:
    from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TensorProto

MAX_DEPTH = 64
"""How deeply functions may call each other."""
MAX_NESTING = 32
"""How deeply subgraphs may lie in each other. Protobuf reads no deeper file."""
MAX_CALLS = 100_000
"""How many calls of functions a model may make. A few nested functions can stand for any number."""
_FOR_ONE_CPU = "onnxruntime laid this out for one CPU; load the original, or save it with the level ORT_ENABLE_EXTENDED"


def domain_of(message: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def standard_opset(imports: Iterable[OperatorSetIdProto]) -> int | None:
    """Of several, the highest counts."""
    return max((entry.version for entry in imports if not domain_of(entry)), default=None)


def full_type(node: NodeProto) -> str:
    return f"{text(domain_of(node))}.{text(node.op_type)}".lstrip(".")


def node_name(node: NodeProto) -> str:
    """Names are optional, so a node without one goes by its first output's."""
    return text(node.name or next(filter(None, node.output), node.op_type))


@dataclass(frozen=True)
class Scope:
    opset: int | None
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    """Those of the function that is being read, which its nodes may refer to."""
    prefix: str = ""
    calls: tuple[tuple[str, str, str], ...] = ()
    """The functions that it is inside."""
    nesting: int = 0
    """How many subgraphs it is inside."""
    turns: tuple[Value | None, ...] = ()
    """The turn's number in each loop that it is inside. SequenceMap has none."""

    def in_turn(self, turn: Value | None) -> Scope:
        return replace(self, turns=(*self.turns, turn))

    def value(self, name: str) -> Value:
        require(name in self.values, f"nothing before it computes '{name}'")
        return self.values[name]


class Reader(Builder):
    """A builder that takes ONNX nodes. It notes what it cannot take in `problems`, and goes on."""

    _copies = False

    def __init__(self, tensors: Tensors, functions: Iterable[FunctionProto] = ()) -> None:
        super().__init__()
        self.tensors, self.problems = tensors, list[str]()
        self._functions = {(domain_of(f), f.name, f.overload): f for f in functions}
        self._calls, self._draws, self._four_bits = 0, 0, set[Value]()

    def read_graph(self, graph: GraphProto, scope: Scope) -> list[Value]:
        """Adds the initializers and nodes to a scope that has the inputs, and gives the outputs."""
        for tensor in graph.initializer:
            try:
                scope.values[tensor.name] = self._initializer(tensor)
            except Unsupported as reason:
                scope.values[tensor.name] = self.refuse(f"initializer '{tensor.name}'", reason)
        for sparse in graph.sparse_initializer:
            try:
                scope.values[sparse.values.name] = self._constant(self.tensors.dense(sparse))
            except Unsupported as reason:
                scope.values[sparse.values.name] = self.refuse(f"initializer '{sparse.values.name}'", reason)
        return self._read_nodes(graph.node, [info.name for info in graph.output], scope)

    def read_function(
        self,
        function: FunctionProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        caller: Scope,
    ) -> list[Value]:
        require(
            len(inputs) <= len(function.input), f"it has {len(inputs)} inputs, and takes at most {len(function.input)}"
        )
        arguments: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opset = standard_opset(function.opset_import) or caller.opset
        scope = replace(caller, opset=opset, values=ChainMap(arguments), attributes={**defaults, **attributes})
        return self._read_nodes(function.node, function.output, scope)

    def stated_input(self, spec: TensorSpec) -> Value:
        x = self.input(spec.name, spec.shape, spec.dtype)
        self._graph.specs[spec.name] = spec
        return self.cast_port(x, spec, FLOAT32)

    def cast_port(self, x: Value, spec: TensorSpec, dtype: DType) -> Value:
        """An input or output in bfloat16 is converted, since the model computes in float32."""
        if not is_bfloat16(spec.dtype):
            return x
        each = ForEach(Body((Step(Cast(dtype), spec.name, (0,), 1),), (1,)), 1)
        with self.layer(spec.name, origin=self.tensors.name):
            return self.apply(each if spec.is_sequence else Cast(dtype), x)

    def refuse(self, what: str, reason: object) -> Value:
        """Notes a problem, and gives a stand-in so that later nodes are still checked."""
        self.problems.append(f"{self.tensors.name}: {what}: {reason}")
        return Value(self)

    def read_subgraph(self, graph: GraphProto, scope: Scope, inputs: Sequence[Value]) -> list[Value]:
        if scope.nesting == MAX_NESTING:
            raise ModelError(f"{self.tensors.name}: its subgraphs are nested more than {MAX_NESTING} deep")
        weights = {tensor.name for tensor in graph.initializer}
        names = [info.name for info in graph.input if info.name not in weights]
        require(len(names) == len(inputs), f"its subgraph takes {len(names)} inputs, and is given {len(inputs)}")
        values = scope.values.new_child(dict(zip(names, inputs, strict=True)))
        return self.read_graph(graph, replace(scope, values=values, nesting=scope.nesting + 1))

    def apart(self, read: Callable[[], list[Value]]) -> tuple[list[Node], list[Value]]:
        """The nodes that a function adds, which are kept out of the graph, and its results."""
        start, results = len(self._graph.nodes), read()
        nodes = self._graph.nodes[start:]
        del self._graph.nodes[start:]
        return nodes, results

    def _read_nodes(self, nodes: Sequence[NodeProto], outputs: Iterable[str], scope: Scope) -> list[Value]:
        check_node_count(len(nodes), self.tensors.name)
        for node in _in_order(nodes):
            name, names = scope.prefix + node_name(node), _without_absent_tail(node.output)
            try:
                with self.layer(name, origin=self.tensors.name):
                    results = self._read_node(node, len(names), scope)
                require(len(results) >= len(names), f"it gives {len(results)} outputs, not {len(names)}")
            except Unsupported as reason:
                results = [self.refuse(f"node '{name}' ({full_type(node)})", reason)] * len(names)
            scope.values.update((output, value) for output, value in zip(names, results, strict=False) if output)
        return [scope.values.get(name) or self.refuse(f"output '{name}'", "nothing computes it") for name in outputs]

    def _read_node(self, node: NodeProto, outputs: int, scope: Scope) -> Sequence[Value]:
        inputs = [scope.value(name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        protos = {name: attribute for name, attribute in given.items() if attribute is not None}
        if custom.has(type := f"{domain_of(node)}.{node.op_type}".lstrip(".")) or custom.has(type := node.op_type):
            return custom.add(
                self, type, inputs, {text(name): self._attribute(a) for name, a in protos.items()}, outputs
            )
        if (key := (domain_of(node), node.op_type, node.overload)) in self._functions:
            self._calls += 1
            if self._calls > MAX_CALLS:
                raise ModelError(f"{self.tensors.name}: its functions expand to more than {MAX_CALLS} calls")
            require(key not in scope.calls, "the function calls itself")
            require(len(scope.calls) < MAX_DEPTH, f"functions call each other more than {MAX_DEPTH} deep")
            caller = replace(scope, prefix=f"{scope.prefix}{node_name(node)}/", calls=(*scope.calls, key))
            return self.read_function(self._functions[key], inputs, protos, caller)
        op_type = full_type(node)
        require(domain_of(node) != "com.microsoft.nchwc", _FOR_ONE_CPU)
        require(not domain_of(node) or op_type in table.CONVERTERS, "this operator is not supported")
        if scope.opset is None or scope.opset > table.NEWEST_OPSET:
            raise Unsupported(f"opset {scope.opset} is not supported: the newest is {table.NEWEST_OPSET}")
        attributes = {text(name): self._attribute(attribute) for name, attribute in protos.items()}
        if not op_type.endswith("DequantizeLinear"):
            require(self._four_bits.isdisjoint(inputs), "only DequantizeLinear takes integers of 4 bits")
        if op_type == "Constant":
            return [self._constant(_constant_array(attributes))]
        if op_type in control.READERS:
            return control.READERS[op_type](self, inputs, outputs, attributes, scope)
        if (converter := table.find(op_type, scope.opset)) and "draw" in converter.parameters:
            inputs.insert(0, self._draw(scope))
        return self._read_operator(op_type, scope.opset, inputs, outputs, attributes)

    def _draw(self, scope: Scope) -> Value:
        """All that tells one draw of random numbers from another."""
        require(all(scope.turns), "random numbers inside SequenceMap are not supported")
        run = self._graph.inputs.get(RUN.name) or self.input(RUN.name, RUN.shape, RUN.dtype)
        self._draws += 1
        return self.apply(table.Operator("SequenceConstruct", 11, (), 1), self.constant(self._draws), run, *scope.turns)

    def _read_operator(
        self, op_type: str, opset: int, inputs: list[Value | None], outputs: int, attributes: dict[str, Any]
    ) -> Sequence[Value]:
        opset = upgrade(op_type, opset, attributes)
        converter = table.find(op_type, opset)
        if converter is None:
            raise Unsupported("this operator is not supported")
        for position, name in enumerate(converter.promoted, 1):
            if name in attributes:
                inputs += [None] * (position + 1 - len(inputs))
                require(inputs[position] is None, f"'{name}' is both an attribute and an input")
                inputs[position] = self.constant(np.zeros(0, np.int64) if (v := attributes.pop(name)) == () else v)
        op = table.Operator(op_type, opset, converter.check(op_type, opset, inputs, outputs, attributes), outputs)
        return self.apply_many(op, inputs, outputs)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = attribute_value(attribute)
        if is_message(value, "SparseTensorProto"):
            return self.tensors.dense(value)
        return self.tensors.array(value) if is_message(value, "TensorProto") else value

    def _initializer(self, tensor: TensorProto) -> Value:
        if tensor.data_type not in FOUR_BITS:
            return self._constant(self.tensors.array(tensor))
        self._four_bits.add(value := self._constant(self.tensors.widened(tensor)))
        return value

    def _constant(self, array: Array) -> Value:
        return self.wrap(Constant.of(array, by_content=False))


def _constant_array(attributes: Mapping[str, Any]) -> Array:
    require(len(attributes) == 1, f"it takes one attribute, not {len(attributes)}")
    ((name, value),) = attributes.items()
    if name in ("value", "sparse_value") and isinstance(value, np.ndarray):
        return value
    dtype = {"value_int": np.int64, "value_float": np.float32}.get(name.removesuffix("s"))
    require(dtype and np.asarray(value).dtype.kind in "if", f"attribute '{name}' is not supported")
    return np.array(value, dtype)


def _without_absent_tail(names: Sequence[str]) -> Sequence[str]:
    return names[: max((index + 1 for index, name in enumerate(names) if name), default=0)]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (info.name for info in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def needed_for(nodes: Sequence[NodeProto], names: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that these tensors depend on, and all the tensors that those read."""
    needed, kept = set(names), []
    for node in reversed(_in_order(nodes)):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(_reads(node))
            kept.append(node)
    return kept[::-1], needed


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The file's order, mended where an editing tool put a node before its inputs. Nodes in a cycle come last."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    awaited = [{makers[name] for name in _reads(node) if name in makers} - {index} for index, node in enumerate(nodes)]
    readers = defaultdict(list)
    for index, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(awaited) if not sources], []
    while ready:
        order.append(heapq.heappop(ready))
        for index in readers[order[-1]]:
            awaited[index].remove(order[-1])
            if not awaited[index]:
                heapq.heappush(ready, index)
    return [nodes[index] for index in (*order, *(index for index, sources in enumerate(awaited) if sources))]
