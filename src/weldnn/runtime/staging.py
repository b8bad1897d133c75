"""Host arrays on their way to the GPU, through pinned memory.

One core copies about 10 GB a second, which is less than a fast network takes in. So threads share a large copy, and
each piece goes up while later ones are copied. The locks and the queue are those written in C, which a Ctrl-C cannot
leave half taken.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

import numpy as np
from cuda.bindings import driver as cu

from weldnn.graph.types import Array
from weldnn.runtime.gpu import check
from weldnn.runtime.memory import Pinned, Stream

_PIECE = 1 << 20
_MOST_PIECES = 8
_HELPERS = min(_MOST_PIECES, len(os.sched_getaffinity(0))) - 1


class _Piece:
    """Whichever thread comes to it first copies it."""

    def __init__(self, target: Array, source: Array) -> None:
        self.nbytes, self._lock, self._left = target.nbytes, threading.Lock(), [(target, source)]

    def copy(self) -> None:
        with self._lock:
            if self._left:
                self._left[0][0][...] = self._left[0][1]
                self._left.clear()

    def cancel(self) -> None:
        with self._lock:
            self._left.clear()


@cache
def _helpers() -> SimpleQueue[_Piece]:
    waiting = SimpleQueue[_Piece]()

    def serve() -> None:
        while True:
            with contextlib.suppress(Exception):  # The caller meets it again.
                waiting.get().copy()

    with contextlib.suppress(RuntimeError):  # No thread can start once the main one has ended.
        for _ in range(_HELPERS):
            threading.Thread(target=serve, name="weldnn-copy", daemon=True).start()
    return waiting


def copy_in_pieces(target: Array, source: Array, written: Callable[[int, int], object]) -> None:
    """Tells `written` the offset and length in bytes of each piece of the dense target, in order, as soon as it is."""
    if source.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
    while source.ndim > 1 and len(source) == 1:
        target, source = target[0], source[0]
    step = -(-len(source) // min(_MOST_PIECES, -(-source.nbytes // _PIECE)))
    pieces = [_Piece(target[at : at + step], source[at : at + step]) for at in range(0, len(source), step)]
    try:
        for piece in pieces[1:] if _HELPERS else ():
            _helpers().put(piece)
        for index, piece in enumerate(pieces):
            piece.copy()
            written(index * pieces[0].nbytes, piece.nbytes)
    except BaseException:
        for piece in pieces:  # Or they would write over the next run's input.
            piece.cancel()
        raise


def upload(source: Array, staging: Pinned, at: int, device: int, stream: Stream) -> None:
    """Queues the transfer of an array by way of `staging`, from byte `at` on. It has been read on return."""
    staged: Array = np.ndarray(source.shape, source.dtype, staging.bytes, at)

    def send(offset: int, nbytes: int) -> None:
        check(cu.cuMemcpyHtoDAsync(device + offset, staging.address + at + offset, nbytes, stream.handle))

    if source.nbytes > _PIECE:
        copy_in_pieces(staged, source, send)
    elif source.size:
        staged[...] = source
        send(0, source.nbytes)
