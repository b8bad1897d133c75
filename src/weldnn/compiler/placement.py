"""Where each result is written: into a model's output or a concatenation where it can, and else into the arena.

A result has one place that it is read from. Its producer also stores it into the other concatenations that take it, as
it is, upsampled or in part, since that costs less than a copy.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.elements import Element, element_of
from weldnn.graph.ops.fused import PRODUCTS, anchor_of
from weldnn.graph.ops.shape import Concat, Repeat, Reshape, Slice, Transpose
from weldnn.kernels.common.access import Frame
from weldnn.kernels.common.layout import Layout
from weldnn.kernels.common.tensor import Contents, Tensor

_DEEPEST = 100
"""How many views and concatenations a result is written through. It bounds the recursion, and what a reader awaits."""
_MOST_STORES = 8
"""How many more times than once a result is stored. Each time adds to its kernel's code."""


def padded_channels(channels: int, element: Element) -> int:
    return -(-channels // element.vector) * element.vector if channels > 4 else 4 * (channels == 3)


def spans(parts: Iterable[Value], axis: int) -> Iterator[tuple[Value, range]]:
    """Each input of a concatenation, and its place along the axis."""
    start = 0
    for value in parts:
        yield value, range(start, start := start + value.shape[axis])


def part_of(whole: Tensor, axis: int, span: range) -> Tensor | None:
    """The slice of a concatenation that holds one of its inputs. The last of its channels' takes the padding."""
    layout = whole.layout.slice(axis, span)
    padded_to = whole.padded_to - span.start if whole.padded_to and span.stop == whole.shape[1] else 0
    return replace(whole, layout=layout, padded_to=padded_to, contents=Contents()) if layout else None


def _phases(upsampled: Tensor, factors: tuple[int, ...]) -> list[Tensor]:
    """The tensors that each hold all of what was upsampled."""
    phases = []
    for starts in itertools.product(*map(range, factors)):
        layout = upsampled.layout
        for axis, (start, factor) in enumerate(zip(starts, factors, strict=True)):
            sliced = layout.slice(axis, range(start, upsampled.shape[axis], factor))
            assert sliced is not None
            layout = sliced
        phases.append(upsampled.view(layout))
    return phases


class Placement:
    def __init__(self, graph: Graph, users: dict[Value, list[Node | None]]) -> None:
        self._users = users
        self.outputs = {
            name: Tensor.allocate("output", element_of(value.dtype), value.shape)
            for name, value in graph.outputs.items()
        }
        self._placed = {v: self.outputs[name] for name, v in graph.outputs.items() if len(self._users[v]) == 1}
        self._destination: dict[Value, Node] = {}
        self._slots: dict[Value, list[tuple[Node, range]]] = defaultdict(list)
        """Where concatenations take a value, the last place first."""
        self._stored: dict[tuple[Node, range], Tensor] = {}
        depths: dict[Node | None, int] = {None: 0}
        for node in reversed(graph.nodes):
            depths[node] = (depths[self._destination.get(node.outputs[0])] + 1) % _DEEPEST
            if not depths[node]:
                continue
            if isinstance(node.op, Concat):
                self._destination.update(dict.fromkeys(node.inputs, node))
                for value, span in reversed(list(spans(node.inputs, node.op.axis))):
                    self._slots[value].append((node, span))
            elif isinstance(node.op, Reshape | Transpose):
                placed = node.outputs[0] in self._destination or node.outputs[0] in self._placed
                if placed and len(self._users[node.inputs[0]]) == 1:
                    self._destination[node.inputs[0]] = node

    def place(self, value: Value, order: tuple[int, ...], padded: bool = False) -> Tensor:
        """Where a result goes. The producer would like this order of axes, and with `padded` fills the padding."""
        if value not in self._placed:
            element = value.element or element_of(value.dtype)
            padded, inside = padded and order[-1:] == (1,), self._inside_another(value, order)
            is_concat = value.node is not None and isinstance(value.node.op, Concat)
            if inside and inside.padded_to and not padded:
                inside = None
            padded = padded or (order[-1:] == (1,) and self._needs_padding(value, element))
            padded_to = padded_channels(value.shape[1], element) if padded else 0
            if inside and len(self._users[value]) > 1:  # Its other readers must find it as good as a tensor of its own.
                width, wanted = inside.padded_to or value.shape[order[-1]], padded_to or value.shape[order[-1]]
                aligned = math.gcd(inside.layout.alignment(order[-1]), width) % math.gcd(wanted, element.vector) == 0
                # Only a copy could put a concatenation in a second place, and narrower loads cost less.
                inside = inside if inside.element == element and (aligned or (is_concat and not padded)) else None
            self._placed[value] = inside or Tensor.allocate("arena", element, value.shape, order, padded_to)
        return self._placed[value]

    def _needs_padding(self, value: Value, element: Element) -> bool:
        """Whether it is a concatenation that a convolution would copy, to load its channels several at a time."""
        if not (value.node and value.node.op == Concat(1) and value.shape[1] % (element.vector // 2)):
            return False
        return any(user and isinstance(anchor_of(user)[0], PRODUCTS) for user in self._users[value])

    def stored(self, concat: Node, span: range) -> Tensor | None:
        """A part of a concatenation that its producer has filled, besides the result's own place."""
        return self._stored.get((concat, span))

    def further_stores(
        self, value: Value, order: tuple[int, ...], frame: Frame | None
    ) -> list[tuple[int | None, Tensor]]:
        """Where else the producer must store a placed result: all of it, or the frame's columns from this one on."""
        own, found = self._placed[value], list[tuple[int | None, Tensor]]()
        by_columns = frame is not None and not frame.split and frame.columns == order[-1:]
        for part, first, factors in self._forms(value, order[-1] if by_columns and order else None):
            for slot in reversed(self._slots.get(part, ())):
                if len(found) + math.prod(factors) > _MOST_STORES or not (target := self._part(*slot, order)):
                    continue
                phases = _phases(target, factors)
                side_by_side = phases[0].layout.strides[order[-1]] <= 1  # A copy is better at transposing.
                if (
                    side_by_side
                    and not target.padded_to
                    and (target.storage, target.layout) != (own.storage, own.layout)
                ):
                    self._stored[slot] = target
                    found += [(first, phase) for phase in phases]
        return found

    def _forms(self, value: Value, columns: int | None) -> Iterator[tuple[Value, int | None, tuple[int, ...]]]:
        """A result and the views of it that can be stored. Each has its first column, or its upsampling's factors."""
        yield value, None, ()
        for user in self._users[value]:
            if user and isinstance(user.op, Repeat):
                yield user.outputs[0], None, user.op.factors
            elif user and isinstance(user.op, Slice) and (user.op.axis, user.op.step) == (columns, 1):
                yield user.outputs[0], user.op.picks(value.shape).start, ()

    def _part(self, concat: Node, span: range, order: tuple[int, ...]) -> Tensor | None:
        assert isinstance(concat.op, Concat)
        return self.stored(concat, span) or part_of(self.place(concat.outputs[0], order), concat.op.axis, span)

    def _inside_another(self, value: Value, order: tuple[int, ...]) -> Tensor | None:
        node = self._destination.get(value)
        if node is None:
            return None
        result = node.outputs[0]
        if isinstance(node.op, Concat):
            return part_of(self.place(result, order), node.op.axis, self._slots[value][-1][1])
        if isinstance(node.op, Transpose):
            back = [node.op.order.index(axis) for axis in range(value.rank)]
            whole = self.place(result, tuple(back[axis] for axis in order))
            return whole.view(whole.layout.transpose(back))
        wanted = Layout.dense(value.shape, order).reshape(result.shape)
        whole = self.place(result, wanted.order if wanted and wanted.simple else tuple(range(result.rank)))
        layout = whole.layout.reshape(value.shape)
        return whole.view(layout) if layout and layout.simple else None
