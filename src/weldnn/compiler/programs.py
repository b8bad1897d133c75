"""A network's programs, one for each input shape, in a bounded cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from weldnn.compiler.backend import Backend, Program
from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph
from weldnn.graph.trace import Question, specialize
from weldnn.graph.types import Array, Shape

MOST_PROGRAMS = 32
MOST_BYTES = 2 << 30
"""The bound on the device memory of programs other than the latest and those prepared while loading."""


class _Entry(NamedTuple):
    program: Program
    is_question: bool
    """Whether the program only computes a value that the rest of the graph's shapes depend on."""


class Programs:
    def __init__(self, graph: Callable[[], Graph], backend: Backend) -> None:
        """The graph is asked for only when a program must be made."""
        self._graph, self.backend = graph, backend
        self._prepared: dict[Hashable, _Entry] = {}
        self._recent: OrderedDict[Hashable, _Entry] = OrderedDict()

    def prepare(self, shapes: Mapping[str, Shape], tune: bool) -> None:
        """Makes the program for these shapes, and keeps it."""
        key = tuple(shapes.values())
        if key not in self._prepared:
            self._prepared[key] = self._build(shapes, (), tune)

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
        for entries in self._prepared, self._recent:
            while entries:
                entries.popitem()[1].program.close()

    def _recall(self, key: Hashable, feeds: Mapping[str, Any], answers: Sequence[Array]) -> _Entry:
        if key not in self._recent:
            held = sum(entry.program.nbytes for entry in self._recent.values())
            shapes = {name: array.shape for name, array in feeds.items()}
            try:
                entry = self._build(shapes, answers, tune=False)
            except ModelError as error:
                given = ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items())
                raise InputError(f"the model cannot run on input {given}: {error}") from None
            while len(self._recent) >= MOST_PROGRAMS or held > MOST_BYTES:
                oldest = self._recent.popitem(last=False)[1].program
                held -= oldest.nbytes
                oldest.close()
            self._recent[key] = entry
        self._recent.move_to_end(key)
        return self._recent[key]

    def _build(self, shapes: Mapping[str, Shape], answers: Sequence[Array], tune: bool) -> _Entry:
        try:
            return _Entry(self.backend.prepare(specialize(self._graph(), shapes, answers), tune), False)
        except Question as question:
            return _Entry(self.backend.prepare(question.graph, tune), True)
