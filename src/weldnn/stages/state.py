"""What is known between two stages, and what is at hand.

A `State` describes the live values in a standard form, so that the turns of a loop, and frames with other counts, come
to the same one and share its plan. `Store` has one run's arrays and counts.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from weldnn.graph.constant import Constant
from weldnn.graph.types import DType, Shape


class Multiple(NamedTuple):
    """A size that is one of the state's counts, times a factor."""

    count_: int
    factor: int = 1


Form = int | Multiple


class Fixed(NamedTuple):
    constant: Constant

    def __repr__(self) -> str:
        return self.constant.key


class Stored(NamedTuple):
    """An array of the store."""

    name: str
    dtype: DType
    capacity: Shape
    shape: tuple[Form, ...]
    from_data: bool


class Numbers(NamedTuple):
    dtype: DType
    shape: Shape
    numbers: tuple[Form, ...]


class Listed(NamedTuple):
    """A `TensorList`."""

    listed: tuple[Any, ...] = ()
    stacked: Any = None
    collected: int | None = None


FREE, FITTED, EXACT = range(3)
"""How the next instruction is traced: with counts as they are, with capacities fitted to them, or with none."""


@dataclass(frozen=True)
class State:
    position: int
    registers: tuple[tuple[int, Any], ...]
    bounds: tuple[tuple[float, float], ...] = ()
    """Of each count."""
    way: int = FREE
    answers: tuple[Fixed, ...] = ()
    """The values that the next instruction has asked for so far, apart from its inputs."""

    @cached_property
    def key(self) -> bytes:
        return hashlib.blake2b(repr(self).encode(), digest_size=16).digest()


class Item(NamedTuple):
    """What one turn of a loop has given."""

    array: Any
    shape: Shape


@dataclass
class Store:
    arrays: dict[str, Any]
    counts: list[int] = field(default_factory=list)
    lists: list[list[Item]] = field(default_factory=list)

    def shape(self, forms: tuple[Form, ...]) -> Shape:
        return tuple([self.counts[n.count_] * n.factor if isinstance(n, Multiple) else n for n in forms])
