"""Tracing a flow from a state up to the first thing that only a run can tell."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.errors import ModelError
from weldnn.graph.core import Graph, Value
from weldnn.graph.counts import Count, Size, Unbounded, Undecided, bounds, count_of, counts_in
from weldnn.graph.custom import HostLayer
from weldnn.graph.ops.sequence import TensorList, Unjoined, as_tensors, item_specs
from weldnn.graph.types import INT64, Shape, TensorSpec, TensorType, Unsupported, require
from weldnn.stages import padding
from weldnn.stages.counting import Counted, Counting, Unknown
from weldnn.stages.flow import Flow, Instruction
from weldnn.stages.padding import Padded
from weldnn.stages.questions import ANSWER, Bounds, Capacities, Contents, Exact, Items, Onward, Question
from weldnn.stages.stage import COUNTS, Stage
from weldnn.stages.state import EXACT, FITTED, FREE, Fixed, Form, Listed, Multiple, Numbers, State, Stored

MOST_UNROLLED = 64
"""A loop whose turns are known to be no more than these is written out in the plan."""


def first_state(flow: Flow, shapes: Mapping[str, Shape]) -> State:
    def given(spec: TensorSpec) -> Stored | Listed:
        if spec.is_sequence:
            return Listed(tuple(map(given, item_specs(spec, shapes))))
        return Stored(spec.name, spec.dtype, shapes[spec.name], shapes[spec.name], False)

    inputs = (given(flow.specs[name]) for name in flow.inputs)
    return State(0, tuple(zip(flow.inputs.values(), inputs, strict=True)))


def trace(flow: Flow, state: State) -> tuple[Graph, Stage]:
    """The graph has no outputs if the stage computes nothing."""
    return _Tracing(flow, state).run()


class _Tracing:
    def __init__(self, flow: Flow, state: State) -> None:
        self._flow, self._b = flow, Counting()
        self._position, self._way, self._answers = state.position, state.way, state.answers
        plain, count = self._b.plain, len(state.bounds)
        given = plain.typed_input(TensorSpec(COUNTS, INT64, (count,)), (count,))
        self.given = [count_of(plain.slice(given, 0, i, i + 1), *ends) for i, ends in enumerate(state.bounds)]
        self._inputs: dict[str, Value] = {}
        self.sources: dict[Value, Stored] = {}
        """The arrays that values come from unchanged."""
        restored: dict[str, Value] = {}
        for _, one in state.registers:
            if repr(one) not in restored:
                restored[repr(one)] = self._restored(one)
        self._values: dict[Any, Any] = {register: restored[repr(one)] for register, one in state.registers}
        self._new_lists = -1

    def run(self) -> tuple[Graph, Stage]:
        is_first = True
        while (instruction := self._flow.instructions[self._position]) is not self._flow.instructions[-1]:
            with self._b.plain.layer(*instruction.node.names, origin=instruction.node.origin):
                inputs = list(map(self._value, instruction.inputs))
                if isinstance(instruction.node.op, HostLayer):
                    return self._on_host(instruction, inputs) if is_first else self._end(instruction, None)
                if stage := self._step(instruction, inputs):
                    return stage
            is_first = False
        with self._b.plain.layer("outputs"):
            outputs = {name: self._value(register) for name, register in self._flow.outputs.items()}
            return _Ending(self._b, self).last(as_tensors(outputs, self._flow.output_specs))

    def _value(self, register: int | None) -> Any:
        if constant := self._flow.constants.get(register):
            return self._b.wrap(constant)
        return None if register is None else self._values[register]

    def _restored(self, one: Any) -> Value:
        b = self._b
        if isinstance(one, Fixed):
            return b.wrap(one.constant)
        if isinstance(one, Numbers):
            return b.of_numbers(np.array(self._sizes(one.numbers), object).reshape(one.shape), one.dtype)
        if isinstance(one, Listed):
            stacked = one.stacked and self._restored(one.stacked)
            return TensorList(b, map(self._restored, one.listed), stacked, one.collected)
        if one.name not in self._inputs:
            self._inputs[one.name] = b.plain.typed_input(TensorSpec(one.name, one.dtype, one.capacity), one.capacity)
        x = padding.at_capacity(b.plain, Padded(self._inputs[one.name], self._sizes(one.shape)))
        self.sources[x.value] = one
        return b.of_padded(x, one.from_data)

    def _sizes(self, forms: Iterable[Form]) -> tuple[Size, ...]:
        return tuple(self.given[n.count_] * n.factor if isinstance(n, Multiple) else n for n in forms)

    def _step(self, instruction: Instruction, inputs: list[Any]) -> tuple[Graph, Stage] | None:
        """Traces one instruction, or ends the stage before it, or makes it be tried in the next way."""
        b = self._b
        b.answers, b.fitted, b.exact = (x.constant for x in self._answers), self._way > FREE, self._way == EXACT
        try:
            results = instruction.compute(b, *inputs) if instruction.compute else self._head(instruction, *inputs)
            if instruction.target is None:
                require(len(results) >= len(instruction.outputs), f"it gives only {len(results)} outputs")
                self._values.update(zip(instruction.outputs, results, strict=False))
        except Unknown as unknown:
            return self._end(instruction, unknown.value)
        except Unjoined as unjoined:
            return self._end(instruction, unjoined)
        except (Undecided, Unsupported, TypeError, ValueError, OverflowError) as reason:
            if self._way == EXACT:
                if not isinstance(reason, Unsupported):
                    raise
                types = ", ".join(str(x.type) for x in inputs if isinstance(x, Counted))
                raise ModelError(f"{instruction.node.describe()}{' on ' + types if types else ''}: {reason}") from None
            way = FITTED if isinstance(reason, Unbounded) and self._way == FREE else EXACT
            if counts := _counts_of(inputs):
                return self._end(instruction, (way, counts))
            self._way, self._answers = way, ()
            return None
        jumps = instruction.target is not None and not results
        self._position = instruction.target if jumps and instruction.target is not None else self._position + 1
        self._way, self._answers = FREE, ()
        return None

    def _on_host(self, instruction: Instruction, inputs: list[Any]) -> tuple[Graph, Stage]:
        """A stage of this layer alone, once its inputs' shapes are exact."""
        if counts := _counts_of(inputs):
            return self._end(instruction, (EXACT, counts))
        self._way = EXACT
        graph, stage = self._step(instruction, inputs) or self._end(self._flow.instructions[self._position], None)
        return graph, replace(stage, on_host=True)

    def _head(self, instruction: Instruction, most: Value, again: Value, turn: Value, *changing: Any) -> tuple[()]:
        """Forgets what is particular to this turn, unless the loop is being written out."""
        b = self._b
        if again.constant and not again.constant.array.item():
            return ()
        endless = most.constant and most.constant.array.item() >= (1 << 31) - 1
        bound = turn if endless else most
        if again.constant and turn.constant and bound.constant and bound.constant.array.item() <= MOST_UNROLLED:
            return ()
        number = b.of_numbers(np.array(count_of(b.padded(turn).value, 0), object), INT64)
        self._values.update(zip(instruction.inputs[2:], [number, *map(self._general, changing)], strict=True))
        return ()

    def _general(self, x: Any) -> Value:
        b = self._b
        if not isinstance(x, TensorList):
            shape = tuple(count_of(n.value, 0, n.high) if isinstance(n, Count) else n for n in x.shape)
            return Counted(b, TensorType(x.dtype, shape), b.padded(x).value, from_data=True)
        if x.stacked:
            return TensorList(b, stacked=self._general(x.stacked))
        if x.collected is None:  # A negative number stands for a list that the store does not have yet.
            self._new_lists -= 1
            return TensorList(b, x.listed, collected=self._new_lists)
        return x

    def _end(self, instruction: Instruction, need: Any) -> tuple[Graph, Stage]:
        ending = _Ending(self._b, self)
        question: Question
        live = {register: self._values[register] for register in sorted(self._values.keys() & instruction.live)}
        registers = tuple((register, ending.describe(x)) for register, x in live.items())
        if need is None:
            question = Onward()
        elif isinstance(need, Counted):
            ending.outputs[ANSWER] = self._b.padded(need).value
            question = Contents(need.dtype, need.shape, frozenset(r for r, x in live.items() if x is need))
        elif isinstance(need, Unjoined):
            question = Items(ending.list_number(need.collected))
        else:
            numbers = frozenset(ending.form(count).count_ for count in need[1])  # type: ignore[union-attr]
            unbounded = any(high - low == math.inf for low, high in ending.bounds)
            question = Exact(numbers) if need[0] == EXACT else Bounds() if unbounded else Capacities(numbers)
        return ending.asking(State(self._position, registers, tuple(ending.bounds), self._way, self._answers), question)


def _counts_of(values: Iterable[Any]) -> list[Count]:
    def sizes(x: Any) -> Iterator[Size]:
        if isinstance(x, TensorList):
            yield from _counts_of([*x.listed, x.stacked])
        elif x is not None:
            yield from x.shape
            yield from () if x.numbers is None else x.numbers.flat

    return counts_in(size for x in values for size in sizes(x))


class _Ending:
    """Describes values for the next state, and has the graph give what the store does not have."""

    def __init__(self, b: Counting, tracing: _Tracing) -> None:
        self._b, self._sources, self._stage = b, tracing.sources, Stage()
        self.outputs: dict[str, Value] = {}
        self.bounds: list[tuple[float, float]] = []
        self._earlier = {n.key: index for index, n in enumerate(tracing.given) if isinstance(n, Count)}
        self._given, self._new = len(tracing.given), list[Value]()
        self._counts: dict[Any, int] = {}
        self._made: dict[Value, str] = {}
        self._names: dict[str, str] = {}
        self._lists: dict[Any, int] = {}

    def form(self, size: Size) -> Form:
        if not isinstance(size, Count):
            return int(size)
        factor, count = size.factored()
        if count.key not in self._counts:
            self._counts[count.key] = len(self.bounds)
            self.bounds.append(bounds(count))
            self._stage.counts.append(self._earlier.get(count.key, self._given + len(self._new)))
            if count.key not in self._earlier:
                self._new.append(self._b.plain.reshape(count.value, (1,)))
        return Multiple(self._counts[count.key], factor)

    def describe(self, x: Any) -> Any:
        if isinstance(x, TensorList):
            if x.collected is None:
                return Listed(tuple(map(self.describe, x.listed)), x.stacked and self.describe(x.stacked))
            if (key := (x.collected, x.listed)) not in self._lists:
                self._lists[key] = len(self._lists)
                items = [(self._array(item)[0], tuple(map(self.form, item.shape))) for item in x.listed]
                self._stage.lists.append((x.collected if x.collected >= 0 else None, items))
            return Listed(collected=self._lists[key])
        if x.constant:
            return Fixed(x.constant)
        if x.numbers is not None:
            return Numbers(x.dtype, x.shape, tuple(map(self.form, x.numbers.flat)))
        source, capacity = self._array(x)
        name = self._names.setdefault(source, f":{len(self._names)}")
        self._stage.arrays[name] = source
        return Stored(name, x.dtype, capacity, tuple(map(self.form, x.shape)), x.from_data)

    def list_number(self, collected: int) -> int:
        return next(number for (own, _), number in self._lists.items() if own == collected)

    def asking(self, state: State, question: Question) -> tuple[Graph, Stage]:
        self._stage.then = state, question
        return self._finish()

    def last(self, outputs: Mapping[str, Any]) -> tuple[Graph, Stage]:
        self._b.fitted = True
        for name, x in outputs.items():
            if counts_in(x.shape):
                self._stage.shapes[name] = tuple(map(self.form, x.shape))
                x = self._b.reshape(x, (math.prod(x.shape),))
            self.outputs[name] = self._b.padded(x).value
        return self._finish()

    def _array(self, x: Value) -> tuple[str, Shape]:
        """Its name among the results or in the store, and its capacity."""
        if stored := self._sources.get(value := self._b.padded(x).value):
            return stored.name, stored.capacity
        self.outputs[name := self._made.setdefault(value, f":made {len(self._made)}")] = value
        return name, value.shape

    def _finish(self) -> tuple[Graph, Stage]:
        plain = self._b.plain
        if self._new:
            self.outputs[COUNTS] = plain.concat(self._new, 0)
        graph = plain.build(self.outputs).pruned() if self.outputs else Graph({}, {}, [], {})
        read = graph.users()
        inputs = {name: value for name, value in graph.inputs.items() if value in read}
        return replace(graph, inputs=inputs, specs={name: graph.specs[name] for name in inputs}), self._stage
