"""DLPack capsules for GPU memory. Their deleters are always the producer's or NumPy's, never Python callbacks.

A callback would crash when a tensor outlives the interpreter, and lose an exception that is being raised.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from weldnn.graph.types import Array, DType, Shape

CUDA, CUDA_MANAGED = 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT, _BOOL = 4, 6


class _Tensor(ctypes.Structure):
    """DLTensor, with which an unversioned capsule's DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Described(NamedTuple):
    address: int
    dtype: DType
    shape: Shape
    strides: Shape | None
    """In elements. None means dense, in the order of the axes."""


def read(capsule: Any) -> Described:
    """The capsule is not consumed: it keeps the memory alive, and gives it back when it goes."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    if tensor.lanes != 1 or tensor.code not in (*_KINDS, _BOOL):
        raise TypeError(f"its type of element (DLPack code {tensor.code}, {tensor.bits} bits) is not supported")
    if tensor.code == _BFLOAT:
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    dtype = np.dtype("bool" if tensor.code == _BOOL else f"{_KINDS[tensor.code]}{tensor.bits}")
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return Described((tensor.data or 0) + tensor.byte_offset, dtype, shape, strides)


class _Memory:
    def __init__(self, owner: object, address: int, typestr: str, shape: Shape) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, False), "typestr": typestr, "shape": shape}


def write(owner: object, device: int, address: int, dtype: DType, shape: Shape) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it from an array that nothing reads; it is then relabelled."""
    bfloat = dtype.name == "bfloat16"
    unread: Array = np.asarray(_Memory(owner, address, "<u2" if bfloat else dtype.str, shape))
    capsule = unread.__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = CUDA, device
    if bfloat:
        tensor.code = _BFLOAT
    return capsule
