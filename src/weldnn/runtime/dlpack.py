"""DLPack capsules for GPU memory. Their deleters are always the producer's or NumPy's, never Python callbacks.

A callback would crash when a tensor outlives the interpreter, and lose an exception that is being raised.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from weldnn.graph.types import Array, DType, Shape, dtype_named, is_bfloat16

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


class _Exchange(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        ("stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))),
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
    device: int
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
    return _described(tensor, not flags & (_READ_ONLY | _COPIED))


def exchange(array: Any) -> tuple[Described, int] | None:
    """An array on a GPU and its library's current stream, by DLPack's C functions, if its class has them.

    They take a microsecond where PyTorch's `__dlpack__` takes thirty. But they check nothing, so a tensor that records
    gradients is left to that.
    """
    if not (functions := _exchange_of(type(array))) or getattr(array, "requires_grad", False):  # type: ignore[arg-type]
        return None
    tensor, stream = _Tensor(), ctypes.c_void_p()
    functions[0](array, tensor)
    if tensor.device_type != CUDA:
        return None
    functions[1](CUDA, tensor.device_id, stream)
    return _described(tensor, True), stream.value or 0


@functools.cache
def _exchange_of(kind: type) -> tuple[Any, Any] | None:
    """A subclass may lie elsewhere than its parent's functions say."""
    if not _is_named(capsule := vars(kind).get("__dlpack_c_exchange_api__"), b"dlpack_exchange_api"):
        return None
    table = _Exchange.from_address(_pointer_in(capsule, b"dlpack_exchange_api"))
    return (table.describe, table.stream) if table.major == _VERSION[0] and table.describe else None


def _described(tensor: _Tensor, writable: bool) -> Described:
    rank, dtype = tensor.rank, _dtype(tensor.code, tensor.bits, tensor.lanes)
    strides = tuple(tensor.strides[:rank]) if tensor.strides else None
    shape = tuple(tensor.shape[:rank]) if rank else ()
    return Described((tensor.data or 0) + tensor.byte_offset, dtype, shape, strides, tensor.device_id, writable)


@functools.cache
def _dtype(code: int, bits: int, lanes: int) -> DType:
    if lanes != 1 or code not in (*_KINDS, _BOOL):
        raise TypeError(f"its type of element (DLPack code {code}, {bits} bits) is not supported")
    return dtype_named("bool" if code == _BOOL else f"{_KINDS[code]}{bits}")


class _Memory:
    def __init__(self, owner: object, address: int, typestr: str, shape: Shape) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, False), "typestr": typestr, "shape": shape}


def write(owner: object, device: int, address: int, dtype: DType, shape: Shape) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it from an array that nothing reads; it is then relabelled."""
    bfloat = is_bfloat16(dtype)
    unread: Array = np.asarray(_Memory(owner, address, "<u2" if bfloat else dtype.str, shape))
    capsule = unread.__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = CUDA, device
    if bfloat:
        tensor.code = _BFLOAT
    return capsule
