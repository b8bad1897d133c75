"""ONNX's protobuf messages."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.graph.types import Unsupported

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto

_KINDS = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
_KINDS |= {name: name.upper() for name in ("floats", "ints", "strings")}


@functools.cache
def messages() -> ModuleType:
    """The generated module of the `onnx` package, loaded alone.

    The package's `__init__` takes 0.9 s, nearly all of it in ml_dtypes, and most models need nothing else from it.
    """
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    path = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path) if path and path.is_file() else None
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse(source: Source) -> ModelProto:
    try:
        return messages().ModelProto.FromString(source.data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"{source.name}: its subgraphs are nested too deeply, or it is damaged") from None
        raise ModelError(f"{source.name}: this is not an ONNX model, or it is cut short or damaged") from None


def text(field: str | bytes) -> str:
    """A string field. Protobuf gives bytes for one that is not UTF-8, as tools that use a local encoding write them."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def attribute_value(attribute: AttributeProto) -> Any:
    """A number, a string, a message, or a tuple of them."""
    kind = attribute.AttributeType.Name(attribute.type)
    if kind == "UNDEFINED":  # The first files did not state it.
        fields = [field.name for field, _ in attribute.ListFields() if field.name in _KINDS]
        kind = _KINDS[fields[0]] if len(fields) == 1 else kind
    match kind:
        case "INT":
            return attribute.i
        case "FLOAT":
            return attribute.f
        case "STRING":
            return text(attribute.s)
        case "STRINGS":
            return tuple(map(text, attribute.strings))
        case "INTS" | "FLOATS" | "TENSORS" | "GRAPHS":
            return tuple(getattr(attribute, kind.lower()))
        case "TENSOR":
            return attribute.t
        case "SPARSE_TENSOR":
            return attribute.sparse_tensor
        case "GRAPH":
            return attribute.g
    raise Unsupported(f"attribute '{attribute.name}' has the unsupported type {kind}")


def is_message(value: object, kind: str) -> bool:
    return isinstance(value, getattr(messages(), kind))
