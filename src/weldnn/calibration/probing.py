"""Finding the tensors whose rounding would cost accuracy, by running the float model with some of them rounded.

How much a network magnifies a tensor's noise varies fortyfold between its layers, so no local measure will do. A
further input says which tensors are rounded, and so one plan serves every trial.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from weldnn.devices.base import Device, Program, Timings
from weldnn.graph.core import Graph, Value
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.scales import Grid
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import FLOAT32, FLOAT64, Array, TensorSpec
from weldnn.passes import simplify
from weldnn.passes.calibrated import keys_of, round_trip, without_gains

_SWITCHES = "calibration|rounded"
_SLIGHT, _SLIGHT_TOTAL = 0.03, 0.06
"""Errors of one group, and of all, that cost classifiers and detectors no accuracy that could be measured."""
_OUTSTANDING = 1 / 3
"""A group with this share of the whole error causes a ninth of its variance."""
_MOST_SHARE = 4
"""At most one group in so many stays in floats. Beyond that, fp16 is the better choice."""


class Prober:
    """A device whose programs run in floats, and keep their inputs for `error`."""

    def __init__(self, device: Device, groups: Sequence[Mapping[str, Grid]], precision: str) -> None:
        self.name, self._device, self._precision, self._count = device.name, device, precision, len(groups)
        self._grids = {key: (index, grid) for index, group in enumerate(groups) for key, grid in group.items()}
        self._runs: list[tuple[Program, Mapping[str, Array], dict[str, Array]]] = []

    def prepare(self, graph: Graph, tune: bool) -> Program:
        graph, b = simplify(graph), Tracer()
        keys, copy = keys_of(graph), Copy(b, graph)
        switches = b.typed_input(TensorSpec(_SWITCHES, FLOAT32, (self._count,)), (self._count,))

        def switched(value: Value) -> None:
            if found := self._grids.get(keys[value]):
                index, grid = found
                rounded = without_gains(b, round_trip(b, copy[value], grid, self._precision), grid)
                is_on = b.reshape(b.slice(switches, 0, index, index + 1), ()) > 0
                copy[value] = b.map("where", is_on, b.cast(rounded, value.dtype), copy[value])

        for value in graph.inputs.values():
            switched(value)
        for node in graph.nodes:
            with b.layer(*node.names, origin=node.origin):
                copy.record(node.outputs, b.repeat(node, [copy[value] for value in node.inputs]))
                switched(node.outputs[0])
        judged = {f"calibration|{keys[value]}": copy[value] for value in _judged(graph)}
        outputs = {name: copy[value] for name, value in graph.outputs.items()} | judged
        program = self._device.prepare(replace(b.build(outputs), tensors={}).pruned(), False)
        return _Probed(program, list(judged), self._count, self._runs.append)

    def error(self, rounded: Sequence[int]) -> float:
        """How far the last products move with these groups rounded, as a share of their deviation."""
        switches, sums = np.isin(np.arange(self._count), rounded).astype(FLOAT32), dict[str, Array]()
        for program, feeds, expected in self._runs:
            results = program.run({**feeds, _SWITCHES: switches})
            for name, y in expected.items():
                squares = np.square(results[name] - y, dtype=FLOAT64).sum(), y.var(dtype=FLOAT64) * y.size or 1e-300
                sums[name] = sums.get(name, 0) + np.array(squares)
        error = float(np.sqrt(np.mean([noise / signal for noise, signal in sums.values()] or 0)))
        return error if math.isfinite(error) else 0  # The float model overflows, and nothing can be learnt.


def _judged(graph: Graph) -> list[Value]:
    """The last products' results, before any choice among them: a swap of two boxes would look like a large error."""
    chosen, made = set[Value](), set[Value]()
    for node in graph.nodes:
        is_choice = not made.isdisjoint(node.inputs) and any(value.dtype.kind in "iu" for value in node.outputs)
        if (is_choice and not isinstance(node.op, MaxPool)) or not chosen.isdisjoint(node.inputs):
            chosen.update(node.outputs)
        if isinstance(node.op, PRODUCTS) or not made.isdisjoint(node.inputs):
            made.update(node.outputs)
    last, upstream = [], set[Value]()
    for node in reversed(graph.nodes):
        is_product = isinstance(node.op, PRODUCTS) and node.outputs[0] not in chosen
        if is_product and upstream.isdisjoint(node.outputs) and node.outputs[0].dtype.kind == "f":
            last.append(node.outputs[0])
        if is_product or not upstream.isdisjoint(node.outputs):
            upstream.update(node.inputs)
    return last


class _Probed:
    def __init__(self, program: Program, judged: list[str], switches: int, keep: Callable[..., None]) -> None:
        self._program, self._judged, self._keep = program, judged, keep
        self._off, self.nbytes = np.zeros(switches, FLOAT32), 0  # So that it is not evicted.

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = self._program.run({**feeds, _SWITCHES: self._off})
        if self._judged:
            self._keep((self._program, feeds, {name: results.pop(name).astype(FLOAT32) for name in self._judged}))
        return results

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        return []

    def close(self) -> None:
        self._program.close()


def sensitive(error: Callable[[tuple[int, ...]], float], count: int) -> dict[int, float]:
    """The groups to leave in floats, each with its own error. They go until the noise is slight or evenly spread."""
    measured, found = functools.cache(error), dict[int, float]()

    def above(groups: range, most: float) -> dict[int, float]:
        """Errors add up, so one trial can clear many groups."""
        left = tuple(index for index in groups if index not in found)
        if not left or measured(left) <= most:
            return {}
        if len(left) == 1:
            return {left[0]: measured(left)}
        return above(groups[: len(groups) // 2], most) | above(groups[len(groups) // 2 :], most)

    while (room := max(count // _MOST_SHARE, 2) - len(found)) and len(found) < count:
        total = measured(tuple(index for index in range(count) if index not in found))
        if total <= _SLIGHT_TOTAL or not (worst := above(range(count), max(_SLIGHT, total * _OUTSTANDING))):
            break
        found |= sorted(worst.items(), key=lambda item: -item[1])[:room]
    return found
