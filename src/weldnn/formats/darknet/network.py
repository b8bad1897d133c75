"""A Darknet network as it is built: its graph, its weights, and its layers under OpenCV's names."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats.darknet.activations import ACTIVATIONS
from weldnn.formats.darknet.cfg import Section
from weldnn.formats.darknet.options import harmless
from weldnn.formats.darknet.weights import Request, Weights
from weldnn.formats.layer import Layer
from weldnn.graph.core import Graph, Value
from weldnn.graph.trace import ShapedBuilder
from weldnn.graph.types import FLOAT32, Array, Shape, require


class Network:
    def __init__(
        self, sections: Sequence[Section], weights: Weights, blobs: Mapping[str, Sequence[Array]], original: bool
    ) -> None:
        head, *self.sections = sections
        if head.kind not in ("net", "network"):
            raise head.error("the first section must be [net]")
        if not self.sections:
            raise head.error("no layers follow")
        with head.reading(harmless("net")):
            declared = 1, head.integer("channels", 3), head.integer("height", None), head.integer("width", None)
        self.b = ShapedBuilder()
        self.picture = self.b.input("data", ("batch", declared[1], "height", "width"), declared=declared)
        self.weights, self._assigned = weights, blobs
        self.original = original
        """Whether the weights are the original Darknet's, whose [batchnorm] has no bias."""
        self.layers: list[Layer] = []
        self.results: list[tuple[str, Value]] = []
        """For each section so far, its last layer's name and output."""
        self.unweighted: list[str] = []
        """The layers that got zeros for want of weights."""
        self.convolutions: dict[int, tuple[Array, Array, list[Array]]] = {}
        """By section: the kernel, the bias and the statistics, which a later section may share."""
        self._read: set[int] = set()

    @property
    def index(self) -> int:
        return len(self.results)

    @property
    def section(self) -> Section:
        return self.sections[self.index]

    def shape(self, value: Value) -> Shape:
        """At the size that the cfg declares."""
        return self.b.type_of(value).shape

    def previous(self) -> Value:
        self._read.add(self.index - 1)
        return self.results[-1][1] if self.results else self.picture

    def positions(self, key: str) -> list[int]:
        """Those of the layers that an option lists, counted from the start or back from this one."""
        indices = [n + self.index if n < 0 else n for n in self.section.integers(key)]
        if not all(0 <= n < self.index for n in indices):
            raise self.section.error(f"this is layer {self.index}, and it can only read earlier ones", key)
        return indices

    def earlier(self, key: str) -> list[Value]:
        self._read.update(indices := self.positions(key))
        return [self.results[n][1] for n in indices]

    def leave_out(self) -> None:
        """Keeps this section from being an output."""
        self._read.add(self.index)

    def planes(self, x: Value) -> Value:
        """The tensor as (batch, channels, height, width), which a dense layer's output is too for Darknet."""
        shape = self.shape(x)
        require(len(shape) != 3, "a layer cannot read the boxes of a [yolo] or [region] layer; add a [route] before it")
        return x if len(shape) == 4 else self.b.reshape(x, (-1, shape[1], 1, 1))

    def take(self, role: str, shape: Shape, x: Value) -> Array:
        into_shortcut = [s.kind for s in self.sections[self.index + 1 : self.index + 2]] == ["shortcut"]
        layer = f"layer {self.index} ([{self.section.kind}] at {self.section.origin})"
        return self.weights.take(Request(layer, role, shape, x, into_shortcut))

    @contextlib.contextmanager
    def layer(self, name: str, type: str, blobs: Sequence[Array] = (), stored: bool = True) -> Iterator[list[Array]]:
        """Starts a layer and gives its blobs, or those assigned in their place. `stored` ones are from the weights."""
        known = self.weights.present or not stored
        if name in self._assigned:
            blobs, known = self._replaced(name, blobs), True
        if blobs and not known:
            self.unweighted.append(name)
        self.layers.append(Layer(name, type, (name,), list(blobs) if known else []))
        with self.b.layer(name, origin=self.section.origin):
            yield list(blobs)

    def output(self, value: Value) -> Value:
        """Ends the layer that was started last."""
        return self.b.name(value, self.layers[-1].name)

    def activate(self, x: Value, default: str) -> Value:
        name = self.section.choice("activation", default, ACTIVATIONS)
        if name == "linear":
            return x
        type, function = ACTIVATIONS[name]
        with self.layer(f"{name}_{self.index + 1}", type):  # OpenCV numbers it after the next section.
            return self.output(function(x))

    def graph(self) -> Graph:
        """Its outputs are the layers that no other reads."""
        return self.b.build(dict(result for index, result in enumerate(self.results) if index not in self._read))

    def _replaced(self, name: str, blobs: Sequence[Array]) -> list[Array]:
        given = [np.asarray(blob, FLOAT32) for blob in self._assigned[name]]
        if [blob.squeeze().shape for blob in given] != [blob.squeeze().shape for blob in blobs]:
            raise ModelError(
                f"{self.section.origin}: layer '{name}' takes blobs of shapes {[blob.shape for blob in blobs]}, "
                f"not {[blob.shape for blob in given]}"
            )
        return [new.reshape(old.shape) for new, old in zip(given, blobs, strict=True)]
