"""A network's programs, in a cache that is bounded by memory: one for each input shape, or one for each stage."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weldnn.devices.base import Device, Program
from weldnn.devices.host import HostProgram
from weldnn.errors import DeviceError, InputError, ModelError, OutOfMemoryError
from weldnn.graph.core import Graph
from weldnn.graph.custom import HostLayer
from weldnn.graph.ops.control import Loop
from weldnn.graph.trace import MAX_ELEMENTS, DataDependentShape, specialize
from weldnn.graph.types import MAX_RANK, Array, Shape
from weldnn.net.lru import Lru
from weldnn.net.turns import Turns
from weldnn.stages.questions import Onward
from weldnn.stages.stage import Stage, trimmed
from weldnn.stages.state import State, Store

if TYPE_CHECKING:
    from weldnn.stages.flow import Flow

MOST_BYTES = 2 << 30
"""The bound on the memory that programs have added, apart from the latest and those prepared while loading."""
_STAGE_BYTES = 16 << 10
_MOST_FORESEEN = 16
"""How many stages of one input shape are planned while loading."""

Shapes = Mapping[str, Shape]


class Entry(NamedTuple):
    program: Program | None
    """A stage that computes nothing has none."""
    stage: Stage | None = None
    """None if the program is the whole model."""
    name: str = ""
    """Identifies a stage's graph in an engine."""

    def close(self) -> None:
        if self.program:
            self.program.close()


def _is_full(entries: Collection[Entry]) -> bool:
    return sum(entry.program.nbytes if entry.program else _STAGE_BYTES for entry in entries) > MOST_BYTES


def stack_on_host(items: Sequence[Array], shape: Shape) -> Array:
    stacked = np.zeros(shape, items[0].dtype)
    np.stack(items, out=stacked[: len(items)])
    return stacked


class Programs:
    """Its methods are for the thread whose turn it is to run."""

    def __init__(self, graph: Callable[[], Graph], device: Device, turns: Turns) -> None:
        """The graph is asked for only when a program must be made."""
        self.graph, self.device, self.turns = graph, device, turns
        self._shapes: dict[Hashable, tuple[Shapes, bool]] = {}
        self._prepared: dict[Hashable, Entry] = {}
        self._recent = Lru(_is_full)
        self._flow: Flow | None = None

    def prepare(self, shapes: Shapes, tune: bool, restore: Callable[[], Program] | None = None) -> None:
        """Makes the program for these shapes, or restores a saved one, and keeps it."""
        if (key := tuple(shapes.values())) not in self._prepared:
            self._prepared[key] = Entry(_made(restore)) if restore else self._first(shapes, tune)
            self._shapes[key] = shapes, tune
            self._foresee(self._prepared[key], tune)

    def prepared(self) -> list[tuple[Shapes, bool, Program | None]]:
        """The shapes, whether they were tuned, and the program unless the model runs in stages."""
        entries = [self._prepared[key] for key in self._shapes]
        return [(*one, None if e.stage else e.program) for one, e in zip(self._shapes.values(), entries, strict=True)]

    def stages(self) -> dict[str, Program]:
        entries = *self._recent, *self._prepared.values()
        return {e.name: e.program for e in entries if e.stage and e.program and not e.stage.on_host}

    def find(self, feeds: Mapping[str, Any]) -> Entry:
        """The whole model for these inputs, or its first stage."""
        key = tuple([array.shape for array in feeds.values()])
        if entry := self._prepared.get(key) or self._recent.get(key):
            return entry
        shapes = dict(zip(feeds, key, strict=True))
        return self._plan(key, feeds, lambda: self._first(shapes, tune=False))

    def program(self, key: Hashable, feeds: Mapping[str, Any], graph: Callable[[], Any]) -> Any:
        """The one that is kept under this key, or else a new one of this concrete graph."""

        def make() -> Entry:
            return Entry(_made(lambda: self.device.prepare(graph(), False)))

        return (self._recent.get(key) or self._plan(key, feeds, make)).program

    def plan_together(self, graphs: Mapping[Hashable, Graph]) -> None:
        """On a GPU, before the first run. Unlike the other methods, it takes its own turns."""
        with self.turns.planning:
            programs = self.device.prepare_together([*graphs.values()])  # type: ignore[attr-defined]
            for key in graphs:
                entry = Entry(_made(lambda: next(programs)))
                with self.turns.running:
                    self._recent.add(key, entry)

    def run(self, feeds: Mapping[str, Array], run: Callable[[Any, Any], Any] | None = None) -> dict[str, Array]:
        """On host arrays. `run` stands for a program's own."""
        run = run or (lambda program, given: program.run(given))
        if not (entry := self.find(feeds)).stage:
            return run(entry.program, feeds)
        results = self.run_stages(entry, feeds, lambda program, given, stage: run(program, given), stack_on_host)
        return {name: array if shape is None else trimmed(array, shape) for name, (array, shape) in results.items()}

    def run_stages(
        self, entry: Entry, feeds: Mapping[str, Any], run: Callable[[Any, Any, Stage], Any], stack: Callable[..., Any]
    ) -> dict[str, tuple[Any, Shape | None]]:
        """`run` takes a program, its inputs, and its stage."""
        store = Store(dict(feeds))
        while True:
            stage: Any = entry.stage
            results = run(entry.program, stage.feeds(store), stage) if entry.program else {}
            if not stage.then:
                return stage.outputs(store, results)
            entry = self._next(stage, stage.advance(store, results, stack), feeds)

    def close(self) -> None:
        self._recent.close()
        self._flow = None
        self._shapes.clear()
        while self._prepared:
            self._prepared.popitem()[1].close()

    def _next(self, stage: Stage, answer: Hashable, feeds: Mapping[str, Any]) -> Entry:
        assert stage.then
        state, question = stage.then
        key = state.key, question, answer
        if entry := self._prepared.get(key) or self._recent.get(key):
            return entry
        return self._plan(key, feeds, lambda: self._stage(question.resume(state, answer), tune=False))

    def _foresee(self, first: Entry, tune: bool) -> None:
        """Plans the stages after each way that a condition can go. One that fails is left to its run."""
        waiting, most = deque([first]), len(self._prepared) + _MOST_FORESEEN
        while waiting and len(self._prepared) < most:
            if (stage := waiting.popleft().stage) and stage.then:
                state, question = stage.then
                most += isinstance(question, Onward)  # Every run goes this way.
                for answer in question.foreseen(state):
                    if (key := (state.key, question, answer)) not in self._prepared:
                        with contextlib.suppress(ModelError):
                            self._prepared[key] = self._stage(question.resume(state, answer), tune)
                            waiting.append(self._prepared[key])

    def _plan(self, key: Hashable, feeds: Mapping[str, Any], make: Callable[[], Entry]) -> Entry:
        while not (entry := self._recent.get(key)):
            with self.turns.stepping_aside():
                with self.turns.running:
                    if self._recent.get(key):  # Another thread has planned it meanwhile.
                        continue
                self.graph()  # An engine's fault is not the input's.
                with _blaming(feeds):
                    entry = self._making_room(make)
                with self.turns.running:
                    self._recent.add(key, entry)
        return entry

    def _making_room(self, make: Callable[[], Entry]) -> Entry:
        try:
            return make()
        except OutOfMemoryError:
            if not self._recent:
                raise
        with self.turns.running:
            self._recent.close()
        return make()

    def _first(self, shapes: Shapes, tune: bool) -> Entry:
        for name, shape in shapes.items():
            if len(shape) > MAX_RANK:
                raise InputError(f"input {name!r} with {len(shape)} axes is over the limit of {MAX_RANK}")
            if math.prod(shape) > MAX_ELEMENTS:
                raise InputError(f"input {name!r} of shape {shape} is over the limit of {MAX_ELEMENTS} elements")
        if not self._flow and not any(isinstance(node.op, Loop) for node in self.graph().nodes):
            with contextlib.suppress(DataDependentShape):
                graph = specialize(self.graph(), shapes)
                if not any(isinstance(node.op, HostLayer) for node in graph.nodes):
                    return Entry(_made(lambda: self.device.prepare(graph, tune)))
        from weldnn.stages.flow import Flow
        from weldnn.stages.tracing import first_state

        self._flow = self._flow or Flow(self.graph())
        entry = self._stage(first_state(self._flow, shapes), tune)
        return Entry(entry.program) if entry.stage and entry.stage.is_whole else entry

    def _stage(self, state: State, tune: bool) -> Entry:
        from weldnn.stages.tracing import trace

        assert self._flow
        graph, stage = trace(self._flow, state)
        if stage.on_host:
            return Entry(HostProgram(graph, _STAGE_BYTES) if graph.outputs else None, stage)
        program = _made(lambda: self.device.prepare(graph, tune)) if graph.outputs else None
        return Entry(program, stage, graph.digest())


@contextlib.contextmanager
def _blaming(feeds: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        given = ", ".join(f"{name!r} of shape {array.shape}" for name, array in feeds.items())
        raise InputError(f"the model cannot run on input {given}: {error}") from None


def _made(make: Callable[[], Program]) -> Program:
    try:
        return make()
    except DeviceError as error:  # Through its traceback, whoever holds the error would hold what was allocated so far.
        raise error.with_traceback(None) from None
