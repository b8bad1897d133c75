"""From a network's raw outputs to its best classes, its masks or its maps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.ops.detection import TopK
from weldnn.graph.types import FLOAT32, INT32, Array, DType, Shape, TensorType

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

WORD = 32
"""The pixels of a mask that one int32 holds."""


@dataclass(frozen=True)
class Apply(Composite):
    """The nodes that a function adds to a tracer. It holds code, so no engine can hold it."""

    function: Callable[..., Any]

    def expand(self, b: Tracer, *inputs: Value) -> Any:
        return self.function(b, *inputs)

    def __str__(self) -> str:
        return "pictures"


@dataclass(frozen=True)
class Paste(Primitive):
    """Rectangles of pictures, sampled bilinearly from maps (n, height, width), row by row and one after another.

    A row of `places` has a rectangle's map, where it starts in the result, its left and top, and its width and height.
    A row of `frames` has the scale across and down and then the offsets, from a pixel to its position in the map.
    What no rectangle fills is 0.
    """

    length: int
    boundary: float | None = None
    """If given, a pixel is a bit that says whether it is above this, and each row fills whole int32 from the lowest."""

    exact_inputs = (0, 1, 2)

    def infer(self, maps: TensorType, places: TensorType, frames: TensorType) -> TensorType:
        return TensorType(FLOAT32 if self.boundary is None else INT32, (self.length,))

    def reference(self, maps: Array, places: Array, frames: Array) -> Array:
        y = np.zeros(self.length, maps.dtype if self.boundary is None else INT32)
        for (index, start, *region), frame in zip(places.tolist(), frames, strict=True):
            x = maps[index]
            for axis, first, count, scale, offset in zip((1, 0), region, region[2:], frame, frame[2:], strict=False):
                at = (np.arange(first, first + count, dtype=frame.dtype) * scale + offset).clip(0, x.shape[axis] - 1)
                before, after = (x.take(at.astype(np.intp) + step, axis, mode="clip") for step in (0, 1))
                x = before + (after - before) * np.expand_dims(at % 1, 1 - axis)
            if self.boundary is not None:
                bits = np.pad(x > self.boundary, ((0, 0), (0, -x.shape[1] % WORD)))
                x = np.packbits(bits, bitorder="little").view(INT32)
            y[start : start + x.size] = x.ravel()
        return y

    def __str__(self) -> str:
        return "paste maps" if self.boundary is None else "paste masks"


@dataclass(frozen=True)
class BestClasses(Composite):
    classes: int
    top: int
    logits: bool | None
    """With None they are, unless they are shares that add up to 1."""

    def expand(self, b: Tracer, output: Value) -> tuple[Value, Value]:
        scores = b.cast(b.reshape(output, (-1, self.classes)), FLOAT32)
        if self.logits is None:
            least, total = (b.reduce(scores, kind, [1]) for kind in ("min", "sum"))
            scores = b.map(
                "where", b.map("bit_and", least >= 0, b.map("abs", total - 1) < 0.01), scores, b.softmax(scores)
            )
        elif self.logits:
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
