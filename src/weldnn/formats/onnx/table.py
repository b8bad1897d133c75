"""The table of converters, and the composite that stands for an ONNX node until its shapes are known.

A converter's signature is its whole declaration. After the tracer, its positional parameters are the node's inputs.
Its keyword-only ones are the attributes that it reads, and their annotations say which values it takes, so a node is
checked without running its converter. Two keywords are not attributes: `opset`, and `outputs`, the number asked for.

An operator outside the standard domain is entered under its full name, such as "com.microsoft.QGemm".
"""

import functools
import inspect
import math
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from weldnn.formats.onnx.tensors import element_type
from weldnn.graph.core import Value
from weldnn.graph.op import Composite, as_tuple
from weldnn.graph.ops.sequence import TensorList
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array, DType, Unsupported, is_bfloat16, require

NEWEST_OPSET = 29

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Attributes = tuple[tuple[str, Any], ...]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int
    outputs: float
    """The most that a node may ask for."""
    promoted: tuple[str, ...]
    """Attributes that a later opset turned into the inputs after the first. The function sees inputs in any opset."""
    lists: bool = False
    """Whether an input may be a sequence."""
    wraps: Callable[..., Any] | None = None
    """Another converter, whose attributes this one takes too, as `**attributes`."""

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        own = list(inspect.signature(self.function).parameters.values())[1:]
        shared = inspect.signature(self.wraps).parameters.values() if self.wraps else ()
        found = [*(p for p in own if p.kind is not p.VAR_KEYWORD), *(p for p in shared if p.kind is p.KEYWORD_ONLY)]
        return {p.name: p for p in found}

    @functools.cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        keywords = {name: p for name, p in self.parameters.items() if p.kind is p.KEYWORD_ONLY}
        return {name: p for name, p in keywords.items() if name not in ("opset", "outputs")}

    def check(
        self, op_type: str, opset: int, inputs: Sequence[Value | None], outputs: int, attributes: Mapping[str, Any]
    ) -> Attributes:
        """The attributes as the function takes them, if it takes this node."""
        positional = [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        if positional and positional[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            positional += positional[-1:] * (len(inputs) - len(positional))
        require(len(inputs) <= len(positional), f"it has {len(inputs)} inputs, and takes at most {len(positional)}")
        for index, p in enumerate(positional):
            present = index < len(inputs) and inputs[index] is not None
            optional = p.default is not p.empty or p.annotation == Value | None
            require(present or optional, f"its input '{p.name}' is missing")
        require(outputs <= self.outputs, f"it has {outputs} outputs, and only {self.outputs} can be computed")
        for name, p in self.attributes.items():
            require(name in attributes or p.default is not p.empty, f"its attribute '{name}' is missing")
        return admit(attributes, {name: p.annotation for name, p in self.attributes.items()})


def admit(attributes: Mapping[str, Any], kinds: Mapping[str, Any]) -> Attributes:
    """The attributes, if each is of the kind that its name has."""
    admitted = []
    for name, value in attributes.items():
        require(name in kinds, f"attribute '{name}' is not supported")
        try:
            admitted.append((name, _admit(value, kinds[name])))
        except Unsupported as reason:
            raise Unsupported(f"attribute '{name}': {reason}") from None
    return tuple(admitted)


def _admit(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind == DType:
        return element_type(_admit(value, int))
    if origin in (types.UnionType, typing.Union):
        return None if arguments[0] == DType and value == 0 else _admit(value, arguments[0])  # Type 0 is "not given".
    if origin is Literal:
        choices = ", ".join(map(str, arguments))
        require(isinstance(value, int | str) and value in arguments, f"{value!r} is not supported, only {choices}")
        return value
    if origin is tuple:
        require(isinstance(value, tuple), "it must be a list")
        return tuple(_admit(item, arguments[0]) for item in value)
    if kind == Array:
        require(isinstance(value, np.ndarray), "it must be a tensor")
        return value
    if kind is bool:  # Runtimes differ on whether other numbers are true.
        return bool(_admit(value, Literal[0, 1]))
    accepted = int | float if kind is float else kind
    require(isinstance(value, accepted), f"it must be of type {kind.__name__}, not {type(value).__name__}")
    return float(value) if kind is float else value


CONVERTERS: dict[str, list[Converter]] = defaultdict(list)
ANY_NUMBER = math.inf


def converts(
    *op_types: str,
    since: int = 1,
    outputs: float = 1,
    promoted: tuple[str, ...] = (),
    lists: bool = False,
    wraps: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Enters a function as the meaning of these operators, from opset `since` up to the next entry's."""

    def enter(function: F) -> F:
        for op_type in op_types:
            CONVERTERS[op_type].append(Converter(function, since, outputs, promoted, lists, wraps))
        return function

    return enter


def find(op_type: str, opset: int) -> Converter | None:
    return max((c for c in CONVERTERS.get(op_type, ()) if c.since <= opset), key=lambda c: c.since, default=None)


@dataclass(frozen=True)
class Operator(Composite):
    """An ONNX node that its converter has checked."""

    op_type: str
    opset: int
    attributes: Attributes
    outputs: int

    def expand(self, b: Tracer, *inputs: Value | None) -> Value | Sequence[Value | None]:
        converter = find(self.op_type, self.opset)
        assert converter is not None
        if not converter.lists and TensorList in map(type, inputs):
            raise Unsupported("it takes tensors, not sequences")
        context = {name: getattr(self, name) for name in ("opset", "outputs") if name in converter.parameters}
        try:
            results = as_tuple(converter.function(b, *inputs, **dict(self.attributes), **context))
            return [b.cast(y, FLOAT32) if y and is_bfloat16(y.dtype) else y for y in results]
        except Unsupported:
            raise
        except (ArithmeticError, IndexError, ValueError) as error:  # Converters unpack shapes as the standard has them.
            raise Unsupported(f"the inputs and attributes do not suit each other: {error}") from None

    def __str__(self) -> str:
        return self.op_type
