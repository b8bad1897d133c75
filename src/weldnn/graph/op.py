"""The two kinds of operator: primitives, which devices run, and composites, which expand into primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

from weldnn.graph.types import Array, TensorType

if TYPE_CHECKING:
    from weldnn.graph.core import Value


@dataclass(frozen=True)
class Op:
    """An operator's attributes. Fields hold plain data only: numbers, strings, tuples, arrays, other dataclasses."""

    def __str__(self) -> str:
        changed = [f for f in fields(self) if f.repr and (f.default is MISSING or getattr(self, f.name) != f.default)]
        attributes = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in changed)
        return type(self).__name__ + (f"({attributes})" if attributes else "")


@dataclass(frozen=True)
class Primitive(Op):
    """An operator with a shape rule and a NumPy meaning. Its fields are hashable and its `repr` is exact."""

    exact_inputs: ClassVar[tuple[int, ...]] = ()
    """Positions of inputs that hold coordinates or the like, which half precision must not round."""

    if TYPE_CHECKING:  # Each operator names its own inputs.

        @property
        def infer(self) -> Callable[..., TensorType | tuple[TensorType, ...]]:
            """The outputs' types from the inputs'. Raises `Unsupported`."""

        @property
        def reference(self) -> Callable[..., Array | tuple[Array, ...]]:
            """The outputs from the inputs, in whatever float type those have. Raises `Unsupported` on bad values."""

    def bind(self, types: Sequence[TensorType]) -> Primitive:
        """This operator with what depends on its inputs made explicit, such as negative axes and SAME padding."""
        return self


@dataclass(frozen=True)
class Composite(Op):
    """An operator defined by others, once its inputs' shapes are known. An absent optional input is None."""

    if TYPE_CHECKING:

        @property
        def expand(self) -> Callable[..., Value | Sequence[Value | None]]:
            """Takes a `Tracer` and the input values, and gives the output values. Raises `Unsupported`."""


def as_tuple(results: Any) -> tuple[Any, ...]:
    """The results of `infer`, `reference` or `expand`, where one may stand alone."""
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)
