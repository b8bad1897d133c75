"""From a network's raw outputs to its best boxes, best classes or mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.types import FLOAT32, INT32, Array, DType, Shape, Unsupported

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

RESULTS = "boxes", "scores", "classes", "kept", "candidates"


def grid(size: Shape, rows: int) -> Array | None:
    """Column, row and stride of each cell of the feature maps from stride 8 up, if they have this many cells."""
    cells = np.empty((0, 3), FLOAT32)
    for stride in 8, 16, 32, 64:
        down, across = np.indices([-(-n // stride) for n in size]).reshape(2, -1)
        cells = np.concatenate([cells, np.stack([across, down, np.full_like(down, stride)], 1)])
        if len(cells) == rows:
            return cells
    return None


@dataclass(frozen=True)
class BestBoxes(Composite):
    """Gives `RESULTS`: for each picture the best rows in order, which of them NMS keeps, and how many rows passed
    the threshold. A row counts for its best class. Boxes are corners, as fractions of the network's input."""

    layout: str
    size: Shape
    threshold: float
    overlap: float
    capacity: int

    def expand(self, b: Tracer, *outputs: Value) -> tuple[Value, ...]:
        boxes, class_scores, objectness = self._decode(b, [b.cast(x, FLOAT32) for x in outputs])
        batch, rows, _ = class_scores.shape
        scores, classes = b.reduce(class_scores, "max", [2]), b.cast(b.reduce(class_scores, "argmax", [2]), INT32)
        scores = scores if objectness is None else scores * objectness
        candidates = b.reduce(b.cast(scores > self.threshold, INT32), "sum", [1, 2], keepdims=False)
        scores, order = b.apply_many(TopK(1, min(self.capacity, rows)), [scores], 2)
        boxes, classes = (b.apply(Gather(1), x, order) for x in (boxes, classes))
        # Each class moves to a place of its own, so that one pass suppresses within all of them.
        apart = b.activation(boxes, "clip", floor=-1.0, ceiling=2.0) + b.cast(classes, FLOAT32) * 4
        kept = b.apply(Suppress(self.overlap), apart, b.reshape(scores > self.threshold, (batch, -1)))
        return boxes, b.reshape(scores, kept.shape), b.reshape(classes, kept.shape), kept, candidates

    def _decode(self, b: Tracer, outputs: list[Value]) -> tuple[Value, Value, Value | None]:
        """(batch, rows, ...) of corners, of class scores, and of the objectness that those do not include yet."""
        if self.layout == "ssd":
            boxes, scores = outputs
            return boxes, b.slice(scores, 2, 1, None), None
        rows = b.transpose(outputs[0], (0, 2, 1)) if self.layout == "yolov8" else b.concat(outputs, 1)
        batch, count, _ = rows.shape
        centres, sizes = (b.reshape(b.slice(rows, 2, start, start + 2), (batch, count, 1, 2)) for start in (0, 2))
        corners = centres + (b.map("exp", sizes) if self.layout == "yolox" else sizes) * np.array([[-0.5], [0.5]])
        if self.layout == "yolox":
            cells = grid(self.size, count)
            if cells is None:
                raise Unsupported(f"{count} rows are no grids of an input of {self.size}")
            corners = (corners + cells[:, None, :2]) * cells[:, None, 2:]
        if self.layout != "darknet":
            corners = corners * (1 / np.array(self.size[::-1]))
        objectness = b.slice(rows, 2, 4, 5) if self.layout in ("yolox", "yolov5") else None
        return b.reshape(corners, (batch, count, 4)), b.slice(rows, 2, 4 + (self.layout != "yolov8"), None), objectness


@dataclass(frozen=True)
class BestClasses(Composite):
    classes: int
    top: int
    logits: bool

    def expand(self, b: Tracer, output: Value) -> tuple[Value, Value]:
        scores = b.cast(b.reshape(output, (-1, self.classes)), FLOAT32)
        if self.logits:
            scores = b.softmax(scores) if self.classes > 1 else b.map("sigmoid", scores)
        best, classes = b.apply_many(TopK(1, min(self.top, self.classes)), [scores], 2)
        return best, b.cast(classes, INT32)


@dataclass(frozen=True)
class ClassOfPixel(Composite):
    """Scores (batch, classes, height, width) to a class for each pixel of the network's input."""

    size: Shape
    channels_last: bool
    boundary: float
    """With a single channel, the score above which a pixel has class 1."""
    dtype: DType

    def expand(self, b: Tracer, x: Value) -> Value:
        if x.dtype.kind != "f":  # The model has chosen.
            return b.resize(b.cast(b.reshape(x, (x.shape[0], *self._sides(x))), self.dtype), sizes=self.size)
        x = b.cast(b.transpose(x, (0, 3, 1, 2)) if self.channels_last else x, FLOAT32)
        x = b.resize(x, sizes=self.size, mode="linear")
        classes = x > self.boundary if x.shape[1] == 1 else b.reduce(x, "argmax", [1])
        return b.reshape(b.cast(classes, self.dtype), (x.shape[0], *self.size))

    def _sides(self, x: Value) -> Shape:
        return x.shape[1:3] if x.shape[3:] == (1,) else x.shape[-2:]
