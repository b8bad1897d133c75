"""nvJPEG's calls on the stand-in. Pillow decodes, in the stream's turn."""

import ctypes
import functools
import io

import numpy as np
from PIL import Image

from tests.stand_in.memory import at, need
from tests.stand_in.work import Stream

_BAD_JPEG, _ARCH_MISMATCH = 3, 7


class Decoding:
    """A handle or a state."""

    batch = None


class Nvjpeg:
    def __init__(self, driver):
        self.driver, self.backends, self.batches = driver, {2, 3}, []
        """`batches` has the size of each that was decoded."""
        self.refuses = lambda data: False

    def nvjpegCreateEx(self, backend, device_allocator, pinned_allocator, flags, handle):
        return self.nvjpegJpegStateCreate(None, handle) if backend in self.backends else _ARCH_MISMATCH

    def nvjpegJpegStateCreate(self, handle, state):
        need(self.driver.contexts, "no context is current")
        with self.driver.undisturbed():
            state._obj.value = self.driver.register(Decoding())
        return 0

    def nvjpegDestroy(self, handle):
        with self.driver.undisturbed():
            del self.driver.handles[handle.value]

    nvjpegJpegStateDestroy = nvjpegDestroy

    def nvjpegDecodeBatchedInitialize(self, handle, state, batch, threads, format):
        self.driver.find(state.value, Decoding).batch = batch
        return 0

    def nvjpegDecodeBatched(self, handle, state, files, lengths, images, stream):
        state, pointers = self.driver.find(state.value, Decoding), ctypes.cast(files, ctypes.POINTER(ctypes.c_void_p))
        need(state.batch == len(lengths), "it was initialised for another batch, or not since it failed")
        files = [ctypes.string_at(pointers[index], length) for index, length in enumerate(lengths)]
        if any(map(self.refuses, files)):
            state.batch = None
            return _BAD_JPEG
        self.batches.append(len(files))
        targets = at(images.value, 64 * len(files)).view(np.uint64).reshape(-1, 2, 4)[..., 0].tolist()
        with self.driver.undisturbed():
            for data, (address, pitch) in zip(files, targets, strict=True):
                rgb = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
                block = self.driver.memory.on_device(address, pitch * len(rgb))
                target = np.ndarray(rgb.shape, np.uint8, at(address, pitch * len(rgb)), strides=(pitch, 3, 1))
                write = functools.partial(np.copyto, target, rgb)
                self.driver.queue.append(self.driver.find(stream.value, Stream), write, [block])
        return 0
