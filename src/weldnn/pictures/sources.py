"""What a caller gives, as items that can be put on a device: arrays, undecoded JPEG files and pictures on the GPU."""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.types import Array
from weldnn.net.signature import is_on_gpu
from weldnn.pictures.jpeg import SUFFIXES, Jpeg, ordinary_jpeg
from weldnn.pictures.pixels import Encoded, pixels
from weldnn.pictures.views import View

CORES = len(os.sched_getaffinity(0))
_MOST_AHEAD, _MOST_BYTES_AHEAD = 512, 256 << 20
"""How many files may wait behind one that is being decoded, and the size of all that are."""


class GpuPictures(NamedTuple):
    """A caller's array on the GPU, of one picture or several."""

    array: Any

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.array.shape))


class GpuFrame(NamedTuple):
    """A video's frame, which a decoder writes on the default stream."""

    view: View
    owner: object

    @property
    def nbytes(self) -> int:
        return self.view.size[0] * self.view.size[1] * 3 // 2


class SampledRows(NamedTuple):
    """Of a picture on the host, only the rows that resizing reads: (the input's rows, one or two, width, 3)."""

    rows: Array
    height: int

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


def sampled(picture: Array, length: int) -> Array | SampledRows:
    """Shrinking to a third or less by a whole factor, a plain bilinear filter reads the middle one or two of each so
    many rows. The others need not go up, and are most of a 1080p or 4K frame."""
    factor, left = divmod(len(picture), length)
    if left or factor < 3 or picture.strides[0] < max(map(abs, picture.strides)):
        return picture
    runs = picture.reshape(length, factor, *picture.shape[1:])
    return SampledRows(runs[:, (factor - 1) // 2 : factor // 2 + 1], len(picture))


Item = Array | Jpeg | GpuPictures | GpuFrame | InputError
"""An array is (height, width, 3), or several of those. An error stands for a picture that could not be read."""


def count_of(item: Item) -> int:
    shape: Any = item.array.shape if isinstance(item, GpuPictures) else getattr(item, "shape", ())
    return shape[0] if len(shape) == 4 else 1


def items_of(
    pictures: Iterable[Any], threads: ThreadPoolExecutor | None, keep_jpegs: bool
) -> Generator[Item, None, None]:
    """An item for each picture, in order. Files are decoded by the threads, unless they can be left as they are."""
    waiting: deque[tuple[Any, int]] = deque()
    decoding = nbytes = 0
    try:
        for picture in pictures:
            item, size = _item(picture, keep_jpegs)
            if not size and not waiting:
                yield item
                continue
            if size:
                item = threads.submit(_decoded, *item) if threads else _decoded(*item)
            waiting.append((item, size))
            decoding, nbytes = decoding + bool(size), nbytes + size
            while waiting and (
                not isinstance(first := waiting[0][0], Future)
                or first.done()
                or decoding > 2 * CORES
                or nbytes > _MOST_BYTES_AHEAD
                or len(waiting) > _MOST_AHEAD
                or isinstance(item, np.ndarray | GpuPictures)  # The caller may change it for the next picture.
            ):
                first, size = waiting.popleft()
                decoding, nbytes = decoding - bool(size), nbytes - size
                yield first.result() if isinstance(first, Future) else first
        while waiting:
            first = waiting.popleft()[0]
            yield first.result() if isinstance(first, Future) else first
    finally:
        for first, _ in waiting:
            if isinstance(first, Future):
                first.cancel()


def _item(picture: Any, keep_jpegs: bool) -> tuple[Any, int]:
    """The item and 0; or the arguments of `_decoded`, and about the size of the file."""
    if type(picture) is Jpeg:
        return picture, 0
    if isinstance(picture, str | os.PathLike):
        name = os.fsdecode(picture)
        try:
            if not (keep_jpegs and name.lower().endswith(SUFFIXES)):
                return (picture, name), os.stat(name).st_size + 1
            with open(name, "rb", buffering=0) as file:
                data = file.read()
        except (OSError, ValueError):  # `pixels` explains it.
            return (picture, name), 1
    elif isinstance(picture, Encoded):
        name, data = "the picture", bytes(picture)
    else:
        on_gpu = not isinstance(picture, np.ndarray) and is_on_gpu(picture)
        return GpuPictures(picture) if on_gpu else _decoded(picture), 0
    jpeg = ordinary_jpeg(data, name) if keep_jpegs else None
    return (jpeg, 0) if jpeg else ((data, name), len(data) + 1)


def _decoded(picture: Any, name: str | None = None) -> Array | InputError:
    try:
        return pixels(picture, name)
    except InputError as error:
        return error.with_traceback(None)
