"""A network's programs, one for each input shape, in a bounded cache."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.compiler.backend import Backend, Program
from weldnn.errors import DeviceError, InputError, ModelError, OutOfMemoryError
from weldnn.graph.core import Graph
from weldnn.graph.trace import MAX_ELEMENTS, Question, specialize
from weldnn.graph.types import MAX_RANK, Array, Shape

MOST_PROGRAMS = 32
MOST_BYTES = 2 << 30
"""The bound on the device memory of programs other than the latest and those prepared while loading."""


class _Entry(NamedTuple):
    program: Program
    is_question: bool
    """Whether the program only computes a value that the rest of the graph's shapes depend on."""


class Prepared(NamedTuple):
    shapes: Mapping[str, Shape]
    tuned: bool
    program: Program | None
    """None where it depends on the inputs' values."""


class Programs:
    def __init__(self, graph: Callable[[], Graph], backend: Backend) -> None:
        """The graph is asked for only when a program must be made."""
        self.graph, self.backend = graph, backend
        self._prepared: dict[Hashable, _Entry] = {}
        self._listed: list[Prepared] = []
        self._recent: OrderedDict[Hashable, _Entry] = OrderedDict()

    def prepare(self, shapes: Mapping[str, Shape], tune: bool) -> None:
        """Makes the program for these shapes, and keeps it."""
        key = tuple(shapes.values())
        if key not in self._prepared:
            entry = self._prepared[key] = self._build(shapes, (), tune)
            self._listed.append(Prepared(shapes, tune, None if entry.is_question else entry.program))

    def adopt(self, shapes: Mapping[str, Shape], restore: Callable[[], Program], tuned: bool) -> None:
        """Keeps a program that needs no planning."""
        program = _made(restore)
        self._prepared[tuple(shapes.values())] = _Entry(program, False)
        self._listed.append(Prepared(shapes, tuned, program))

    def prepared(self) -> list[Prepared]:
        return list(self._listed)

    def find(self, feeds: Mapping[str, Any], ask: Callable[[Program], dict[str, Array]] | None = None) -> Program:
        """The program that runs these inputs. Unless they are host arrays, `ask` runs a program on them."""
        key: tuple[Hashable, ...] = tuple([array.shape for array in feeds.values()])
        answers: list[Array] = []
        while True:
            program, is_question = self._prepared.get(key) or self._recall(key, feeds, answers)
            if not is_question:
                return program
            answers.append((ask(program) if ask else program.run(feeds))["answer"].copy())
            key = (*key, answers[-1].tobytes())

    def close(self) -> None:
        self._listed.clear()
        for entries in self._prepared, self._recent:
            while entries:
                entries.popitem()[1].program.close()

    def _recall(self, key: Hashable, feeds: Mapping[str, Any], answers: Sequence[Array]) -> _Entry:
        if key not in self._recent:
            shapes = {name: array.shape for name, array in feeds.items()}
            self.graph()  # An engine's fault is not the input's.
            try:
                entry = self._build_making_room(shapes, answers)
            except ModelError as error:
                given = ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items())
                raise InputError(f"the model cannot run on input {given}: {error}") from None
            held = sum(entry.program.nbytes for entry in self._recent.values())
            while len(self._recent) >= MOST_PROGRAMS or held > MOST_BYTES:
                oldest = self._recent.popitem(last=False)[1].program
                held -= oldest.nbytes
                oldest.close()
            self._recent[key] = entry
        self._recent.move_to_end(key)
        return self._recent[key]

    def _build_making_room(self, shapes: Mapping[str, Shape], answers: Sequence[Array]) -> _Entry:
        try:
            return self._build(shapes, answers, tune=False)
        except OutOfMemoryError:
            if not self._recent:
                raise
        while self._recent:
            self._recent.popitem()[1].program.close()
        return self._build(shapes, answers, tune=False)

    def _build(self, shapes: Mapping[str, Shape], answers: Sequence[Array], tune: bool) -> _Entry:
        for name, shape in shapes.items():
            if len(shape) > MAX_RANK:
                raise InputError(f"input {name!r} with {len(shape)} axes is over the limit of {MAX_RANK}")
            if math.prod(shape) > MAX_ELEMENTS:
                raise InputError(f"input {name!r} of shape {shape} is over the limit of {MAX_ELEMENTS} elements")
        try:
            graph, is_question = specialize(self.graph(), shapes, answers), False
        except Question as question:
            graph, is_question = question.graph, True
        return _Entry(_made(lambda: self.backend.prepare(graph, tune)), is_question)


def _made(make: Callable[[], Program]) -> Program:
    try:
        return make()
    except DeviceError as error:  # Through its traceback, whoever holds the error would hold what was allocated so far.
        raise error.with_traceback(None) from None
