"""Cutting boxes out of feature maps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.types import Array, TensorType, require

BAD_PICTURE = "a box names a picture that is not in the batch"
BAD_EXTENT = "a region is far larger than the input"
MOST_SAMPLES = 1 << 10
"""Along one side of a cell of `RoiAlign`."""
FAR = 2.0**24
"""Coordinates are held within this distance of zero, where float32 still counts in ones."""


@dataclass(frozen=True)
class FromBoxes(Primitive):
    """Maps (N, C, H, W) and one box a row give (boxes, C, *size). A row starts with its picture's position in the
    batch and ends with x1, y1, x2, y2. A coordinate that is NaN counts as 0."""

    size: tuple[int, int]

    columns: ClassVar[int]
    exact_inputs = (1,)

    def infer(self, x: TensorType, boxes: TensorType) -> TensorType:
        require(x.dtype.kind == boxes.dtype.kind == "f", "the maps and the boxes must be floats")
        require(x.rank == 4 and min(x.shape[2:]) > 0, f"the maps must have 4 axes and some pixels, not {x.shape}")
        require(boxes.shape[1:] == (self.columns,), f"boxes must be rows of {self.columns}, not {boxes.shape}")
        return x.with_shape((boxes.shape[0], x.shape[1], *self.size))

    def each(self, x: Array, boxes: Array) -> Iterator[tuple[Array, Array]]:
        """Each box's picture, and its corners as ((y1, y2), (x1, x2))."""
        require(((boxes[:, 0] >= 0) & (boxes[:, 0] < len(x))).all(), BAD_PICTURE)
        corners = np.nan_to_num(boxes[:, -4:].astype(np.float32)).clip(-FAR, FAR)
        return zip((x[int(n)] for n in boxes[:, 0]), corners.reshape(-1, 2, 2).swapaxes(1, 2)[:, ::-1], strict=True)


@dataclass(frozen=True)
class RoiPool(FromBoxes):
    """Fast R-CNN's pooling: the maximum of each cell of a grid laid over the box, whose corners are rounded to whole
    pixels after scaling. A cell outside the map gives 0."""

    scale: float = 1.0

    columns = 5

    def reference(self, x: Array, boxes: Array) -> Array:
        y = np.zeros((len(boxes), x.shape[1], *self.size), x.dtype)
        for result, (picture, corners) in zip(y, self.each(x, boxes), strict=True):
            rows, columns = map(self._cells, corners, self.size, x.shape[2:])
            for i, j in np.ndindex(self.size):
                if (cell := picture[:, rows[i], columns[j]]).size:
                    result[:, i, j] = cell.max((1, 2))
        return y

    def _cells(self, ends: Array, count: int, limit: int) -> list[slice]:
        """In float32 throughout, since its rounding decides where Caffe's cells end."""
        scaled = (ends * np.float32(self.scale)).clip(-FAR, FAR)
        first, last = np.copysign(np.floor(np.abs(scaled) + np.float32(0.5)), scaled)
        edges = np.arange(count + 1, dtype=np.float32) * (np.maximum(last - first + 1, 1) / np.float32(count))
        starts, stops = ((e + first).clip(0, limit).astype(int) for e in (np.floor(edges[:-1]), np.ceil(edges[1:])))
        return list(map(slice, starts, stops))


@dataclass(frozen=True)
class RoiAlign(FromBoxes):
    """Mask R-CNN's pooling: the mean of bilinear samples in each cell of a grid laid over the box.

    A sample more than a pixel outside the map is 0, and so is a cell without samples.
    """

    scale: float = 1.0
    samples: int = 0
    """Along each side of a cell. With 0, one for each pixel, rounded up."""
    centred: bool = True
    """Whether whole coordinates lie between pixels. If not, they are the pixels, and a box is at least one wide."""
    largest: bool = False
    """Takes the largest weighted tap in place of the mean, as ONNX has it."""

    columns = 5

    def reference(self, x: Array, boxes: Array) -> Array:
        y = np.zeros((len(boxes), x.shape[1], *self.size), x.dtype)
        for result, (picture, corners) in zip(y, self.each(x, boxes), strict=True):
            (rows, down), (columns, across) = map(self._taps, corners, self.size, x.shape[2:])
            if not down.size or not across.size:
                continue
            if self.largest:
                taps = picture[:, rows[..., None, None], columns] * (down[..., None, None] * across)
                result[...] = taps.max((2, 4))
            else:
                strips = (picture[:, rows] * down[..., None]).sum(2)
                result[...] = (strips[..., columns] * across).sum(3) * (4 / (down.shape[1] * across.shape[1]))
        return y

    def _taps(self, ends: Array, cells: int, size: int) -> tuple[Array, Array]:
        """For each cell along one axis, the pixels on both sides of its samples, and their weights."""
        start, end = ends * np.float32(self.scale) - np.float32(0.5 * self.centred)
        pitch = (end - start if self.centred else np.maximum(end - start, 1)) / np.float32(cells)
        count = self.samples or max(int(np.ceil(pitch)), 0)
        require(count <= MOST_SAMPLES, BAD_EXTENT)
        cell, sample = np.indices((cells, count), np.float32)
        at = start + cell * pitch + (sample + 0.5) * pitch / np.float32(max(count, 1))
        within, near = (at >= -1) & (at <= size), (at := at.clip(0, size - 1)).astype(int)
        part = (at - near).astype(np.float32)
        return np.hstack([near, np.minimum(near + 1, size - 1)]), np.hstack([(1 - part) * within, part * within])


@dataclass(frozen=True)
class CropAndResize(FromBoxes):
    """Bilinear samples from corner to corner of each box, where 0 and 1 are the first and last pixels' centres.

    Outside the map, the nearest edge is read. A single sample lies in the middle.
    """

    columns = 7

    def reference(self, x: Array, boxes: Array) -> Array:
        y = np.empty((len(boxes), x.shape[1], *self.size), x.dtype)
        for result, (picture, corners) in zip(y, self.each(x, boxes), strict=True):
            for axis, (first, last), count in zip((1, 2), corners, self.size, strict=True):
                end = picture.shape[axis] - 1
                steps = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
                at = ((first + (last - first) * steps) * end).clip(0, end)
                low = at.astype(int)
                near, far = picture.take(low, axis), picture.take(np.minimum(low + 1, end), axis)
                picture = near + (far - near) * (at - low).reshape(-1, *[1] * (2 - axis))
            result[...] = picture
        return y
