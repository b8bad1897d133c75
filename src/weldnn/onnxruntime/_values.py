"""`OrtValue`: a tensor on the host or on a GPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from weldnn.formats.onnx import tensors
from weldnn.graph.types import Array, DType, Shape, Unsupported
from weldnn.net.signature import is_on_gpu
from weldnn.onnxruntime._errors import Partial, invalid, not_offered, raising, state

Where = int | None
"""A GPU's index, or None for the host."""


def copies() -> ModuleType:
    """Imported late, so that a program on the CPU needs no driver's bindings."""
    from weldnn.runtime import copies

    return copies


def where(device_type: str, device_id: int | None) -> Where:
    if device_type not in ("cpu", "cuda", "gpu"):
        raise not_offered(f"memory on the device type {device_type!r}; use 'cpu' or 'cuda'")
    return None if device_type == "cpu" else device_id or 0


def type_name(dtype: DType) -> str:
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


def _dtype(element_type: Any) -> DType:
    """From NumPy's type or ONNX's code."""
    try:
        dtype = tensors.element_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    except (TypeError, Unsupported) as reason:
        raise invalid(f"element_type {element_type!r}: {reason}") from None
    if element_type is None or dtype.name not in tensors.TYPE_CODES:
        raise invalid(f"element_type {element_type!r} is not a type of number that ONNX has")
    return dtype


def _shape(shape: Any) -> Shape:
    if not np.iterable(shape) or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise invalid(f"a shape must be whole numbers, not {shape!r}")
    return tuple(map(int, shape))


class OrtValue(Partial):
    def __init__(self, array: Any) -> None:
        if isinstance(array, list):
            raise not_offered("a sequence as an OrtValue; `run` gives a list")
        self._array = array
        self._where: Where = None if isinstance(array, np.ndarray) else array.__dlpack_device__()[1]

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the host it shares the array's memory."""
        if not isinstance(numpy_obj, np.ndarray):
            raise invalid(f"expected a NumPy array, not {type(numpy_obj).__name__}")
        return OrtValue(np.asarray(numpy_obj, _dtype(numpy_obj.dtype), "C"))._on(where(device_type, device_id))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue._empty(where(device_type, device_id), _shape(shape), _dtype(element_type))

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        with raising(state.InvalidArgument):
            value = OrtValue(copies().borrowed(data) if is_on_gpu(data) else np.from_dlpack(data))
        if value._where is None and not value._array.flags.c_contiguous:
            raise invalid("the array must be contiguous")
        return value

    def numpy(self) -> Array:
        return self._on(None)._array

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = (data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data))._array
        if (source.dtype, source.nbytes) != (self._array.dtype, self._array.nbytes):
            given = f"{source.dtype}{list(source.shape)}"
            raise invalid(f"a value of {self._array.dtype}{self.shape()} cannot take {given}")
        if self._where is None and isinstance(source, np.ndarray):
            self._array[...] = source.reshape(self._array.shape)
        else:
            with raising(state.Fail):
                copies().copy(self._array, source)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return tensors.TYPE_CODES[self._array.dtype.name]

    def device_name(self) -> str:
        return "cpu" if self._where is None else "cuda"

    def data_ptr(self) -> int:
        return self._array.ctypes.data if self._where is None else self._array._address

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    @staticmethod
    def _empty(place: Where, shape: Shape, dtype: DType) -> OrtValue:
        with raising(state.Fail):
            return OrtValue(np.zeros(shape, dtype) if place is None else copies().empty(place, shape, dtype))

    @staticmethod
    def _at(place: Where, element_type: Any, shape: Any, address: Any) -> OrtValue:
        """The program's own memory, which it keeps alive."""
        dtype, sizes = _dtype(element_type), _shape(shape)
        if not (nbytes := math.prod(sizes) * dtype.itemsize):
            return OrtValue._empty(place, sizes, dtype)
        if not isinstance(address, int | np.integer) or address <= 0:
            raise invalid(f"buffer_ptr must be an address, not {address!r}")
        if place is None:
            return OrtValue(np.ndarray(sizes, dtype, memoryview((ctypes.c_char * nbytes).from_address(int(address)))))
        with raising(state.Fail):
            return OrtValue(copies().at(place, int(address), sizes, dtype))

    def _on(self, place: Where) -> OrtValue:
        """Itself, or a copy."""
        if place == self._where:
            return self
        moved = OrtValue._empty(place, self._array.shape, self._array.dtype)
        moved.update_inplace(self)
        return moved
