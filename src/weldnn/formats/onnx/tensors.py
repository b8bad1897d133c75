"""ONNX's tensors and tensor types, and the files that hold external data."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats.onnx.protos import messages, text
from weldnn.graph.types import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    Array,
    DType,
    TensorSpec,
    Unsupported,
    dtype_named,
    is_bfloat16,
    require,
)

if TYPE_CHECKING:
    from onnx import SparseTensorProto, TensorProto, ValueInfoProto

_TYPES = {  # By ONNX's code: the type, and the field that lists its values where they are not raw bytes.
    1: ("float32", "float_data"),
    2: ("uint8", "int32_data"),
    3: ("int8", "int32_data"),
    4: ("uint16", "int32_data"),
    5: ("int16", "int32_data"),
    6: ("int32", "int32_data"),
    7: ("int64", "int64_data"),
    9: ("bool", "int32_data"),
    10: ("float16", "int32_data"),
    11: ("float64", "double_data"),
    12: ("uint32", "uint64_data"),
    13: ("uint64", "uint64_data"),
    16: (BFLOAT16, "int32_data"),
    17: (FP8, "int32_data"),
}
TYPE_CODES = {name: code for code, (name, _) in _TYPES.items()}
FOUR_BITS = {21: "uint8", 22: "int8"}
"""By ONNX's code, the type that holds them once they are unpacked."""
MAX_SPARSE = 1 << 30
"""The most elements of a sparse tensor, which a small file could make any number."""


def element_type(code: int) -> DType:
    if code not in _TYPES:
        names = {number: name.lower() for name, number in messages().TensorProto.DataType.items()}
        raise Unsupported(f"element type {names.get(code, code)} is not supported")
    return dtype_named(_TYPES[code][0])


def computed_in(dtype: DType) -> DType:
    """Inside a model, bfloat16 is float32."""
    return FLOAT32 if is_bfloat16(dtype) else dtype


def tensor_spec(info: ValueInfoProto) -> TensorSpec:
    kind = info.type.WhichOneof("value")
    require(kind, "it has no type")
    if (items := info.type.sequence_type.elem_type).HasField("tensor_type"):  # As in onnxruntime, any shapes will do.
        return TensorSpec(text(info.name), element_type(items.tensor_type.elem_type), None, is_sequence=True)
    found = f"sequence of {items.WhichOneof('value')}" if kind == "sequence_type" else kind
    require(kind == "tensor_type", f"its type is {found.removesuffix('_type')}, not a tensor or a sequence of them")
    tensor = info.type.tensor_type
    dims = tensor.shape.dim
    sizes = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else text(d.dim_param) for d in dims]
    shape = tuple(None if size in ("", "?") else size for size in sizes) if tensor.HasField("shape") else None
    return TensorSpec(text(info.name), element_type(tensor.elem_type), shape)


@dataclass(frozen=True)
class Tensors:
    """Reads the tensors of one model. Damage is a `ModelError`; an element type that is not supported is a reason."""

    name: str
    path: Path | None = None

    def array(self, tensor: TensorProto) -> Array:
        """It may be a read-only view of the file's bytes."""
        dtype = element_type(tensor.data_type)
        try:
            require(min(tensor.dims, default=0) >= 0, f"its shape {tuple(tensor.dims)} has a negative size")
            count = math.prod(tensor.dims)
            data = self._bytes(tensor, dtype, count * dtype.itemsize)
            require(
                len(data) == count * dtype.itemsize,
                f"it holds {len(data)} bytes, and {dtype}{list(tensor.dims)} takes {count * dtype.itemsize}",
            )
            return np.frombuffer(data, dtype).reshape(tensor.dims).astype(computed_in(dtype), copy=False)
        except ValueError as reason:
            raise ModelError(f"{self.name}: tensor '{tensor.name}': {reason}") from None

    def widened(self, tensor: TensorProto) -> Array:
        """Integers of 4 bits, which lie two in a byte, as 8 bits each."""
        packed, count = type(tensor)(), math.prod(tensor.dims)
        packed.CopyFrom(tensor)
        packed.data_type, packed.dims[:] = TYPE_CODES["uint8"], [(count + 1) // 2]
        require(min(tensor.dims, default=0) >= 0, f"its shape {tuple(tensor.dims)} has a negative size")
        pairs = self.array(packed)
        high_halves = np.stack([pairs << 4, pairs], 1).view(FOUR_BITS[tensor.data_type])
        return (high_halves >> 4).ravel()[:count].reshape(tensor.dims)

    def dense(self, sparse: SparseTensorProto) -> Array:
        values, indices, shape = self.array(sparse.values), self.array(sparse.indices), tuple(sparse.dims)
        require(min(shape, default=0) >= 0 and math.prod(shape) <= MAX_SPARSE, f"a sparse tensor cannot be {shape}")
        try:
            array = np.zeros(shape, values.dtype)
            array[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)] = values
        except (IndexError, TypeError, ValueError):
            raise Unsupported(f"its indices do not suit its values and its shape {shape}") from None
        return array

    def _bytes(self, tensor: TensorProto, dtype: DType, size: int) -> bytes:
        if tensor.data_location == tensor.EXTERNAL:
            return self._external({entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}, size)
        if tensor.HasField("raw_data"):
            return tensor.raw_data
        field = _TYPES[tensor.data_type][1]
        values = np.array(getattr(tensor, field), np.int64 if field == "int32_data" else dtype)
        holds_bits = dtype == FLOAT16 or dtype.name in (FP8, BFLOAT16)
        return values.astype(f"u{dtype.itemsize}" if holds_bits else dtype, copy=False).tobytes()

    def _external(self, entries: dict[str, str], size: int) -> bytes:
        location, offset, length = entries.get("location", ""), entries.get("offset") or "0", entries.get("length")
        require(offset.isdecimal(), f"its offset {offset!r} in {location!r} is not a position in a file")
        require(length in (None, "", "0", str(size)), f"its length in {location!r} is {length}, and it takes {size}")
        try:
            path = self._locate(location)
            require(int(offset) + size <= path.stat().st_size, f"its data lies past the end of {location!r}")
            with path.open("rb") as file:
                file.seek(int(offset))
                return file.read(size)
        except OSError as error:
            raise Unsupported(f"cannot read its external data {location!r}: {error.strerror}") from None

    def _locate(self, location: str) -> Path:
        if self.path is None:
            raise Unsupported(f"its data is in the file {location!r}, so load the model by its path")
        relative = Path(location.replace("\\", "/"))
        path = Path(os.path.realpath(self.path.parent / relative))
        beside = path.is_relative_to(os.path.realpath(self.path.parent))
        # In Hugging Face's cache the model and its data are both links into one folder of blobs.
        beside_target = path.parent == Path(os.path.realpath(self.path)).parent and ".." not in relative.parts
        inside = not relative.is_absolute() and (beside or beside_target)
        require(inside, f"its external data {location!r} is outside the model's folder")
        require(path.is_file(), f"its external data {location!r} is missing: it must be a file beside the model")
        return path
