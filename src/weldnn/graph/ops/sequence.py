"""Lists of tensors. They exist only while a graph is traced: a concrete graph has an input or output for each item."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from weldnn.errors import ModelError
from weldnn.graph.core import Value
from weldnn.graph.counts import same
from weldnn.graph.types import TensorSpec, TensorType, normalize_axis, require

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

_TYPE = TensorType(np.dtype(object), ())

ITEM, STACKED = ", item ", "all"
"""An item is named by its sequence's name, `ITEM` and its number. Items along one tensor's first axis are `STACKED`."""


class Unjoined(Exception):
    """The items that a loop has collected are needed."""

    def __init__(self, collected: int) -> None:
        self.collected = collected


class TensorList(Value):
    """Its items stand one by one, or `stacked` along a first axis, whose size may be a count."""

    __slots__ = ("collected", "listed", "stacked")

    def __init__(
        self, b: Tracer, listed: Iterable[Value] = (), stacked: Value | None = None, collected: int | None = None
    ) -> None:
        """`collected` numbers the list in which a running loop keeps the items that come before `listed`."""
        super().__init__(b, "", _TYPE)
        self.listed, self.stacked, self.collected = tuple(listed), stacked, collected
        require(not any(isinstance(item, TensorList) for item in self.listed), "a sequence can hold only tensors")


def whole(x: Value) -> TensorList:
    require(isinstance(x, TensorList), "it takes a sequence, not a tensor")
    assert isinstance(x, TensorList)
    if x.collected is not None:
        raise Unjoined(x.collected)
    return x


def items_of(b: Tracer, x: Value) -> list[Value]:
    if (stacked := whole(x).stacked) is None:
        return list(whole(x).listed)
    return [b.reshape(b.slice(stacked, 0, i, i + 1), stacked.shape[1:]) for i in range(stacked.shape[0])]


def item_specs(spec: TensorSpec, names: Iterable[str]) -> list[TensorSpec]:
    """Of the items of an input that are among these names."""
    return [replace(spec, name=name, is_sequence=False) for name in names if name.startswith(spec.name + ITEM)]


def as_tensors(outputs: Mapping[str, Value], specs: Mapping[str, TensorSpec]) -> dict[str, Value]:
    """The outputs, with the items in place of each that is stated to be a sequence."""
    tensors = {}
    for name, x in outputs.items():
        if isinstance(x, TensorList) != (name in specs and specs[name].is_sequence):
            kind = "a sequence" if isinstance(x, TensorList) else "a tensor"
            raise ModelError(f"output {name!r} is {kind}, and the model does not state it as one")
        if not isinstance(x, TensorList):
            tensors[name] = x
        elif x.stacked:
            tensors[f"{name}{ITEM}{STACKED}"] = x.stacked
        else:
            tensors |= {f"{name}{ITEM}{index}": item for index, item in enumerate(x.listed)}
    return tensors


def appended(b: Tracer, x: Value, item: Value) -> TensorList:
    if isinstance(x, TensorList) and x.collected is not None:
        return TensorList(b, [*x.listed, item], collected=x.collected)
    return TensorList(b, [*items_of(b, x), item])


def is_empty(x: Value) -> bool:
    return not whole(x).listed and not whole(x).stacked


def joined(b: Tracer, x: Value, axis: int, new_axis: bool) -> Value:
    """The items stacked along a new axis, or concatenated."""
    require(not is_empty(x), "the sequence is empty")
    if (stacked := whole(x).stacked) is None:
        items = whole(x).listed
        axis = normalize_axis(axis, items[0].rank + new_axis)
        return b.concat([b.reshape(y, (*y.shape[:axis], 1, *y.shape[axis:])) if new_axis else y for y in items], axis)
    axis = normalize_axis(axis, stacked.rank - 1 + new_axis)
    y = b.transpose(stacked, (*range(1, axis + 1), 0, *range(axis + 1, stacked.rank)))
    return y if new_axis else b.flatten(y, axis, axis + 1)


def are_alike(items: Iterable[Value]) -> bool:
    first, *rest = items
    return all(x.rank == first.rank and all(map(same, x.shape, first.shape)) for x in rest)
