"""Where a picture's pixels lie and how they are shown: its row of the table that the network reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.ops.preprocessing import COLUMNS, ONE
from weldnn.graph.types import INT64, Array, Shape

RGB = tuple((np.eye(3, 4, dtype=INT64) * ONE).ravel().tolist())

EXIF_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
"""The arguments of `View.turned` for each orientation."""


class View(NamedTuple):
    planes: tuple[int, ...]
    shift: int
    size: tuple[int, int]
    colours: tuple[int, ...]
    shown: tuple[int, int]

    @classmethod
    def of(cls, address: int, height: int, width: int, down: int, across: int, channel: int) -> "View":
        """Of RGB bytes with these steps."""
        planes = address, down, across, address + channel, down, across, address + 2 * channel, down, across
        return cls(planes, 0, (height, width), RGB, (height, width))

    def turned(self, transpose: int, flip_rows: int, flip_columns: int) -> "View":
        """In that order. Planes that are halved must be of a picture with even sides."""
        size, shown = (self.size[::-1], self.shown[::-1]) if transpose else (self.size, self.shown)
        planes = list[int]()
        for index, shift in enumerate((0, self.shift, self.shift)):
            address, *steps = self.planes[3 * index : 3 * index + 3]
            steps = steps[::-1] if transpose else steps
            for axis, (flips, n) in enumerate(zip((flip_rows, flip_columns), size, strict=True)):
                if flips:
                    address, steps[axis] = address + (n - 1 >> shift) * steps[axis], -steps[axis]
            planes += address, *steps
        return View(tuple(planes), self.shift, size, self.colours, shown)


NOTHING = View((0,) * 9, 0, (0, 0), (0,) * 12, (0, 0))


def views_of(address: int, shape: Shape, strides: Shape) -> list[View]:
    """Of an array of bytes (height, width, channels), or of several such."""
    count, step = (shape[0], strides[0]) if len(shape) == 4 else (1, 0)
    return [View.of(address + index * step, *shape[-3:-1], *strides[-3:]) for index in range(count)]


class Placed(NamedTuple):
    """A group of pictures where a device can read them."""

    table: Array
    pictures: int
    faults: dict[int, InputError]
    """Why some rows have no picture."""
    on_device: Any
    """The table as the network's input. On a GPU it holds the pictures' memory."""
    held: object = None

    def wait(self) -> None:
        """Until the pictures are there, for a run that is given another table."""
        if not isinstance(self.on_device, np.ndarray):
            with self.on_device._gpu:
                self.on_device._ready.synchronize()


def from_luma_and_chroma(red: float, blue: float, full_range: bool) -> tuple[int, ...]:
    """The colours of YCbCr in whose luma red and blue have these shares."""
    luma, chroma = (1.0, 1.0) if full_range else (255 / 219, 255 / 224)
    r, b, green = 2 * (1 - red), 2 * (1 - blue), 1 - red - blue
    factors = np.array([[1, 0, r], [1, -b * blue / green, -r * red / green], [1, b, 0]]) * (luma, chroma, chroma)
    offsets = -factors @ (0 if full_range else 16, 128, 128)
    return tuple(np.rint(np.column_stack([factors, offsets]) * ONE).astype(INT64).ravel().tolist())


def table_of(views: Sequence[View], rows: int, spans: Callable[[tuple[int, int]], Shape]) -> Array:
    """`spans` places a picture of a size in the input. Rows beyond the views have no picture."""
    table = np.zeros((rows, COLUMNS), INT64)
    placed = {shown: spans(shown) if shown[0] else (0,) * 4 for shown in {view.shown for view in views}}
    table[: len(views)] = [(*v.planes, v.shift, *v.size, *v.colours, *v.shown, *placed[v.shown]) for v in views]
    return table
