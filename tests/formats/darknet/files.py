"""Darknet files for tests, and OpenCV 4 where it is installed."""

import struct

import numpy as np
import pytest

from weldnn.formats import darknet
from weldnn.formats.source import Source


def cfg(layers, channels=3, height=6, width=8):
    """Spaces in `layers` stand for line ends. The first layer is on line 5."""
    return "\n".join(f"[net] channels={channels} height={height} width={width} {layers}".split()).encode() + b"\n"


def weights(*arrays, version=(0, 2, 0), seen="q"):
    header = struct.pack(f"<3i{seen}", *version, 12345)
    return b"".join([header, *(np.ascontiguousarray(array, "<f4").data for array in arrays)])


def seeded_weights(definition):
    """The .weights file of what `weights="random"` gives a network of convolutions."""
    arrays = []
    for layer in darknet.layers(Source.open(definition), "random"):
        if layer.type in ("Convolution", "InnerProduct"):
            arrays += layer.blobs[::-1]
        elif layer.type == "BatchNorm":
            mean, variance, scale, bias = layer.blobs
            arrays[-1:-1] = [bias, scale, mean, variance]
    return weights(*arrays)


def opencv4():
    cv2 = pytest.importorskip("cv2", reason="OpenCV is the reference")
    if not cv2.__version__.startswith("4."):
        pytest.skip(f"OpenCV 4 is the reference, and this is {cv2.__version__}")
    return cv2


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
