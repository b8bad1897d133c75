"""The `cuda` device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from weldnn.compiler import planner
from weldnn.compiler.assemble import Choice
from weldnn.compiler.lowering import Lowered
from weldnn.devices.base import isolating
from weldnn.errors import DeviceError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.runtime.executable import Executable
from weldnn.runtime.gpu import Gpu
from weldnn.runtime.workspace import Workspace
from weldnn.toolchain.loader import Loader
from weldnn.toolchain.triton_internals import TooLarge


class CudaDevice:
    def __init__(self, gpu: Gpu, options: Options, workspace: Workspace | None = None) -> None:
        self.name = gpu.device
        self.options, self.loader = options, Loader(gpu)
        self.workspace = workspace or Workspace(gpu)
        self._has_planned = False

    def prepare(self, graph: Graph, tune: bool) -> Executable:
        target = self.loader.target
        lowered = planner.lower(graph, self.options, target)
        with self.loader.gpu:
            is_another_size, self._has_planned = self._has_planned, True
            if not tune:
                return self.load(lowered, planner.untuned(lowered, target), is_another_size)
            from weldnn.tuning.tuner import Tuner

            tuner = Tuner(self.loader)
            executable = self.load(*tuner.choose(lowered))
            tuner.schedule(executable)
            return executable

    def prepare_together(self, graphs: Sequence[Graph]) -> Iterator[Executable]:
        """Untuned. The kernels of all are compiled side by side."""
        target, self._has_planned = self.loader.target, True
        lowered = [planner.lower(graph, self.options, target) for graph in graphs]
        choices = [planner.untuned(one, target) for one in lowered]
        plans = [planner.assemble(*pair).plan for pair in zip(lowered, choices, strict=True)]
        self.loader.compile_ahead([kernel for plan in plans for kernel in plan.kernels], ())
        for pair in zip(lowered, choices, strict=True):
            with self.loader.gpu:
                executable = self.load(*pair)
            yield executable

    def load(self, lowered: Lowered, choices: list[Choice], expect_more_sizes: bool = False) -> Executable:
        """A kernel that does not fit this GPU gives way to its task's next candidate, or to its layers apart."""
        tried: list[set[object]] = [set() for _ in choices]
        while True:
            planned = planner.assemble(lowered, choices)
            if expect_more_sizes:
                self.loader.compile_ahead(planned.plan.kernels, planner.at_other_sizes(lowered, self.loader.target))
            functions, failures = self.loader.functions(planned.plan.kernels)
            if not failures:
                constants = self.loader.constants(planned.packings)
                return Executable(self.workspace, planned.plan, functions, constants, isolating())
            for index, (work, launch) in enumerate(zip(lowered.work, planned.plan.launches, strict=True)):
                if launch.kernel in failures:
                    tried[index].add(choices[index].config)
                    others = [c for c in work.task.configs(self.loader.target) if c not in tried[index]]
                    is_too_large = isinstance(failures[launch.kernel], TooLarge)
                    if is_too_large and not others and (layers := lowered.layers_of(work)):
                        choices[index : index + 1] = [Choice(one.task.untuned(self.loader.target)) for one in layers]
                        apart = [*lowered.work[:index], *layers, *lowered.work[index + 1 :]]
                        return self.load(replace(lowered, work=apart), choices)
                    if not others or not is_too_large:
                        raise DeviceError(f"{work.where}: its kernel cannot be built: {failures[launch.kernel]}")
                    choices[index] = Choice(others[0])
