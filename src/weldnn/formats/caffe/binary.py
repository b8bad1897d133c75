"""The weights in a .caffemodel."""

import functools
import math
from typing import Any

import numpy as np
from google.protobuf import message

from weldnn.errors import ModelError
from weldnn.formats.schema import message_class
from weldnn.formats.source import Source
from weldnn.graph.types import MAX_RANK, Array, Unsupported, require

# Only names and blobs are declared, because forks disagree on the numbers of the layers' options. Packed floats are
# declared as bytes, which is the same on the wire and lets NumPy take them whole.
_SCHEMA = {
    "Shape": {"dim": (1, "int64*")},
    "Blob": {
        "num": (1, "int32"),
        "channels": (2, "int32"),
        "height": (3, "int32"),
        "width": (4, "int32"),
        "data": (5, "bytes*"),
        "shape": (7, "Shape"),
        "double_data": (8, "bytes*"),
        "raw_data_type": (10, "int32"),
        "raw_data": (12, "bytes"),
    },
    "Layer": {"name": (1, "bytes"), "blobs": (7, "Blob*")},
    "OldLayer": {"layer": (1, "OldestLayer"), "name": (4, "bytes"), "blobs": (6, "Blob*")},
    "OldestLayer": {"name": (1, "bytes"), "blobs": (50, "Blob*")},
    "Net": {"layers": (2, "OldLayer*"), "layer": (100, "Layer*")},
}
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
"""NVIDIA's fork and OpenCV store half-precision weights this way."""


@functools.cache
def net_message() -> Any:
    """The protobuf class of a whole .caffemodel."""
    return message_class(_SCHEMA, "Net")


def read_blobs(source: Source) -> dict[str, list[list[Array]]]:
    """For each name, the weights of every layer that has that name and any weights, in order."""
    try:
        net = net_message().FromString(source.data)
    except message.DecodeError:
        raise ModelError(f"{source.name}: the file is cut short, damaged or not a .caffemodel") from None
    layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    if not layers:
        raise ModelError(f"{source.name}: the file holds no layers, so it is cut short or not a .caffemodel")
    found: dict[str, list[list[Array]]] = {}
    for layer in layers:
        name = layer.name.decode(errors="replace")
        try:
            if layer.blobs:
                found.setdefault(name, []).append([_array(blob) for blob in layer.blobs])
        except Unsupported as reason:
            raise ModelError(f"{source.name}: layer {name!r}: {reason}") from None
    return found


def _array(blob: Any) -> Array:
    legacy = any(map(blob.HasField, ("num", "channels", "height", "width")))
    shape = (blob.num, blob.channels, blob.height, blob.width) if legacy else tuple(blob.shape.dim)
    if blob.HasField("raw_data"):
        require(blob.raw_data_type in _RAW_TYPES, f"a blob has the unknown data type {blob.raw_data_type}")
        data, dtype = blob.raw_data, np.dtype(_RAW_TYPES[blob.raw_data_type])
    elif blob.double_data:
        data, dtype = b"".join(blob.double_data), np.dtype("<f8")
    else:
        data, dtype = b"".join(blob.data), np.dtype("<f4")
    require(len(shape) <= MAX_RANK and min(shape, default=1) > 0, f"a blob has the shape {shape[:MAX_RANK]}")
    fits = len(data) == math.prod(shape) * dtype.itemsize
    require(fits, f"a blob of shape {shape} holds {len(data) // dtype.itemsize} values")
    with np.errstate(all="ignore"):
        return np.frombuffer(data, dtype).reshape(shape).astype(np.float32, copy=False)
