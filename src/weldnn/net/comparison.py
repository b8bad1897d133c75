"""Comparing a device and precision with the float64 reference, and finding the first layer that departs from it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from weldnn.devices.opening import open_device
from weldnn.graph.core import Graph, Value
from weldnn.graph.evaluate import evaluate
from weldnn.graph.op import Op
from weldnn.graph.ops.shape import Reshape, View
from weldnn.graph.options import Options
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import FLOAT16, FLOAT64, Array, is_bfloat16, is_float
from weldnn.net import ties
from weldnn.passes import for_kernels, simplify
from weldnn.passes.calibrated import keys_of

TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1, "fp8": 2e-1}
"""What the roundings of a deep network may add up to, as a share of a tensor's largest value."""

_MOST_KEPT = 32
"""How many layers are kept in float32, one after another, in search of a remedy."""


@dataclass(frozen=True)
class Difference:
    error: float
    """The largest difference as a share of the largest value; for integers, the share of them that differ."""
    not_finite: int
    """How many values differ where either side is infinite or NaN."""
    largest: float
    """The reference's largest finite magnitude."""
    misordered: bool = False
    """Whether integers differ, and the device has chosen an index or a box that no near tie explains."""

    @classmethod
    def of(cls, actual: Array, expected: Array, misordered: bool = False) -> "Difference":
        if is_bfloat16(expected.dtype):
            actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
        finite = np.isfinite(actual) & np.isfinite(expected)
        largest = float(np.abs(expected[np.isfinite(expected)].astype(FLOAT64)).max(initial=0))
        if expected.dtype.kind != "f":
            share = int(np.count_nonzero(actual != expected)) / max(expected.size, 1)
            return cls(share, 0, largest, misordered and share > 0)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        distance = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
        return cls(distance / (largest or 1), int(np.count_nonzero(~finite & ~same)), largest)

    def within(self, tolerance: float) -> bool:
        return self.error <= tolerance and not self.not_finite and not self.misordered


@dataclass(frozen=True)
class Departure:
    layers: tuple[str, ...]
    """The model's layers that run as this one launch."""
    operation: str
    difference: Difference


@dataclass(frozen=True)
class Report:
    device: str
    tolerance: float
    outputs: dict[str, Difference]
    departure: Departure | None = None
    """Looked for only if an output is off."""
    remedy: tuple[str, ...] = ()
    """Further layers with which, kept in float32, the outputs were seen to agree."""

    @property
    def agrees(self) -> bool:
        return all(difference.within(self.tolerance) for difference in self.outputs.values())


def compare(
    model: Graph, feeds: Mapping[str, Array], device: str, options: Options, tolerance: float | None = None
) -> Report:
    graph = _concrete(model, feeds)
    if tolerance is None:
        types = {value.dtype for node in graph.nodes for value in node.outputs}
        has_halves = FLOAT16 in types or any(map(is_bfloat16, types))
        tolerance = max(TOLERANCES[options.precision], TOLERANCES["fp16"] * has_halves)
    outputs = _Trial(graph, feeds, tolerance)
    report = Report(open_device(device, options).name, tolerance, {})
    report = replace(report, outputs=outputs.run(report.device, options))
    if report.agrees:
        return report

    launches = _Trial(_with_every_result(_with_choices(graph), options), feeds, tolerance)
    departure = launches.first_departure(report.device, options)
    report, remedy = replace(report, departure=departure), list[str]()
    while departure and options.precision != "fp32" and len(remedy) < _MOST_KEPT:
        if not options.keep_fp32.isdisjoint(departure.layers):
            break
        remedy.append(departure.layers[0])
        options = replace(options, keep_fp32=options.keep_fp32 | {remedy[-1]})
        if replace(report, outputs=outputs.run(report.device, options)).agrees:
            return replace(report, remedy=tuple(remedy))
        departure = launches.first_departure(report.device, options)
    return report


class _Trial:
    """A concrete graph with its input and its right outputs."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], tolerance: float) -> None:
        self._graph, self._feeds, self._tolerance = graph, feeds, tolerance
        self._expected, self._choices = evaluate(graph, feeds, FLOAT64), ties.choices(graph)

    def run(self, device: str, options: Options) -> dict[str, Difference]:
        results = self._results(self._graph, device, options)
        found = {name: Difference.of(results[name], expected) for name, expected in self._expected.items()}
        if not self._choices or all(found[n].within(self._tolerance * is_float(results[n].dtype)) for n in found):
            return found
        seen = _by_value(self._graph, results)
        if not seen.keys() >= set(self._choices.values()):
            # Further outputs make another plan. Only its choices are taken, so the one that is judged stays the user's.
            wider = _with_choices(self._graph)
            seen = _by_value(wider, self._results(wider, device, options)) | seen
        chosen, refused = {node: seen[value] for node, value in self._choices.items()}, list[Op]()
        followed = evaluate(ties.following(self._graph, chosen, self._tolerance, refused), self._feeds, FLOAT64)
        return {name: Difference.of(results[name], expected, bool(refused)) for name, expected in followed.items()}

    def first_departure(self, device: str, options: Options) -> Departure | None:
        for name, difference in self.run(device, options).items():
            if not difference.within(self._tolerance) and (node := self._graph.outputs[name].node):
                return Departure(node.names, str(node.op), difference)
        return None

    def _results(self, graph: Graph, device: str, options: Options) -> dict[str, Array]:
        with closing(open_device(device, options).prepare(graph, False)) as program:
            return program.run(self._feeds)


def _by_value(graph: Graph, results: Mapping[str, Array]) -> dict[Value, Array]:
    """The outputs, and the tensors that they are reshaped from."""
    seen = {value: results[name] for name, value in graph.outputs.items()}
    sources = {v.node.inputs[0]: array for v, array in seen.items() if v.node and isinstance(v.node.op, Reshape)}
    return {value: array.reshape(value.shape) for value, array in sources.items()} | seen


def _with_choices(graph: Graph) -> Graph:
    values = dict.fromkeys([*graph.outputs.values(), *ties.choices(graph).values()])
    return replace(graph, outputs={str(index): value for index, value in enumerate(values)})


def _concrete(model: Graph, feeds: Mapping[str, Array]) -> Graph:
    """Shapes that depend on values are the reference's."""
    answers: list[Array] = []
    while True:
        try:
            return specialize(model, {name: array.shape for name, array in feeds.items()}, answers)
        except DataDependentShape as dependence:
            answer = evaluate(dependence.graph, feeds)["answer"]
            answers.append(answer.astype(dependence.graph.outputs["answer"].dtype))


def _with_every_result(graph: Graph, options: Options) -> Graph:
    """The fused graph, giving what each launch stores. To ask for more would round what stays in registers."""
    from weldnn.compiler.rules import takes_epilogue  # Late, as it imports Triton.

    if options.scales:  # They know only the simplified graph, in which each rounded tensor is a launch's result.
        fused = simplify(graph)
        keys, rounded = keys_of(fused), options.scales.tensors
        results = [x for x, key in keys.items() if x.node and (key in rounded or x in fused.outputs.values())]
    else:
        fused = for_kernels(graph, Options(), takes_epilogue)
        results = [value for node in fused.nodes if not isinstance(node.op, View) for value in node.outputs]
    return replace(fused, outputs={str(index): value for index, value in enumerate(results)})
