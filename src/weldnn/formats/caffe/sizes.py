"""Definitions whose input size is missing or a placeholder, as OpenCV takes them.

The shapes of weights follow from those of blobs, so reading takes a guessed size. The graph stays free.
"""

from collections.abc import Iterator, Sequence

from weldnn.formats.caffe.composites import Rows
from weldnn.graph.builder import Builder
from weldnn.graph.core import Value
from weldnn.graph.op import Op
from weldnn.graph.trace import ShapedBuilder
from weldnn.graph.types import FLOAT32, Array, Shape, TensorType

_SIDE = 256
"""It can be halved as often as any network does."""


def is_open(shape: Shape | None) -> bool:
    """Whether it states no size for the pictures, or one that none has."""
    return shape is None or min(shape, default=1) < 1 or (len(shape) > 2 and max(shape[2:]) == 1)


def guesses(shape: Shape | None, first_weights: Sequence[Array]) -> Iterator[Shape]:
    """The shapes to try in this one's place, likeliest first."""
    sizes = [n for array in first_weights[:1] for n in (*array.shape[1::-1], array.size)]
    stated = shape[1] if shape and len(shape) > 1 else 0
    planes = [(_SIDE, _SIDE), (_SIDE // 4,) * 3, (_SIDE,)]
    if shape:
        planes = [tuple(n if n > 1 and is_open(shape) else _SIDE for n in shape[2:])]
    for channels in dict.fromkeys([stated] if stated > 1 else [stated or 3, 3, 1, *sizes]):
        yield from ((1, channels, *plane) for plane in planes if channels > 0)


class FollowingBuilder(ShapedBuilder):
    """Follows inputs at any shapes, whether or not those are the declared ones."""

    sized = True
    """Whether those shapes are real. If not, a dense layer's weights say how many values it gets."""

    def follow(self, value: Value, shape: Shape) -> None:
        self._copy[value] = Value(self._copy.tracer, value.name, TensorType(FLOAT32, shape))

    def _append(self, op: Op, inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if self.sized or not isinstance(op, Rows):
            return super()._append(op, inputs, outputs)
        self.follow(outputs[0], (*self.type_of(inputs[0]).shape[: op.axis], op.length))
        return Builder._append(self, op, inputs, outputs)
