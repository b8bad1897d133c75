"""Decoding batches of JPEG files with NVIDIA's nvJPEG: on the GPU's decoding engines if it has any, else on its cores.

This is the build for CUDA 12, which any driver that weldnn supports can run.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.errors import DeviceError
from weldnn.graph.types import Array
from weldnn.runtime.memory import Stream, owning

_ENGINES, _CORES = 3, 2
_INTERPOLATED_CHROMA, _INTERLEAVED_RGB = 1 << 5, 5


@functools.cache
def _library() -> Any:
    from importlib import metadata

    try:
        package = metadata.distribution("nvidia-nvjpeg-cu12")
        return ctypes.CDLL(str(package.locate_file("nvidia/nvjpeg/lib/libnvjpeg.so.12")))
    except (metadata.PackageNotFoundError, OSError) as error:
        raise DeviceError(f"nvJPEG cannot be loaded: {error}") from None


class JpegDecoder:
    """One thread uses it at a time, with the context current."""

    def __init__(self, stream: Stream) -> None:
        self._library, self._stream, self._batch = _library(), stream, 0
        self._handle, self._state = ctypes.c_void_p(), ctypes.c_void_p()
        for backend in _ENGINES, _CORES:
            status = self._library.nvjpegCreateEx(backend, None, None, _INTERPOLATED_CHROMA, ctypes.byref(self._handle))
            if not status:
                break
        else:
            raise DeviceError(f"nvJPEG cannot start on {stream.gpu.name} (status {status})")
        self.close = owning(self, stream.gpu, _destroy, self._library, self._handle, self._state, stream)
        if status := self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._state)):
            raise DeviceError(f"nvJPEG cannot make a decoder on {stream.gpu.name} (status {status})")

    def decode(self, files: Array, targets: Sequence[tuple[int, int]]) -> list[int]:
        """Queues the decoding to RGB at each address and pitch, and gives the positions of the files that it refuses.

        `files` has the address and length of each, which must last until the stream is done.
        """
        if not self._queue(files, targets):
            return []
        if (half := len(files) // 2) == 0:
            return [0]
        first = self.decode(files[:half], targets[:half])
        return first + [half + index for index in self.decode(files[half:], targets[half:])]

    def _queue(self, files: Array, targets: Sequence[tuple[int, int]]) -> int:
        self._stream.synchronize()  # The engines start to write without waiting for the stream.
        library, count = self._library, len(files)
        images = np.zeros((count, 2, 4), np.uint64)  # Each nvjpegImage_t: four planes, then their pitches.
        images[..., 0] = targets
        status, ready, self._batch = 0, self._batch == count, 0
        if not ready:
            status = library.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _INTERLEAVED_RGB)
        status = status or library.nvjpegDecodeBatched(
            self._handle,
            self._state,
            *(np.ctypeslib.as_ctypes(np.ascontiguousarray(column, np.uintp)) for column in files.T),
            ctypes.c_void_p(images.ctypes.data),
            ctypes.c_void_p(int(self._stream.handle)),
        )
        self._batch = 0 if status else count
        return status


def _destroy(library: Any, handle: ctypes.c_void_p, state: ctypes.c_void_p, stream: Stream) -> None:
    stream.synchronize()
    if state:
        library.nvjpegJpegStateDestroy(state)
    library.nvjpegDestroy(handle)
