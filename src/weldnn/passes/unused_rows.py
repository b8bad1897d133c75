"""Work that goes row by row is done only on the rows that are used, such as a transformer's class token."""

import math
from collections import defaultdict
from dataclasses import replace

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.conv import MatMul
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.reduce import Normalize, Softmax
from weldnn.graph.ops.shape import Reshape, Slice, Transpose
from weldnn.graph.trace import Copy, Tracer

_WORK = MatMul | Attention | Normalize | Softmax
"""What is worth doing on fewer rows. The nodes between them follow, and those before stay in their epilogues."""


def _needs(node: Node, rows: Slice) -> list[Slice | None] | None:
    """The rows of each input that some rows of the result take. None among them stands for all."""
    op, result, x = node.op, node.outputs[0], node.inputs[0]
    axis = rows.axis - result.rank

    def same(value: Value) -> Slice | None:
        return replace(rows, axis=value.rank + axis) if value.rank >= -axis and value.shape[axis] > 1 else None

    match op:
        case Map() | Cast() | Quantize() | Dequantize():
            return [*map(same, node.inputs)]
        case Normalize() | Softmax() if rows.axis not in op.axes:
            return [rows]
        case MatMul() | Attention() if axis == -2:
            return [same(value) if index in (0, 3) else None for index, value in enumerate(node.inputs)]
        case Transpose(order):
            return [replace(rows, axis=order[rows.axis])]
        case Reshape():
            kept = math.prod(result.shape[: rows.axis]), result.shape[axis]
            axes = [own for own, size in enumerate(x.shape) if (math.prod(x.shape[:own]), size) == kept]
            return [replace(rows, axis=axes[0])] if axes else None
    return None


def _narrowed(graph: Graph) -> dict[Node, tuple[Slice, list[Slice | None]]]:
    """The nodes to run on fewer rows, with those of their result and of their inputs."""
    asked: dict[Value, set[Slice | None]] = defaultdict(set, {value: {None} for value in graph.outputs.values()})
    possible = {}
    for node in reversed(graph.nodes):
        wanted, needs = asked[node.outputs[0]], None
        if len(wanted) == 1 and (rows := next(iter(wanted))) and (needs := _needs(node, rows)):
            possible[node] = rows, needs
        elif isinstance(node.op, Slice) and 2 * node.outputs[0].type.size <= node.inputs[0].type.size:
            needs = [node.op]
        for value, need in zip(node.inputs, needs or [None] * len(node.inputs), strict=True):
            asked[value].add(need)
    narrowed: dict[Node, tuple[Slice, list[Slice | None]]] = {}
    for node in reversed(possible):
        if isinstance(node.op, _WORK) or any(value.node in narrowed for value in node.inputs):
            narrowed[node] = possible[node]
    return narrowed


def skip_unused_rows(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Slice) for node in graph.nodes) or not (narrowed := _narrowed(graph)):
        return graph
    b, few = Tracer(), dict[Value, Value]()
    copy = Copy(b, graph)
    for node in graph.nodes:
        result = node.outputs[0]
        if node in narrowed:
            rows, needs = narrowed[node]
            op = Reshape(rows.infer(result.type).shape) if isinstance(node.op, Reshape) else node.op
            with b.layer(*node.names, origin=node.origin):
                inputs = [
                    few.get(value) or (b.apply(need, copy[value]) if need else copy[value])
                    for value, need in zip(node.inputs, needs, strict=True)
                ]
                few[result] = b.apply(op, *inputs)
            few[result].inherit(result)
        elif node.inputs and node.inputs[0] in few:  # The slice that asked for the rows.
            copy[result] = few[node.inputs[0]]
        else:
            copy.record(node.outputs, b.repeat(node, [copy[value] for value in node.inputs]))
    return copy.finish(graph)
