"""The ONNX reader."""

from weldnn.formats.onnx.model import layers, read

__all__ = ["layers", "read"]
