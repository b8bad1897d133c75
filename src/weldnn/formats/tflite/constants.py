"""A constant's array from its bytes: plain, packed in four bits, or sparse."""

import math

import numpy as np

from weldnn.formats.tflite.file import Sparsity, Tensor
from weldnn.graph.types import Array, DType, Shape, require

_TYPES = {"bool", *(f"float{n}" for n in (16, 32, 64)), *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))}


def element_type(tensor: Tensor) -> DType:
    name = "int8" if tensor.type == "int4" and tensor.data is not None else tensor.type
    require(name in _TYPES, f"{tensor.name!r} has the type {tensor.type}, which is not supported")
    return np.dtype(name)


def array_of(tensor: Tensor) -> Array:
    data, dtype, size = tensor.data, element_type(tensor), math.prod(tensor.shape)
    assert data is not None
    if tensor.type == "int4":  # The low half of a byte comes first.
        data = (np.stack([data << 4, data], 1).view(np.int8).ravel()[: size + size % 2] >> 4)[:size].view(np.uint8)
    fits = len(data) % dtype.itemsize == 0 if tensor.sparsity else len(data) == size * dtype.itemsize
    require(fits, f"{tensor.name!r} of shape {tensor.shape} and type {tensor.type} holds {len(data)} bytes")
    values = data.astype(bool) if dtype.kind == "b" else np.require(data.view(dtype), requirements="A")
    return _dense(values, tensor.shape, tensor.sparsity) if tensor.sparsity else values.reshape(tensor.shape)


def _dense(values: Array, shape: Shape, sparsity: Sparsity) -> Array:
    """The levels walk the axes, and then the axes within a block, in the order of traversal."""
    rank, order, levels = len(shape), sparsity.order, sparsity.levels
    damaged = f"a sparse tensor of shape {shape} is damaged"
    count = rank + len(sparsity.blocked)
    sound = sorted(order) == list(range(count)) and len(levels) == count
    require(sound and len(set(sparsity.blocked) & set(range(rank))) == count - rank, damaged)
    steps, sizes = [math.prod(shape[axis + 1 :]) for axis in range(rank)], list(shape)
    for inner, axis in enumerate(sparsity.blocked, rank):
        block = levels[order.index(inner)].size
        require(block > 0 and sizes[axis] % block == 0, damaged)
        steps.append(steps[axis])
        sizes.append(block)
        steps[axis], sizes[axis] = steps[axis] * block, sizes[axis] // block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None or level.indices is None:
            require(level.size == sizes[axis], damaged)
            places = (places[:, None] + np.arange(level.size) * steps[axis]).ravel()
        else:
            lengths, indices = np.diff(level.segments.astype(np.int64)), level.indices.astype(np.int64)
            sound = len(lengths) == len(places) and lengths.min(initial=0) >= 0 and lengths.sum() == len(indices)
            require(sound and ((indices >= 0) & (indices < sizes[axis])).all(), damaged)
            places = places.repeat(lengths.astype(np.intp)) + indices * steps[axis]
        require(len(places) <= math.prod(shape), damaged)
    require(len(places) == len(values), damaged)
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[places] = values
    return dense.reshape(shape)
