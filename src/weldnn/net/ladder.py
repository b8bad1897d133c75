"""A few plans for inputs of every size, for callers that cannot name their shapes while loading.

A *rung* gives each free size a capacity. Its plan takes inputs in the corner of a padded buffer, and the sizes as data.
Which plan a shape gets depends only on that shape and the first, so an input always gives the same bits.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import DeviceError, InputError, ModelError, OutOfMemoryError
from weldnn.graph.core import Graph
from weldnn.graph.trace import specialize
from weldnn.graph.types import RUN, Array, Shape
from weldnn.net.network import Net
from weldnn.stages import sized
from weldnn.stages.sized import Counts, Free
from weldnn.stages.stage import COUNTS

_MOST_CHANNELS = 4
"""A free axis that is no longer than this at first, other than the batch, is taken to stay so."""
_SMALL = 1 << 22
"""Up to this many input elements take a GPU far less time than a plan takes to make."""
_SLIGHT = _SMALL // 2
"""A rung of up to this many serves all smaller inputs, since further rungs would only add kernels to compile."""
_GROWTH = 4
"""The rungs that are planned at first hold up to so many times the first input, or else a small one."""
_MOST_DOUBLINGS = 3
_BATCH = 8
_MOST_AHEAD = 1 << 26
"""A rung with a tensor of more elements takes its memory only when an input needs it."""
_MOST_SHAPES = 4096
_STRIP = 3
"""An input whose longest side is this many times its others, such as a line of text, is taken to grow along that."""

Rung = tuple[int, ...]


class _Place(NamedTuple):
    rung: Rung
    counts: Array
    shapes: dict[str, Shape]
    """Of the results."""


class Ladder:
    def __init__(self, net: Net, first: Mapping[str, Shape]) -> None:
        self._net, self._graph = net, net._programs.graph()
        self._first = {name: first[name] for name in self._graph.inputs}
        self._counts: dict[Rung, Counts | None] = {}
        self._buffers: dict[str, Array] = {}
        self._places: dict[tuple[Shape, ...], _Place | None] = {}
        free: dict[tuple[int, int], Free] = {}  # The inputs' sizes that are alike at first are taken to be one.
        self._shapes: dict[str, tuple[int | Free, ...]] = {}
        for name, shape in self._first.items():
            stated = self._graph.specs[name].shape or (None,) * len(shape)
            self._shapes[name] = tuple(
                n
                if isinstance(stated[axis], int) or not n or (axis and n <= _MOST_CHANNELS)
                else free.setdefault((axis, n), Free(len(free)))
                for axis, n in enumerate(shape)
            )
        self._sides = [one.number for (axis, _), one in free.items() if axis]
        self._sizes = tuple(n for _, n in free)
        self._base = tuple(map(_rounded, self._sizes))
        self._ahead = self._rungs_ahead() if self._sides else []

    @classmethod
    def of(cls, net: Net, first: Mapping[str, Shape]) -> "Ladder | None":
        """Plans the first shapes and the rungs round them. None where exact plans are to be used."""
        specs = [*net._specs.values()]
        if not net._on_gpu or net._sequences or any(spec.is_sequence or spec.name == RUN.name for spec in specs):
            return None
        ladder = cls(net, first)
        return ladder if ladder._sides and ladder._plan_ahead() else None

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array] | None:
        """On host arrays. None if these shapes take an exact plan, which also says what is wrong with them."""
        net, shapes = self._net, tuple([feeds[name].shape for name in self._first])
        with net._turns.running:
            if shapes not in self._places:
                if len(self._places) >= _MOST_SHAPES:
                    self._places.clear()
                self._places[shapes] = self._place(shapes)
            if not (place := self._places[shapes]):
                return None
            try:
                program = net._programs.program(("rung", place.rung), feeds, lambda: self._traced(place.rung))
            except (InputError, OutOfMemoryError):  # The padding takes it over a limit.
                self._counts[place.rung] = None
                self._places.clear()
                return None
            padded = {name: self._padded(name, feeds[name], place.rung) for name in self._first}
            results = program.run(padded | {COUNTS: place.counts})
        return {name: results[name][_corner(shape)].copy() for name, shape in place.shapes.items()}

    def _room(self, name: str, rung: Rung) -> Shape:
        return tuple(rung[n.number] if isinstance(n, Free) else n for n in self._shapes[name])

    def _elements(self, rung: Rung) -> int:
        return sum(math.prod(self._room(name, rung)) for name in self._shapes)

    def _padded(self, name: str, x: Array, rung: Rung) -> Array:
        """What earlier inputs left round it stays, since nothing past a count reaches a result."""
        size = math.prod(room := self._room(name, rung))
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = np.zeros(size, x.dtype)
        padded = self._buffers[name][:size].reshape(room)
        padded[_corner(x.shape)] = x
        return padded

    def _rungs_ahead(self) -> list[Rung]:
        """From the smallest."""
        batched = tuple(n if i in self._sides else max(n, _BATCH) for i, n in enumerate(self._base))
        base = batched if self._elements(batched) <= _SLIGHT else self._base
        *shorter, longest = sorted(self._sides, key=base.__getitem__)
        is_strip = all(self._sizes[longest] >= _STRIP * self._sizes[side] for side in shorter)
        growing = [longest] if is_strip else [*shorter, longest][-2:]
        steps = [range(_MOST_DOUBLINGS + 1 if i in growing else 1) for i in range(len(base))]
        rungs = {tuple(n << k for n, k in zip(base, ks, strict=True)) for ks in itertools.product(*steps)}
        most = max(_GROWTH * self._elements(base), _SMALL if is_strip else 0)
        rungs = {rung for rung in rungs if self._elements(rung) <= most}
        rungs -= {r for r in rungs for s in rungs if r != s and _holds(s, r) and self._elements(s) <= _SLIGHT}
        return sorted(rungs, key=lambda rung: (self._elements(rung), rung))

    def _plan_ahead(self) -> bool:
        """Whether the model can take counts."""
        if not (smallest := self._traced(self._ahead[0])):
            return False
        graphs: dict[Hashable, Graph] = {}
        for rung in reversed(self._ahead):  # The others then share the largest's memory.
            graph = smallest if rung == self._ahead[0] else self._traced(rung)
            if graph and all(node.outputs[0].type.size <= _MOST_AHEAD for node in graph.nodes):
                graphs["rung", rung] = graph
        with contextlib.suppress(ModelError):
            graphs[tuple(self._first.values())] = specialize(self._graph, self._first)
        with contextlib.suppress(ModelError, DeviceError):  # What is not planned is left to its run.
            self._net._programs.plan_together(graphs)
        return True

    def _traced(self, rung: Rung) -> Graph | None:
        graph, self._counts[rung] = sized.trace(self._graph, self._shapes, rung) or (None, None)
        return graph

    def _place(self, shapes: tuple[Shape, ...]) -> _Place | None:
        sizes = dict[int, int]()
        for shape, form in zip(shapes, self._shapes.values(), strict=True):
            if len(shape) != len(form) or not all(
                n > 0 and n == (sizes.setdefault(m.number, n) if isinstance(m, Free) else m)
                for n, m in zip(shape, form, strict=True)
            ):
                return None
        if (own := tuple(n for _, n in sorted(sizes.items()))) == self._sizes:
            return None
        rung = tuple(map(_next_rung, self._base, own))
        most = max(_GROWTH * self._elements(rung), _SMALL)
        rung = next((r for r in self._ahead if self._elements(r) <= most and _holds(r, own)), rung)
        if rung not in self._counts:
            self._traced(rung)
        found = (counts := self._counts[rung]) and counts.at(own)
        return _Place(rung, *found) if found else None


def _holds(rung: Rung, sizes: Rung) -> bool:
    return all(map(operator.ge, rung, sizes))


def _rounded(size: int) -> int:
    """Up to three binary digits, so that halving it often leaves no remainder."""
    shift = max(size.bit_length() - 3, 0)
    return -(-size >> shift) << shift


def _next_rung(capacity: int, size: int) -> int:
    """The least that holds the size, by doubling and halving."""
    while capacity < size:
        capacity *= 2
    while capacity % 2 == 0 and capacity >= 2 * size:
        capacity //= 2
    return capacity


def _corner(shape: Shape) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)
