"""The driver of rewrites: it owns traversal, rewiring and the removal of dead nodes."""

import functools
import typing
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op, as_tuple
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.shape import Reshape, View
from weldnn.graph.trace import Tracer

O = TypeVar("O", bound=Op)  # noqa: E741


class Rewriter(Tracer):
    """The graph being rebuilt. A rule sees a node's operator with its inputs as earlier rules have left them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.readers = Counter(chain(graph.outputs.values(), *[node.inputs for node in graph.nodes]))
        self.ready: dict[Value, int] = {}
        """How many nodes have run when a result is there. A view is there as soon as its source is."""
        self.made: dict[Hashable, Any] = {}
        """What one rule has added, for others that would add the same."""
        owner = weakref.ref(self)
        for value in self.readers:
            value._builder = owner
        self._given = graph

    @functools.cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """The readers of the given graph's values."""
        return self._given.users()

    def _append(self, op: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> tuple[Value, ...]:
        super()._append(op, inputs, outputs)
        self.keep(self._graph.nodes.pop())
        return outputs

    def keep(self, node: Node) -> None:
        nodes = self._graph.nodes
        nodes.append(node)
        time = self.ready.get(node.inputs[0], 0) if isinstance(node.op, View) else len(nodes)
        for value in node.outputs:
            self.ready[value] = time

    def sole(self, value: Value, kind: type[O]) -> tuple[O, tuple[Value, ...]] | None:
        """The operator and inputs of a value's producer, if it is of this kind and nothing else reads the value."""
        return producer(value, kind) if self.readers[value] <= 1 else None

    def absorb(self, value: Value) -> None:
        """Credits the nodes added from here on with the layers of a producer that they replace."""
        if value.node:
            self._names = tuple(dict.fromkeys(value.node.names + self._names))


Rule = Callable[[Rewriter, Any, tuple[Value, ...]], Value | Sequence[Value] | None]
"""Gives the values that replace a node's outputs, or None. It sees the operators that its `op` is annotated with."""


def producer(value: Value, kind: type[O]) -> tuple[O, tuple[Value, ...]] | None:
    node = value.node
    return (node.op, node.inputs) if node and isinstance(node.op, kind) else None


def operands(value: Value, function: str) -> tuple[Value, ...] | None:
    """The operands of a value that this scalar function made."""
    node = value.node
    return node.inputs if node and function_of(node.op) == function else None


def function_of(op: Op) -> str:
    """The scalar function that an operator is, if it is one."""
    return op.function if isinstance(op, Map) else ""


def peak(value: Value) -> float:
    """A constant's largest magnitude."""
    assert value.constant
    return value.constant.peak


def overflows(like: Value, size: float) -> bool:
    """Whether a constant that a rule would make in another tensor's type could not hold this magnitude."""
    return not size <= float(np.finfo(like.dtype).max)


def rewrite(graph: Graph, rules: tuple[Rule, ...]) -> Graph:
    """A concrete graph with the first rule that applies in place of each node.

    The result takes over the other nodes, so the given graph is spent.
    """
    b, replaced, table = Rewriter(graph), dict[Value, Value](), _dispatch(rules)
    for node in graph.nodes:
        if is_rewired := replaced and not replaced.keys().isdisjoint(node.inputs):
            node.inputs = tuple([replaced.get(value, value) for value in node.inputs])
        outputs, b._names, b._origin = None, node.names, node.origin
        for rule in table[type(node.op)]:
            if (result := rule(b, node.op, node.inputs)) is not None:
                outputs = as_tuple(result)
                same = [value.type for value in outputs] == [value.type for value in node.outputs]
                assert same, f"{rule.__name__} changed the type of {node.describe()}"
                break
        if is_rewired and not outputs and (isinstance(node.op, Reshape) or all(x.constant for x in node.inputs)):
            outputs = b.repeat(node, node.inputs)  # It may now merge with its producer, or fold.
        if not outputs:
            b.keep(node)
            continue
        for old, new in zip(node.outputs, outputs, strict=True):
            replaced[old] = new
            new.name = new.name or old.name
            new.inherit(old)
            b.readers[new] += b.readers[old] - node.inputs.count(new)
    if not replaced:
        return graph
    ports, tensors = ({k: replaced.get(v, v) for k, v in named.items()} for named in (graph.outputs, graph.tensors))
    return replace(graph, nodes=b._graph.nodes, outputs=ports, tensors=tensors).pruned()


class _Dispatch(dict[type, list[Rule]]):
    """The rules for each kind of operator."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._kinds = {rule: typing.get_type_hints(rule)["op"] for rule in rules}

    def __missing__(self, kind: type) -> list[Rule]:
        return self.setdefault(kind, [rule for rule, kinds in self._kinds.items() if issubclass(kind, kinds)])


_dispatch = functools.lru_cache(maxsize=16)(_Dispatch)
