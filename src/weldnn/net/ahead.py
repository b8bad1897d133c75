"""Compiling now what inputs of other sizes will need, for callers that cannot name their shapes while loading."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from random import Random

from weldnn.errors import ModelError
from weldnn.graph.core import Graph
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import Shape
from weldnn.net.network import Net

_STEPS = 1, 8, 32, 64
"""What a model's sizes may have to be multiples of."""
_SIZES = 36
"""How many are tried, from a quarter of the given pixels to four times as many."""
_BATCHES = 1, 2, 3, 4, 8
_SMALL = 1 << 21
"""Inputs of up to this many elements are taken to come in larger batches too."""


def compile_ahead(net: Net, shapes: Mapping[str, Shape]) -> None:
    """Has no effect off a GPU, if only the batch is free, or if the kernels for these shapes are compiled already."""
    if compile := getattr(net._programs.device, "compile_ahead", None):
        with net._turns.planning:
            compile(nearby(net._programs.graph(), shapes))


def nearby(graph: Graph, shapes: Mapping[str, Shape]) -> Iterator[Graph]:
    """The concrete graph for these shapes, and then for others round them that the model can take."""
    shapes = {name: shapes.get(name, spec.declared or ()) for name, spec in graph.specs.items()}  # A hidden one too.
    free: dict[Hashable, int] = {}
    keys: dict[tuple[str, int], Hashable] = {}
    for name, shape in shapes.items():
        for axis, stated in enumerate(graph.specs[name].shape or ()):
            if not isinstance(stated, int):
                keys[name, axis] = key = (stated or (axis, shape[axis])) if axis else "batch"
                free[key] = shape[axis]

    def at(sizes: Mapping[Hashable, int]) -> Graph | None:
        changed = {x: tuple(sizes.get(keys.get((x, i)), n) for i, n in enumerate(s)) for x, s in shapes.items()}
        with contextlib.suppress(ModelError, DataDependentShape):
            return specialize(graph, changed)
        return None

    batch = free.pop("batch", None)
    if not free or not (first := at({})):
        return
    yield first
    steps = {
        key: next((step for step in _STEPS if at({key: n + step})), n) for key, n in free.items() if at({key: 2 * n})
    }
    elements = sum(map(math.prod, shapes.values()))
    batches = {batch, *(n for n in _BATCHES if n < batch or elements * n <= _SMALL * batch)} if batch else {1}
    samples: list[dict[Hashable, int]] = [{"batch": count} for count in batches]
    random, counts = Random(0), sorted(batches)
    for turn in range(_SIZES if steps else 0):
        scale = 4 ** ((2 * turn / (_SIZES - 1) - 1) / len(steps))
        # Steps at random vary what divides the sizes, which sets the width of loads.
        sizes = {key: (int(free[key] * scale / step) + random.randint(1, 4)) * step for key, step in steps.items()}
        samples += [sizes | {"batch": count} for count in {counts[turn % len(counts)], 1 if turn % 3 else counts[-1]}]
    yield from filter(None, map(at, samples))
