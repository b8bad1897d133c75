"""The `readNet` functions."""

import os
from typing import Any

import numpy as np

from weldnn import formats
from weldnn.dnn._catalog import Catalog
from weldnn.dnn._errors import not_offered, public
from weldnn.dnn._net import Net
from weldnn.dnn._tensorflow import TensorFlowCatalog
from weldnn.errors import ModelError
from weldnn.formats.source import Source

_FRAMEWORKS = "onnx", "darknet", "caffe", "tensorflow", "tflite"
_OTHER_FRAMEWORKS = "torch", "dldt", "openvino"


def _open(location: Any, role: str) -> Source | None:
    """OpenCV takes a buffer as a uint8 array too, and an empty name or buffer for none."""
    if isinstance(location, np.ndarray) and location.dtype in (np.uint8, np.int8):
        location = location.tobytes()
    if location is None or (isinstance(location, str | bytes | bytearray) and not location):
        return None
    return Source.open(location, role)


def _read(format: str | None, definition: Source | None, weights: Any) -> Net:
    if definition is None:
        raise ModelError("no model was given")
    net = Net()
    format, weights = formats.pair(definition, weights, format)
    net._read = (TensorFlowCatalog if format in ("tensorflow", "tflite") else Catalog)(format, definition, weights)
    return net


def _weights(location: Any) -> Source | str | None:
    return location if isinstance(location, str) and location == "random" else _open(location, "weights")


def _either(path: Any, buffer: Any) -> Any:
    return buffer if path is None else path


@public
def readNet(
    model: Any = None,
    config: Any = None,
    framework: Any = None,
    engine: int | None = None,
    *,
    bufferModel: Any = None,
    bufferConfig: Any = None,
) -> Net:
    """Takes a definition and its weights in either order, or a framework's name and then their buffers.

    `engine` is OpenCV 5's, and has no effect.
    """
    named = isinstance(model, str) and model.lower() in _FRAMEWORKS + _OTHER_FRAMEWORKS
    if named and not isinstance(config, str | os.PathLike):
        framework, model, config = model, config, framework
    format = str(framework).lower() if framework else None
    if format not in (None, *_FRAMEWORKS):
        raise not_offered(f"the framework {framework!r}; export the model to ONNX")
    first, second = _weights(_either(model, bufferModel)), _weights(_either(config, bufferConfig))
    # OpenCV's own order has the weights first.
    if isinstance(first, Source) and (not isinstance(second, Source) or formats.kind_of(first) in _FRAMEWORKS):
        return _read(format, first, second)
    return _read(format, second if isinstance(second, Source) else None, first)


@public
def readNetFromONNX(onnxFile: Any = None, engine: int | None = None, *, buffer: Any = None) -> Net:
    return _read("onnx", _open(_either(onnxFile, buffer), "model"), None)


@public
def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = None, *, bufferCfg: Any = None, bufferModel: Any = None
) -> Net:
    return _read("darknet", _open(_either(cfgFile, bufferCfg), "cfg"), _weights(_either(darknetModel, bufferModel)))


@public
def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, *, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    return _read("caffe", _open(_either(prototxt, bufferProto), "prototxt"), _weights(_either(caffeModel, bufferModel)))


@public
def readNetFromTensorflow(
    model: Any = None,
    config: Any = None,
    engine: int | None = None,
    *,
    bufferModel: Any = None,
    bufferConfig: Any = None,
) -> Net:
    graph, text = _open(_either(model, bufferModel), "model"), _open(_either(config, bufferConfig), "config")
    return _read("tensorflow", graph or text, graph and text)


@public
def readNetFromTFLite(model: Any = None, engine: int | None = None, *, bufferModel: Any = None) -> Net:
    return _read("tflite", _open(_either(model, bufferModel), "model"), None)
