"""Readers: a model file to a free graph. Every quirk of a format ends here."""

import importlib
import os
import re
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from weldnn.errors import ModelError
from weldnn.formats import hugging_face
from weldnn.formats.source import Location, Source
from weldnn.graph.core import Graph

ENGINE_EXTENSION = ".weldnn"
WEIGHTS_OF = {"darknet": ".weights", "caffe": ".caffemodel"}
"""The formats that keep their weights in a second file, and its extension."""

_EXTENSIONS = {".onnx": "onnx", ".cfg": "darknet", ".prototxt": "caffe"} | {kind: kind for kind in WEIGHTS_OF.values()}
_EXTENSIONS |= {".tflite": "tflite", ".pb": "tensorflow", ".pbtxt": "tensorflow"}
_WHOLE = {"onnx": "an ONNX model", "tflite": "a TensorFlow Lite model"}
_DEFINITIONS = {".weights": "Darknet's .cfg", ".caffemodel": "Caffe's .prototxt"}
_FOREIGN = {
    "Keras": (".h5", ".keras"),
    "PyTorch": (".pt", ".pth", ".safetensors"),
    "Torch7": (".t7", ".net"),
    "OpenVINO": (".xml",),
    "TensorRT": (".trt",),
}


def read(model: Any, weights: Location | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """The free graph of a path, bytes, an `onnx.ModelProto` or a graph. `weights` is a path, bytes or "random".

    `outputs` names the tensors that the caller will select. Nodes that those do not need may be unsupported, but
    for Darknet's and Caffe's.
    """
    if isinstance(model, Graph):
        _refuse_weights("a built graph", weights)
        return model
    if (onnx := sys.modules.get("onnx")) and isinstance(model, onnx.ModelProto):
        _refuse_weights("an ONNX model", weights)
        return reader("onnx").read(model, outputs)
    definition = open_model(model)
    format, opened = pair(definition, weights)
    if format in WEIGHTS_OF:
        return reader(format).read(definition, opened)
    if format == "tensorflow":
        return reader(format).read(definition, opened, outputs)
    graph = reader(format).read(definition, outputs)
    if format == "onnx" and definition.path:
        graph.metadata |= hugging_face.descriptions(definition.path, os.path.isdir(model))
    return graph


def open_model(model: Location) -> Source:
    """A folder stands for the model in it."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(model)
    if is_folder and (saved := Path(model, "saved_model.pb")).is_file():  # type: ignore[arg-type]
        return Source.open(saved)  # Its reader says how to convert it.
    return Source.open(hugging_face.model_in(Path(model)) if is_folder else model)  # type: ignore[arg-type]


def reader(format: str) -> ModuleType:
    """Imported late, because `onnx` alone takes a second to import."""
    return importlib.import_module(f"{__name__}.{format}")


def pair(
    definition: Source, weights: Location | Source | None, stated: str | None = None
) -> tuple[str, Source | str | None]:
    """A model's format and its opened weights, checked to belong together and to be of the format stated, if one is."""
    format = kind_of(definition) or stated
    if format in _DEFINITIONS:
        raise ModelError(
            f"{definition.name}: this file holds only weights; give {_DEFINITIONS[format]} as the model, "
            "and this file as `weights`"
        )
    if format is None:
        if definition.extension == ENGINE_EXTENSION:
            raise ModelError(f"{definition.name}: the engine is damaged at its start; copy or build it again")
        for framework, extensions in _FOREIGN.items():
            if definition.extension in extensions:
                raise ModelError(f"{definition.name}: {framework} models are not supported; export it to ONNX")
        raise ModelError(
            f"{definition.name}: this is not an ONNX model, a Darknet .cfg, a Caffe .prototxt, "
            "a TensorFlow Lite model or a TensorFlow graph"
        )
    if stated not in (None, format):
        raise ModelError(f"{definition.name}: this model's format is {format}, not {stated}")
    is_random = isinstance(weights, str) and weights == "random"
    if format in _WHOLE or (is_random and format not in WEIGHTS_OF):
        _refuse_weights(f"{definition.name}: {_WHOLE.get(format, 'a TensorFlow graph')}", weights)
    if weights is None or (isinstance(weights, str) and is_random):
        return format, weights
    opened = weights if isinstance(weights, Source) else Source.open(weights, "weights")
    if format in WEIGHTS_OF and _EXTENSIONS.get(opened.extension, WEIGHTS_OF[format]) != WEIGHTS_OF[format]:
        raise ModelError(
            f"{opened.name}: the weights of {definition.name} are a {WEIGHTS_OF[format]} file, not {opened.extension}"
        )
    return format, opened


def kind_of(source: Source) -> str | None:
    """A format's name for a model, or the usual extension for a weights file: by its name, or else by its content."""
    if source.extension in _EXTENSIONS:
        return _EXTENSIONS[source.extension]
    if any(source.extension in extensions for extensions in _FOREIGN.values()):
        return None
    data = source.data
    if data[4:8] == b"TFL3":
        return "tflite"
    if is_text_graph(source) or _starts_with_a_node(data):
        return "tensorflow"
    if data[:1] == b"\x08":  # Protobuf writes fields in order, and ONNX's first is a number.
        return "onnx"
    if len(data) >= 16 and all(0 <= n < 10 for n in struct.unpack_from("<3i", data)):
        return ".weights"
    text = data[: 1 << 16].decode("utf-8-sig", "replace")
    if re.search(r"^\s*\[\s*net(work)?\s*\]", text, re.MULTILINE | re.IGNORECASE):
        return "darknet"
    if re.search(r"\blayers?\s*:?\s*[{<]|^\s*input\s*:", text, re.MULTILINE):
        return "caffe"
    if data[:1] in (b"\x0a", b"\x12", b"\x1a", b"\xa2") and b"\x00" in data[: 1 << 16]:
        return ".caffemodel"
    return None


def is_text_graph(source: Source) -> bool:
    """Whether it is a TensorFlow graph in protobuf's text format."""
    return re.match(rb"(\xef\xbb\xbf)?(\s|#.*\n)*+(node|versions|library)\s*:?\s*[{<]", source.data) is not None


def _starts_with_a_node(data: bytes) -> bool:
    """A binary TensorFlow graph does: a length, a name and an operator's type. A .caffemodel starts with text."""
    return re.match(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12[\x01-\x7f][A-Z_]", data) is not None


def _refuse_weights(what: str, weights: object) -> None:
    if weights is not None:
        raise ModelError(f"{what} holds its own weights, so `weights` must be left out")
