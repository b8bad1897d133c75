"""`load` and `Net`."""

from weldnn.net.loading import load
from weldnn.net.network import Net

__all__ = ["Net", "load"]
