"""Reading If, Loop, Scan and SequenceMap."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.formats.onnx.protos import is_message
from weldnn.formats.onnx.table import Ints, Operator, admit
from weldnn.formats.onnx.tensors import computed_in, tensor_spec
from weldnn.graph.core import Node, Value
from weldnn.graph.ops.control import Body, Extend, ForEach, If, Loop, Stack
from weldnn.graph.types import FLOAT32, INT64, TensorSpec, require

if TYPE_CHECKING:
    from weldnn.formats.onnx.nodes import Reader, Scope

Inputs = list[Any]


def read_if(reader: Reader, inputs: Inputs, outputs: int, attributes: dict[str, Any], scope: Scope) -> Sequence[Value]:
    graphs: list[Any] = [attributes.get(name) for name in ("then_branch", "else_branch")]
    complete = len(inputs) == 1 and len(attributes) == 2 and all(is_message(graph, "GraphProto") for graph in graphs)
    require(complete, "it takes a condition, a then_branch and an else_branch")
    (first, then_arguments), (second, else_arguments) = (
        Body.of(*reader.apart(functools.partial(reader.read_subgraph, graph, scope, ()))) for graph in graphs
    )
    require(min(len(first.results), len(second.results)) >= outputs, "a branch has too few outputs")
    op = If(first, second, len(then_arguments))
    return reader.apply_many(op, [*inputs, *then_arguments, *else_arguments], outputs)


def read_loop(reader: Reader, inputs: Inputs, outputs: int, attributes: dict[str, Any], scope: Scope) -> list[Value]:
    most, condition, *initial = [*inputs, None, None][: max(len(inputs), 2)]
    graph = attributes.pop("body", None)
    require(
        is_message(graph, "GraphProto") and not attributes and all(initial), "it takes a body and no other attribute"
    )
    require(len(graph.output) > len(initial), "its body must give a condition and each carried value")
    formal = [Value(reader) for _ in range(2 + len(initial))]
    nodes, (again, *results) = reader.apart(lambda: reader.read_subgraph(graph, scope.in_turn(formal[0]), formal))
    # A tensor that each turn only lengthens is joined once, at the end.
    grown = {k: node for k in range(len(initial)) if (node := _lengthening(nodes, formal[2 + k], again, results, k))}
    carried, items = [k for k in range(len(initial)) if k not in grown], results[len(initial) :]
    body, arguments = Body.of(
        [node for node in nodes if node not in grown.values()],
        [again, *(results[k] for k in carried), *items, *(node.inputs[1] for node in grown.values())],
        [*formal[:2], *(formal[2 + k] for k in carried)],
    )
    first = most or reader.constant(np.iinfo(INT64).max, INT64), condition or reader.constant(True)
    given = [*first, *(initial[k] for k in carried), *arguments[2 + len(carried) :]]
    made = iter(reader.apply_many(Loop(body, len(carried), len(items) + len(grown)), given, len(results)))
    last = {k: next(made) for k in carried}
    stacks = [reader.apply(Stack(_item(info)), next(made)) for info in graph.output[1 + len(initial) :]]
    for k, node in grown.items():
        last[k] = reader.apply(Extend(dict(node.op.attributes)["axis"]), initial[k], next(made))  # type: ignore[attr-defined]
    return [*(last[k] for k in range(len(initial))), *stacks]


def _lengthening(nodes: list[Node], carried: Value, again: Value, results: list[Value], k: int) -> Node | None:
    """The Concat that appends to a carried tensor, if nothing else in the body sees that tensor before or after."""
    reads, node = [again, *results, *(value for node in nodes for value in node.inputs)], results[k].node
    concatenates = node and node in nodes and isinstance(node.op, Operator) and node.op.op_type == "Concat"
    alone = reads.count(carried) == reads.count(results[k]) == 1
    return node if node and concatenates and alone and node.inputs[:-1] == (carried,) else None


def read_scan(reader: Reader, inputs: Inputs, outputs: int, attributes: dict[str, Any], scope: Scope) -> list[Value]:
    require(scope.opset and scope.opset >= 9, "Scan is supported from opset 9")
    graph, lists = attributes.pop("body", None), ("axes", "directions")
    kinds = {"num_scan_inputs": int} | {f"scan_{side}_{name}": Ints for side in ("input", "output") for name in lists}
    given = dict(admit(attributes, kinds))
    count = given.get("num_scan_inputs", 0)
    require(is_message(graph, "GraphProto") and all(inputs), "it takes a body, and no input may be absent")
    require(0 < count <= len(inputs), f"num_scan_inputs must be from 1 to {len(inputs)}")
    initial, scanned = inputs[:-count], inputs[-count:]
    require(len(graph.output) >= len(initial), "its body must give each state")
    infos = graph.output[len(initial) :]

    def per_tensor(side: str, tensors: Sequence[Any]) -> list[tuple[Any, int, int]]:
        axes, directions = (given.get(f"scan_{side}_{name}") or (0,) * len(tensors) for name in lists)
        require(len(axes) == len(directions) == len(tensors), f"each scan {side} takes one axis and one direction")
        return list(zip(tensors, axes, directions, strict=True))

    def node(op_type: str, *operands: Value, **named: Any) -> Value:
        return reader.apply(Operator(op_type, 18, tuple(named.items()), 1), *operands)

    sources, formal = per_tensor("input", scanned), [Value(reader) for _ in range(2 + len(initial))]

    def turn() -> list[Value]:
        slices = [node("Gather", x, -1 - formal[0] if back else formal[0], axis=axis) for x, axis, back in sources]
        return [formal[1], *reader.read_subgraph(graph, scope.in_turn(formal[0]), [*formal[2:], *slices])]

    body, arguments = Body.of(*reader.apart(turn), formal)
    length = node("Gather", node("Shape", scanned[0]), reader.constant(sources[0][1], INT64))
    operands = [length, reader.constant(True), *initial, *arguments[len(formal) :]]
    made = reader.apply_many(Loop(body, len(initial), len(infos)), operands, len(graph.output))
    stacks = [Stack(_item(info), axis, bool(back)) for info, axis, back in per_tensor("output", infos)]
    return [*made[: len(initial)], *map(reader.apply, stacks, made[len(initial) :])]


def read_map(reader: Reader, inputs: Inputs, outputs: int, attributes: dict[str, Any], scope: Scope) -> Sequence[Value]:
    graph = attributes.pop("body", None)
    complete = is_message(graph, "GraphProto") and not attributes and inputs and all(inputs)
    require(complete, "it takes a sequence, a body and no other attribute")
    formal = [Value(reader) for _ in inputs]
    body, arguments = Body.of(*reader.apart(lambda: reader.read_subgraph(graph, scope.in_turn(None), formal)), formal)
    return reader.apply_many(ForEach(body, len(formal)), [*inputs, *arguments[len(formal) :]], len(body.results))


def _item(info: Any) -> TensorSpec:
    spec = tensor_spec(info) if info.type.tensor_type.elem_type else TensorSpec(info.name, FLOAT32, None)
    return replace(spec, dtype=computed_in(spec.dtype))


READERS = {"If": read_if, "Loop": read_loop, "Scan": read_scan, "SequenceMap": read_map}
