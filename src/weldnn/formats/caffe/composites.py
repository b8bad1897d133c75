"""Caffe's own rules for sizes, applied once the input's shape is known."""

import itertools
import math
from dataclasses import dataclass, replace

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool
from weldnn.graph.ops.shape import Expand
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Shape, normalize_axis, require
from weldnn.graph.window import Window

_MAX_RESIZED = 1 << 20


@dataclass(frozen=True)
class Pooling(Composite):
    kind: str
    window: Window
    round_up: bool = True
    mask: bool = False

    def expand(self, b: Tracer, x: Value) -> list[Value]:
        w = self.window.per_axis(x.rank - 2)
        w = replace(w, ceil=self.round_up).resolve(x.shape[2:])
        op = MaxPool(w, "plane" if self.mask else "") if self.kind == "MAX" else AveragePool(w, count_padding=True)
        results = list(b.apply_many(op, [x], 1 + self.mask))
        if not self.round_up or any(map(any, w.pads)):
            return results
        # Without padding, Caffe keeps a last window that lies wholly outside the input.
        sizes = [-((k - n) // s) + 1 for n, k, s in zip(x.shape[2:], w.size, w.strides, strict=True)]
        pads = [(0, 0), (0, 0), *((0, n - m) for n, m in zip(sizes, results[0].shape[2:], strict=True))]
        return [b.pad(y, pads, value=fill) for y, fill in zip(results, (0, -1), strict=False)]


@dataclass(frozen=True)
class WholePlanePooling(Composite):
    """Global max pooling that also gives the mask."""

    def expand(self, b: Tracer, x: Value) -> tuple[Value, ...]:
        return b.max_pool(x, x.shape[2:], return_indices=True)


@dataclass(frozen=True)
class PyramidPooling(Composite):
    kind: str
    levels: int

    def expand(self, b: Tracer, x: Value) -> Value:
        require(x.rank == 4, f"the input must have 4 axes, not {x.rank}")
        parts = []
        for bins in (2**level for level in range(self.levels)):
            kernel = [-(-n // bins) for n in x.shape[2:]]
            pads = [(k * bins - n + 1) // 2 for k, n in zip(kernel, x.shape[2:], strict=True)]
            fits = all(p < k for p, k in zip(pads, kernel, strict=True))
            require(fits, f"a plane of {x.shape[2:]} is too small for {bins} bins a side")
            parts.append(b.flatten(b.apply(Pooling(self.kind, Window.of(kernel, kernel, pads)), x)))
        return b.concat(parts)


@dataclass(frozen=True)
class Unpooling(Composite):
    """SegNet's Upsample: to a given size, or by whole factors less an odd last row or column."""

    size: Shape | None
    scales: Shape
    trim: Shape

    def expand(self, b: Tracer, x: Value, mask: Value) -> Value:
        require(x.rank == 4, f"the input must have 4 axes, not {x.rank}")
        size = self.size or tuple(n * s - t for n, s, t in zip(x.shape[2:], self.scales, self.trim, strict=True))
        return b.apply(MaxUnpool(Window.of(self.scales, self.scales), size), x, b.cast(mask, "int64"))


@dataclass(frozen=True)
class Interp(Composite):
    """DeepLab's bilinear resize: to a given size or a second input's, or by factors between corner pixels."""

    size: Shape | None
    shrink: int
    zoom: int

    def expand(self, b: Tracer, x: Value, like: Value | None) -> Value:
        require(x.rank == 4 and (like is None or like.rank == 4), "the inputs must have 4 axes")
        scaled = tuple((n - 1) // self.shrink * self.zoom + 1 for n in x.shape[2:])
        size = like.shape[2:] if like else self.size or scaled
        require(max(size) <= _MAX_RESIZED, f"a size of {size} is over the limit of {_MAX_RESIZED} a side")
        return b.resize(x, sizes=size, mode="linear", align_corners=True)


@dataclass(frozen=True)
class Rows(Composite):
    """Merges the axes from `axis` on into the rows that an InnerProduct layer's weights expect."""

    axis: int
    length: int

    def expand(self, b: Tracer, x: Value) -> Value:
        found = math.prod(x.shape[self.axis :])
        require(found == self.length, f"the weights take {self.length} values, not {found}: the input size is fixed")
        return b.flatten(x, self.axis)


@dataclass(frozen=True)
class ReshapeAxes(Composite):
    """Replaces the axes from `first` up to `end`. A size of 0 copies the input's and one of -1 takes what is left."""

    sizes: Shape
    first: int
    end: int

    def expand(self, b: Tracer, x: Value) -> Value:
        copies = all(axis < x.rank for axis, n in enumerate(self.sizes, self.first) if n == 0)
        require(copies, f"a size of 0 in {self.sizes} has no axis of {x.shape} to copy")
        sizes = [n or x.shape[axis] for axis, n in enumerate(self.sizes, self.first)]
        shape = [*x.shape[: self.first], *sizes, *x.shape[self.end :]]
        if x.shape[:1] == (0,) == tuple(shape[:1]) and -1 in shape:  # An empty batch leaves the size open.
            shape[shape.index(-1)] = math.prod(x.shape[1:]) // max(1, -math.prod(shape[1:]))
        return b.reshape(x, shape)


@dataclass(frozen=True)
class Crop(Composite):
    """Crops the last axes, one for each offset, to the sizes of a second input."""

    offsets: Shape

    def expand(self, b: Tracer, x: Value, like: Value) -> Value:
        require(x.rank == like.rank, f"the inputs have ranks {x.rank} and {like.rank}")
        for axis, offset in enumerate(self.offsets, x.rank - len(self.offsets)):
            size = like.shape[axis]
            fits = offset + size <= x.shape[axis]
            require(fits, f"axis {axis} has {x.shape[axis]} elements, too few for {size} at offset {offset}")
            x = b.slice(x, axis, offset, offset + size)
        return x


@dataclass(frozen=True)
class SliceAt(Composite):
    axis: int
    points: Shape

    def expand(self, b: Tracer, x: Value) -> list[Value]:
        edges = (0, *self.points, x.shape[self.axis])
        require(list(edges) == sorted(set(edges)), f"slice points {self.points} must rise and be below {edges[-1]}")
        return [b.slice(x, self.axis, start, stop) for start, stop in itertools.pairwise(edges)]


@dataclass(frozen=True)
class TileAxis(Composite):
    axis: int
    tiles: int

    def expand(self, b: Tracer, x: Value) -> Value:
        axis = normalize_axis(self.axis, x.rank)
        before, after = x.shape[:axis], x.shape[axis:]
        copies = b.apply(Expand((*before, self.tiles, *after)), b.reshape(x, (*before, 1, *after)))
        return b.flatten(copies, axis, axis + 1)


@dataclass(frozen=True)
class ShuffleChannels(Composite):
    groups: int

    def expand(self, b: Tracer, x: Value) -> Value:
        batch, channels, *rest = x.shape
        require(channels % self.groups == 0, f"{self.groups} groups do not divide {channels} channels")
        grouped = b.reshape(x, (batch, self.groups, channels // self.groups, *rest))
        return b.reshape(b.transpose(grouped, (0, 2, 1, *range(3, grouped.rank))), x.shape)


@dataclass(frozen=True)
class Mirrored(Composite):
    """Turns positions counted from the end of a second input's axis into ones counted from its start."""

    axis: int

    def expand(self, b: Tracer, positions: Value, x: Value) -> Value:
        return x.shape[self.axis] - 1 - positions


@dataclass(frozen=True)
class PickRows(Composite):
    """`x[positions]`, where the positions are floats."""

    def expand(self, b: Tracer, x: Value, positions: Value) -> Value:
        column = b.reshape(b.cast(positions, "int64"), (positions.type.size, *[1] * (x.rank - 1)))
        return b.reshape(b.apply(Gather(0), x, column), positions.shape + x.shape[1:])
