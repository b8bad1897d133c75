"""Finding the tensors whose rounding would cost accuracy, by running the float model with some of them rounded.

How much a network magnifies a tensor's noise varies fortyfold between its layers, so no local measure will do. A
further input says which tensors are rounded and how, so one plan serves every trial.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from weldnn.devices.base import Device, Program, Timings
from weldnn.graph.core import Graph, Value
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.quantize import Saturate
from weldnn.graph.scales import Grid
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import FLOAT32, FLOAT64, Array, TensorSpec
from weldnn.passes import simplify
from weldnn.passes.calibrated import keys_of, stored_type

_SETTINGS = "calibration|grids"


class Prober:
    """A device whose programs run in floats, and keep their inputs for `error`."""

    def __init__(self, device: Device, channels: Mapping[str, int], precision: str) -> None:
        """`channels` has the tensors that may be rounded, each with the number of gains that it may have."""
        self.name, self._device, self._dtype = device.name, device, stored_type(precision)
        starts = [0, *itertools.accumulate(-(-count // 4) * 4 + 4 for count in channels.values())]
        self._places = {key: (start, count) for (key, count), start in zip(channels.items(), starts, strict=False)}
        self._size = starts[-1]
        self._runs: list[tuple[Program, Mapping[str, Array], dict[str, Array]]] = []

    def _settings(self, grids: Mapping[str, Grid]) -> Array:
        """For each tensor, at a multiple of 16 bytes: whether it is rounded, its zero point, and its steps."""
        settings = np.ones(self._size, FLOAT32)
        for key, (start, count) in self._places.items():
            grid = grids.get(key, Grid(1.0))
            settings[start : start + 2] = key in grids, grid.zero
            settings[start + 4 :][:count] = grid.scale / (1 if grid.gains is None else grid.gains)
        return settings

    def prepare(self, graph: Graph, tune: bool) -> Program:
        graph, b = simplify(graph), Tracer()
        keys, copy = keys_of(graph), Copy(b, graph)
        settings = b.typed_input(TensorSpec(_SETTINGS, FLOAT32, (self._size,)), (self._size,))

        def part(start: int, count: int, like: Value) -> Value:
            return b.reshape(b.slice(settings, 0, start, start + count), (-1, *[1] * (like.rank - 2)))

        def switched(value: Value) -> None:
            start, count = self._places.get(keys[value], (0, 0))
            if count == 1 or (count and value.shape[1:2] == (count,)):
                x = b.cast(copy[value], FLOAT32)
                is_on, zero, steps = part(start, 1, x) > 0, part(start + 1, 1, x), part(start + 4, count, x)
                rounded = (b.cast(b.apply(Saturate(self._dtype), x / steps + zero), FLOAT32) - zero) * steps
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
        return _Probed(program, list(judged), self._settings({}), self._runs.append)

    def error(self, grids: Mapping[str, Grid]) -> float:
        """How far the last products move with these tensors rounded, as a share of their deviation."""
        settings, sums = self._settings(grids), dict[str, Array]()
        for program, feeds, expected in self._runs:
            results = program.run({**feeds, _SETTINGS: settings})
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
    def __init__(self, program: Program, judged: list[str], off: Array, keep: Callable[..., None]) -> None:
        self._program, self._judged, self._keep = program, judged, keep
        self._off, self.nbytes = off, 0  # So that it is not evicted.

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = self._program.run({**feeds, _SETTINGS: self._off})
        if self._judged:
            self._keep((self._program, feeds, {name: results.pop(name).astype(FLOAT32) for name in self._judged}))
        return results

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        return []

    def close(self) -> None:
        self._program.close()
