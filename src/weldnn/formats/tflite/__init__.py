"""The TensorFlow Lite reader."""

from weldnn.formats.tflite.network import read

__all__ = ["read"]
