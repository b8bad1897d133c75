"""A whole graph: which nodes count, their order, its inputs and outputs, and what OpenCV's .pbtxt changes."""

import graphlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats import custom, is_text_graph
from weldnn.formats.source import Source
from weldnn.formats.tensorflow import ops  # noqa: F401 (importing them fills the table)
from weldnn.formats.tensorflow.protos import FREEZE, NodeDef, element_type, parse, port_of
from weldnn.formats.tensorflow.table import CONVERTERS, MOST_OUTPUTS, Operator, OperatorBuilder
from weldnn.graph.core import Graph, Node, Value, suggestion
from weldnn.graph.types import FLOAT32, Unsupported, require

PASSING = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape"}
PASSING |= {"PlaceholderWithDefault", "Dropout", "Print"}
"""These give their inputs."""
_WITHOUT_RESULT = {"NoOp", "Assert", "PrintV2", "SaveV2", "ScalarSummary", "HistogramSummary", "MergeSummary"}
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "PartitionedCall", "StatefulPartitionedCall"}
_CONTROL_FLOW = {"Enter", "Exit", "LoopCond", "NextIteration"}
_CONTROL_FLOW |= {prefix + name for name in ("If", "While", "Case") for prefix in ("", "Stateless")}
_CONVERT = (
    "control flow is not supported; convert the model to ONNX with tf2onnx, "
    "or give a detector's .pbtxt from OpenCV's tf_text_graph scripts too"
)
_CONVOLUTIONS = "Conv2D", "DepthwiseConv2dNative"
_COUNTS = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num", "ShapeN": "N"}
"""The attribute that says how many outputs there are."""
_PORTS = {"BlockLSTM": (1, 6), "Shape": (0,), "NonMaxSuppressionV2": (0,), "NonMaxSuppressionV3": (0,)}
"""The outputs of an operator that does not have just its converter's."""
_HINTS = {"N", "use_cudnn_on_gpu", "validate_indices", "incompatible_shape_error", "bad_indices_policy"}
_HINTS |= {"grad_a", "grad_b", "grad_x", "grad_y", "loc_pred_transposed", *_COUNTS.values()}
"""Attributes that change no result, or that the reader itself takes."""


def read(
    model: Source, other: Source | None = None, outputs: Sequence[str] | None = None, assume_inference: bool = False
) -> Graph:
    """The free graph of a GraphDef, or of a binary one and OpenCV's text graph for it, in either order.

    With `outputs`, it is only what those need. With `assume_inference`, a boolean placeholder is False, as in OpenCV.
    """
    weights, text = sorted((model, other), key=is_text_graph) if other else (None, model)
    stored, listed = parse(weights) if weights else {}, parse(text)
    if weights and not is_text_graph(text):
        raise ModelError(f"{text.name}: this is not a text graph, as the .pbtxt that goes with {weights.name} must be")
    # OpenCV's scripts strip the constants of their values.
    own = {name: node for name, node in listed.items() if node.op != "Const" or name not in stored}
    nodes, ends = stored | own, [port_of(name)[0] for name in outputs or ()] or _ends(own)
    for name in ends:
        if name not in nodes:
            raise ModelError(f"the model has no tensor named {name!r}{suggestion(name, nodes)}")
    return _Reader(text.name, nodes, bool(weights), assume_inference).read(ends)


def _ends(nodes: dict[str, NodeDef]) -> list[str]:
    """The nodes that have a result which nothing reads."""
    used = {name for node in nodes.values() for name in (*node.awaited, *(name for name, _ in node.inputs))}
    # `tf.custom_gradient`, which swish has, leaves a stray Identity beside its IdentityN.
    marked = {node.inputs[0] for node in nodes.values() if _has_own_gradient(node)}
    used |= {name for name, node in nodes.items() if node.op == "Identity" and not marked.isdisjoint(node.inputs)}
    inert = _WITHOUT_RESULT | {"Const", "Placeholder"}
    return [name for name, node in nodes.items() if name not in used and node.op not in inert]


def _has_own_gradient(node: NodeDef) -> bool:
    return node.op == "IdentityN" and bool(node.inputs) and "_gradient_op_type" in node.stored


class _Reader(OperatorBuilder):
    def __init__(self, file: str, nodes: dict[str, NodeDef], has_text: bool, assume_inference: bool) -> None:
        super().__init__()
        self._file, self._nodes, self._has_text, self._assume_inference = file, nodes, has_text, assume_inference
        self._results: dict[str, dict[int, Value | None]] = {}
        """Each node's outputs. One is None on the branch of a Switch that is not taken."""
        self._has_dilated = False
        self._refused: dict[str, Value] = {}
        self._fed: set[str] = set()
        """The nodes that depend on an input."""

    def read(self, ends: list[str]) -> Graph:
        needed = self._in_order(ends)
        for node in self._nodes.values():  # The inputs keep the file's order.
            if node.op == "Placeholder" and node.name in needed:
                self._take(node)
        for name in needed:
            if name not in self._results:
                self._take(self._nodes[name])
        outputs = {
            f"{name}:{port}" if port else name: value
            for name in filter(self._fed.__contains__, ends)
            for port, value in self._results[name].items()
            if value
        }
        if not outputs and not self._refused:
            raise ModelError(f"{self._file}: nothing in it is computed from a Placeholder; it may be cut short")
        return self.finish(outputs)

    def _where(self, node: NodeDef) -> str:
        return f"{node.file}: node {node.name!r} ({node.op if node.op.isprintable() else ascii(node.op)})"

    def _in_order(self, ends: Iterable[str]) -> dict[str, None]:
        """The nodes that these need, each after its inputs, and otherwise in the file's order."""
        sources, waiting = dict[str, list[str]](), list(ends)
        while waiting:
            if (node := self._nodes[waiting.pop()]).name in sources:
                continue
            if node.op in _CONTROL_FLOW | _VARIABLES and not custom.has(node.op):
                reason = _CONVERT if node.op in _CONTROL_FLOW else f"the graph is not frozen; {FREEZE}"
                raise ModelError(f"{self._where(node)}: {reason}")
            sources[node.name] = [name for name, _ in node.inputs]
            for name in sources[node.name]:
                if name not in self._nodes:
                    hint = "is the file cut short, or meant for another .pb?"
                    raise ModelError(f"{self._where(node)}: there is no node {name!r}; {hint}")
            waiting += sources[node.name]
        try:
            graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as error:
            raise ModelError(f"{self._where(self._nodes[error.args[1][0]])}: it depends on itself") from None
        order: dict[str, None] = {}
        waiting = [name for name in reversed(self._nodes) if name in sources]
        while waiting:
            if missing := [name for name in sources[waiting[-1]] if name not in order]:
                waiting += reversed(missing)
            else:
                order[waiting.pop()] = None
        return order

    def _take(self, node: NodeDef) -> None:
        if not self._fed.isdisjoint(name for name, _ in node.inputs):
            self._fed.add(node.name)
        try:
            with self.layer(node.name, origin=node.file):
                results = self._convert(node, [self._result(*port) for port in node.inputs])
        except Unsupported as reason:
            results = {0: self._refused.setdefault(node.name, self.refuse(self._where(node), reason))}
        self._results[node.name] = results
        for port, value in results.items():
            for name in [f"{node.name}:{port}"] if port else [node.name, f"{node.name}:0"]:
                if value:
                    self.name(value, name)

    def _result(self, name: str, port: int) -> Value | None:
        results = self._results[name]
        if port in results or not any(results.values()):
            return results.get(port)
        require(name in self._refused, f"output {port} of {name!r} is not computed")
        return self._refused[name]

    def _convert(self, node: NodeDef, inputs: list[Value | None]) -> dict[int, Value | None]:
        given = list(filter(None, inputs))
        if node.op == "Merge":
            self._require_known(node, len(given) <= 1)
            return {0: given[0] if given else None}
        if len(given) < len(inputs):
            return {}
        if custom.has(node.op):
            ports = [port for other in self._nodes.values() for name, port in other.inputs if name == node.name]
            require(max(ports, default=0) < MOST_OUTPUTS, f"it has more than {MOST_OUTPUTS} outputs")
            attributes = {key: node.get(key) for key in node.stored if not key.startswith("_")}
            channels_last = not str(attributes.get("data_format")).startswith("NC")
            count = max(ports, default=0) + 1
            return dict(enumerate(custom.add(self, node.op, given, attributes, count, channels_last)))
        if node.op == "Placeholder":
            return {0: self._placeholder(node)}
        if node.op == "Const":
            require(isinstance(array := node.get("value"), np.ndarray), "it has no value")
            return {0: self.constant(array, array.dtype)}
        if node.op in PASSING:
            require(given, "its input is missing")
            return dict(enumerate(given if node.op == "IdentityN" else given[:1]))
        if node.op == "Switch":
            choice = given[1].constant if len(given) == 2 else None
            self._require_known(node, choice and choice.type.size == 1)
            return {0: None, 1: None, int(bool(choice and choice.array.item())): given[0]}
        return self._operator(node, given)

    def _require_known(self, node: NodeDef, is_known: object) -> None:
        """A branch that a constant chooses, such as Keras's for inference, is all the control flow that is taken."""
        if not is_known:
            raise ModelError(f"{self._where(node)}: {_CONVERT}")

    def _placeholder(self, node: NodeDef) -> Value:
        dtype = element_type(node.get("dtype", "float32"))
        if dtype.kind == "b" and self._assume_inference and not node.shape:
            return self.constant(False)
        self._fed.add(node.name)
        shape = node.shape
        if self._has_text:  # It leaves out the cast and the resizing of a picture, and OpenCV ignores its size.
            shape = (None, None, None, shape[3]) if shape and len(shape) == 4 and shape[3] in (1, 3) else shape
            dtype = FLOAT32 if dtype == np.uint8 else dtype
        return self.input(node.name, shape, dtype)

    def _operator(self, node: NodeDef, inputs: list[Value]) -> dict[int, Value | None]:
        require(node.op in CONVERTERS, "this operator is not supported")
        converter, attributes = CONVERTERS[node.op], dict[str, Any]()
        for key in node.stored:
            if key in converter.attributes or not (key in _HINTS or key.startswith("_") or node.is_type(key)):
                value = node.get(key)
                is_few = isinstance(value, np.ndarray) and value.size <= MOST_OUTPUTS
                attributes[key] = tuple(value.ravel().tolist()) if is_few else value
        if self._has_text:
            self._as_opencv(node, inputs, attributes)
        if dilated := self._dilated(node, inputs, attributes):
            return {0: dilated}
        count = node.get(_COUNTS[node.op]) if node.op in _COUNTS else int(converter.outputs)
        require(isinstance(count, int) and 0 < count <= MOST_OUTPUTS, f"it cannot have {count} outputs")
        ports = _PORTS.get(node.op, range(count))
        return dict(zip(ports, self.operator(node.op, inputs, attributes, len(ports)), strict=True))

    def _as_opencv(self, node: NodeDef, inputs: list[Value], attributes: dict[str, Any]) -> None:
        if node.op.startswith("FusedBatchNorm"):
            attributes.setdefault("is_training", False)
        if node.op == "Mul":
            attributes.pop("axis", None)  # It is always the last.
        is_bias = node.op in ("BiasAdd", "Add", "AddV2") and len(inputs) == 2
        product = self._nodes[node.inputs[0][0]] if is_bias else node
        if product.op in ("Conv2D", "MatMul") and product.get("loc_pred_transposed") is True and len(inputs) == 2:
            (inputs[1],) = self.operator("SwapPairs", inputs[1:])

    def _dilated(self, node: NodeDef, inputs: list[Value], attributes: dict[str, Any]) -> Value | None:
        """TensorFlow 1 spells a dilated convolution with SpaceToBatchND before it and BatchToSpaceND after.

        OpenCV folds the first into the convolution and passes over the second, so a text graph may lack the crops.
        """
        if self._has_text and node.op == "BatchToSpaceND" and inputs and self._has_dilated:
            return inputs[0]
        names, op_type, ends = self._names, node.op, list[Value]()
        if not self._has_text:
            if op_type != "BatchToSpaceND" or len(inputs) != 3 or not (conv := _made_by(inputs[0], *_CONVOLUTIONS)):
                return None
            names, op_type, attributes = (*conv[1].names, *names), conv[0].op_type, dict(conv[0].attributes)
            inputs, ends = list(conv[1].inputs), inputs[1:]
        if op_type not in _CONVOLUTIONS or len(inputs) != 2 or not (spread := _made_by(inputs[0], "SpaceToBatchND")):
            return None
        x, rates, pads = spread[1].inputs
        plain = {"padding": "VALID", "data_format": "NHWC", "dilations": (1,) * 4, "explicit_paddings": ()}
        plain |= {"strides": (1,) * 4} if ends else {}
        blocks = {value.constant.key if value.constant else value for value in (rates, *ends[:1])}
        if len(blocks) > 1 or any(attributes.get(key, usual) != usual for key, usual in plain.items()):
            return None
        self._has_dilated, settings = True, {"depthwise": op_type != "Conv2D", "strides": attributes.get("strides", ())}
        with self.layer(*names, origin=self._origin):
            return self.operator("AtrousConv", [x, inputs[1], rates, pads, *ends[1:]], settings)[0]


def _made_by(value: Value, *op_types: str) -> tuple[Operator, Node] | None:
    node = value.node
    return (node.op, node) if node and isinstance(node.op, Operator) and node.op.op_type in op_types else None
