"""Running one task's candidates on random numbers, to check and time them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weldnn.compiler.assemble import Assembly, Choice
from weldnn.compiler.lowering import Work
from weldnn.graph.elements import FP32, Element
from weldnn.kernels.common.layout import Layout
from weldnn.kernels.common.tensor import Packing, Storage, Tensor
from weldnn.kernels.elementwise.compare import PROGRAMS, Comparison
from weldnn.plan.kernel import Kernel
from weldnn.plan.plan import Launch, Schedule
from weldnn.runtime.executable import chain
from weldnn.runtime.graph import Function, LaunchGraph
from weldnn.runtime.memory import Allocation
from weldnn.toolchain.loader import Loader


def _rounding(element: Element) -> float:
    """How far sums in another order may differ, as a share of the largest value."""
    if element.is_quantized:
        return 0.125 if element.is_float else 1 / 127
    return 2.0 ** max(2 - element.digits, -13) if element.is_float else 0


@dataclass(frozen=True)
class Candidate:
    """A launch on its own."""

    choice: Choice
    launch: Launch
    storages: list[Storage]
    packings: dict[str, Packing]
    reads: list[Tensor]
    writes: list[Tensor]

    @classmethod
    def of(cls, work: Work, choice: Choice) -> "Candidate":
        assembly = Assembly()
        encoding = assembly.add(work, choice)
        (launch,) = assembly.launches
        meshing = Schedule.RELEASE_EARLY | Schedule.KEEP_SHARED if launch.shared else Schedule.RELEASE_LATE
        launch = replace(launch, schedule=Schedule.OVERLAP | Schedule.PREFETCH | meshing)
        return cls(choice, launch, list(assembly.storages), assembly.packings, encoding.reads, encoding.writes)

    @property
    def takes_noise(self) -> bool:
        """Other integers may be indices. A picture's bytes, which a product takes, are not."""
        harmless = ("u8",) if self.launch.flops else ()
        elements = (tensor.element for tensor in self.reads if not tensor.storage.packing)
        return all(one.is_float or one.is_quantized or one.name in harmless for one in elements)


def comparison(element: Element, count: int) -> Candidate:
    a, b = (Tensor(Storage("arena", 0), element, Layout.dense((count,))) for _ in range(2))
    result = Tensor.allocate("arena", FP32, (PROGRAMS, 2))
    return Candidate.of(Work(Comparison(a, b, result), (), "compare", "the tuner"), Choice(()))


class Bench:
    """What all trials share. The context must be current."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self.stream = loader, loader.stream
        self.functions: dict[Kernel, Function] = {}
        self._noise: dict[Element, Allocation] = {}
        self._result = Allocation(self.stream, PROGRAMS * 8)

    def scramble(self, memory: Allocation, element: Element) -> None:
        if element not in self._noise:
            noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
            noise = np.clip(32 * noise, -127, 127) if element.is_quantized else noise
            self._noise[element] = Allocation.of(self.stream, element.rounded(noise))
        memory.tile(self._noise[element])

    def comparer(self, a: Allocation, b: Allocation, element: Element) -> LaunchGraph:
        launch = comparison(element, a.nbytes // element.size).launch
        return LaunchGraph(self.stream, [launch], self.functions, [a.address, b.address, self._result.address])

    def distance(self, comparer: LaunchGraph) -> float:
        """The largest difference, as a share of the largest value."""
        comparer.launch()
        difference, size = self._result.download(np.float32).reshape(-1, 2).max(0)
        return float(difference / max(size, 1e-30))


class _Result:
    """One of a task's outputs: where candidates write it, what it should be, and what one first gave."""

    def __init__(self, bench: Bench, memory: Allocation, element: Element) -> None:
        self.memory, self.element = memory, element
        self.expected, self.first = (Allocation(bench.stream, memory.nbytes) for _ in range(2))
        self.expected.tile(memory)
        self.against_expected, self.against_first = (
            bench.comparer(x, memory, element) for x in (self.expected, self.first)
        )


class Trial:
    def __init__(self, bench: Bench, reference: Sequence[Candidate], written: Sequence[Tensor]) -> None:
        """The reference is the untuned kernel, or those of a fused launch's layers. It gives the expected results."""
        self._bench, self._memory = bench, dict[Storage, Allocation]()
        packings = {key: packing for one in reference for key, packing in one.packings.items()}
        self._constants: Mapping[str, Allocation] = bench.loader.constants(packings)
        for tensor in [tensor for one in reference for tensor in one.reads + one.writes]:
            if not tensor.storage.packing:
                bench.scramble(self._allocation(tensor.storage), tensor.element)
        self._repeats = int(np.clip(300e-6 / sum(self._graph(one, 1).seconds(1) for one in reference), 2, 16))
        elements = {tensor.storage: tensor.element for tensor in written}
        self._results = [_Result(bench, self._memory[storage], element) for storage, element in elements.items()]

    def seconds(self, candidate: Candidate, runs: int) -> float | None:
        """A candidate's time; None if it differs from the reference by more than rounding, or from itself."""
        bench, graph = self._bench, self._graph(candidate, self._repeats)
        for result in self._results:
            bench.scramble(result.memory, result.element)
        graph.launch()
        for result in self._results:
            if not bench.distance(result.against_expected) <= _rounding(result.element):
                return None
            result.first.tile(result.memory)
        seconds = graph.seconds(runs, warm_ups=0) / self._repeats
        return None if any(bench.distance(result.against_first) for result in self._results) else seconds

    def _allocation(self, storage: Storage) -> Allocation:
        if storage.packing:
            return self._constants[storage.packing.key]
        if storage not in self._memory:
            self._memory[storage] = Allocation(self._bench.stream, storage.nbytes)
            self._memory[storage].fill(0)
        return self._memory[storage]

    def _graph(self, candidate: Candidate, repeats: int) -> LaunchGraph:
        addresses = [self._allocation(storage).address for storage in candidate.storages]
        return LaunchGraph(self._bench.stream, chain(candidate.launch, repeats), self._bench.functions, addresses)
