"""Making and copying GPU arrays outside any run. Each function has finished its work when it returns."""

import math
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weldnn.errors import InputError
from weldnn.graph.types import DType, Shape
from weldnn.runtime.arrays import DEFAULT_STREAM, Borrower, GpuArray
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Stream, copy_on_gpu


def at(index: int, address: int, shape: Shape, dtype: DType) -> GpuArray:
    """The caller's memory on a GPU."""
    return GpuArray(shape, dtype, Gpu.get(index), address)


def empty(index: int, shape: Shape, dtype: DType) -> GpuArray:
    with Gpu.get(index) as gpu:
        block = Allocation(Stream(gpu), math.prod(shape) * dtype.itemsize)
    return GpuArray(shape, dtype, gpu, block.address, block)


def borrowed(given: Any) -> GpuArray:
    with Gpu.get(given.__dlpack_device__()[1]) as gpu:
        array, order = Borrower(gpu).dense(given, DEFAULT_STREAM, "the array")
    if order:
        raise InputError("the array must be contiguous")
    return array


def copy(target: Any, source: Any) -> None:
    """Between dense arrays of one size, of which one or both are on a GPU. It follows the default stream's work."""
    if not source.nbytes:
        return
    with (target if isinstance(target, GpuArray) else source)._gpu:
        if isinstance(source, np.ndarray):
            check(cu.cuMemcpyHtoDAsync(target._address, source.ctypes.data, source.nbytes, DEFAULT_STREAM))
        elif isinstance(target, np.ndarray):
            check(cu.cuMemcpyDtoHAsync(target.ctypes.data, source._address, source.nbytes, DEFAULT_STREAM))
        else:
            copy_on_gpu(target._address, source._address, source.nbytes, DEFAULT_STREAM)
        check(cu.cuStreamSynchronize(DEFAULT_STREAM), "copying")


def wait(index: int, stream: int | None = None) -> None:
    """For what is queued on a stream, or else on all."""
    with Gpu.get(index):
        check(cu.cuCtxSynchronize() if stream is None else cu.cuStreamSynchronize(stream or DEFAULT_STREAM), "waiting")
