"""Caffe models: a .prototxt definition and .caffemodel weights."""

from weldnn.formats.caffe.network import layers, read

__all__ = ["layers", "read"]
