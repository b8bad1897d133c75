"""A GraphDef, binary or text, as plain nodes."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import message, text_format

from weldnn.errors import ModelError
from weldnn.formats import is_text_graph
from weldnn.formats.schema import message_class
from weldnn.formats.source import Source
from weldnn.graph.builder import check_node_count
from weldnn.graph.trace import MAX_ELEMENTS
from weldnn.graph.types import MAX_RANK, Array, FreeShape, require

FREEZE = "freeze it with TensorFlow's convert_variables_to_constants_v2, or convert it to ONNX with tf2onnx"

_TYPES = (
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 QINT16 "
    "QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
_TYPE_NAMES = _TYPES.split()
_FLOATS = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
_FIELDS = {"float32": "float", "float64": "double", "float16": "half", "bool": "bool"}
_FIELDS |= {name: name for name in ("int64", "uint32", "uint64")}
_FIELDS |= dict.fromkeys(["int32", "int16", "int8", "uint16", "uint8"], "int")
"""For each type that is supported, the field that holds its values one by one."""

_KINDS = {"s": (2, "bytes"), "i": (3, "int64"), "f": (4, "float"), "b": (5, "bool"), "type": (6, "DataType")}
_KINDS |= {"shape": (7, "Shape"), "tensor": (8, "Tensor")}
_SCHEMA = {
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, "Dim*"), "unknown_rank": (3, "bool")},
    "Tensor": {
        "dtype": (1, "DataType"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "float*"),
        "double_val": (6, "double*"),
        "int_val": (7, "int32*"),
        "int64_val": (10, "int64*"),
        "bool_val": (11, "bool*"),
        "half_val": (13, "int32*"),
        "uint32_val": (16, "uint32*"),
        "uint64_val": (17, "uint64*"),
    },
    "List": {name: (number, f"{kind}*") for name, (number, kind) in _KINDS.items()},
    "Value": {"list": (1, "List"), **_KINDS},
    "Attribute": {"key": (1, "bytes"), "value": (2, "Value")},
    "Node": {"name": (1, "bytes"), "op": (2, "bytes"), "input": (3, "bytes*"), "attr": (5, "Attribute*")},
    "Versions": {"producer": (1, "int32")},
    "Graph": {"node": (1, "Node*"), "versions": (4, "Versions")},
}
_FIRST_WITH_SCALAR_INPUTS = 22
"""Before this producer, a placeholder's empty shape means an unknown one."""


@functools.cache
def graph_message() -> Any:
    types = [(number, f"DT_{name}") for number, name in enumerate(_TYPE_NAMES)]
    references = [(100 + number, f"{name}_REF") for number, name in types[1:]]
    return message_class(_SCHEMA, "Graph", {"DataType": types + references})


@dataclass
class NodeDef:
    name: str
    op: str
    inputs: list[tuple[str, int]]
    """Each a node's name, and which of its outputs."""
    awaited: list[str]
    stored: dict[str, Any]
    """The attributes, still as messages: a node that is not needed may hold anything."""
    file: str
    is_old: bool

    def get(self, name: str, default: Any = None) -> Any:
        """A type is NumPy's name for it, a list is a tuple, and a tensor is an array."""
        for field, value in self.stored[name].ListFields() if name in self.stored else ():
            if field.name != "list":
                return _plain(field.name, value)
            return tuple(_plain(kind.name, item) for kind, items in value.ListFields() for item in items)
        return default

    def is_type(self, name: str) -> bool:
        return self.stored[name].HasField("type") or bool(self.stored[name].list.type)

    @property
    def shape(self) -> FreeShape | None:
        shape = self.get("shape")
        require(shape is None or isinstance(shape, _Shape), "its attribute 'shape' is not a shape")
        return None if shape is None or (self.is_old and not shape) else tuple(shape)


class _Shape(tuple[int | None, ...]):
    pass


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _plain(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return _text(value)
        case "type":
            name = _TYPE_NAMES[value % 100]
            return _FLOATS.get(name, name.lower().removeprefix("q"))
        case "shape":
            require(len(value.dim) <= MAX_RANK, f"a shape has more than {MAX_RANK} axes")
            return None if value.unknown_rank else _Shape(None if dim.size < 0 else dim.size for dim in value.dim)
        case "tensor":
            return _array(value)
    return value


def element_type(name: Any) -> np.dtype:
    require(isinstance(name, str) and name in _FIELDS, f"type {name} is not supported")
    return np.dtype(name)


def _array(tensor: Any) -> Array:
    dtype, shape = element_type(_plain("type", tensor.dtype)), _plain("shape", tensor.tensor_shape)
    sound = shape is not None and None not in shape and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    require(sound, f"a tensor has the shape {shape}")
    size = math.prod(shape)
    if content := tensor.tensor_content:
        require(len(content) == size * dtype.itemsize, f"a tensor of shape {shape} holds {len(content)} bytes")
        return np.frombuffer(content, dtype).reshape(shape)
    listed = np.array(getattr(tensor, f"{_FIELDS[dtype.name]}_val")[:] or [0])
    values = listed.astype(np.uint16).view(dtype) if dtype == np.float16 else listed.astype(dtype)
    if len(values) == 1:  # The last value stands for all the rest.
        return np.broadcast_to(values[0], shape)
    require(len(values) <= size <= len(values) + (1 << 24), f"a tensor of shape {shape} holds {len(values)} values")
    return np.pad(values, (0, size - len(values)), "edge").reshape(shape)


def parse(source: Source) -> dict[str, NodeDef]:
    if source.data.startswith((b"\x08\x01\x12", b"saved_model_schema_version")):
        raise ModelError(f"{source.name}: this is a SavedModel, not a frozen graph; {FREEZE}")
    graph = graph_message()()
    try:
        if is_text_graph(source):
            text_format.Parse(source.data.decode("utf-8-sig", "replace"), graph, allow_unknown_field=True)
        else:
            graph.ParseFromString(source.data)
    except text_format.ParseError as error:
        raise ModelError(f"{source.name}:{error}".splitlines()[0][:400]) from None
    except (message.DecodeError, RecursionError, ValueError):
        raise ModelError(f"{source.name}: the file is cut short, damaged or not a TensorFlow graph") from None
    if not graph.node:
        raise ModelError(f"{source.name}: the file holds no nodes, so it is cut short or not a TensorFlow graph")
    check_node_count(len(graph.node), source.name)
    nodes, is_old = {}, graph.versions.producer < _FIRST_WITH_SCALAR_INPUTS
    for node in graph.node:
        if (name := _text(node.name)) in nodes:
            raise ModelError(f"{source.name}: two nodes are named {name!r}")
        reads = list(map(_text, node.input))
        inputs = [port_of(read) for read in reads if not read.startswith("^")]
        awaited = [read[1:] for read in reads if read.startswith("^")]
        stored = {_text(entry.key): entry.value for entry in node.attr}
        nodes[name] = NodeDef(name, _text(node.op), inputs, awaited, stored, source.name, is_old)
    return nodes


def port_of(read: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*):([0-9]{1,9})", read)
    return (found[1], int(found[2])) if found else (read, 0)
