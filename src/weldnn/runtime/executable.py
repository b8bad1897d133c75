"""A plan with its memory and its CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from weldnn.errors import InputError
from weldnn.plan.kernel import Kernel
from weldnn.plan.plan import Launch, Plan, Port, aligned
from weldnn.runtime.gpu import check
from weldnn.runtime.graph import Function, LaunchGraph
from weldnn.runtime.memory import Allocation, Pinned, owning
from weldnn.runtime.pool import Pool
from weldnn.runtime.staging import upload
from weldnn.runtime.workspace import Workspace

_COPIED_RESULTS = 1 << 17
"""Up to this many bytes, results are copied out of pinned memory. Larger ones stay in it."""
_MOST_LENT = 6
_LAUNCH_BYTES = 16 << 10
"""About what a launch takes in its plan and its CUDA graph, on the host and the GPU."""


class Download(NamedTuple):
    """How some outputs, and the fault flags after them, come to a block on the host."""

    transfers: list[tuple[int, int, int]]
    """Each has an address on the GPU, an offset in the block and a length."""
    ports: list[tuple[Port, int]]
    faults: int
    nbytes: int
    landings: Pool[Pinned]


def chain(launch: Launch, count: int) -> list[Launch]:
    """A launch repeated, each time after the last."""
    return [replace(launch, after=(index - 1,) if index else ()) for index in range(count)]


class Executable:
    """With `isolate`, every activation has its own allocation, filled with NaN."""

    def __init__(
        self,
        workspace: Workspace,
        plan: Plan,
        functions: Mapping[Kernel, Function],
        constants: Mapping[str, Allocation],
        isolate: bool = False,
    ) -> None:
        self.plan, self.workspace, self.stream, self.gpu = plan, workspace, workspace.stream, workspace.gpu
        self.functions, self.constants = dict(functions), dict(constants)
        self._blocks: dict[object, Allocation] = {}
        self._taken: dict[object, Any] = {}
        """What its runs have taken from the workspace."""
        with self.gpu:
            self._addresses = [self._address(index, isolate) for index in range(len(plan.buffers))]
            if plan.faults:
                self._blocks["faults"] = workspace.block("faults", 4 * len(plan.faults))
            if isolate:
                self.stream.synchronize()
            self.graph = self.graph_of(plan.launches)
        self.input_bytes, self.output_bytes = plan.block_bytes("input"), plan.block_bytes("output")
        self.output_names = tuple(port.name for port in plan.outputs)
        memory = *self._blocks.values(), *constants.values()
        self.nbytes = workspace.charge(memory) + _LAUNCH_BYTES * len(plan.launches)
        # If it is dropped unclosed, its kernels and memory must outlast what is queued. The finaliser holds them,
        # since those of a reference cycle run in any order.
        held = self.functions, self.constants, self._blocks, self._taken
        self._release = owning(self, self.gpu, _release, workspace, held)

    def _address(self, index: int, isolate: bool) -> int:
        buffer = self.plan.buffers[index]
        if buffer.kind == "constant":
            return self.constants[buffer.key].address
        if isolate:
            block = self._blocks[index] = Allocation(self.stream, buffer.nbytes)
            block.fill(0 if buffer.kind == "counter" else 0xFF)
            return block.address
        if buffer.kind not in self._blocks:
            self._blocks[buffer.kind] = self.workspace.block(buffer.kind, self.plan.block_bytes(buffer.kind))
        return self._blocks[buffer.kind].address + buffer.offset

    def address_of(self, port: Port) -> int:
        return self._addresses[port.buffer]

    def graph_of(self, launches: Sequence[Launch]) -> LaunchGraph:
        """Other launches on the same memory. The context must be current."""
        faults = self._blocks["faults"].address if self.plan.faults else 0
        return LaunchGraph(self.stream, launches, self.functions, self._addresses, faults)

    def reschedule(self, plan: Plan) -> None:
        """Takes the same plan with other `Schedule` flags. The context must be current."""
        if plan.launches != self.plan.launches:
            self.plan, self.graph = plan, self.graph_of(plan.launches)

    def launch(self, stream: Any) -> None:
        """The context must be current."""
        if self.plan.faults:
            check(cu.cuMemsetD8Async(self._blocks["faults"].address, 0, 4 * len(self.plan.faults), stream))
        self.graph.launch(stream)

    def results(self, for_caller: bool) -> Pool[Allocation]:
        """Blocks for copies of its outputs."""
        if for_caller not in self._taken:
            self._taken[for_caller] = self.workspace.results(self.output_bytes, for_caller)
        return self._taken[for_caller]

    def download(self, names: tuple[str, ...]) -> Download:
        if names not in self._taken:
            ports, buffers = [port for port in self.plan.outputs if port.name in names], self.plan.buffers
            if names == self.output_names and self.output_bytes and "output" in self._blocks:
                offsets, end = [buffers[port.buffer].offset for port in ports], self.output_bytes
                transfers = [(self._blocks["output"].address, 0, end)]
            else:
                sizes = [buffers[port.buffer].nbytes for port in ports]
                *offsets, end = itertools.accumulate(map(aligned, sizes), initial=0)
                transfers = [one for one in zip(map(self.address_of, ports), offsets, sizes, strict=True) if one[2]]
            if flags := 4 * len(self.plan.faults):
                transfers.append((self._blocks["faults"].address, end, flags))
            placed, landings = list(zip(ports, offsets, strict=True)), self.workspace.landings(end + flags)
            self._taken[names] = Download(transfers, placed, end, end + flags, landings)
        return self._taken[names]

    def _send(self, feeds: Mapping[str, NDArray[Any]]) -> None:
        if "staging" not in self._taken:
            self._taken["staging"] = self.workspace.staging(self.input_bytes)
        self.workspace.enter(self.stream.handle)
        for port in self.plan.inputs:
            offset = self.plan.buffers[port.buffer].offset
            upload(feeds[port.name], self._taken["staging"], offset, self.address_of(port), self.stream)

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self.gpu:
            try:
                self._send(feeds)
                self.launch(self.stream.handle)
                download = self.download(self.output_names)
                landing = download.landings.lend()
                for device, offset, nbytes in download.transfers:
                    check(cu.cuMemcpyDtoHAsync(landing.address + offset, device, nbytes, self.stream.handle))
                self.stream.synchronize()
            except BaseException:
                cu.cuStreamSynchronize(self.stream.handle)  # The next run may be on another stream.
                raise
        self.workspace.last = None
        return collector(self.plan, download, landing)()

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
        self.workspace.wait()
        self.graph.close()
        self._release()


def collector(plan: Plan, download: Download, landing: Pinned) -> Callable[[], dict[str, NDArray[Any]]]:
    """The function that gives the results once they have landed, or raises a fault that a kernel found."""
    block, ports, flags = np.asarray(landing), download.ports, slice(download.faults, download.nbytes)
    hands_over = download.nbytes > _COPIED_RESULTS and download.landings.lent <= _MOST_LENT

    def collect() -> dict[str, NDArray[Any]]:
        if plan.faults and (raised := block[flags].view(np.int32)).any():
            raise InputError(plan.faults[raised.argmax()])
        views = {port.name: np.ndarray(port.shape, port.dtype, block, offset) for port, offset in ports}
        return views if hands_over else {name: view.copy() for name, view in views.items()}

    return collect


def _release(workspace: Workspace, held: Iterable[dict[Any, Any]]) -> None:
    workspace.wait()
    for things in held:
        things.clear()
