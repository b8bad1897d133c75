"""Runs that are queued and not waited for, so that one's transfers overlap another's kernels.

A run goes through three streams. The first fills a slot with its inputs, the plan's own copies them in and computes,
and the third brings results down from the slot.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from weldnn.errors import DeviceError
from weldnn.graph.types import Array, Shape
from weldnn.plan.plan import Plan, Port
from weldnn.runtime.arrays import GpuArray
from weldnn.runtime.executable import Executable
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Event, Pinned, Stream, owning, result_pool
from weldnn.runtime.pool import Pool
from weldnn.runtime.staging import upload

SLOTS = 3


class CopyStreams(NamedTuple):
    """A network's streams for transfers."""

    up: Stream
    down: Stream


@dataclass(frozen=True)
class Produced:
    """An input that other runs write on the GPU. `start` queues them, given where they are to write."""

    shape: Shape
    start: Callable[[GpuArray], Sequence[Job]]


Feed = Array | GpuArray | Produced


@dataclass
class Job:
    """A queued run. It is safe to drop at any time."""

    gpu: Gpu
    arrived: Event
    """Marks when the inputs have been read."""
    done: Event
    results: dict[str, Any]
    """Those on the GPU, which are valid once it is done."""
    collect: Callable[[], dict[str, Any]] | None
    """Gives those on the host, and raises a fault that a kernel found."""
    earlier: list[Job] = field(default_factory=list)
    borrowed: list[object] = field(default_factory=list)

    @property
    def needs_host(self) -> bool:
        return self.collect is not None or any(job.needs_host for job in self.earlier)

    def wait(self) -> dict[str, Any]:
        with self.gpu:
            self.done.synchronize()
        return self._finish()

    def _finish(self) -> dict[str, Any]:
        self.borrowed.clear()
        while self.earlier:
            self.earlier.pop(0)._finish()
        collect, self.collect = self.collect, None
        return self.results | collect() if collect else self.results


class _Slot:
    def __init__(self, stream: Stream, input_bytes: int, output_bytes: int, done: Event) -> None:
        self._stream, self._output_bytes = stream, output_bytes
        self.inputs = Allocation(stream, input_bytes)
        self.arrived, self.computed, self.done = Event(stream.gpu), Event(stream.gpu), done
        self.borrowed: list[object] = []
        """The caller's memory, held until the run is done."""

    @cached_property
    def staging(self) -> Pinned:
        return Pinned(self._stream.gpu, self.inputs.nbytes)

    @cached_property
    def outputs(self) -> Allocation:
        return Allocation(self._stream, self._output_bytes)

    def close(self) -> None:
        self.borrowed.clear()
        vars(self).clear()  # A traceback may still hold the slot.


class Pipeline:
    """One thread uses it at a time, with the context current."""

    def __init__(self, plan: Plan, result_bytes: int, stream: Stream, copies: CopyStreams) -> None:
        self._plan, self._result_bytes, self._stream, self._copies = plan, result_bytes, stream, copies
        self._slots: deque[_Slot] = deque()
        self._input_bytes = self._plan.block_bytes("input")
        self._events = Pool(partial(Event, stream.gpu))
        self._landings = Pool(partial(Pinned, stream.gpu, result_bytes))
        self._gpu_results = result_pool(stream, self._plan.block_bytes("output"))

    def submit(self, executable: Executable, feeds: Mapping[str, Feed], out: Mapping[str, Any], on_gpu: bool) -> Job:
        """Results go where `out` says, and the others to new arrays, on the GPU or not. Host inputs are read by now."""
        slot = self._free_slot()
        try:
            slot.borrowed = [x for x in (*feeds.values(), *out.values()) if isinstance(x, GpuArray)]
            earlier = [job for port in self._plan.inputs for job in self._fill(slot, port, feeds[port.name])]
            slot.arrived.record(self._copies.up.handle)
            slot.arrived.hold(self._stream.handle)
            for port in self._plan.inputs:
                source = slot.inputs.address + self._offset(port)
                _copy(executable.address_of(port), source, self._plan.buffers[port.buffer].nbytes, self._stream)
            executable.launch()
            results = self._leave_on_gpu(executable, slot, out, on_gpu)
            if (rest := [port for port in self._plan.outputs if port.name not in results]) or self._plan.faults:
                collect = self._bring_down(executable, slot, rest, out)
            else:
                collect = None
                slot.done.record(self._stream.handle)
        except BaseException:
            cu.cuCtxSynchronize()  # No event marks the end of what was queued, some of it by other networks.
            raise
        return Job(self._stream.gpu, slot.arrived, slot.done, results, collect, earlier, slot.borrowed)

    def close(self) -> None:
        with contextlib.suppress(DeviceError), self._stream.gpu:
            for slot in self._slots:
                slot.done.synchronize()
        while self._slots:
            self._slots.pop().close()
        self._events.close()
        for block in self._landings.close():
            block.unpin()
        self._gpu_results.close()

    def _offset(self, port: Port) -> int:
        return self._plan.buffers[port.buffer].offset

    def _free_slot(self) -> _Slot:
        if len(self._slots) == SLOTS or (self._slots and self._slots[0].done.passed()):
            self._slots[0].done.synchronize()
            self._slots.rotate(-1)
            self._slots[-1].done = self._events.lend()  # The last run's results may not be collected yet.
        else:
            self._slots.append(_Slot(self._stream, self._input_bytes, self._result_bytes, self._events.lend()))
        return self._slots[-1]

    def _fill(self, slot: _Slot, port: Port, feed: Feed) -> Sequence[Job]:
        up, offset = self._copies.up, self._offset(port)
        device = slot.inputs.address + offset
        if isinstance(feed, Produced):
            jobs = feed.start(GpuArray(port.shape, port.dtype, up.gpu, device))
            for job in jobs:
                job.done.hold(up.handle)
            return jobs
        if isinstance(feed, GpuArray):
            if feed._ready:
                feed._ready.hold(up.handle)
            _copy(device, feed._address, feed.nbytes, up)
        elif feed.size:
            staged = np.ndarray(port.shape, port.dtype, slot.staging.bytes, offset)
            upload(feed, staged, slot.staging.address + offset, device, up)
        return ()

    def _leave_on_gpu(
        self, executable: Executable, slot: _Slot, out: Mapping[str, Any], on_gpu: bool
    ) -> dict[str, Any]:
        results, loan = {}, None
        for port in self._plan.outputs:
            target = out.get(port.name)
            if target is None and on_gpu:
                loan = loan or self._gpu_results.lend()
                address = loan.address + self._offset(port)
                target = GpuArray(port.shape, port.dtype, self._stream.gpu, address, loan, slot.done)
            if isinstance(target, GpuArray):
                _copy(target._address, executable.address_of(port), target.nbytes, self._stream)
                results[port.name] = target
        return results

    def _bring_down(
        self, executable: Executable, slot: _Slot, ports: list[Port], out: Mapping[str, Any]
    ) -> Callable[[], dict[str, Any]]:
        down = self._copies.down
        transfers = executable.transfers if ports else executable.transfers[-1:]  # The last is of the fault flags.
        host, block = (landing := self._landings.lend()).address, np.asarray(landing)
        for device, offset, nbytes in transfers:
            _copy(slot.outputs.address + offset, device, nbytes, self._stream)
        slot.computed.record(self._stream.handle)
        slot.computed.hold(down.handle)
        for _, offset, nbytes in transfers:
            check(cu.cuMemcpyDtoHAsync(host + offset, slot.outputs.address + offset, nbytes, down.handle))
        slot.done.record(down.handle)
        hand_over = executable.hands_over and self._landings.lent <= 2 * SLOTS

        def collect() -> dict[str, Any]:
            executable.raise_faults(block)
            results = {}
            for port in ports:
                landed = executable.view(block, port)
                if port.name in out:
                    out[port.name][...] = landed
                results[port.name] = out[port.name] if port.name in out else landed if hand_over else landed.copy()
            return results

        return collect


def submit(
    executable: Executable, copies: CopyStreams, feeds: Mapping[str, Feed], out: Mapping[str, Any], on_gpu: bool
) -> Job:
    """Queues a run, and does not wait for it. The context must be current."""
    if not executable.pipeline:
        executable.pipeline = Pipeline(executable.plan, executable.result_bytes, executable.stream, copies)
        # If it is dropped without being closed, its kernels and memory must outlast what is queued. The finaliser
        # holds them, since those of a reference cycle run in any order.
        owning(executable, executable.gpu, lambda pipeline, _: pipeline.close(), executable.pipeline, executable.held)
    return executable.pipeline.submit(executable, feeds, out, on_gpu)


def _copy(target: int, source: int, nbytes: int, stream: Stream) -> None:
    if nbytes:
        check(cu.cuMemcpyDtoDAsync(target, source, nbytes, stream.handle), "copying on the GPU")
