"""A fused graph to tasks. Each operator's rule, in `rules`, says what its kernel needs; this module provides it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from weldnn.compiler.placement import Placement, padded_channels
from weldnn.errors import ModelError
from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.elements import FP32, Element, element_of
from weldnn.graph.op import Op, as_tuple
from weldnn.graph.ops.fused import Fused, anchor_of
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.shape import Reshape
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT64, Array, Unsupported
from weldnn.kernels.common.access import Epilogue, Frame
from weldnn.kernels.common.call import Target, Task
from weldnn.kernels.common.layout import channels_last
from weldnn.kernels.common.scalar import ONLY_FLOAT32
from weldnn.kernels.common.tensor import Packing, Tensor
from weldnn.kernels.elementwise.pointwise import Pointwise, frame_for

Rule = TypeVar("Rule", bound=Callable[..., None])

RULES: dict[type, Callable[..., None]] = {}
WITH_EPILOGUE: set[type] = set()


def lowers(*kinds: type, epilogue: bool = True) -> Callable[[Rule], Rule]:
    """Registers `rule(lowering, op, *inputs)`.

    With `epilogue`, pointwise nodes fuse into the operator, and the rule writes through `Lowering.epilogue`. Without,
    it writes to `Lowering.output` for each of `Lowering.node.outputs`.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        WITH_EPILOGUE.update(kinds if epilogue else ())
        return rule

    return register


def _check_float64(op: Fused, inputs: Iterable[Value]) -> None:
    """No tensor is stored in float64, but an epilogue may compute in it."""
    if not any(isinstance(step.op, Map) and step.op.function in ONLY_FLOAT32 for step in op.steps):
        return
    types = op.registers([value.type for value in inputs], lambda op, *types: op.infer(*types))
    for step in op.steps:
        if isinstance(step.op, Map) and step.op.function in ONLY_FLOAT32 and types[step.operands[0]].dtype == FLOAT64:
            raise Unsupported(f"{step.op} of float64 is not supported on the GPU")


@dataclass(frozen=True)
class Work:
    """One launch, before its configuration is chosen."""

    task: Task[Any]
    names: tuple[str, ...]
    label: str
    where: str
    """The node, as errors name it."""
    behind: int = 0
    """If not 0, it also waits for the launch this many places before it."""


@dataclass(frozen=True)
class Fusion:
    """One launch in place of those from `start` to before `stop`."""

    start: int
    stop: int
    work: Work


@dataclass(frozen=True)
class Lowered:
    work: list[Work]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    apart: Sequence[Work] = ()
    """The work with no layers fused."""
    fusions: Sequence[Fusion] = ()
    """What is on offer in its place."""

    def layers_of(self, work: Work) -> Sequence[Work]:
        """What a launch fuses, if anything."""
        return next((self.apart[one.start : one.stop] for one in self.fusions if one.work is work), ())


class Lowering:
    node: Node
    """The node being lowered."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self.users = target, graph.users()
        self.constants = Tracer()
        """For rearranging weights, which it folds lazily."""
        self._graph, self._placement = graph, Placement(graph, self.users)
        self._tensors: dict[Value, Tensor] = {}
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._constants: dict[str, Tensor] = {}
        self._work: list[Work] = []

    def run(self) -> Lowered:
        graph, failures = self._graph, []
        inputs = {name: Tensor.allocate("input", element_of(x.dtype), x.shape) for name, x in graph.inputs.items()}
        self._tensors.update(zip(graph.inputs.values(), inputs.values(), strict=True))
        for self.node in graph.nodes:
            op, operands = anchor_of(self.node)
            try:
                if type(op) not in RULES:
                    raise Unsupported("it has no GPU kernel")
                RULES[type(op)](self, op, *operands)
            except Unsupported as reason:
                failures.append(f"{self.node.describe()}: {reason}")
                self._tensors.update({v: Tensor.allocate("arena", FP32, v.shape) for v in self.node.outputs})
        if failures:
            raise ModelError("\n".join(failures))
        for name, value in graph.outputs.items():
            self.node = Node(Op(), (), (), (name,))
            self.copy(self.tensor(value), self._placement.outputs[name])
        return Lowered(self._work, inputs, self._placement.outputs)

    def emit(self, task: Task[Any], label: str = "") -> None:
        task.check_limits()
        op = str(self.node.op)
        self._work.append(Work(task, self.node.names, label or op, self.node.describe(op)))

    def multiplied_in(self) -> Element:
        return self.node.element or element_of(self.node.inputs[0].dtype)

    def tensor(self, value: Value) -> Tensor:
        """A value as it lies, in any layout."""
        if value.constant:
            return self.arranged(value, tuple(range(value.rank)))
        return self._tensors[value]

    def simple(self, value: Value) -> Tensor:
        """A value with one stride for each axis."""
        tensor = self.tensor(value)
        return tensor if tensor.layout.simple else self.arranged(value, tensor.layout.order)

    def arranged(
        self, value: Value, order: Iterable[int], element: Element | None = None, padded_to: int = 0
    ) -> Tensor:
        """A value dense in this order of axes and, if given, with this type and padding; copied if need be."""
        order = tuple(order)
        if value.constant:
            return self._packed(value.constant, order, element, padded_to)
        source = self._tensors[value]
        target = Tensor.allocate("arena", element or source.element, value.shape, order, padded_to)
        if (source.element, source.layout, source.padded_to) == (target.element, target.layout, target.padded_to):
            return source
        key = value, target.element, target.layout, target.padded_to
        if key not in self._copies:
            self._copies[key] = target
            self.copy(source, target)
        return self._copies[key]

    def _packed(self, constant: Constant, order: tuple[int, ...], element: Element | None, padded_to: int) -> Tensor:
        packing = Packing(constant, element or element_of(constant.type.dtype), order, padded_to)
        if packing.key not in self._constants:
            tensor = Tensor.allocate("constant", packing.element, constant.type.shape, order, padded_to)
            tensor.storage.packing, self._constants[packing.key] = packing, tensor
        return self._constants[packing.key]

    def channels_last(self, value: Value, element: Element | None = None, least: int = 1) -> Tensor:
        """A value with one stride for each axis and its channels side by side, in aligned runs of `least` or more."""
        if not value.constant:
            x = self._tensors[value]
            adjacent = x.layout.simple and (x.shape[1] == 1 or x.layout.strides[1] == 1)
            if adjacent and element in (None, x.element) and x.layout.alignment(1) % least == x.width % least == 0:
                return x
        padded_to = padded_channels(value.shape[1], element or self.tensor(value).element)
        return self.arranged(value, channels_last(value.rank), element, padded_to)

    def scratch(self, element: Element, shape: tuple[int, ...]) -> Tensor:
        """A dense tensor that passes between the launches of one node."""
        return Tensor.allocate("arena", element, shape)

    def output(self, value: Value, order: Iterable[int] | None = None, padded: bool = False) -> Tensor:
        """Where to write a result. It has one stride for each axis, but not always the order that is asked for."""
        tensor = self._placement.place(value, tuple(range(value.rank) if order is None else order), padded)
        if tensor.element.name == "fp8" and self.target.arch < 89:
            raise Unsupported(f"fp8 needs compute capability 8.9 or later, not {self.target.arch / 10}")
        self._tensors[value] = tensor
        return tensor

    def stored(self, span: range) -> Tensor | None:
        """A part of the current concatenation that an epilogue has filled."""
        return self._placement.stored(self.node, span)

    def alias(self, value: Value, tensor: Tensor) -> None:
        self._tensors[value] = tensor

    def copy(self, source: Tensor, target: Tensor) -> None:
        if (source.storage, source.layout) != (target.storage, target.layout) and target.storage.nbytes:
            frame = frame_for([target], [source])
            self.emit(Pointwise(Epilogue(frame, 0, (source,), (), ((0, target),))), "copy")

    def epilogue(self, frame: Frame | None, order: Iterable[int], padded: bool = False) -> Epilogue:
        """The current node's epilogue, with its results placed. Without a frame, the one that suits their layouts.

        A kernel that asks for `padded` results has the channels as its columns, and covers `Epilogue.width` of them.
        """
        node, order = self.node, tuple(order)
        assert isinstance(node.op, Fused)
        _check_float64(node.op, node.inputs)
        outputs = [self.output(value, order, padded) for value in node.outputs]
        operands = [self._operand(value, outputs[0], frame) for value in node.inputs[node.op.arity :]]
        results, slices = list(zip(node.op.results, outputs, strict=True)), []
        for register, value in zip(node.op.results, node.outputs, strict=True):
            for first, tensor in self._placement.further_stores(value, order, frame):
                if first is None:
                    results.append((register, tensor))
                    outputs.append(tensor)
                else:
                    slices.append((register, first, tensor))
        frame = frame or frame_for(outputs, [x for x in operands if isinstance(x, Tensor)])
        anchor, inputs = node.op.anchor, node.inputs[: node.op.arity]
        values = len(as_tuple(anchor.infer(*[value.type for value in inputs]))) if anchor else 0
        approx = node.approx and all(tensor.element.is_half or tensor.element.is_quantized for tensor in outputs)
        return Epilogue(
            frame, values, tuple(operands), node.op.steps, tuple(results), approx=approx, slices=tuple(slices)
        )

    def _operand(self, value: Value, output: Tensor, frame: Frame | None) -> Tensor | Array:
        if not value.constant:
            return self.simple(value) if frame and frame.split else self.tensor(value)
        if value.type.size == 1:
            return value.constant.array
        rank = len(output.shape)
        whole = self.constants.wrap(value.constant)
        if value.rank < rank:
            whole = self.constants.apply(Reshape((1,) * (rank - value.rank) + value.shape), whole)
        padded_to = output.padded_to if output.padded_to and whole.shape[1] > 1 else 0
        return self.arranged(whole, output.layout.order, padded_to=padded_to)
