"""A network's programs, one for each input shape, in a bounded cache."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.devices.base import Device, Program
from weldnn.errors import DeviceError, InputError, ModelError, OutOfMemoryError
from weldnn.graph.core import Graph
from weldnn.graph.trace import MAX_ELEMENTS, DataDependentShape, specialize
from weldnn.graph.types import MAX_RANK, Array, Shape
from weldnn.net.lru import Lru
from weldnn.net.turns import Turns

MOST_PROGRAMS = 32
MOST_BYTES = 2 << 30
"""The bound on the device memory of programs other than the latest and those prepared while loading."""


class _Entry(NamedTuple):
    shapes: Mapping[str, Shape]
    tuned: bool
    program: Program
    computes_shape: bool = False
    """Whether the program only computes a value that the rest of the graph's shapes depend on."""

    def close(self) -> None:
        self.program.close()


def _is_full(entries: Collection[_Entry]) -> bool:
    return len(entries) >= MOST_PROGRAMS or sum(entry.program.nbytes for entry in entries) > MOST_BYTES


class Programs:
    def __init__(self, graph: Callable[[], Graph], device: Device, turns: Turns) -> None:
        """The graph is asked for only when a program must be made."""
        self.graph, self.device, self.turns = graph, device, turns
        self._prepared: dict[Hashable, _Entry] = {}
        self._recent = Lru(_is_full)

    def prepare(self, shapes: Mapping[str, Shape], tune: bool, restore: Callable[[], Program] | None = None) -> None:
        """Makes the program for these shapes, or restores a saved one, and keeps it."""
        if (key := tuple(shapes.values())) not in self._prepared:
            self._prepared[key] = _Entry(shapes, tune, _made(restore)) if restore else self._build(shapes, (), tune)

    def prepared(self) -> list[tuple[Mapping[str, Shape], bool, Program | None]]:
        """The shapes, whether they were tuned, and the program unless it depends on the inputs' values."""
        return [(e.shapes, e.tuned, None if e.computes_shape else e.program) for e in self._prepared.values()]

    def find(self, feeds: Mapping[str, Any], ask: Callable[[Program], dict[str, Array]] | None = None) -> Program:
        """The program for these inputs, in the thread's turn to run. `ask` runs one on inputs that are on the GPU."""
        key: tuple[Hashable, ...] = tuple([array.shape for array in feeds.values()])
        answers: list[Array] = []
        while True:
            _, _, program, computes_shape = self._prepared.get(key) or self._recall(key, feeds, answers)
            if not computes_shape:
                return program
            answers.append((ask(program) if ask else program.run(feeds))["answer"].copy())
            key = (*key, answers[-1].tobytes())

    def close(self) -> None:
        self._recent.close()
        while self._prepared:
            self._prepared.popitem()[1].close()

    def _recall(self, key: Hashable, feeds: Mapping[str, Any], answers: Sequence[Array]) -> _Entry:
        while not (entry := self._recent.get(key)):
            with self.turns.stepping_aside():
                with self.turns.running:
                    if self._recent.get(key):  # Another thread has planned it meanwhile.
                        continue
                shapes = {name: array.shape for name, array in feeds.items()}
                self.graph()  # An engine's fault is not the input's.
                try:
                    entry = self._build_making_room(shapes, answers)
                except ModelError as error:
                    given = ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items())
                    raise InputError(f"the model cannot run on input {given}: {error}") from None
                with self.turns.running:
                    self._recent.add(key, entry)
        return entry

    def _build_making_room(self, shapes: Mapping[str, Shape], answers: Sequence[Array]) -> _Entry:
        try:
            return self._build(shapes, answers, tune=False)
        except OutOfMemoryError:
            if not self._recent:
                raise
        with self.turns.running:
            self._recent.close()
        return self._build(shapes, answers, tune=False)

    def _build(self, shapes: Mapping[str, Shape], answers: Sequence[Array], tune: bool) -> _Entry:
        for name, shape in shapes.items():
            if len(shape) > MAX_RANK:
                raise InputError(f"input {name!r} with {len(shape)} axes is over the limit of {MAX_RANK}")
            if math.prod(shape) > MAX_ELEMENTS:
                raise InputError(f"input {name!r} of shape {shape} is over the limit of {MAX_ELEMENTS} elements")
        try:
            graph, computes_shape = specialize(self.graph(), shapes, answers), False
        except DataDependentShape as dependence:
            graph, computes_shape = dependence.graph, True
        return _Entry(shapes, tune, _made(lambda: self.device.prepare(graph, tune)), computes_shape)


def _made(make: Callable[[], Program]) -> Program:
    try:
        return make()
    except DeviceError as error:  # Through its traceback, whoever holds the error would hold what was allocated so far.
        raise error.with_traceback(None) from None
