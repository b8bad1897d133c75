"""Graphs inside a node, as plain data: `If` chooses between two, and `Loop` repeats one.

Their `expand` takes the one way that the conditions' values give. `weldnn.stages` runs them with no plan for each way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Node, Value
from weldnn.graph.counts import same
from weldnn.graph.op import Composite, Op
from weldnn.graph.ops.sequence import TensorList, appended, is_empty, items_of, joined
from weldnn.graph.types import BOOL, INT64, TensorSpec, Unsupported, require

if TYPE_CHECKING:
    from weldnn.graph.builder import Builder
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class Step:
    op: Op
    name: str
    inputs: tuple[int | None, ...]
    outputs: int


@dataclass(frozen=True)
class Body:
    """Values are numbered: first the arguments, then each step's outputs in turn."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @classmethod
    def of(
        cls, nodes: Sequence[Node], results: Sequence[Value], formal: Sequence[Value] = ()
    ) -> tuple[Body, list[Value]]:
        """The body and its arguments: the formal ones, then all that the nodes read from outside, constants too."""
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys([*formal, *(value for node in nodes for value in node.inputs), *results])
        arguments = [value for value in used if value is not None and value not in made]
        numbers = {value: number for number, value in enumerate([*arguments, *made])}
        steps = tuple(Step(n.op, n.name, tuple(map(numbers.get, n.inputs)), len(n.outputs)) for n in nodes)
        return cls(steps, tuple(numbers[value] for value in results)), arguments

    def run(self, b: Builder, arguments: Sequence[Value]) -> list[Value]:
        values = list(arguments)
        for step in self.steps:
            inputs = [None if number is None else values[number] for number in step.inputs]
            try:
                outputs = b.apply_many(step.op, inputs, step.outputs)
                require(len(outputs) >= step.outputs, f"it gives {len(outputs)} outputs, not {step.outputs}")
            except Unsupported as reason:
                raise Unsupported(f"inner node '{step.name}' ({step.op}): {reason}") from None
            values += outputs[: step.outputs]
        return [values[number] for number in self.results]


@dataclass(frozen=True)
class ForEach(Composite):
    """Runs a body on each item of a sequence. Sequences among the first `mapped` inputs give their items in step."""

    body: Body
    mapped: int

    def expand(self, b: Tracer, *inputs: Value) -> list[Value]:
        count = len(items_of(b, inputs[0]))
        is_mapped = [index < self.mapped and isinstance(x, TensorList) for index, x in enumerate(inputs)]
        columns = [items_of(b, x) if mapped else [x] * count for x, mapped in zip(inputs, is_mapped, strict=True)]
        require(all(len(column) == count for column in columns), "the sequences differ in length")
        turns = [self.body.run(b, arguments) for arguments in zip(*columns, strict=True)]
        return [TensorList(b, [turn[k] for turn in turns]) for k in range(len(self.body.results))]


def holds(b: Tracer, condition: Value) -> bool:
    require(condition.type.size == 1, "the condition must have one element")
    return bool(b.known(condition).item())


@dataclass(frozen=True)
class If(Composite):
    """The inputs are the condition, the first branch's arguments, and the second's. A plan holds one branch only."""

    then_branch: Body
    else_branch: Body
    then_arguments: int

    def expand(self, b: Tracer, condition: Value, *arguments: Value) -> list[Value]:
        if holds(b, condition):
            return self.then_branch.run(b, arguments[: self.then_arguments])
        return self.else_branch.run(b, arguments[self.then_arguments :])

    def __str__(self) -> str:
        return "If"


@dataclass(frozen=True)
class Loop(Composite):
    """The inputs are the most turns, a condition, the first carried values, and what else the body reads.

    The body takes the turn's number, True, the carried values and those others. It gives the next condition, the next
    carried values, and an item for each of `collected`. The outputs are the last carried values, then the lists.
    """

    body: Body
    carried: int
    collected: int

    def expand(self, b: Tracer, most: Value, condition: Value, *arguments: Value) -> list[Value]:
        carried, others = list(arguments[: self.carried]), arguments[self.carried :]
        lists, turn = [TensorList(b) for _ in range(self.collected)], 0
        while holds(b, goes_on(b, number := b.constant(turn, INT64), most, condition)):
            require(turn < 1 << 16, "it has too many turns to be written out")
            condition, *results = self.body.run(b, [number, b.constant(True), *carried, *others])
            carried, items, turn = results[: self.carried], results[self.carried :], turn + 1
            lists = [appended(b, *pair) for pair in zip(lists, items, strict=True)]
        return [*carried, *lists]

    def __str__(self) -> str:
        return "Loop"


def goes_on(b: Tracer, turn: Value, most: Value, condition: Value) -> Value:
    require(most.type.size == condition.type.size == 1, "the trip count and the condition must have one element each")
    within, condition = turn < b.cast(b.reshape(most, ()), INT64), b.cast(b.reshape(condition, ()), BOOL)
    for one, other in (within, condition), (condition, within):
        if one.constant:
            return other if holds(b, one) else one
    return b.map("bit_and", within, condition)


@dataclass(frozen=True)
class Stack(Composite):
    """A loop's items along a new axis. With none, `item` gives the other axes, of which a free one has size 0."""

    item: TensorSpec
    axis: int = 0
    backwards: bool = False

    def expand(self, b: Tracer, items: Value) -> Value:
        if not is_empty(items):
            stacked = joined(b, items, self.axis, new_axis=True)
            return b.slice(stacked, self.axis, None, None, -1) if self.backwards else stacked
        sizes = [n if isinstance(n, int) else 0 for n in self.item.shape or ()]
        sizes.insert(self.axis % (len(sizes) + 1), 0)
        return b.constant(np.empty(sizes), self.item.dtype)


@dataclass(frozen=True)
class Extend(Composite):
    """A tensor with a loop's items concatenated to it."""

    axis: int

    def expand(self, b: Tracer, first: Value, items: Value) -> Value:
        if is_empty(items):
            return first
        rest = joined(b, items, self.axis, new_axis=False)
        return rest if same(first.type.size, 0) else b.concat([first, rest], self.axis)
