"""Faster R-CNN's proposals and R-FCN's pooling. Both corners of a box are pixels inside it."""

from dataclasses import dataclass

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.regions import BAD_PICTURE
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, require


@dataclass(frozen=True)
class Proposals(Composite):
    """Scores, offsets, and the picture's height, width and scale give boxes (keep, 5) and scores (keep, 1).

    They go by falling score. The unused rows come last and are zero.
    """

    anchors: tuple[tuple[float, float], ...]
    """Widths and heights."""
    stride: int
    centre: float
    """Of the first cell."""
    candidates: int
    keep: int
    overlap: float
    least_size: float = 0
    """In the picture as it was before it was scaled."""

    def expand(self, b: Tracer, scores: Value, offsets: Value, info: Value) -> tuple[Value, Value]:
        count, cells = len(self.anchors), scores.shape[2:]
        fits = len(cells) == 2 and (scores.shape, offsets.shape) == ((1, 2 * count, *cells), (1, 4 * count, *cells))
        require(fits, f"{count} anchors need one picture's {2 * count} maps of scores and {4 * count} of offsets")
        info = b.reshape(info, (-1,))
        require(info.shape[0] >= 2 + bool(self.least_size), "its third bottom must hold a height, a width and a scale")
        scores = b.reshape(b.transpose(b.slice(scores, 1, count, None), (0, 2, 3, 1)), (-1, 1))
        shift, growth = b.split(b.reshape(b.transpose(offsets, (0, 2, 3, 1)), (-1, count, 4)), 2, 2)
        centres = np.indices(cells)[::-1].reshape(2, -1).T[:, None] * float(self.stride) + self.centre
        middle, half = shift * np.array(self.anchors) + centres, b.map("exp", growth) * (np.array(self.anchors) / 2)
        last = b.map("floor", b.slice(info, 0, 1, None, -1)) - 1
        low, high = (b.flatten(b.map("max", b.map("min", x, last), 0), 0, 1) for x in (middle - half, middle + half))
        if self.least_size:
            large = b.reduce(high - low, "min", [1]) + 1 >= b.slice(info, 0, 2, 3) * self.least_size
            scores = b.map("where", large, scores, -np.inf)

        scores, order = b.apply_many(TopK(0, min(self.candidates, scores.shape[0])), [scores], 2)
        low, high = (b.apply(Gather(0), x, order) for x in (low, high))
        kept = b.apply(Suppress(self.overlap, self.keep), b.concat([low, high + 1]), b.flatten(scores > -np.inf, 0))
        scores = b.map("where", b.reshape(kept, scores.shape), scores, -np.inf)
        scores, order = b.apply_many(TopK(0, min(self.keep, scores.shape[0])), [scores], 2)
        boxes, unused = b.apply(Gather(0), b.concat([low, high]), order), (0, self.keep - scores.shape[0])
        boxes, scores = (b.map("where", scores > -np.inf, x, 0) for x in (boxes, scores))
        return b.pad(boxes, [unused, (1, 0)]), b.pad(scores, [unused, (0, 0)])


@dataclass(frozen=True)
class PositionSensitivePool(Composite):
    """The mean of each cell of a grid laid over a box, where each cell has maps of its own. Outside them it is 0.

    Maps (N, channels × side × side, H, W) and rows of picture, x1, y1, x2, y2 give (boxes, channels, side, side).
    """

    channels: int
    side: int
    scale: float

    def expand(self, b: Tracer, x: Value, boxes: Value) -> Value:
        side, needed, count = self.side, self.channels * self.side**2, boxes.shape[0]
        require(x.rank == 4 and x.shape[1] == needed, f"output_dim and group_size need {needed} maps, not {x.shape}")
        (batch, _, height, width), (picture, left, top, right, bottom) = (
            x.shape,
            b.split(b.transpose(boxes, (1, 0)), 5, 0),
        )
        rows, columns = self._cells(b, top, bottom, height), self._cells(b, left, right, width)
        picture = b.cast(b.map("where", picture >= 0, picture, batch), INT64)
        chosen = b.apply(Gather(1, BAD_PICTURE), np.eye(batch, dtype=FLOAT32), picture)
        # One product sums along each row of the maps, for every box. The sums down the cells are then few.
        strips = b.transpose(b.reshape(x, (batch, self.channels, side, side, height, width)), (3, 1, 2, 0, 4, 5))
        strips = b.matmul(b.flatten(strips, 1, 4), columns)
        strips = b.reshape(strips, (side, self.channels, side, batch, height, count))
        weights = b.reshape(rows, (side, 1, height, count)) * b.reshape(chosen, (batch, 1, count))
        return b.transpose(b.reduce(strips * weights, "sum", (3, 4), keepdims=False), (3, 1, 2, 0))

    def _cells(self, b: Tracer, first: Value, last: Value, size: int) -> Value:
        """Along one axis, each pixel's weight in each cell of each box: (side, size, boxes)."""
        first, last = (b.map("where", x < 0, -b.map("floor", 0.5 - x), b.map("floor", x + 0.5)) for x in (first, last))
        start = first * self.scale
        pitch = b.map("max", (last + 1) * self.scale - start, 0.1) / self.side
        edges = pitch * np.arange(self.side + 1.0).reshape(-1, 1, 1) + start
        ends = b.map("floor", b.slice(edges, 0, 0, -1)), b.map("ceil", b.slice(edges, 0, 1, None))
        (low, high), pixels = (b.activation(x, "clip", ceiling=size) for x in ends), np.arange(float(size))[:, None]
        return b.map("where", b.map("bit_and", low <= pixels, high > pixels), 1 / (high - low), 0)
