"""A plan with its memory and its CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from weldnn.errors import DeviceError, InputError
from weldnn.plan.kernel import Kernel
from weldnn.plan.plan import BufferKind, Launch, Plan, Port
from weldnn.runtime.gpu import check
from weldnn.runtime.graph import Function, LaunchGraph
from weldnn.runtime.memory import Allocation, Pinned, Stream
from weldnn.runtime.pool import Pool
from weldnn.runtime.staging import upload

_COPIED_RESULTS = 1 << 17
"""Up to this many bytes, results are copied out of pinned memory. Larger ones stay in it."""
_MOST_LENT = 3


def chain(launch: Launch, count: int) -> list[Launch]:
    """A launch repeated, each time after the last."""
    return [replace(launch, after=(index - 1,) if index else ()) for index in range(count)]


class Executable:
    """With `isolate`, every activation has its own allocation, filled with NaN."""

    def __init__(
        self,
        stream: Stream,
        plan: Plan,
        functions: Mapping[Kernel, Function],
        constants: Mapping[str, Allocation],
        isolate: bool = False,
    ) -> None:
        self.plan, self.stream, self.gpu = plan, stream, stream.gpu
        self.functions, self.constants = dict(functions), dict(constants)
        self._blocks: dict[object, Allocation] = {}
        kinds: tuple[BufferKind, ...] = "input", "output", "arena", "counter"
        self.nbytes = sum(map(plan.block_bytes, kinds))
        with self.gpu:
            self._addresses = [self._address(index, isolate) for index in range(len(plan.buffers))]
            self._upload = Pinned(self.gpu, plan.block_bytes("input"))
            self._fault_flags = Allocation(stream, 4 * len(plan.faults)) if plan.faults else None
            self.graph = self.graph_of(plan.launches)
        self.held = self.functions, self.constants, self._blocks, self._fault_flags
        self._staged = [self.view(self._upload.bytes, port) for port in plan.inputs]
        self.output_names = [port.name for port in plan.outputs]
        # Isolated outputs lie apart, and each needs its own transfer.
        ports = [port for port in plan.outputs if plan.buffers[port.buffer].nbytes]
        spans = [(self.address_of(p), plan.buffers[p.buffer].offset, plan.buffers[p.buffer].nbytes) for p in ports]
        whole = self._blocks.get("output")
        self.transfers = [(whole.address, 0, whole.nbytes)] if whole and spans else spans
        """The address, offset and length of each piece of a block of results, in which fault flags follow outputs."""
        self._output_bytes = plan.block_bytes("output")
        self.result_bytes = self._output_bytes + 4 * len(plan.faults)
        if self._fault_flags:
            self.transfers.append((self._fault_flags.address, self._output_bytes, self._fault_flags.nbytes))
        self.hands_over = self._output_bytes > _COPIED_RESULTS
        self._download: Pinned | None = None
        self._results = Pool(partial(Pinned, self.gpu, self.result_bytes))
        self.pipeline: Any = None
        """Its queued runs, once there are any."""

    def _address(self, index: int, isolate: bool) -> int:
        buffer = self.plan.buffers[index]
        if buffer.kind == "constant":
            return self.constants[buffer.key].address
        key = index if isolate else buffer.kind
        if key not in self._blocks:
            block = Allocation(self.stream, buffer.nbytes if isolate else self.plan.block_bytes(buffer.kind))
            block.fill(0xFF if isolate and buffer.kind != "counter" else 0)
            self._blocks[key] = block
        return self._blocks[key].address + (0 if isolate else buffer.offset)

    def address_of(self, port: Port) -> int:
        return self._addresses[port.buffer]

    def view(self, block: NDArray[np.uint8], port: Port) -> NDArray[Any]:
        return np.ndarray(port.shape, port.dtype, block, self.plan.buffers[port.buffer].offset)

    def graph_of(self, launches: Sequence[Launch]) -> LaunchGraph:
        """Other launches on the same memory. The context must be current."""
        faults = self._fault_flags.address if self._fault_flags else 0
        return LaunchGraph(self.stream, launches, self.functions, self._addresses, faults)

    def reschedule(self, plan: Plan) -> None:
        """Takes the same plan with other `Schedule` flags. The context must be current."""
        if plan.launches != self.plan.launches:
            self.plan, self.graph = plan, self.graph_of(plan.launches)

    def launch(self) -> None:
        """The context must be current."""
        if self._fault_flags:
            self._fault_flags.fill(0)
        self.graph.launch()

    def raise_faults(self, block: NDArray[np.uint8]) -> None:
        if self.plan.faults and (raised := block[self._output_bytes : self.result_bytes].view(np.int32)).any():
            raise InputError(self.plan.faults[raised.argmax()])

    def _send(self, feeds: Mapping[str, NDArray[Any]]) -> None:
        for port, staged in zip(self.plan.inputs, self._staged, strict=True):
            host = self._upload.address + self.plan.buffers[port.buffer].offset
            upload(feeds[port.name], staged, host, self._addresses[port.buffer], self.stream)

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self.gpu:
            self._send(feeds)
            self.launch()
            if not (lends := self.hands_over and self._results.lent < _MOST_LENT) and not self._download:
                self._download = Pinned(self.gpu, self.result_bytes)
            landing: Any = self._results.lend() if lends else self._download
            host, block = landing.address, np.asarray(landing) if lends else landing.bytes
            for device, offset, nbytes in self.transfers:
                check(cu.cuMemcpyDtoHAsync(host + offset, device, nbytes, self.stream.handle))
            self.stream.synchronize()
        self.raise_faults(block)
        if lends:
            return {port.name: self.view(block, port) for port in self.plan.outputs}
        return {port.name: self.view(block, port).copy() for port in self.plan.outputs}

    def gpu_seconds(self, feeds: Mapping[str, NDArray[Any]], runs: int = 100) -> float:
        """The median time of the CUDA graph alone, with inputs and outputs on the GPU."""
        with self.gpu:
            self._send(feeds)
            return self.graph.seconds(runs, warm_ups=3)

    def profile(self, feeds: Mapping[str, NDArray[Any]], repeats: int = 10) -> list[tuple[tuple[str, ...], float]]:
        """Each launch's time when it is repeated back to back. They go in order, so each has its real inputs."""
        with self.gpu:
            self._send(feeds)
            return [(one.names, self.graph_of(chain(one, repeats)).seconds(3) / repeats) for one in self.plan.launches]

    def close(self) -> None:
        with contextlib.suppress(DeviceError), self.gpu:  # After a fork or a fatal error there is nothing to wait for.
            cu.cuStreamSynchronize(self.stream.handle)
        if self.pipeline:
            self.pipeline.close()
            self.pipeline = None
        self.graph.close()
        for block in filter(None, (*self._blocks.values(), self._fault_flags)):
            block.free()
        for pinned in filter(None, (self._upload, self._download, *self._results.close())):
            pinned.unpin()
        self.constants.clear()
        self.functions.clear()
