"""Why a stage ends. After its run, `answer` reads what was missing; `resume` gives the state that knows it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.types import BOOL, DType, Shape
from weldnn.stages.state import EXACT, FITTED, Fixed, Listed, Multiple, State, Store, Stored

ANSWER = ":answer"
Stack = Callable[[Sequence[Any], Shape], Any]
"""Lays arrays one after another in a new one of this shape."""

_LEAST_CAPACITY, _LEAST_BOUND = 8, 256


def _power_of_two(n: int, least: int) -> int:
    return max(1 << max(n - 1, 0).bit_length(), least)


class Question(ABC):
    @abstractmethod
    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable: ...

    @abstractmethod
    def resume(self, state: State, answer: Any) -> State: ...

    def foreseen(self, state: State) -> Sequence[Hashable]:
        """The answers, if there are few enough to plan for all."""
        return ()


@dataclass(frozen=True)
class Contents(Question):
    """Of a value, such as a condition. These registers hold it."""

    dtype: DType
    shape: Shape
    registers: frozenset[int]

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        return results[ANSWER].tobytes()

    def foreseen(self, state: State) -> Sequence[Hashable]:
        return (b"\0", b"\1") if self.dtype == BOOL and math.prod(self.shape) == 1 else ()

    def resume(self, state: State, answer: Any) -> State:
        known = Fixed(Constant.of(np.frombuffer(answer, self.dtype).reshape(self.shape)))
        if not self.registers:
            return replace(state, answers=(*state.answers, known))
        return replace(state, registers=tuple((r, known if r in self.registers else x) for r, x in state.registers))


@dataclass(frozen=True)
class Onward(Question):
    """Nothing is missing: the run moves between the device and a layer on the host."""

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        return None

    def foreseen(self, state: State) -> Sequence[Hashable]:
        return (None,)

    def resume(self, state: State, answer: Any) -> State:
        return state


@dataclass(frozen=True)
class Exact(Question):
    counts: frozenset[int]

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        return tuple([(n, n) if i in self.counts else state.bounds[i] for i, n in enumerate(store.counts)])

    def resume(self, state: State, answer: Any) -> State:
        return replace(state, bounds=answer, way=EXACT, answers=())


@dataclass(frozen=True)
class Bounds(Question):
    """All counts that have no bound get one power of two between them, which keeps plans few."""

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        free = [abs(n) for n, (low, high) in zip(store.counts, state.bounds, strict=True) if high - low == math.inf]
        return _power_of_two(max(free), _LEAST_BOUND)

    def resume(self, state: State, answer: Any) -> State:
        bounds = ((max(a, -answer), min(b, answer)) if b - a == math.inf else (a, b) for a, b in state.bounds)
        return replace(state, bounds=tuple(bounds), answers=())


@dataclass(frozen=True)
class Capacities(Question):
    """These counts get the next power of two."""

    counts: frozenset[int]

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        return tuple(
            (low, min(high, _power_of_two(n, _LEAST_CAPACITY)) if index in self.counts else high)
            for index, (n, (low, high)) in enumerate(zip(store.counts, state.bounds, strict=True))
        )

    def resume(self, state: State, answer: Any) -> State:
        return replace(state, bounds=answer, way=FITTED, answers=())


@dataclass(frozen=True)
class Items(Question):
    """Those that a loop has collected in this list. If they are alike they are stacked, and their number is a count."""

    collected: int

    def answer(self, state: State, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        items, store.lists[self.collected] = store.lists[self.collected], []
        described = [(array.dtype, array.shape, shape) for array, shape in items]
        if len(set(described)) != 1:
            store.arrays |= {f":item {index}": item.array for index, item in enumerate(items)}
            return Listed(tuple(Stored(f":item {index}", *one, True) for index, one in enumerate(described)))
        (dtype, capacity, shape), room = described[0], _power_of_two(len(items), _LEAST_CAPACITY)
        store.arrays[":items"] = stack([item.array for item in items], (room, *capacity))
        store.counts.append(len(items))
        return Listed(stacked=Stored(":items", dtype, (room, *capacity), (Multiple(len(state.bounds)), *shape), True))

    def resume(self, state: State, answer: Any) -> State:
        ours = Listed(collected=self.collected)
        registers = tuple((r, answer if isinstance(x, Listed) and x == ours else x) for r, x in state.registers)
        more = ((1, answer.stacked.capacity[0]),) if answer.stacked else ()
        return replace(state, registers=registers, bounds=state.bounds + more)
