"""A model as OpenCV shows it: numbered layers with blobs that a script may replace, and the graph that they make."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from weldnn import formats
from weldnn.dnn._arguments import as_array
from weldnn.dnn._errors import not_offered
from weldnn.errors import InputError, ModelError
from weldnn.formats.layer import Layer
from weldnn.formats.source import Source
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.custom import DEFINITIONS
from weldnn.graph.types import Array

INPUT_LAYER = "_input"
"""The name of layer 0, which stands for all the inputs."""


class Catalog:
    def __init__(self, format: str, definition: Source, weights: Source | str | None) -> None:
        self.format, self._definition, self._weights = format, definition, weights
        self._reader = formats.reader(format)
        self._assigned: dict[str, list[Array]] = {}
        self._graph: Graph | None = None
        self._definitions: dict[str, Any] | None = dict(DEFINITIONS)
        # A file's faults show when it is read. Weights may be missing until the first forward, so no graph is made.
        _ = self.graph if format == "onnx" else self.layers

    @property
    def graph(self) -> Graph:
        """A new one after blobs were assigned."""
        if self._graph is None:
            arguments = () if self.format == "onnx" else (self._weights, self._assigned)
            self._graph = self._reader.read(self._definition, *arguments)
        return self._graph

    @cached_property
    def outline(self) -> Graph:
        """A graph to read names and shapes from, even while weights are missing."""
        try:
            return self.graph
        except ModelError:
            return self._reader.read(self._definition, "random")

    @cached_property
    def layers(self) -> list[Layer]:
        """By id."""
        if self.format != "onnx":
            return [Layer(INPUT_LAYER, "", ()), *self._reader.layers(self._definition, self._weights)]
        inner = [layer for layer in self._reader.layers(self._definition) if layer.name not in self.graph.outputs]
        return [Layer(INPUT_LAYER, "", ()), *inner, *(Layer(name, "Identity", (name,)) for name in self.graph.outputs)]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {layer.name: id for id, layer in enumerate(self.layers)}

    @cached_property
    def unconnected(self) -> tuple[str, ...]:
        """The names of the layers that give the outputs, in OpenCV's order."""
        graph = self.outline
        if self.format == "onnx":
            return tuple(sorted(graph.outputs))
        if self.format == "darknet":
            return tuple(graph.outputs)
        last = {graph.tensors.get(key): layer.name for layer in self.layers for key in layer.outputs}
        return tuple(
            sorted({last[value] for value in graph.outputs.values() if value in last}, key=self.ids.__getitem__)
        )

    @property
    def last(self) -> str:
        """The name of the layer that a bare `forward()` gives."""
        return list(self.graph.outputs)[-1] if self.format == "onnx" else self.layers[-1].name

    def find(self, layer: Any) -> Layer:
        """By name or id."""
        if isinstance(layer, str):
            if layer not in self.ids:
                raise InputError(f"the network has no layer named {layer!r}{suggestion(layer, self.ids)}")
            return self.layers[self.ids[layer]]
        if not (isinstance(layer, int | np.integer) and 0 <= layer < len(self.layers)):
            raise InputError(f"the network has layers 0 to {len(self.layers) - 1}, and no layer {layer!r}")
        return self.layers[layer]

    def tensors(self, name: str) -> tuple[str, ...]:
        """The graph's names for what a script calls this: a layer, one of its outputs as in "layer.1", or a tensor."""
        if self.format == "onnx" and name in self.graph.outputs:
            return (name,)
        if name not in self.ids:
            if name in self.graph.outputs or name in self.graph.tensors:
                return (name,)
            stem, _, index = name.rpartition(".")
            if stem in self.ids and index.isdecimal() and int(index) < len(self.find(stem).outputs):
                return (self.find(stem).outputs[int(index)],)
        return self.find(name).outputs or tuple(self.graph.inputs)

    def settle(self) -> None:
        """OpenCV makes its layers at the first `forward`, so scripts may register one after they read the model."""
        if self._definitions not in (None, DEFINITIONS):
            self._graph = None
        self._definitions = None

    def stop_suppressing(self) -> None:
        """Makes Darknet's detection layers give their boxes without OpenCV's suppression inside the layer."""
        for layer in self.layers:
            if layer.type == "Region":
                layer.outputs = (layer.name,)

    def assign(self, layer: Layer, blobs: Sequence[Any]) -> None:
        if self.format == "onnx":
            raise not_offered("assigning the blobs of an ONNX model")
        if not isinstance(blobs, list | tuple):
            raise InputError(f"blobs must be a list of arrays, not {type(blobs).__name__}")
        layer.blobs = self._assigned[layer.name] = [as_array(blob, "a blob").astype(np.float32) for blob in blobs]
        self._graph = None
