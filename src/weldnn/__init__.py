"""weldnn runs trained vision networks on NVIDIA GPUs."""

from weldnn import ops
from weldnn.errors import DeviceError, InputError, ModelError, WeldnnError
from weldnn.graph.builder import Builder
from weldnn.net import Net, load

__all__ = ["Builder", "DeviceError", "InputError", "ModelError", "Net", "WeldnnError", "load", "ops"]
