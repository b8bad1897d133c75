"""Arrays in GPU memory: the caller's, borrowed through DLPack, and results, which are handed out through it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from weldnn.errors import InputError, WeldnnError
from weldnn.graph.types import DType, Shape
from weldnn.runtime import dlpack
from weldnn.runtime.gpu import Gpu
from weldnn.runtime.memory import Event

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


class OwnArray(GpuArray):
    """An input that weldnn itself has put on the GPU. As for one on the host, the results come to the host."""


def rows(array: GpuArray, start: int, count: int) -> GpuArray:
    offset = start * math.prod(array.shape[1:]) * array.dtype.itemsize
    return replace(array, shape=(count, *array.shape[1:]), _address=array._address + offset)


class Borrower:
    """Takes callers' arrays. One thread uses it at a time, with the context current."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._mark = gpu, Event(gpu)

    def follow(self, first: int, then: int) -> None:
        """Orders one stream's later work after what is queued on another."""
        if first != then:
            self._mark.record(first)
            self._mark.hold(then)

    def describe(self, given: Any, stream: int, what: str) -> tuple[dlpack.Described, object]:
        """An array as it lies, and what keeps it there. The stream waits for its maker."""
        try:
            if found := dlpack.exchange(given):
                self._check_device(found[0].device, what)
                self.follow(found[1] or DEFAULT_STREAM, stream)
                return found[0], given
            self._check_device(given.__dlpack_device__()[1], what)
            capsule = dlpack.capsule_of(given, stream)
            return dlpack.read(capsule), capsule
        except WeldnnError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{what} cannot be shared through DLPack: {error}") from None

    def dense(self, given: Any, stream: int, what: str, to_write: bool = False) -> tuple[GpuArray, Shape | None]:
        """An array with its axes in their order in memory and, if that is not their own, which each one is."""
        (address, dtype, shape, strides, _, writable), owner = self.describe(given, stream, what)
        if to_write and not writable:
            raise InputError(f"{what} is read-only, or its library shares only a copy of it")
        if not strides or 0 in shape or _is_dense(shape, strides, range(len(shape))):
            return GpuArray(shape, dtype, self._gpu, address, owner), None
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        if not _is_dense(shape, strides, order):
            raise InputError(
                f"{what} of shape {shape} and strides {strides} is a slice or a broadcast of another array: "
                "make it contiguous first"
            )
        return GpuArray(tuple(shape[axis] for axis in order), dtype, self._gpu, address, owner), order

    def _check_device(self, index: int, what: str) -> None:
        if index != self._gpu.index:
            raise InputError(f"{what} is on cuda:{index}, but the network is on cuda:{self._gpu.index}")


def _is_dense(shape: Shape, strides: Shape, order: Sequence[int]) -> bool:
    step = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return False
        step *= shape[axis]
    return True
