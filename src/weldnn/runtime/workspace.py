"""What a network's plans share, since they run one at a time: a stream, and memory."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from cuda.bindings import driver as cu

from weldnn.errors import DeviceError
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Event, Pinned, Stream, owning, size_class
from weldnn.runtime.pool import Pool

T = TypeVar("T")


class Workspace:
    """Its memory goes with the last plan that uses it. The context must be current for its methods."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, Stream(gpu)
        self.last: Event | None = None
        """The end of the latest run, if nobody has waited for it. It may be on a caller's stream."""
        self._blocks: dict[str, WeakValueDictionary[int, Any]] = defaultdict(WeakValueDictionary)
        self._pools: WeakValueDictionary[tuple[str, int], Pool[Any]] = WeakValueDictionary()
        self._closers: WeakKeyDictionary[Pool[Any], Callable[[], object]] = WeakKeyDictionary()
        self._charged: WeakSet[Allocation] = WeakSet()

    def block(self, kind: str, nbytes: int) -> Allocation:
        """Zeros when it is new."""

        def make(size: int) -> Allocation:
            (block := Allocation(self.stream, size)).fill(0)
            self.stream.synchronize()
            return block

        return self._smallest(kind, nbytes, make)

    def staging(self, nbytes: int) -> Pinned:
        return self._smallest("staging", nbytes, partial(Pinned, self.gpu))

    def landings(self, nbytes: int) -> Pool[Pinned]:
        """For results on the host. Those that are lent when the pool goes stay valid, as ordinary memory."""
        gpu, key, unpins = self.gpu, ("landing", size_class(nbytes)), list[Callable[[], object]]()

        def make() -> Pinned:
            unpins.append((pinned := Pinned(gpu, key[1])).free)
            return pinned

        if not (pool := self._pools.get(key)):
            pool = self._pools[key] = Pool(make)
            self._closers[pool] = owning(pool, gpu, _call_each, unpins)
        return pool

    def results(self, nbytes: int, for_caller: bool) -> Pool[Allocation]:
        """For results on the GPU. When a caller drops one, work that reads it may still be queued on any stream. So
        one wait for the whole GPU frees a number of them: up to 16, or 256 MB."""
        key = "given" if for_caller else "passing", size_class(nbytes)
        if not (pool := self._pools.get(key)):
            settling = (_wait_for_gpu, max(2, min(16, (256 << 20) // key[1]))) if for_caller else (None, 0)
            pool = self._pools[key] = Pool(partial(Allocation, self.stream, key[1]), *settling)
        return pool

    def charge(self, allocations: Iterable[Allocation]) -> int:
        """The bytes of those that no earlier plan has brought."""
        new = {allocation for allocation in allocations if allocation not in self._charged}
        self._charged.update(new)
        return sum(allocation.nbytes for allocation in new)

    def enter(self, stream: Any) -> None:
        """Orders what is queued on this stream from now on after the network's earlier runs."""
        if self.last:
            self.last.hold(stream)

    def wait(self) -> None:
        with contextlib.suppress(DeviceError), self.gpu:  # After a fork or a fatal error there is nothing to wait for.
            if last := self.last:
                last.synchronize()
            self.stream.synchronize()

    def close(self) -> None:
        """Gives back what is still held, such as by a traceback."""
        self.wait()
        self.last = None
        _call_each(list(self._closers.values()))
        for block in [block for blocks in self._blocks.values() for block in blocks.values()]:
            block.free()

    def _smallest(self, kind: str, nbytes: int, make: Callable[[int], T]) -> T:
        held = dict(self._blocks[kind])
        if (size := min((size for size in held if size >= nbytes), default=size_class(nbytes))) not in held:
            held[size] = self._blocks[kind][size] = make(size)
        return held[size]


def _wait_for_gpu() -> None:
    check(cu.cuCtxSynchronize(), "running on the GPU")


def _call_each(functions: Iterable[Callable[[], object]]) -> None:
    for function in functions:
        function()
