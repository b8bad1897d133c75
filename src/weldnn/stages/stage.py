"""A stage: all of a model that can be planned from one state on, and how a run goes on after it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weldnn.graph.types import INT64, Shape
from weldnn.stages.questions import ANSWER, Question, Stack
from weldnn.stages.state import Form, Item, State, Store

COUNTS = ":counts"
"""The input that has the state's counts, and the output that has new ones."""
FOR_HOST = ANSWER, COUNTS


@dataclass
class Stage:
    """Its graph reads the store's arrays and `COUNTS`. What it does not change passes it by."""

    counts: list[int] = field(default_factory=list)
    """Where each of the next counts is, among the earlier ones and then the new."""
    arrays: dict[str, str] = field(default_factory=dict)
    """Each of the next arrays is a result, or else one of the store's."""
    lists: list[tuple[int | None, list[tuple[str, tuple[Form, ...]]]]] = field(default_factory=list)
    """Each of the next lists is an earlier one, if any, and more items."""
    then: tuple[State, Question] | None = None
    shapes: dict[str, tuple[Form, ...]] = field(default_factory=dict)
    """Those of the last stage's outputs that have counts. It gives each flat, with what is in use first."""
    on_host: bool = False
    """Whether it is one layer in the user's Python."""

    @property
    def is_whole(self) -> bool:
        """Whether its results are the model's, just as they are."""
        return not self.then and not self.shapes

    def feeds(self, store: Store) -> dict[str, Any]:
        return store.arrays | {COUNTS: np.array(store.counts, INT64)}

    def advance(self, store: Store, results: Mapping[str, Any], stack: Stack) -> Hashable:
        """Brings the store to the next state, and gives the answer to the question."""
        assert self.then
        self._count(store, results)
        found = {**store.arrays, **results}
        store.arrays = {name: found[source] for name, source in self.arrays.items()}
        store.lists = [
            ([] if earlier is None else store.lists[earlier]) + [Item(found[x], store.shape(s)) for x, s in items]
            for earlier, items in self.lists
        ]
        return self.then[1].answer(self.then[0], store, results, stack)

    def outputs(self, store: Store, results: Mapping[str, Any]) -> dict[str, tuple[Any, Shape | None]]:
        """The last stage's results, each with the shape that it is to be cut to."""
        self._count(store, results)
        shapes = {name: store.shape(forms) for name, forms in self.shapes.items()}
        return {name: (array, shapes.get(name)) for name, array in results.items() if name != COUNTS}

    def _count(self, store: Store, results: Mapping[str, Any]) -> None:
        counts = store.counts + results[COUNTS].tolist() if COUNTS in results else store.counts
        store.counts = [counts[index] for index in self.counts]


def trimmed(flat: Any, shape: Shape) -> Any:
    return flat[: math.prod(shape)].reshape(shape).copy()
