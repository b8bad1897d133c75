"""Arrays in GPU memory: the caller's, borrowed through DLPack, and results, which are handed out through it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from weldnn.errors import InputError
from weldnn.graph.types import DType, Shape
from weldnn.runtime import dlpack
from weldnn.runtime.gpu import Gpu
from weldnn.runtime.memory import Event, Stream

DEFAULT_STREAM = 1
"""The legacy default stream, as both DLPack and the driver number it."""


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray:
    """A dense array on a GPU. Pass it to `torch.from_dlpack`, `cupy.from_dlpack` or `jax.numpy.from_dlpack`."""

    shape: Shape
    dtype: DType
    _gpu: Gpu
    _address: int
    _owner: object = None
    _ready: Event | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a result is shared where it lies, on its GPU: take it there first, and then copy it")
        with self._gpu:
            if self._ready and stream != -1:
                self._ready.hold(stream or DEFAULT_STREAM)
        return dlpack.write(self, self._gpu.index, self._address, self.dtype, self.shape)

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("this result is on the GPU: pass it to from_dlpack of PyTorch, CuPy or JAX, or run with out=")

    def __repr__(self) -> str:
        return f"<weldnn array {self.dtype}{list(self.shape)} on cuda:{self._gpu.index}>"


def rows(array: GpuArray, start: int, count: int) -> GpuArray:
    offset = start * (array.nbytes // array.shape[0])
    return replace(array, shape=(count, *array.shape[1:]), _address=array._address + offset)


def borrow(given: Any, stream: Stream, what: str, to_write: bool = False) -> tuple[GpuArray, tuple[int, ...]]:
    """A caller's array as it lies in memory, and which of its axes each of those is. The stream waits for its maker."""
    if (index := given.__dlpack_device__()[1]) != stream.gpu.index:
        raise InputError(f"{what} is on cuda:{index}, but the network is on cuda:{stream.gpu.index}")
    try:
        capsule = dlpack.capsule_of(given, int(stream.handle))
        address, dtype, shape, strides, writable = dlpack.read(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be shared through DLPack: {error}") from None
    if to_write and not writable:
        raise InputError(f"{what} is read-only, or its library shares only a copy of it")
    order = tuple(range(len(shape)))
    if strides and 0 not in shape and not _is_dense(shape, strides, order):
        order = tuple(sorted(order, key=lambda axis: -strides[axis]))
        if not _is_dense(shape, strides, order):
            raise InputError(
                f"{what} of shape {shape} and strides {strides} is a slice or a broadcast of another array: "
                "make it contiguous first"
            )
    return GpuArray(tuple(shape[axis] for axis in order), dtype, stream.gpu, address, capsule), order


def _is_dense(shape: Shape, strides: Shape, order: tuple[int, ...]) -> bool:
    step = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True
