"""Which products would gain from 8 bits, and which tensors they read."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.quantize import Dequantize
from weldnn.graph.types import FLOAT16, FLOAT32, Array
from weldnn.passes.calibrated import keeps_channels, keys_of, moved
from weldnn.passes.rewrite import function_of, operands, producer

_FEWEST_CHANNELS = 5
_FEWEST_FROM_INPUT = 16
"""A first layer may fold neighbouring pixels into channels, and is then still bound by reading the picture."""
_FEWEST_ROWS, _FEWEST_WEIGHTS = 8, 1 << 22
"""A product with fewer of both, for each picture, takes the time of its launch."""
DEPTHWISE = "depthwise, so its weights stay in floats"


@dataclass(eq=False)
class Layer:
    """A product with constant weights that could read an 8-bit tensor."""

    key: str
    node: Node
    sources: dict[Value, str]
    """Where the elements of its input were computed, and those tensors' keys."""
    sees_channels: bool
    """Whether it is a convolution whose channels are whole channels of the sources."""
    partner: str = ""
    """The key of a convolution that it is added to, as a block's last is to the projection. They share a launch."""

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def axis(self) -> int:
        """That of the input's channels."""
        return self.x.rank - 1 if isinstance(self.node.op, MatMul) else 1

    @property
    def is_depthwise(self) -> bool:
        return _is_depthwise(self.node)

    def arranged(self, w: Array) -> Array:
        """An array like its weights, as (groups, filters, channels, taps)."""
        groups, w = getattr(self.node.op, "groups", 1), w if isinstance(self.node.op, Conv) else w.swapaxes(0, 1)
        return w.reshape(groups, len(w) // groups, w.shape[1], -1)

    @functools.cached_property
    def weights(self) -> tuple[Array, Array]:
        """The sum of the taps' squares, and their largest magnitude, as (groups, filters, channels)."""
        constant = self.node.inputs[1].constant
        assert constant
        w = self.arranged(np.abs(constant.array, dtype=FLOAT32))
        return np.square(w).sum(3), w.max(3)

    @property
    def pads(self) -> bool:
        if isinstance(op := self.node.op, Conv):
            return any(map(any, op.window.pads)) and not self.is_depthwise
        return isinstance(op, ConvTranspose)


@dataclass(eq=False)
class Survey:
    graph: Graph
    keys: dict[Value, str]
    layers: list[Layer] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why products are not among the layers, or keep their float weights."""


def survey(graph: Graph, keep_fp32: frozenset[str]) -> Survey:
    """Of a simplified graph."""
    found = Survey(graph, keys_of(graph))
    batch = max(next((value.shape[0] for value in graph.inputs.values() if value.rank > 1), 1), 1)
    deep: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, PRODUCTS):
            key, (sources, whole) = found.keys[node.outputs[0]], _sources(node.inputs[0])
            reason = _obstacle(node, sources, batch, deep.isdisjoint(sources))
            if any(not keep_fp32.isdisjoint(x.node.names) for x in (node.outputs[0], *sources) if x.node):
                reason = "it reads a tensor that is kept in fp32"
            if reason:
                found.reasons[key] = reason
            if reason in ("", DEPTHWISE):
                named = {source: found.keys[source] for source in sources}
                found.layers.append(Layer(key, node, named, whole and isinstance(node.op, Conv)))
        if isinstance(node.op, PRODUCTS) or not deep.isdisjoint(node.inputs):
            deep.update(node.outputs)
    sums = (map(_unbiased, node.inputs) for node in graph.nodes if function_of(node.op) == "add")
    pairs = [(x, y) for x, y in sums if producer(x, Conv) and producer(y, Conv) and x.shape == y.shape]
    partners = {found.keys[x]: found.keys[y] for pair in pairs for x, y in (pair, pair[::-1])}
    for layer in found.layers:
        layer.partner = partners.get(layer.key, "")
    return found


def _unbiased(x: Value) -> Value:
    terms = operands(x, "add")
    return terms[0] if terms and terms[1].constant else x


def _sources(x: Value) -> tuple[list[Value], bool]:
    """Where a tensor's elements were computed, and whether its channels are whole channels of those."""
    found, pending, whole = dict[Value, bool](), [x], True
    while pending:
        if (value := pending.pop()) not in found:
            pending += (parts := moved(value.node))
            found[value] = not parts
            whole &= not (parts and value.node) or keeps_channels(value.node)
    return [value for value, is_computed in found.items() if is_computed], whole


def _is_depthwise(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.groups > 1 and node.inputs[1].shape[1] == 1


def _obstacle(node: Node, sources: list[Value], batch: int, is_first: bool) -> str:
    op, (x, w, *_) = node.op, node.inputs
    if isinstance(op, ConvTranspose) and op.groups > 1:
        return "a transposed convolution in groups gains no time"
    if not isinstance(op, Conv | ConvTranspose | MatMul):
        return "attention and recurrent layers gain no time"
    if x.dtype not in (FLOAT32, FLOAT16):
        return f"it multiplies {x.dtype}"
    if not w.constant or x.constant or (isinstance(op, MatMul) and w.rank > 2):
        return "it has no constant weights"
    if any(not source.rank or (source.node and source is not source.node.outputs[0]) for source in sources):
        return "its input is made of a scalar, or of a layer's second result"
    if w.constant.dequantized and all(source.node and source.node.op == Dequantize() for source in sources):
        return "the file has quantised it already"
    if not math.isfinite(w.constant.peak):
        return "its weights are not finite"
    if _is_depthwise(node):
        return DEPTHWISE
    channels, filters = (x.shape[1], w.shape[0]) if isinstance(op, Conv) else w.shape[:2]
    if channels < (_FEWEST_FROM_INPUT if is_first else _FEWEST_CHANNELS):
        return f"it gains no time on {channels} channels"
    if node.outputs[0].type.size < _FEWEST_ROWS * batch * filters and w.type.size < _FEWEST_WEIGHTS:
        return "it is too small to gain time"
    return ""
