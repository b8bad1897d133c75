"""A device whose programs also measure the tensors that could be stored in 8 bits."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weldnn.calibration.statistics import PARTS, Statistics, reductions
from weldnn.calibration.survey import Survey, survey
from weldnn.devices.base import Device, Program, Timings
from weldnn.graph.core import Graph, Value
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import Array
from weldnn.passes import simplify


class Observer:
    def __init__(self, device: Device, keep_fp32: frozenset[str]) -> None:
        self.name, self._device, self._keep_fp32 = device.name, device, keep_fp32
        self.surveys: list[Survey] = []
        """One for each program that had a layer which no earlier one had."""
        self.statistics: dict[str, Statistics] = {}
        """Of each source by its key, and of each layer's input by `input_of` the layer's."""
        self._known: set[str] = set()

    def prepare(self, graph: Graph, tune: bool) -> Program:
        found = survey(simplify(graph), self._keep_fp32)
        if not self._known >= (keys := {layer.key for layer in found.layers} | found.reasons.keys()):
            self._known |= keys
            self.surveys.append(found)
        watched: dict[tuple[Value, int | None], list[str]] = {}
        axes: dict[Value, int | None] = {}
        for layer in found.layers:
            watched.setdefault((layer.x, layer.axis), []).append(input_of(layer.key))
            for source in layer.sources:
                if axes.get(source) != 1:
                    axes[source] = layer.axis if layer.sees_channels or source is layer.x else None
        for source, axis in axes.items():
            watched.setdefault((source, axis), []).append(found.keys[source])

        b = Tracer()
        copy = Copy(b, found.graph)
        for node in found.graph.nodes:
            copy.record(node.outputs, b.repeat(node, [copy[value] for value in node.inputs]))
        outputs = {name: copy[value] for name, value in found.graph.outputs.items()}
        with b.layer("calibration"):
            for index, (value, axis) in enumerate(watched):
                outputs |= {_name(index, part): x for part, x in reductions(b, copy[value], axis).items()}
        program = self._device.prepare(replace(b.build(outputs), tensors={}).pruned(), False)
        sizes = [(keys, x.type.size, 1 if axis is None else x.shape[axis]) for (x, axis), keys in watched.items()]
        return _Observed(program, sizes, self.statistics)


def input_of(key: str) -> str:
    return f"{key}|input"


def _name(index: int, part: str) -> str:
    return f"calibration|{index}|{part}"


class _Observed:
    def __init__(
        self, program: Program, watched: list[tuple[list[str], int, int]], statistics: dict[str, Statistics]
    ) -> None:
        self._program, self._watched, self._statistics = program, watched, statistics
        self.nbytes = program.nbytes

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = self._program.run(feeds)
        for index, (keys, size, channels) in enumerate(self._watched):
            parts = {part: results.pop(_name(index, part)) for part in PARTS}
            fresh = Statistics(channels)
            for statistics in {self._statistics.setdefault(key, fresh) for key in keys}:
                if statistics.channels == channels:
                    with np.errstate(all="ignore"):
                        statistics.add(parts, size)
        return results

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        return self._program.profile(feeds)

    def close(self) -> None:
        self._program.close()
