"""An array library on the stand-in, with streams and DLPack. Its capsules are made and read by NumPy."""

import contextlib
import ctypes

import numpy as np

from tests.stand_in import install
from tests.stand_in.work import Stream

_CPU, _CUDA = 1, 2
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Allocation:
    """As in PyTorch and CuPy, dropped memory is used again as soon as the work queued on its own stream allows."""

    def __init__(self, library, nbytes):
        self._driver, self._stream = library.driver, library.driver.find(library.current, Stream)
        with self._driver.undisturbed():
            self._block = self._driver.memory.allocate(max(nbytes, 1))
        self.__array_interface__ = self._block.bytes[:nbytes].__array_interface__

    def __del__(self):
        with self._driver.undisturbed():
            self._driver.queue.finish([self._stream.last])
            self._driver.memory.free(self._block)


class _Relabelled:
    """A capsule of the stand-in's memory, as one of the host's."""

    def __init__(self, capsule):
        device = ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8)
        assert device.value == _CUDA
        device.value, self._capsule = _CPU, capsule

    def __dlpack__(self, **options):
        return self._capsule


def _unowned(view):
    """The same elements, without keeping their memory alive. Queued work does not."""
    return np.asarray(type("Unowned", (), {"__array_interface__": view.__array_interface__})())


class Array:
    def __init__(self, library, view):
        self.library, self.view, self.shape = library, view, view.shape

    def __getitem__(self, index):
        return Array(self.library, self.view[index])

    def __setitem__(self, index, source):
        self.library.queue(np.copyto, self.view[index], source.view)

    def __add__(self, number):
        result = self.library.empty(self.view)
        self.library.queue(lambda y, x: np.add(x, number, out=y), result.view, self.view)
        return result

    def __dlpack_device__(self):
        return _CUDA, 0

    def __dlpack__(self, *, stream, max_version=None):
        driver = self.library.driver
        with driver.undisturbed():
            driver.queue.append(driver.find(stream, Stream), after=[driver.find(self.library.current, Stream).last])
        return self.view.__dlpack__(max_version=max_version)


class Library:
    """It has the methods that the tests use of the real ones."""

    def __init__(self):
        self.driver, self.current = install.current, 1

    def queue(self, function, *views):
        """Calls it with the views in the current stream's turn."""
        driver, memory = self.driver, self.driver.memory
        with driver.undisturbed():
            uses = [b for view in views for b in memory.device.values() if b.holds(view.ctypes.data, 1)]
            views = [_unowned(view) for view in views]
            return driver.queue.append(driver.find(self.current, Stream), lambda: function(*views), uses)

    def empty(self, like):
        return Array(self, np.asarray(_Allocation(self, like.nbytes)).view(like.dtype).reshape(like.shape))

    def put(self, array):
        result, staged = self.empty(array), array.copy()
        self.queue(lambda view: np.copyto(view, staged), result.view)
        return result

    def get(self, array):
        result = np.empty_like(array.view)
        work = self.queue(lambda view: np.copyto(result, view), array.view)
        with self.driver.undisturbed():
            self.driver.queue.finish([work])
        return result

    def take(self, array):
        return Array(self, np.from_dlpack(_Relabelled(array.__dlpack__(stream=self.current))))

    def address(self, array):
        return array.view.ctypes.data

    def permute(self, array, order):
        return Array(self, array.view.transpose(order))

    def stream(self):
        return self.driver.register(Stream())

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def dawdle(self):
        """The stand-in's streams always do."""

    def finish(self):
        with self.driver.undisturbed():
            self.driver.cuCtxSynchronize()
