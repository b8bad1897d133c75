"""A whole model: its inputs, outputs, names and metadata."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from weldnn.errors import ModelError
from weldnn.formats.layer import Layer
from weldnn.formats.onnx import ops  # noqa: F401 (importing them fills the table)
from weldnn.formats.onnx.nodes import Reader, Scope, needed_for, node_name, standard_opset
from weldnn.formats.onnx.protos import messages, parse, text
from weldnn.formats.onnx.tensors import TYPE_CODES, Tensors, tensor_spec
from weldnn.formats.source import Source
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.types import Unsupported

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_OPENCV_TYPES = {
    "Conv": "Convolution",
    "ConvTranspose": "Deconvolution",
    "BatchNormalization": "BatchNorm",
    "Transpose": "Permute",
    "Tanh": "TanH",
    **dict.fromkeys(["Relu", "LeakyRelu"], "ReLU"),
    **dict.fromkeys(["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"], "Pooling"),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Sum", "Max", "Min"], "NaryEltwise"),
}


def read(model: Source | ModelProto, outputs: Sequence[str] | None = None) -> Graph:
    """The model's free graph. One `ModelError` lists everything in it that is not supported.

    Such a model may still give `outputs`, the names of tensors, and is then cut down to what those need.
    """
    proto, tensors = _open(model)
    try:
        return _read(proto, proto.graph, tensors)
    except ModelError:
        if not outputs:
            raise
    return _read(proto, _part(proto.graph, outputs), tensors)


def _part(graph: GraphProto, outputs: Sequence[str]) -> GraphProto:
    weights = {tensor.name for tensor in graph.initializer}
    known = {*weights, *(info.name for info in graph.input), *(name for node in graph.node for name in node.output)}
    for name in outputs:
        if name not in known:
            raise ModelError(f"the model has no tensor named {name!r}{suggestion(name, map(text, known))}")
    (nodes, needed), stated = needed_for(graph.node, outputs), {info.name: info for info in graph.output}
    # As in any other model, an input stays though nothing reads it, if its type is supported.
    needed |= {x.name for x in graph.input if x.type.tensor_type.elem_type in TYPE_CODES.values()} - weights
    return type(graph)(
        node=nodes,
        input=[info for info in graph.input if info.name in needed],
        output=[stated.get(name) or messages().ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        sparse_initializer=[sparse for sparse in graph.sparse_initializer if sparse.values.name in needed],
    )


def _read(proto: ModelProto, graph: GraphProto, tensors: Tensors) -> Graph:
    opset = standard_opset(proto.opset_import) if proto.opset_import else 1
    reader, scope, output_specs = Reader(tensors, proto.functions), Scope(opset), {}
    weights = {tensor.name for tensor in graph.initializer}  # Older exporters list these as inputs too.
    for info in graph.input:
        if info.name not in weights:
            try:
                scope.values[info.name] = reader.stated_input(tensor_spec(info))
            except Unsupported as reason:
                scope.values[info.name] = reader.refuse(f"input '{info.name}'", reason)
    outputs = dict(zip((text(info.name) for info in graph.output), reader.read_graph(graph, scope), strict=True))
    for info in graph.output:
        if info.type.tensor_type.elem_type or info.type.WhichOneof("value") not in (None, "tensor_type"):
            try:
                output_specs[text(info.name)] = tensor_spec(info)
            except Unsupported as reason:
                reader.refuse(f"output '{info.name}'", reason)
    if reader.problems:
        raise ModelError("\n".join(reader.problems))
    for name, value in scope.values.items():
        reader.name(value, text(name))
    for name, spec in output_specs.items():
        outputs[name] = reader.cast_port(outputs[name], spec, spec.dtype)
    metadata = {text(entry.key): text(entry.value) for entry in proto.metadata_props}
    return replace(reader.build(outputs, metadata), output_specs=output_specs)


def layers(model: Source | ModelProto) -> list[Layer]:
    """One layer for each node, with the initializers that it reads as its blobs."""
    proto, tensors = _open(model)
    weights, found = {tensor.name: tensor for tensor in proto.graph.initializer}, []
    for node in proto.graph.node:
        try:
            blobs = [tensors.array(weights[name]) for name in node.input if name in weights]
        except Unsupported as reason:
            raise ModelError(f"{tensors.name}: node '{node_name(node)}' ({node.op_type}): {reason}") from None
        kind = _OPENCV_TYPES.get(node.op_type, node.op_type)
        found.append(Layer(node_name(node), kind, tuple(text(name) for name in node.output if name), blobs))
    return found


def _open(model: Source | ModelProto) -> tuple[ModelProto, Tensors]:
    if isinstance(model, Source):
        proto, tensors = parse(model), Tensors(model.name, model.path)
    else:
        proto, tensors = model, Tensors("<ModelProto>")
    if not proto.graph.output:
        raise ModelError(f"{tensors.name}: this is not a whole ONNX model: it has no graph with outputs")
    if not proto.opset_import and proto.ir_version not in (1, 2):  # Those came before opsets, and mean the first.
        raise ModelError(f"{tensors.name}: the model does not state its opset; the file may be cut short")
    return proto, tensors
