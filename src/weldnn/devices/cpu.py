"""The `cpu` device: each operator's NumPy meaning."""

import time
from collections.abc import Callable, Mapping

from weldnn.devices.base import Program, Timings
from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Value
from weldnn.graph.evaluate import evaluate
from weldnn.graph.options import Options
from weldnn.graph.types import Array

_NODE_BYTES = 4 << 10


class CpuProgram:
    def __init__(self, graph: Graph, nbytes: int = 0) -> None:
        self.graph, self.nbytes = graph, nbytes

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
    """Computes in float32, as a CPU gains nothing from less, but rounds to 8 bits wherever a GPU would."""

    name = "cpu"

    def __init__(self, options: Options) -> None:
        self.options = options

    def prepare(self, graph: Graph, tune: bool) -> Program:
        from weldnn.passes import apply_scales, simplify  # A saved engine starts sooner without the passes.

        given, simple = _constants(graph), apply_scales(simplify(graph), self.options)
        folded = sum(c.type.size * c.type.dtype.itemsize for c in _constants(simple) if c not in given or c._recipe)
        return CpuProgram(simple, folded + _NODE_BYTES * (len(simple.nodes) + 1))


def _constants(graph: Graph) -> set[Constant]:
    return {value.constant for node in graph.nodes for value in node.inputs if value.constant}
