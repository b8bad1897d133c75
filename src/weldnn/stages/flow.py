"""A free graph as a list of instructions with jumps, so that tracing can stop anywhere in it and go on from there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.control import Body, If, Loop, goes_on, holds
from weldnn.graph.ops.sequence import TensorList, appended, whole

Register = int | None


@dataclass(eq=False)
class Instruction:
    node: Node
    """What errors name."""
    compute: Callable[..., Any] | None
    """Takes the tracer and the inputs' values, and gives the outputs'. Without it, this is the head of a loop, whose
    inputs are the most turns, whether another follows, its number, and all that changes from one to the next."""
    inputs: Sequence[Register] = ()
    outputs: Sequence[int] = ()
    target: int | None = None
    """If given, where to go on unless `compute` gives True."""
    live: set[Register] = field(default_factory=set)
    """The registers that it or a later instruction reads."""


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.specs, self.output_specs, self.instructions = graph.specs, graph.output_specs, list[Instruction]()
        self.constants: dict[Register, Constant] = {}
        self._registers = itertools.count()
        registers: dict[Value | None, Any] = {value: self._new() for value in graph.inputs.values()} | {None: None}
        self.inputs: dict[str, int] = {name: registers[value] for name, value in graph.inputs.items()}

        def register(value: Value | None) -> Any:
            if value and value.constant and value not in registers:
                registers[value] = self._constant(value.constant)
            return registers[value]

        for node in graph.pruned().nodes:
            results = self._add(node, list(map(register, node.inputs)), len(node.outputs))
            registers.update(zip(node.outputs, results, strict=True))
        self.outputs: dict[str, int] = {name: register(value) for name, value in graph.outputs.items()}
        last = Node(Op(), (), (), ("outputs",))
        for name, output in self.outputs.items():
            if name in graph.output_specs and graph.output_specs[name].is_sequence:  # A loop may still hold its items.
                self._emit(last, lambda b, x: [whole(x)], [output], [output])
        self._emit(last, None, list(self.outputs.values()))
        self._find_live_registers()

    def _new(self) -> int:
        return next(self._registers)

    def _constant(self, constant: Constant) -> int:
        self.constants[register := self._new()] = constant
        return register

    def _emit(self, node: Node, compute: Any, inputs: Sequence[Register], outputs: Sequence[int] = ()) -> Instruction:
        self.instructions.append(Instruction(node, compute, inputs, outputs))
        return self.instructions[-1]

    def _add(self, node: Node, inputs: Sequence[Register], count: int) -> list[int]:
        op, outputs = node.op, [self._new() for _ in range(count)]
        if isinstance(op, If):
            self._if(node, op, inputs, outputs)
        elif isinstance(op, Loop):
            self._loop(node, op, inputs, outputs)
        else:
            self._emit(node, lambda b, *values: b.apply_many(op, values, count), inputs, outputs)
        return outputs

    def _body(self, node: Node, body: Body, arguments: Sequence[Register]) -> list[Register]:
        values = list(arguments)
        for step in body.steps:
            inputs = [None if number is None else values[number] for number in step.inputs]
            values += self._add(Node(step.op, (), (), (step.name,), node.origin), inputs, step.outputs)
        return [values[number] for number in body.results]

    def _if(self, node: Node, op: If, inputs: Sequence[Register], outputs: list[int]) -> None:
        condition, *arguments = inputs
        branch = self._emit(node, holds, [condition])
        self._emit(node, _move, self._body(node, op.then_branch, arguments[: op.then_arguments]), outputs)
        jump = self._emit(node, _never, [])
        branch.target = len(self.instructions)
        self._emit(node, _move, self._body(node, op.else_branch, arguments[op.then_arguments :]), outputs)
        jump.target = len(self.instructions)

    def _loop(self, node: Node, op: Loop, inputs: Sequence[Register], outputs: list[int]) -> None:
        most, first, *arguments = inputs
        carried, lists = outputs[: op.carried], outputs[op.carried :]
        turn, condition, again = self._new(), self._new(), self._new()
        zero, yes = self._constant(Constant.of(np.array(0))), self._constant(Constant.of(np.array(True)))
        self._emit(node, _move, [zero, first, *arguments[: op.carried]], [turn, condition, *carried])
        self._emit(node, lambda b: [TensorList(b) for _ in lists], [], lists)
        start = len(self.instructions)
        self._emit(node, lambda b, *values: [goes_on(b, *values)], [turn, most, condition], [again])
        self._emit(node, None, [most, again, turn, *outputs])
        leave = self._emit(node, holds, [again])
        results = self._body(node, op.body, [turn, yes, *carried, *arguments[op.carried :]])
        for collected, item in zip(lists, results[1 + op.carried :], strict=True):
            self._emit(node, lambda b, *pair: [appended(b, *pair)], [collected, item], [collected])
        self._emit(node, _next_turn, [turn, *results[: 1 + op.carried]], [turn, condition, *carried])
        self._emit(node, _never, []).target = start
        leave.target = len(self.instructions)

    def _find_live_registers(self) -> None:
        changed = True
        while changed:
            changed, later = False, set[Register]()
            for one in reversed(self.instructions):
                later = set() if one.compute is _never else later
                later = later if one.target is None else later | self.instructions[one.target].live
                later = later.difference(one.outputs) | {r for r in one.inputs if r not in self.constants} - {None}
                changed, one.live = changed or later != one.live, later


def _move(b: Any, *values: Value) -> Sequence[Value]:
    return values


def _never(b: Any) -> bool:
    return False


def _next_turn(b: Any, turn: Value, *values: Value) -> Sequence[Value]:
    return turn + 1, *values
