"""What the code for one type of layer is given, and the table of those types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from weldnn.formats.caffe.random_weights import RandomWeights
from weldnn.formats.caffe.sizes import FollowingBuilder
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value
from weldnn.graph.trace import MAX_ELEMENTS
from weldnn.graph.types import Array, Shape, TensorType, Unsupported, normalize_axis, require

Translate = Callable[["Context", Block], Value | Sequence[Value]]
MANY = 1 << 16


@dataclass(frozen=True)
class LayerType:
    translate: Translate
    blocks: tuple[str, ...]
    """The names that its block of options goes by."""
    bottoms: tuple[int, int]
    """The least and the most inputs."""


LAYER_TYPES: dict[str, LayerType] = {}


def layer_type(names: str, blocks: str = "", bottoms: int | tuple[int, int] = 1) -> Callable[[Translate], Translate]:
    """Declares a function as the translation of the layer types with these space-separated names."""

    def declare(translate: Translate) -> Translate:
        limits = (bottoms, bottoms) if isinstance(bottoms, int) else bottoms
        LAYER_TYPES.update(dict.fromkeys(names.split(), LayerType(translate, tuple(blocks.split()), limits)))
        return translate

    return declare


@dataclass
class Stored:
    """One layer's weights as a file or the caller gave them."""

    arrays: Sequence[Array]
    where: str
    bias_optional: bool = False
    """Scripts that assign a layer's blobs leave the bias out, whatever the definition says."""


@dataclass
class Context:
    b: FollowingBuilder
    type: str
    inputs: list[Value]
    tops: int
    training: bool
    """Whether the layer overrides the network's phase."""
    stored: Stored | None
    random: RandomWeights | None
    missing: str
    """The error if the layer needs weights and has none. Empty if zeros may stand in, since nothing will run."""
    blobs: list[Array] = field(default_factory=list)
    """The weights taken so far."""
    steps: list[tuple[str, str, Value]] = field(default_factory=list)
    """Layers that OpenCV lists before this one: the end of the name, the type and the output."""

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        """The first input's shape, when the network's inputs have their declared or guessed ones."""
        return self.b.type_of(self.x).shape

    @property
    def channels(self) -> int:
        return self.shape[self.axis(1)]

    def axis(self, axis: int) -> int:
        return normalize_axis(axis, len(self.shape))

    def blob(self, shape: Shape, centre: float = 0.0, reach: float = 0.1) -> Array:
        """The layer's next blob. A random one lies within `reach` of `centre`."""
        return self._next(shape, lambda random: random.around(shape, centre, reach))

    def filters(self, shape: Shape, fan_in: float) -> Array:
        """The next blob, of which `fan_in` elements take part in each output."""
        return self._next(shape, lambda random: random.filters(shape, self.x, fan_in))

    def bias(self, shape: Shape, wanted: bool) -> Array | None:
        left_out = self.stored and self.stored.bias_optional and len(self.stored.arrays) == len(self.blobs)
        return self.blob(shape) if wanted and not left_out else None

    def _next(self, shape: Shape, generate: Callable[[RandomWeights], Array]) -> Array:
        size = TensorType(np.dtype(np.float32), shape).size
        require(0 < size <= MAX_ELEMENTS, f"it would need weights of shape {shape}")
        index = len(self.blobs)
        if self.stored:
            arrays, where = self.stored.arrays, self.stored.where
            require(index < len(arrays), f"it has only {len(arrays)} of its blobs in {where}")
            fits = _essential(arrays[index].shape) == _essential(shape)
            require(fits, f"blob {index} must have shape {shape}, but has {arrays[index].shape} in {where}")
            array = arrays[index]
        elif self.random:
            array = generate(self.random)
        elif self.missing:
            raise Unsupported(self.missing)
        else:
            return np.broadcast_to(np.float32(0), shape)
        self.blobs.append(array)
        return array.reshape(shape)

    def check_all_taken(self) -> None:
        if self.stored and len(self.stored.arrays) > len(self.blobs):
            found = f"{len(self.stored.arrays)} in {self.stored.where}"
            raise Unsupported(f"its options call for {len(self.blobs)} blobs, but it has {found}")


def _essential(shape: Shape) -> Shape:
    """Old files give every blob four axes and OpenCV at least two, by adding ones at either end."""
    return tuple(int(n) + 1 for n in np.trim_zeros([n - 1 for n in shape]))
