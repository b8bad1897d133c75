"""From a head's rows to a picture's best detections in its own pixels, as graph nodes."""

import functools
from dataclasses import dataclass

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Shape
from weldnn.pictures.heads.base import Head, Rows, columns
from weldnn.pictures.pasting import Placement

KEPT, SCORE, CLASS, BOX, EXTRA = 0, 1, 2, 3, 7
"""The columns of the selected rows. The last hold the keypoints, the corners, or what a mask is made from."""

_EPSILON = 1e-7


@dataclass(frozen=True)
class Selection:
    head: Head
    threshold: float
    overlap: float | None
    capacity: int
    wanted: tuple[int, ...] | None
    """The classes to keep."""

    def __call__(self, b: Tracer, table: Value, size: Shape, *outputs: Value) -> tuple[Value, Value]:
        """Each picture's best rows, and its figures: the number of candidates, the least and the greatest score, and
        how many of the best candidates make no sense across and down. A row counts for its best class."""
        batch = table.shape[0]
        rows = self.head.decode(b, size, batch, *(b.cast(x, FLOAT32) for x in outputs))
        scores, classes = rows.scores, rows.classes
        if classes is None:
            classes = b.cast(b.reduce(scores, "argmax", [2]), FLOAT32) + float(self.head.background)
            scores = b.reduce(scores, "max", [2])
        scores = scores * rows.objectness if rows.objectness else scores
        extremes = [b.reduce(scores, kind, [1]) for kind in ("min", "max")]
        if self.wanted is not None:
            listed = b.reduce(b.cast(b.map("equal", classes, np.array(self.wanted, FLOAT32)), FLOAT32), "max", [2])
            scores *= listed
        candidates = b.reduce(b.cast(scores > self.threshold, FLOAT32), "sum", [1])
        scores, order = b.apply_many(TopK(1, min(self.capacity, scores.shape[1])), [scores], 2)

        def best(x: Value) -> Value:
            return b.apply(Gather(1), x, b.reshape(order, (*order.shape[:2], *(1,) * (x.rank - 2))))

        more = {name: best(x) for name in ("keypoints", "angles", "coefficients") if (x := getattr(rows, name))}
        rows, passed = Rows(best(rows.boxes), scores, classes := best(classes), **more), scores > self.threshold
        placed = self._placed(b, rows, Placement.of(b, table))
        if self.head.maps:
            placed.append(rows.coefficients or b.cast(order, FLOAT32))
        found = [b.cast(self._kept(b, rows, passed, size), FLOAT32), scores, classes, *placed]
        odd = b.reduce(b.cast(b.map("bit_and", passed, _senseless(b, rows, size)), FLOAT32), "sum", [1])
        return b.concat([b.flatten(x, 2) for x in found], 2), b.flatten(b.concat([candidates, *extremes, odd], 2))

    def _placed(self, b: Tracer, rows: Rows, placement: Placement) -> list[Value]:
        """The box, and any keypoints or corners."""
        if rows.angles:
            quad = placement.in_picture(_turned(b, rows.boxes, rows.angles))
            return [placement.clipped(b.reduce(quad, kind, [2])) for kind in ("min", "max")] + [quad]
        boxes = placement.clipped(placement.in_picture(rows.boxes))
        if not rows.keypoints:
            return [boxes]
        more = self.head.keypoints - 2  # A point's score stays as it is.
        scale, offset, limit = (
            b.pad(x, [(0, 0)] * 3 + [(0, more)], value=fill) for x, fill in zip(placement, (1, 0, np.inf), strict=True)
        )
        placement = Placement(scale, offset, limit)
        return [boxes, placement.clipped(placement.in_picture(rows.keypoints))]

    def _kept(self, b: Tracer, rows: Rows, passed: Value, size: Shape) -> Value:
        assert rows.classes
        if self.overlap is None:
            return passed
        if rows.angles:
            return _unrivalled(b, rows.boxes, rows.angles, rows.classes, passed, self.overlap)
        # Each class moves to a place of its own, so that one pass suppresses within all of them.
        near = b.activation(rows.boxes * (1 / np.array(size[::-1])), "clip", floor=-1.0, ceiling=2.0)
        apart = b.flatten(near + b.reshape(rows.classes, (*passed.shape, 1)) * 4, 2)
        return b.reshape(b.apply(Suppress(self.overlap), apart, b.flatten(passed)), passed.shape)


def _both(*conditions: Value) -> Value:
    return functools.reduce(functools.partial(conditions[0].builder.map, "bit_and"), conditions)


def _senseless(b: Tracer, rows: Rows, size: Shape) -> Value:
    """Across and down, whether a box is inside out, far outside the input, or in fractions; or its class is none."""
    assert rows.classes
    first, second = columns(b, b.flatten(rows.boxes, 2), 2)
    centre, extent = (first, second) if rows.angles else ((first + second) * 0.5, second - first)
    sides = np.array(size[::-1], float)
    inside = b.map("abs", centre - sides / 2) <= sides, extent >= 0, extent <= 8 * sides
    in_pixels = b.map("abs", centre) + extent > np.minimum(sides / 32, 2)
    whole = b.map("equal", b.map("abs", b.map("round", rows.classes)), rows.classes)
    return b.map("bit_not", _both(*inside, in_pixels, whole))


def _turned(b: Tracer, boxes: Value, angles: Value) -> Value:
    """The four corners of boxes that are turned clockwise about their centres."""
    centres, sizes = (b.slice(boxes, 2, at, at + 1) for at in (0, 1))
    width, height = columns(b, sizes, 1)
    angles = b.reshape(angles, (*angles.shape, 1))
    along, across = width * np.array([[0.5], [0.5], [-0.5], [-0.5]]), height * np.array([[0.5], [-0.5], [-0.5], [0.5]])
    turns = np.array([0, np.pi / 2])
    return centres + along * b.map("cos", angles - turns) - across * b.map("sin", angles - turns)


def _unrivalled(b: Tracer, boxes: Value, angles: Value, classes: Value, passed: Value, overlap: float) -> Value:
    """Fast NMS: a box goes if any better one of its class overlaps it. Each stands for the normal distribution of its
    area, and two overlap by 1 less their Hellinger distance, which is known as ProbIoU."""
    x, y, width, height = columns(b, b.flatten(boxes, 2), 1, 1, 1)
    along, across, cos, sin = width * width / 12, height * height / 12, b.map("cos", angles), b.map("sin", angles)
    variances = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
    xx, yy, xy = (one + b.transpose(one, (0, 2, 1)) for one in (*variances, (along - across) * cos * sin))
    dx, dy, apart = (one - b.transpose(one, (0, 2, 1)) for one in (x, y, classes))
    area, determinant = b.map("abs", width * height) / 12, xx * yy - xy * xy + _EPSILON
    spread = determinant / (area * b.transpose(area, (0, 2, 1)) * 4 + _EPSILON)
    distance = (xx * dy * dy + yy * dx * dx - xy * dx * dy * 2) / determinant * 0.25 + b.map("log", spread) * 0.5
    with np.errstate(divide="ignore"):
        near = b.map("max", distance, 0) < min(float(-np.log1p(-((1 - overlap) ** 2))), 100)  # Bhattacharyya's.
    rank = np.arange(classes.shape[1], dtype=FLOAT32)
    rival = b.reduce(b.map("where", _both(near, b.map("equal", apart, 0)), rank, float(len(rank))), "min", [2])
    return _both(passed, rival >= rank[:, None])
