"""The `cuda` device of a saved engine."""

import warnings
from collections.abc import Mapping
from weakref import WeakValueDictionary

from weldnn.devices.base import Device, Program, isolating
from weldnn.devices.opening import compiling_device
from weldnn.engine.file import Piece, Reader
from weldnn.engine.records import Decoder
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.plan.kernel import Kernel
from weldnn.runtime.executable import Executable
from weldnn.runtime.gpu import Gpu
from weldnn.runtime.graph import Function
from weldnn.runtime.memory import Allocation
from weldnn.runtime.workspace import Workspace


class SavedDevice:
    """Loads saved plans, and imports the compiler only when asked for another."""

    def __init__(self, gpu: Gpu, options: Options, reader: Reader, stages: Mapping[str, Piece]) -> None:
        self._stages = stages
        self.name, self._gpu, self._options, self._reader = gpu.device, gpu, options, reader
        self.workspace = Workspace(gpu)
        self._functions: WeakValueDictionary[Kernel, Function] = WeakValueDictionary()
        self._constants: WeakValueDictionary[str, Allocation] = WeakValueDictionary()
        self._compiler: Device | None = None

    def restore(self, piece: Piece) -> Executable:
        reader, decode, stream = self._reader, Decoder(self._reader), self.workspace.stream
        with reader.decoding(), self._gpu:
            plan, contents = decode(reader.json(piece)), reader.json(reader.table["gpu"]["contents"])
            keys = dict.fromkeys(buffer.key for buffer in plan.buffers if buffer.kind == "constant")
            functions, constants = {}, {}
            for kernel in plan.kernels:
                functions[kernel] = self._functions[kernel] = self._functions.get(kernel) or Function(
                    self._gpu, kernel.name, decode(contents["binaries"][int(kernel.source)])
                )
            for key in keys:
                held = self._constants.get(key) or Allocation.of(stream, reader.read(contents["constants"][key]))
                constants[key] = self._constants[key] = held
            return Executable(self.workspace, plan, functions, constants, isolating())

    def prepare(self, graph: Graph, tune: bool) -> Program:
        if self._stages and (piece := self._stages.get(graph.digest())):
            return self.restore(piece)
        if not self._compiler:
            message = f"{self._reader.name}: the engine has no plan for this input, so one is built from its graph"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._compiler = compiler = compiling_device(self._gpu, self._options, self.workspace)
            compiler.loader.weights.update(self._constants)
        return self._compiler.prepare(graph, tune)
