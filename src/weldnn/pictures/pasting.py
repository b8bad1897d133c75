"""From the network's input back to the pictures' own pixels, as graph nodes: points, masks and maps.

What is pasted has a size that only a run can tell. So the plan ends there, and the next is for a power of two.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.heads import WORD, Paste
from weldnn.graph.ops.index import CumSum
from weldnn.graph.ops.preprocessing import SHOWN, SPANS
from weldnn.graph.ops.shape import Expand
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, Array, Shape

LENGTHS = tuple(1 << n for n in range(14, 37))
"""Of a pasted result. The least is quick to bring down whole."""


class Placement(NamedTuple):
    """Each part is (pictures, 1, 1, 2), across and down, in float32."""

    scale: Value
    offset: Value
    """Where a picture starts in the input."""
    size: Value

    @classmethod
    def of(cls, b: Tracer, table: Value) -> "Placement":
        rows = b.reshape(table, (table.shape[0], 1, 1, -1))
        places = (SHOWN + 1, 1), (SPANS + 2, 2), (SPANS + 3, 2)
        size, offset, length = (b.cast(b.slice(rows, 3, x, x - 2 * apart, -apart), FLOAT32) for x, apart in places)
        return cls(b.map("max", size, 1) / b.map("max", length, 1), offset, size)

    def in_picture(self, points: Value) -> Value:
        return (points - self.offset) * self.scale

    def clipped(self, points: Value) -> Value:
        return points.builder.map("min", points.builder.map("max", points, 0), self.size)


def enough(b: Tracer, needed: Value, lengths: Sequence[int]) -> Value:
    """The position of the first of these lengths that is enough, with room for float32's rounding."""
    short = b.reshape(needed, (1,)) > np.array(lengths[:-1], FLOAT32) * 0.9999
    return b.reduce(b.cast(short, FLOAT32), "sum", [0])


def elements(b: Tracer, regions: Value, bits: bool) -> Value:
    """How many each takes in a pasted result. Regions are (pictures, n, 4): left, top, width and height."""
    width, height = (b.slice(regions, 2, at, at + 1) for at in (2, 3))
    return b.cast(b.map("ceil", width / WORD) if bits else width, INT64) * b.cast(height, INT64)


def pasted(
    b: Tracer, op: Paste, maps: Value, which: Value | Array, regions: Value, placement: Placement, size: Shape
) -> tuple[Value, Value]:
    """Regions of the pictures from maps (n, height, width) that cover the input, and the `places` that `Paste` took."""
    counts = b.reshape(elements(b, regions, op.boundary is not None), (-1, 1))
    starts = b.apply(CumSum(0), counts) - counts
    places = b.concat([b.cast(b.reshape(which, (-1, 1)), INT64), starts, b.cast(b.reshape(regions, (-1, 4)), INT64)], 1)
    shrunk = np.divide(maps.shape[:0:-1], size[::-1])
    step = shrunk / placement.scale
    frames = b.concat([step, step * 0.5 + placement.offset * shrunk - 0.5], 3)
    frames = b.reshape(b.apply(Expand((*regions.shape[:2], 1, 4)), frames), (-1, 4))
    return b.apply(op, maps, places, frames), b.reshape(places, (*regions.shape[:2], -1))


class Masks(Sequence[Array]):
    """A mask for each detection, at its picture's resolution. They are kept as a bit for each pixel of their boxes.

    An item is a bool array (height, width), and `np.asarray` stacks them all.
    """

    def __init__(self, size: Shape, words: Array, places: Array) -> None:
        self.shape, self._words, self._places = (len(places), *size), words, places

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Array: ...

    @overload
    def __getitem__(self, index: slice | Array) -> "Masks": ...

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return Masks(self.shape[1:], self._words, self._places[index])
        mask, (part, left, top) = np.zeros(self.shape[1:], bool), self.cropped(int(index))
        mask[top : top + part.shape[0], left : left + part.shape[1]] = part
        return mask

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(list(self), dtype or bool).reshape(self.shape)

    def __repr__(self) -> str:
        return f"<{len(self)} masks of {self.shape[1]} by {self.shape[2]} pixels>"

    def cropped(self, index: int) -> tuple[Array, int, int]:
        """The part of a mask that may hold pixels, and that part's left and top."""
        _, start, left, top, width, height = self._places[index].tolist()
        pitch = -(-width // WORD)
        words = self._words[start : start + height * pitch].reshape(height, pitch)
        return np.unpackbits(words.view(np.uint8), 1, width, "little").view(bool), left, top

    def run_lengths(self, index: int) -> dict[str, list[int]]:
        """COCO's uncompressed form: the `size`, and the `counts` of pixels outside and inside in turn, by columns."""
        (part, left, top), (_, height, width) = self.cropped(index), self.shape
        columns = np.zeros((part.shape[1], part.shape[0] + 2), bool)
        columns[:, 1:-1] = part.T
        x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), part.shape[0] + 1)
        changes = (x + left) * height + y + top
        twice = np.flatnonzero(changes[1:] == changes[:-1])  # A run goes on in the next column.
        changes = np.delete(changes, np.concatenate([twice, twice + 1]))
        counts = np.diff(changes[changes < height * width], prepend=0, append=height * width)
        return {"size": [height, width], "counts": counts.tolist()}


def have_pixels(words: Array, places: Array) -> list[bool]:
    ends = (places[:, 1] + (places[:, 4] + WORD - 1) // WORD * places[:, 5]).tolist()
    spans, flags = zip(places[:, 1].tolist(), ends, strict=True), words.view(bool)  # A search of bools stops early.
    return [start < end and bool(flags[4 * start + flags[4 * start : 4 * end].argmax()]) for start, end in spans]
