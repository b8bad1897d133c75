"""Graphs inside a node, as plain data, and `If`, which chooses between two."""

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.graph.core import Node, Value
from weldnn.graph.op import Composite, Op
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Unsupported, require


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
    def of(cls, nodes: Sequence[Node], results: Sequence[Value]) -> tuple["Body", list[Value]]:
        """The body and its arguments: all that the nodes read from outside, constants too."""
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *results])
        arguments = [value for value in used if value is not None and value not in made]
        numbers = {value: number for number, value in enumerate([*arguments, *made])}
        steps = tuple(Step(n.op, n.name, tuple(map(numbers.get, n.inputs)), len(n.outputs)) for n in nodes)
        return cls(steps, tuple(numbers[value] for value in results)), arguments

    def run(self, b: Tracer, arguments: Sequence[Value]) -> list[Value]:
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
class If(Composite):
    """The inputs are the condition, the first branch's arguments, and the second's. A plan holds one branch only."""

    then_branch: Body
    else_branch: Body
    then_arguments: int

    def expand(self, b: Tracer, condition: Value, *arguments: Value) -> list[Value]:
        require(condition.type.size == 1, "the condition must have one element")
        if b.known(condition).item():
            return self.then_branch.run(b, arguments[: self.then_arguments])
        return self.else_branch.run(b, arguments[self.then_arguments :])

    def __str__(self) -> str:
        return "If"
