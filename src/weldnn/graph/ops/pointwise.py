"""Operators whose every output element depends on one element of each input."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weldnn.graph.core import Value, suggestion
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.scalar import FUNCTIONS
from weldnn.graph.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    Array,
    DType,
    TensorType,
    Unsupported,
    broadcast,
    fits_half,
    require,
    require_value,
)

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class Map(Primitive):
    """One scalar function, with NumPy's broadcasting. The operands have one type."""

    function: str

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise Unsupported(f"there is no function {self.function!r}{suggestion(self.function, FUNCTIONS)}")

    def infer(self, *operands: TensorType) -> TensorType:
        function, dtype = FUNCTIONS[self.function], operands[-1].dtype
        if len(operands) != function.arity:
            raise Unsupported(f"{self} takes {function.arity} operands")
        expected = [BOOL, dtype, dtype] if self.function == "where" else [dtype] * function.arity
        require([t.dtype for t in operands] == expected, "the operands' types do not match")
        if dtype.kind not in function.kinds:
            raise Unsupported(f"{self} is not defined for {dtype}")
        shape = broadcast(*[t.shape for t in operands])
        if shape == operands[0].shape and not function.predicate and self.function != "where":
            return operands[0]
        return TensorType(BOOL if function.predicate else dtype, shape)

    def reference(self, *operands: Array) -> Array:
        return FUNCTIONS[self.function].reference(*operands)

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def __str__(self) -> str:
        return str(self.dtype)


@dataclass(frozen=True)
class Literal(Composite):
    """A number in the type of another tensor."""

    value: float

    def expand(self, b: Tracer, like: Value) -> Value:
        require_value(self.value, like.dtype)
        return b.constant(self.value, like.dtype)


ELTWISE = {"sum": "add", "product": "mul", "max": "max", "min": "min", "sub": "sub", "div": "div"}


@dataclass(frozen=True)
class Eltwise(Composite):
    """Two or more inputs combined from left to right."""

    op: str = "sum"
    coeffs: tuple[float, ...] | None = None

    def expand(self, b: Tracer, *inputs: Value) -> Value:
        require(self.op in ELTWISE, f"op {self.op!r} is none of {', '.join(ELTWISE)}")
        require(len(inputs) >= 2, f"eltwise takes two or more inputs, not {len(inputs)}")
        if self.coeffs is not None:
            require(self.op == "sum", f"only a sum takes coeffs, not {self.op!r}")
            require(len(self.coeffs) == len(inputs), f"{len(self.coeffs)} coeffs for {len(inputs)} inputs")
            inputs = tuple(x if c == 1 else x * c for x, c in zip(inputs, self.coeffs, strict=True))
        return functools.reduce(functools.partial(b.map, ELTWISE[self.op]), inputs)


@dataclass(frozen=True)
class Shortcut(Composite):
    """Adds the channels that both inputs have; the first input's other channels pass through."""

    def expand(self, b: Tracer, x: Value, other: Value) -> Value:
        require(
            x.rank == other.rank >= 2 and x.shape[0] == other.shape[0] and x.shape[2:] == other.shape[2:],
            f"shapes {x.shape} and {other.shape} may differ only in their channels (axis 1)",
        )
        missing = x.shape[1] - other.shape[1]
        if missing <= 0:
            return x + b.slice(other, 1, 0, x.shape[1])
        return x + b.pad(other, [(0, 0), (0, missing), *[(0, 0)] * (x.rank - 2)])


@dataclass(frozen=True)
class ChannelAffine(Composite):
    """`x * scale + shift`, where the two line up with x's axes from `axis` on. Either may be absent."""

    axis: int = 1

    def expand(self, b: Tracer, x: Value, scale: Value | None, shift: Value | None) -> Value:
        axes = range(x.rank)[self.axis :]
        for function, term in ("mul", scale), ("add", shift):
            if term is not None:
                own = [b.size(x, axis) for axis in axes[: term.rank]]
                if len(own) != term.rank or any(n not in (1, m) for n, m in zip(term.shape, own, strict=True)):
                    raise Unsupported(f"a term of shape {term.shape} does not match {x.shape} at axis {self.axis}")
                x = b.map(function, x, b.reshape(b.cast(term, x.dtype), term.shape + (1,) * (len(axes) - term.rank)))
        return x


@dataclass(frozen=True)
class BatchNorm(Composite):
    eps: float = 1e-5

    def expand(self, b: Tracer, x: Value, mean: Value, var: Value, scale: Value | None, shift: Value | None) -> Value:
        factor = 1 / b.map("sqrt", b.cast(var, "float64" if var.constant else "float32") + self.eps)
        if scale is not None:
            factor = factor * b.cast(scale, factor.dtype)
        offset = -b.cast(mean, factor.dtype) * factor
        if shift is not None:
            offset = offset + b.cast(shift, factor.dtype)
        if x.dtype == FLOAT16 and not all(t.constant and fits_half(t.constant.peak) for t in (factor, offset)):
            return b.cast(b.affine(b.cast(x, FLOAT32), factor, offset), FLOAT16)
        return b.affine(x, factor, offset)
