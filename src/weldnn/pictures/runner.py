"""The steps from pictures to results. A pipeline takes them in turn, and a job runs each in a thread of its own."""

import functools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.ops.preprocessing import SHOWN, SPANS, Preprocessing, spans
from weldnn.graph.types import BOOL, Array, Shape
from weldnn.net.network import Net, start
from weldnn.pictures.jpeg import Jpeg
from weldnn.pictures.sources import CORES, GpuPictures, Item, count_of, items_of, sampled
from weldnn.pictures.stated import Sizing
from weldnn.pictures.views import NOTHING, Placed, View, table_of, views_of

if TYPE_CHECKING:
    from weldnn.pictures.placing import Placer
    from weldnn.runtime.gpu import Gpu

TABLE = "pictures"
SIDES = "height", "width"
"""The inputs whose lengths are the network's size, if that follows the picture's."""
_DECODED_AT_ONCE = 256
"""JPEG files, whatever the network's batch."""
_HOST_GROUP_BYTES = 512 << 20


class Runner:
    def __init__(
        self,
        net: Net,
        gpu: "Gpu | None",
        batch: int,
        settings: Preprocessing,
        sizing: Sizing | None,
        decodes: bool,
        results: Any,
    ) -> None:
        """With `decodes` the GPU decodes what it can. `results` is the pipeline's method that reads the outputs."""
        self.net, self.gpu, self.batch, self.decodes = net, gpu, batch, decodes
        self.decoded_at_once = _DECODED_AT_ONCE
        self.tiled: Callable[[Runner, Placed], Callable[[], list[Any]]] | None = None
        """What takes the place of `start`, if pictures run in tiles."""
        self._settings, self._sizing, self._results = settings, sizing, weakref.WeakMethod[Any](results)
        self._threads = ThreadPoolExecutor(CORES, "weldnn-decode")
        self._placer: Placer | None = None
        if gpu:
            from weldnn.pictures import placing

            self._placer = placing.Placer(gpu, self._threads, decodes)

    def start_decoder(self) -> None:
        """Otherwise the first JPEG file does."""
        if self._placer:
            self._placer.start_decoder()

    def read(self, pictures: Iterable[Any], decoded: bool = False, alone: bool = False) -> Generator[Item, None, None]:
        """With `decoded`, every file becomes an array."""
        return items_of(pictures, None if alone else self._threads, bool(self.gpu) and not decoded)

    def grouped(self, things: Iterable[Any], item_of: Callable[[Any], Any] = lambda item: item) -> Iterator[list[Any]]:
        """In groups that are placed together: whole batches, unless those would take too much memory."""
        group, count, nbytes = [], 0, 0
        most = self._placer.group_bytes if self._placer else _HOST_GROUP_BYTES
        for thing in things:
            group.append(thing)
            if type(item := item_of(thing)) is Jpeg:
                count, nbytes = count + 1, nbytes + item.nbytes
                full = count >= self.decoded_at_once and not count % self.batch
            elif item is not None:
                count, nbytes = count + count_of(item), nbytes + getattr(item, "nbytes", 0)
                full = not count % self.batch
            if item is not None and (full or nbytes >= most):
                yield group
                group, count, nbytes = [], 0, 0
        if group:
            yield group

    def place(self, items: Sequence[Any], steady: bool = False) -> Placed:
        """A last, smaller batch is filled up to a power of two, so that there are few plans; with `steady`, to a whole
        batch, so that there is one, and a picture's result does not depend on its place."""
        count = sum(map(count_of, items))
        if left := count % self.batch:
            count += (self.batch if steady else min(self.batch, 1 << (left - 1).bit_length())) - left if self.gpu else 0
        table = functools.partial(table_of, rows=count, spans=self._spans)
        if self._placer:
            if not (self._settings.antialias or self._settings.cubic or self.tiled):
                items = [
                    sampled(x, self._spans(x.shape[:2])[1]) if type(x) is np.ndarray and x.ndim == 3 else x
                    for x in items
                ]
            return self._placer.place(items, table, count)
        views, faults = list[View](), dict[int, InputError]()
        for item in items:
            if isinstance(item, GpuPictures):
                raise InputError("a picture is on a GPU, but the network is not")
            if isinstance(item, InputError):
                faults[len(views)] = item
            views += [NOTHING] if isinstance(item, InputError) else views_of(item.ctypes.data, item.shape, item.strides)
        return Placed(rows := table(views), len(views), faults, rows, items)

    def start(self, placed: Placed) -> Callable[[], list[Any]]:
        """Begins the runs, and gives the function that finishes them: with a result or an error for each picture."""
        if self.tiled:
            return self.tiled(self, placed)
        firsts = range(0, placed.pictures, self.batch) if len(placed.faults) < placed.pictures else ()
        table, faults, most = placed.table[: placed.pictures], placed.faults, self.batch
        runs = [self.begin(_rows(placed.on_device, first, most), table[first : first + most]) for first in firsts]

        def finish() -> list[Any]:
            found = [one for run in runs for one in run()]
            return [faults.get(row) or found[row] for row in range(len(table))] if faults else found

        return finish

    def begin(self, table: Any, used: Array) -> Callable[[], list[Any]]:
        """The same for one run. `used` has the first rows of its table, on the host."""
        feeds, results = {TABLE: table}, self._results()
        assert results
        if self._sizing:
            size = self._size(tuple(used[0, SHOWN:SPANS].tolist())) if used[0, SHOWN] else self._settings.size
            feeds |= {name: np.zeros(n, BOOL) for name, n in zip(SIDES, size, strict=True)}  # type: ignore[arg-type]
        run = start(self.net, feeds)
        return lambda: results(run(), used)

    def _size(self, picture: Any) -> Any:
        return self._sizing(picture) if self._sizing else self._settings.size

    def _spans(self, picture: tuple[int, int]) -> Shape:
        return spans(self._settings, picture, self._size(picture))

    def close(self) -> None:
        self.net.outputs = []  # Closing would work them out, for nobody.
        self.net.close()
        if self._placer:
            self._placer.close()
        self._threads.shutdown(cancel_futures=True)


def _rows(table: Any, first: int, most: int) -> Any:
    if isinstance(table, np.ndarray):
        return table[first : first + most]
    from weldnn.runtime.arrays import rows

    return rows(table, first, min(most, table.shape[0] - first))
