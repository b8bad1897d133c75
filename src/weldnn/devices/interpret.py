"""The `interpret` device: the GPU's plan and kernels, run on the CPU by Triton's interpreter."""

import time
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from weldnn.compiler import planner
from weldnn.devices.base import Timings, isolating
from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.types import Array
from weldnn.kernels.common.call import Target
from weldnn.plan.plan import ALIGNMENT, Argument, BufferKind, Descriptor, FaultFlag, Launch, Plan, Pointer, Port, Scalar
from weldnn.toolchain import triton_internals


def _block(nbytes: int, fill: int) -> Array:
    memory = np.full(nbytes + ALIGNMENT, fill, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


class InterpretedProgram:
    def __init__(self, planned: planner.Planned) -> None:
        self.plan: Plan = planned.plan
        self.nbytes = sum(map(self.plan.block_bytes, get_args(BufferKind)))
        self._faults = np.zeros(len(self.plan.faults), np.int32)
        arena, self._buffers = _block(self.plan.block_bytes("arena"), 0xFF), []  # 0xFF is NaN in every float type.
        for buffer in self.plan.buffers:
            if buffer.kind == "arena" and not isolating():
                memory = arena[buffer.offset :][: buffer.nbytes]
            else:
                memory = _block(buffer.nbytes, 0 if buffer.kind == "counter" else 0xFF)
            if buffer.kind == "constant":
                memory[:] = planned.packings[buffer.key].array().reshape(-1).view(np.uint8)
            self._buffers.append(memory)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self.profile(feeds)
        return {port.name: self._view(port).copy() for port in self.plan.outputs}

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        for port in self.plan.inputs:
            self._view(port)[...] = feeds[port.name]
        self._faults[:], timings = 0, []
        with triton_internals.interpreting():
            for launch in self.plan.launches:
                start, values = time.perf_counter(), [self._value(launch, argument) for argument in launch.arguments]
                triton_internals.interpret(launch, values)
                timings.append((launch.names, time.perf_counter() - start))
        if self._faults.any():
            raise InputError(self.plan.faults[self._faults.argmax()])
        return timings

    def close(self) -> None:
        self._buffers.clear()

    def _view(self, port: Port) -> Array:
        return self._buffers[port.buffer].view(port.dtype).reshape(port.shape)

    def _value(self, launch: Launch, argument: Argument) -> Any:
        match argument:
            case Pointer(buffer, offset):
                return self._buffers[buffer].ctypes.data + offset
            case Descriptor(pointer, _, shape, strides, steps, box):
                return self._value(launch, pointer), shape, strides, steps, box
            case Scalar(_, value):
                return value
            case FaultFlag(index):
                return self._faults[index:].ctypes.data
        return launch.schedule


class InterpretDevice:
    name = "interpret"

    def __init__(self, options: Options) -> None:
        self.options, self.target = options, Target(interpreted=True)

    def prepare(self, graph: Graph, tune: bool) -> InterpretedProgram:
        lowered = planner.lower(graph, self.options, self.target)
        return InterpretedProgram(planner.assemble(lowered, planner.untuned(lowered, self.target)))
