"""The Darknet layers whose work depends on the size of the picture."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from weldnn.formats.darknet.tree import TreeSoftmax
from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.columns import Columns
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.resample import Take
from weldnn.graph.ops.shape import Expand
from weldnn.graph.types import INT32, Shape, require
from weldnn.graph.window import Window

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
        rows = b.map("where", is_class, self._passing(b, scores), boxes)
        return b.reshape(rows, (batch, height * width * count, len(column)))

    def _passing(self, b: Tracer, scores: Value) -> Value:
        return b.map("where", scores > self.threshold, scores, 0)

    def _rows(self, b: Tracer, head: Value) -> Value:
        """The head with a row for each cell and anchor."""
        count = len(self.anchors)
        return b.reshape(head, (head.shape[0], math.prod(head.shape[1:3]) * count, head.shape[3] // count))

    def _boxes(self, b: Tracer, columns: Value, head: Value, picture: Value | None) -> Value:
        """The first five columns, decoded."""
        cells = b.reshape(columns, (*head.shape[:3], 5 * len(self.anchors)))
        return b.apply(DecodeBoxes(self.anchors, 0.0, self.scale_xy), cells, picture)


@dataclass(frozen=True)
class DecodeGaussianBoxes(DecodeBoxes):
    """Each of a box's four numbers is followed by its uncertainty, and the mean of those lowers the scores."""

    to_centre: float = 0.0
    """From the point that the head predicts to the box's centre, in sizes of the box."""

    def expand(self, b: Tracer, head: Value, picture: Value | None) -> Value:
        raw = self._rows(b, head)
        centres, sizes, objectness = b.split(self._boxes(b, b.slice(raw, 2, 0, 9, 2), head, picture), (2, 2, 1), 2)
        certainty = 1 - b.reduce(b.map("sigmoid", b.slice(raw, 2, 1, 8, 2)), "mean", [2])
        scores = self._passing(b, b.map("sigmoid", b.slice(raw, 2, 9, None)) * objectness * certainty)
        return b.concat([centres + sizes * self.to_centre if self.to_centre else centres, sizes, objectness, scores], 2)


@dataclass(frozen=True)
class DecodeTreeBoxes(DecodeBoxes):
    """The classes form a tree, and a box scores only for the deepest one that is more likely than not."""

    parents: tuple[int, ...] = field(default=(), repr=False)

    def expand(self, b: Tracer, head: Value, picture: Value | None) -> Value:
        raw = self._rows(b, head)
        boxes, classes = self._boxes(b, b.slice(raw, 2, 0, 5), head, picture), b.slice(raw, 2, 5, None)
        likelihoods = b.reshape(b.apply(TreeSoftmax(self.parents, True), b.flatten(classes, 0, 1)), classes.shape)
        objectness, numbers = b.slice(boxes, 2, 4, 5), b.constant(np.arange(len(self.parents)), INT32)
        deepest = b.reduce(b.map("where", likelihoods > 0.5, numbers, -1), "max", [2])
        chosen = b.map("bit_and", b.map("equal", numbers, deepest), objectness >= self.least_objectness)
        return b.concat([boxes, self._passing(b, b.map("where", chosen, likelihoods * objectness, 0))], 2)


@dataclass(frozen=True)
class DecodeGridBoxes(DecodeBoxes):
    """YOLOv1's head, which has no anchors: each cell's classes, then each box's objectness, then the boxes."""

    grid: Shape = ()
    """The cells along a side, the boxes in a cell, and the classes."""
    squares: bool = False
    """The head gives the roots of sizes."""

    def expand(self, b: Tracer, head: Value) -> Value:  # type: ignore[override]
        side, count, classes = self.grid
        flat, batch, cells = b.flatten(head), head.shape[0], side * side
        likelihoods, objectness, boxes = b.split(flat, (cells * classes, cells * count, cells * count * 4))
        likelihoods = b.reshape(likelihoods, (batch, cells, 1, classes))
        objectness = b.reshape(objectness, (batch, cells, count, 1))
        offsets, sizes = b.split(b.reshape(boxes, (batch, cells, count, 4)), 2, 3)
        corners = np.indices((side, side))[::-1].reshape(2, cells).T[:, None].astype(float)
        scores = self._passing(b, objectness * (b.softmax(likelihoods) if self.softmax else likelihoods))
        columns = [(offsets + corners) / side, sizes * sizes if self.squares else sizes, objectness, scores]
        return b.flatten(b.concat(columns, 3), 1, 2)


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
class CentreCrop(Composite):
    size: Shape

    def expand(self, b: Tracer, x: Value) -> Value:
        require(np.less_equal(self.size, x.shape[2:]).all(), f"cannot crop {self.size} from a map of {x.shape[2:]}")
        for axis, n in enumerate(self.size, 2):
            start = (x.shape[axis] - n) // 2
            x = b.slice(x, axis, start, start + n)
        return x


@dataclass(frozen=True)
class LocallyConnected(Composite):
    """A convolution with other filters at each place: weights (height, width, filters, all that a window sees)."""

    window: Window

    def expand(self, b: Tracer, x: Value, weights: Value) -> Value:
        columns, size = b.apply(Columns(self.window), x), weights.shape[:2]
        require(columns.shape[2:] == size, f"its weights are for a result of {size}: the input size is fixed")
        y = b.matmul(b.transpose(columns, (2, 3, 0, 1)), b.transpose(weights, (0, 1, 3, 2)))
        return b.transpose(y, (2, 3, 0, 1))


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
