"""The reader of frozen TensorFlow graphs, and the operators that it shares with TensorFlow Lite's."""

from weldnn.formats.tensorflow.network import read

__all__ = ["read"]
