"""A free graph as JSON, and back. Values are numbered in the order in which they are first met."""

from typing import Any

from weldnn.engine.file import Writer
from weldnn.engine.records import Decoder, encode
from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.types import TensorType


def encode_graph(graph: Graph, writer: Writer) -> dict[str, Any]:
    numbers: dict[Value, int] = {}

    def number(value: Value | None) -> int | None:
        return None if value is None else numbers.setdefault(value, len(numbers))

    def described(value: Value) -> dict[str, Any]:
        if not value.constant:
            return {"name": value.name}
        return {"name": value.name, "key": value.constant.key, "contents": encode(value.constant.array, writer)}

    data: dict[str, Any] = {"inputs": {name: number(value) for name, value in graph.inputs.items()}}
    data["nodes"] = [
        {
            "op": encode(node.op, writer),
            "inputs": list(map(number, node.inputs)),
            "outputs": list(map(number, node.outputs)),
            "names": node.names,
            "origin": node.origin,
        }
        for node in graph.nodes
    ]
    data["outputs"] = {name: number(value) for name, value in graph.outputs.items()}
    data["tensors"] = {name: numbers[value] for name, value in graph.tensors.items() if value in numbers}
    data["values"] = list(map(described, numbers))
    data["specs"] = encode(tuple(graph.specs.values()), writer)
    data["output_specs"] = {name: encode(spec, writer) for name, spec in graph.output_specs.items()}
    return data | {"metadata": graph.metadata}


def decode_graph(data: dict[str, Any], decode: Decoder) -> Graph:
    def value_of(entry: dict[str, Any]) -> Value:
        if "contents" not in entry:
            return Value(None, entry["name"])
        array = decode(entry["contents"])
        type = TensorType(array.dtype, array.shape)
        # With its old key, a weight is shared between the saved plans and new ones.
        return Value(None, entry["name"], type, Constant(type, entry["key"], array))

    values: dict[int | None, Any] = {None: None, **dict(enumerate(map(value_of, data["values"])))}

    def node_of(entry: dict[str, Any]) -> Node:
        if not isinstance(op := decode(entry["op"]), Op):
            raise ValueError(f"a node holds a {type(op).__name__}, which is not an operator")
        inputs, outputs = (tuple(values[number] for number in entry[side]) for side in ("inputs", "outputs"))
        return Node(op, inputs, outputs, tuple(entry["names"]), entry["origin"])

    def named(part: str) -> dict[str, Value]:
        return {name: values[number] for name, number in data[part].items()}

    return Graph(
        {spec.name: spec for spec in decode(data["specs"])},
        named("inputs"),
        list(map(node_of, data["nodes"])),
        named("outputs"),
        named("tensors"),
        {name: decode(spec) for name, spec in data["output_specs"].items()},
        data["metadata"],
    )
