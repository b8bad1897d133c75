"""The driver of rewrites: it owns traversal, rewiring and the removal of dead nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op, as_tuple
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.shape import View
from weldnn.graph.trace import Copy, Tracer

O = TypeVar("O", bound=Op)  # noqa: E741


class Rewriter(Tracer):
    """The graph being rebuilt. A rule sees a node's operator with its inputs as earlier rules have left them."""

    def __init__(self) -> None:
        super().__init__()
        self.readers: Counter[Value] = Counter()
        self.ready: dict[Value, int] = {}
        """How many nodes have run when a result is there. A view is there as soon as its source is."""

    def _append(self, op: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> tuple[Value, ...]:
        time = self.ready.get(inputs[0], 0) if isinstance(op, View) else len(self._graph.nodes) + 1
        self.ready.update(dict.fromkeys(outputs, time))
        return super()._append(op, inputs, outputs)

    def sole(self, value: Value, kind: type[O]) -> tuple[O, tuple[Value, ...]] | None:
        """The operator and inputs of a value's producer, if it is of this kind and nothing else reads the value."""
        return producer(value, kind) if self.readers[value] <= 1 else None

    def absorb(self, value: Value) -> None:
        """Credits the nodes added from here on with the layers of a producer that they replace."""
        if value.node:
            self._names = tuple(dict.fromkeys(value.node.names + self._names))


Rule = Callable[[Rewriter, Op, tuple[Value, ...]], Value | Sequence[Value] | None]
"""Gives the values that replace a node's outputs, or None."""


def producer(value: Value, kind: type[O]) -> tuple[O, tuple[Value, ...]] | None:
    node = value.node
    return (node.op, node.inputs) if node and isinstance(node.op, kind) else None


def operands(value: Value, function: str) -> tuple[Value, ...] | None:
    """The operands of a value that this scalar function made."""
    return value.node.inputs if value.node and value.node.op == Map(function) else None


def peak(value: Value) -> float:
    """A constant's largest magnitude."""
    assert value.constant
    return value.constant.peak


def overflows(like: Value, size: float) -> bool:
    """Whether a constant that a rule would make in another tensor's type could not hold this magnitude."""
    return not size <= float(np.finfo(like.dtype).max)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Rebuilds a concrete graph, with the first rule that applies in place of each node."""
    b, users = Rewriter(), graph.users()
    copy = Copy(b, graph)
    for node in graph.nodes:
        inputs = tuple(copy[value] for value in node.inputs)
        outputs = _replacement(b, node, inputs, rules) or b.repeat(node, inputs)
        copy.record(node.outputs, outputs)
        for old, new in zip(node.outputs, outputs, strict=True):
            b.readers[new] += len(users[old]) - inputs.count(new)
    return copy.finish(graph)


def _replacement(b: Rewriter, node: Node, inputs: tuple[Value, ...], rules: Sequence[Rule]) -> tuple[Value, ...] | None:
    with b.layer(*node.names, origin=node.origin):
        for rule in rules:
            if (result := rule(b, node.op, inputs)) is not None:
                outputs = as_tuple(result)
                same = [value.type for value in outputs] == [value.type for value in node.outputs]
                assert same, f"{rule.__name__} changed the type of {node.describe()}"
                return outputs
    return None
