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
_VERSION = 1, 0
_READ_ONLY, _COPIED = 1, 2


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


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Described(NamedTuple):
    address: int
    dtype: DType
    shape: Shape
    strides: Shape | None
    """In elements. None means dense, in the order of the axes."""
    writable: bool
    """Whether a write is allowed, and would reach the producer's array. An unversioned capsule cannot deny it."""


def capsule_of(array: Any, stream: int) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # The protocol's way to tell a producer from before DLPack 1.0.
        return array.__dlpack__(stream=stream)


def read(capsule: Any) -> Described:
    """The capsule is not consumed: it keeps the memory alive, and gives it back when it goes."""
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if managed.major != _VERSION[0]:
            raise BufferError(f"it comes in version {managed.major}.{managed.minor}, and weldnn reads {_VERSION[0]}.x")
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = _Tensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    if tensor.lanes != 1 or tensor.code not in (*_KINDS, _BOOL):
        raise TypeError(f"its type of element (DLPack code {tensor.code}, {tensor.bits} bits) is not supported")
    if tensor.code == _BFLOAT:
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    dtype = np.dtype("bool" if tensor.code == _BOOL else f"{_KINDS[tensor.code]}{tensor.bits}")
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    return Described((tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, not flags & (_READ_ONLY | _COPIED))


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
