"""Values, nodes and graphs.

A graph is *free* as a reader or a user builds it: its values have no types and its nodes may be composites.
`trace.specialize` makes it *concrete* for given input shapes: typed, with primitives only and constants folded.
"""

from __future__ import annotations

import difflib
import hashlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from weldnn.errors import ModelError
from weldnn.graph.constant import Constant
from weldnn.graph.elements import Element
from weldnn.graph.op import Op
from weldnn.graph.types import TensorSpec, TensorType

if TYPE_CHECKING:
    from weldnn.graph.builder import Builder, Operand


_TYPED = ("type", "shape", "dtype")
"""What only a concrete graph's values have."""


class ShapeIsFree(TypeError):
    """A value of a free graph was asked for its shape or type."""


def _nothing() -> None:
    pass


class Value:
    """A tensor in a graph. Arithmetic and comparisons on it add pointwise nodes.

    It holds its node and its builder weakly, so a graph is no cycle, and its weights are freed as soon as it goes.
    """

    __slots__ = (
        "_builder",
        "_node",
        "_type",
        "_unbuilt",
        "bound",
        "constant",
        "dtype",
        "element",
        "fits_half",
        "name",
        "shape",
        "type",
    )
    __array_ufunc__ = None  # Makes `array * value` come here.

    def __init__(
        self, builder: Builder | None, name: str = "", type: TensorType | None = None, constant: Constant | None = None
    ) -> None:
        self.name, self._type, self.constant = name, type, constant
        if type:  # Planning reads these too often for them to be properties.
            self.type, self.shape, self.dtype = type, type.shape, type.dtype
        self._builder: Callable[[], Any] = weakref.ref(builder) if builder else _nothing
        self._node: Callable[[], Node | None] = _nothing
        self._unbuilt = builder._unbuilt if builder else None
        self.fits_half = False
        """Whether it may be stored in half precision. `passes/half_range.py` works that out."""
        self.bound = math.inf
        """No element is larger in magnitude, by the same reasoning."""
        self.element: Element | None = None
        """What it is stored as, if not as its own type. `passes/precision.py` chooses."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _TYPED:
                raise AttributeError(f"'Value' object has no attribute {name!r}")
            raise ShapeIsFree(
                f"{self.name or 'this value'} has no shape yet: shapes are free until the graph is loaded"
            )

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        slots = (slot for slot in self.__slots__ if self._type or slot not in _TYPED)
        detached = {"_builder": _nothing, "_node": _nothing, "_unbuilt": None}
        return None, {slot: getattr(self, slot) for slot in slots} | detached

    def inherit(self, old: Value) -> None:
        """Takes on what is known of the range of a value that it stands for."""
        self.fits_half |= old.fits_half
        self.bound = min(self.bound, old.bound)

    @property
    def node(self) -> Node | None:
        return self._node()

    @property
    def builder(self) -> Builder:
        if not (builder := self._builder()):
            raise ModelError(f"{self!r} belongs to a builder that is gone")
        return builder

    @property
    def rank(self) -> int:
        return len(self.shape)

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
    expansion: tuple[Any, Any] = field(default=(None, None), init=False, repr=False)
    """In a free graph: the inputs, but for their sizes, that `specialize` last gave it, and what it then recorded."""

    def __post_init__(self) -> None:
        for value in self.outputs:
            value._node = weakref.ref(self)

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def describe(self, op: str = "") -> str:
        """`op` is the operator's text, if the caller has it already."""
        return f"{self.origin + ': ' if self.origin else ''}node '{self.name}' ({op or self.op})"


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

    def copied(self) -> Graph:
        """A concrete graph with nodes and values of its own, for the passes, which work in place."""
        copies = {}
        for value in chain(self.inputs.values(), self.outputs.values(), *[n.inputs + n.outputs for n in self.nodes]):
            if value not in copies:
                copy = copies[value] = Value(None, value.name, value.type, value.constant)
                copy.fits_half, copy.bound = value.fits_half, value.bound
        own = copies.__getitem__
        nodes = [Node(n.op, (*map(own, n.inputs),), (*map(own, n.outputs),), n.names, n.origin) for n in self.nodes]
        inputs, outputs, tensors = (
            {name: copies[value] for name, value in named.items() if value in copies}
            for named in (self.inputs, self.outputs, self.tensors)
        )
        return replace(self, inputs=inputs, nodes=nodes, outputs=outputs, tensors=tensors)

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
