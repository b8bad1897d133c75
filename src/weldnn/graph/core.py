"""Values, nodes and graphs.

A graph is *free* as a reader or a user builds it: its values have no types and its nodes may be composites.
`trace.specialize` makes it *concrete* for given input shapes: typed, with primitives only and constants folded.
"""

from __future__ import annotations

import difflib
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from weldnn.errors import ModelError
from weldnn.graph.constant import Constant
from weldnn.graph.elements import Element
from weldnn.graph.op import Op
from weldnn.graph.types import DType, Shape, TensorSpec, TensorType

if TYPE_CHECKING:
    from weldnn.graph.builder import Builder, Operand


def _nothing() -> None:
    pass


class Value:
    """A tensor in a graph. Arithmetic and comparisons on it add pointwise nodes.

    It holds its node and its builder weakly, so a graph is no cycle, and its weights are freed as soon as it goes.
    """

    __slots__ = ("_builder", "_node", "_type", "_unbuilt", "constant", "element", "fits_half", "name")
    __array_ufunc__ = None  # Makes `array * value` come here.

    def __init__(
        self, builder: Builder | None, name: str = "", type: TensorType | None = None, constant: Constant | None = None
    ) -> None:
        self.name, self._type, self.constant = name, type, constant
        self._builder: Callable[[], Any] = weakref.ref(builder) if builder else _nothing
        self._node: Callable[[], Node | None] = _nothing
        self._unbuilt = builder._unbuilt if builder else None
        self.fits_half = False
        """Whether it may be stored in half precision. `passes/half_range.py` works that out."""
        self.element: Element | None = None
        """What it is stored as, if not as its own type. `passes/precision.py` chooses."""

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        detached = {"_builder": _nothing, "_node": _nothing, "_unbuilt": None}
        return None, {slot: getattr(self, slot) for slot in self.__slots__} | detached

    @property
    def node(self) -> Node | None:
        return self._node()

    @property
    def builder(self) -> Builder:
        if not (builder := self._builder()):
            raise ModelError(f"{self!r} belongs to a builder that is gone")
        return builder

    @property
    def type(self) -> TensorType:
        if self._type is None:
            raise TypeError(f"{self.name or 'this value'} has no shape yet: shapes are free until the graph is loaded")
        return self._type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self._type or 'free'}>"

    def __add__(self, other: Operand) -> Value:
        return self.builder.map("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.map("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.map("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.map("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.map("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.map("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.map("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.map("div", other, self)

    def __neg__(self) -> Value:
        return self.builder.map("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.map("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.map("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.map("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.map("less_equal", other, self)


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    """In a free graph, an absent optional input of a composite is None."""
    outputs: tuple[Value, ...]
    names: tuple[str, ...]
    """The model's layers that this node does the work of."""
    origin: str = ""
    """Where the layer was defined, as `file` or `file:line`."""
    element: Element | None = field(default=None, init=False)
    """What it multiplies in, if not in its operands' own type."""
    approx: bool = field(default=False, init=False)
    """Whether quicker functions will do for results that are stored in half precision."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value._node = weakref.ref(self)

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def describe(self) -> str:
        return f"{self.origin + ': ' if self.origin else ''}node '{self.name}' ({self.op})"


@dataclass(eq=False)
class Graph:
    specs: dict[str, TensorSpec]
    """The inputs as the model states them."""
    inputs: dict[str, Value]
    nodes: list[Node]
    """In an order that they can run in."""
    outputs: dict[str, Value]
    tensors: dict[str, Value] = field(default_factory=dict)
    """Every named tensor, inner ones too."""
    output_specs: dict[str, TensorSpec] = field(default_factory=dict)
    """What the model states about its outputs, if it does."""
    metadata: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for node in self.nodes:
            node.__post_init__()

    def select(self, names: Iterable[str]) -> Graph:
        """The graph whose outputs are these named tensors."""
        known = self.tensors | self.outputs
        outputs = {}
        for name in names:
            if name not in known:
                raise ModelError(f"the model has no tensor named {name!r}{suggestion(name, known)}")
            outputs[name] = known[name]
        return replace(self, outputs=outputs).pruned()

    def pruned(self) -> Graph:
        """The graph without the nodes that no output depends on."""
        needed = set(self.outputs.values())
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=nodes[::-1])

    def users(self) -> dict[Value, list[Node | None]]:
        """Each value's readers, once for every time they read it. None stands for being an output."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in self.outputs.values():
            users[value].append(None)
        return users

    def digest(self) -> str:
        """The same for concrete graphs that compute the same in the same way."""
        numbers = {value: number for number, value in enumerate(self.inputs.values())}

        def name(value: Value) -> object:
            return value.constant.key if value.constant else numbers.setdefault(value, len(numbers))

        inputs = [(own, value.type) for own, value in self.inputs.items()]
        nodes = [(node.op, node.names, *map(name, node.inputs + node.outputs)) for node in self.nodes]
        text = repr([inputs, nodes, [(own, name(value)) for own, value in self.outputs.items()]])
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def __str__(self) -> str:
        labels = {value: name for name, value in self.inputs.items()}
        lines = [f"input {spec}" for spec in self.specs.values()]

        def label(value: Value | None) -> str:
            if value is None:
                return "-"
            return str(value.type) if value.constant else labels.setdefault(value, f"%{len(labels)}")

        def noted(word: str, detail: object) -> str:
            return f"{word}{detail}" if detail else ""

        for node in self.nodes:
            results = ", ".join(label(v) + noted(": ", v._type) + noted(" as ", v.element) for v in node.outputs)
            operands = ", ".join(map(label, node.inputs)) + noted(" in ", node.element)
            lines.append(f"{results} = {node.op} {operands}  # {node.name}")
        return "\n".join([*lines, *(f"output {name} = {label(value)}" for name, value in self.outputs.items())])


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of an error message that offers the nearest choices, if any is near."""
    near: Sequence[str] = difflib.get_close_matches(str(word), list(choices), n=3)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
