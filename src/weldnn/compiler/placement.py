"""Where each result is written: into a model's output or a concatenation where it can, and else into the arena."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.elements import Element, element_of
from weldnn.graph.ops.shape import Concat, Reshape, Transpose
from weldnn.kernels.common.layout import Layout
from weldnn.kernels.common.tensor import Contents, Tensor

_DEEPEST = 100
"""How many views and concatenations a result is written through. It bounds the recursion, and what a reader awaits."""


def padded_channels(channels: int, element: Element) -> int:
    return -(-channels // element.vector) * element.vector if channels > 4 else 0


def spans(parts: Iterable[Value], axis: int) -> Iterator[tuple[Value, range]]:
    """Each input of a concatenation, and its place along the axis."""
    start = 0
    for value in parts:
        yield value, range(start, start := start + value.shape[axis])


def part_of(whole: Tensor, axis: int, span: range) -> Tensor | None:
    """The slice of a concatenation that holds one of its inputs."""
    layout = whole.layout.slice(axis, span)
    return replace(whole, layout=layout, padded_to=0, contents=Contents()) if layout else None


class Placement:
    def __init__(self, graph: Graph, users: dict[Value, list[Node | None]]) -> None:
        self._users = users
        self.outputs = {
            name: Tensor.allocate("output", element_of(value.dtype), value.shape)
            for name, value in graph.outputs.items()
        }
        self._placed = {v: self.outputs[name] for name, v in graph.outputs.items() if len(self._users[v]) == 1}
        self._destination: dict[Value, Node] = {}
        self._spans: dict[Value, range] = {}
        depths: dict[Node | None, int] = {None: 0}
        for node in reversed(graph.nodes):
            depths[node] = (depths[self._destination.get(node.outputs[0])] + 1) % _DEEPEST
            if not depths[node]:
                continue
            if isinstance(node.op, Concat):
                self._destination.update(dict.fromkeys(node.inputs, node))
                self._spans.update(reversed(list(spans(node.inputs, node.op.axis))))
            elif isinstance(node.op, Reshape | Transpose):
                placed = node.outputs[0] in self._destination or node.outputs[0] in self._placed
                if placed and len(self._users[node.inputs[0]]) == 1:
                    self._destination[node.inputs[0]] = node

    def place(self, value: Value, order: tuple[int, ...], padded: bool = False) -> Tensor:
        """Where a result goes. The producer would like this order of axes, and with `padded` fills the padding."""
        if value not in self._placed:
            element = value.element or element_of(value.dtype)
            padded_to = padded_channels(value.shape[1], element) if padded and order[-1:] == (1,) else 0
            inside = self._inside_another(value, order)
            if inside and len(self._users[value]) > 1:  # Its other readers must find it as good as a tensor of its own.
                width = value.shape[order[-1]]
                good = (
                    inside.element == element
                    and inside.layout.alignment(order[-1]) % element.vector == 0
                    and width % element.vector == 0
                )
                inside = inside if good else None
            self._placed[value] = inside or Tensor.allocate("arena", element, value.shape, order, padded_to)
        return self._placed[value]

    def _inside_another(self, value: Value, order: tuple[int, ...]) -> Tensor | None:
        node = self._destination.get(value)
        if node is None:
            return None
        result = node.outputs[0]
        if isinstance(node.op, Concat):
            return part_of(self.place(result, order), node.op.axis, self._spans[value])
        if isinstance(node.op, Transpose):
            back = [node.op.order.index(axis) for axis in range(value.rank)]
            whole = self.place(result, tuple(back[axis] for axis in order))
            return whole.view(whole.layout.transpose(back))
        wanted = Layout.dense(value.shape, order).reshape(result.shape)
        whole = self.place(result, wanted.order if wanted and wanted.simple else tuple(range(result.rank)))
        layout = whole.layout.reshape(value.shape)
        return whole.view(layout) if layout and layout.simple else None
