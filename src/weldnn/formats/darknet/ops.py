"""The Darknet layers whose work depends on the size of the picture."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Expand
from weldnn.graph.types import INT32, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class DecodeBoxes(Composite):
    """A channels-last head to (batch, rows, 5 + classes): centre and size in 0..1, objectness, class scores.

    Anchors are in pixels of the second input, or in cells without one. Every step has the whole output's shape and
    picks its columns with a mask, so that all of them fuse into one launch.
    """

    anchors: tuple[tuple[float, float], ...] = field(repr=False)
    threshold: float
    scale_xy: float = 1.0
    new_coords: bool = False
    """The head has been through a sigmoid already, and sizes are squares in place of exponentials."""
    softmax: bool = False
    least_objectness: float = 0.0

    def expand(self, b: Tracer, head: Value, picture: Value | None) -> Value:
        batch, height, width, channels = head.shape
        count = len(self.anchors)
        column = np.arange(channels // count)
        is_size, is_class = (column == 2) | (column == 3), column >= 5
        raw = b.reshape(head, (batch, height, width, count, len(column)))
        objectness = b.apply(Expand(raw.shape), b.slice(raw, 4, 4, 5))
        if self.new_coords:
            squashed, size = raw, raw * raw
        else:
            squashed, size, objectness = b.map("sigmoid", raw), b.map("exp", raw), b.map("sigmoid", objectness)

        factors = np.ones((count, len(column)))
        factors[:, :2] = self.scale_xy / width, self.scale_xy / height
        factors[:, 2:4] = np.divide(self.anchors, (width, height) if picture is None else picture.shape[:1:-1])
        factors[:, 2:4] *= 4 if self.new_coords else 1
        boxes = b.map("where", is_size, size, squashed) * factors
        for index, cells in enumerate((width, height)):
            corners = b.constant((np.arange(cells) - (self.scale_xy - 1) / 2) / cells)
            boxes = boxes + b.map("where", column == index, b.reshape(corners, (cells, *[1] * (2 + index))), 0)

        if self.least_objectness:
            objectness = b.map("where", objectness < self.least_objectness, 0, objectness)
        scores = objectness * (b.softmax(b.map("where", is_class, raw, -math.inf)) if self.softmax else squashed)
        rows = b.map("where", is_class, b.map("where", scores > self.threshold, scores, 0), boxes)
        return b.reshape(rows, (batch, height * width * count, len(column)))


@dataclass(frozen=True)
class SuppressScores(Composite):
    """Zeroes a decoded row's score for a class where a row with a better one overlaps it too much."""

    overlap: float

    def expand(self, b: Tracer, rows: Value) -> Value:
        batch, count, columns = rows.shape
        if columns == 5:
            return rows
        scores = b.transpose(b.slice(rows, 2, 5, None), (0, 2, 1))
        ranked, order = b.apply_many(TopK(2, count), [scores], 2)
        centres, reach = b.slice(rows, 2, 0, 2), b.slice(rows, 2, 2, 4) * 0.5
        corners = b.reshape(b.concat([centres - reach, centres + reach], 2), (batch, 1, count, 4))
        boxes = b.apply(Gather(2), corners, b.reshape(order, (*order.shape, 1)))
        kept = b.map("where", b.apply(Suppress(self.overlap), boxes, ranked > 0), ranked, 0)
        _, ranks = b.apply_many(TopK(2, count, largest=False), [b.cast(order, rows.dtype)], 2)
        return b.concat([b.slice(rows, 2, 0, 5), b.transpose(b.apply(Gather(2), kept, ranks), (0, 2, 1))], 2)


@dataclass(frozen=True)
class Residual(Composite):
    """`alpha * x + beta * other` where the two overlap, and x elsewhere.

    A larger `other` is read at every n-th pixel, and a smaller one is added into every n-th.
    """

    alpha: float = 1.0
    beta: float = 1.0

    def expand(self, b: Tracer, x: Value, other: Value) -> Value:
        sizes = list(zip(x.shape[2:], other.shape[2:], strict=True))
        steps = {(max(theirs // ours, 1), max(ours // theirs, 1)) for ours, theirs in sizes}
        require(len(steps) == 1, f"sizes {x.shape[2:]} and {other.shape[2:]} differ by another factor in each axis")
        read_step, write_step = steps.pop()
        covered = b.constant((np.arange(x.shape[1]) < other.shape[1]).reshape(-1, 1, 1))
        tables = {}
        for axis, (ours, theirs) in enumerate(sizes, 2):
            other = b.slice(other, axis, 0, ours * read_step, read_step)
            if theirs < ours:
                table = np.full(ours, -1)
                table[: theirs * write_step : write_step] = np.arange(theirs)
                tables[axis] = b.constant(table, INT32)
                covered = b.map("bit_and", covered, (table >= 0).reshape(-1, *[1] * (3 - axis)))
        if tables:
            other = b.apply(Take(tuple(tables)), other, *tables.values())
        if self.alpha != 1:
            x = x * b.map("where", covered, b.constant(self.alpha), 1)
        return b.shortcut(x, other if self.beta == 1 else other * self.beta)


@dataclass(frozen=True)
class Reorg(Composite):
    """Moves blocks of pixels into channels or, in reverse, channels into blocks."""

    stride: int
    reverse: bool = False
    scrambled: bool = True
    """YOLOv2's form, which reads its input's memory as if it had fewer channels and larger planes."""

    def expand(self, b: Tracer, x: Value) -> Value:
        (n, c, h, w), s = x.shape, self.stride
        if self.reverse or self.scrambled:
            require(c % (s * s) == 0, f"a stride of {s} needs a multiple of {s * s} channels, not {c}")
        if self.reverse:
            blocks = b.transpose(b.reshape(x, (n, s, s, c // (s * s), h, w)), (0, 3, 4, 1, 5, 2))
            return b.reshape(blocks, (n, c // (s * s), h * s, w * s))
        require(h % s == w % s == 0, f"a stride of {s} does not divide the size {h}x{w}")
        blocks = b.reshape(x, (n, c // (s * s), h, s, w, s) if self.scrambled else (n, c, h // s, s, w // s, s))
        return b.reshape(b.transpose(blocks, (0, 3, 5, 1, 2, 4)), (n, c * s * s, h // s, w // s))


@dataclass(frozen=True)
class GroupSoftmax(Composite):
    """A softmax over each of `groups` equal parts of all that a picture's tensor holds."""

    groups: int = 1

    def expand(self, b: Tracer, x: Value) -> Value:
        size = math.prod(x.shape[1:])
        require(size % self.groups == 0, f"{self.groups} groups do not divide {size} values")
        return b.reshape(b.softmax(b.reshape(x, (x.shape[0], self.groups, size // self.groups))), x.shape)


@dataclass(frozen=True)
class Gate(Composite):
    """x times a gate that has size 1 on the `shared` axes and x's size on the others."""

    shared: tuple[int, ...] = ()

    def expand(self, b: Tracer, x: Value, gate: Value) -> Value:
        expected = tuple(1 if axis in self.shared else n for axis, n in enumerate(x.shape))
        require(gate.shape == expected, f"to scale {x.shape} the layer before must give {expected}, not {gate.shape}")
        return x * gate
