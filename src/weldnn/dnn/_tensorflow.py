"""TensorFlow and TensorFlow Lite models as OpenCV shows them: with channels first, and under its names for layers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from weldnn.dnn._catalog import INPUT_LAYER, Catalog
from weldnn.dnn._errors import not_offered
from weldnn.formats.layer import Layer
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.layout import to_first, to_last
from weldnn.graph.ops.ssd import DetectionOutput
from weldnn.graph.types import TensorSpec

_TYPES = {
    "Convolution": "Conv2D Conv3D DepthwiseConv2dNative AtrousConv FusedPadConv2D FusedResizeAndPadConv2D",
    "Deconvolution": "Conv2DBackpropInput Conv3DBackpropInputV2",
    "Pooling": "MaxPool MaxPool3D AvgPool AvgPool3D MaxPoolingWithArgmax2D",
    "MaxUnpool": "MaxUnpooling2D MaxPoolGrad",
    "Resize": "ResizeBilinear ResizeNearestNeighbor ResizeBicubic",
    "InnerProduct": "MatMul",
    "Gemm": "FullyConnected",
    "BatchNorm": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    "NaryEltwise": "Add AddV2 AddN Sub Mul Div RealDiv Maximum Minimum",
    "Concat": "ConcatV2",
    "Padding": "Pad PadV2 MirrorPad",
    "Reduce": "Mean Sum Max",
    "Permute": "Transpose",
    "Flatten": "Squeeze",
    "Slice": "Split StridedSlice",
    "ReLU": "Relu LeakyRelu",
    "ReLU6": "Relu6 ClipByValue",
    "PReLU": "Prelu",
    "TanH": "Tanh",
    "DetectionOutput": "DetectionRows",
}
_OPENCV_TYPES = {own: kind for kind, names in _TYPES.items() for own in names.split()}
_WINDOWS = {own for own, kind in _OPENCV_TYPES.items() if kind in list(_TYPES)[:5]} | {"CropAndResize"}
_BIASED = "Convolution", "InnerProduct"
_ACTIVATIONS = {"max": "ReLU", "min": "ReLU6", "tanh": "TanH"}
_ACTIVATED = "/activ"
"""OpenCV's ending for the activation within a TensorFlow Lite operator."""


def _type(node: Node) -> str:
    """TensorFlow's name for an operator, or that of a user's layer. The other steps of a layer have none."""
    if isinstance(node.op, DetectionOutput):
        return "DetectionOutput"
    return getattr(node.op, "op_type", getattr(node.op, "type", ""))


def _is_first(node: Node) -> bool | None:
    """Whether the node itself shows that its result has its channels first, or last."""
    if _type(node) == "Transpose" and (order := node.inputs[1].constant) and order.type.size in (4, 5):
        rank = order.type.size
        return {to_first(rank): True, to_last(rank): False}.get(tuple(order.array.ravel().tolist()))
    stated = dict(getattr(node.op, "attributes", ())).get("data_format", "") if _type(node) != "BiasAdd" else ""
    if stated.startswith("NC") or _type(node).startswith("Detection"):
        return True
    return False if _type(node) in _WINDOWS else None


def _as_they_are(graph: Graph) -> set[Value]:
    """The tensors that need no moving: the model has their channels first, or they are no pictures."""
    wanted: dict[Value, bool] = {}  # An input has its channels where its first window takes them.
    for node in reversed(graph.nodes):
        is_first = _is_first(node)
        if is_first is not None and _type(node) == "Transpose":
            is_first = not is_first
        is_first = wanted.get(node.outputs[0]) if is_first is None else is_first
        if is_first is not None and not _type(node).startswith("Detection"):
            wanted.update(dict.fromkeys(node.inputs, is_first))
    found = {value for value in graph.inputs.values() if wanted.get(value)}
    for node in graph.nodes:
        is_first = _is_first(node)
        if is_first or (is_first is None and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def _operator(op_type: str, **attributes: Any) -> Any:
    from weldnn.formats.tensorflow.table import Operator

    return Operator(op_type, tuple(attributes.items()), 1)


def _with_rows(graph: Graph) -> Graph:
    """TFLite_Detection_PostProcess gives one DetectionOutput in place of its four lists."""
    for node in graph.nodes:
        if _type(node) == "TFLite_Detection_PostProcess":
            own, name, rows = dict(node.op.attributes), node.names[0], Value(None, node.names[0])  # type: ignore[attr-defined]
            settings = {"most": own["max_detections"], "scales": tuple(own[f"{side}_scale"] for side in "xywh")}
            settings |= {"threshold": own["nms_score_threshold"], "overlap": own["nms_iou_threshold"]}
            detect = Node(_operator("DetectionRows", **settings), node.inputs, (rows,), node.names, node.origin)
            others = {key: y for key, y in graph.outputs.items() if not (y.node and y.node.names == node.names)}
            tensors = graph.tensors | {name: rows}
            graph = replace(
                graph, nodes=[*graph.nodes, detect], outputs=others | {name: rows}, tensors=tensors
            ).pruned()
    return graph


def _as_blob(spec: TensorSpec) -> TensorSpec:
    if spec.shape is None or len(spec.shape) not in (4, 5):
        return spec
    order = to_first(len(spec.shape))
    declared = spec.declared and tuple(spec.declared[axis] for axis in order)
    return TensorSpec(spec.name, spec.dtype, tuple(spec.shape[axis] for axis in order), declared)


def _with_blobs(graph: Graph) -> Graph:
    """The graph whose inputs and named tensors are blobs. Moving their channels is only a view."""
    plain, specs, inputs, before = _as_they_are(graph), dict(graph.specs), dict(graph.inputs), []
    for name, value in graph.inputs.items():
        if value not in plain:
            specs[name], inputs[name] = _as_blob(specs[name]), Value(None, name)
            before.append(Node(_operator("FromBlob"), (inputs[name],), (value,), (INPUT_LAYER,)))
    named = graph.tensors | graph.outputs
    blobs = {value: Value(None, value.name) for value in named.values() if value not in plain and not value.constant}
    after = [Node(_operator("ToBlob"), (x,), (y,), x.node.names if x.node else (x.name,)) for x, y in blobs.items()]
    outputs, tensors = ({key: blobs.get(x, x) for key, x in one.items()} for one in (graph.outputs, named))
    return Graph(specs, inputs, [*before, *graph.nodes, *after], outputs, tensors, {}, graph.metadata)


class TensorFlowCatalog(Catalog):
    @property
    def graph(self) -> Graph:
        if self._graph is None:
            if self.format == "tflite":
                self._own = _with_rows(self._reader.read(self._definition))
            else:
                self._own = self._reader.read(self._definition, self._weights, assume_inference=True)
            self._graph = _with_blobs(self._own)
        return self._graph

    @cached_property
    def layers(self) -> list[Layer]:
        """One for each operator that depends on an input, but for identities and for a product's bias."""
        _ = self.graph
        graph, layers = self._own.pruned(), dict[str, Layer]()
        users, homes, sources = graph.users(), dict.fromkeys(graph.inputs.values(), ""), defaultdict[str, set[str]](set)
        for node in graph.nodes:
            if not (read := {homes[value] for value in node.inputs if value in homes}):
                continue
            name, kind = node.names[0], _OPENCV_TYPES.get(_type(node), _type(node))
            before = layers.get(homes.get(node.inputs[0], ""))
            if before and kind == "BiasAdd" and before.type in _BIASED and len(users[node.inputs[0]]) == 1:
                name = before.name
            owners = [layers.setdefault(name, Layer(name, "", ()))]
            owners[0].type = kind if owners[0].type in ("", "SwapPairs") else owners[0].type
            activation = _ACTIVATIONS.get(str(node.op)) if owners[0].type else None
            if activation or name + _ACTIVATED in layers:
                owners.append(layers.setdefault(name := name + _ACTIVATED, Layer(name, "", ())))
                owners[1].type = activation or owners[1].type
            for layer in owners:
                layer.outputs = tuple(y.name for y in node.outputs if y.name) or layer.outputs
            sources[name] |= read - {name, ""}
            homes.update(dict.fromkeys(node.outputs, name))
        self._ends = {homes.get(value) for value in graph.outputs.values()}
        order = list(layers) if self.format == "tflite" else _depth_first(sources)
        return [Layer(INPUT_LAYER, "", ()), *(replace(layers[n], type=layers[n].type or "Identity") for n in order)]

    @cached_property
    def unconnected(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers if layer.name in self._ends)

    def assign(self, layer: Layer, blobs: Sequence[Any]) -> None:
        raise not_offered("assigning the blobs of a TensorFlow model")


def _depth_first(sources: dict[str, set[str]]) -> list[str]:
    """OpenCV's order for a graph's layers: of those that are ready, the last comes first."""
    readers, awaited = defaultdict(list), {name: len(own) for name, own in sources.items()}
    for name, own in sources.items():
        for source in own:
            readers[source].append(name)
    order, ready = [], [name for name, count in awaited.items() if not count]
    while ready:
        order.append(ready.pop())
        for name in readers[order[-1]]:
            awaited[name] -= 1
            ready += [name] * (not awaited[name])
    return order
