"""The `cpu` device: each operator's NumPy meaning."""

import time
from collections.abc import Callable, Mapping

from weldnn.devices.base import Program, Timings
from weldnn.graph.core import Graph, Value
from weldnn.graph.evaluate import evaluate
from weldnn.graph.types import Array


class CpuProgram:
    nbytes = 0

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(
        self, feeds: Mapping[str, Array], observe: Callable[[Value, Array], Array] | None = None
    ) -> dict[str, Array]:
        results = evaluate(self.graph, feeds, observe=observe)
        return {name: array.astype(self.graph.outputs[name].dtype, order="C") for name, array in results.items()}

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        timings: Timings = []
        last = time.perf_counter()

        def observe(value: Value, array: Array) -> Array:
            nonlocal last
            if value.node and value is value.node.outputs[0]:
                start, last = last, time.perf_counter()
                timings.append((value.node.names, last - start))
            return array

        self.run(feeds, observe)
        return timings

    def close(self) -> None:
        pass


class CpuDevice:
    """Computes in float32 whatever the precision: a CPU gains nothing from less."""

    name = "cpu"

    def prepare(self, graph: Graph, tune: bool) -> Program:
        from weldnn.passes import simplify  # A saved engine starts sooner without the passes.

        return CpuProgram(simplify(graph))
