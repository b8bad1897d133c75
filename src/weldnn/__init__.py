"""weldnn runs trained vision networks on NVIDIA GPUs."""

from weldnn.errors import DeviceError, InputError, ModelError, WeldnnError
from weldnn.graph.builder import Builder

__all__ = ["Builder", "DeviceError", "InputError", "ModelError", "WeldnnError"]
