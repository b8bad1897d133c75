"""A channels-last model has a transpose on each side of every window. This pass leaves only those at its ends.

The work between windows is rewritten with channels first, so later passes see what they would see of any other model.
No element moves: a transpose is a view, and tensors lie with their channels last whichever way the graph numbers them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.layout import MoveChannels, to_first, to_last
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.reduce import AlongAxes
from weldnn.graph.ops.shape import Concat, Pad, Slice, Transpose
from weldnn.graph.trace import Copy, Tracer
from weldnn.passes.rewrite import producer


def _moved(node: Node) -> Op | None:
    """The operator that does the same with channels first, if there is one."""
    op, rank = node.op, node.outputs[0].rank
    if rank < 4:
        return None
    match op:
        case Map() | Cast() | Quantize() | Dequantize():
            return op
        case Concat() | Slice():
            return replace(op, axis=to_last(rank)[op.axis])
        case AlongAxes():
            return replace(op, axes=tuple(to_last(rank)[axis] for axis in op.axes))
        case Pad():
            return replace(op, pads=tuple(op.pads[axis] for axis in to_first(rank)))
    return None


def _pictures(graph: Graph) -> set[Value]:
    """The channels-last side of each `MoveChannels`, and all that operators which can be moved connect with those."""
    found, neighbours = set[Value](), defaultdict[Value, list[Value]](list)
    for node in graph.nodes:
        y = node.outputs[0]
        if isinstance(node.op, MoveChannels):
            found.add(y if node.op.order == to_last(y.rank) else node.inputs[0])
        elif _moved(node):
            for x in node.inputs:
                if not x.constant and x.rank == y.rank:
                    neighbours[x].append(y)
                    neighbours[y].append(x)
    waiting = list(found)
    while waiting:
        reached = set(neighbours[waiting.pop()]) - found
        found |= reached
        waiting += reached
    return found


class _Merging(Tracer):
    """A transpose of a transpose is one transpose or none, and each is made once."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[tuple[Value, tuple[int, ...]], Value] = {}

    def merged(self, x: Value, order: Sequence[int]) -> Value:
        if found := producer(x, Transpose):
            x, order = found[1][0], [found[0].order[axis] for axis in order]
        if (key := (x, tuple(order))) not in self._made:
            self._made[key] = self.transpose(x, order)
        return self._made[key]

    def first(self, x: Value, rank: int) -> Value:
        if x.constant and x.type.size == 1 and x.rank < rank:
            return x
        return self.merged(self.reshape(x, (1,) * (rank - x.rank) + x.shape), to_first(rank))


def cancel_transposes(graph: Graph) -> Graph:
    if not any(type(node.op) is MoveChannels for node in graph.nodes):
        return graph
    b, pictures = _Merging(), _pictures(graph)
    copy = Copy(b, graph)
    for node in graph.nodes:
        inputs, y = [copy[x] for x in node.inputs], node.outputs[0]
        with b.layer(*node.names, origin=node.origin):
            if isinstance(node.op, Transpose):
                results: Sequence[Value] = [b.merged(inputs[0], node.op.order)]
            elif y in pictures and (op := _moved(node)):
                moved = b.apply(op, *(b.first(x, y.rank) for x in inputs))
                moved.inherit(y)
                results = [b.merged(moved, to_last(y.rank))]
            else:
                results = b.repeat(node, inputs)
        copy.record(node.outputs, results)
    return copy.finish(graph)
