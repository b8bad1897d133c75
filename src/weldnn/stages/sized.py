"""One concrete graph for all inputs up to a capacity: their free sizes are counts.

Every count then follows from the inputs' shapes. So the host works them out before a run, and checks what tracing has
assumed of them, such as that two tensors which are added have one size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.errors import ModelError
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.counts import Count, Size, Undecided, at_most, capacity, count_of
from weldnn.graph.custom import HostLayer
from weldnn.graph.evaluate import evaluate
from weldnn.graph.ops.control import Loop
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import INT64, Array, Shape, TensorSpec
from weldnn.stages import windows
from weldnn.stages.counting import Counted, Counting, Unknown
from weldnn.stages.padding import Padded, scalar
from weldnn.stages.stage import COUNTS

MOST_ELEMENTS = 1 << 28
"""Of a tensor at its capacity."""


@dataclass(frozen=True)
class Free:
    """Stands in an input's shape for one of the free sizes."""

    number: int


@dataclass(frozen=True)
class Counts:
    """The host's part of the model. Its graph takes the free sizes, and gives one number for each output."""

    graph: Graph
    assumed: list[str]
    """Those that must not be negative."""
    given: list[str]
    """Those that the plan takes, as `COUNTS`."""
    shapes: dict[str, list[str]]

    def at(self, sizes: Sequence[int]) -> tuple[Array, dict[str, Shape]] | None:
        """`COUNTS` and the results' shapes, unless the plan does not hold for these sizes."""
        found = {name: y.item() for name, y in evaluate(self.graph, {COUNTS: np.array(sizes, INT64)}).items()}
        if any(found[name] < 0 for name in self.assumed):
            return None
        shapes = {output: tuple(found[name] for name in names) for output, names in self.shapes.items()}
        return np.array([found[name] for name in self.given], INT64), shapes


class _Assuming(Tracer):
    assumes = True

    def __init__(self) -> None:
        super().__init__()
        self.assumed: dict[Any, Count] = {}

    def assume(self, size: Size) -> None:
        if at_most(size, -1):
            raise Undecided
        if not at_most(0, size):
            self.assumed[size.key] = size


def trace(
    graph: Graph, shapes: Mapping[str, Sequence[int | Free]], capacities: Sequence[int]
) -> tuple[Graph, Counts] | None:
    """The inputs and results of the concrete graph have what is in use in their corner. None if it takes stages."""
    plain = _Assuming()
    b = Counting(plain, windows.apply)
    b.fitted = True
    given = plain.typed_input(TensorSpec(COUNTS, INT64, (len(capacities),)), (len(capacities),))
    sizes = [count_of(plain.slice(given, 0, i, i + 1), 1, most) for i, most in enumerate(capacities)]
    values: dict[Value | None, Any] = {None: None}
    for name, value in graph.inputs.items():
        shape = tuple(sizes[n.number] if isinstance(n, Free) else n for n in shapes[name])
        room = tuple(map(capacity, shape))
        values[value] = b.of_padded(
            Padded(plain.typed_input(TensorSpec(name, graph.specs[name].dtype, room), room), shape), False
        )

    def own(value: Value | None) -> Any:
        return b.wrap(value.constant) if value and value.constant else values[value]

    try:
        for node in graph.pruned().nodes:
            if isinstance(node.op, Loop | HostLayer):
                return None
            with plain.layer(*node.names, origin=node.origin):
                results = b.apply_many(node.op, map(own, node.inputs), len(node.outputs))
            values.update(zip(node.outputs, results[: len(node.outputs)], strict=True))
        outputs = {name: own(value) for name, value in graph.outputs.items()}
        if not all(isinstance(y, Counted) for y in outputs.values()):
            return None
        with plain.layer("outputs"):
            return _divided(plain, given, {name: b.padded(y) for name, y in outputs.items()})
    except (Undecided, Unknown, ModelError, TypeError, ValueError, OverflowError):  # An exact plan will tell why.
        return None


def _divided(b: _Assuming, given: Value, outputs: Mapping[str, Padded]) -> tuple[Graph, Counts] | None:
    """What the device computes, and what the host does."""
    numbers: dict[Value, str] = {}

    def name(value: Value) -> str:
        return numbers.setdefault(value, str(len(numbers)))

    assumed = [name(count.value) for count in b.assumed.values()]
    shapes = {output: [name(scalar(b, size)) for size in y.shape] for output, y in outputs.items()}
    whole = b.build({output: y.value for output, y in outputs.items()})
    on_host, of_sizes = {given}, {given}
    for node in whole.nodes:
        (y, *more), varying = node.outputs, [x for x in node.inputs if not x.constant]
        if of_sizes.issuperset(varying):
            of_sizes.update(node.outputs)
        if on_host.issuperset(varying) and not more and y.dtype == INT64 and y.type.size == 1:
            on_host.add(y)
    nodes = [node for node in whole.pruned().nodes if node.outputs[0] not in on_host]
    if not all(x.constant or x in on_host for x in numbers) or any(map(_is_unsuited, nodes)):
        return None
    read = dict.fromkeys([*(x for node in nodes for x in node.inputs), *whole.outputs.values()])
    taken = [x for x in read if x in on_host]

    tracer = Tracer()
    copy = Copy(tracer, Graph({}, {}, [], {}))
    for input, x in whole.inputs.items():
        if x is not given:
            copy[x] = tracer.typed_input(whole.specs[input], x.shape)
    counts = tracer.typed_input(TensorSpec(COUNTS, INT64, (len(taken),)), (len(taken),)) if taken else given
    with tracer.layer("sizes"):
        copy.update({x: tracer.reshape(tracer.slice(counts, 0, i, i + 1), x.shape) for i, x in enumerate(taken)})
    # Layers share their masks. Those come first, since a step joins the launch of its latest operand.
    shared: dict[Any, tuple[Value, ...]] = {}
    for node in sorted(nodes, key=lambda node: node.outputs[0] not in of_sizes):
        inputs = [copy[x] for x in node.inputs]
        key = (node.op, *(x.constant.key if x.constant else x for x in inputs)) if node.outputs[0] in of_sizes else node
        if key not in shared:
            shared[key] = tracer.repeat(node, inputs)
        copy.record(node.outputs, shared[key])
    names = list(map(name, taken))
    host = b.build({number: value for value, number in numbers.items()}).pruned()
    host = Graph({}, {COUNTS: given}, host.nodes, host.outputs)
    return copy.finish(whole), Counts(host, assumed, names, shapes)


def _is_unsuited(node: Node) -> bool:
    """A mask would come between eight bits and their product."""
    return isinstance(node.op, Quantize | Dequantize) or math.prod(node.outputs[0].shape) > MOST_ELEMENTS
