"""A model's layers as OpenCV lists them, which `weldnn.dnn` shows to scripts."""

from dataclasses import dataclass, field

from weldnn.graph.types import Array


@dataclass
class Layer:
    name: str
    type: str
    """OpenCV's name for the kind of layer, such as "Convolution" or "Region"."""
    outputs: tuple[str, ...]
    """The keys in `Graph.tensors` of this layer's own outputs, before any later layer works on them in place."""
    blobs: list[Array] = field(default_factory=list)
    """Its weights, in OpenCV's order and shapes."""
