"""Memory on the GPU and pinned memory on the host. Each is given back when the last reference to it goes."""

import contextlib
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from weldnn.errors import DeviceError, OutOfMemoryError
from weldnn.runtime.gpu import Gpu, check


def owning(owner: object, gpu: Gpu, release: Callable[..., object], *handles: object) -> Callable[[], object]:
    """Has `release(*handles)` called once: when the result is, or when the owner goes."""

    def finalize() -> None:
        with contextlib.suppress(DeviceError), gpu:  # After a fork or a fatal error there is nothing left to release.
            release(*handles)

    finalizer = weakref.finalize(owner, finalize)
    finalizer.atexit = False
    return finalizer


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        with gpu:
            self.handle = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        owning(self, gpu, cu.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.handle), "running on the GPU")


class Event:
    """A point in a stream. The context must be current. Streams are the driver's handles, so they may be a caller's."""

    def __init__(self, gpu: Gpu) -> None:
        self.handle = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        owning(self, gpu, cu.cuEventDestroy, self.handle)

    def record(self, stream: Any) -> None:
        check(cu.cuEventRecord(self.handle, stream), "marking a stream")

    def hold(self, stream: Any) -> None:
        """Makes what is queued on the stream from now on wait for this point. The host does not wait."""
        check(cu.cuStreamWaitEvent(stream, self.handle, 0), "ordering a stream")

    def passed(self) -> bool:
        return not cu.cuEventQuery(self.handle)[0]

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize(self.handle), "running on the GPU")


class Allocation:
    """The context must be current for its methods."""

    def __init__(self, stream: Stream, nbytes: int) -> None:
        self.nbytes, self._stream = nbytes, stream
        self.address = int(check(cu.cuMemAlloc(max(nbytes, 1)), f"allocating {nbytes / 1e6:.1f} MB on the GPU"))
        self.free = owning(self, stream.gpu, cu.cuMemFree, self.address)

    def fill(self, byte: int) -> None:
        if self.nbytes:
            check(cu.cuMemsetD8Async(self.address, byte, self.nbytes, self._stream.handle))

    def tile(self, pattern: "Allocation") -> None:
        """Fills this with copies of another, one after the other."""
        done = min(pattern.nbytes, self.nbytes)
        check(cu.cuMemcpyDtoDAsync(self.address, pattern.address, done, self._stream.handle))
        while more := min(done, self.nbytes - done):
            check(cu.cuMemcpyDtoDAsync(self.address + done, self.address, more, self._stream.handle))
            done += more

    @classmethod
    def of(cls, stream: Stream, array: NDArray[Any]) -> "Allocation":
        array, allocation = np.ascontiguousarray(array), cls(stream, array.nbytes)
        if array.nbytes:
            check(cu.cuMemcpyHtoDAsync(allocation.address, array.ctypes.data, array.nbytes, stream.handle))
            stream.synchronize()
        return allocation

    def download(self, dtype: Any) -> NDArray[Any]:
        array = np.empty(self.nbytes, np.uint8)
        check(cu.cuMemcpyDtoHAsync(array.ctypes.data, self.address, self.nbytes, self._stream.handle))
        self._stream.synchronize()
        return array.view(dtype)


class Pinned:
    """Ordinary memory that is registered with the driver, so it stays valid after `free` and in a forked child."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        try:
            pages = mmap.mmap(-1, -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise OutOfMemoryError(f"taking {nbytes / 1e6:.1f} MB of host memory failed: out of memory") from None
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes, self.nbytes = np.frombuffer(pages, np.uint8), nbytes
        self.address: int = self.bytes.ctypes.data
        self.__array_interface__ = self.bytes.__array_interface__  # So that arrays can hold a loan of it.
        registered = cu.cuMemHostRegister(self.address, self.bytes.size, 0)
        check(registered, f"pinning {nbytes / 1e6:.1f} MB of host memory")
        self.free = owning(self, gpu, lambda memory: cu.cuMemHostUnregister(memory.ctypes.data), self.bytes)
        # A driver may keep pinned pages from children, which would crash on results.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_DOFORK)


def size_class(nbytes: int) -> int:
    """At most a quarter more, so that memory that is taken for one size serves the next few too."""
    step = max(256, 1 << max(nbytes.bit_length() - 3, 0))
    return max(1, -(-nbytes // step)) * step


def copy_on_gpu(target: int, source: int, nbytes: int, stream: Any) -> None:
    if nbytes:
        check(cu.cuMemcpyDtoDAsync(target, source, nbytes, stream), "copying on the GPU")
