"""weldnn runs trained vision networks on NVIDIA GPUs."""

import importlib
from types import ModuleType

from weldnn import ops
from weldnn.errors import DeviceError, InputError, ModelError, OutOfMemoryError, WeldnnError
from weldnn.formats.custom import register_layer
from weldnn.graph.builder import Builder
from weldnn.net import Net, load

__all__ = [
    "Builder",
    "DeviceError",
    "InputError",
    "ModelError",
    "Net",
    "OutOfMemoryError",
    "WeldnnError",
    "load",
    "ops",
    "register_layer",
]


def __getattr__(name: str) -> ModuleType:
    """The larger parts are imported when first used."""
    if name in ("dnn", "onnx_backend", "onnxruntime", "vision"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
