"""Runs that are queued and not waited for, so that one's transfers overlap another's kernels.

A run goes through up to three streams. The first fills a slot with its inputs from the host. The network's own, or a
caller's, copies the inputs in and computes. The third brings results down from the slot.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weldnn.errors import DeviceError
from weldnn.graph.types import Array, Shape
from weldnn.plan.plan import aligned
from weldnn.runtime.arrays import GpuArray
from weldnn.runtime.executable import Executable, collector
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Event, Pinned, Stream, copy_on_gpu, owning, size_class
from weldnn.runtime.pool import Pool
from weldnn.runtime.staging import upload
from weldnn.runtime.workspace import Workspace

SLOTS = 3

Feed = Array | GpuArray


@dataclass
class Job:
    """A queued run. It is safe to drop at any time."""

    gpu: Gpu
    done: Event
    results: dict[str, Any]
    """Those on the GPU, which are valid once it is done."""
    collect: Callable[[], dict[str, Any]] | None = None
    """Gives those on the host, and raises a fault that a kernel found."""
    borrowed: list[object] = field(default_factory=list)

    def wait(self) -> dict[str, Any]:
        with self.gpu:
            self.done.synchronize()
        self.borrowed.clear()
        collect, self.collect = self.collect, None
        return self.results | collect() if collect else self.results


class _Slot:
    def __init__(self, stream: Stream, done: Event) -> None:
        self._stream, self._memory = stream, dict[str, Any]()
        self.arrived, self.done = Event(stream.gpu), done
        self.borrowed: list[object] = []
        """Memory that the run needs until it is done."""

    def memory(self, use: str, nbytes: int) -> Any:
        if use not in self._memory or self._memory[use].nbytes < nbytes:
            self._memory.pop(use, None)
            size = size_class(nbytes)
            self._memory[use] = Pinned(self._stream.gpu, size) if use == "staging" else Allocation(self._stream, size)
        return self._memory[use]

    def close(self) -> None:
        self.borrowed.clear()
        while self._memory:
            self._memory.popitem()[1].free()  # A traceback may still hold it.


class Pipeline:
    """One thread uses it at a time, with the context current."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._gpu = workspace, workspace.gpu
        self.own, self.up, self._down = workspace.stream, Stream(self._gpu), Stream(self._gpu)
        self._slots: deque[_Slot] = deque()
        self._events = Pool(partial(Event, self._gpu))
        self._stacks: dict[int, Pool[Allocation]] = {}
        self.close = owning(self, self._gpu, _close, self._slots, self._events, self._stacks)

    def submit(
        self,
        executable: Executable,
        feeds: Mapping[str, Feed],
        out: Mapping[str, Any],
        on_gpu: Collection[str],
        stream: int | None = None,
        *,
        read_now: bool = False,
        for_caller: bool = True,
    ) -> Job:
        """Results go where `out` says, and the others to new arrays: those named in `on_gpu` there, the rest on the
        host. Inputs on the host have been read on return, and with `read_now` all have."""
        slot, plan, work = self._free_slot(), executable.plan, self.own.handle if stream is None else stream
        try:
            slot.borrowed = [feeds, out]
            sources = self._sources(executable, slot, feeds, work, read_now)
            self._workspace.enter(work)
            for port, source in zip(plan.inputs, sources, strict=True):
                copy_on_gpu(executable.address_of(port), source, plan.buffers[port.buffer].nbytes, work)
            executable.launch(work)
            results, loan = {}, None
            for port in plan.outputs:
                buffer, target = plan.buffers[port.buffer], out.get(port.name)
                if target is None and port.name in on_gpu:
                    loan = loan or executable.results(for_caller).lend()
                    target = GpuArray(port.shape, port.dtype, self._gpu, loan.address + buffer.offset, loan, slot.done)
                if isinstance(target, GpuArray):
                    copy_on_gpu(target._address, executable.address_of(port), buffer.nbytes, work)
                    results[port.name] = target
            if len(results) < len(plan.outputs) or plan.faults:
                rest = tuple(name for name in executable.output_names if name not in results)
                collect = self._bring_down(executable, slot, rest, out, work)
            else:
                collect, self._workspace.last = None, slot.done
                slot.done.record(work)
            if read_now:
                slot.arrived.synchronize()
        except BaseException:
            cu.cuCtxSynchronize()  # No event marks the end of what was queued.
            raise
        return Job(self._gpu, slot.done, results, collect, slot.borrowed)

    def stack(self, items: Sequence[GpuArray], shape: Shape) -> GpuArray:
        """Arrays that runs have left, one after another at the start of a new one, for later runs to read."""
        size = size_class(nbytes := items[0].nbytes * shape[0])
        if size not in self._stacks:
            self._stacks[size] = self._workspace.results(nbytes, for_caller=False)
        loan = self._stacks[size].lend()
        self._workspace.enter(self.own.handle)
        for index, item in enumerate(items):
            copy_on_gpu(loan.address + index * item.nbytes, item._address, item.nbytes, self.own.handle)
        self.own.synchronize()
        return GpuArray(shape, items[0].dtype, self._gpu, loan.address, loan)

    def deliver(self, source: GpuArray, target: Any) -> Any:
        """Copies a complete result to a buffer, or to a new host array, and waits for that."""
        if isinstance(target, GpuArray):
            copy_on_gpu(target._address, source._address, source.nbytes, self.own.handle)
            self.own.synchronize()
            return target
        array = np.empty(source.shape, source.dtype)
        if source.nbytes:
            check(cu.cuMemcpyDtoHAsync(array.ctypes.data, source._address, source.nbytes, self.own.handle))
            self.own.synchronize()
        if target is None:
            return array
        target[...] = array
        return target

    def _free_slot(self) -> _Slot:
        if len(self._slots) == SLOTS or (self._slots and self._slots[0].done.passed()):
            self._slots[0].done.synchronize()
            self._slots.rotate(-1)
            self._slots[-1].done = self._events.lend()  # The last run's results may not be collected yet.
        else:
            self._slots.append(_Slot(self.own, self._events.lend()))
        return self._slots[-1]

    def _sources(
        self, executable: Executable, slot: _Slot, feeds: Mapping[str, Feed], work: Any, read_now: bool
    ) -> list[int]:
        """Where each input lies on the GPU, by the time that `work` comes to it."""
        given = [feeds[port.name] for port in executable.plan.inputs]
        staged = [feed for feed in given if read_now or not isinstance(feed, GpuArray)]
        sources, offset, room = [], 0, sum(aligned(feed.nbytes) for feed in staged)
        for feed in given:
            if isinstance(feed, GpuArray) and feed._ready:
                feed._ready.hold(self.up.handle if read_now else work)
            if isinstance(feed, GpuArray) and not read_now:
                sources.append(feed._address)
                continue
            sources.append(slot.memory("inputs", room).address + offset)
            if isinstance(feed, GpuArray):
                copy_on_gpu(sources[-1], feed._address, feed.nbytes, self.up.handle)
            else:
                upload(feed, slot.memory("staging", room), offset, sources[-1], self.up)
            offset += aligned(feed.nbytes)
        if staged:
            slot.arrived.record(self.up.handle)
            slot.arrived.hold(work)
        return sources

    def _bring_down(
        self, executable: Executable, slot: _Slot, names: tuple[str, ...], out: Mapping[str, Any], work: Any
    ) -> Callable[[], dict[str, Any]]:
        download, down = executable.download(names), self._down.handle
        landing, waiting = download.landings.lend(), slot.memory("outputs", download.nbytes).address
        for device, offset, nbytes in download.transfers:
            copy_on_gpu(waiting + offset, device, nbytes, work)
        computed = self._events.lend()
        computed.record(work)
        computed.hold(down)
        for _, offset, nbytes in download.transfers:
            check(cu.cuMemcpyDtoHAsync(landing.address + offset, waiting + offset, nbytes, down))
        slot.done.record(down)
        slot.borrowed += landing, download
        self._workspace.last, landed = computed, collector(executable.plan, download, landing)

        def collect() -> dict[str, Any]:
            results = landed()
            for name in results.keys() & out.keys():
                out[name][...], results[name] = results[name], out[name]
            return results

        return collect


def _close(slots: deque[_Slot], events: Pool[Event], stacks: dict[int, Any]) -> None:
    with contextlib.suppress(DeviceError):
        for slot in slots:
            slot.done.synchronize()
    while slots:
        slots.pop().close()
    events.close()
    stacks.clear()
