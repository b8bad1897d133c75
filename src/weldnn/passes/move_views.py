"""Rewrites that move rearrangements to where they cost no launch."""

import math
from dataclasses import replace

import numpy as np

from weldnn.graph.core import Node, Value
from weldnn.graph.ops.conv import MatMul
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.reduce import Normalize
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Concat, Reshape, Slice, Transpose, View
from weldnn.graph.types import INT32, Shape, broadcast
from weldnn.passes.rewrite import Rewriter, producer

_LONGEST_CHAIN = 8
"""How many rearrangements in a row are followed back."""


def _chain(b: Rewriter, x: Value, rows_only: bool) -> tuple[Value, list[Node]]:
    """The tensor that x only rearranges, and the nodes that do so, last first. Nothing else reads their results."""
    nodes: list[Node] = []
    while x.node and b.readers[x] <= 1 and len(nodes) < _LONGEST_CHAIN:
        if not (_moves_rows(x.node) if rows_only else isinstance(x.node.op, (Reshape, Transpose))):
            break
        nodes.append(x.node)
        x = x.node.inputs[0]
    return x, nodes


def _moves_rows(node: Node) -> bool:
    """Whether it only puts the runs along the last axis in another order."""
    x, y = node.inputs[0], node.outputs[0]
    match node.op:
        case Reshape():
            return x.shape[-1:] == y.shape[-1:] != ()
        case Transpose(order):
            return order[-1] == x.rank - 1
        case Take(axes) if x.shape == y.shape and x.rank - 1 not in axes:
            return all(table.constant and table.constant.array.min() >= 0 for table in node.inputs[1:])
    return False


def _replayed(b: Rewriter, nodes: list[Node], x: Value) -> Value:
    """A chain applied to another tensor, whose last axis may have another size if the chain only moves rows."""
    for node in reversed(nodes):
        op = node.op
        if isinstance(op, Reshape) and x.shape != node.inputs[0].shape:
            op = Reshape((*op.shape[:-1], x.shape[-1]))
        x = b.apply(op, x, *node.inputs[1:])
    return x


def _shape_before(shape: Shape, node: Node) -> Shape | None:
    """For what broadcasts to a reshape's result: the shape in which it broadcasts alike to the reshape's input."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if shape == after:
        return before
    if not (varying := [axis for axis, size in enumerate(shape) if size > 1]):
        return ()
    first, end = math.prod(after[: varying[0]]), math.prod(after[: varying[-1] + 1])
    sizes = tuple(n if first <= math.prod(before[:axis]) < end else 1 for axis, n in enumerate(before))
    aligned = first in (math.prod(before[:axis]) for axis in range(len(before) + 1))
    return sizes if aligned and math.prod(sizes) == math.prod(shape) == end // first else None


def _undone(b: Rewriter, nodes: list[Node], x: Value) -> Value | None:
    """An operand of a chain's result, as an operand of its source."""
    for node in nodes:
        x = b.reshape(x, (1,) * (node.outputs[0].rank - x.rank) + x.shape)
        if isinstance(node.op, Transpose):
            x = b.transpose(x, np.argsort(node.op.order))
        elif (shape := _shape_before(x.shape, node)) is not None:
            x = b.reshape(x, shape)
        else:
            return None
    return x


def pointwise_before_views(b: Rewriter, op: Map | Cast, inputs: tuple[Value, ...]) -> Value | None:
    """Pointwise work moves ahead of its latest operand's reshapes and transposes, to join that one's producer."""
    times = [b.ready.get(x, -1) for x in inputs]
    latest = inputs[times.index(max(times))]
    source, nodes = _chain(b, latest, rows_only=False)
    if not nodes or not source.node or isinstance(source.node.op, View | Concat):
        return None
    if broadcast(*(x.shape for x in inputs)) != latest.shape:
        return None
    operands = [source if x is latest else _undone(b, nodes, x) for x in inputs]
    return None if None in operands else _replayed(b, nodes, b.apply(op, *operands))


def roll(b: Rewriter, op: Concat, inputs: tuple[Value, ...]) -> Value | None:
    """Slices of a tensor joined in another order are one lookup, and so is that with the moves of rows before it."""
    if len(inputs) != 2:
        return None
    slices = [found for x in inputs if (found := producer(x, Slice)) and found[0].axis == op.axis]
    if len(slices) != 2 or slices[0][1] != slices[1][1]:
        return None
    (x,) = slices[0][1]
    picks = [index for part, _ in slices for index in part.picks(x.shape)]
    if len(picks) != x.shape[op.axis] or not x.type.size:
        return None
    take, table = Take((op.axis,)), b.constant(picks, INT32)
    b.readers[x] -= 1  # The two slices become one reader.
    source, nodes = _chain(b, x, rows_only=True)
    if op.axis == x.rank - 1 or x.type.size >= 1 << 31 or all(isinstance(node.op, Reshape) for node in nodes):
        return b.apply(take, x, table)
    for node in nodes:
        b.absorb(node.outputs[0])
    rows = b.constant(np.arange(source.type.size // x.shape[-1]).reshape(*source.shape[:-1], 1), INT32)
    table = b.reshape(b.apply(take, _replayed(b, nodes, rows), table), [-1])
    return b.reshape(b.apply(Take((0,)), b.reshape(source, (-1, x.shape[-1])), table), x.shape)


def rows_before_normalizing(b: Rewriter, op: MatMul, inputs: tuple[Value, ...]) -> Value | None:
    """A dense layer needs its rows evenly spaced. Layer norm reads them from anywhere, so windows are cut before it."""
    if not inputs[1].constant:
        return None
    x, nodes = _chain(b, inputs[0], rows_only=True)
    if not any(isinstance(node.op, Transpose) for node in nodes):
        return None
    steps: list[Node] = []
    while len(steps) < 2 and x.node and b.sole(x, Map) and _along_rows(x.node):
        steps.append(x.node)
        x = x.node.inputs[0]
    norm = x.node
    if not (norm and isinstance(norm.op, Normalize) and b.readers[x] <= 1 and norm.op.axes == (x.rank - 1,)):
        return None
    with b.layer(*dict.fromkeys(name for node in reversed(nodes) for name in node.names), origin=nodes[0].origin):
        x = _replayed(b, nodes, norm.inputs[0])
    with b.layer(*norm.names, origin=norm.origin):
        x = b.apply(replace(norm.op, axes=(-1,)), x)
    for step in reversed(steps):
        with b.layer(*step.names, origin=step.origin):
            x = b.apply(step.op, x, step.inputs[1])
    return b.apply(op, x, inputs[1])


def _along_rows(node: Node) -> bool:
    """Whether a pointwise node treats every row alike, as a layer norm's scale and shift do."""
    x, *terms = node.inputs
    return len(terms) == 1 and terms[0].constant is not None and terms[0].shape in ((), x.shape[-1:])


RULES = (pointwise_before_views, roll, rows_before_normalizing)
