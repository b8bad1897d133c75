"""SSD's prior boxes, and its detections from offsets to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.types import FLOAT32, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

_MAX_PRIORS = 1 << 24


@dataclass(frozen=True)
class PriorBox(Composite):
    """Boxes round each cell of a feature map, as fractions of the image: (1, 2, 4 * boxes), with variances second."""

    sizes: tuple[tuple[float, float], ...]
    """Widths and heights in pixels."""
    variances: tuple[float, ...]
    image: tuple[float, float] = (0, 0)
    """Height and width; zeros mean those of the second input."""
    steps: tuple[float, float] = (0, 0)
    """Pixels between cells, down and across; zeros spread the cells over the image."""
    offset: float = 0.5
    clip: bool = False

    def expand(self, b: Tracer, features: Value, image: Value) -> Value:
        require(features.rank == image.rank == 4, "the feature map and the image must have 4 axes")
        cells = features.shape[2:]
        require(cells[0] * cells[1] * len(self.sizes) <= _MAX_PRIORS, f"it would make more than {_MAX_PRIORS} boxes")
        extent = np.array(self.image if all(self.image) else image.shape[2:], np.float64)
        steps = self.steps if all(self.steps) else extent / cells
        centres = (np.indices(cells).reshape(2, -1).T + self.offset) * steps
        centres, halves = centres.reshape(-1, 1, 2)[..., ::-1], np.array(self.sizes) / 2
        boxes = np.concatenate([centres - halves, centres + halves], 2) / np.tile(extent[::-1], 2)
        boxes = boxes.clip(0, 1) if self.clip else boxes
        with np.errstate(over="ignore"):
            return b.constant(np.stack([boxes, np.broadcast_to(self.variances, boxes.shape)]).reshape(1, 2, -1))


@dataclass(frozen=True)
class DetectionOutput(Composite):
    """Offsets, class scores and priors give (1, 1, keep * batch, 7): picture, class, score, x1, y1, x2, y2.

    Rows go by picture, then by falling score. The unused ones come last and are zero.
    """

    classes: int
    background: int = 0
    shared_boxes: bool = True
    """Whether all classes have the same offsets."""
    coding: str = "center_size"
    use_variances: bool = True
    clip: bool = False
    threshold: float = 0.0
    overlap: float = 0.3
    eta: float = 1.0
    candidates: int | None = None
    """The most boxes of one class that suppression looks at."""
    keep: int | None = None
    """The most detections in a picture. Without it, there is room for every candidate."""
    pixels: bool = False
    """Corners are pixels that lie inside the box, not fractions. `clip` then takes the size of a fourth input."""

    def expand(self, b: Tracer, offsets: Value, scores: Value, priors: Value, picture: Value | None = None) -> Value:
        fits = priors.rank >= 3 and priors.shape[0] and priors.shape[1] in (2, 1 + self.use_variances)
        require(fits and priors.shape[2] % 4 == 0, f"the priors must have shape (1, 2, 4 * boxes), not {priors.shape}")
        require(offsets.rank and scores.rank, "the offsets and the scores must have a batch axis")
        batch, count, sets = offsets.shape[0], priors.shape[2] // 4, 1 if self.shared_boxes else self.classes
        for what, x, each in ("offsets", offsets, 4 * sets), ("scores", scores, self.classes):
            require(x.type.size == batch * count * each, f"{count} priors need {each} {what} each, not {x.shape}")
        offsets = b.transpose(b.reshape(offsets, (batch, count, sets, 4)), (0, 2, 1, 3))
        boxes = self._decode(b, offsets, b.reshape(b.slice(priors, 0, 0, 1), (priors.shape[1], count, 4)))
        if self.clip:
            require(not self.pixels or (picture and picture.rank == 4), "the picture must have 4 axes")
            last = np.tile(picture.shape[:1:-1], 2) - 1.0 if self.pixels and picture else 1.0
            boxes = b.map("min", b.map("max", boxes, 0), last)
        scores = b.transpose(b.reshape(scores, (batch, count, self.classes)), (0, 2, 1))
        boxes, scores = self._suppress(b, boxes, scores)
        return self._pack(b, boxes, scores)

    def _decode(self, b: Tracer, offsets: Value, priors: Value) -> Value:
        corners, variances = b.slice(priors, 0, 0, 1), b.slice(priors, 0, 1, 2)
        offsets = offsets * variances if self.use_variances else offsets
        low, high = b.split(corners, 2, -1)
        high = high + 1 if self.pixels else high
        if self.coding == "corner":
            boxes = corners + offsets
        elif self.coding == "corner_size":
            boxes = corners + offsets * b.concat([high - low] * 2, -1)
        else:
            shift, growth = b.split(offsets, 2, -1)
            centre, half = shift * (high - low) + (low + high) / 2, b.map("exp", growth) * ((high - low) / 2)
            boxes = b.concat([centre - half, centre + half], -1)
        return boxes

    def _suppress(self, b: Tracer, boxes: Value, scores: Value) -> tuple[Value, Value]:
        """Each class's best boxes and their scores, which are -inf for those dropped."""
        thresholds = np.where(np.arange(self.classes) == self.background, np.inf, self.threshold)
        scores = b.map("where", scores > thresholds.reshape(-1, 1), scores, -np.inf)
        count = scores.shape[2] if self.candidates is None else min(self.candidates, scores.shape[2])
        scores, order = b.apply_many(TopK(2, count), [scores], 2)
        boxes = b.apply(Gather(2), boxes, b.reshape(order, (*order.shape, 1)))
        outlines = boxes + np.array([0.0, 0, 1, 1]) if self.pixels else boxes
        kept = b.apply(Suppress(self.overlap, self.keep, self.eta), outlines, scores > -np.inf)
        return boxes, b.map("where", kept, scores, -np.inf)

    def _pack(self, b: Tracer, boxes: Value, scores: Value) -> Value:
        batch, classes, count = scores.shape
        each, total = classes * count, scores.type.size
        capacity = (classes - (0 <= self.background < classes)) * count if self.keep is None else self.keep
        if not total or not capacity:
            return b.constant(np.zeros((1, 1, batch * capacity, 7), FLOAT32))
        best, positions = b.apply_many(TopK(1, min(capacity, each)), [b.reshape(scores, (batch, each))], 2)
        positions = b.reshape(positions + np.arange(batch).reshape(-1, 1) * each, (-1, 1))
        best = b.reshape(best, (-1, 1))
        if batch > 1:  # Ranking is stable, so this only moves the unused rows to the end.
            order = b.apply_many(TopK(0, best.shape[0]), [b.cast(best > -np.inf, FLOAT32)], 2)[1]
            best, positions = (b.apply(Gather(0), x, order) for x in (best, positions))
        used, picture = best > -np.inf, positions / each
        columns = [b.cast(picture, FLOAT32), b.cast(positions / count - picture * classes, FLOAT32), best]
        columns.append(b.apply(Gather(0), b.reshape(boxes, (total, 4)), positions))
        rows = b.concat([b.map("where", used, column, 0) for column in columns], 1)
        return b.reshape(b.pad(rows, [(0, batch * capacity - rows.shape[0]), (0, 0)]), (1, 1, batch * capacity, 7))
