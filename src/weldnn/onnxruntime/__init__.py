"""onnxruntime's inference interface on weldnn. Import it in that package's place, or call `patch()`."""

from weldnn.onnxruntime import _errors, capi
from weldnn.onnxruntime._binding import IOBinding
from weldnn.onnxruntime._model import ModelMetadata, NodeArg
from weldnn.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from weldnn.onnxruntime._patch import VERSION as __version__  # noqa: F401
from weldnn.onnxruntime._patch import patch
from weldnn.onnxruntime._providers import get_all_providers, get_available_providers, get_device
from weldnn.onnxruntime._session import InferenceSession
from weldnn.onnxruntime._values import OrtValue


def _without_effect(*arguments: object, **named: object) -> None:
    """weldnn has no log, telemetry, thread pool or CUDA libraries to set up."""


set_default_logger_severity = set_default_logger_verbosity = set_global_thread_pool_sizes = _without_effect
enable_telemetry_events = disable_telemetry_events = preload_dlls = _without_effect

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "patch",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
]


def __getattr__(name: str) -> object:
    raise AttributeError(name) if name.startswith("_") else _errors.not_offered(name, AttributeError)
