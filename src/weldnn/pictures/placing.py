"""Bringing a group of pictures to the GPU's memory, decoding those that need it, on a stream of its own."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weldnn.errors import DeviceError, InputError
from weldnn.graph.ops.preprocessing import COLUMNS
from weldnn.graph.types import INT64, Array, Shape
from weldnn.pictures.jpeg import Jpeg, places_of
from weldnn.pictures.pixels import pixels
from weldnn.pictures.sources import CORES, GpuFrame, GpuPictures, Item, SampledRows
from weldnn.pictures.views import EXIF_TURNS, NOTHING, Placed, View, views_of
from weldnn.plan.plan import aligned
from weldnn.runtime.arrays import DEFAULT_STREAM, Borrower, OwnArray
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Event, Pinned, Stream, copy_on_gpu
from weldnn.runtime.nvjpeg import JpegDecoder
from weldnn.runtime.pool import Pool
from weldnn.runtime.staging import upload

_MOST_GROUP_BYTES = 512 << 20
_MOST_REFUSED = 64
"""If the GPU's decoder takes none of more files than these, the fault is its own."""


class Placer:
    def __init__(self, gpu: Gpu, threads: ThreadPoolExecutor, decodes: bool) -> None:
        """With `decodes` the GPU decodes JPEG files, and without it the threads do."""
        self.group_bytes = min(_MOST_GROUP_BYTES, gpu.memory // 32)
        self._gpu, self._stream, self._threads, self._decodes = gpu, Stream(gpu), threads, decodes
        self._lock, self._events = threading.Lock(), Pool(partial(Event, gpu))
        self._pools: dict[bool, tuple[int, Pool[Any]]] = {}
        self._decoder: JpegDecoder | None = None
        self._closed = False
        with gpu:
            self._borrower = Borrower(gpu)

    def place(self, items: Sequence[Item], table_of: Callable[[list[View]], Array], rows: int) -> Placed:
        """Callers' arrays have been read on return."""
        with self._lock, self._gpu:
            if self._closed:
                raise InputError("the network is closed")
            try:
                return self._place(items, table_of, rows)
            except BaseException:
                cu.cuStreamSynchronize(self._stream.handle)  # What is queued uses memory that is about to be let go.
                raise

    def start_decoder(self) -> JpegDecoder | None:
        if self._decodes and not self._decoder:
            try:
                with self._gpu:
                    self._decoder = JpegDecoder(self._stream)
            except DeviceError as error:
                self._give_up(error)
        return self._decoder if self._decodes else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if not self._gpu.inherited:
                with self._gpu:
                    cu.cuStreamSynchronize(self._stream.handle)
            if self._decoder:
                self._decoder.close()
            self._pools.clear()
            self._events.close()

    def _give_up(self, reason: object) -> None:
        self._decodes = False
        warnings.warn(f"JPEG files are decoded on the CPU: {reason}", RuntimeWarning, stacklevel=1)

    def _place(self, items: Sequence[Any], table_of: Callable[[list[View]], Array], rows: int) -> Placed:
        stream, jpegs = self._stream, [index for index, item in enumerate(items) if type(item) is Jpeg]
        decoder = self.start_decoder() if jpegs else None
        borrowed = {i: self._borrowed(item) for i, item in enumerate(items) if type(item) is GpuPictures}
        # What comes through the host lies first, at the same offsets on both sides.
        on_host = [index for index, item in enumerate(items) if isinstance(item, np.ndarray | SampledRows)] + jpegs * (
            not decoder
        )
        offsets, end = {}, aligned(rows * COLUMNS * INT64.itemsize)
        for index in on_host:
            offsets[index], end = end, end + aligned(items[index].nbytes)
        pinned = self._memory(True, end)
        for index in [*(jpegs if decoder else ()), *borrowed]:
            offsets[index], end = end, end + aligned(borrowed[index][1] if index in borrowed else items[index].nbytes)
        block = self._memory(False, end)

        if decoder:
            targets = [(block.address + offsets[index], 3 * items[index].width) for index in jpegs]
            refused = {jpegs[at] for at in decoder.decode(places_of([items[index] for index in jpegs]), targets)}
            if len(refused) == len(jpegs) > _MOST_REFUSED:
                self._give_up("nvJPEG refuses them all")
        else:
            refused = self._decode_on_host({index: (items[index], offsets[index]) for index in jpegs}, pinned, block)
        views, faults = list[View](), dict[int, InputError]()
        for index, item in enumerate(items):
            address = block.address + offsets.get(index, 0)
            if index in refused:
                item = self._decode_with_pillow(item, address)
            if type(item) is Jpeg:
                view = View.of(address, item.height, item.width, 3 * item.width, 3, 1)
                views.append(view if item.orientation == 1 else view.turned(*EXIF_TURNS[item.orientation]))
            elif type(item) is GpuFrame:
                views.append(item.view)
            elif isinstance(item, InputError):
                faults[len(views)] = item
                views.append(NOTHING)
            elif index in borrowed:
                start, nbytes, described, _ = borrowed[index]
                copy_on_gpu(address, start, nbytes, stream.handle)
                views += views_of(address + described.address - start, described.shape, described.strides)
            elif type(item) is SampledRows:
                start, (runs, each, width, _), (run, _, *steps) = self._uploaded(
                    item.rows, pinned, offsets[index], address
                )
                views.append(
                    View.of(start, runs * each, width, run // each, *steps)._replace(shown=(item.height, width))
                )
            else:
                views += views_of(*self._uploaded(item, pinned, offsets[index], address))
        if any(type(item) is GpuFrame for item in items):
            self._borrower.follow(DEFAULT_STREAM, int(stream.handle))
        upload(table := table_of(views), pinned, 0, block.address, stream)
        (ready := self._events.lend()).record(stream.handle)
        if borrowed:
            ready.synchronize()
        owners = block, pinned, [item for item in items if type(item) in (Jpeg, GpuFrame)]
        return Placed(table, len(views), faults, OwnArray(table.shape, INT64, self._gpu, block.address, owners, ready))

    def _memory(self, pinned: bool, nbytes: int) -> Any:
        """From a pool whose blocks are as large as the largest group so far, and a little more."""
        if self._pools.get(pinned, (0,))[0] < nbytes:
            size = max(nbytes + nbytes // 4, 1 << 20)
            make = partial(Pinned, self._gpu, size) if pinned else partial(Allocation, self._stream, size)
            self._stream.synchronize()
            self._pools[pinned] = size, Pool[Any](make)
        return self._pools[pinned][1].lend()

    def _uploaded(self, array: Array, pinned: Pinned, offset: int, address: int) -> tuple[int, Shape, Shape]:
        """It goes as it lies, so a view with its channels reversed or its axes turned costs no more.

        Gives its address, shape and strides there.
        """
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        forwards = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)
        upload(lying := array[forwards].transpose(order), pinned, offset, address, self._stream)
        copy = np.ndarray(lying.shape, np.uint8, pinned.bytes, offset).transpose(np.argsort(order))[forwards]
        return address + copy.ctypes.data - pinned.address - offset, copy.shape, copy.strides

    def _decode_on_host(self, jpegs: dict[int, tuple[Jpeg, int]], pinned: Pinned, block: Allocation) -> set[int]:
        """Straight into pinned memory. Gives those that the decoder finds fault with."""
        if not jpegs:
            return set()
        import simplejpeg

        left, refused = iter(jpegs.items()), set()

        def decode(_: int) -> None:
            for index, (jpeg, offset) in left:
                try:
                    simplejpeg.decode_jpeg(jpeg.encoded, buffer=pinned.bytes[offset : offset + jpeg.nbytes])
                except ValueError:
                    refused.add(index)

        list(self._threads.map(decode, range(min(CORES, len(jpegs)))))
        (_, start), (last, end) = jpegs[min(jpegs)], jpegs[max(jpegs)]
        nbytes = end + last.nbytes - start
        check(cu.cuMemcpyHtoDAsync(block.address + start, pinned.address + start, nbytes, self._stream.handle))
        return refused

    def _decode_with_pillow(self, jpeg: Jpeg, address: int) -> Jpeg | InputError:
        try:
            upright = np.ascontiguousarray(pixels(jpeg.encoded, jpeg.name))
        except InputError as error:
            return error.with_traceback(None)
        if upright.nbytes != jpeg.nbytes:
            return InputError(f"{jpeg.name}: cannot decode the picture: its headers disagree about its size")
        check(cu.cuMemcpyHtoDAsync(address, upright.ctypes.data, upright.nbytes, self._stream.handle))
        self._stream.synchronize()
        return jpeg._replace(height=upright.shape[0], width=upright.shape[1], orientation=1)

    def _borrowed(self, pictures: GpuPictures) -> tuple[int, int, Any, object]:
        """The address and length of the bytes that it spans, itself with three channels, and what keeps it there."""
        described, owner = self._borrower.describe(pictures.array, int(self._stream.handle), "a picture")
        shape = described.shape if len(described.shape) > 2 else (*described.shape, 1)
        if described.dtype != np.uint8 or len(shape) not in (3, 4) or shape[-1] not in (1, 3) or 0 in shape:
            raise InputError(
                "a picture on the GPU is uint8 of shape (height, width) or (height, width, 1 or 3), not "
                f"{described.dtype} of {described.shape}; a view with its axes permuted will do"
            )
        dense = np.cumprod((1, *shape[:0:-1]))[::-1].tolist()
        strides = [step * (n > 1) for n, step in zip(shape, (*(described.strides or dense), 0), strict=False)]
        reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
        start = described.address + sum(min(reach, 0) for reach in reaches)
        return start, sum(map(abs, reaches)) + 1, described._replace(shape=shape, strides=tuple(strides)), owner
